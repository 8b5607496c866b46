// Primary and created contexts, and each thread's stack of them.
#include "fake.h"

namespace fake {
namespace {

struct Primary {
    Ref<Context> context;
    int references = 0;
};

auto& primaries = *new std::map<CUdevice, Primary>;

// Plain data, because destructors still call the driver after a thread's own thread_local objects have gone.
constexpr int stack_limit = 64;
thread_local CUcontext stack[stack_limit];
thread_local int depth = 0;

Ref<Context> find_context(CUcontext handle) {
    require(handle, CUDA_ERROR_INVALID_CONTEXT);
    return find<Context>(handle);
}

// For queries, which are a fair way to ask whether there is a context: an error, but no violation.
Ref<Context> given_or_current(CUcontext handle = nullptr) {
    auto context = handle ? find_context(handle) : current_context_or_null();
    require(context != nullptr, CUDA_ERROR_INVALID_CONTEXT);
    return context;
}

void push(CUcontext handle) {
    find_context(handle);
    if (depth == stack_limit) violation(CUDA_ERROR_OUT_OF_MEMORY, "contexts are pushed and never popped");
    stack[depth++] = handle;
}

void synchronize(const Ref<Context>& context) {
    Operation operation{Operation::synchronize_context};
    operation.context = context;
    if (intercepted(operation)) return;
    for (const auto& ticket : pending_work(context)) wait_for(ticket);
}

}  // namespace

Ref<Context> current_context_or_null() {
    if (!depth) return nullptr;
    auto context = try_find<Context>(stack[depth - 1]);
    if (!context) violation(CUDA_ERROR_CONTEXT_IS_DESTROYED, "the current context is destroyed");
    return context;
}

Ref<Context> current_context() {
    auto context = current_context_or_null();
    if (!context) violation(CUDA_ERROR_INVALID_CONTEXT, "no current context");
    return context;
}

FAKE_ENTRY(cuDevicePrimaryCtxRetain, 7000, CUcontext* out, CUdevice device) {
    check_device(device);
    Primary& primary = primaries[device];
    if (!primary.context) {
        primary.context = create<Context>(false);
        primary.context->device = device;
    }
    put(out, primary.context->handle);
    primary.references++;
}

FAKE_ENTRY(cuDevicePrimaryCtxRelease, 11000, CUdevice device) {
    check_device(device);
    if (!primaries[device].references) violation(CUDA_ERROR_INVALID_CONTEXT, "the primary context is not retained");
    primaries[device].references--;
}

FAKE_ENTRY(cuDevicePrimaryCtxGetState, 7000, CUdevice device, unsigned* flags, int* active) {
    check_device(device);
    put(flags, 0);
    put(active, primaries[device].references > 0);
}

FAKE_ENTRY(cuCtxCreate, 12050, CUcontext* out, CUctxCreateParams*, unsigned flags, CUdevice device) {
    check_device(device);
    require(out);
    auto context = create<Context>();
    context->device = device;
    context->flags = flags;
    push(*out = (CUcontext)context->handle);
}

FAKE_ENTRY(cuCtxCreate, 3020, CUcontext* out, unsigned flags, CUdevice device) {
    entry_cuCtxCreate_12050(out, nullptr, flags, device);
}

FAKE_ENTRY(cuCtxDestroy, 4000, CUcontext handle) {
    auto context = find_context(handle);
    if (context == primaries[context->device].context) violation(CUDA_ERROR_INVALID_CONTEXT, "a primary context");
    if (depth && stack[depth - 1] == handle) depth--;
    destroy(*context);
}

FAKE_ENTRY(cuCtxGetCurrent, 4000, CUcontext* out) { put(out, depth ? stack[depth - 1] : nullptr); }

FAKE_ENTRY(cuCtxSetCurrent, 4000, CUcontext handle) {
    if (handle) find_context(handle);
    if (depth) depth--;
    if (handle) push(handle);
}

FAKE_ENTRY(cuCtxPushCurrent, 4000, CUcontext handle) { push(handle); }

FAKE_ENTRY(cuCtxPopCurrent, 4000, CUcontext* out) {
    require(depth, CUDA_ERROR_INVALID_CONTEXT);
    put_optional(out, stack[--depth]);
}

FAKE_ENTRY(cuCtxGetDevice, 2000, CUdevice* device) { put(device, given_or_current()->device); }
FAKE_ENTRY(cuCtxGetDevice, 13000, CUdevice* device, CUcontext handle) { put(device, given_or_current(handle)->device); }
FAKE_ENTRY(cuCtxGetFlags, 7000, unsigned* flags) { put(flags, given_or_current()->flags); }
FAKE_ENTRY(cuCtxGetId, 12000, CUcontext handle, unsigned long long* id) { put(id, given_or_current(handle)->handle); }

FAKE_ENTRY(cuCtxGetApiVersion, 3020, CUcontext handle, unsigned* version) {
    given_or_current(handle);
    put(version, 3020);
}

FAKE_ENTRY(cuCtxSynchronize, 2000) { synchronize(current_context()); }
FAKE_ENTRY(cuCtxSynchronize, 13000, CUcontext handle) {
    synchronize(handle ? find_context(handle) : current_context());
}

FAKE_ENTRY(cuCtxEnablePeerAccess, 4000, CUcontext handle, unsigned flags) {
    auto context = current_context(), peer = find_context(handle);
    require(flags == 0);
    require(peer->device != context->device && setting("PEER_ACCESS", 1), CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    require(!std::exchange(context->peers[peer->handle], true), CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
}

FAKE_ENTRY(cuCtxDisablePeerAccess, 4000, CUcontext handle) {
    require(current_context()->peers.erase(find_context(handle)->handle), CUDA_ERROR_PEER_ACCESS_NOT_ENABLED);
}

FAKE_EXPORT int fake_context_depth() { return depth; }

FAKE_ENTRY(cuCtxGetLimit, 3010, size_t* out, CUlimit limit) {
    require(limit < CU_LIMIT_MAX, CUDA_ERROR_UNSUPPORTED_LIMIT);
    put(out, current_context()->limits.try_emplace(limit, 1024).first->second);
}

FAKE_ENTRY(cuCtxSetLimit, 3010, CUlimit limit, size_t value) {
    require(limit < CU_LIMIT_MAX, CUDA_ERROR_UNSUPPORTED_LIMIT);
    require(value <= size_t{1} << 40);
    current_context()->limits[limit] = value;
}

}  // namespace fake
