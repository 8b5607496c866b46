// The table of driver entry points: `driver.cuSomething(...)` loads the driver on first use and releases the GIL.
#pragma once

#include <atomic>
#include <string>

#include "cuda_api.h"
#include "python.hpp"

#pragma GCC visibility push(default)
namespace cuda_core {

inline constexpr int oldest_driver = 12040;

// Reasons for a call to leave the fast path. Zero in the ordinary case, so that one load checks them all.
enum Gate : uint64_t {
    not_loaded = 1,
    forked = 2,
    one_python_callback = 4,  // The remaining bits count the Python callbacks that the driver may still run.
};
extern std::atomic<uint64_t> gate;

struct EntryPoint {
    const char* name;
    int version;
    void* address = nullptr;

    // Loads the driver if need be, and says whether the call may go ahead.
    CUresult admit() const;
};

enum class Gil { KEEP, RELEASE };  // See entry_points.def.

template <class Signature, Gil gil>
struct Entry;

template <class... Arguments, Gil gil>
struct Entry<CUresult (*)(Arguments...), gil> : EntryPoint {
    CUresult operator()(Arguments... arguments) const {
        auto call = [&] { return reinterpret_cast<CUresult (*)(Arguments...)>(address)(arguments...); };
        if (__builtin_expect(gate.load(std::memory_order_acquire) != 0 || !address, 0)) {
            if (CUresult refusal = admit()) return refusal;
        } else if (gil == Gil::KEEP) {
            // Any call may wait for a lock of the driver's, whose holder may wait for a callback, which would wait for
            // the GIL. The gate says that no Python callback is outstanding, so here that deadlock cannot happen.
            return call();
        }
        return without_gil(call);
    }
};

struct Driver {
#define ENTRY(name, version, gil) Entry<PFN_##name##_v##version, Gil::gil> name{{#name, version}};
#include "entry_points.def"
#undef ENTRY
};
extern Driver driver;

// Loads and initialises the driver, once.
CUresult load_driver();

// False in a callback and in a forked child. There `close()` only lets go, as dropping the object would.
inline bool may_call_driver() { return !(gate & forked) && !in_callback(); }

// The CUDA version that the driver supports, such as 13000. Zero until it is loaded.
int driver_version();

// Why a call was refused before it reached the driver.
struct Refusal {
    enum Reason { none, no_driver, old_driver, init_failed, missing_entry, after_fork, from_callback, capture_busy };
    Reason reason = none;
    CUresult status = CUDA_SUCCESS;
    std::string detail = "";
    int version = 0;
};

// Records this thread's latest refusal, and returns its status.
CUresult refuse(Refusal refusal);

// Takes the refusal that gave `status` on this thread. Its reason is `none` if the status came from the driver.
Refusal take_refusal(CUresult status);

// The driver's name and description for a status. They work even if the driver could not be initialised.
std::string status_name(CUresult status);
std::string status_text(CUresult status);

// Whether the status leaves the process unable to use CUDA again.
bool is_sticky(CUresult status);

#define CUDA_CORE_TRY(call) \
    if (CUresult failure = (call)) return failure

}  // namespace cuda_core
#pragma GCC visibility pop
