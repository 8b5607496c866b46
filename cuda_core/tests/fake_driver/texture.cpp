// Opaque arrays, which are plain rows here, and the textures and surfaces over them.
#include "texture.h"

namespace fake {
namespace {

struct Mipmap : Object {
    static constexpr const char* kind = "mipmapped array";
    std::vector<Ref<Array>> levels;
};

struct Texture : Object {
    static constexpr const char* kind = "texture";
    CUDA_RESOURCE_DESC resource;
    CUDA_TEXTURE_DESC sampling;
};

struct Surface : Texture {
    static constexpr const char* kind = "surface";
};

size_t row_bytes(const CUDA_ARRAY3D_DESCRIPTOR& shape) {
    const std::map<int, size_t> sizes{{1, 1}, {2, 2}, {3, 4}, {8, 1}, {9, 2}, {10, 4}, {16, 2}, {32, 4}};
    require(sizes.count(shape.Format));
    return shape.Width * shape.NumChannels * sizes.at(shape.Format);
}

void check_alive(const CUDA_RESOURCE_DESC& resource) {
    if (resource.resType == CU_RESOURCE_TYPE_ARRAY)
        find<Array>(resource.res.array.hArray);
    else if (resource.resType == CU_RESOURCE_TYPE_MIPMAPPED_ARRAY)
        find<Mipmap>(resource.res.mipmap.hMipmappedArray);
    else
        require(resource.res.linear.devPtr);
}

const bool is_set_up = [] {
    array_storage = [](CUarray handle) {
        auto array = find<Array>(handle);
        return Pitched{array->storage, row_bytes(array->shape), std::max<size_t>(array->shape.Height, 1)};
    };
#define LIMIT(name, value) default_attribute(CU_DEVICE_ATTRIBUTE_MAXIMUM_##name, value)
    return LIMIT(TEXTURE1D_WIDTH, 131072) && LIMIT(TEXTURE2D_WIDTH, 131072) && LIMIT(TEXTURE2D_HEIGHT, 65536) &&
           LIMIT(TEXTURE3D_WIDTH, 16384) && LIMIT(TEXTURE3D_HEIGHT, 16384) && LIMIT(TEXTURE3D_DEPTH, 16384) &&
           LIMIT(TEXTURE3D_WIDTH_ALTERNATE, 8192) && LIMIT(TEXTURE3D_HEIGHT_ALTERNATE, 8192) &&
           LIMIT(TEXTURE3D_DEPTH_ALTERNATE, 32768) && LIMIT(SURFACE1D_WIDTH, 32768) && LIMIT(SURFACE2D_WIDTH, 131072) &&
           LIMIT(SURFACE2D_HEIGHT, 65536) && LIMIT(SURFACE3D_WIDTH, 16384) && LIMIT(SURFACE3D_HEIGHT, 16384) &&
           LIMIT(SURFACE3D_DEPTH, 16384) && LIMIT(TEXTURE1D_MIPMAPPED_WIDTH, 32768) &&
           LIMIT(TEXTURE2D_MIPMAPPED_WIDTH, 32768) && LIMIT(TEXTURE2D_MIPMAPPED_HEIGHT, 32768) &&
           LIMIT(TEXTURE2D_LINEAR_WIDTH, 131072) && LIMIT(TEXTURE2D_LINEAR_HEIGHT, 65000) &&
           LIMIT(TEXTURE2D_LINEAR_PITCH, 2097120) && LIMIT(TEXTURE1D_LINEAR_WIDTH, 1 << 28);
}();

}  // namespace

Ref<Array> create_array(const CUDA_ARRAY3D_DESCRIPTOR& shape, bool counted) {
    require(shape.Width && (shape.Height || !shape.Depth));
    Range range;
    range.context = current_context();
    range.device = range.context->device;
    range.size = row_bytes(shape) * std::max<size_t>(shape.Height, 1) * std::max<size_t>(shape.Depth, 1);
    CUdeviceptr storage = allocate(range, false);
    auto array = create<Array>(counted);
    array->shape = shape;
    array->storage = storage;
    return array;
}

void destroy_array(const Array& array) {
    release(array.storage);
    destroy(array);
}

FAKE_ENTRY(cuArray3DCreate, 3020, CUarray* out, const CUDA_ARRAY3D_DESCRIPTOR* shape) {
    put(out, create_array(*shape, true)->handle);
}

FAKE_ENTRY(cuArray3DGetDescriptor, 3020, CUDA_ARRAY3D_DESCRIPTOR* out, CUarray handle) {
    current_context();
    *out = find<Array>(handle)->shape;
}

FAKE_ENTRY(cuArrayDestroy, 2000, CUarray handle) { destroy_array(*find<Array>(handle)); }

FAKE_ENTRY(cuMipmappedArrayCreate, 5000, CUmipmappedArray* out, const CUDA_ARRAY3D_DESCRIPTOR* base, unsigned levels) {
    std::vector<Ref<Array>> arrays;
    for (auto shape = *base; arrays.size() < levels;) {
        arrays.push_back(create_array(shape, false));
        for (size_t* extent : {&shape.Width, &shape.Height, &shape.Depth}) *extent /= *extent > 1 ? 2 : 1;
    }
    auto mipmap = create<Mipmap>();
    mipmap->levels = arrays;
    put(out, mipmap->handle);
}

FAKE_ENTRY(cuMipmappedArrayGetLevel, 5000, CUarray* out, CUmipmappedArray handle, unsigned level) {
    auto mipmap = find<Mipmap>(handle);
    require(level < mipmap->levels.size());
    put(out, mipmap->levels[level]->handle);
}

FAKE_ENTRY(cuMipmappedArrayDestroy, 5000, CUmipmappedArray handle) {
    auto mipmap = find<Mipmap>(handle);
    for (const auto& level : mipmap->levels) destroy_array(*level);
    destroy(*mipmap);
}

FAKE_ENTRY(cuTexObjectCreate, 5000, CUtexObject* out, const CUDA_RESOURCE_DESC* resource,
           const CUDA_TEXTURE_DESC* sampling, const CUDA_RESOURCE_VIEW_DESC*) {
    current_context();
    check_alive(*resource);
    auto texture = create<Texture>();
    texture->resource = *resource;
    texture->sampling = *sampling;
    put(out, texture->handle);
}

FAKE_ENTRY(cuTexObjectGetResourceDesc, 5000, CUDA_RESOURCE_DESC* out, CUtexObject handle) {
    *out = find<Texture>(handle)->resource;
}

FAKE_ENTRY(cuTexObjectGetTextureDesc, 5000, CUDA_TEXTURE_DESC* out, CUtexObject handle) {
    *out = find<Texture>(handle)->sampling;
}

FAKE_ENTRY(cuTexObjectDestroy, 5000, CUtexObject handle) {
    current_context();
    check_alive(find<Texture>(handle)->resource);
    destroy(*find<Texture>(handle));
}

FAKE_ENTRY(cuSurfObjectCreate, 5000, CUsurfObject* out, const CUDA_RESOURCE_DESC* resource) {
    current_context();
    require(resource->resType == CU_RESOURCE_TYPE_ARRAY);
    require(find<Array>(resource->res.array.hArray)->shape.Flags & CUDA_ARRAY3D_SURFACE_LDST);
    auto surface = create<Surface>();
    surface->resource = *resource;
    put(out, surface->handle);
}

FAKE_ENTRY(cuSurfObjectDestroy, 5000, CUsurfObject handle) {
    current_context();
    destroy(*find<Surface>(handle));
}

}  // namespace fake
