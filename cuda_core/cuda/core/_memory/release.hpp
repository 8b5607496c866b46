// The owner of a resource that one driver call gives back at once, outside any stream's order.
#pragma once

#include "_driver/memory.hpp"

namespace cuda_core {

// Its items are its parents, which are released after it.
struct Release : Bundle {
    using Call = CUresult (*)(unsigned long long handle, size_t size);

    Release(ContextRef context, Call call, unsigned long long handle, size_t size)
        : context(std::move(context)), call(call), handle(handle), size(size) {}
    ~Release() override {
        report(relaxed_in(context, [this] { return call(handle, size); }), "Freeing memory");
    }

    // The call may wait for the device, which would invalidate a capture.
    bool ready() override { return !any_capture(); }

    const ContextRef context;
    const Call call;
    const unsigned long long handle;
    const size_t size;
};

}  // namespace cuda_core
