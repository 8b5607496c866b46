// Green contexts. Multiprocessors are only counted, and come in aligned groups of eight.
#include "fake.h"

namespace fake {
namespace {

constexpr unsigned group_size = 8;

struct Resources : Object {
    static constexpr const char* kind = "resource descriptor";
    CUdevice device = 0;
    unsigned sm_count = 0;
    std::map<int, CUdevResource> others;
};

struct Green : Object {
    static constexpr const char* kind = "green context";
    Ref<Context> context;
    Ref<Resources> resources;
};

// The private bytes of a resource hold its device, and whether it came from a split.
CUdevResource blank(CUdevResourceType type, CUdevice device, bool is_part = false) {
    CUdevResource resource{type};
    resource._internal_padding[0] = device;
    resource._internal_padding[1] = is_part;
    return resource;
}

CUdevResource multiprocessors(CUdevice device, unsigned count, bool is_part, unsigned alignment = group_size) {
    CUdevResource resource = blank(count ? CU_DEV_RESOURCE_TYPE_SM : CU_DEV_RESOURCE_TYPE_INVALID, device, is_part);
    resource.sm = {count, alignment, alignment};
    return resource;
}

CUdevResource query(CUdevice device, CUdevResourceType type, const Ref<Resources>& given = nullptr) {
    check_device(device);
    if (type == CU_DEV_RESOURCE_TYPE_SM) {
        unsigned all = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);
        return multiprocessors(device, given ? given->sm_count : all, false);
    }
    require(driver_version() >= 13010, CUDA_ERROR_INVALID_RESOURCE_TYPE);
    if (given && given->others.count(type)) return given->others[type];
    CUdevResource resource = blank(type, device);
#if CUDA_VERSION >= 13010
    if (type == CU_DEV_RESOURCE_TYPE_WORKQUEUE_CONFIG) resource.wqConfig = {device, 8, CU_WORKQUEUE_SCOPE_DEVICE_CTX};
#endif
    return resource;
}

CUdevice splittable(const CUdevResource* input) {
    require(input->type == CU_DEV_RESOURCE_TYPE_SM, CUDA_ERROR_INVALID_RESOURCE_TYPE);
    require(!input->_internal_padding[1], CUDA_ERROR_INVALID_RESOURCE_CONFIGURATION);
    return input->_internal_padding[0];
}

}  // namespace

FAKE_ENTRY(cuDeviceGetDevResource, 12040, CUdevice device, CUdevResource* out, CUdevResourceType type) {
    *out = query(device, type);
}

FAKE_ENTRY(cuCtxGetDevResource, 12040, CUcontext handle, CUdevResource* out, CUdevResourceType type) {
    auto context = find<Context>(handle);
    *out = query(context->device, type, context->green ? find<Green>(context->green)->resources : nullptr);
}

FAKE_ENTRY(cuGreenCtxGetDevResource, 12040, CUgreenCtx handle, CUdevResource* out, CUdevResourceType type) {
    auto green = find<Green>(handle);
    *out = query(green->context->device, type, green->resources);
}

FAKE_ENTRY(cuDevSmResourceSplitByCount, 12040, CUdevResource* result, unsigned* groups, const CUdevResource* input,
           CUdevResource* remainder, unsigned flags, unsigned least) {
    CUdevice device = splittable(input);
    require(least <= input->sm.smCount);
    unsigned step = flags & CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING ? 2 : group_size;
    unsigned size = std::max(step, (least + step - 1) / step * step), possible = input->sm.smCount / size;
    *groups = result ? std::min(*groups, possible) : possible;
    for (unsigned i = 0; result && i < *groups; i++) result[i] = multiprocessors(device, size, true, 0);
    if (remainder) *remainder = multiprocessors(device, input->sm.smCount - *groups * size, true, 0);
}

#if CUDA_VERSION >= 13010
FAKE_ENTRY(cuDevSmResourceSplit, 13010, CUdevResource* result, unsigned groups, const CUdevResource* input,
           CUdevResource* remainder, unsigned flags, CU_DEV_SM_RESOURCE_GROUP_PARAMS* wanted) {
    CUdevice device = splittable(input);
    unsigned left = input->sm.smCount;
    require(!flags);
    for (unsigned i = 0; i < groups; i++) {
        auto& group = wanted[i];
        unsigned alignment = group.coscheduledSmCount ? group.coscheduledSmCount : group_size;
        unsigned step = group.flags & CU_DEV_SM_RESOURCE_GROUP_BACKFILL ? 2 : alignment;
        require(group.preferredCoscheduledSmCount % alignment == 0);
        if (!group.smCount) group.smCount = left / step * step;
        require(group.smCount % step == 0 && group.smCount <= left && (group.smCount || !result),
                CUDA_ERROR_INVALID_RESOURCE_CONFIGURATION);
        left -= group.smCount;
        if (!result) continue;
        result[i] = multiprocessors(device, group.smCount, true, alignment);
        result[i].sm.flags = group.flags;
    }
    if (remainder) *remainder = multiprocessors(device, left, true, 2);
}
#endif

FAKE_ENTRY(cuDevResourceGenerateDesc, 12040, CUdevResourceDesc* out, CUdevResource* parts, unsigned count) {
    require(count);
    auto resources = create<Resources>(false);
    resources->device = parts[0]._internal_padding[0];
    for (CUdevResource* part = parts; part < parts + count; part++) {
        require(part->type, CUDA_ERROR_INVALID_RESOURCE_TYPE);
        require(part->_internal_padding[0] == resources->device, CUDA_ERROR_INVALID_RESOURCE_CONFIGURATION);
        if (part->type == CU_DEV_RESOURCE_TYPE_SM)
            resources->sm_count += part->sm.smCount;
        else
            resources->others[part->type] = *part;
    }
    put(out, resources->handle);
}

FAKE_ENTRY(cuGreenCtxCreate, 12040, CUgreenCtx* out, CUdevResourceDesc descriptor, CUdevice device, unsigned flags) {
    auto resources = find<Resources>(descriptor);
    require(flags == CU_GREEN_CTX_DEFAULT_STREAM && device == resources->device);
    auto green = create<Green>();
    green->resources = resources;
    green->context = create<Context>(false);
    green->context->device = device;
    green->context->green = *out = (CUgreenCtx)green->handle;
}

FAKE_ENTRY(cuGreenCtxDestroy, 12040, CUgreenCtx handle) {
    auto green = find<Green>(handle);
    destroy(*green->context);
    destroy(*green);
}

FAKE_ENTRY(cuCtxFromGreenCtx, 12040, CUcontext* out, CUgreenCtx handle) {
    put(out, find<Green>(handle)->context->handle);
}

FAKE_ENTRY(cuGreenCtxStreamCreate, 12050, CUstream* out, CUgreenCtx handle, unsigned flags, int priority) {
    require(flags == CU_STREAM_NON_BLOCKING);
    put(out, create_stream(find<Green>(handle)->context, flags, priority)->handle);
}

}  // namespace fake
