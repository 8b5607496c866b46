#include "wait.hpp"

#include <algorithm>

#include "_driver/os.hpp"

namespace cuda_core {

using namespace std::chrono_literals;

template <class Query>
CUresult Wait::poll(Query query, bool may_spin) {
    return without_gil([&] {
        CUresult status = query();
        if (status != CUDA_ERROR_NOT_READY) return status;
        const auto resumed = Clock::now();
        if (start_ == Clock::time_point()) start_ = resumed;
        for (auto now = resumed; status == CUDA_ERROR_NOT_READY && now - resumed < 20ms; now = Clock::now()) {
            // Spin through short waits as the driver does. After that, sleeping adds about a hundredth to the wait.
            if (!may_spin || now - start_ > 10ms) {
                std::this_thread::sleep_for(std::min<Clock::duration>((now - start_) / 100, 1ms) + 1us);
            }
            status = query();
        }
        return status;
    });
}

CUresult Wait::resume(StreamBox* stream) {
    ContextScope scope;
    RelaxedCapture relaxed;
    CUDA_CORE_TRY(scope.enter(stream->context));
    if (any_capture()) relaxed.enter();
    auto query = [&] { return driver.cuStreamQuery(stream->handle); };
    if (end_) {
        CUDA_CORE_TRY(resume(end_.get()));
        if (query() == CUDA_ERROR_NOT_READY) return CUDA_SUCCESS;
    } else if (os::is_main_thread()) {
        CUresult status = poll(query, true);
        if (status == CUDA_ERROR_NOT_READY) CUDA_CORE_TRY(stream->record(end_));
        CUDA_CORE_TRY(status);
        // A synchronisation would cost as much again. A shared stream may have run someone else's kernel that prints.
        if (!stream->needs_sync && !stream->is_shared) return CUDA_SUCCESS;
    }
    stream->needs_sync.store(false, std::memory_order_relaxed);
    return driver.cuStreamSynchronize(stream->handle);
}

CUresult Wait::resume(EventBox* event) {
    return relaxed_in(event->context, [&] {
        if (os::is_main_thread()) {
            const bool may_spin = !(event->flags & CU_EVENT_BLOCKING_SYNC);
            CUDA_CORE_TRY(poll([&] { return driver.cuEventQuery(event->handle); }, may_spin));
            if (!event->needs_sync && !event->is_shared) return CUDA_SUCCESS;
        }
        event->needs_sync.store(false, std::memory_order_relaxed);
        return driver.cuEventSynchronize(event->handle);
    });
}

CUresult Wait::resume(Submission* work) {
    const CUresult status = resume(work->stream.get());
    if (!status) work->note_done();
    // Before a signal handler can close the stream or change the context. If no event can be recorded, this waits.
    work->finish();
    return status;
}

CUresult Wait::resume(ContextBox* context) {
    if (!os::is_main_thread()) return driver.cuCtxSynchronize();
    const StreamRef keeper = default_stream(CU_STREAM_LEGACY, context);
    bool is_recorded = bool(end_);
    if (!is_recorded && !(end_ = keeper->spare_event.exchange(nullptr))) {
        CUDA_CORE_TRY(create_event(keeper->context, CU_EVENT_DISABLE_TIMING, end_));
    }
    auto query = [&, handle = end_->handle] {
        if (!std::exchange(is_recorded, true)) CUDA_CORE_TRY(driver.cuCtxRecordEvent(context->handle, handle));
        CUDA_CORE_TRY(driver.cuEventQuery(handle));
        return driver.cuCtxSynchronize();
    };
    CUDA_CORE_TRY(poll(query, true));
    keeper->spare_event.exchange(std::move(end_));
    return CUDA_SUCCESS;
}

}  // namespace cuda_core
