// Stream-ordered memory pools, and the short list of just-freed blocks in front of them.
#pragma once

#include "_lifetime/memory.hpp"

#pragma GCC visibility push(default)
namespace cuda_core {

// A pool outlasts its frees. The driver says that it need not, but then crashes in a later synchronisation.
struct PoolBox : Tracked {
    PoolBox(CUmemoryPool handle, int device, bool is_owned)
        : Tracked(after_sync, nullptr), handle(handle), device(device), is_owned(is_owned) {}
    ~PoolBox() override;
    bool ready() override { return !is_owned || (!any_capture() && Tracked::ready()); }

    // Queues the free of a block on a bound stream.
    CUresult free(StreamBox& stream, CUdeviceptr block);

    // Lets the driver see the frees on the pool's own stream end, so that it can trim them.
    CUresult settle();

    const CUmemoryPool handle;
    const int device;  // That can reach every block, or -1 if that must be asked.
    const bool is_owned;
    bool caches_blocks = false;
    // The CPU does not follow stream order. If it can reach the memory, blocks are therefore allocated and freed on a
    // stream of the pool's own, which is always idle, and each is freed only once the work on it is done.
    std::atomic<bool> is_host_accessible{false};
    Slot<StreamBox> own_stream;
};
using PoolRef = Ref<PoolBox>;

struct PoolMemory : MemoryBox {
    PoolMemory(CUdeviceptr address, size_t size, PoolRef pool, StreamRef stream);
    ~PoolMemory() override;
    bool ready() override;
    const PoolRef pool;

private:
    bool is_cacheable(const StreamBox& stream) const;
};

// Gives the driver back the blocks that are kept for reuse.
void free_cached_blocks();

// Allocates on a bound stream that is not capturing and whose context is current.
CUresult allocate(const PoolRef& pool, size_t size, const StreamRef& stream, MemoryRef& memory);

}  // namespace cuda_core
#pragma GCC visibility pop
