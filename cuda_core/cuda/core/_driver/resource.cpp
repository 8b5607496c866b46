#include "resource.hpp"

#include <deque>

namespace cuda_core {
namespace {

// Never destroyed: the driver's threads may outlive static destructors.
auto& deferred = *new std::deque<Resource*>;
SpinLock deferred_lock;
std::atomic<size_t> deferred_count{0};
std::atomic<bool> drain_requested{false};

// The operating system reclaims everything at exit, and a forked child's handles belong to its parent.
bool must_leak() { return (gate & forked) || is_exiting(); }

void defer(Resource* box) {
    std::lock_guard guard(deferred_lock);
    deferred.push_back(box);
    ++deferred_count;
}

Resource* next_deferred() {
    std::lock_guard guard(deferred_lock);
    if (deferred.empty()) return nullptr;
    Resource* box = deferred.front();
    deferred.pop_front();
    --deferred_count;
    return box;
}

void drain_until(size_t patience) {
    if (must_leak() || in_callback()) return;
    for (size_t left = deferred_count; left && patience; --left) {
        Resource* box = next_deferred();
        if (!box) return;
        if (box->ready()) {
            delete box;
        } else {
            defer(box);
            --patience;
        }
    }
}

}  // namespace

void retire_later(Resource* box) {
    CallbackScope scope;  // Exit waits for it.
    if (must_leak()) return;
    defer(box);
    // The main thread drains soon, so that memory returns even if the program makes no further CUDA call.
    auto run = [](void*) {
        drain_requested = false;
        drain_all();
        return 0;
    };
    if (!drain_requested.exchange(true) && Py_AddPendingCall(run, nullptr) < 0) drain_requested = false;
}

bool Resource::try_retain() {
#ifdef Py_GIL_DISABLED
    int count = count_;
    while (count && !count_.compare_exchange_weak(count, count + 1)) {
    }
    return count;
#else
    return count_ && ++count_;
#endif
}

void Resource::retire() {
    if (must_leak()) return;
    if (in_callback()) {
        retire_later(this);
    } else if (ready()) {
        delete this;
    } else {
        defer(this);
    }
}

PythonBox::~PythonBox() {
    with_python([this] { Py_DECREF(object); });
}

void drain() {
    if (deferred_count.load(std::memory_order_relaxed)) drain_until(4);
}

void drain_all() {
    if (deferred_count.load(std::memory_order_relaxed)) drain_until(SIZE_MAX);
}

void report(CUresult status, const char* what) {
    // After these the resource is gone with its context, and the user's next call raises the cause.
    if (!status || status == CUDA_ERROR_DEINITIALIZED || status == CUDA_ERROR_CONTEXT_IS_DESTROYED) return;
    if (!is_sticky(status)) warn(std::string(what) + " failed with " + status_name(status) + "; it may have leaked.");
}

}  // namespace cuda_core
