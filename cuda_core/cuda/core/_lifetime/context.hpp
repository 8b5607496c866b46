// Contexts, and the guards that make one current for a scope.
#pragma once

#include "resource.hpp"

#pragma GCC visibility push(default)
namespace cuda_core {

inline constexpr int max_devices = 256;

// A primary context (kept for the life of the process), a green context of ours, or someone else's context.
struct ContextBox : Resource {
    ContextBox(CUcontext handle, int device, CUgreenCtx green = nullptr);
    ~ContextBox() override;
    bool ready() override;

    const CUcontext handle;
    const int device;
    const CUgreenCtx green;
};
using ContextRef = Ref<ContextBox>;

CUresult primary_context(int device, ContextRef& context);
std::vector<ContextRef> started_primary_contexts();

// The box of any context handle. Empty for a null handle.
CUresult find_context(CUcontext handle, ContextRef& context);

// The calling thread's context, or empty. It is never cached: other libraries push and pop it.
CUresult current_context(ContextRef& context);

// The context in which a device's methods work on this thread: the one last chosen for it, or else its primary context.
CUresult device_context(int device, ContextRef& context);
void choose_context(const ContextRef& context);

// Makes a context current until the end of the scope.
class ContextScope {
public:
    ContextScope() = default;
    ContextScope(const ContextScope&) = delete;
    ~ContextScope() {
        if (pushes_) leave();
    }

    CUresult enter(CUcontext context) {
        CUcontext current;
        if (!driver.cuCtxGetCurrent(&current) && current == context) return CUDA_SUCCESS;
        CUDA_CORE_TRY(driver.cuCtxPushCurrent(context));
        ++pushes_;
        return CUDA_SUCCESS;
    }
    CUresult enter(const ContextRef& context) { return enter(context->handle); }

    // Tries twice, for a release: the program cannot repeat that.
    CUresult insist(const ContextRef& context) { return enter(context) ? enter(context) : CUDA_SUCCESS; }

private:
    void leave();

    int pushes_ = 0;
};

// The context that a thread has last chosen for each device. It is replaced, never changed.
struct ChosenContexts : Resource {
    std::vector<ContextRef> by_device;
};

// Undoes any choice of a context from begin() to the end of the scope. It is for finalizers and signal handlers that we
// run in the middle of another call. The rest of a call on a default stream would go to the other context's stream.
class KeptContext {
public:
    KeptContext() = default;
    KeptContext(const KeptContext&) = delete;
    ~KeptContext() {
        if (is_on_) restore();
    }
    void begin();

private:
    void restore();

    CUcontext handle_ = nullptr;
    ContextRef known_;
    Ref<ChosenContexts> chosen_;
    bool is_on_ = false;
};

// Lets this thread make calls that would otherwise invalidate a global-mode capture, whichever library began it.
class RelaxedCapture {
public:
    RelaxedCapture() = default;
    RelaxedCapture(const RelaxedCapture&) = delete;
    ~RelaxedCapture() {
        if (previous_ != CU_STREAM_CAPTURE_MODE_RELAXED) driver.cuThreadExchangeStreamCaptureMode(&previous_);
    }
    void enter() {
        if (previous_ == CU_STREAM_CAPTURE_MODE_RELAXED) driver.cuThreadExchangeStreamCaptureMode(&previous_);
    }

private:
    CUstreamCaptureMode previous_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

// Both guards: for calls in `context` that must not disturb any capture.
class RelaxedScope {
public:
    CUresult enter(const ContextRef& context) {
        relaxed_.enter();
        return scope_.enter(context);
    }

private:
    RelaxedCapture relaxed_;
    ContextScope scope_;
};

template <class Call>
CUresult relaxed_call(Call call) {
    RelaxedCapture relaxed;
    relaxed.enter();
    return call();
}

template <class Call>
CUresult relaxed_in(const ContextRef& context, Call call) {
    ContextScope scope;
    CUDA_CORE_TRY(scope.insist(context));
    return relaxed_call(call);
}

}  // namespace cuda_core
#pragma GCC visibility pop
