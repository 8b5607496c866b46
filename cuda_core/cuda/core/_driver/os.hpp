// The operating system's calls, all in one place.
#pragma once

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <functional>
#include <memory>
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

// Starts a thread that is never joined and takes no signals. Returns false if the system refuses.
inline bool start_thread(const char* name, std::function<void()> body) {
    using Body = std::function<void()>;
    auto run = [](void* owned) -> void* { return (*std::unique_ptr<Body>(static_cast<Body*>(owned)))(), nullptr; };
    auto owned = std::make_unique<Body>(std::move(body));
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const bool is_started = !pthread_create(&thread, nullptr, run, owned.get());
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    if (!is_started) return false;
    owned.release();
    pthread_setname_np(thread, name);
    pthread_detach(thread);
    return true;
}

// For a loop that waits for another thread: it spins at first, then offers its core to others, and in the end sleeps.
class Backoff {
public:
    void reset() { rounds_ = 0; }
    void pause() {
        if (++rounds_ > 4000) {
            usleep(50);
        } else if (rounds_ > 1000) {
            sched_yield();
        } else {
#ifdef __x86_64__
            __builtin_ia32_pause();
#endif
        }
    }

private:
    uint64_t rounds_ = 0;
};

// Zeroed memory, in huge pages if there are any, which a forked child does not get. Null if there is none.
inline char* map_memory(size_t size, size_t alignment) {
    void* mapped = mmap(nullptr, size + alignment, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) return nullptr;
    const size_t skipped = -reinterpret_cast<uintptr_t>(mapped) % alignment;
    char* memory = static_cast<char*>(mapped) + skipped;
    if (skipped) munmap(mapped, skipped);
    munmap(memory + size, alignment - skipped);
    madvise(memory, size, MADV_HUGEPAGE);
    madvise(memory, size, MADV_DONTFORK);
    return memory;
}

inline void unmap_memory(char* memory, size_t size) { munmap(memory, size); }

}  // namespace cuda_core::os
