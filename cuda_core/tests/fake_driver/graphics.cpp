// OpenGL objects, without OpenGL: buffer N has N bytes, and image N has N by N floats. Name 0 does not exist.
#include "texture.h"

using PFN_cuGraphicsGLRegisterBuffer_v3000 = CUresult (*)(CUgraphicsResource*, unsigned, unsigned);
using PFN_cuGraphicsGLRegisterImage_v3000 = CUresult (*)(CUgraphicsResource*, unsigned, unsigned, unsigned);

namespace fake {
namespace {

struct Graphics : Object {
    static constexpr const char* kind = "graphics resource";
    Ref<Array> array;
    bool is_image, is_mapped = false;
    unsigned flags;
    Ref<Ticket> unmapped;
};

uintptr_t add(CUDA_ARRAY3D_DESCRIPTOR shape, unsigned flags) {
    auto array = create_array(shape, false);
    auto resource = create<Graphics>();
    resource->array = array;
    resource->is_image = shape.Height;
    resource->flags = flags;
    return resource->handle;
}

Ref<Graphics> mapped(CUgraphicsResource handle) {
    current_context();
    auto resource = find<Graphics>(handle);
    require(resource->is_mapped, CUDA_ERROR_NOT_MAPPED);
    return resource;
}

Ref<Ticket> submit_on(CUstream stream) {
    Operation operation;
    operation.stream = find_stream(stream);
    return submit(operation);
}

}  // namespace

FAKE_ENTRY(cuGraphicsGLRegisterBuffer, 3000, CUgraphicsResource* out, unsigned name, unsigned flags) {
    put(out, add({name, 0, 0, CU_AD_FORMAT_UNSIGNED_INT8, 1, 0}, flags));
}

FAKE_ENTRY(cuGraphicsGLRegisterImage, 3000, CUgraphicsResource* out, unsigned name, unsigned, unsigned flags) {
    unsigned array_flags = flags & CU_GRAPHICS_REGISTER_FLAGS_SURFACE_LDST ? CUDA_ARRAY3D_SURFACE_LDST : 0;
    put(out, add({name, name, 0, CU_AD_FORMAT_FLOAT, 1, array_flags}, flags));
}

FAKE_ENTRY(cuGraphicsMapResources, 3000, unsigned count, CUgraphicsResource* handles, CUstream stream) {
    current_context();
    require(count == 1 && !find<Graphics>(*handles)->is_mapped, CUDA_ERROR_ALREADY_MAPPED);
    submit_on(stream);
    find<Graphics>(*handles)->is_mapped = true;
}

FAKE_ENTRY(cuGraphicsUnmapResources, 3000, unsigned count, CUgraphicsResource* handles, CUstream stream) {
    require(count == 1);
    auto resource = mapped(*handles);
    resource->unmapped = submit_on(stream);
    resource->is_mapped = false;
}

FAKE_ENTRY(cuGraphicsResourceGetMappedPointer, 3020, CUdeviceptr* address, size_t* size, CUgraphicsResource handle) {
    auto resource = mapped(handle);
    require(!resource->is_image, CUDA_ERROR_NOT_MAPPED_AS_POINTER);
    put(address, resource->array->storage);
    put(size, resource->array->shape.Width);
}

FAKE_ENTRY(cuGraphicsSubResourceGetMappedArray, 3000, CUarray* out, CUgraphicsResource handle, unsigned layer,
           unsigned level) {
    auto resource = mapped(handle);
    require(resource->is_image, CUDA_ERROR_NOT_MAPPED_AS_ARRAY);
    require(!layer && !level);
    put(out, resource->array->handle);
}

FAKE_ENTRY(cuGraphicsUnregisterResource, 3000, CUgraphicsResource handle) {
    current_context();
    auto resource = find<Graphics>(handle);
    if (resource->is_mapped) report("a graphics resource is unregistered while it is mapped");
    if (resource->unmapped) wait_for(resource->unmapped);
    destroy_array(*resource->array);
    destroy(*resource);
}

FAKE_EXPORT unsigned fake_graphics_flags(uintptr_t handle) {
    Locked lock;
    return find<Graphics>(handle)->flags;
}

// Whether OpenGL could use the object now: it is not mapped, and its stream has reached the last unmap.
FAKE_EXPORT bool fake_graphics_is_returned(uintptr_t handle) {
    Locked lock;
    auto resource = find<Graphics>(handle);
    return !resource->is_mapped && (!resource->unmapped || resource->unmapped->done);
}

}  // namespace fake
