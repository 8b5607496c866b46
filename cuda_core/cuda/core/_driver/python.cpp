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

// Before 3.14, a daemon thread that asks for the GIL during finalisation is unwound, which aborts the process if it is
// inside a destructor. Park it instead, as 3.14 does.
struct ParkIfUnwound {
    bool returned = false;
    ~ParkIfUnwound() {
        while (!returned) std::this_thread::sleep_for(1h);
    }
};

}  // namespace

void retake_gil(PyThreadState* state) {
    ParkIfUnwound guard;
    PyEval_RestoreThread(state);
    guard.returned = true;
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
