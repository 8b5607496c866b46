// Streams and host functions. Nothing here captures: see stream_hook.
#include <algorithm>

#include "fake.h"

namespace fake {
namespace {

constexpr int least_priority = 0, greatest_priority = -5;

Ref<Stream> default_stream(const Ref<Context>& context, uintptr_t alias) {
    thread_local auto& per_thread = *new std::map<uintptr_t, Ref<Stream>>;
    Ref<Stream>& stream = alias == 1 ? context->legacy_stream : per_thread[context->handle];
    if (!stream) {
        stream = create_stream(context, CU_STREAM_DEFAULT, 0, false);
        stream->alias = alias;
    }
    return stream;
}

// Asking about a default stream with no context is an error, but no violation.
Ref<Stream> queried_stream(CUstream handle) {
    require((uintptr_t)handle > 2 || current_context_or_null(), CUDA_ERROR_INVALID_CONTEXT);
    return find_stream(handle);
}

// The legacy stream is not finished until the blocking streams are.
Ref<Ticket> end_of(const Ref<Stream>& stream) {
    bool idle = !stream->last || stream->last->done;
    return stream->alias == 1 && idle ? enqueue({Operation::other, stream}) : stream->last;
}

void report_no_capture(CUstream handle, CUstreamCaptureStatus* status) {
    queried_stream(handle);
    put(status, CU_STREAM_CAPTURE_STATUS_NONE);
}

}  // namespace

Ref<Stream> create_stream(const Ref<Context>& context, unsigned flags, int priority, bool counted) {
    require(flags <= CU_STREAM_NON_BLOCKING);
    auto stream = create<Stream>(counted);
    stream->context = context;
    stream->flags = flags;
    stream->priority = std::clamp(priority, greatest_priority, least_priority);
    return stream;
}

Ref<Stream> find_stream(CUstream handle) {
    if ((uintptr_t)handle <= 2) return default_stream(current_context(), handle == CU_STREAM_PER_THREAD ? 2 : 1);
    auto stream = find<Stream>(handle);
    if (!object_at(stream->context->handle)) violation(CUDA_ERROR_CONTEXT_IS_DESTROYED, "its context is destroyed");
    return stream;
}

CUstreamCaptureMode& thread_capture_mode() {
    thread_local CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
    return mode;
}

FAKE_ENTRY(cuCtxGetStreamPriorityRange, 5050, int* least, int* greatest) {
    current_context();
    put_optional(least, least_priority);
    put_optional(greatest, greatest_priority);
}

FAKE_ENTRY(cuStreamCreateWithPriority, 5050, CUstream* out, unsigned flags, int priority) {
    put(out, create_stream(current_context(), flags, priority)->handle);
}

FAKE_ENTRY(cuStreamCreate, 2000, CUstream* out, unsigned flags) {
    put(out, create_stream(current_context(), flags, 0)->handle);
}

FAKE_ENTRY(cuStreamDestroy, 4000, CUstream handle) {
    if ((uintptr_t)handle <= 2) violation(CUDA_ERROR_INVALID_HANDLE, "a default stream");
    Operation operation{Operation::destroy_stream, find<Stream>(handle)};
    if (!intercepted(operation)) destroy(*operation.stream);
}

FAKE_ENTRY(cuStreamGetFlags, 5050, CUstream handle, unsigned* flags) { put(flags, queried_stream(handle)->flags); }
FAKE_ENTRY(cuStreamGetPriority, 5050, CUstream handle, int* out) { put(out, queried_stream(handle)->priority); }
FAKE_ENTRY(cuStreamGetId, 12000, CUstream handle, unsigned long long* id) { put(id, queried_stream(handle)->handle); }
FAKE_ENTRY(cuStreamGetCtx, 9020, CUstream handle, CUcontext* out) {
    auto context = queried_stream(handle)->context;
    require(!context->green || driver_version() < 12050 || driver_version() >= 13000, CUDA_ERROR_NOT_SUPPORTED);
    put(out, context->handle);
}

FAKE_ENTRY(cuStreamGetCtx, 12050, CUstream handle, CUcontext* out, CUgreenCtx* green) {
    auto context = queried_stream(handle)->context;
    put(out, context->handle);
    put_optional(green, context->green);
}

FAKE_ENTRY(cuStreamGetGreenCtx, 12040, CUstream handle, CUgreenCtx* green) {
    put(green, queried_stream(handle)->context->green);
}

FAKE_ENTRY(cuStreamGetDevice, 12080, CUstream handle, CUdevice* device) {
    put(device, queried_stream(handle)->context->device);
}

FAKE_ENTRY(cuStreamQuery, 2000, CUstream handle) {
    Operation operation{Operation::query_stream, find_stream(handle)};
    if (intercepted(operation)) return;
    auto end = end_of(operation.stream);
    require(!end || end->done, CUDA_ERROR_NOT_READY);
}

FAKE_ENTRY(cuStreamSynchronize, 2000, CUstream handle) {
    Operation operation{Operation::synchronize_stream, find_stream(handle)};
    if (!intercepted(operation)) wait_for(end_of(operation.stream));
}

FAKE_ENTRY(cuLaunchHostFunc, 10000, CUstream handle, CUhostFn function, void* data) {
    require(function);
    Operation operation{Operation::host_function, find_stream(handle)};
    operation.host_params = {function, data};
    submit(operation);
}

#if CUDA_VERSION >= 13020
FAKE_ENTRY(cuLaunchHostFunc, 13010, CUstream handle, CUhostFn function, void* data, unsigned) {
    FAKE_BODY(cuLaunchHostFunc, 10000)(handle, function, data);
}
#endif

FAKE_ENTRY(cuThreadExchangeStreamCaptureMode, 10010, CUstreamCaptureMode* mode) {
    require(mode && *mode <= CU_STREAM_CAPTURE_MODE_RELAXED);
    std::swap(*mode, thread_capture_mode());
}

FAKE_ENTRY(cuStreamIsCapturing, 10000, CUstream handle, CUstreamCaptureStatus* status) {
    report_no_capture(handle, status);
}

FAKE_ENTRY(cuStreamGetCaptureInfo, 12030, CUstream handle, CUstreamCaptureStatus* status, cuuint64_t*, CUgraph*,
           const CUgraphNode**, const CUgraphEdgeData**, size_t*) {
    report_no_capture(handle, status);
}

}  // namespace fake
