#include "callback.hpp"

#include <memory>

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

CUresult CallbackBox::queue(CUstream stream) {
    auto run_once = [](void* holder) {
        run(static_cast<Bundle*>(holder)->items[0].get());
        retire_later(static_cast<Bundle*>(holder));
    };
    auto holder = std::make_unique<Bundle>();
    holder->add(this);
    CUDA_CORE_TRY(driver.cuLaunchHostFunc(stream, run_once, holder.get()));
    holder.release();
    return CUDA_SUCCESS;
}

}  // namespace cuda_core
