"""Arrays in the layout that the texture units read."""

from libc.string cimport memset

from cuda_h cimport driver

from cuda.core._driver.runtime cimport check
from cuda.core._execution.context cimport context_on
from cuda.core._execution.stream cimport begin_on
from cuda.core._lifetime.handles cimport (
    ContextScope, RelaxedCapture, Submission, drain, reclaim, release_before_waiting, release_if_idle,
)
from cuda.core._lifetime.queueing cimport handle_of
from cuda.core._memory.blocking cimport finish_copy
from cuda.core._memory.buffer cimport read_span
from cuda.core._memory.host_span cimport Span
from cuda.core._memory.pageable cimport explain_refusal, stage_array

from cuda.core._execution.device import Device
from cuda.core._support.enums import ArrayFormatType
from cuda.core._support.options import as_options
from cuda.core._support.values import as_integer
from cuda.core.texture._formats import CODES, as_channels, as_format, as_shape, check_array_shape, element_bytes
from cuda.core.texture._options import MipmappedArrayOptions, OpaqueArrayOptions

cdef dict FORMATS = {code: (format, element_bytes(format, 1)) for format, code in CODES.items()}


cdef class Opaque(Handle):
    """What arrays, textures and surfaces have in common."""

    cdef TrackedRef pin(self) except *:
        cdef TrackedRef box = self.slot.pin()
        if box.get() == NULL:
            raise self.closed_error()
        return box

    cdef void hold(self, Tracked* box, size_t handle, int device_id) noexcept:
        self.slot.reset(box)
        self.address, self.device_id = handle, device_id

    def close(self) -> None:
        """Let go of it. It is destroyed once nothing made from it, no graph and no queued work uses it."""
        self.closed = True
        self.slot.reset()
        drain()
        release_if_idle()

    @property
    def handle(self) -> int:
        """The driver's handle, which is 0 once closed."""
        return 0 if self.closed else self.address

    @property
    def device(self) -> Device:
        """The device that it is on."""
        return Device(self.device_id)


cdef class Elements(Opaque):
    """What plain and mipmapped arrays have in common."""

    cdef int describe(self, cu.CUDA_ARRAY3D_DESCRIPTOR* layout) except -1:
        if <int>layout.Format not in FORMATS:
            raise ValueError(f"The array has CUarray_format {<int>layout.Format:#x}, which is no ArrayFormatType.")
        self.shape = (layout.Width, layout.Height, layout.Depth)[:3 if layout.Depth else 2 if layout.Height else 1]
        self.format, self.element_size = FORMATS[<int>layout.Format]
        self.num_channels = layout.NumChannels
        self.element_size *= layout.NumChannels
        self.size = layout.Width * (layout.Height or 1) * (layout.Depth or 1) * self.element_size
        self.is_surface_load_store = layout.Flags & cu.CUDA_ARRAY3D_SURFACE_LDST != 0
        return 0


cdef class OpaqueArray(Elements):
    """Elements in one to three dimensions, which have no address: copy them, or use a texture or a surface."""

    _made_by = "Device.create_opaque_array()"

    cdef int borrow(self, Tracked* owner, cu.CUarray handle, int device_id) except -1:
        """Stand for an array that is part of `owner`, whose context is current."""
        cdef cu.CUDA_ARRAY3D_DESCRIPTOR layout
        check(driver.cuArray3DGetDescriptor(&layout, handle), "Describing an array")
        self.describe(&layout)
        self.hold(owner, <size_t>handle, device_id)
        return 0

    @property
    def element_bytes(self) -> int:
        """Bytes in all the channels of one element."""
        return self.element_size

    @property
    def size_bytes(self) -> int:
        """Bytes in all the elements, without the hardware's padding."""
        return self.size

    def copy_from(self, src: object, *, stream: IsStreamType) -> None:
        """Fill the array from the first `size_bytes` of a buffer, or of a contiguous host or device array.

        The bytes are in the order (depth, height, width, channels). A copy from pageable host memory has finished
        when the call returns.

        Raises:
            ValueError: `src` has fewer than `size_bytes` bytes.
        """
        copy(self, src, stream, False, "OpaqueArray.copy_from")

    def copy_to(self, dst: Any, *, stream: IsStreamType) -> Any:
        """The reverse of `copy_from`. Returns `dst`."""
        copy(self, dst, stream, True, "OpaqueArray.copy_to")
        return dst

    def __repr__(self) -> str:
        return f"OpaqueArray(shape={self.shape}, format={self.format.name}, num_channels={self.num_channels})"


cdef class MipmappedArray(Elements):
    """A chain of opaque arrays, each half the size of the one before. `shape` is that of level 0."""

    _made_by = "Device.create_mipmapped_array()"

    def get_level(self, level: int) -> OpaqueArray:
        """One level, which keeps the whole chain alive."""
        cdef TrackedRef box = self.pin()
        cdef unsigned int index = as_integer("level", level, 0, self.num_levels - 1)
        cdef OpaqueArray array = OpaqueArray.__new__(OpaqueArray)
        cdef ContextScope scope
        cdef cu.CUarray handle
        check(scope.enter((<OpaqueBox*>box.get()).context), "get_level")
        check(driver.cuMipmappedArrayGetLevel(&handle, <cu.CUmipmappedArray>self.address, index), "get_level")
        array.borrow(box.get(), handle, self.device_id)
        return array

    def __repr__(self) -> str:
        return (
            f"MipmappedArray(shape={self.shape}, format={self.format.name}, num_channels={self.num_channels}, "
            f"num_levels={self.num_levels})"
        )


