// What this layer needs to know of array libraries such as torch. The adapters in `_arrays` fill it in on import.
#pragma once

#include "stream.hpp"

#pragma GCC visibility push(default)
namespace cuda_core {

class Submission;

// A set of libraries has one bit for each adapter.
using Libraries = unsigned;

struct LibraryHooks {
    // Orders an operation with those libraries' current streams on a device. Returns -1 with a Python error set.
    int (*order_with)(Submission*, Libraries, int device) = nullptr;
    // Appends the streams on which the libraries may be working or capturing now.
    void (*list_streams)(int device, std::vector<CUstream>*) = nullptr;
};
extern LibraryHooks library_hooks;

// The streams from `list_streams`, bound.
std::vector<StreamRef> library_streams(const ContextRef& context);

}  // namespace cuda_core
#pragma GCC visibility pop
