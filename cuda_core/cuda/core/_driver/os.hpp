// The operating system's calls, all in one place.
#pragma once

#include <dlfcn.h>
#include <pthread.h>

#include <string>

namespace cuda_core::os {

// The driver library, found by the normal loader. On failure, null with the loader's reason in `error`.
inline void* open_driver(std::string& error) {
    void* library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library) error = dlerror();
    return library;
}

inline void* find_symbol(void* library, const char* name) { return dlsym(library, name); }

inline void after_fork_in_child(void (*hook)()) { pthread_atfork(nullptr, nullptr, hook); }

}  // namespace cuda_core::os
