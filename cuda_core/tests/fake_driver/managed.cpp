// Advice on managed memory, which is kept for whole allocations, and batches. Nothing migrates.
#include <set>

#include "fake.h"

namespace fake {
namespace {

struct Advice {
    bool read_mostly = false;
    CUmemLocation preferred{}, last_prefetch{};
    std::set<int> accessed_by;
};

auto& advice_by_base = *new std::map<CUdeviceptr, Advice>;

Advice& advice_on(CUdeviceptr address, size_t size) {
    Range* range = range_at(address);
    require(range && range->managed && size && address + size <= range->base + range->size);
    return advice_by_base[range->base];
}

CUmemLocation resolved(CUmemLocation location) {
    require(location.type >= CU_MEM_LOCATION_TYPE_DEVICE && location.type <= CU_MEM_LOCATION_TYPE_HOST_NUMA_CURRENT);
    if (location.type == CU_MEM_LOCATION_TYPE_DEVICE) check_device(location.id);
    if (location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA) require(location.id == 0);
    if (location.type != CU_MEM_LOCATION_TYPE_DEVICE) location.id = 0;
    if (location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA_CURRENT) location.type = CU_MEM_LOCATION_TYPE_HOST_NUMA;
    return location;
}

int ordinal(CUmemLocation location) {
    require(location.type == CU_MEM_LOCATION_TYPE_DEVICE || location.type == CU_MEM_LOCATION_TYPE_HOST);
    return location.type == CU_MEM_LOCATION_TYPE_DEVICE ? resolved(location).id : CU_DEVICE_CPU;
}

void prefetch(CUdeviceptr address, size_t size, CUmemLocation location, CUstream stream) {
    Advice& advice = advice_on(address, size);
    location = resolved(location);
    submit({Operation::other, find_stream(stream)});
    advice.last_prefetch = location;
}

// A discard spoils the contents, so that a test which reads them afterwards fails.
void discard(CUdeviceptr address, size_t size, CUstream stream) {
    advice_on(address, size);
    Operation operation{Operation::other, find_stream(stream)};
    operation.run = memset_operation({address, 0, 0xdd, 1, size, 1}, operation.stream).run;
    submit(operation);
}

void check_batch(size_t count, CUstream stream) { require(count && stream && stream != CU_STREAM_LEGACY); }

// The entry of `values` for each item of a batch, given the first item that each one applies to.
template <class T>
std::vector<T> expanded(size_t count, const T* values, const size_t* starts, size_t length) {
    require(values && starts && length && starts[0] == 0 && starts[length - 1] < count);
    std::vector<T> each;
    for (size_t i = 0; i < length; i++) {
        size_t end = i + 1 < length ? starts[i + 1] : count;
        require(end > starts[i]);
        each.resize(end, values[i]);
    }
    return each;
}

auto& last_copy_attributes = *new std::string;

}  // namespace

FAKE_ENTRY(cuMemAdvise, 12020, CUdeviceptr address, size_t size, CUmem_advise what, CUmemLocation location) {
    current_context();
    Advice& advice = advice_on(address, size);
    switch (what) {
        case CU_MEM_ADVISE_SET_READ_MOSTLY:
            advice.read_mostly = true;
            break;
        case CU_MEM_ADVISE_UNSET_READ_MOSTLY:
            advice.read_mostly = false;
            break;
        case CU_MEM_ADVISE_SET_PREFERRED_LOCATION:
            advice.preferred = resolved(location);
            break;
        case CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION:
            advice.preferred = {};
            break;
        case CU_MEM_ADVISE_SET_ACCESSED_BY:
            advice.accessed_by.insert(ordinal(location));
            break;
        case CU_MEM_ADVISE_UNSET_ACCESSED_BY:
            advice.accessed_by.erase(ordinal(location));
            break;
        default:
            require(false);
    }
}

FAKE_ENTRY(cuMemRangeGetAttribute, 8000, void* data, size_t room, CUmem_range_attribute which, CUdeviceptr address,
           size_t size) {
    Advice& advice = advice_on(address, size);
    int* out = (int*)data;
    require(which == CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY ? room && room % 4 == 0 : room == 4);
    switch (which) {
        case CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY:
            return put(out, advice.read_mostly);
        case CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION_TYPE:
            return put(out, advice.preferred.type);
        case CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION_ID:
            return put(out, advice.preferred.id);
        case CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION_TYPE:
            return put(out, advice.last_prefetch.type);
        case CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION_ID:
            return put(out, advice.last_prefetch.id);
        case CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY: {
            std::vector<int> members(advice.accessed_by.begin(), advice.accessed_by.end());
            members.resize(room / 4, CU_DEVICE_INVALID);
            memcpy(out, members.data(), room);
            return;
        }
        default:
            throw Error{CUDA_ERROR_NOT_SUPPORTED};
    }
}

FAKE_ENTRY(cuMemPrefetchAsync, 12020, CUdeviceptr address, size_t size, CUmemLocation location, unsigned flags,
           CUstream stream) {
    require(!flags);
    prefetch(address, size, location, stream);
}

FAKE_ENTRY(cuMemPrefetchBatchAsync, 13000, CUdeviceptr* addresses, size_t* sizes, size_t count,
           CUmemLocation* locations, size_t* starts, size_t length, unsigned long long, CUstream stream) {
    check_batch(count, stream);
    auto each = expanded(count, locations, starts, length);
    for (size_t i = 0; i < count; i++) prefetch(addresses[i], sizes[i], each[i], stream);
}

FAKE_ENTRY(cuMemDiscardBatchAsync, 13000, CUdeviceptr* addresses, size_t* sizes, size_t count, unsigned long long,
           CUstream stream) {
    check_batch(count, stream);
    for (size_t i = 0; i < count; i++) discard(addresses[i], sizes[i], stream);
}

FAKE_ENTRY(cuMemDiscardAndPrefetchBatchAsync, 13000, CUdeviceptr* addresses, size_t* sizes, size_t count,
           CUmemLocation* locations, size_t* starts, size_t length, unsigned long long flags, CUstream stream) {
    FAKE_BODY(cuMemDiscardBatchAsync, 13000)(addresses, sizes, count, flags, stream);
    FAKE_BODY(cuMemPrefetchBatchAsync, 13000)(addresses, sizes, count, locations, starts, length, flags, stream);
}

FAKE_ENTRY(cuMemcpyBatchAsync, 13000, CUdeviceptr* to, CUdeviceptr* from, size_t* sizes, size_t count,
           CUmemcpyAttributes* attributes, size_t* starts, size_t length, CUstream stream) {
    check_batch(count, stream);
    auto each = expanded(count, attributes, starts, length);
    last_copy_attributes.clear();
    for (size_t i = 0; i < count; i++) {
        require(sizes[i] && each[i].srcAccessOrder);
        for (int field : {(int)each[i].srcAccessOrder, (int)each[i].srcLocHint.type, (int)each[i].dstLocHint.type,
                          (int)each[i].flags}) {
            last_copy_attributes += std::to_string(field);
        }
        last_copy_attributes += ' ';
        FAKE_BODY(cuMemcpyAsync, 4000)(to[i], from[i], sizes[i], stream);
    }
}

#if CUDA_VERSION >= 13020
FAKE_ENTRY(cuMemcpyWithAttributesAsync, 13020, CUdeviceptr to, CUdeviceptr from, size_t size,
           CUmemcpyAttributes* attributes, CUstream stream) {
    size_t start = 0;
    FAKE_BODY(cuMemcpyBatchAsync, 13000)(&to, &from, &size, 1, attributes, &start, 1, stream);
}
#endif

// A word for each copy of the last batch: the digits of its access order, its two hints' types and its flags.
FAKE_EXPORT const char* fake_last_copy_attributes() {
    Locked lock;
    return keep_for_caller(last_copy_attributes);
}

}  // namespace fake
