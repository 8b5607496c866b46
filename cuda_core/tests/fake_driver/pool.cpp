// Memory pools and stream-ordered allocation. A pool only counts what it would reserve: it reuses nothing.
#include <tuple>

#include "fake.h"

namespace fake {
namespace {

using Place = std::tuple<CUmemLocationType, int, CUmemAllocationType>;

auto& default_pools = *new std::map<Place, Ref<Pool>>;
auto& current_pools = *new std::map<Place, Ref<Pool>>;

Place place_of(const CUmemLocation& location, CUmemAllocationType type) {
    require(type == CU_MEM_ALLOCATION_TYPE_PINNED ||
            (type == CU_MEM_ALLOCATION_TYPE_MANAGED && driver_version() >= 13000));
    require(location.type != CU_MEM_LOCATION_TYPE_NONE || type == CU_MEM_ALLOCATION_TYPE_MANAGED);
    require(location.type <= CU_MEM_LOCATION_TYPE_HOST_NUMA);
    bool on_device = location.type == CU_MEM_LOCATION_TYPE_DEVICE;
    if (on_device) require(location.id >= 0 && location.id < device_count());
    if (location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA) require(location.id == 0);
    require(attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, on_device ? location.id : 0),
            CUDA_ERROR_NOT_SUPPORTED);
    return {location.type, on_device ? location.id : 0, type};
}

CUmemLocation location_of(CUmemLocationType type, int id) {
    CUmemLocation location{};
    location.type = type;
    location.id = id;
    return location;
}

Place place_of(CUdevice device) {
    check_device(device);
    return place_of(location_of(CU_MEM_LOCATION_TYPE_DEVICE, device), CU_MEM_ALLOCATION_TYPE_PINNED);
}

Ref<Pool> create_pool(const CUmemPoolProps& props, bool is_default) {
    auto pool = create<Pool>(!is_default);
    pool->props = props;
    pool->is_default = is_default;
    for (int reuse = 1; reuse < CU_MEMPOOL_ATTR_RELEASE_THRESHOLD; reuse++) pool->attributes[reuse] = 1;
    if (props.location.type == CU_MEM_LOCATION_TYPE_DEVICE) {
        pool->access[props.location.id] = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    }
    return pool;
}

Ref<Pool> default_pool(const Place& place) {
    Ref<Pool>& pool = default_pools[place];
    if (!pool) {
        CUmemPoolProps props{};
        props.location = location_of(std::get<0>(place), std::get<1>(place));
        props.allocType = std::get<2>(place);
        pool = create_pool(props, true);
    }
    return pool;
}

Ref<Pool> current_pool(const Place& place) {
    Ref<Pool> pool = current_pools[place];
    return pool && object_at(pool->handle) ? pool : default_pool(place);
}

void make_current(const Place& place, CUmemoryPool handle) {
    auto pool = find<Pool>(handle);
    require(place_of(pool->props.location, pool->props.allocType) == place);
    current_pools[place] = pool;
}

void trim(Pool& pool, uint64_t keep) {
    uint64_t& reserved = pool.attributes[CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT];
    reserved = std::max(pool.attributes[CU_MEMPOOL_ATTR_USED_MEM_CURRENT], std::min(reserved, keep));
}

CUdeviceptr allocate_async(size_t size, const Ref<Pool>& pool, const Ref<Stream>& stream) {
    if (!size) return 0;
    Operation operation{Operation::allocate, stream};
    operation.pool = pool;
    operation.size = size;
    if (intercepted(operation)) return operation.address;

    const CUmemPoolProps& props = pool->props;
    auto& counts = pool->attributes;
    uint64_t& in_use = counts[CU_MEMPOOL_ATTR_USED_MEM_CURRENT];
    require(!props.maxSize || size <= props.maxSize - in_use, CUDA_ERROR_OUT_OF_MEMORY);
    bool managed = props.allocType == CU_MEM_ALLOCATION_TYPE_MANAGED;
    bool on_device = props.location.type == CU_MEM_LOCATION_TYPE_DEVICE;
    CUdeviceptr address = allocate({0, size, on_device || managed ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST,
                                    on_device ? props.location.id : stream->context->device, managed, nullptr, pool});
    in_use += size;
    for (int mark :
         {CU_MEMPOOL_ATTR_USED_MEM_HIGH, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH}) {
        counts[mark] = std::max(counts[mark], in_use);
    }
    return address;
}

}  // namespace

FAKE_ENTRY(cuDeviceGetDefaultMemPool, 11020, CUmemoryPool* out, CUdevice device) {
    put(out, default_pool(place_of(device))->handle);
}

FAKE_ENTRY(cuDeviceGetMemPool, 11020, CUmemoryPool* out, CUdevice device) {
    put(out, current_pool(place_of(device))->handle);
}

FAKE_ENTRY(cuDeviceSetMemPool, 11020, CUdevice device, CUmemoryPool pool) { make_current(place_of(device), pool); }

