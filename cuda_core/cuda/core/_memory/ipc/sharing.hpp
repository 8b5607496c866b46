// The pool allocations that this process has exported or imported, by their export data.
// It holds state, so only sharing.pyx may include it.
#pragma once

#include <cstring>
#include <map>
#include <string>

#include "_memory/resources/allocator.hpp"

namespace cuda_core {
namespace {

// The driver does not count the imports of an allocation, and its first free would unmap them all.
struct Import {
    CUdeviceptr address = 0;
    size_t size = 0;
    PoolRef pool;
    int users = 0;
};

auto& imports = *new std::map<std::string, Import>;
auto& imports_lock = *new std::mutex;  // Held across driver calls, so without the GIL: only move a Ref under it.
auto& exports = *new std::map<std::string, MemoryBox*>;
PythonLock exports_lock;

// It is unmapped before its destructor returns, because the exporter may free the memory soon after.
struct ImportedMemory : MemoryBox {
    ImportedMemory(std::string name, CUdeviceptr address, size_t size, StreamRef stream)
        : MemoryBox(address, size, after_work, stream), name(std::move(name)), context(stream->context) {}
    bool ready() override { return !any_capture() && MemoryBox::ready(); }
    ~ImportedMemory() override {
        PoolRef pool;
        auto unmap = [&] {
            std::lock_guard guard(imports_lock);
            if (--imports[name].users) return CUDA_SUCCESS;
            pool = std::move(imports[name].pool);
            imports.erase(name);
            return relaxed_in(context, [this] { return driver.cuMemFree(address); });
        };
        report(without_gil(unmap), "Unmapping a shared buffer");
    }

    const std::string name;
    const ContextRef context;
};

// Owned by exported memory, which it takes out of `exports`.
struct Export : Resource {
    Export(std::string name, MemoryBox* memory) : name(std::move(name)), memory(memory) {}
    ~Export() override {
        std::lock_guard guard(exports_lock);
        if (auto found = exports.find(name); found != exports.end() && found->second == memory) exports.erase(found);
    }

    const std::string name;
    MemoryBox* const memory;
};

CUresult export_memory(MemoryBox& memory, std::string& name) {
    if (auto* imported = dynamic_cast<ImportedMemory*>(&memory)) {
        name = imported->name;
        return CUDA_SUCCESS;
    }
    CUmemPoolPtrExportData data{};
    CUDA_CORE_TRY(driver.cuMemPoolExportPointer(&data, memory.address));
    name.assign(reinterpret_cast<char*>(&data), sizeof(data));
    std::lock_guard guard(exports_lock);
    if (!memory.owner) {
        memory.owner = new Export(name, &memory);
        exports[name] = &memory;
    }
    return CUDA_SUCCESS;
}

// The memory that this process exported under `name`, or empty if it has been freed.
MemoryRef find_export(const std::string& name) {
    std::lock_guard guard(exports_lock);
    auto found = exports.find(name);
    return found != exports.end() && found->second->try_retain() ? MemoryRef::adopt(found->second) : nullptr;
}

// The size of `memory` is the one that the driver has mapped, whatever a descriptor says.
CUresult import_memory(PoolRef pool, const std::string& name, const StreamRef& stream, MemoryRef& memory) {
    CUdeviceptr address;
    size_t size;
    auto map = [&] {
        std::lock_guard guard(imports_lock);
        if (!imports.count(name)) {
            CUmemPoolPtrExportData data;
            std::memcpy(&data, name.data(), sizeof(data));
            CUDA_CORE_TRY(driver.cuMemPoolImportPointer(&address, pool->handle, &data));
            if (CUresult failure = driver.cuPointerGetAttribute(&size, CU_POINTER_ATTRIBUTE_RANGE_SIZE, address)) {
                driver.cuMemFree(address);
                return failure;
            }
            imports[name] = {address, size, std::move(pool)};
        }
        Import& import = imports[name];
        ++import.users;
        address = import.address, size = import.size;
        return CUDA_SUCCESS;
    };
    CUDA_CORE_TRY(without_gil([&] { return relaxed_in(stream->context, map); }));
    memory = new ImportedMemory(name, address, size, stream);
    return CUDA_SUCCESS;
}

}  // namespace
}  // namespace cuda_core
