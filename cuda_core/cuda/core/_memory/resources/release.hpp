// The owner of a resource that one driver call gives back at once, outside any stream's order.
#pragma once

#include "_lifetime/memory.hpp"

namespace cuda_core {

// Its items are its parents, which are released after it.
struct Release : Bundle {
    using Call = CUresult (*)(unsigned long long handle, size_t size);

    Release(ContextRef context, Call call, unsigned long long handle, size_t size, bool waits_for_device)
        : context(std::move(context)), call(call), handle(handle), size(size), waits_for_device(waits_for_device) {}
    ~Release() override {
        auto free = [context = context, call = call, handle = handle, size = size] {
            report(relaxed_in(context, [&] { return call(handle, size); }), "Freeing memory");
        };
        waits_for_device ? release_when_idle(size, free) : free();
    }

    // The call could invalidate a capture.
    bool ready() override { return !any_capture(); }

    const ContextRef context;
    const Call call;
    const unsigned long long handle;
    const size_t size;
    const bool waits_for_device;
};

}  // namespace cuda_core
