// A range of memory, and what the driver knows of it.
#pragma once

#include "tracked.hpp"

#pragma GCC visibility push(default)
namespace cuda_core {

// What the driver knows of an address. Ordinary host memory is unknown to it.
struct Placement {
    bool is_known = false;
    bool is_host = false;
    bool is_managed = false;
    int device = -1;
    // The address for kernels. It differs for host memory that was pinned in place, on systems such as WSL.
    CUdeviceptr on_device = 0;
};
CUresult locate(CUdeviceptr address, Placement& placement);

// Whether kernels on `device`, whose context must be current, can use an address with that placement.
bool is_reachable(CUdeviceptr address, const Placement& placement, int device);

struct MemoryBox : Tracked {
    MemoryBox(CUdeviceptr address, size_t size, Order order, StreamRef free_stream = nullptr)
        : Tracked(order, std::move(free_stream)), address(address), size(size) {}
    Extent extent() const override { return {address, size}; }

    const CUdeviceptr address;
    const size_t size;
    std::atomic<int> reachable_from{-1};  // The device last seen to reach it, to check once only.
};
using MemoryRef = Ref<MemoryBox>;

// Memory that a Python memory resource frees: `deallocate(owner, box)` runs once, with the GIL.
struct PythonMemory : MemoryBox {
    using Deallocate = void (*)(PyObject*, MemoryBox*);
    PythonMemory(CUdeviceptr address, size_t size, StreamRef stream, PyObject* resource, Deallocate deallocate);
    ~PythonMemory() override;
    const Deallocate deallocate;
};

}  // namespace cuda_core
#pragma GCC visibility pop
