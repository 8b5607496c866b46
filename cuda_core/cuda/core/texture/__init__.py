"""Opaque and mipmapped arrays, and the textures and surfaces through which kernels use them."""

from cuda.core._support.lazy import lazy_exports as _lazy_exports

__getattr__, __dir__, __all__ = _lazy_exports(
    globals(),
    {
        "texture._array": "MipmappedArray OpaqueArray",
        "texture._objects": "ResourceDescriptor SurfaceObject TextureObject",
        "texture._options": "MipmappedArrayOptions OpaqueArrayOptions TextureObjectOptions",
    },
)