FAKE_ENTRY(cuMemGetDefaultMemPool, 13000, CUmemoryPool* out, CUmemLocation* location, CUmemAllocationType type) {
    put(out, default_pool(place_of(*location, type))->handle);
}

FAKE_ENTRY(cuMemGetMemPool, 13000, CUmemoryPool* out, CUmemLocation* location, CUmemAllocationType type) {
    put(out, current_pool(place_of(*location, type))->handle);
}

FAKE_ENTRY(cuMemSetMemPool, 13000, CUmemLocation* location, CUmemAllocationType type, CUmemoryPool pool) {
    make_current(place_of(*location, type), pool);
}

FAKE_ENTRY(cuMemPoolCreate, 11020, CUmemoryPool* out, const CUmemPoolProps* props) {
    require(out && props);
    auto [type, device, allocation_type] = place_of(props->location, props->allocType);
    require(!props->handleTypes || type != CU_MEM_LOCATION_TYPE_HOST);
    require(!(props->handleTypes & ~attribute(CU_DEVICE_ATTRIBUTE_MEMPOOL_SUPPORTED_HANDLE_TYPES, device)),
            CUDA_ERROR_NOT_SUPPORTED);
    put(out, create_pool(*props, false)->handle);
}

FAKE_ENTRY(cuMemPoolDestroy, 11020, CUmemoryPool handle) {
    auto pool = find<Pool>(handle);
    if (pool->is_default) violation(CUDA_ERROR_INVALID_VALUE, "a default pool");
    destroy(*pool);
}

FAKE_ENTRY(cuMemPoolTrimTo, 11020, CUmemoryPool handle, size_t keep) { trim(*find<Pool>(handle), keep); }

FAKE_ENTRY(cuMemPoolGetAttribute, 11020, CUmemoryPool handle, CUmemPool_attribute which, void* out) {
    auto pool = find<Pool>(handle);
    require(which >= 1 && which <= CU_MEMPOOL_ATTR_USED_MEM_HIGH);
    // The driver applies the threshold at each synchronization; here it is applied whenever someone looks.
    trim(*pool, pool->attributes[CU_MEMPOOL_ATTR_RELEASE_THRESHOLD]);
    if (which < CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) return put((int*)out, pool->attributes[which]);
    put((uint64_t*)out, pool->attributes[which]);
}

FAKE_ENTRY(cuMemPoolSetAttribute, 11020, CUmemoryPool handle, CUmemPool_attribute which, void* in) {
    auto pool = find<Pool>(handle);
    require(in && which >= 1);
    uint64_t value = which < CU_MEMPOOL_ATTR_RELEASE_THRESHOLD ? *(int*)in : *(uint64_t*)in;
    bool is_mark = which == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH || which == CU_MEMPOOL_ATTR_USED_MEM_HIGH;
    require(which <= CU_MEMPOOL_ATTR_RELEASE_THRESHOLD || (is_mark && value == 0));
    pool->attributes[which] = value;
}

FAKE_ENTRY(cuMemPoolSetAccess, 11020, CUmemoryPool handle, const CUmemAccessDesc* changes, size_t count) {
    auto pool = find<Pool>(handle);
    const CUmemLocation& home = pool->props.location;
    for (const CUmemAccessDesc* change = changes; change != changes + count; change++) {
        require(change->location.type == CU_MEM_LOCATION_TYPE_DEVICE);
        check_device(change->location.id);
        if (home.type == CU_MEM_LOCATION_TYPE_DEVICE) {
            bool own = home.id == change->location.id;
            require(own ? change->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE : setting("PEER_ACCESS", 1),
                    CUDA_ERROR_INVALID_DEVICE);
        }
        pool->access[change->location.id] = change->flags;
    }
}

FAKE_ENTRY(cuMemPoolGetAccess, 11020, CUmemAccess_flags* flags, CUmemoryPool handle, CUmemLocation* location) {
    auto pool = find<Pool>(handle);
    require(location && location->type == CU_MEM_LOCATION_TYPE_DEVICE);
    check_device(location->id);
    put(flags, pool->access[location->id]);
}

FAKE_ENTRY(cuMemAllocAsync, 11020, CUdeviceptr* out, size_t size, CUstream handle) {
    auto stream = find_stream(handle);
    put(out, allocate_async(size, current_pool(place_of(stream->context->device)), stream));
}

FAKE_ENTRY(cuMemAllocFromPoolAsync, 11020, CUdeviceptr* out, size_t size, CUmemoryPool pool, CUstream stream) {
    put(out, allocate_async(size, find<Pool>(pool), find_stream(stream)));
}

FAKE_ENTRY(cuMemFreeAsync, 11020, CUdeviceptr address, CUstream stream) {
    Operation operation{Operation::free, find_stream(stream)};
    operation.address = address;
    if (!address || intercepted(operation)) return;
    retire(address);
    operation.run = [address] { release(address); };
    enqueue(operation);
}

}  // namespace fake
