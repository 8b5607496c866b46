// Large copies between pageable host memory and the device, through a ring of pinned memory.
//
// The driver stages such a copy on one core, which is a fifth of what the bus can carry. Here several threads move the
// pieces between the array and the ring, while the calling thread alone queues their transfers on the caller's stream.
#pragma once

#include "_lifetime/stream.hpp"
#include "spacing.hpp"

#pragma GCC visibility push(default)
namespace cuda_core {

struct StagedCopy {
    char* host = nullptr;
    size_t size = 0;
    bool is_upload = false;
    // The other end is at `address`, or else it is `array`.
    CUdeviceptr address = 0;
    CUarray array = nullptr;
    Spacing on_host, on_device;
    // Where the bus takes boxes, each piece is whole rows of `row_bytes` each, of which a plane has `rows`.
    size_t row_bytes = 1, rows = 1;

    size_t copied = 0;  // So far, from the start.

    // Takes the size and both ends' gaps from a copy between two addresses. `is_upload` must be set.
    void take_shape(const CUDA_MEMCPY3D& box);

    // Whether this copy should use the ring: it is there, or the large copies so far add up to what it costs.
    bool wants_ring();
    // Makes the ring if need be, and returns whether it is there.
    bool find_ring(int device);

    // Copies for a few hundredths of a second at most, with up to `cpus` threads, on an idle stream whose context is
    // current. Returns CUDA_ERROR_NOT_READY to be called again, and CUDA_ERROR_TIMEOUT, having copied nothing, if
    // another thread is stalled with the ring.
    CUresult resume(CUstream stream, int cpus);

private:
    bool moves_boxes() const { return array || row_bytes > 1; }
    CUresult transfer(CUstream stream, size_t offset, size_t bytes, char* slot) const;
    CUresult pump(CUstream stream, const CUevent* events, size_t piece, bool must_help);
};

// For a smaller copy, waking the threads costs about as much as they save.
inline constexpr size_t least_staged_size = 8 << 20;

}  // namespace cuda_core
#pragma GCC visibility pop
