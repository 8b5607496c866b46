// Libraries and their kernels, with the module and functions that each has in a context.
#include "fake.h"

namespace fake {
namespace {

struct Function : Object {
    static constexpr const char* kind = "function";
    Ref<Kernel> kernel;
    Ref<Context> context;
    uintptr_t module = 0;
};

struct Module : Object {
    static constexpr const char* kind = "module";
    uintptr_t library = 0;
    std::map<std::string, Ref<Function>> functions;
    std::map<std::string, Range> globals;
};

struct Library : Object {
    static constexpr const char* kind = "library";
    std::map<std::string, Ref<Kernel>> kernels;
    std::map<std::string, std::string> globals;
    std::map<uintptr_t, Ref<Module>> modules;  // By context.
};

template <class T>
const T& named(const std::map<std::string, T>& items, const char* name) {
    require(name);
    require(items.count(name), CUDA_ERROR_NOT_FOUND);
    return items.at(name);
}

uintptr_t load(const void* data) {
    Image image = parse_image(data);
    auto library = create<Library>();
    library->globals = image.globals;
    for (const auto& [name, kernel_image] : image.kernels) {
        auto kernel = library->kernels[name] = create<Kernel>(false);
        kernel->name = name;
        kernel->image = kernel_image;
        kernel->library = library->handle;
    }
    return library->handle;
}

Ref<Module> current_module(uintptr_t library_handle) {
    auto library = find<Library>(library_handle);
    auto context = current_context();
    Ref<Module>& module = library->modules[context->handle];
    if (module) return module;
    module = create<Module>(false);
    module->library = library->handle;
    for (const auto& [name, kernel] : library->kernels) {
        auto function = module->functions[name] = create<Function>(false);
        function->kernel = kernel;
        function->context = context;
        function->module = module->handle;
    }
    for (const auto& [name, bytes] : library->globals) {
        CUdeviceptr address = allocate({0, bytes.size(), CU_MEMORYTYPE_DEVICE, context->device, false, context}, false);
        memcpy((void*)address, bytes.data(), bytes.size());
        module->globals[name] = *range_at(address);
    }
    return module;
}

void get_global(CUdeviceptr* address, size_t* size, const Module& module, const char* name) {
    const Range& range = named(module.globals, name);
    put_optional(address, range.base);
    put_optional(size, range.size);
}

void get_parameter(const Kernel& kernel, size_t index, size_t* offset, size_t* size) {
    require(index < kernel.image.parameters.size());
    put(offset, kernel.image.parameters[index].offset);
    put_optional(size, kernel.image.parameters[index].size);
}

void get_attribute(int* value, CUfunction_attribute which, Kernel& kernel, CUdevice device) {
    check_device(device);
    require(which >= 0 && which < CU_FUNC_ATTRIBUTE_MAX);
    require(which <= CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE || driver_version() > 13000);
    put(value, kernel.attribute(which, device));
}

void set_attribute(CUfunction_attribute which, int value, Kernel& kernel, CUdevice device) {
    check_device(device);
    if (which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
        int limit = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, device);
        require(value >= 0 && value <= limit - kernel.attribute(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, device));
    } else if (which == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) {
        require(value >= -1 && value <= 100);
    } else {
        require(which >= CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH && value >= 0 &&
                which <= CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE);
        require(!kernel.image.attributes.count(which), CUDA_ERROR_NOT_PERMITTED);
    }
    kernel.changed_attributes[device][which] = value;
}

}  // namespace

int Kernel::attribute(CUfunction_attribute which, CUdevice device) {
    auto compiled = [this](int key) { return image.attributes.count(key) ? image.attributes.at(key) : 0; };
    if (changed_attributes[device].count(which)) return changed_attributes[device][which];
    if (which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
        return fake::attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK, device) -
               compiled(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
    }
    if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) {
        // Registers are given out in eights, to warps in fours.
        int registers = std::max((compiled(CU_FUNC_ATTRIBUTE_NUM_REGS) + 7) / 8 * 8, 8);
        int threads = fake::attribute(CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK, device) / registers / 128 * 128;
        return std::min(compiled(which), threads);
    }
    return compiled(which);
}

Ref<Kernel> find_kernel(CUfunction handle, const Ref<Context>& context) {
    auto function = try_find<Function>(handle);
    if (!function) return find<Kernel>(handle);
    if (context && function->context != context && !context->green) {
        violation(CUDA_ERROR_INVALID_HANDLE, "the function is of another context");
    }
    return function->kernel;
}

FAKE_ENTRY(cuLibraryLoadData, 12000, CUlibrary* out, const void* data, CUjit_option*, void**, unsigned,
           CUlibraryOption*, void**, unsigned) {
    put(out, load(data));
}

FAKE_ENTRY(cuLibraryLoadFromFile, 12000, CUlibrary* out, const char* path, CUjit_option*, void**, unsigned,
           CUlibraryOption*, void**, unsigned) {
    FILE* file = fopen(path, "rb");
    require(file, CUDA_ERROR_FILE_NOT_FOUND);
    std::string data;
    for (char block[4096]; size_t size = fread(block, 1, sizeof block, file);) data.append(block, size);
    fclose(file);
    put(out, load(data.c_str()));
}

