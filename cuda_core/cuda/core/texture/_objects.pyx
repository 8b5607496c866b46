"""Textures and surfaces, and the memory behind them."""

cimport cython
from libc.string cimport memset

cimport cuda_h as cu
from cuda_h cimport driver

from cuda.core._code.plan cimport POINTER
from cuda.core._driver.runtime cimport check
from cuda.core._execution.context cimport context_on
from cuda.core._execution.handle cimport Handle
from cuda.core._launch.arguments cimport register_packer
from cuda.core._launch.packer cimport Argument, Packer, mismatch, pack_address, role_of
from cuda.core._lifetime.handles cimport ContextRef, ContextScope, MemoryRef, RelaxedCapture, TrackedRef
from cuda.core._memory.buffer cimport Buffer, why_unreachable
from cuda.core.texture._array cimport (
    SURFACE, TEXTURE, Elements, MipmappedArray, Opaque, OpaqueArray, OpaqueBox, OpaqueKind,
)

from functools import partial

from cuda.core._execution.device import Device
from cuda.core._support.enums import AddressModeType, FilterModeType, ReadModeType
from cuda.core._support.options import as_options
from cuda.core._support.values import as_integer, as_member
from cuda.core.texture._formats import CODES, as_channels, as_format, check_extent, element_bytes
from cuda.core.texture._options import TextureObjectOptions

cdef dict MODES = {
    "wrap": cu.CU_TR_ADDRESS_MODE_WRAP,
    "clamp": cu.CU_TR_ADDRESS_MODE_CLAMP,
    "mirror": cu.CU_TR_ADDRESS_MODE_MIRROR,
    "border": cu.CU_TR_ADDRESS_MODE_BORDER,
    "point": cu.CU_TR_FILTER_MODE_POINT,
    "linear": cu.CU_TR_FILTER_MODE_LINEAR,
}


cdef class ResourceDescriptor:
    """What a texture or a surface reads, and how its elements are laid out. Fields that do not apply are None."""

    cdef readonly object kind  # type: str
    """One of "array", "mipmapped_array", "linear" and "pitch2d"."""
    cdef readonly object source  # type: OpaqueArray | MipmappedArray | Buffer
    """The array or buffer."""
    cdef readonly object format  # type: ArrayFormatType | None
    """The type of a channel in a buffer."""
    cdef readonly object num_channels  # type: int | None
    """Channels to an element in a buffer."""
    cdef readonly object size_bytes  # type: int | None
    """How much of the buffer a linear texture covers."""
    cdef readonly object width  # type: int | None
    """Elements in a row of a pitched image."""
    cdef readonly object height  # type: int | None
    """Rows in a pitched image."""
    cdef readonly object pitch_bytes  # type: int | None
    """The distance from one row of a pitched image to the next."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise RuntimeError("ResourceDescriptor objects are not constructed directly: use one of its from_* methods.")

    @classmethod
    def from_opaque_array(cls, array: OpaqueArray) -> Self:
        """For a texture or a surface over `array`."""
        return descriptor_over(cls, "array", array, OpaqueArray)

    @classmethod
    def from_mipmapped_array(cls, mipmapped_array: MipmappedArray) -> Self:
        """For a texture over every level. A surface takes a single one, from `get_level`."""
        return descriptor_over(cls, "mipmapped_array", mipmapped_array, MipmappedArray)

    @classmethod
    def from_linear(cls, buffer: Buffer, *, format: object, num_channels: int, size_bytes: int | None = None) -> Self:
        """For `tex1Dfetch` from the first `size_bytes` of `buffer`, or all of it. Nothing is filtered."""
        format, num_channels = as_format(format), as_channels(num_channels)
        descriptor = descriptor_over(cls, "linear", buffer, Buffer)
        descriptor.format, descriptor.num_channels = format, num_channels
        element = element_bytes(format, num_channels)
        size = as_integer("size_bytes", buffer.size if size_bytes is None else size_bytes, element, buffer.size)
        if size % element:
            raise ValueError(f"size_bytes must be a whole number of {element}-byte elements, not {size}.")
        descriptor.size_bytes = size
        return descriptor

    @classmethod
    def from_pitch2d(
        cls, buffer: Buffer, *, format: object, num_channels: int, width: int, height: int, pitch_bytes: int
    ) -> Self:
        """For `tex2D` from rows in `buffer`. The pitch is a multiple of the device's `texture_pitch_alignment`."""
        format, num_channels = as_format(format), as_channels(num_channels)
        descriptor = descriptor_over(cls, "pitch2d", buffer, Buffer)
        descriptor.format, descriptor.num_channels = format, num_channels
        width, height = as_integer("width", width, 1), as_integer("height", height, 1)
        pitch_bytes = as_integer("pitch_bytes", pitch_bytes, width * element_bytes(format, num_channels))
        if height * pitch_bytes > buffer.size:
            raise ValueError(f"{height} rows of {pitch_bytes} bytes do not fit in a buffer of {buffer.size} bytes.")
        descriptor.width, descriptor.height, descriptor.pitch_bytes = width, height, pitch_bytes
        return descriptor

    cdef dict layout(self):
        """The keywords of the `from_*` method that made it."""
        names = ("format", "num_channels", "size_bytes", "width", "height", "pitch_bytes")
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def __reduce__(self) -> tuple[Any, ...]:
        make = self.from_opaque_array if self.kind == "array" else getattr(self, f"from_{self.kind}")
        return partial(make, **self.layout()), (self.source,)

    def __repr__(self) -> str:
        shown = [f", {name}={value.name if name == 'format' else value}" for name, value in self.layout().items()]
        return f"ResourceDescriptor(kind={self.kind!r}{''.join(shown)})"


