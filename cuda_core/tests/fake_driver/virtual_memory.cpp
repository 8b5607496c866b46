// Virtual memory. Physical memory is a file, so it can really be mapped twice and by other processes.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fake.h"

namespace fake {
namespace {

constexpr size_t granularity = 2 << 20;
constexpr int reserve_flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

// The file holds the memory, followed by its properties.
struct Physical : Object {
    static constexpr const char* kind = "physical memory";
    ~Physical() override {
        close(fd);
        charge(props.location.id, -(long long)charged);
    }
    int fd = -1;
    size_t size = 0, charged = 0;
    CUmemAllocationProp props{};
    bool is_imported = false;
};

struct Addresses : Object {
    static constexpr const char* kind = "address range";
    size_t size = 0;
};

struct Mapping : Object {
    static constexpr const char* kind = "mapping";
    Ref<Physical> physical;
};

auto& reserved = *new std::map<CUdeviceptr, Ref<Addresses>>;
auto& mappings = *new std::map<CUdeviceptr, Ref<Mapping>>;

bool is_on_device(const CUmemAllocationProp& props) { return props.location.type == CU_MEM_LOCATION_TYPE_DEVICE; }

void check_props(const CUmemAllocationProp* props) {
    require(props && props->type == CU_MEM_ALLOCATION_TYPE_PINNED);
    require(props->location.type && props->location.type <= CU_MEM_LOCATION_TYPE_HOST_NUMA);
    require(!props->requestedHandleTypes || props->location.type != CU_MEM_LOCATION_TYPE_HOST);
    if (is_on_device(*props)) check_device(props->location.id);
}

// Fresh addresses, with as many again left free after them, so that a range can grow in place.
CUdeviceptr find_room(size_t size, size_t alignment) {
    size_t span = 2 * size + alignment + 16 * granularity;
    void* room = size >> 46 ? MAP_FAILED : mmap(nullptr, span, PROT_NONE, reserve_flags, -1, 0);
    require(room != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
    munmap(room, span);
    return ((CUdeviceptr)room + alignment - 1) / alignment * alignment;
}

bool take(CUdeviceptr address, size_t size) {
    void* taken = mmap((void*)address, size, PROT_NONE, reserve_flags, -1, 0);
    if (taken != MAP_FAILED && taken != (void*)address) munmap(taken, size);
    return taken == (void*)address;
}

}  // namespace

FAKE_ENTRY(cuMemGetAllocationGranularity, 10020, size_t* out, const CUmemAllocationProp* props,
           CUmemAllocationGranularity_flags) {
    check_props(props);
    put(out, granularity);
}

FAKE_ENTRY(cuMemAddressReserve, 10020, CUdeviceptr* out, size_t size, size_t alignment, CUdeviceptr hint,
           unsigned long long flags) {
    require(out && size && size % granularity == 0 && !(alignment & (alignment - 1)) && !flags);
    alignment = std::max(alignment, granularity);
    CUdeviceptr address = hint % alignment ? 0 : hint;
    while (!address || !take(address, size)) address = find_room(size, alignment);
    (reserved[address] = create<Addresses>())->size = size;
    put(out, address);
}

FAKE_ENTRY(cuMemAddressFree, 10020, CUdeviceptr address, size_t size) {
    auto found = reserved.find(address);
    if (found == reserved.end() || found->second->size != size) violation(CUDA_ERROR_INVALID_VALUE, "not reserved");
    if (mappings.lower_bound(address) != mappings.lower_bound(address + size)) {
        violation(CUDA_ERROR_INVALID_VALUE, "the addresses are still mapped");
    }
    munmap((void*)address, size);
    destroy(*found->second);
    reserved.erase(found);
}

FAKE_ENTRY(cuMemCreate, 10020, CUmemGenericAllocationHandle* out, size_t size, const CUmemAllocationProp* props,
           unsigned long long flags) {
    check_props(props);
    require(out && size && size % granularity == 0 && !flags);
    require(!(size >> 40), CUDA_ERROR_OUT_OF_MEMORY);
    size_t charged = is_on_device(*props) ? size : 0;
    charge(props->location.id, charged);
    auto physical = create<Physical>();
    physical->fd = memfd_create("physical", MFD_CLOEXEC);
    physical->size = size, physical->charged = charged, physical->props = *props;
    require(pwrite(physical->fd, props, sizeof(*props), size) > 0, CUDA_ERROR_UNKNOWN);
    put(out, physical->handle);
}

FAKE_ENTRY(cuMemRelease, 10020, CUmemGenericAllocationHandle handle) { destroy(*find<Physical>(handle)); }

FAKE_ENTRY(cuMemGetAllocationPropertiesFromHandle, 10020, CUmemAllocationProp* out,
           CUmemGenericAllocationHandle handle) {
    put(out, find<Physical>(handle)->props);
}

FAKE_ENTRY(cuMemMap, 10020, CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
           unsigned long long flags) {
    auto physical = find<Physical>(handle);
    auto above = reserved.upper_bound(address);
    require(size == physical->size && !offset && !flags && above != reserved.begin() && !range_at(address));
    require(address + size <= std::prev(above)->first + std::prev(above)->second->size);
    mmap((void*)address, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, physical->fd, 0);
    (mappings[address] = create<Mapping>())->physical = physical;
    bool on_device = is_on_device(physical->props);
    // The pool has no handle: it is where pointer queries look for each device's access.
    add_range({address, size, on_device ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST,
               on_device ? physical->props.location.id : 0, false, nullptr, std::make_shared<Pool>()});
}

FAKE_ENTRY(cuMemUnmap, 10020, CUdeviceptr address, size_t size) {
    for (CUdeviceptr at = address; at < address + size;) {
        auto entry = mappings.extract(at);
        if (!entry) violation(CUDA_ERROR_INVALID_VALUE, "not a mapping");
        destroy(*entry.mapped());
        remove_range(at);
        at += entry.mapped()->physical->size;
    }
    mmap((void*)address, size, PROT_NONE, reserve_flags | MAP_FIXED, -1, 0);
}

FAKE_ENTRY(cuMemSetAccess, 10020, CUdeviceptr address, size_t size, const CUmemAccessDesc* changes, size_t count) {
    for (CUdeviceptr at = address; at < address + size; at += range_at(at)->size) {
        require(mappings.count(at) && count);
        for (const CUmemAccessDesc* change = changes; change != changes + count; change++) {
            if (change->location.type != CU_MEM_LOCATION_TYPE_DEVICE) {
                require(range_at(at)->type == CU_MEMORYTYPE_HOST);
                continue;
            }
            check_device(change->location.id);
            range_at(at)->pool->access[change->location.id] = change->flags;
        }
    }
}

FAKE_ENTRY(cuMemGetAccess, 10020, unsigned long long* flags, const CUmemLocation* location, CUdeviceptr address) {
    require(range_at(address) && range_at(address)->pool && location);
    put(flags, range_at(address)->pool->access[location->id]);
}

// A fabric handle is the path by which other processes can open the file.
FAKE_ENTRY(cuMemExportToShareableHandle, 10020, void* out, CUmemGenericAllocationHandle handle,
           CUmemAllocationHandleType type, unsigned long long) {
    auto physical = find<Physical>(handle);
    require(out && physical->props.requestedHandleTypes & type && !physical->is_imported);
    if (type != CU_MEM_HANDLE_TYPE_FABRIC) return put((int*)out, dup(physical->fd));
    *(CUmemFabricHandle*)out = {};
    snprintf((char*)out, sizeof(CUmemFabricHandle), "/proc/%d/fd/%d", getpid(), physical->fd);
}

FAKE_ENTRY(cuMemImportFromShareableHandle, 10020, CUmemGenericAllocationHandle* out, void* name,
           CUmemAllocationHandleType type) {
    bool is_fabric = type == CU_MEM_HANDLE_TYPE_FABRIC;
    require(!is_fabric || (!strncmp((char*)name, "/proc/", 6) && !((char*)name)[sizeof(CUmemFabricHandle) - 1]));
    struct stat status{};
    is_fabric ? stat((char*)name, &status) : fstat((intptr_t)name, &status);
    require(out && status.st_size % granularity == sizeof(CUmemAllocationProp));
    auto physical = create<Physical>();
    physical->fd = is_fabric ? open((char*)name, O_RDWR | O_CLOEXEC) : fcntl((intptr_t)name, F_DUPFD_CLOEXEC, 0);
    physical->size = status.st_size - sizeof(CUmemAllocationProp), physical->is_imported = true;
    require(pread(physical->fd, &physical->props, sizeof(physical->props), physical->size) > 0, CUDA_ERROR_UNKNOWN);
    put(out, physical->handle);
}

}  // namespace fake