FAKE_ENTRY(cuLibraryUnload, 12000, CUlibrary handle) {
    auto library = find<Library>(handle);
    destroy(*library);
    for (const auto& [name, kernel] : library->kernels) destroy(*kernel);
    for (const auto& [context, module] : library->modules) {
        destroy(*module);
        for (const auto& [name, function] : module->functions) destroy(*function);
        for (const auto& [name, range] : module->globals) {
            // The driver would wait for the context here. Not waiting keeps a test that holds a stream alive.
            Operation free{Operation::other, create_stream(range.context, CU_STREAM_NON_BLOCKING, 0, false)};
            free.after = pending_work(range.context);
            free.run = [base = range.base] { release(base); };
            enqueue(free);
            destroy(*free.stream);
        }
    }
}

FAKE_ENTRY(cuLibraryGetKernel, 12000, CUkernel* out, CUlibrary library, const char* name) {
    put(out, named(find<Library>(library)->kernels, name)->handle);
}

FAKE_ENTRY(cuLibraryGetKernelCount, 12040, unsigned* count, CUlibrary library) {
    put(count, find<Library>(library)->kernels.size());
}

FAKE_ENTRY(cuLibraryEnumerateKernels, 12040, CUkernel* out, unsigned capacity, CUlibrary library) {
    for (const auto& [name, kernel] : find<Library>(library)->kernels) {
        if (!capacity--) return;
        put(out++, kernel->handle);
    }
}

FAKE_ENTRY(cuLibraryGetModule, 12000, CUmodule* out, CUlibrary library) {
    put(out, current_module((uintptr_t)library)->handle);
}

FAKE_ENTRY(cuLibraryGetGlobal, 12000, CUdeviceptr* address, size_t* size, CUlibrary library, const char* name) {
    get_global(address, size, *current_module((uintptr_t)library), name);
}

FAKE_ENTRY(cuModuleGetGlobal, 3020, CUdeviceptr* address, size_t* size, CUmodule module, const char* name) {
    get_global(address, size, *find<Module>(module), name);
}

FAKE_ENTRY(cuModuleGetFunction, 2000, CUfunction* out, CUmodule module, const char* name) {
    put(out, named(find<Module>(module)->functions, name)->handle);
}

FAKE_ENTRY(cuKernelGetFunction, 12000, CUfunction* out, CUkernel handle) {
    auto kernel = find<Kernel>(handle);
    put(out, current_module(kernel->library)->functions.at(kernel->name)->handle);
}

FAKE_ENTRY(cuKernelGetLibrary, 12050, CUlibrary* out, CUkernel kernel) { put(out, find<Kernel>(kernel)->library); }
FAKE_ENTRY(cuKernelGetName, 12030, const char** name, CUkernel kernel) {
    put(name, find<Kernel>(kernel)->name.c_str());
}
FAKE_ENTRY(cuFuncGetModule, 11000, CUmodule* out, CUfunction function) { put(out, find<Function>(function)->module); }

FAKE_ENTRY(cuFuncGetName, 12030, const char** name, CUfunction function) {
    put(name, find<Function>(function)->kernel->name.c_str());
}

FAKE_ENTRY(cuKernelGetParamInfo, 12040, CUkernel kernel, size_t index, size_t* offset, size_t* size) {
    get_parameter(*find<Kernel>(kernel), index, offset, size);
}

FAKE_ENTRY(cuFuncGetParamInfo, 12040, CUfunction function, size_t index, size_t* offset, size_t* size) {
    get_parameter(*find<Function>(function)->kernel, index, offset, size);
}

#if CUDA_VERSION >= 13020
FAKE_ENTRY(cuKernelGetParamCount, 13020, CUkernel kernel, size_t* count) {
    put(count, find<Kernel>(kernel)->image.parameters.size());
}
#endif

FAKE_ENTRY(cuKernelGetAttribute, 12000, int* value, CUfunction_attribute which, CUkernel kernel, CUdevice device) {
    get_attribute(value, which, *find<Kernel>(kernel), device);
}

FAKE_ENTRY(cuKernelSetAttribute, 12000, CUfunction_attribute which, int value, CUkernel kernel, CUdevice device) {
    set_attribute(which, value, *find<Kernel>(kernel), device);
}

FAKE_ENTRY(cuFuncGetAttribute, 2020, int* value, CUfunction_attribute which, CUfunction handle) {
    auto function = find<Function>(handle);
    get_attribute(value, which, *function->kernel, function->context->device);
}

FAKE_ENTRY(cuFuncSetAttribute, 9000, CUfunction handle, CUfunction_attribute which, int value) {
    auto function = find<Function>(handle);
    set_attribute(which, value, *function->kernel, function->context->device);
}

}  // namespace fake
