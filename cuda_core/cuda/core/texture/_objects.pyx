"""Textures and surfaces."""

cimport cython
from libc.string cimport memset

cimport cuda_h as cu
from cuda_h cimport driver

from cuda.core._code.plan cimport POINTER
from cuda.core._driver.runtime cimport check
from cuda.core._execution.context cimport context_on
from cuda.core._launch.arguments cimport register_packer
from cuda.core._launch.packer cimport Argument, Packer, mismatch, pack_address, role_of
from cuda.core._lifetime.handles cimport ContextRef, ContextScope, MemoryRef, RelaxedCapture, TrackedRef
from cuda.core._memory.buffer cimport Buffer, why_unreachable
from cuda.core.texture._array cimport SURFACE, TEXTURE, Elements, Opaque, OpaqueBox, OpaqueKind

from cuda.core._execution.device import Device
from cuda.core._support.enums import AddressModeType
from cuda.core._support.options import as_options
from cuda.core._support.values import as_integer, as_member, rechecked
from cuda.core.texture._descriptor import ResourceDescriptor
from cuda.core.texture._formats import CODES, check_extent, element_bytes
from cuda.core.texture._options import TextureObjectOptions

cdef dict MODES = {
    "wrap": cu.CU_TR_ADDRESS_MODE_WRAP,
    "clamp": cu.CU_TR_ADDRESS_MODE_CLAMP,
    "mirror": cu.CU_TR_ADDRESS_MODE_MIRROR,
    "border": cu.CU_TR_ADDRESS_MODE_BORDER,
    "point": cu.CU_TR_FILTER_MODE_POINT,
    "linear": cu.CU_TR_FILTER_MODE_LINEAR,
}
cdef dict FLAGS = {
    "normalized_coords": cu.CU_TRSF_NORMALIZED_COORDINATES,
    "srgb": cu.CU_TRSF_SRGB,
    "disable_trilinear_optimization": cu.CU_TRSF_DISABLE_TRILINEAR_OPTIMIZATION,
    "seamless_cubemap": cu.CU_TRSF_SEAMLESS_CUBEMAP,
}


