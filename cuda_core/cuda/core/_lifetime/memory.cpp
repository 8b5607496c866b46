#include "memory.hpp"

#include <algorithm>

namespace cuda_core {

CUresult locate(CUdeviceptr address, Placement& placement) {
    unsigned type = 0, is_managed = 0;
    int device = -1;
    CUdeviceptr on_device = 0;
    CUpointer_attribute names[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                                   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_DEVICE_POINTER};
    void* values[] = {&type, &is_managed, &device, &on_device};
    CUDA_CORE_TRY(driver.cuPointerGetAttributes(4, names, values, address));
    bool is_host = !is_managed && (!type || type == CU_MEMORYTYPE_HOST);
    placement = {type || is_managed, is_host, is_managed != 0, type || is_managed ? std::max(device, -1) : -1};
    placement.on_device = is_host && on_device ? on_device : address;
    return CUDA_SUCCESS;
}

bool is_reachable(CUdeviceptr address, const Placement& placement, int device) {
    if (!placement.is_known) {
        int is_pageable = 0;
        driver.cuDeviceGetAttribute(&is_pageable, CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS, device);
        return is_pageable;
    }
    if (placement.is_managed || (!placement.is_host && placement.device == device)) return true;
    // Host memory of a pool or a mapping belongs to no context, and is open only to the devices given access.
    CUcontext owner = nullptr;
    if (placement.is_host && (driver.cuPointerGetAttribute(&owner, CU_POINTER_ATTRIBUTE_CONTEXT, address) || owner)) {
        return true;
    }
    unsigned long long access = 0;
    return !driver.cuPointerGetAttribute(&access, CU_POINTER_ATTRIBUTE_ACCESS_FLAGS, address) && access;
}

PythonMemory::PythonMemory(CUdeviceptr address, size_t size, StreamRef stream, PyObject* resource,
                           Deallocate deallocate)
    : MemoryBox(address, size, in_stream, std::move(stream)), deallocate(deallocate) {
    owner = new PythonBox(resource);
}

PythonMemory::~PythonMemory() {
    auto call = [this] {
        with_python([this] { deallocate(static_cast<PythonBox&>(*owner).object, this); });
        return CUDA_SUCCESS;
    };
    StreamRef stream = free_stream();
    if (!stream || relaxed_in(stream->context, call)) call();
}

}  // namespace cuda_core
