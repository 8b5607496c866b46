// Stream-ordered memory pools, and the short list of just-freed blocks in front of them.
#pragma once

#include "memory.hpp"

#pragma GCC visibility push(default)
namespace cuda_core {

// A pool outlasts its frees. The driver says that it need not, but then crashes in a later synchronisation.
struct PoolBox : MemoryBox {
    PoolBox(CUmemoryPool handle, int device, bool is_owned)
        : MemoryBox(0, 0, on_sync, nullptr), handle(handle), device(device), is_owned(is_owned) {}
    ~PoolBox() override;
    bool ready() override { return !is_owned || (!any_capture() && MemoryBox::ready()); }

    // Queues the free of a block on a bound stream.
    CUresult free(StreamBox& stream, CUdeviceptr block);

    const CUmemoryPool handle;
    const int device;  // That can reach every block, or -1 if that must be asked.
    const bool is_owned;
    bool caches_blocks = false;
};
using PoolRef = Ref<PoolBox>;

struct PoolMemory : MemoryBox {
    PoolMemory(CUdeviceptr address, size_t size, PoolRef pool, StreamRef home);
    ~PoolMemory() override;
    bool ready() override;
    const PoolRef pool;

private:
    bool is_cacheable(const StreamBox& home) const;
};

// Allocates on a bound stream that is not capturing and whose context is current.
CUresult allocate(const PoolRef& pool, size_t size, const StreamRef& stream, MemoryRef& memory);

// Gives back the cached blocks of one stream, or of all.
void flush_blocks(const StreamBox* stream = nullptr);

// Cached blocks hold their stream. Its Python object holds this, which lets them go when it is closed or dropped.
struct BlockLease : Resource {
    explicit BlockLease(StreamRef stream) : stream(std::move(stream)) {}
    ~BlockLease() override {
        stream->closed = true;
        flush_blocks(stream.get());
    }
    const StreamRef stream;
};

// Releases what is deferred, cached or remembered, as far as queued work allows.
void reclaim();

}  // namespace cuda_core
#pragma GCC visibility pop
