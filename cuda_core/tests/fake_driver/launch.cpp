// Launches are checked and recorded. No kernel runs.
#include "fake.h"

namespace fake {
namespace {

auto& last_launch = *new Launch;
uintptr_t last_stream = 0, last_context = 0;

const CUlaunchAttributeValue* find_attribute(const Launch& launch, CUlaunchAttributeID id) {
    for (const auto& attribute : launch.attributes) {
        if (attribute.id == id) return &attribute.value;
    }
    return nullptr;
}

void check_cluster(const Launch& launch, const unsigned (&grid)[3], CUdevice device) {
    Kernel& kernel = *launch.kernel;
    auto given = find_attribute(launch, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
    require(!given || attribute(CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH, device), CUDA_ERROR_NOT_SUPPORTED);
    uint64_t blocks = 1;
    for (int axis : {0, 1, 2}) {
        unsigned required =
            kernel.attribute(CUfunction_attribute(CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH + axis), device);
        unsigned size = given ? (&given->clusterDim.x)[axis] : std::max(required, 1u);
        require(size && grid[axis] % size == 0 && (!required || size == required), CUDA_ERROR_INVALID_CLUSTER_SIZE);
        blocks *= size;
    }
    bool large = kernel.attribute(CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, device);
    require(blocks <= (large ? 16 : 8), CUDA_ERROR_INVALID_CLUSTER_SIZE);
}

void check_shape(const Launch& launch, CUdevice device) {
    const CUlaunchConfig& config = launch.config;
    Kernel& kernel = *launch.kernel;
    const unsigned grid[] = {config.gridDimX, config.gridDimY, config.gridDimZ};
    const unsigned block[] = {config.blockDimX, config.blockDimY, config.blockDimZ};
    auto limit = [device](int which) { return (unsigned)attribute((CUdevice_attribute)which, device); };
    for (int axis : {0, 1, 2}) {
        require(grid[axis] && grid[axis] <= limit(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X + axis));
        require(block[axis] && block[axis] <= limit(CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X + axis));
    }
    int threads = block[0] * block[1] * block[2];
    require(threads <= kernel.image.attributes.at(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK));
    require(threads <= kernel.attribute(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, device),
            CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
    require(config.sharedMemBytes <=
            (unsigned)kernel.attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, device));
    check_cluster(launch, grid, device);
    if (auto value = find_attribute(launch, CU_LAUNCH_ATTRIBUTE_COOPERATIVE); value && value->cooperative) {
        require(limit(CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH), CUDA_ERROR_NOT_SUPPORTED);
        uint64_t resident = limit(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) *
                            blocks_per_multiprocessor(kernel, device, threads, config.sharedMemBytes);
        require((uint64_t)grid[0] * grid[1] * grid[2] <= resident, CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE);
    }
}

std::vector<std::string> copy_arguments(const std::vector<Parameter>& layout, void** parameters, void** extra) {
    require(!parameters || !extra);
    const char* packed = nullptr;
    size_t packed_size = 0;
    for (; extra && extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
        if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER) packed = (const char*)extra[1];
        if (extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE) packed_size = *(size_t*)extra[1];
    }
    if (packed) {
        size_t needed = layout.empty() ? 0 : layout.back().offset + layout.back().size;
        require(packed_size == needed, CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
    }
    std::vector<std::string> arguments;
    for (auto [offset, size] : layout) {
        require(packed || (parameters && *parameters));
        arguments.emplace_back(packed ? packed + offset : (const char*)*parameters++, size);
    }
    return arguments;
}

void submit_launch(const CUlaunchConfig& config, CUfunction function, void** parameters, void** extra) {
    Operation operation{Operation::kernel, find_stream(config.hStream)};
    operation.launch = prepare_launch(config, function, parameters, extra, operation.stream->context);
    record_launch(operation.launch, *operation.stream);
    operation.run = [name = operation.launch.kernel->name, arguments = operation.launch.arguments] {
        for (const std::string& bytes : arguments) {
            if (bytes.size() == sizeof(CUdeviceptr) && was_released(*(const CUdeviceptr*)bytes.data())) {
                report("kernel " + name + " ran on memory that was already freed");
            }
        }
    };
    submit(operation);
}

std::string hex(const std::string& bytes) {
    std::string text;
    for (unsigned char byte : bytes) text += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
    return text;
}

}  // namespace

Launch prepare_launch(const CUlaunchConfig& config, CUfunction function, void** parameters, void** extra,
                      const Ref<Context>& context) {
    require(config.attrs || !config.numAttrs);
    Launch launch{function, find_kernel(function, context), config, {config.attrs, config.attrs + config.numAttrs}};
    launch.config.attrs = nullptr;
    check_shape(launch, context->device);
    launch.arguments = copy_arguments(launch.kernel->image.parameters, parameters, extra);
    return launch;
}

void record_launch(const Launch& launch, const Stream& stream) {
    last_launch = launch;
    last_stream = stream.alias ? stream.alias : stream.handle;
    last_context = stream.context->handle;
}

FAKE_ENTRY(cuLaunchKernelEx, 11060, const CUlaunchConfig* config, CUfunction function, void** parameters,
           void** extra) {
    require(config);
    submit_launch(*config, function, parameters, extra);
}

FAKE_ENTRY(cuLaunchKernel, 4000, CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
           unsigned bz, unsigned shared, CUstream stream, void** parameters, void** extra) {
    submit_launch({gx, gy, gz, bx, by, bz, shared, stream}, function, parameters, extra);
}

FAKE_ENTRY(cuLaunchCooperativeKernel, 9000, CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
           unsigned by, unsigned bz, unsigned shared, CUstream stream, void** parameters) {
    CUlaunchAttribute cooperative{CU_LAUNCH_ATTRIBUTE_COOPERATIVE};
    cooperative.value.cooperative = 1;
    submit_launch({gx, gy, gz, bx, by, bz, shared, stream, &cooperative, 1}, function, parameters, nullptr);
}

// Four lines: the name; stream, context, grid, block and shared memory; `id:hex` attributes; hex arguments.
FAKE_EXPORT const char* fake_last_launch() {
    Locked lock;
    if (!last_launch.kernel) return "";
    const CUlaunchConfig& c = last_launch.config;
    std::string text =
        last_launch.kernel->name + "\n" + std::to_string(last_stream) + " " + std::to_string(last_context);
    for (unsigned number :
         {c.gridDimX, c.gridDimY, c.gridDimZ, c.blockDimX, c.blockDimY, c.blockDimZ, c.sharedMemBytes}) {
        text += " " + std::to_string(number);
    }
    text += "\n";
    for (const auto& attribute : last_launch.attributes) {
        text += std::to_string(attribute.id) + ":" + hex({(const char*)&attribute.value, sizeof attribute.value}) + " ";
    }
    text += "\n";
    for (const std::string& bytes : last_launch.arguments) text += hex(bytes) + " ";
    return keep_for_caller(text);
}

FAKE_EXPORT void fake_forget_launch() {
    Locked lock;
    last_launch = {};
}

}  // namespace fake
