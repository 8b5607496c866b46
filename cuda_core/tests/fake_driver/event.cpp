// Events. Their times are the host's.
#include "fake.h"

namespace fake {
namespace {

Operation event_operation(Operation::Kind kind, CUevent handle, const Ref<Stream>& stream, unsigned flags = 0) {
    Operation operation{kind, stream};
    operation.event = find<Event>(handle);
    operation.event_flags = flags;
    return operation;
}

void check_context(const Event& event, const Ref<Context>& context) {
    // A green context shares events with the other contexts of its device.
    bool shared = (event.context->green || context->green) && event.context->device == context->device;
    if (event.context != context && !shared) violation(CUDA_ERROR_INVALID_HANDLE, "the event is of another context");
}

void record(CUevent handle, CUstream stream, unsigned flags) {
    auto operation = event_operation(Operation::record_event, handle, find_stream(stream), flags);
    check_context(*operation.event, operation.stream->context);
    if (intercepted(operation)) return;
    require(flags == CU_EVENT_RECORD_DEFAULT, CUDA_ERROR_ILLEGAL_STATE);
    operation.event->recorded = enqueue(operation);
}

}  // namespace

FAKE_ENTRY(cuEventCreate, 2000, CUevent* out, unsigned flags) {
    auto context = current_context();
    require(out && flags < 8 && (!(flags & CU_EVENT_INTERPROCESS) || flags & CU_EVENT_DISABLE_TIMING));
    auto event = create<Event>();
    event->context = context;
    event->flags = flags;
    put(out, event->handle);
}

FAKE_ENTRY(cuEventDestroy, 4000, CUevent handle) { destroy(*find<Event>(handle)); }
FAKE_ENTRY(cuEventRecord, 2000, CUevent handle, CUstream stream) { record(handle, stream, 0); }
FAKE_ENTRY(cuEventRecordWithFlags, 11010, CUevent handle, CUstream stream, unsigned flags) {
    record(handle, stream, flags);
}

FAKE_ENTRY(cuCtxRecordEvent, 12050, CUcontext context_handle, CUevent handle) {
    Operation check{Operation::synchronize_context};
    check.context = context_handle ? find<Context>(context_handle) : current_context();
    auto event = find<Event>(handle);
    check_context(*event, check.context);
    if (intercepted(check)) return;
    Operation join{Operation::other, create_stream(check.context, CU_STREAM_NON_BLOCKING, 0, false)};
    join.after = pending_work(check.context);
    event->recorded = enqueue(join);
    destroy(*join.stream);
}

FAKE_ENTRY(cuStreamWaitEvent, 3020, CUstream stream, CUevent handle, unsigned flags) {
    auto operation = event_operation(Operation::wait_event, handle, find_stream(stream), flags);
    if (operation.event->recorded) operation.after = {operation.event->recorded};
    submit(operation);
}

FAKE_ENTRY(cuEventQuery, 2000, CUevent handle) {
    auto operation = event_operation(Operation::query_event, handle, nullptr);
    if (intercepted(operation)) return;
    require(!operation.event->recorded || operation.event->recorded->done, CUDA_ERROR_NOT_READY);
}

FAKE_ENTRY(cuEventSynchronize, 2000, CUevent handle) {
    auto operation = event_operation(Operation::synchronize_event, handle, nullptr);
    if (!intercepted(operation)) wait_for(operation.event->recorded);
}

FAKE_ENTRY(cuEventElapsedTime, 2000, float* milliseconds, CUevent start_handle, CUevent end_handle) {
    auto start = find<Event>(start_handle), end = find<Event>(end_handle);
    require(!((start->flags | end->flags) & CU_EVENT_DISABLE_TIMING), CUDA_ERROR_INVALID_HANDLE);
    require(start->recorded && end->recorded && start->context->device == end->context->device,
            CUDA_ERROR_INVALID_HANDLE);
    require(start->recorded->done && end->recorded->done, CUDA_ERROR_NOT_READY);
    put(milliseconds, end->recorded->milliseconds - start->recorded->milliseconds);
}

FAKE_ENTRY(cuEventElapsedTime, 12080, float* milliseconds, CUevent start, CUevent end) {
    FAKE_BODY(cuEventElapsedTime, 2000)(milliseconds, start, end);
}

}  // namespace fake
