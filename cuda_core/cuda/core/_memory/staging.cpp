#include "staging.hpp"

#include <algorithm>

#include "_driver/os.hpp"
#include "copy_threads.hpp"

namespace cuda_core {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr size_t slot_count = CopyThreads::capacity, slot_size = 2 << 20, ring_size = slot_count * slot_size;
constexpr size_t least_piece = 256 << 10;
// Eight threads fill the bus. Writing to new pages is slower, so a download can use more.
constexpr size_t most_upload_threads = 8, most_download_threads = 14;
// Making the ring takes about as long as it saves on one copy of this size, in the direction that gains least.
constexpr size_t worth_pinning = 128 << 20;
constexpr Clock::duration longest_turn = 40ms;

// It is never destroyed or unpinned, because unpinning waits for the whole device.
struct Ring {
    std::timed_mutex lock;  // Held for one turn of one copy, never with the GIL. Guards `memory` and `threads`.
    char* memory = nullptr;
    CopyThreads threads;
    std::atomic<bool> is_pinned{false};
    std::atomic<size_t> copied_without{0};
    std::atomic<uint64_t> turns{0};
};
Ring& ring = *new Ring;

// The memory is our own, not the driver's, so a reset of the context only unpins it, and copies stay right.
bool pin_ring() {
    std::lock_guard guard(ring.lock);
    if (ring.is_pinned) return true;
    char* memory = os::map_memory(ring_size, slot_size);
    if (!memory) return false;
    if (driver.cuMemHostRegister(memory, ring_size, CU_MEMHOSTREGISTER_PORTABLE)) {
        os::unmap_memory(memory, ring_size);
        return false;
    }
    ring.memory = memory;
    return ring.is_pinned = true;
}

// An event for each slot. They belong to the stream's context, so each turn makes its own.
struct SlotEvents {
    CUresult create(size_t wanted) {
        for (; count < wanted; ++count) CUDA_CORE_TRY(driver.cuEventCreate(&handles[count], CU_EVENT_DISABLE_TIMING));
        return CUDA_SUCCESS;
    }
    ~SlotEvents() {
        while (count) driver.cuEventDestroy(handles[--count]);
    }
    CUevent handles[slot_count];
    size_t count = 0;
};

}  // namespace

void StagedCopy::take_shape(const CUDA_MEMCPY3D& box) {
    auto spacing = [&](size_t pitch, size_t plane_rows) {
        const bool has_gaps = pitch != box.WidthInBytes || (box.Depth > 1 && plane_rows != box.Height);
        return has_gaps ? Spacing{box.WidthInBytes, box.Height, pitch, plane_rows} : Spacing{};
    };
    size = box.WidthInBytes * box.Height * box.Depth;
    (is_upload ? on_host : on_device) = spacing(box.srcPitch, box.srcHeight);
    (is_upload ? on_device : on_host) = spacing(box.dstPitch, box.dstHeight);
    // A wider row is worth a call of its own, and may not fit in a slot.
    if (on_device.width && on_device.width <= least_piece) row_bytes = box.WidthInBytes, rows = box.Height;
}

bool StagedCopy::wants_ring() {
    return row_bytes <= slot_size && (ring.is_pinned || (ring.copied_without += size) >= worth_pinning);
}

bool StagedCopy::find_ring(int device) {
    if (ring.is_pinned) return true;
    ring.copied_without = 0;  // If pinning fails, it is tried again only after as much has been copied again.
    ContextRef context;
    RelaxedScope scope;
    return !primary_context(device, context) && !scope.enter(context) && without_gil(pin_ring);
}

CUresult StagedCopy::resume(CUstream stream, int cpus) {
    return without_gil([&] {
        const uint64_t turns = ring.turns;
        // ThreadSanitizer does not see a wait on the steady clock.
        std::unique_lock guard(ring.lock, std::chrono::system_clock::now() + 2 * longest_turn);
        if (!guard) return ring.turns == turns ? CUDA_ERROR_TIMEOUT : CUDA_ERROR_NOT_READY;
        ++ring.turns;
        const size_t left = size - copied;
        size_t piece = std::clamp(left / slot_count / least_piece * least_piece, least_piece, slot_size);
        piece = std::max(piece / row_bytes, size_t{1}) * row_bytes;
        const size_t wanted = is_upload || left < ring_size ? most_upload_threads : most_download_threads;
        const int threads = ring.threads.wake(std::min({size_t(cpus - 1), wanted, left / piece}));
        RelaxedCapture relaxed;
        relaxed.enter();
        SlotEvents events;
        CUresult status = events.create(std::min(slot_count, left / piece + 2));
        // With few threads this one must copy too. With many, the bus would stand idle meanwhile.
        if (!status) status = pump(stream, events.handles, piece, threads < 4);
        ring.threads.rest();
        return status || copied == size ? status : CUDA_ERROR_NOT_READY;
    });
}

