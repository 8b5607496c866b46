// Host functions that the driver calls on a thread of its own.
#pragma once

#include "resource.hpp"

#pragma GCC visibility push(default)
namespace cuda_core {

// Give the driver `run` with the box as its data, and keep the box for as long as the driver may call it.
struct CallbackBox : PythonBox {
    // Calls `object()`, or else `function(data)`, where `object` is what keeps both valid.
    CallbackBox(PyObject* object, CUhostFn function, void* data);
    ~CallbackBox() override;

    static void run(void* box) noexcept;

    // Queues one call on a stream. The box is kept until the call has been made.
    CUresult queue(CUstream stream);

    const CUhostFn function;
    void* const data;
};

}  // namespace cuda_core
#pragma GCC visibility pop
