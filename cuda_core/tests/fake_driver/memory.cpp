// Allocations are host pages from one arena. No address is used twice, so any use after free is recognised.
#include <sys/mman.h>

#include "fake.h"

namespace fake {
namespace {

struct Allocation : Object {
    static constexpr const char* kind = "allocation";
};

constexpr size_t page = 4096, default_capacity = size_t(80) << 30;
constexpr int map_flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

auto& ranges = *new std::map<CUdeviceptr, Range>;
auto& used = *new std::map<CUdevice, size_t>;
auto& capacities = *new std::map<CUdevice, size_t>;
CUdeviceptr arena = 0, arena_next = 0;
size_t arena_size = size_t(1) << 43;

size_t capacity(CUdevice device) {
    return capacities.count(device) ? capacities[device] : setting("CAPACITY", default_capacity);
}

size_t available(CUdevice device) { return capacity(device) - std::min(used[device], capacity(device)); }

// The spare byte keeps a pointer to one allocation's end out of the next.
size_t padded(size_t size) { return (size + page) / page * page; }

bool takes_device_memory(const Range& range) { return range.type == CU_MEMORYTYPE_DEVICE && !range.managed; }

Range in_current_context(size_t size, CUmemorytype type, bool managed = false) {
    auto context = current_context();
    return {0, size, type, context->device, managed, context};
}

void free_now(CUdeviceptr address, CUmemorytype type) {
    if (!address) return;
    Range* found = range_at(address);
    require(!found || found->type == type || found->pool);
    Range range = retire(address);
    if (range.context) {
        for (const auto& ticket : pending_work(range.context)) wait_for(ticket);
    }
    release(address);
}

// With no range, gives what cuPointerGetAttributes gives for an unknown pointer.
void pointer_attribute(void* out, CUpointer_attribute which, CUdeviceptr address, const Range* found) {
    Range range = found ? *found : Range{0, 0, (CUmemorytype)0, CU_DEVICE_INVALID};
    bool on_host = range.type == CU_MEMORYTYPE_HOST || range.managed;
    switch (which) {
        case CU_POINTER_ATTRIBUTE_CONTEXT:
            return put((uintptr_t*)out, range.context ? range.context->handle : 0);
        case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
            return put((unsigned*)out, range.type);
        case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
            return put((CUdeviceptr*)out, found ? address + range.shift : 0);
        case CU_POINTER_ATTRIBUTE_HOST_POINTER:
            return put((CUdeviceptr*)out, on_host || !found ? address : 0);
        case CU_POINTER_ATTRIBUTE_BUFFER_ID:
            return put((uint64_t*)out, range.base);
        case CU_POINTER_ATTRIBUTE_IS_MANAGED:
            return put((unsigned*)out, range.managed);
        case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
            return put((int*)out, range.device);
        case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
            return put((CUdeviceptr*)out, range.base);
        case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
            return put((size_t*)out, range.size);
        case CU_POINTER_ATTRIBUTE_MAPPED:
            return put((bool*)out, found != nullptr);
        case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
            return put((uintptr_t*)out, range.pool ? range.pool->handle : 0);
        case CU_POINTER_ATTRIBUTE_ACCESS_FLAGS: {
            auto context = current_context();
            bool is_open = range.managed || (on_host ? !range.pool : range.device == context->device);
            bool allowed =
                found && (is_open || (range.pool ? range.pool->access[context->device] != 0
                                                 : range.context && context->peers.count(range.context->handle)));
            return put((unsigned*)out, allowed ? CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READWRITE : 0);
        }
        default:
            throw Error{CUDA_ERROR_NOT_SUPPORTED};
    }
}

}  // namespace

void add_range(const Range& range) { ranges[range.base] = range; }
void remove_range(CUdeviceptr base) { ranges.erase(base); }

Range* range_at(CUdeviceptr address) {
    auto above = ranges.upper_bound(address);
    if (above == ranges.begin()) return nullptr;
    Range& range = std::prev(above)->second;
    return address - range.base < range.size ? &range : nullptr;
}

bool was_released(CUdeviceptr address) {
    if (address < arena || address >= arena_next) return false;
    auto above = ranges.upper_bound(address);
    return above == ranges.begin() || address - std::prev(above)->first >= padded(std::prev(above)->second.size);
}

void charge(CUdevice device, long long bytes) {
    require(bytes <= 0 || (size_t)bytes <= available(device), CUDA_ERROR_OUT_OF_MEMORY);
    used[device] += bytes;
}

CUdeviceptr allocate(Range range, bool counted) {
    while (!arena) {
        void* reserved = mmap(nullptr, arena_size, PROT_NONE, map_flags, -1, 0);
        if (reserved != MAP_FAILED) {
            arena = arena_next = (CUdeviceptr)reserved;
        } else {
            require(arena_size /= 16, CUDA_ERROR_OUT_OF_MEMORY);  // ThreadSanitizer and Valgrind leave less room.
        }
    }
    require(range.size > 0);
    size_t limit = takes_device_memory(range) ? available(range.device) : default_capacity;
    require(range.size <= limit && padded(range.size) <= arena + arena_size - arena_next, CUDA_ERROR_OUT_OF_MEMORY);
    require(!mprotect((void*)arena_next, padded(range.size), PROT_READ | PROT_WRITE), CUDA_ERROR_OUT_OF_MEMORY);
    if (takes_device_memory(range)) charge(range.device, range.size);
    range.base = std::exchange(arena_next, arena_next + padded(range.size));
    range.allocation = counted ? create<Allocation>()->handle : 0;
    add_range(range);
    return range.base;
}

Range retire(CUdeviceptr base) {
    Range* range = range_at(base);
    if (!range && was_released(base)) violation(CUDA_ERROR_INVALID_VALUE, "memory is freed twice");
    require(range && range->base == base && range->allocation);
    auto allocation = object_at(range->allocation);
    if (!allocation) violation(CUDA_ERROR_INVALID_VALUE, "memory is freed twice");
    destroy(*allocation);
    return *range;
}

void release(CUdeviceptr base) {
    Range range = ranges.at(base);
    if (auto allocation = object_at(range.allocation)) destroy(*allocation);
    if (takes_device_memory(range)) charge(range.device, -(long long)range.size);
    if (range.pool) {
        uint64_t& in_use = range.pool->attributes[CU_MEMPOOL_ATTR_USED_MEM_CURRENT];
        in_use -= std::min<uint64_t>(in_use, range.size);
    }
    mmap((void*)base, padded(range.size), PROT_NONE, map_flags | MAP_FIXED, -1, 0);
    remove_range(base);
}

FAKE_ENTRY(cuDeviceTotalMem, 3020, size_t* total, CUdevice device) {
    check_device(device);
    put(total, capacity(device));
}

FAKE_ENTRY(cuMemGetInfo, 3020, size_t* free, size_t* total) {
    CUdevice device = current_context()->device;
    put_optional(free, available(device));
    put_optional(total, capacity(device));
}

FAKE_ENTRY(cuMemAlloc, 3020, CUdeviceptr* out, size_t size) {
    put(out, allocate(in_current_context(size, CU_MEMORYTYPE_DEVICE)));
}

FAKE_ENTRY(cuMemAllocManaged, 6000, CUdeviceptr* out, size_t size, unsigned flags) {
    require(flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST);
    put(out, allocate(in_current_context(size, CU_MEMORYTYPE_DEVICE, true)));
}

FAKE_ENTRY(cuMemHostAlloc, 2020, void** out, size_t size, unsigned) {
    Range range = in_current_context(size, CU_MEMORYTYPE_HOST);
    put(out, size ? allocate(range) : 0);
}

FAKE_ENTRY(cuMemAllocHost, 3020, void** out, size_t size) { FAKE_BODY(cuMemHostAlloc, 2020)(out, size, 0); }
FAKE_ENTRY(cuMemFree, 3020, CUdeviceptr address) { free_now(address, CU_MEMORYTYPE_DEVICE); }
FAKE_ENTRY(cuMemFreeHost, 2000, void* address) { free_now((CUdeviceptr)address, CU_MEMORYTYPE_HOST); }

FAKE_ENTRY(cuMemHostRegister, 6050, void* address, size_t size, unsigned) {
    Range range = in_current_context(size, CU_MEMORYTYPE_HOST);
    range.base = (CUdeviceptr)address;
    if (!attribute(CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, range.device)) range.shift = 1ull << 48;
    require(address && size);
    require(!range_at(range.base) && !range_at(range.base + size - 1), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    add_range(range);
}

FAKE_ENTRY(cuMemHostUnregister, 4000, void* address) {
    Range* range = range_at((CUdeviceptr)address);
    require(range && range->base == (CUdeviceptr)address && !range->allocation, CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
    remove_range(range->base);
}

FAKE_ENTRY(cuMemHostGetDevicePointer, 3020, CUdeviceptr* out, void* address, unsigned) {
    Range* range = range_at((CUdeviceptr)address);
    require(range && range->type == CU_MEMORYTYPE_HOST);
    put(out, (CUdeviceptr)address + range->shift);
}

FAKE_ENTRY(cuMemGetAddressRange, 3020, CUdeviceptr* base, size_t* size, CUdeviceptr address) {
    Range* range = range_at(address);
    require(range, CUDA_ERROR_NOT_FOUND);
    put_optional(base, range->base);
    put_optional(size, range->size);
}

FAKE_ENTRY(cuPointerGetAttribute, 4000, void* out, CUpointer_attribute which, CUdeviceptr address) {
    require(range_at(address));
    pointer_attribute(out, which, address, range_at(address));
}

FAKE_ENTRY(cuPointerGetAttributes, 7000, unsigned count, CUpointer_attribute* which, void** out, CUdeviceptr address) {
    require(count && which && out);
    for (unsigned i = 0; i < count; i++) pointer_attribute(out[i], which[i], address, range_at(address));
}

// Sets the capacity so that `bytes` more can be allocated.
FAKE_EXPORT void fake_set_free_memory(CUdevice device, size_t bytes) {
    Locked lock;
    capacities[device] = used[device] + bytes;
}

FAKE_EXPORT void fake_reset_capacities() {
    Locked lock;
    capacities.clear();
}

}  // namespace fake
