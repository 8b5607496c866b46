#include "stream.hpp"

#include <unordered_map>

#include "faults.hpp"

namespace cuda_core {
namespace {

// One box for each foreign stream, so that passing it again allocates nothing and shares its last use.
constexpr size_t max_borrowed = 256;
using BorrowedStreams = std::unordered_map<CUstream, StreamRef>;
auto& borrowed_streams = *new BorrowedStreams;
PythonLock borrowed_lock;

auto& made_streams = *new std::unordered_map<CUstream, StreamBox*>;
PythonLock made_lock;

struct LatestDefaults : Resource {
    StreamRef streams[2];
};

StreamRef intern(CUstream handle, const ContextRef& context) {
    BorrowedStreams dropped;
    StreamRef stale;
    std::lock_guard guard(borrowed_lock);
    if (borrowed_streams.size() >= max_borrowed) dropped.swap(borrowed_streams);
    StreamRef& stream = borrowed_streams[handle];
    if (!stream || stream->context->handle != context->handle) {
        stale = std::exchange(stream, new StreamBox(StreamBox::borrowed, handle, context));
    }
    return stream;
}

StreamRef find_own(CUstream handle) {
    std::lock_guard guard(made_lock);
    const auto found = made_streams.find(handle);
    return StreamRef::adopt(found != made_streams.end() && found->second->try_retain() ? found->second : nullptr);
}

}  // namespace

std::atomic<void (*)(const StreamBox*)> flush_cached_blocks{nullptr};
std::atomic<void (*)()> flush_cached_graphs{nullptr};
std::atomic<bool> device_has_work[max_devices], any_shared_stream{false};

uint64_t thread_serial() {
    static std::atomic<uint64_t> latest{0};
    thread_local const uint64_t serial = ++latest;
    return serial;
}

EventBox::~EventBox() {
    ContextScope scope;
    CUresult status = scope.insist(context);
    report(status ? status : driver.cuEventDestroy(handle), "Destroying an event");
}

void EventBox::note_record(const Queue& where) {
    static std::atomic<uint64_t> latest{0};
    queue = where;
    serial = latest.fetch_add(1, std::memory_order_relaxed);
}

bool EventBox::is_settled() const {
    const CUresult status = relaxed_in(context, [this] { return driver.cuEventQuery(handle); });
    if (status == CUDA_ERROR_NOT_READY) return false;
    // A failed query says nothing of the work. If the context has failed, this returns at once.
    if (status) relaxed_call([this] { return driver.cuEventSynchronize(handle); });
    return true;
}

CUresult create_event(const ContextRef& context, unsigned flags, EventRef& event) {
    ContextScope scope;
    CUevent handle;
    CUDA_CORE_TRY(scope.enter(context));
    CUDA_CORE_TRY(driver.cuEventCreate(&handle, flags));
    event = new EventBox(handle, context, flags);
    return CUDA_SUCCESS;
}

StreamBox::~StreamBox() {
    if (kind != owned) return;
    forget_faults_of(*this);
    {
        std::lock_guard guard(made_lock);
        made_streams.erase(handle);
    }
    report(relaxed_in(context, [this] { return driver.cuStreamDestroy(handle); }), "Destroying a stream");
}

void StreamBox::share() {
    for (std::atomic<bool>* flag : {&needs_sync, &is_shared, &any_shared_stream}) {
        flag->store(true, std::memory_order_relaxed);
    }
}

bool StreamBox::is_capturing() const {
    ContextScope scope;
    CUstreamCaptureStatus state = CU_STREAM_CAPTURE_STATUS_NONE;
    if (is_default() && scope.insist(context)) return false;
    SharedCaptureLock capture_lock;
    CUresult status = driver.cuStreamIsCapturing(reachable_handle(), &state);
    if (!status) return state != CU_STREAM_CAPTURE_STATUS_NONE;
    // With no answer, a stream of ours counts as capturing for as long as it could be.
    return status == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT || (kind == owned && any_capture(context->device));
}

CUresult StreamBox::record(EventRef& event) const {
    ContextScope scope;
    CUDA_CORE_TRY(scope.enter(context));
    CUDA_CORE_TRY(create_event(context, CU_EVENT_DISABLE_TIMING, event));
    event->note_record(queue());
    return record(*event);
}

CUresult StreamBox::record(const EventBox& event) const {
    SharedCaptureLock capture_lock;
    return driver.cuEventRecord(event.handle, reachable_handle());
}

CUresult StreamBox::wait(const EventBox& event) const {
    ContextScope scope;
    CUDA_CORE_TRY(scope.enter(context));
    SharedCaptureLock capture_lock;
    note_work(context->device);
    return driver.cuStreamWaitEvent(reachable_handle(), event.handle, 0);
}

CUresult StreamBox::wait(const StreamBox& other) const {
    EventRef event;
    CUDA_CORE_TRY(other.record(event));
    return wait(*event);
}

CUresult StreamBox::wait_again(StreamBox& other) const {
    ContextScope scope;
    CUDA_CORE_TRY(scope.enter(other.context));
    EventRef event = other.spare_event.exchange(nullptr);
    CUDA_CORE_TRY(event ? other.record(*event) : other.record(event));
    CUDA_CORE_TRY(wait(*event));
    other.spare_event.exchange(std::move(event));
    return CUDA_SUCCESS;
}

EventRef StreamBox::last_use(bool freeze) {
    std::lock_guard guard(lock_);
    is_frozen_ |= freeze;
    return last_use_;
}

CUresult StreamBox::record_last_use() {
    std::unique_lock guard(lock_);
    EventRef seen = last_use_, fresh;
    const bool is_reusable = seen && !is_frozen_;
    if (is_reusable) seen->note_record(queue());
    guard.unlock();
    if (is_reusable) {
        ContextScope scope;
        CUDA_CORE_TRY(scope.enter(context));
        return record(*seen);
    }
    CUDA_CORE_TRY(record(fresh));
    guard.lock();
    const bool is_first = last_use_.get() == seen.get();
    if (is_first) {
        std::swap(last_use_, fresh);
        is_frozen_ = false;
    }
    guard.unlock();
    // Another thread has put a new event in place meanwhile, and may have recorded it before our work.
    return is_first ? CUDA_SUCCESS : record_last_use();
}

bool StreamBox::is_idle() {
    if (may_vanish()) {
        EventRef event = last_use();
        return event && event->is_settled();
    }
    CaptureBlocker blocker;
    return blocker.begin() && !is_capturing() && !relaxed_in(context, [this] { return driver.cuStreamQuery(handle); });
}

OpenStream::~OpenStream() {
    stream->closed = true;
    flush_cached_blocks.load()(stream.get());
}

CUresult create_stream(const ContextRef& context, unsigned flags, int priority, StreamRef& stream) {
    CUstream handle;
    CUDA_CORE_TRY(relaxed_in(context, [&] {
        return context->green ? driver.cuGreenCtxStreamCreate(&handle, context->green, flags, priority)
                              : driver.cuStreamCreateWithPriority(&handle, flags, priority);
    }));
    stream = new StreamBox(StreamBox::owned, handle, context);
    std::lock_guard guard(made_lock);
    made_streams[handle] = stream.get();
    return CUDA_SUCCESS;
}

bool is_own_stream(CUstream handle) { return bool(find_own(handle)); }

std::vector<StreamRef> own_streams() {
    std::vector<StreamRef> streams;
    std::lock_guard guard(made_lock);
    for (const auto& [handle, stream] : made_streams) {
        if (stream->try_retain()) streams.push_back(StreamRef::adopt(stream));
    }
    return streams;
}

CUresult borrow_stream(CUstream handle, PyObject* owner, StreamRef& stream) {
    if (!handle || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD) {
        stream = unbound_stream(handle ? handle : CU_STREAM_LEGACY, 0);
        return CUDA_SUCCESS;
    }
    if ((stream = find_own(handle))) return CUDA_SUCCESS;
    CUcontext context_handle;
    ContextRef context;
    if (CUresult refusal = driver.cuStreamGetCtx(handle, &context_handle)) {
        // From CUDA 12.5 to 12.9, this form of the call refuses a green context's stream.
        CUgreenCtx green = nullptr;
        if (refusal != CUDA_ERROR_NOT_SUPPORTED || driver.cuStreamGetGreenCtx(handle, &green) || !green) return refusal;
        CUDA_CORE_TRY(driver.cuCtxFromGreenCtx(&context_handle, green));
    }
    CUDA_CORE_TRY(find_context(context_handle, context));
    if (!context) return CUDA_ERROR_INVALID_HANDLE;
    any_shared_stream.store(true, std::memory_order_relaxed);
    stream = context->green ? new StreamBox(StreamBox::borrowed, handle, context) : intern(handle, context);
    if (owner) {
        StreamRef shared = std::exchange(stream, new StreamBox(StreamBox::borrowed, handle, context));
        stream->shared = std::move(shared);
        stream->owner = new PythonBox(owner);
    }
    return CUDA_SUCCESS;
}

void forget_streams() {
    for (StreamRef& stream : of_this_thread<LatestDefaults>().streams) stream.reset();
    BorrowedStreams dropped;
    std::lock_guard guard(borrowed_lock);
    dropped.swap(borrowed_streams);
}

StreamRef unbound_stream(CUstream handle, int default_device) {
    auto make = [](CUstream handle, int device) {
        auto box = new StreamBox(StreamBox::unbound, handle, nullptr);
        box->default_device = device;
        if (device == 0) box->make_immortal();
        return box;
    };
    static StreamBox* const common[] = {make(CU_STREAM_LEGACY, 0), make(CU_STREAM_PER_THREAD, 0)};
    return default_device ? make(handle, default_device) : common[handle == CU_STREAM_PER_THREAD];
}

StreamRef default_stream(CUstream handle, const ContextRef& context) {
    bool is_per_thread = handle == CU_STREAM_PER_THREAD;
    StreamRef& latest = of_this_thread<LatestDefaults>().streams[is_per_thread];
    if (latest && latest->context.get() == context.get()) return latest;
    StreamRef stream = is_per_thread ? new StreamBox(StreamBox::per_thread, handle, context)
                                     : new StreamBox(StreamBox::legacy, CU_STREAM_LEGACY, context);
    if (is_per_thread) stream->thread = thread_serial();
    if (context->is_immortal()) latest = stream;
    return stream;
}

CUresult bind_unbound(StreamRef& stream) {
    ContextRef context;
    CUDA_CORE_TRY(current_context(context));
    if (!context) CUDA_CORE_TRY(primary_context(stream->default_device, context));
    stream = default_stream(stream->handle, context);
    return CUDA_SUCCESS;
}

}  // namespace cuda_core
