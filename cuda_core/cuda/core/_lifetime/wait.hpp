// Waiting for the GPU in a way that Ctrl-C can interrupt.
#pragma once

#include <chrono>

#include "submission.hpp"

#pragma GCC visibility push(default)
namespace cuda_core {

// The driver's own waits ignore signals, so the main thread polls. Each resume() returns CUDA_ERROR_NOT_READY after a
// short slice, for the caller to run Python's signal handlers and resume again. Other threads block in the driver.
class Wait {
public:
    CUresult resume(StreamBox* stream);
    CUresult resume(EventBox* event);
    // For the stream of an operation, after its `finish_before_wait`.
    CUresult resume(Submission* work);
    // For all the work in a context, which must be current, and where nothing may be capturing. It needs CUDA 12.5.
    CUresult resume(ContextBox* context);

private:
    using Clock = std::chrono::steady_clock;

    template <class Query>
    CUresult poll(Query query, bool may_spin);

    Clock::time_point start_;
    EventRef end_;  // Of a context's work, or of a long wait for a stream, which other threads might never leave idle.
};

}  // namespace cuda_core
#pragma GCC visibility pop
