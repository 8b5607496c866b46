// Living with the interpreter: the GIL, the driver's callback threads, and exit.
#pragma once

#include <Python.h>

#include <functional>
#include <string>

#pragma GCC visibility push(default)
namespace cuda_core {

inline bool holds_gil() {
#if PY_VERSION_HEX >= 0x030D0000
    return PyThreadState_GetUnchecked() != nullptr;
#elif PY_VERSION_HEX >= 0x030C0000
    return _PyThreadState_UncheckedGet() != nullptr;
#else
    PyThreadState* running = _PyThreadState_UncheckedGet();
    return running && running == PyGILState_GetThisThreadState();
#endif
}

[[noreturn]] void park();

// Before 3.14, a daemon thread that asks for the GIL during finalisation is unwound, which aborts the process if it is
// inside a destructor. Park it instead, as 3.14 does.
struct ParkIfUnwound {
    bool returned = false;
    ~ParkIfUnwound() {
        if (!returned) park();
    }
};

template <class Function>
auto without_gil(Function function) {
    if (!holds_gil()) return function();
    PyThreadState* state = PyEval_SaveThread();
    auto result = function();
    ParkIfUnwound guard;
    PyEval_RestoreThread(state);
    guard.returned = true;
    return result;
}

// Runs `function` with the GIL, on any thread, and keeps any exception in flight. Does nothing once exit has begun.
void with_python(const std::function<void()>& function);

void set_warning_category(PyObject* category);
void warn(const std::string& message);

// Marks a call from the driver into us. Within it CUDA calls are refused, and releases are put off.
class CallbackScope {
public:
    CallbackScope();
    ~CallbackScope();

private:
    bool was_in_callback_;
};
bool in_callback();

// From here on nothing is released and no callback runs. Waits for the callbacks that are running.
void begin_exit();
bool is_exiting();

}  // namespace cuda_core
#pragma GCC visibility pop
