#include "capture.hpp"

#include <chrono>

namespace cuda_core {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr Clock::duration patience = 5s;

std::atomic<int> device_captures[max_devices];
std::atomic<int> blockers{0}, starts{0};

struct Holders {
    int shared = 0, exclusive = 0;
};
Holders all_holders;  // Guarded by holders_lock.
PythonLock holders_lock;
thread_local Holders own_holders;

template <class Condition>
bool wait_until(Clock::duration limit, Condition is_met) {
    if (is_met()) return true;
    for (const auto start = Clock::now(); Clock::now() - start < limit;) {
        without_gil([] { return std::this_thread::sleep_for(20us), 0; });
        if (is_met()) return true;
    }
    return false;
}

CUresult refuse_as_busy() { return refuse({Refusal::capture_busy, CUDA_ERROR_TIMEOUT}); }

}  // namespace

std::atomic<int> all_captures{0};

void note_capture(int device, int change) {
    device_captures[device] += change;
    all_captures += change;
}

bool any_capture(int device) { return device_captures[device]; }

bool CaptureBlocker::begin() {
    if (!std::exchange(is_on_, true)) ++blockers;
    if (starts) end();
    return is_on_;
}

void CaptureBlocker::end() {
    if (std::exchange(is_on_, false)) --blockers;
}

CaptureStart::CaptureStart() { ++starts; }

CaptureStart::~CaptureStart() { --starts; }

CUresult CaptureStart::wait() {
    return wait_until(patience, [] { return !blockers; }) ? CUDA_SUCCESS : refuse_as_busy();
}

// This wait needs no limit, because whoever has the lock for an end either finishes or gives up.
void CaptureLock::wait_to_share() {
    if (gate & forked) return;  // The holders stayed in the parent, and no call reaches the driver.
    wait_until(Clock::duration::max(), [] {
        std::lock_guard guard(holders_lock);
        if (all_holders.exclusive && !own_holders.exclusive && !own_holders.shared) return false;
        ++all_holders.shared, ++own_holders.shared;
        return true;
    });
    mode_ = shared;
}

// The claim is made before the sharers have left, so that a run of new ones cannot starve it.
CUresult CaptureLock::lock_to_end(bool may_wait) {
    const bool is_alone = wait_until(may_wait ? patience : 0s, [this] {
        std::lock_guard guard(holders_lock);
        if (all_holders.exclusive != own_holders.exclusive) return false;
        if (std::exchange(mode_, exclusive) == none) ++all_holders.exclusive, ++own_holders.exclusive;
        return all_holders.shared == own_holders.shared;
    });
    if (is_alone) return CUDA_SUCCESS;
    unlock();
    return refuse_as_busy();
}

void CaptureLock::give_up() {
    int Holders::* count = std::exchange(mode_, none) == shared ? &Holders::shared : &Holders::exclusive;
    std::lock_guard guard(holders_lock);
    --(all_holders.*count), --(own_holders.*count);
}

}  // namespace cuda_core
