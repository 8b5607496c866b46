// Memory that knows the streams it was given to, so that it is never freed under queued work.
#pragma once

#include "stream.hpp"

#pragma GCC visibility push(default)
namespace cuda_core {

// What the driver knows of an address. Ordinary host memory is unknown to it.
struct Placement {
    bool is_known = false;
    bool is_host = false;
    bool is_managed = false;
    int device = -1;
};
CUresult locate(CUdeviceptr address, Placement& placement);

// Whether kernels on `device`, whose context must be current, can use an address with that placement.
bool is_reachable(CUdeviceptr address, const Placement& placement, int device);

// Whether all the work that we have queued on a bound stream is known to be done.
bool is_idle(StreamBox& stream);

class MemoryBox : public Resource {
public:
    enum Order {
        on_stream,  // The destructor queues the free on home(), which by then waits for every other stream.
        on_host,    // The destructor frees at once, so it runs only when the work on every stream is done.
        on_sync,    // As `on_host`, and the driver must also have seen that work end, which takes a synchronisation.
    };

    // `home` must be bound. Without one, the memory is released as `on_host`.
    MemoryBox(CUdeviceptr address, size_t size, Order order, StreamRef home)
        : address(address), size(size), order_(order), home_(std::move(home)), home_hint_(home_.get()) {}
    bool ready() override;

    // A quick test that lets the one-stream case skip note_use().
    bool is_home(const StreamBox& stream) const { return home_hint_.load(std::memory_order_relaxed) == &stream; }

    // Notes work on `stream`. Returns whether that is another stream than home().
    bool note_use(StreamBox& stream);

    // Makes a bound stream wait for the work that we have queued on this memory, and keeps the memory for whatever
    // another library then queues there.
    CUresult lend(StreamBox& consumer);

    // Keeps the memory for work anywhere in `context`, for when we cannot see what uses it.
    void lend_to(ContextRef context) {
        std::lock_guard guard(lock_);
        std::swap(lent_in_, context);
    }

    StreamRef home();
    void move_home(StreamRef stream);

    const CUdeviceptr address;
    const size_t size;
    std::atomic<int> reachable_from{-1};  // The device last seen to reach it, to check once only.
    Ref<Resource> owner;                  // Released after the memory is.

protected:
    // Once the last reference has gone: the home stream, if no other stream or library has had the memory.
    const StreamBox* only_stream() const { return others_.empty() && !lent_in_ && !returned_ ? home_.get() : nullptr; }

private:
    bool is_over(StreamBox& stream) const;
    bool is_over(const EventBox& event) const;
    void forget_idle_streams();
    bool set_fences();

    const Order order_;
    PythonLock lock_;
    StreamRef home_;
    std::atomic<StreamBox*> home_hint_;
    std::vector<StreamRef> others_;
    std::vector<EventRef> fences_;
    ContextRef lent_in_;
    EventRef returned_;
    size_t forget_at_ = 16;
    bool is_fenced_ = false;
    Lull lull_;  // From the look at the streams until the destructor has queued the free.
};
using MemoryRef = Ref<MemoryBox>;

// Memory that a Python memory resource frees: `deallocate(owner, box)` runs once, with the GIL.
struct PythonMemory : MemoryBox {
    using Deallocate = void (*)(PyObject*, MemoryBox*);
    PythonMemory(CUdeviceptr address, size_t size, StreamRef home, PyObject* resource, Deallocate deallocate);
    ~PythonMemory() override;
    const Deallocate deallocate;
};

}  // namespace cuda_core
#pragma GCC visibility pop
