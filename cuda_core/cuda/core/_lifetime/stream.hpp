// Streams and events.
#pragma once

#include <tuple>

#include "capture.hpp"

#pragma GCC visibility push(default)
namespace cuda_core {

struct EventBox : Resource {
    EventBox(CUevent handle, ContextRef context, unsigned flags)
        : handle(handle), context(std::move(context)), flags(flags) {}
    ~EventBox() override;

    // Whether nothing is left to wait for. A failed context counts: its work will never run.
    bool is_settled() const;

    const CUevent handle;
    const ContextRef context;
    const unsigned flags;
    // As for a stream. An event that is `is_shared` can also be recorded by a graph or another library.
    std::atomic<bool> needs_sync{true}, is_shared{false};

    // Where it was last recorded. Our own events of one queue complete in the order of their serial numbers.
    using Queue = std::tuple<CUcontext, CUstream, uint64_t>;
    void note_record(const Queue& where);
    Queue queue;
    uint64_t serial = 0;
};
using EventRef = Ref<EventBox>;

CUresult create_event(const ContextRef& context, unsigned flags, EventRef& event);

// Names the calling thread. Unlike the system's identifier, it is never given to a later thread.
uint64_t thread_serial();

struct StreamBox;
using StreamRef = Ref<StreamBox>;

struct StreamBox : Resource {
    enum Kind {
        owned,
        borrowed,    // Another library's, which may destroy it while we still know of it.
        legacy,      // The legacy default stream of one context.
        per_thread,  // The default stream of one thread in one context.
        unbound,     // A default stream of whichever context is current; see bind().
    };

    StreamBox(Kind kind, CUstream handle, ContextRef context)
        : kind(kind), handle(handle), context(std::move(context)) {}
    ~StreamBox() override;
    bool ready() override { return kind != owned || !any_capture() || !is_capturing(); }

    bool same_as(const StreamBox& other) const {
        return handle == other.handle && context->handle == other.context->handle && thread == other.thread;
    }

    // A handle for ordering after this stream from the calling thread. The legacy stream follows every thread's own.
    CUstream reachable_handle() const {
        return kind == per_thread && thread != thread_serial() ? CU_STREAM_LEGACY : handle;
    }

    EventBox::Queue queue() const { return {context->handle, handle, thread}; }
    bool is_default() const { return kind != owned && kind != borrowed; }
    bool is_capturing() const;
    void note_printing() { needs_sync.store(true, std::memory_order_relaxed); }
    // Its handle goes to someone else, who may queue anything.
    void share();

    // Records a new event after the work queued so far.
    CUresult record(EventRef& event) const;
    // On a default stream, this one needs the context to be current.
    CUresult record(const EventBox& event) const;
    CUresult wait(const EventBox& event) const;
    CUresult wait(const StreamBox& other) const;
    // The same, for two streams that meet at every operation. It keeps the event for the next time.
    CUresult wait_again(StreamBox& other) const;

    // Another library may destroy its stream, and a thread may end. On those streams we record an event after each
    // operation, and later wait for that event instead of the stream.
    bool may_vanish() const { return kind == borrowed || kind == per_thread; }
    CUresult record_last_use();
    // Once frozen, that event is not recorded again, so it completes even if the stream is never idle.
    EventRef last_use(bool freeze = false);

    // Whether all the work that we have queued on this bound stream is known to be done.
    bool is_idle();

    const Kind kind;
    const CUstream handle;
    const ContextRef context;
    uint64_t thread = 0;         // Of a per-thread stream.
    int default_device = 0;      // For an unbound stream when no context is current.
    Ref<Resource> owner;         // What keeps a borrowed stream alive.
    StreamRef shared;            // With an owner: the ownerless box that stands for the same stream.
    Slot<Resource> faults;       // See faults.hpp.
    Slot<EventBox> latest_end;   // The event after the last submission that needed one.
    Slot<EventBox> spare_event;  // Nothing waits for it, so whoever takes it out may record it again.
    std::atomic<bool> closed{false};
    PythonCount submissions{0};  // Operations under way that use memory from another stream.
    // Only a true synchronisation flushes a kernel's printf, or lets a pool give back what has been freed.
    std::atomic<bool> needs_sync{false};
    std::atomic<bool> is_shared{kind != owned};

private:
    PythonLock lock_;
    EventRef last_use_;
    bool is_frozen_ = false;
};

// Held by the Python object of a stream that we made. Caches hold the stream too, so closing it has to tell them.
struct OpenStream : Resource {
    explicit OpenStream(StreamRef stream) : stream(std::move(stream)) {}
    ~OpenStream() override;
    const StreamRef stream;
};

// Set by the allocator as the library loads. It gives back the blocks cached for one stream, or with null for all.
extern std::atomic<void (*)(const StreamBox*)> flush_cached_blocks;
// Likewise for the graphs of batches.
extern std::atomic<void (*)()> flush_cached_graphs;

// Whether we may have queued work on a device since it was last synchronised.
extern std::atomic<bool> device_has_work[max_devices];
inline void note_work(int device) { device_has_work[device].store(true, std::memory_order_relaxed); }
// Whether any stream has ever passed between us and someone else.
extern std::atomic<bool> any_shared_stream;

CUresult create_stream(const ContextRef& context, unsigned flags, int priority, StreamRef& stream);

// The streams that we have made and that still exist.
std::vector<StreamRef> own_streams();
bool is_own_stream(CUstream handle);

// The box for any handle: our own if we made the stream, and an unbound one for the default streams (0, 1 and 2).
CUresult borrow_stream(CUstream handle, PyObject* owner, StreamRef& stream);

// Drops the boxes that are remembered for other libraries' streams and for this thread's default streams.
void forget_streams();

StreamRef unbound_stream(CUstream handle, int default_device);

// The default stream `handle` of `context`.
StreamRef default_stream(CUstream handle, const ContextRef& context);

CUresult bind_unbound(StreamRef& stream);

// Gives an unbound stream the current context.
inline CUresult bind(StreamRef& stream) { return stream->context ? CUDA_SUCCESS : bind_unbound(stream); }

}  // namespace cuda_core
#pragma GCC visibility pop
