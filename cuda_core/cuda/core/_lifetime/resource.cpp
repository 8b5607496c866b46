#include "resource.hpp"

namespace cuda_core {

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

PythonBox::~PythonBox() {
    with_python([this] { Py_DECREF(object); });
}

void report(CUresult status, const char* what) {
    // After these the resource is gone with its context, and the user's next call raises the cause.
    if (!status || status == CUDA_ERROR_DEINITIALIZED || status == CUDA_ERROR_CONTEXT_IS_DESTROYED) return;
    if (!is_sticky(status)) warn(std::string(what) + " failed with " + status_name(status) + "; it may have leaked.");
}

}  // namespace cuda_core
