// Arrays, textures, surfaces and OpenGL objects. They know the streams that use them and outlive that work.
#pragma once

#include "_lifetime/memory.hpp"

namespace cuda_core {

// Something with no address that kernels use by its handle.
struct OpaqueBox : Tracked {
    enum Kind { array, mipmap, texture, surface };

    OpaqueBox(Kind kind, size_t handle, size_t size, ContextRef context, TrackedRef parent)
        : Tracked(after_work, nullptr),
          kind(kind),
          handle(handle),
          size(size),
          context(std::move(context)),
          parent(std::move(parent)) {}

    ~OpaqueBox() override {
        auto destroy = [kind = kind, handle = handle, context = context] {
            auto call = [&] {
                if (kind == array) return driver.cuArrayDestroy(reinterpret_cast<CUarray>(handle));
                if (kind == mipmap) return driver.cuMipmappedArrayDestroy(reinterpret_cast<CUmipmappedArray>(handle));
                return kind == texture ? driver.cuTexObjectDestroy(handle) : driver.cuSurfObjectDestroy(handle);
            };
            report(relaxed_in(context, call), "Destroying an array, texture or surface");
        };
        kind == array || kind == mipmap ? release_when_idle(size, destroy) : destroy();
    }

    Extent extent() const override { return {handle, size}; }
    bool ready() override { return !any_capture(context->device) && Tracked::ready(); }

    const Kind kind;
    const size_t handle, size;
    const ContextRef context;
    const TrackedRef parent;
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
        : MemoryBox(address, size, in_stream, std::move(stream)) {
        resource_.reset(resource);
    }
    ~Mapping() override { report(unmap(), "Unmapping an OpenGL object"); }

    // Queues the unmap on the free stream, after our work on every other stream. After a failure it is still mapped.
    CUresult unmap() {
        Ref<GraphicsBox> resource = resource_.exchange(nullptr);
        if (!resource) return CUDA_SUCCESS;
        StreamRef stream = free_stream();
        CUresult status = relaxed_in(stream->context, [&] {
            CUDA_CORE_TRY(order_before(*stream));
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
