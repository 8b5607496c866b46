// One operation on a stream, and everything that must stay alive or be ordered for it.
#pragma once

#include <unordered_map>

#include "faults.hpp"
#include "memory.hpp"
#include "pending.hpp"

#pragma GCC visibility push(default)
namespace cuda_core {

// All that one capture uses. A user object for each launch would double the cost of capturing.
struct CaptureUses : Resource {
    explicit CaptureUses(cuuint64_t id) : id(id) {}
    ~CaptureUses() override;
    void list_items(std::vector<Resource*>& list) const override {
        for (const auto& item : items) list.push_back(item.first);
    }
    const cuuint64_t id;
    std::unordered_map<Resource*, Ref<Resource>> items;
    Slot<Resource> faults;
};

// Begin, declare what the operation touches, make the driver call on `handle`, and finish. It works alike whether the
// stream runs or captures, and allocates nothing in the ordinary case.
class Submission {
public:
    Submission() = default;
    Submission(const Submission&) = delete;
    ~Submission() {
        if (needs_finish_) finish_slowly();
        while (written_count_) Py_DECREF(written_[--written_count_]);
        while (inline_count_) inline_[--inline_count_]->release();
    }

    // Makes the stream's context current until the end of the scope.
    CUresult begin(StreamRef target) {
        CUDA_CORE_TRY(begin_bare(std::move(target)));
        return enter();
    }

    // For a call that takes its context from the stream, as a launch does. Anything else must enter() first.
    CUresult begin_bare(StreamRef target) {
        stream = std::move(target);
        CUDA_CORE_TRY(bind(stream));
        CUDA_CORE_TRY(send_pending(*stream));
        return look_at_stream();
    }

    // For an operation that may wait in `work` to be queued later. If `pending` is still set once the operation has
    // been checked, it must be handed over, or else queued after a call of `stop_pending`.
    CUresult begin_pending(PendingWork& work);
    void hand_over(PendingUses& uses);
    CUresult stop_pending();
    // For queuing the operations that were handed over.
    CUresult begin_sending(StreamRef target, PendingUses uses);

    CUresult enter() { return std::exchange(is_entered_, true) ? CUDA_SUCCESS : scope_.enter(context->handle); }
    // A default stream's handle names that of the current context, which a finalizer or a signal handler may change.
    CUresult enter_again() { return stream && stream->is_default() ? scope_.enter(context->handle) : CUDA_SUCCESS; }

    // For a graph node, which has no stream. The node must keep what take() returns.
    CUresult begin_node(const ContextRef& target);
    Ref<Bundle> take();

    // The operation reads or writes this. Returns -1 with a Python error set if another library could not be asked.
    int use(TrackedRef thing) {
        Tracked* pinned = thing.detach();
        pin(pinned);
        return !stream || pinned->is_quick(*stream) ? 0 : use_slowly(*pinned);
    }

    // The driver needs this only during the call, or for as long as a graph that captures the call.
    void hold(Resource* box) {
        box->retain();
        pin(box);
    }

    // This must live until the operation has run on the GPU, or for as long as a graph that captures it.
    void keep(Resource* box, CUdeviceptr address = 0, size_t size = 0);

    // The operation writes another library's array. If it succeeds, `notify` is called with a tuple of such arrays.
    void note_written(PyObject* array, PyObject* notify) {
        if (pending) return written_later_.emplace_back(new PythonBox(array), notify), void();
        if (written_count_ && (notify != notify_ || written_count_ == inline_capacity)) notify_of_writes();
        notify_ = notify;
        written_[written_count_++] = Py_NewRef(array);
    }

    // Where the operation's kernel records an index that is out of bounds.
    CUresult fault_slot(uint64_t& address);

    // The operation waits for the work that we have queued on `thing` on any stream, and those streams then for it.
    CUresult follow(Tracked& thing);

    // The operation waits for another library's stream on `device`, which then waits for the operation.
    CUresult order_with(CUstream other, int device) {
        return !stream || is_on(other, device) ? CUDA_SUCCESS : order_with_other(other, device);
    }
    bool is_on(CUstream other, int device) const { return other == handle && device == context->device; }

    // Whether what is held will be kept by a graph. A capture that has been invalidated has none.
    bool has_graph() const { return bool(capture_); }

    CUresult finish() {
        if (written_count_) notify_of_writes();
        return needs_finish_ ? finish_slowly() : CUDA_SUCCESS;
    }

    // For a caller that goes on to `Wait` for this. What is kept stays here, as it needs no event if the wait is short.
    CUresult finish_before_wait();
    void note_done() { needs_finish_ = false; }
    // Ends an operation that has nothing on the stream, without a call on that stream.
    void abandon();

    StreamRef stream;
    ContextBox* context = nullptr;
    CUstream handle = nullptr;
    bool is_capturing = false;
    bool is_in_libraries_graph = false;  // The library that is capturing manages the memory of its arrays there.
    PendingWork* pending = nullptr;
    // The libraries whose current stream on this device has been ordered with, and those for which it is this stream.
    Libraries ordered_libraries = 0, libraries_on_stream = 0;

private:
    static constexpr int inline_capacity = 32;

    void pin(Resource* box) {
        if (inline_count_ < inline_capacity) {
            inline_[inline_count_++] = box;
        } else {
            pinned_.push_back(Ref<Resource>::adopt(box));
        }
    }
    CUresult look_at_stream() {
        context = stream->context.get();
        handle = stream->handle;
        note_work(context->device);
        if (stream->is_default()) CUDA_CORE_TRY(enter());
        if (any_capture()) return find_capture();
        CUstreamCaptureStatus state;
        CUDA_CORE_TRY(driver.cuStreamIsCapturing(handle, &state));
        return state == CU_STREAM_CAPTURE_STATUS_NONE ? CUDA_SUCCESS : find_capture();
    }
    CUresult wait_for_followers();
    StreamBox& tracked() const { return stream->shared ? *stream->shared : *stream; }
    CUresult find_capture();
    int use_slowly(Tracked& thing);
    void notify_of_writes();
    CUresult order_with_other(CUstream other, int device);
    CUresult record_end(EventRef& done);
    CUresult finish_slowly();

    ContextRef node_context_;
    FaultRecord* graph_faults_ = nullptr;
    Ref<CaptureUses> capture_;  // Empty for a capture that has been invalidated.
    std::vector<Ref<Resource>> pinned_;
    Kept kept_;
    PyObject *written_[inline_capacity], *notify_ = nullptr;
    decltype(PendingUses::written) written_later_;
    std::vector<StreamRef> followers_;
    ContextScope scope_;
    CaptureLock capture_lock_;
    Resource* inline_[inline_capacity];
    int inline_count_ = 0, written_count_ = 0;
    bool is_entered_ = false;
    bool needs_finish_ = false;
    bool is_counted_ = false;
    bool needs_last_use_ = false;
};

inline int raise_fault(const Submission& work) { return raise_fault(*work.stream); }

// A box that collects all that the capture `id` uses from now on, for the caller to keep. Without one the graph gets a
// user object instead, which doubles the cost of launching it.
Ref<Resource> collect_capture(cuuint64_t id);

// Tells all that `box` gathers about a graph's `launches`. The records of faults in it are added to `faults`, and the
// Python objects to the list `objects`.
int join_graph(Resource* box, const TrackedRef& launches, Bundle& faults, PyObject* objects);

// Makes `graph` and its clones and executables keep `box`. `handle` receives the user object, which the graph owns.
CUresult attach(CUgraph graph, Resource* box, CUuserObject* handle);

}  // namespace cuda_core
#pragma GCC visibility pop
