// Occupancy from the thread, register and shared-memory limits alone: plausible figures, not the hardware's.
#include <algorithm>

#include "fake.h"

namespace fake {
namespace {

int shared_overhead(Kernel& kernel, CUdevice device) {
    return kernel.attribute(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, device) +
           attribute(CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK, device);
}

CUdevice device_for(const CUlaunchConfig* config) {
    require(config);
    return find_stream(config->hStream)->context->device;
}

}  // namespace

int blocks_per_multiprocessor(Kernel& kernel, CUdevice device, int threads, size_t dynamic_shared) {
    require(threads > 0);
    if (threads > kernel.attribute(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, device)) return 0;
    if (dynamic_shared > (size_t)kernel.attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, device)) return 0;
    threads = (threads + 31) / 32 * 32;
    int registers = threads * std::max((kernel.attribute(CU_FUNC_ATTRIBUTE_NUM_REGS, device) + 7) / 8 * 8, 8);
    int shared = std::max<int>(dynamic_shared + shared_overhead(kernel, device), 1);
    return std::min({attribute(CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR, device),
                     attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, device) / threads,
                     attribute(CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR, device) / registers,
                     attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, device) / shared});
}

FAKE_ENTRY(cuOccupancyMaxActiveBlocksPerMultiprocessor, 6050, int* blocks, CUfunction function, int threads,
           size_t shared) {
    put(blocks, blocks_per_multiprocessor(*find_kernel(function), current_context()->device, threads, shared));
}

FAKE_ENTRY(cuOccupancyMaxPotentialBlockSize, 6050, int* grid, int* block, CUfunction function,
           CUoccupancyB2DSize shared_for, size_t shared, int limit) {
    auto kernel = find_kernel(function);
    CUdevice device = current_context()->device;
    require(limit >= 0);
    int largest = kernel->attribute(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, device);
    int best_blocks = 0, best_threads = 0;
    for (int threads = limit ? std::min(limit, largest) : largest; threads > 0; threads = (threads - 1) / 32 * 32) {
        if (shared_for) {
            Unlocked unlocked;
            shared = shared_for(threads);
        }
        int blocks = blocks_per_multiprocessor(*kernel, device, threads, shared);
        if (blocks * threads > best_blocks * best_threads) best_blocks = blocks, best_threads = threads;
    }
    put(grid, best_blocks * attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device));
    put(block, best_threads);
}

FAKE_ENTRY(cuOccupancyAvailableDynamicSMemPerBlock, 10020, size_t* size, CUfunction function, int blocks, int threads) {
    auto kernel = find_kernel(function);
    CUdevice device = current_context()->device;
    require(blocks > 0 && blocks <= blocks_per_multiprocessor(*kernel, device, threads, 0));
    int share = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, device) / blocks;
    put(size, std::min(share - shared_overhead(*kernel, device),
                       kernel->attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, device)));
}

FAKE_ENTRY(cuOccupancyMaxPotentialClusterSize, 11070, int* size, CUfunction function, const CUlaunchConfig* config) {
    bool large =
        find_kernel(function)->attribute(CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, device_for(config));
    put(size, large ? 16 : 8);
}

FAKE_ENTRY(cuOccupancyMaxActiveClusters, 11070, int* clusters, CUfunction function, const CUlaunchConfig* config) {
    auto kernel = find_kernel(function);
    CUdevice device = device_for(config);
    int size = 1;
    for (int axis : {0, 1, 2}) {
        size *= kernel->attribute(CUfunction_attribute(CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH + axis), device);
    }
    for (unsigned i = 0; i < config->numAttrs; i++) {
        auto [x, y, z] = config->attrs[i].value.clusterDim;
        if (config->attrs[i].id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) size = x * y * z;
    }
    require(size > 0, CUDA_ERROR_INVALID_CLUSTER_SIZE);
    int threads = config->blockDimX * config->blockDimY * config->blockDimZ;
    int blocks = blocks_per_multiprocessor(*kernel, device, threads, config->sharedMemBytes);
    put(clusters, blocks * attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device) / size);
}

}  // namespace fake
