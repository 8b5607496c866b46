// The operating system's calls, all in one place.
#pragma once

#include <dlfcn.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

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

// Only this thread runs Python's signal handlers.
inline bool is_main_thread() {
    thread_local const bool is_main = syscall(SYS_gettid) == getpid();
    return is_main;
}

}  // namespace cuda_core::os
