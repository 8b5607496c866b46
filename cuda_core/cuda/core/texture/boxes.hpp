// Arrays, textures, surfaces and OpenGL objects. As memory, they know the streams that use them and outlive that work.
#pragma once

#include "_driver/memory.hpp"

namespace cuda_core {

// Something with no address that kernels use by its handle, which stands in `address`.
struct OpaqueBox : MemoryBox {
    enum Kind { array, mipmap, texture, surface };

    OpaqueBox(Kind kind, size_t handle, ContextRef context, MemoryRef parent)
        : MemoryBox(handle, 0, on_host, nullptr), kind(kind), context(std::move(context)), parent(std::move(parent)) {}

    ~OpaqueBox() override {
        auto destroy = [this] {
            if (kind == array) return driver.cuArrayDestroy(reinterpret_cast<CUarray>(address));
            if (kind == mipmap) return driver.cuMipmappedArrayDestroy(reinterpret_cast<CUmipmappedArray>(address));
            return kind == texture ? driver.cuTexObjectDestroy(address) : driver.cuSurfObjectDestroy(address);
        };
        report(relaxed_in(context, destroy), "Destroying an array, texture or surface");
    }

    bool ready() override { return !any_capture(context->device) && MemoryBox::ready(); }

    const Kind kind;
    const ContextRef context;
    const MemoryRef parent;
};

struct GraphicsBox : Resource {
    GraphicsBox(CUgraphicsResource handle, ContextRef context) : handle(handle), context(std::move(context)) {}

    ~GraphicsBox() override {
        auto unregister = [this] { return driver.cuGraphicsUnregisterResource(handle); };
        report(relaxed_in(context, unregister), "Unregistering an OpenGL object");
    }

    bool ready() override { return !any_capture(context->device); }

    const CUgraphicsResource handle;
    const ContextRef context;
};

// One spell in which CUDA has an OpenGL object. Unlike other memory it ends on request, whatever views are left,
// because OpenGL is about to draw from it.
class Mapping : public MemoryBox {
public:
    Mapping(CUdeviceptr address, size_t size, StreamRef stream, GraphicsBox* resource)
        : MemoryBox(address, size, on_stream, std::move(stream)) {
        resource_.reset(resource);
    }
    ~Mapping() override { report(unmap(), "Unmapping an OpenGL object"); }

    // Queues the unmap on home(), after our work on every other stream. After a failure it is still mapped.
    CUresult unmap() {
        Ref<GraphicsBox> resource = resource_.exchange(nullptr);
        if (!resource) return CUDA_SUCCESS;
        StreamRef stream = home();
        CUresult status = relaxed_in(stream->context, [&] {
            CUDA_CORE_TRY(lend(*stream));
            CUgraphicsResource handle = resource->handle;
            return driver.cuGraphicsUnmapResources(1, &handle, stream->reachable_handle());
        });
        if (status) resource_.exchange(resource);
        return status;
    }

private:
    Slot<GraphicsBox> resource_;
};

}  // namespace cuda_core
