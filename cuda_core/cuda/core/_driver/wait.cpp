#include "wait.hpp"

#include <algorithm>

#include "os.hpp"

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
    if (os::is_main_thread()) {
        CUDA_CORE_TRY(poll([&] { return driver.cuStreamQuery(stream->handle); }, true));
        // Only a synchronisation is promised to flush printf, and it costs as much again as the query.
        if (start_ == Clock::time_point() && stream->kind == StreamBox::owned && !stream->has_launched) {
            return CUDA_SUCCESS;
        }
    }
    stream->has_launched.store(false, std::memory_order_relaxed);
    return driver.cuStreamSynchronize(stream->handle);
}

CUresult Wait::resume(EventBox* event) {
    return relaxed_in(event->context, [&] {
        bool may_spin = !(event->flags & CU_EVENT_BLOCKING_SYNC);
        if (os::is_main_thread()) CUDA_CORE_TRY(poll([&] { return driver.cuEventQuery(event->handle); }, may_spin));
        return driver.cuEventSynchronize(event->handle);
    });
}

}  // namespace cuda_core
