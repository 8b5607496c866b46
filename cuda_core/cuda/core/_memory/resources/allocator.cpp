#include "allocator.hpp"

#include <algorithm>
#include <deque>

namespace cuda_core {
namespace {

// A freed block may be handed out again at once on the stream that freed it, without asking the driver. Only an exact
// size matches, so compute-sanitizer still sees each allocation's true end.
constexpr size_t max_cached_size = 64 << 20;
constexpr size_t max_cached_blocks = 256, max_cached_bytes = 256 << 20;

struct Block {
    CUdeviceptr address = 0;
    size_t size = 0;
    PoolRef pool;
    StreamRef stream;
};

auto& blocks = *new std::deque<Block>;  // Oldest first.
size_t cached_bytes = 0;
PythonLock blocks_lock;

// A cached block on its way back to the driver. As a box, it waits for a capture on its stream to end.
struct Evicted : MemoryBox {
    explicit Evicted(Block block)
        : MemoryBox(block.address, block.size, in_stream, std::move(block.stream)), pool(std::move(block.pool)) {}
    ~Evicted() override { report(pool->free(*free_stream(), address), "Freeing a buffer"); }
    const PoolRef pool;
};

void evict(Block block) { MemoryRef(new Evicted(std::move(block))); }

void cache(Block block) {
    std::unique_lock guard(blocks_lock);
    if (block.stream->closed) return guard.unlock(), evict(std::move(block));
    cached_bytes += block.size;
    blocks.push_back(std::move(block));
    while (blocks.size() > max_cached_blocks || cached_bytes > max_cached_bytes) {
        Block oldest = std::move(blocks.front());
        blocks.pop_front();
        cached_bytes -= oldest.size;
        guard.unlock();
        evict(std::move(oldest));
        guard.lock();
    }
}

CUdeviceptr reuse(const PoolBox& pool, size_t size, const StreamBox& stream) {
    Block taken;
    std::lock_guard guard(blocks_lock);
    auto found = std::find_if(blocks.rbegin(), blocks.rend(), [&](const Block& block) {
        return block.size == size && block.pool->handle == pool.handle && block.stream->same_as(stream);
    });
    if (found == blocks.rend()) return 0;
    taken = std::move(*found);
    cached_bytes -= size;
    blocks.erase(std::next(found).base());
    return taken.address;
}

void flush_blocks(const StreamBox* stream) {
    if (gate & forked) return;
    std::vector<Block> flushed;
    {
        std::lock_guard guard(blocks_lock);
        if (blocks.empty()) return;
        auto stays = [&](const Block& block) { return stream && block.stream.get() != stream; };
        auto first = std::stable_partition(blocks.begin(), blocks.end(), stays);
        flushed.assign(std::make_move_iterator(first), std::make_move_iterator(blocks.end()));
        blocks.erase(first, blocks.end());
        for (const Block& block : flushed) cached_bytes -= block.size;
    }
    // The driver trims only what it has seen freed. The program may have synced since it dropped these blocks, so an
    // idle stream is synced again, which is immediate.
    std::vector<StreamRef> idle;
    CaptureBlocker blocker;
    if (!stream && !in_callback() && blocker.begin()) {
        for (const Block& block : flushed) {
            auto is_it = [&](const StreamRef& seen) { return seen.get() == block.stream.get(); };
            if (std::none_of(idle.begin(), idle.end(), is_it) && block.stream->is_idle()) idle.push_back(block.stream);
        }
    }
    for (Block& block : flushed) evict(std::move(block));
    for (const StreamRef& waited : idle) {
        relaxed_in(waited->context, [&] { return driver.cuStreamSynchronize(waited->handle); });
    }
}

[[maybe_unused]] const bool is_registered = (flush_cached_blocks = flush_blocks, true);

CUresult make_own_stream(PoolBox& pool, int device) {
    ContextRef context;
    StreamRef stream;
    CUDA_CORE_TRY(primary_context(device, context));
    CUDA_CORE_TRY(create_stream(context, CU_STREAM_NON_BLOCKING, 0, stream));
    pool.own_stream.exchange(std::move(stream));
    return CUDA_SUCCESS;
}

}  // namespace

void free_cached_blocks() { flush_blocks(nullptr); }

CUresult PoolBox::free(StreamBox& stream, CUdeviceptr block) {
    auto free = [&] { return driver.cuMemFreeAsync(block, stream.reachable_handle()); };
    CUDA_CORE_TRY(relaxed_in(stream.context, free));
    stream.needs_sync.store(true, std::memory_order_relaxed);
    if (!is_owned) return CUDA_SUCCESS;
    if (stream.may_vanish()) CUDA_CORE_TRY(stream.record_last_use());
    note_use(stream);
    return CUDA_SUCCESS;
}

CUresult PoolBox::settle() {
    const StreamRef stream = own_stream.pin();
    if (!stream || !stream->needs_sync.exchange(false)) return CUDA_SUCCESS;
    return relaxed_in(stream->context, [&] { return driver.cuStreamSynchronize(stream->handle); });
}

PoolBox::~PoolBox() {
    if (is_owned) report(relaxed_call([this] { return driver.cuMemPoolDestroy(handle); }), "Destroying a memory pool");
}

PoolMemory::PoolMemory(CUdeviceptr address, size_t size, PoolRef from, StreamRef stream)
    : MemoryBox(address, size, from->is_host_accessible ? after_work : in_stream, std::move(stream)),
      pool(std::move(from)) {
    reachable_from.store(pool->device, std::memory_order_relaxed);
}

bool PoolMemory::is_cacheable(const StreamBox& stream) const {
    return pool->caches_blocks && size <= max_cached_size && !stream.may_vanish() && stream.context->is_immortal();
}

// Caching a block does nothing to its stream, so a capture there is no obstacle.
bool PoolMemory::ready() { return (only_stream() && is_cacheable(*only_stream())) || MemoryBox::ready(); }

PoolMemory::~PoolMemory() {
    if (!address) return;
    StreamRef stream = pool->is_host_accessible ? pool->own_stream.pin() : free_stream();
    if (is_cacheable(*stream)) {
        cache({address, size, pool, std::move(stream)});
    } else {
        report(pool->free(*stream, address), "Freeing a buffer");
    }
}

CUresult allocate(const PoolRef& pool, size_t size, const StreamRef& stream, MemoryRef& memory) {
    drain();
    CUdeviceptr address = pool->caches_blocks && size <= max_cached_size ? reuse(*pool, size, *stream) : 0;
    if (size && !address) {
        const bool is_for_host = pool->is_host_accessible;
        if (is_for_host && pool->own_stream.empty()) CUDA_CORE_TRY(make_own_stream(*pool, stream->context->device));
        const StreamRef on = is_for_host ? pool->own_stream.pin() : stream;
        auto ask_driver = [&] { return driver.cuMemAllocFromPoolAsync(&address, size, pool->handle, on->handle); };
        CUDA_CORE_TRY(relaxed_call(ask_driver));
    }
    MemoryRef block = new PoolMemory(address, size, pool, stream);
    if (pool->is_host_accessible && size) {
        const StreamRef own = pool->own_stream.pin();
        CUDA_CORE_TRY(relaxed_in(own->context, [&] { return driver.cuStreamSynchronize(own->handle); }));
    }
    memory = std::move(block);
    return CUDA_SUCCESS;
}

}  // namespace cuda_core