cdef class Accessor(Opaque):
    """What textures and surfaces have in common."""

    cdef readonly object resource  # type: ResourceDescriptor
    """The `ResourceDescriptor` that it was made from, or None once closed."""

    def close(self) -> None:
        """Let go of it and of its memory. They outlive the graphs and queued launches that were given this object."""
        with cython.critical_section(self):
            self.resource = None
        Opaque.close(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(handle={self.handle:#x})"


cdef class TextureObject(Accessor):
    """Sampled reads of an array or a buffer, which it keeps alive. Pass it for a `cudaTextureObject_t`."""

    _made_by = "Device.create_texture_object()"

    cdef readonly object options  # type: TextureObjectOptions
    """The `TextureObjectOptions` that it was made with."""


cdef class SurfaceObject(Accessor):
    """Reads and writes of an opaque array, which it keeps alive. Pass it for a `cudaSurfaceObject_t`."""

    _made_by = "Device.create_surface_object()"


def create_texture_object(device_id: int, resource: ResourceDescriptor, options: object) -> TextureObject:
    cdef TextureObject texture = TextureObject.__new__(TextureObject)
    cdef cu.CUDA_TEXTURE_DESC sampling
    texture.resource, texture.options = as_resource(resource), as_options(TextureObjectOptions, options)
    options = rechecked(texture.options)
    fill_sampling(&sampling, options)
    format = resource.format or resource.source.format
    is_blended = options.filter_mode == "linear" and resource.kind != "linear"
    if is_blended and "int" in format and (options.read_mode == "element_type" or "32" in format):
        raise ValueError(
            f"Linear filtering gives floats, so it cannot read {format} elements as they are. "
            "Use read_mode='normalized_float' on 8- or 16-bit integers, or a float format."
        )
    return create(texture, device_id, &sampling, "Device.create_texture_object")


def create_surface_object(device_id: int, resource: ResourceDescriptor) -> SurfaceObject:
    cdef SurfaceObject surface = SurfaceObject.__new__(SurfaceObject)
    surface.resource = as_resource(resource)
    if resource.kind != "array":
        raise ValueError(f"A surface needs a descriptor from from_opaque_array, not one of kind {resource.kind!r}.")
    if not resource.source.is_surface_load_store:
        raise ValueError("A surface needs an array that was created with is_surface_load_store=True.")
    return create(surface, device_id, NULL, "Device.create_surface_object")


cdef object as_resource(object resource):
    if not isinstance(resource, ResourceDescriptor):
        raise TypeError(f"resource must be a ResourceDescriptor, from a from_* method, not {type(resource).__name__}")
    return resource


cdef Accessor create(Accessor made, int device_id, cu.CUDA_TEXTURE_DESC* sampling, const char* operation):
    cdef ContextRef context = context_on(device_id, operation)
    cdef ContextScope scope
    cdef RelaxedCapture relaxed
    cdef cu.CUDA_RESOURCE_DESC native
    cdef TrackedRef parent
    cdef unsigned long long handle
    cdef OpaqueKind kind = TEXTURE if sampling else SURFACE
    check(scope.enter(context), operation)
    memset(&native, 0, sizeof(native))
    if isinstance(made.resource.source, Buffer):
        parent = fill_buffer(&native, made.resource, device_id)
    else:
        parent = fill_array(&native, made.resource, device_id)
    relaxed.enter()
    if sampling:
        check(driver.cuTexObjectCreate(&handle, &native, sampling, NULL), operation)
    else:
        check(driver.cuSurfObjectCreate(&handle, &native), operation)
    made.hold(new OpaqueBox(kind, handle, 0, context, parent), handle, device_id)
    return made


cdef TrackedRef fill_array(cu.CUDA_RESOURCE_DESC* native, object resource, int device_id) except *:
    cdef Elements array = resource.source
    if array.device_id != device_id:
        raise ValueError(f"The array is on device {array.device_id}, so device {device_id} cannot use it.")
    if resource.kind == "array":
        native.resType = cu.CU_RESOURCE_TYPE_ARRAY
        native.res.array.hArray = <cu.CUarray>array.address
    else:
        native.resType = cu.CU_RESOURCE_TYPE_MIPMAPPED_ARRAY
        native.res.mipmap.hMipmappedArray = <cu.CUmipmappedArray>array.address
    return array.pin()


cdef TrackedRef fill_buffer(cu.CUDA_RESOURCE_DESC* native, object resource, int device_id) except *:
    cdef Buffer buffer = resource.source
    cdef MemoryRef memory = buffer.pin()
    properties = Device(device_id).properties
    if (reason := why_unreachable(buffer, memory.get(), device_id, False)) is not None:
        raise ValueError(f"The texture's memory is {reason}")
    if buffer.address % properties.texture_alignment:
        raise ValueError(
            f"A texture's buffer must be aligned to {properties.texture_alignment} bytes, "
            f"but this one is at {buffer.address:#x}."
        )
    if resource.kind == "linear":
        width = resource.size_bytes // element_bytes(resource.format, resource.num_channels)
        check_extent(device_id, "a linear texture", (width,), "texture1d_linear_{}")
        native.resType = cu.CU_RESOURCE_TYPE_LINEAR
        native.res.linear.devPtr, native.res.linear.sizeInBytes = buffer.address, resource.size_bytes
        native.res.linear.format, native.res.linear.numChannels = CODES[resource.format], resource.num_channels
        return TrackedRef(memory.get())
    check_extent(device_id, "a pitched texture", (resource.width, resource.height), "texture2d_linear_{}")
    step, most = properties.texture_pitch_alignment, properties.maximum_texture2d_linear_pitch
    if resource.pitch_bytes % step or resource.pitch_bytes > most:
        raise ValueError(f"pitch_bytes must be a multiple of {step} and at most {most}, not {resource.pitch_bytes}.")
    native.resType = cu.CU_RESOURCE_TYPE_PITCH2D
    native.res.pitch2D.devPtr, native.res.pitch2D.pitchInBytes = buffer.address, resource.pitch_bytes
    native.res.pitch2D.format, native.res.pitch2D.numChannels = CODES[resource.format], resource.num_channels
    native.res.pitch2D.width, native.res.pitch2D.height = resource.width, resource.height
    return TrackedRef(memory.get())


cdef int fill_sampling(cu.CUDA_TEXTURE_DESC* sampling, object options) except -1:
    modes = (options.address_mode,) if isinstance(options.address_mode, str) else options.address_mode
    if not isinstance(modes, (tuple, list)):
        raise TypeError(f"address_mode must be an AddressModeType or a tuple of them, not {type(modes).__name__}")
    if not 1 <= len(modes) <= 3:
        raise ValueError(f"address_mode must have one to three entries, one for each axis, not {len(modes)}.")
    color = (0, 0, 0, 0) if options.border_color is None else tuple(options.border_color)
    if len(color) != 4:
        raise ValueError(f"border_color must have 4 channels, not {len(color)}.")
    memset(sampling, 0, sizeof(sampling[0]))
    for axis in range(3):
        mode = modes[min(axis, len(modes) - 1)]
        sampling.addressMode[axis] = MODES[as_member("address_mode", AddressModeType, mode)]
    sampling.filterMode, sampling.mipmapFilterMode = MODES[options.filter_mode], MODES[options.mipmap_filter_mode]
    sampling.flags = sum([flag for name, flag in FLAGS.items() if getattr(options, name)])
    if options.read_mode == "element_type":
        sampling.flags |= cu.CU_TRSF_READ_AS_INTEGER
    sampling.maxAnisotropy = as_integer("max_anisotropy", options.max_anisotropy, 0)
    sampling.mipmapLevelBias = options.mipmap_level_bias
    sampling.minMipmapLevelClamp = options.min_mipmap_level_clamp
    sampling.maxMipmapLevelClamp = options.max_mipmap_level_clamp
    sampling.borderColor = color
    return 0


cdef class AccessorPacker(Packer):
    cdef int pack(self, object value, Argument* argument) except -1:
        cdef Accessor accessor = value
        cdef TrackedRef box = accessor.slot.pin()
        cdef str what = "a TextureObject" if type(value) is TextureObject else "a SurfaceObject"
        if box.get() == NULL:
            raise RuntimeError(f"{role_of(argument)} is {what} that has been closed.")
        if accessor.device_id != argument.work.context.device:
            raise ValueError(
                f"{role_of(argument)} is {what} of device {accessor.device_id}, "
                f"but the launch is on device {argument.work.context.device}."
            )
        if argument.parameter.kind == POINTER:
            raise mismatch(argument, what, "Check the order of the arguments.")
        pack_address(argument, accessor.address, what)
        argument.work.use_tracked(box)
        argument.work.use_tracked((<OpaqueBox*>box.get()).parent)
        return 0


register_packer(Accessor, AccessorPacker())
