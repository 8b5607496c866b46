// Devices that look like an H100.
#include "fake.h"

namespace fake {
namespace {

using Table = std::map<int, int>;

Table& defaults() {
#define A(name, value)                    \
    {                                     \
        CU_DEVICE_ATTRIBUTE_##name, value \
    }
    static Table& table = *new Table{
        A(COMPUTE_CAPABILITY_MAJOR, 9),
        A(COMPUTE_CAPABILITY_MINOR, 0),
        A(MULTIPROCESSOR_COUNT, 132),
        A(WARP_SIZE, 32),
        A(CLOCK_RATE, 1980000),
        A(MEMORY_CLOCK_RATE, 2619000),
        A(GLOBAL_MEMORY_BUS_WIDTH, 5120),
        A(ECC_ENABLED, 1),
        A(SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO, 2),
        A(NUMA_ID, -1),
        A(GPU_PCI_DEVICE_ID, 0x233010de),

        A(MAX_THREADS_PER_BLOCK, 1024),
        A(MAX_BLOCK_DIM_X, 1024),
        A(MAX_BLOCK_DIM_Y, 1024),
        A(MAX_BLOCK_DIM_Z, 64),
        A(MAX_GRID_DIM_X, 2147483647),
        A(MAX_GRID_DIM_Y, 65535),
        A(MAX_GRID_DIM_Z, 65535),
        A(MAX_THREADS_PER_MULTIPROCESSOR, 2048),
        A(MAX_BLOCKS_PER_MULTIPROCESSOR, 32),
        A(MAX_REGISTERS_PER_BLOCK, 65536),
        A(MAX_REGISTERS_PER_MULTIPROCESSOR, 65536),
        A(MAX_SHARED_MEMORY_PER_BLOCK, 49152),
        A(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 232448),
        A(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 233472),
        A(RESERVED_SHARED_MEMORY_PER_BLOCK, 1024),
        A(TOTAL_CONSTANT_MEMORY, 65536),
        A(L2_CACHE_SIZE, 52428800),
        A(MAX_PERSISTING_L2_CACHE_SIZE, 32768000),
        A(MAX_ACCESS_POLICY_WINDOW_SIZE, 134217728),
        A(GLOBAL_L1_CACHE_SUPPORTED, 1),
        A(LOCAL_L1_CACHE_SUPPORTED, 1),

        A(GPU_OVERLAP, 1),
        A(CONCURRENT_KERNELS, 1),
        A(ASYNC_ENGINE_COUNT, 3),
        A(STREAM_PRIORITIES_SUPPORTED, 1),
        A(COMPUTE_PREEMPTION_SUPPORTED, 1),
        A(COOPERATIVE_LAUNCH, 1),
        A(CLUSTER_LAUNCH, 1),
        A(IPC_EVENT_SUPPORTED, 1),
        A(MEM_SYNC_DOMAIN_COUNT, 4),
        A(TENSOR_MAP_ACCESS_SUPPORTED, 1),
        A(UNIFIED_FUNCTION_POINTERS, 1),

        A(UNIFIED_ADDRESSING, 1),
        A(CAN_MAP_HOST_MEMORY, 1),
        A(MANAGED_MEMORY, 1),
        A(CONCURRENT_MANAGED_ACCESS, 1),
        A(HOST_REGISTER_SUPPORTED, 1),
        A(CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, 1),
        A(MAX_PITCH, 2147483647),
        A(MEMORY_POOLS_SUPPORTED, 1),
        A(HOST_MEMORY_POOLS_SUPPORTED, 1),
        A(HOST_NUMA_MEMORY_POOLS_SUPPORTED, 1),
        A(MEMPOOL_SUPPORTED_HANDLE_TYPES, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
        A(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1),
        A(HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, 1),
        A(HOST_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1),
        A(HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1),
        A(TEXTURE_ALIGNMENT, 512),
        A(TEXTURE_PITCH_ALIGNMENT, 32),
        A(SURFACE_ALIGNMENT, 512),
    };
#undef A
    return table;
}

// FAKE_CUDA_ATTRIBUTES is "number=value,number=value", for every device.
Table read_environment() {
    Table table;
    const char* text = getenv("FAKE_CUDA_ATTRIBUTES");
    for (int which, value, length; text && sscanf(text, "%d=%d%n", &which, &value, &length) == 2;) {
        table[which] = value;
        text += length + (text[length] == ',');
    }
    return table;
}

auto& overrides = *new std::map<CUdevice, Table>;

void put_text(char* out, int capacity, const char* text) {
    require(out && capacity > 0);
    snprintf(out, capacity, "%s", text);
}

}  // namespace

int device_count() {
    static int count = setting("DEVICE_COUNT", 2);
    return count;
}

void check_device(CUdevice device) { require(device >= 0 && device < device_count(), CUDA_ERROR_INVALID_DEVICE); }

bool default_attribute(CUdevice_attribute which, int value) {
    defaults()[which] = value;
    return true;
}

int attribute(CUdevice_attribute which, CUdevice device) {
    static Table& environment = *new Table(read_environment());
    for (const Table* table : {&overrides[device], &environment, &defaults()}) {
        if (auto found = table->find(which); found != table->end()) return found->second;
    }
    return which == CU_DEVICE_ATTRIBUTE_PCI_BUS_ID ? 0x1a + device : 0;
}

FAKE_ENTRY(cuDeviceGetCount, 2000, int* count) { put(count, device_count()); }

FAKE_ENTRY(cuDeviceGet, 2000, CUdevice* device, int ordinal) {
    check_device(ordinal);
    put(device, ordinal);
}

FAKE_ENTRY(cuDeviceGetAttribute, 2000, int* value, CUdevice_attribute which, CUdevice device) {
    check_device(device);
    int newest = CU_DEVICE_ATTRIBUTE_MAX - 1;
    if (driver_version() <= 13000) newest = CU_DEVICE_ATTRIBUTE_ONLY_PARTIAL_HOST_NATIVE_ATOMIC_SUPPORTED;
    if (driver_version() <= 12040) newest = CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID;
    require(which > 0 && which <= newest);
    put(value, attribute(which, device));
}

FAKE_ENTRY(cuDeviceGetName, 2000, char* name, int capacity, CUdevice device) {
    check_device(device);
    put_text(name, capacity, "Fake H100");
}

FAKE_ENTRY(cuDeviceGetUuid, 11040, CUuuid* uuid, CUdevice device) {
    check_device(device);
    require(uuid);
    for (int i = 0; i < 16; i++) uuid->bytes[i] = 0x11 * i + device;
}

FAKE_ENTRY(cuDeviceGetUuid, 9020, CUuuid* uuid, CUdevice device) { FAKE_BODY(cuDeviceGetUuid, 11040)(uuid, device); }

FAKE_ENTRY(cuDeviceGetPCIBusId, 4010, char* id, int capacity, CUdevice device) {
    check_device(device);
    char text[32];
    snprintf(text, sizeof text, "0000:%02X:00.0", attribute(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, device));
    put_text(id, capacity, text);
}

FAKE_ENTRY(cuDeviceGetByPCIBusId, 4010, CUdevice* out, const char* id) {
    unsigned bus;
    require(id && sscanf(id, "%*x:%x:", &bus) == 1);
    for (CUdevice device = 0; device < device_count(); device++) {
        if (attribute(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, device) == (int)bus) return put(out, device);
    }
    throw Error{CUDA_ERROR_INVALID_DEVICE};
}

FAKE_ENTRY(cuDeviceCanAccessPeer, 4000, int* can, CUdevice device, CUdevice peer) {
    check_device(device);
    check_device(peer);
    put(can, device != peer && setting("PEER_ACCESS", 1));
}

FAKE_EXPORT void fake_set_attribute(CUdevice device, int which, int value) {
    Locked lock;
    overrides[device][which] = value;
}

FAKE_EXPORT void fake_reset_attributes() {
    Locked lock;
    overrides.clear();
}

}  // namespace fake
