// The one type that knows which streams use a thing. Memory, pools, textures and graphs all build on it.
#pragma once

#include "libraries.hpp"
#include "release.hpp"

#pragma GCC visibility push(default)
namespace cuda_core {

// It is not destroyed under the work that was queued on it, and other work can be ordered after that work.
class Tracked : public Resource {
public:
    enum Order {
        in_stream,   // The destructor queues the free on free_stream(), which by then waits for every other stream.
        after_work,  // The destructor frees at once, so it runs only when the work on every stream is done.
        after_sync,  // As `after_work`, and the driver must also have seen that work end, which takes a wait.
    };

    // The free stream always counts as a user. It must be bound. Without one, `in_stream` means `after_work`.
    Tracked(Order order, StreamRef free_stream)
        : order_(order), free_stream_(std::move(free_stream)), quick_stream_(free_stream_.get()) {}
    bool ready() override;
    void put_off() override;
    virtual Extent extent() const { return {}; }

    StreamRef free_stream();
    void set_free_stream(StreamRef stream);

    // Whether work on `stream` needs neither a note nor any ordering, which is so in the common case of one stream.
    bool is_quick(const StreamBox& stream) const { return quick_stream_.load(std::memory_order_relaxed) == &stream; }

    // Notes work on `stream`. Returns whether that is another stream than the free stream.
    bool note_use(StreamBox& stream);

    // Keeps this for whatever someone else queues on a bound stream.
    void keep_for(StreamBox& stream);
    // Keeps this for all the work that has been queued in `context` by the time that the last reference goes.
    void keep_for(ContextRef context);

    // Makes a bound stream wait for the work that we have queued on this, alone or in graphs. `waited_for` receives the
    // streams of that work which we can still reach.
    CUresult order_before(StreamBox& follower, std::vector<StreamRef>* waited_for = nullptr);

    // Another library gets this, and may use it on any stream. Until the matching end_export(), our own uses are
    // ordered with the current streams of `consumers`.
    void begin_export(const ContextRef& context, Libraries consumers);
    void end_export();

    struct Consumers {
        Libraries libraries = 0;
        int device = 0;
    };
    Consumers consumers();
    // Called once a use has been ordered. If the exports have all ended, no later one needs to be.
    void forget_ended_exports();

    // A graph uses this, and `launches` tracks the streams on which that graph is launched.
    void add_graph(const Ref<Tracked>& launches);
    // Keeps `box` for the work queued on this so far.
    void keep_for_work(Ref<Resource> box);
    // Called on a graph's `launches` once the graph has gone and its work is done.
    void expire();

    Ref<Resource> owner;  // Released after this is.

protected:
    // Once the last reference has gone: the free stream, if no other stream or library has had this.
    const StreamBox* only_stream() const {
        return others_.empty() && fences_.empty() && unseen_work_in_.empty() ? free_stream_.get() : nullptr;
    }

private:
    void share_with(Consumers consumers);
    bool is_over(StreamBox& stream) const;
    bool is_over(const EventBox& event) const;
    bool are_fences_over();
    void forget_idle_streams();
    bool fence_context();
    bool fence_streams();

    const Order order_;
    PythonLock lock_;  // Guards the members down to `exports_`. The rest are used only after the last reference.
    StreamRef free_stream_;
    std::atomic<StreamBox*> quick_stream_;
    std::vector<StreamRef> others_;
    std::vector<Ref<Tracked>> graphs_;
    std::vector<ContextRef> unseen_work_in_;
    Consumers consumers_;
    unsigned forget_at_ = 16;
    unsigned exports_ = 0;
    std::atomic<bool> is_expired_{false};
    bool are_streams_fenced_ = false;
    // What ready() found that put_off() must wait for, if it is not simply the end of one of our captures.
    bool awaits_fence_ = false, awaits_idle_context_ = false;
    StreamRef capturing_consumer_;
    std::vector<EventRef> fences_;
    CaptureBlocker blocker_;  // On from the look at the streams until the destructor has queued the free.
};
using TrackedRef = Ref<Tracked>;

}  // namespace cuda_core
#pragma GCC visibility pop