cdef ResourceDescriptor descriptor_over(type cls, str kind, object source, type expected):
    if not isinstance(source, expected):
        raise TypeError(f"Expected {expected.__name__} for a {kind!r} resource, not {type(source).__name__}")
    if (<Handle>source).closed:
        raise RuntimeError(f"This {expected.__name__} has been closed, and cannot be used any more.")
    cdef ResourceDescriptor descriptor = cls.__new__(cls)
    descriptor.kind, descriptor.source = kind, source
    return descriptor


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
    memory = as_resource(resource)
    texture.resource, texture.options = memory, as_options(TextureObjectOptions, options)
    fill_sampling(&sampling, texture.options)
    format = memory.format or memory.source.format
    is_blended = sampling.filterMode == cu.CU_TR_FILTER_MODE_LINEAR and memory.kind != "linear"
    if is_blended and "int" in format and (sampling.flags & cu.CU_TRSF_READ_AS_INTEGER or "32" in format):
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


cdef ResourceDescriptor as_resource(object resource):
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


cdef TrackedRef fill_array(cu.CUDA_RESOURCE_DESC* native, ResourceDescriptor resource, int device_id) except *:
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


cdef TrackedRef fill_buffer(cu.CUDA_RESOURCE_DESC* native, ResourceDescriptor resource, int device_id) except *:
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
    filter_mode = as_member("filter_mode", FilterModeType, options.filter_mode)  # Any may have been assigned since.
    read_mode = as_member("read_mode", ReadModeType, options.read_mode)
    mipmap_filter_mode = as_member("mipmap_filter_mode", FilterModeType, options.mipmap_filter_mode)
    modes = (options.address_mode,) if isinstance(options.address_mode, str) else options.address_mode
    if not isinstance(modes, (tuple, list)):
        raise TypeError(f"address_mode must be an AddressModeType or a tuple of them, not {type(modes).__name__}")
    if not 1 <= len(modes) <= 3:
        raise ValueError(f"address_mode must have one to three entries, one for each axis, not {len(modes)}.")
    color = (0, 0, 0, 0) if options.border_color is None else tuple(options.border_color)
    if len(color) != 4:
        raise ValueError(f"border_color must have 4 channels, not {len(color)}.")
    memset(sampling, 0, sizeof(sampling[0]))
    cdef Py_ssize_t axis
    for axis in range(3):
        if axis < len(modes):
            sampling.addressMode[axis] = MODES[as_member("address_mode", AddressModeType, modes[axis])]
        else:
            sampling.addressMode[axis] = sampling.addressMode[axis - 1]
    sampling.filterMode, sampling.mipmapFilterMode = MODES[filter_mode], MODES[mipmap_filter_mode]
    sampling.flags = (
        (cu.CU_TRSF_NORMALIZED_COORDINATES if options.normalized_coords else 0)
        | (cu.CU_TRSF_SRGB if options.srgb else 0)
        | (cu.CU_TRSF_DISABLE_TRILINEAR_OPTIMIZATION if options.disable_trilinear_optimization else 0)
        | (cu.CU_TRSF_SEAMLESS_CUBEMAP if options.seamless_cubemap else 0)
        | (cu.CU_TRSF_READ_AS_INTEGER if read_mode == "element_type" else 0)
    )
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
