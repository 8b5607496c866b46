// Loaded device code.
#pragma once

#include <memory>

#include "_execution/batch_graphs.hpp"

#pragma GCC visibility push(default)
namespace cuda_core {

class LibraryBox : public Resource {
public:
    explicit LibraryBox(bool wants_log) : log_(wants_log ? new Log : nullptr) {}
    ~LibraryBox() override {
        forget_batch_graphs(this);
        if (is_exposed) {
            log_.release();
        } else if (handle) {
            release_when_idle(size_, [handle = handle, log = std::shared_ptr<Log>(std::move(log_))] {
                report(relaxed_call([handle] { return driver.cuLibraryUnload(handle); }), "Unloading a library");
            });
        }
    }

    CUresult load(const void* image, size_t size) {
        release_before_waiting();
        size_ = size;
        RelaxedCapture relaxed;
        relaxed.enter();
        if (!log_) return driver.cuLibraryLoadData(&handle, image, nullptr, nullptr, 0, nullptr, nullptr, 0);
        return driver.cuLibraryLoadData(&handle, image, log_->options, log_->values, 2, nullptr, nullptr, 0);
    }
    const char* log() const { return log_ ? log_->text : ""; }

    CUlibrary handle = nullptr;
    // Clients that take the raw handle unload it themselves, and by then its address may name another library.
    std::atomic<bool> is_exposed{false};

private:
    // The driver compiles PTX lazily, so the log must live as long as the library.
    struct Log {
        char text[4096] = {};
        CUjit_option options[2] = {CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
        void* values[2] = {text, reinterpret_cast<void*>(sizeof(text) - 1)};
    };
    std::unique_ptr<Log> log_;
    size_t size_ = 0;
};

}  // namespace cuda_core
#pragma GCC visibility pop
