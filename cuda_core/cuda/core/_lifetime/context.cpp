#include "context.hpp"

#include <unordered_map>

#include "capture.hpp"

namespace cuda_core {
namespace {

std::atomic<ContextBox*> primaries[max_devices];
std::atomic<int> primaries_end{0};

auto& green_contexts = *new std::unordered_map<CUcontext, ContextBox*>;
PythonLock registry_lock;

struct Chosen : Resource {
    Ref<ChosenContexts> now = new ChosenContexts;
};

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
    report(relaxed_call([this] { return driver.cuGreenCtxDestroy(green); }), "Destroying a green context");
}

bool ContextBox::ready() { return !green || !any_capture(device); }

CUresult primary_context(int device, ContextRef& context) {
    if (device < 0 || device >= max_devices) return CUDA_ERROR_INVALID_DEVICE;
    if (!primaries[device]) {
        CUcontext handle;
        CUDA_CORE_TRY(relaxed_call([&] { return driver.cuDevicePrimaryCtxRetain(&handle, device); }));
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

std::vector<ContextRef> started_primary_contexts() {
    std::vector<ContextRef> started;
    for (int device = 0, end = primaries_end; device < end; ++device) {
        if (ContextBox* box = primaries[device]) started.emplace_back(box);
    }
    return started;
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
    const auto& chosen = of_this_thread<Chosen>().now->by_device;
    if (size_t(device) >= chosen.size() || !chosen[device]) return primary_context(device, context);
    context = chosen[device];
    return CUDA_SUCCESS;
}

void choose_context(const ContextRef& context) {
    Ref<ChosenContexts>& now = of_this_thread<Chosen>().now;
    const size_t device = context->device;
    if (device < now->by_device.size() && now->by_device[device].get() == context.get()) return;
    Ref<ChosenContexts> next = new ChosenContexts;
    next->by_device = now->by_device;
    next->by_device.resize(std::max(next->by_device.size(), device + 1));
    next->by_device[device] = context;
    std::swap(now, next);
}

void KeptContext::begin() {
    if (is_on_ || driver.cuCtxGetCurrent(&handle_)) return;
    is_on_ = true;
    known_ = known_context(handle_);
    chosen_ = of_this_thread<Chosen>().now;
}

void KeptContext::restore() {
    std::swap(of_this_thread<Chosen>().now, chosen_);
    CUcontext now;
    if (driver.cuCtxGetCurrent(&now) || now == handle_) return;
    report(driver.cuCtxSetCurrent(handle_), "Restoring the caller's context");
}

void ContextScope::leave() {
    CUcontext popped;
    while (pushes_--) report(driver.cuCtxPopCurrent(&popped), "Restoring the caller's context");
}

}  // namespace cuda_core
