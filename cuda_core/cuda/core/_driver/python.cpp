#include "python.hpp"

#include <atomic>
#include <chrono>
#include <thread>

#include "driver.hpp"

namespace cuda_core {
namespace {

using namespace std::chrono_literals;

std::atomic<bool> exiting{false};
std::atomic<int> running_callbacks{0};
thread_local bool on_callback_thread = false;
PyObject* warning_category = nullptr;

}  // namespace

void park() {
    for (;;) std::this_thread::sleep_for(1h);
}

void with_python(const std::function<void()>& function) {
    if (exiting) return;
    ParkIfUnwound guard;
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    function();
    PyErr_Restore(type, value, traceback);
    PyGILState_Release(state);
    guard.returned = true;
}

void set_warning_category(PyObject* category) { warning_category = Py_NewRef(category); }

void warn(const std::string& message) {
    with_python([&] {
        if (PyErr_WarnEx(warning_category, message.c_str(), 1) < 0) PyErr_WriteUnraisable(nullptr);
    });
}

CallbackScope::CallbackScope() : was_in_callback_(on_callback_thread) {
    ++running_callbacks;
    on_callback_thread = true;
}

CallbackScope::~CallbackScope() {
    on_callback_thread = was_in_callback_;
    --running_callbacks;
}

bool in_callback() { return on_callback_thread; }

void begin_exit() {
    exiting = true;
    if (gate & forked) return;  // The callbacks' threads stayed in the parent.
    without_gil([] {
        while (running_callbacks) std::this_thread::sleep_for(1ms);
        return 0;
    });
}

bool is_exiting() { return exiting; }

}  // namespace cuda_core
