// The operations of `Stream.batch()`, which are held back so that they can be sent as graphs.
#pragma once

#include "_lifetime/submission.hpp"

#pragma GCC visibility push(default)
namespace cuda_core {

// Launches, device copies and fills, in order.
struct Sequence {
    struct Step {
        enum Kind : uint32_t { launch, copy, fill } kind;
        uint32_t width;  // Of a fill's pattern.
        CUkernel kernel;
        const Resource* library;  // With `kernel`, it names a kernel even if the driver reuses a handle.
        // From here on, a graph can be patched.
        uint32_t grid[3], block[3], shared_bytes, pattern;
        CUdeviceptr target, source;
        size_t size;
        // A launch's part of `arguments` and of `offsets`.
        uint32_t first_byte, byte_count, first_offset, offset_count;
    };

    void clear() { steps.clear(), arguments.clear(), offsets.clear(); }
    // Fills `pointers` with the address of each of a launch's arguments, as the driver takes them.
    void** point_to_arguments(const Step& step, std::vector<void*>& pointers) const;

    std::vector<Step> steps;
    std::vector<char> arguments;
    std::vector<uint32_t> offsets;
};

// Each `add_` ends a submission that `begin_pending` has left pending.
class BatchBox : public PendingWork {
public:
    using PendingWork::PendingWork;

    CUresult add_launch(Submission& work, const CUlaunchConfig& config, CUkernel kernel, Resource* library,
                        const char* bytes, size_t size, void* const* pointers, size_t count);
    CUresult add_copy(Submission& work, CUdeviceptr target, CUdeviceptr source, size_t size);
    CUresult add_fill(Submission& work, CUdeviceptr target, size_t size, uint32_t pattern, uint32_t width);

    std::atomic<bool> may_print{false};  // Whether any of its kernels can.

private:
    CUresult add(Submission& work, Sequence::Step& step, const char* bytes, void* const* pointers);
    void take() override;
    CUresult queue(Submission& work) override;

    Sequence gathered_, taken_;
};

}  // namespace cuda_core
#pragma GCC visibility pop