// Each piece passes through two stages, the threads and the bus, in the order that its direction needs. The counts say
// how many pieces have entered the first stage, entered the second, and left it, which frees their slot.
CUresult StagedCopy::pump(CUstream stream, const CUevent* events, size_t piece, bool must_help) {
    const auto deadline = Clock::now() + longest_turn;
    // Two threads that write to one new huge page would wait for each other, so the pieces end where the pages do.
    const size_t skew =
        moves_boxes() || piece != slot_size ? 0 : reinterpret_cast<uintptr_t>(host + copied) % slot_size;
    auto start_of = [&](size_t index) { return std::min(size, index ? copied + index * piece - skew : copied); };
    size_t count = (size - copied + skew + piece - 1) / piece, entered = 0, passed = 0, left = 0, with_threads = 0;
    CUresult status = CUDA_SUCCESS;

    auto start = [&](size_t index, bool on_bus) {
        char* slot = ring.memory + index % slot_count * slot_size;
        const size_t offset = start_of(index), bytes = start_of(index + 1) - offset;
        if (on_bus) {
            status = transfer(stream, offset, bytes, slot);
            if (!status) status = driver.cuEventRecord(events[index % slot_count], stream);
        } else {
            ring.threads.hand_out({host, slot, on_host, offset, bytes, is_upload});
            ++with_threads;
        }
    };
    auto has_ended = [&](size_t index, bool on_bus) {
        if (!on_bus) return ring.threads.collect() && with_threads--;
        const CUresult answer = driver.cuEventQuery(events[index % slot_count]);
        if (answer != CUDA_ERROR_NOT_READY) status = answer;
        return answer == CUDA_SUCCESS;
    };

    for (os::Backoff backoff; left < count && !status;) {
        if (passed < entered && has_ended(passed, !is_upload)) {
            start(passed++, is_upload);
        } else if (!status && entered < count && entered < left + slot_count) {
            start(entered++, !is_upload);
            if (Clock::now() > deadline) count = entered;
        } else if (!status && left < passed && has_ended(left, is_upload)) {
            ++left;
        } else if (!must_help || !ring.threads.help()) {
            backoff.pause();
            continue;
        }
        backoff.reset();
    }
    if (status) {  // Nothing may still touch the array or the ring when the call returns.
        while (with_threads) ring.threads.help(), with_threads -= ring.threads.collect();
        driver.cuStreamSynchronize(stream);
        return status;
    }
    copied = start_of(count);
    return CUDA_SUCCESS;
}

CUresult StagedCopy::transfer(CUstream stream, size_t offset, size_t bytes, char* slot) const {
    if (!moves_boxes()) {
        CUresult status = CUDA_SUCCESS;
        on_device.for_each_run(offset, bytes, [&](size_t place, size_t before, size_t length) {
            if (status) return;
            const auto pinned = reinterpret_cast<CUdeviceptr>(slot) + before, other = address + place;
            status = driver.cuMemcpyAsync(is_upload ? other : pinned, is_upload ? pinned : other, length, stream);
        });
        return status;
    }
    // The rows make up to three boxes: the rest of one plane, some whole planes, and the start of another.
    for (size_t row = offset / row_bytes, end = row + bytes / row_bytes; row < end;) {
        CUDA_MEMCPY3D box = {};
        box.WidthInBytes = row_bytes;
        box.Height = std::min(rows - row % rows, end - row);
        box.Depth = box.Height == rows ? (end - row) / rows : 1;
        if (is_upload) {
            box.srcMemoryType = CU_MEMORYTYPE_HOST, box.srcHost = slot, box.srcPitch = row_bytes, box.srcHeight = rows;
        } else {
            box.dstMemoryType = CU_MEMORYTYPE_HOST, box.dstHost = slot, box.dstPitch = row_bytes, box.dstHeight = rows;
        }
        (is_upload ? box.dstMemoryType : box.srcMemoryType) = array ? CU_MEMORYTYPE_ARRAY : CU_MEMORYTYPE_UNIFIED;
        if (array) {
            (is_upload ? box.dstArray : box.srcArray) = array;
            (is_upload ? box.dstY : box.srcY) = row % rows;
            (is_upload ? box.dstZ : box.srcZ) = row / rows;
        } else {
            (is_upload ? box.dstDevice : box.srcDevice) = address + on_device.place_of_row(row);
            (is_upload ? box.dstPitch : box.srcPitch) = on_device.pitch;
            (is_upload ? box.dstHeight : box.srcHeight) = on_device.plane_rows;
        }
        CUDA_CORE_TRY(driver.cuMemcpy3DAsync(&box, stream));
        row += box.Height * box.Depth;
        slot += box.Height * box.Depth * row_bytes;
    }
    return CUDA_SUCCESS;
}

}  // namespace cuda_core
