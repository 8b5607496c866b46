// Sharing pools between processes. A pool is a sparse file, in which an exported allocation lies at its own address.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fake.h"

namespace fake {
namespace {

constexpr size_t file_size = size_t(1) << 47;

struct Exported {
    ino_t file;
    CUdeviceptr address;
    size_t size;
};

struct Shared {
    int fd;
    bool is_imported;
    std::map<CUdeviceptr, CUdeviceptr> addresses;  // From the owner's to this process's.
};

auto& shared = *new std::map<uintptr_t, Shared>;

struct stat status_of(int fd) {
    struct stat status{};
    fstat(fd, &status);
    return status;
}

Shared& shared_by_owner(const Pool& pool) {
    require(pool.props.handleTypes & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    if (!shared.count(pool.handle)) {
        int fd = memfd_create("pool", MFD_CLOEXEC);
        require(!ftruncate(fd, file_size) && pwrite(fd, &pool.props, sizeof(pool.props), 0) > 0, CUDA_ERROR_UNKNOWN);
        shared[pool.handle] = {fd, false};
    }
    require(!shared[pool.handle].is_imported);
    return shared[pool.handle];
}

void map_file(CUdeviceptr at, int fd, const Exported& part) {
    void* mapped = mmap((void*)at, part.size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, part.address);
    require(mapped != MAP_FAILED, CUDA_ERROR_UNKNOWN);
}

}  // namespace

FAKE_ENTRY(cuMemPoolExportToShareableHandle, 11020, void* out, CUmemoryPool pool, CUmemAllocationHandleType type,
           unsigned long long) {
    require(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    put((int*)out, dup(shared_by_owner(*find<Pool>(pool)).fd));
}

FAKE_ENTRY(cuMemPoolImportFromShareableHandle, 11020, CUmemoryPool* out, void* handle, CUmemAllocationHandleType type,
           unsigned long long) {
    int fd = (intptr_t)handle;
    CUmemPoolProps props;
    require(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && status_of(fd).st_size == file_size);
    require(pread(fd, &props, sizeof(props), 0) > 0);
    FAKE_BODY(cuMemPoolCreate, 11020)(out, &props);
    shared[(uintptr_t)*out] = {fcntl(fd, F_DUPFD_CLOEXEC, 0), true};
}

FAKE_REPLACE(cuMemPoolDestroy, 11020, CUmemoryPool pool) {
    FAKE_BODY(cuMemPoolDestroy, 11020)(pool);
    auto entry = shared.extract((uintptr_t)pool);
    if (!entry) return;
    close(entry.mapped().fd);
    for (auto [_, address] : entry.mapped().addresses) {
        if (entry.mapped().is_imported && range_at(address)) report("a pool is destroyed before its imports are freed");
    }
}

FAKE_ENTRY(cuMemPoolExportPointer, 11020, CUmemPoolPtrExportData* out, CUdeviceptr address) {
    Range* range = range_at(address);
    require(out && range && range->base == address && range->pool);
    Shared& pool = shared_by_owner(*range->pool);
    Exported part{status_of(pool.fd).st_ino, address, range->size};
    if (pool.addresses.emplace(address, address).second) {
        require(pwrite(pool.fd, (void*)address, part.size, address) > 0, CUDA_ERROR_UNKNOWN);
        map_file(address, pool.fd, part);
    }
    *out = {};
    memcpy(out, &part, sizeof(part));
}

// As in the driver, importing an allocation again gives the same address, and one free unmaps it.
FAKE_ENTRY(cuMemPoolImportPointer, 11020, CUdeviceptr* out, CUmemoryPool handle, CUmemPoolPtrExportData* data) {
    auto pool = find<Pool>(handle);
    auto found = shared.find(pool->handle);
    require(data && found != shared.end() && found->second.is_imported);
    Exported part;
    memcpy(&part, data, sizeof(part));
    if (part.file != status_of(found->second.fd).st_ino) violation(CUDA_ERROR_INVALID_VALUE, "not this pool's data");
    CUdeviceptr& address = found->second.addresses[part.address];
    if (!range_at(address)) {
        bool on_device = pool->props.location.type == CU_MEM_LOCATION_TYPE_DEVICE;
        CUmemorytype type = on_device ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
        address = allocate({0, part.size, type, pool->props.location.id, false, nullptr, pool});
        map_file(address, found->second.fd, part);
    }
    put(out, address);
}

}  // namespace fake
