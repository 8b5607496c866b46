#include "batch.hpp"

#include "batch_graphs.hpp"

namespace cuda_core {
namespace {

// A long batch goes out in parts, so that the GPU runs one while the host gathers the next. Each part costs the GPU
// about as much as one more kernel.
constexpr int steps_in_a_part = 32;
// What a part keeps of other libraries' memory is let go only as a whole, so a part also ends at this much.
constexpr size_t kept_by_a_part = 256 << 20;

CUresult queue_step(const Sequence& sequence, const Sequence::Step& step, CUstream stream, std::vector<void*>& room) {
    if (step.kind == step.copy) return driver.cuMemcpyAsync(step.target, step.source, step.size, stream);
    if (step.kind == step.fill) {
        if (step.width == 1) return driver.cuMemsetD8Async(step.target, step.pattern, step.size, stream);
        if (step.width == 2) return driver.cuMemsetD16Async(step.target, step.pattern, step.size / 2, stream);
        return driver.cuMemsetD32Async(step.target, step.pattern, step.size / 4, stream);
    }
    const uint32_t *grid = step.grid, *block = step.block;
    CUlaunchConfig config = {grid[0], grid[1], grid[2], block[0], block[1], block[2], 0, stream, nullptr, 0};
    config.sharedMemBytes = step.shared_bytes;
    const auto function = reinterpret_cast<CUfunction>(step.kernel);
    return driver.cuLaunchKernelEx(&config, function, sequence.point_to_arguments(step, room), nullptr);
}

}  // namespace

void** Sequence::point_to_arguments(const Step& step, std::vector<void*>& pointers) const {
    pointers.resize(step.offset_count);
    char* start = const_cast<char*>(arguments.data()) + step.first_byte;
    for (uint32_t i = 0; i < step.offset_count; ++i) pointers[i] = start + offsets[step.first_offset + i];
    return pointers.data();
}

CUresult BatchBox::add_launch(Submission& work, const CUlaunchConfig& config, CUkernel kernel, Resource* library,
                              const char* bytes, size_t size, void* const* pointers, size_t count) {
    Sequence::Step step = {};
    step.kind = step.launch, step.kernel = kernel, step.library = library;
    step.grid[0] = config.gridDimX, step.grid[1] = config.gridDimY, step.grid[2] = config.gridDimZ;
    step.block[0] = config.blockDimX, step.block[1] = config.blockDimY, step.block[2] = config.blockDimZ;
    step.shared_bytes = config.sharedMemBytes, step.byte_count = size, step.offset_count = count;
    work.hold(library);
    return add(work, step, bytes, pointers);
}

CUresult BatchBox::add_copy(Submission& work, CUdeviceptr target, CUdeviceptr source, size_t size) {
    Sequence::Step step = {};
    step.kind = step.copy, step.target = target, step.source = source, step.size = size;
    return add(work, step, nullptr, nullptr);
}

CUresult BatchBox::add_fill(Submission& work, CUdeviceptr target, size_t size, uint32_t pattern, uint32_t width) {
    Sequence::Step step = {};
    step.kind = step.fill, step.width = width, step.target = target, step.size = size, step.pattern = pattern;
    return add(work, step, nullptr, nullptr);
}

CUresult BatchBox::add(Submission& work, Sequence::Step& step, const char* bytes, void* const* pointers) {
    std::unique_lock guard(lock_);
    step.first_byte = gathered_.arguments.size(), step.first_offset = gathered_.offsets.size();
    gathered_.steps.push_back(step);
    gathered_.arguments.insert(gathered_.arguments.end(), bytes, bytes + step.byte_count);
    for (uint32_t i = 0; i < step.offset_count; ++i) gathered_.offsets.push_back((char*)pointers[i] - bytes);
    work.hand_over(uses_);
    const bool is_full = ++count_ >= steps_in_a_part || uses_.kept_bytes >= kept_by_a_part;
    guard.unlock();
    // Another thread may have ended the batch while this operation was being checked.
    return is_full || !is_open() ? send() : CUDA_SUCCESS;
}

void BatchBox::take() {
    std::swap(gathered_, taken_);
    if (may_print) stream->note_printing();
    gathered_.clear();
}

CUresult BatchBox::queue(Submission& work) {
    // One step gains nothing from a graph, a capture cannot hold one, and in a green context we have not tried any.
    if (taken_.steps.size() > 1 && !work.is_capturing && !work.context->green && work.context->is_immortal()) {
        bool is_launched = false;
        CUDA_CORE_TRY(launch_as_graph(taken_, *work.stream, is_launched));
        if (is_launched) return CUDA_SUCCESS;
    }
    return without_gil([&] {
        std::vector<void*> room;
        for (const Sequence::Step& step : taken_.steps) CUDA_CORE_TRY(queue_step(taken_, step, work.handle, room));
        return CUDA_SUCCESS;
    });
}

}  // namespace cuda_core