def create_opaque_array(device_id: int, options: object) -> OpaqueArray:
    cdef cu.CUDA_ARRAY3D_DESCRIPTOR layout
    cdef OpaqueArray array = OpaqueArray.__new__(OpaqueArray)
    if type(options) is not OpaqueArrayOptions:
        options = as_options(OpaqueArrayOptions, options)
    read_layout(array, options, &layout)
    return allocate(array, device_id, &layout, 0, "Device.create_opaque_array")


def create_mipmapped_array(device_id: int, options: object) -> MipmappedArray:
    cdef cu.CUDA_ARRAY3D_DESCRIPTOR layout
    cdef MipmappedArray array = MipmappedArray.__new__(MipmappedArray)
    if type(options) is not MipmappedArrayOptions:
        options = as_options(MipmappedArrayOptions, options)
    read_layout(array, options, &layout)
    levels = as_integer("num_levels", options.num_levels, 1)
    array.num_levels = min(levels, max(array.shape).bit_length())  # As the driver does, silently.
    return allocate(array, device_id, &layout, array.num_levels, "Device.create_mipmapped_array")


cdef int read_layout(Elements array, object options, cu.CUDA_ARRAY3D_DESCRIPTOR* layout) except -1:
    """The fields are checked again, as any may have been assigned since the options were made."""
    shape, format, channels = options.shape, options.format, options.num_channels
    cdef tuple extents = shape if is_plain_shape(shape) else as_shape(shape)
    layout.Width = extents[0]
    layout.Height = extents[1] if len(extents) > 1 else 0
    layout.Depth = extents[2] if len(extents) > 2 else 0
    layout.Format = CODES[format if type(format) is ArrayFormatType else as_format(format)]
    layout.NumChannels = channels if type(channels) is int and channels in (1, 2, 4) else as_channels(channels)
    layout.Flags = cu.CUDA_ARRAY3D_SURFACE_LDST if options.is_surface_load_store else 0
    return array.describe(layout)


cdef bint is_plain_shape(object shape) except -1:
    if type(shape) is not tuple or not 1 <= len(<tuple>shape) <= 3:
        return False
    for extent in <tuple>shape:
        if type(extent) is not int or not 1 <= extent <= 0x7FFFFFFF:
            return False
    return True


cdef Elements allocate(
    Elements array, int device_id, cu.CUDA_ARRAY3D_DESCRIPTOR* layout, unsigned int levels, const char* operation
):
    cdef ContextRef context = context_on(device_id, operation)
    cdef ContextScope scope
    cdef RelaxedCapture relaxed
    cdef size_t handle = 0
    check_array_shape(device_id, array.shape, array.is_surface_load_store, levels != 0)
    release_before_waiting()
    check(scope.enter(context), operation)
    relaxed.enter()
    cdef cu.CUresult status = create(&handle, layout, levels)
    if status == cu.CUDA_ERROR_OUT_OF_MEMORY:
        reclaim()
        status = create(&handle, layout, levels)
    check(status, operation)
    cdef size_t size = array.size
    array.hold(new OpaqueBox(MIPMAP if levels else ARRAY, handle, size, context, TrackedRef()), handle, device_id)
    return array


cdef cu.CUresult create(size_t* handle, cu.CUDA_ARRAY3D_DESCRIPTOR* layout, unsigned int levels) noexcept:
    if levels:
        return driver.cuMipmappedArrayCreate(<cu.CUmipmappedArray*>handle, layout, levels)
    return driver.cuArray3DCreate(<cu.CUarray*>handle, layout)


cdef int copy(OpaqueArray array, object other, object stream, bint is_out, const char* operation) except -1:
    cdef Submission work
    cdef cu.CUDA_MEMCPY3D plan
    begin_on(work, stream, operation)
    work.use_tracked(array.pin())
    cdef Span span
    read_span(other, work, is_out, &span)
    if span.size < array.size_bytes:
        raise ValueError(
            f"{operation.decode()}: the array has {array.size_bytes} bytes, but the {type(other).__name__} has only "
            f"{span.size}."
        )
    memset(&plan, 0, sizeof(plan))
    width, plan.Height, plan.Depth = (array.shape + (1, 1))[:3]
    plan.WidthInBytes = width * array.element_bytes
    cdef cu.CUmemorytype kind = cu.CU_MEMORYTYPE_HOST if span.is_pageable else cu.CU_MEMORYTYPE_UNIFIED
    if is_out:
        plan.srcMemoryType, plan.srcArray = cu.CU_MEMORYTYPE_ARRAY, <cu.CUarray>array.address
        plan.dstMemoryType, plan.dstHost, plan.dstDevice = kind, <void*>span.address, span.address
        plan.dstPitch, plan.dstHeight = plan.WidthInBytes, plan.Height
    else:
        plan.dstMemoryType, plan.dstArray = cu.CU_MEMORYTYPE_ARRAY, <cu.CUarray>array.address
        plan.srcMemoryType, plan.srcHost, plan.srcDevice = kind, <void*>span.address, span.address
        plan.srcPitch, plan.srcHeight = plan.WidthInBytes, plan.Height
    if not (span.is_pageable and stage_array(work, &plan, operation)):
        status = driver.cuMemcpy3DAsync(&plan, handle_of(work))
        explain_refusal(status, span.address, array.size_bytes, operation)
        check(status, operation)
    return finish_copy(work, None, span.is_pageable, operation)
