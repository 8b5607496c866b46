#include "driver.hpp"

#include <utility>

#include "os.hpp"

namespace cuda_core {

std::atomic<uint64_t> gate{not_loaded};
Driver driver;

namespace {

int loaded_version = 0;
thread_local Refusal latest_refusal;

// Fills the table and initialises the driver, or says why that cannot be done.
Refusal load() {
    std::string error;
    void* library = os::open_driver(error);
    if (!library) return {Refusal::no_driver, CUDA_ERROR_NOT_INITIALIZED, error};
    auto init = reinterpret_cast<PFN_cuInit_v2000>(os::find_symbol(library, "cuInit"));
    auto get_version = reinterpret_cast<PFN_cuDriverGetVersion_v2020>(os::find_symbol(library, "cuDriverGetVersion"));
    auto find = reinterpret_cast<PFN_cuGetProcAddress_v12000>(os::find_symbol(library, "cuGetProcAddress_v2"));
    if (!init || !get_version || get_version(&loaded_version)) {
        return {Refusal::no_driver, CUDA_ERROR_NOT_INITIALIZED, "libcuda.so.1 is not a working driver"};
    }
    if (!find || loaded_version < oldest_driver) {
        return {Refusal::old_driver, CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER, "", oldest_driver};
    }
    auto resolve = [&](EntryPoint& entry) {
        if (entry.version > loaded_version ||
            find(entry.name, &entry.address, entry.version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr)) {
            entry.address = nullptr;
        }
    };
#define ENTRY(name, version, gil) resolve(driver.name);
#include "entry_points.def"
#undef ENTRY
    if (loaded_version >= 12080) {  // The later form has the same signature, and does not query both events first.
        driver.cuEventElapsedTime.version = 12080;
        resolve(driver.cuEventElapsedTime);
    }
    os::after_fork_in_child([] { gate |= forked; });
    if (CUresult status = init(0)) return {Refusal::init_failed, status};
    gate &= ~uint64_t{not_loaded};
    return {};
}

std::string describe(const EntryPoint& entry, CUresult status, std::string fallback) {
    const char* text = nullptr;
    if (entry.address) reinterpret_cast<PFN_cuGetErrorName_v6000>(entry.address)(status, &text);
    return text ? text : std::move(fallback);
}

}  // namespace

CUresult load_driver() {
    if (gate & forked) return refuse({Refusal::after_fork, CUDA_ERROR_NOT_INITIALIZED});
    if (!(gate & not_loaded)) return CUDA_SUCCESS;
    return without_gil([] {
        static const Refusal& outcome = *new Refusal(load());
        return outcome.status ? refuse(outcome) : CUDA_SUCCESS;
    });
}

int driver_version() { return loaded_version; }

CUresult EntryPoint::admit() const {
    CUDA_CORE_TRY(load_driver());
    if (in_callback()) return refuse({Refusal::from_callback, CUDA_ERROR_NOT_PERMITTED});
    if (!address) return refuse({Refusal::missing_entry, CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER, name, version});
    return CUDA_SUCCESS;
}

CUresult refuse(Refusal refusal) {
    latest_refusal = std::move(refusal);
    return latest_refusal.status;
}

Refusal take_refusal(CUresult status) {
    Refusal refusal = std::exchange(latest_refusal, {});
    return refusal.status == status ? refusal : Refusal{};
}

std::string status_name(CUresult status) {
    return describe(driver.cuGetErrorName, status, "CUDA error " + std::to_string(status));
}

std::string status_text(CUresult status) { return describe(driver.cuGetErrorString, status, "no description"); }

bool is_sticky(CUresult status) {
    switch (status) {
        case CUDA_ERROR_ASSERT:
        case CUDA_ERROR_CONTAINED:
        case CUDA_ERROR_ECC_UNCORRECTABLE:
        case CUDA_ERROR_HARDWARE_STACK_ERROR:
        case CUDA_ERROR_ILLEGAL_ADDRESS:
        case CUDA_ERROR_ILLEGAL_INSTRUCTION:
        case CUDA_ERROR_INVALID_ADDRESS_SPACE:
        case CUDA_ERROR_INVALID_PC:
        case CUDA_ERROR_LAUNCH_FAILED:
        case CUDA_ERROR_LAUNCH_TIMEOUT:
        case CUDA_ERROR_MISALIGNED_ADDRESS:
        case CUDA_ERROR_TENSOR_MEMORY_LEAK:
            return true;
        default:
            return false;
    }
}

}  // namespace cuda_core
