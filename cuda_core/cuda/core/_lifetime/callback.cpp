#include "callback.hpp"

namespace cuda_core {

// A C function counts as a Python callback too, since ctypes may have wrapped it around one.
CallbackBox::CallbackBox(PyObject* object, CUhostFn function, void* data)
    : PythonBox(object), function(function), data(data) {
    gate += one_python_callback;
}

CallbackBox::~CallbackBox() { gate -= one_python_callback; }

void CallbackBox::run(void* box) noexcept {
    CallbackScope scope;
    if (is_exiting()) return;
    const auto& self = *static_cast<CallbackBox*>(box);
    if (self.function) return self.function(self.data);
    with_python([&] {
        PyObject* result = PyObject_CallNoArgs(self.object);
        if (!result) PyErr_WriteUnraisable(self.object);
        Py_XDECREF(result);
    });
}

}  // namespace cuda_core
