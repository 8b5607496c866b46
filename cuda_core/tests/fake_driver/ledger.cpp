// Every live handle. Handles only count upwards, so a stale one is always recognised.
#include "fake.h"

namespace fake {
namespace {

struct Record {
    Ref<Object> object;
    const char* kind;
    bool counted;
};

auto& records = *new std::map<uintptr_t, Record>;
constexpr uintptr_t first_handle = 0xfa0000000000;  // Above user space: reading through a handle faults.
uintptr_t next_handle = first_handle;

}  // namespace

void add_object(const Ref<Object>& object, const char* kind, bool counted) {
    object->handle = next_handle;
    next_handle += 16;
    records[object->handle] = {object, kind, counted};
}

Ref<Object> object_at(uintptr_t handle) {
    auto found = records.find(handle);
    return found == records.end() ? nullptr : found->second.object;
}

void bad_handle(uintptr_t handle, const char* kind) {
    require(handle >= first_handle && handle < next_handle, CUDA_ERROR_INVALID_HANDLE);
    auto found = records.find(handle);
    violation(CUDA_ERROR_INVALID_HANDLE, found == records.end()
                                             ? std::string("stale ") + kind + " handle"
                                             : found->second.kind + std::string(" handle given as ") + kind);
}

void destroy(const Object& object) {
    // Taken out first, because the object's destructor may destroy others.
    auto record = records.extract(object.handle);
}

FAKE_EXPORT uintptr_t fake_next_handle() {
    Locked lock;
    return next_handle;
}

// The kind of each counted handle from `since` on, one a line.
FAKE_EXPORT const char* fake_ledger(uintptr_t since) {
    Locked lock;
    std::string text;
    for (auto record = records.lower_bound(since); record != records.end(); ++record) {
        if (record->second.counted) text.append(record->second.kind).append("\n");
    }
    return keep_for_caller(text);
}

FAKE_EXPORT bool fake_is_live(uintptr_t handle) {
    Locked lock;
    return records.count(handle) || range_at(handle);
}

}  // namespace fake
