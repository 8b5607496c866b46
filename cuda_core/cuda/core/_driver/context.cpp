#include "context.hpp"

#include <unordered_map>

namespace cuda_core {
namespace {

std::atomic<ContextBox*> primaries[max_devices];
std::atomic<int> primaries_end{0};

auto& green_contexts = *new std::unordered_map<CUcontext, ContextBox*>;
SpinLock registry_lock;

thread_local std::vector<ContextRef> chosen_contexts;  // By device.

std::atomic<int> all_captures{0};
std::atomic<int> device_captures[max_devices];

ContextRef known_context(CUcontext handle) {
    for (int device = 0, end = primaries_end; device < end; ++device) {
        ContextBox* box = primaries[device];
        if (box && box->handle == handle) return box;
    }
    std::lock_guard guard(registry_lock);
    auto found = green_contexts.find(handle);
    return ContextRef::adopt(found != green_contexts.end() && found->second->try_retain() ? found->second : nullptr);
}

}  // namespace

ContextBox::ContextBox(CUcontext handle, int device, CUgreenCtx green) : handle(handle), device(device), green(green) {
    if (!green) return;
    std::lock_guard guard(registry_lock);
    green_contexts[handle] = this;
}

ContextBox::~ContextBox() {
    if (!green) return;
    {
        std::lock_guard guard(registry_lock);
        green_contexts.erase(handle);
    }
    RelaxedCapture relaxed;
    relaxed.enter();
    report(driver.cuGreenCtxDestroy(green), "Destroying a green context");
}

bool ContextBox::ready() { return !green || !any_capture(device); }

CUresult primary_context(int device, ContextRef& context) {
    if (device < 0 || device >= max_devices) return CUDA_ERROR_INVALID_DEVICE;
    if (!primaries[device]) {
        CUcontext handle;
        RelaxedCapture relaxed;
        relaxed.enter();
        CUDA_CORE_TRY(driver.cuDevicePrimaryCtxRetain(&handle, device));
        std::lock_guard guard(registry_lock);
        if (!primaries[device]) {
            auto box = new ContextBox(handle, device);
            box->make_immortal();
            primaries[device] = box;
            primaries_end = std::max(primaries_end.load(), device + 1);
        }
    }
    context = primaries[device].load();
    return CUDA_SUCCESS;
}

CUresult find_context(CUcontext handle, ContextRef& context) {
    context = handle ? known_context(handle) : nullptr;
    if (context || !handle) return CUDA_SUCCESS;
    ContextScope scope;
    CUdevice device;
    unsigned flags;
    int is_active;
    CUDA_CORE_TRY(scope.enter(handle));
    CUDA_CORE_TRY(driver.cuCtxGetDevice(&device));
    // It may be the primary context, started by another library. Retaining one that is not active would create it.
    CUDA_CORE_TRY(driver.cuDevicePrimaryCtxGetState(device, &flags, &is_active));
    if (is_active) CUDA_CORE_TRY(primary_context(device, context));
    if (!context || context->handle != handle) context = new ContextBox(handle, device);
    return CUDA_SUCCESS;
}

CUresult current_context(ContextRef& context) {
    CUcontext handle;
    CUDA_CORE_TRY(driver.cuCtxGetCurrent(&handle));
    return find_context(handle, context);
}

CUresult device_context(int device, ContextRef& context) {
    if (size_t(device) >= chosen_contexts.size() || !chosen_contexts[device]) return primary_context(device, context);
    context = chosen_contexts[device];
    return CUDA_SUCCESS;
}

void choose_context(const ContextRef& context) {
    if (size_t(context->device) >= chosen_contexts.size()) chosen_contexts.resize(context->device + 1);
    chosen_contexts[context->device] = context;
}

void ContextScope::leave() {
    CUcontext popped;
    while (pushes_--) report(driver.cuCtxPopCurrent(&popped), "Restoring the caller's context");
}

void note_capture(int device, int change) {
    device_captures[device] += change;
    all_captures += change;
}

bool any_capture() { return all_captures.load(std::memory_order_relaxed); }
bool any_capture(int device) { return device_captures[device]; }

}  // namespace cuda_core
