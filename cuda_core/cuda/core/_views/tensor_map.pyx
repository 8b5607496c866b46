"""Descriptors for the Tensor Memory Accelerator (TMA)."""

cimport cython
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy
from libcpp.vector cimport vector

cimport cuda_h as cu
from cuda_h cimport driver

from cuda.core._arrays.array cimport Bytes
from cuda.core._arrays.dlpack cimport DEVICE_CPU, DEVICE_CUDA
from cuda.core._driver.runtime cimport check
from cuda.core._execution.context cimport context_on
from cuda.core._launch.arguments cimport register_packer
from cuda.core._launch.packer cimport Argument, Packer, pack_bytes, role_of
from cuda.core._lifetime.handles cimport ContextScope, Placement, is_reachable, locate
from cuda.core._memory.buffer cimport Buffer
from cuda.core._views.view cimport StridedMemoryView

from enum import Enum
from math import prod

from cuda.core._driver.errors import CUDAError
from cuda.core._execution.device import Device
from cuda.core._support.enums import TensorMapIm2ColWideMode
from cuda.core._support.options import as_options
from cuda.core._support.values import as_member, rechecked
from cuda.core._views.tensor_map_rules import CORNER_BITS, Tensor, TensorMapDescriptorOptions

cdef int MOST_REMEMBERED = 256
cdef dict tiled_encoders = {}
cdef tuple CONSTANTS = (str, Enum, type)


@cython.final
cdef class Target:
    """An array, and a descriptor's bytes for it. They are replaced as one, so that a launch never mixes two."""

    cdef char[128] encoded  # The driver wants more alignment than a Python object has, so it works on copies.
    cdef StridedMemoryView view
    cdef int device_id

    def __init__(self, array: object) -> None:
        self.view = array if isinstance(array, StridedMemoryView) else StridedMemoryView.from_any_interface(array, -1)
        if not isinstance(array, (StridedMemoryView, Buffer)):
            self.view.is_ordered = True  # Each launch follows the array's library, though making the map need not.
        if self.view.device.kind == DEVICE_CPU:
            raise ValueError("A tensor map needs device-accessible memory: copy the array with Device.to_device().")
        self.device_id = self.view.device.id if self.view.device.kind == DEVICE_CUDA else Device().device_id


cdef class TensorMapDescriptor:
    """Tells the TMA unit of compute capability 9.0 and later how to copy boxes of an array to and from shared memory.

    Pass it for a `const __grid_constant__ CUtensorMap` parameter. It keeps its array alive. Every tuple given here is
    in the order of the array's shape, whereas the coordinates in a kernel start with the last axis.
    """

    cdef Target target
    cdef object tensor
    cdef str kind
    cdef object __weakref__

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise RuntimeError(
            "TensorMapDescriptor objects are not constructed directly: use from_tiled() or a view's as_tensor_map()."
        )

    @classmethod
    def from_tiled(
        cls,
        array: object,
        box_dim: tuple[int, ...] | None = None,
        *,
        options: TensorMapDescriptorOptions | dict[str, Any] | None = None,
        **fields: Any,
    ) -> TensorMapDescriptor:
        """For copies of rectangular boxes. Give `options`, or `box_dim` and its other fields as keywords."""
        cdef Target target = Target(array)
        cdef ContextScope scope
        cdef cu.CUtensorMap encoded
        cdef Encoder job
        # Programs make a map for each launch, mostly the same but for its address, and checking one takes 20 µs.
        key = tiled_key(target, box_dim, options, fields)
        if (job := tiled_encoders.get(key)) is None:
            job = tiled_encoder(target, box_dim, options, fields)
            if len(tiled_encoders) >= MOST_REMEMBERED:
                tiled_encoders.clear()
            if key is not None:
                tiled_encoders[key] = job
        job.tensor.check_address(target.view.address)
        check(scope.enter(context_on(target.device_id, "Making a tensor map")), "Making a tensor map")
        check(driver.cuTensorMapEncodeTiled(
            &encoded, job.data_type, job.shape.size(), <void*>target.view.address, job.shape.data(), job.strides.data(),
            job.box.data(), job.steps.data(), job.interleave, job.swizzle, job.promotion, job.fill),
            "TensorMapDescriptor.from_tiled")
        return job.finish(cls, target, "tiled", &encoded)

    @classmethod
    def from_im2col(
        cls,
        array: object,
        pixel_box_lower_corner: tuple[int, ...],
        pixel_box_upper_corner: tuple[int, ...],
        channels_per_pixel: int,
        pixels_per_column: int,
        **fields: Any,
    ) -> TensorMapDescriptor:
        """For gathering the pixels under one tap of a convolution, from an NWC, NHWC or NDHWC array.

        Args:
            pixel_box_lower_corner: Where the walk starts on each spatial axis, relative to the first pixel.
            pixel_box_upper_corner: Where it ends, relative to the last pixel.
            channels_per_pixel: The channels that one copy moves, up to 256.
            pixels_per_column: The pixels that one copy moves, up to 1024.
            fields: Those of `TensorMapDescriptorOptions`, except `box_dim`.
        """
        cdef Target target = Target(array)
        cdef Encoder job = Encoder(target, TensorMapDescriptorOptions((), **fields), 3)
        rank = job.tensor.rank
        corners = job.tensor.corners(pixel_box_lower_corner, pixel_box_upper_corner, rank - 2, CORNER_BITS[rank])
        cdef vector[int] lower = corners[0][::-1], upper = corners[1][::-1]
        cdef uint32_t channels, pixels
        channels, pixels = job.tensor.column(channels_per_pixel, pixels_per_column)
        cdef ContextScope scope
        cdef cu.CUtensorMap encoded
        job.enter(scope, "A tensor map", 9, channels * pixels)
        check(driver.cuTensorMapEncodeIm2col(
            &encoded, job.data_type, job.shape.size(), job.address, job.shape.data(), job.strides.data(), lower.data(),
            upper.data(), channels, pixels, job.steps.data(), job.interleave, job.swizzle, job.promotion, job.fill),
            "TensorMapDescriptor.from_im2col")
        return job.finish(cls, target, "im2col", &encoded)

    @classmethod
    def from_im2col_wide(
        cls,
        array: object,
        pixel_box_lower_corner_width: int,
        pixel_box_upper_corner_width: int,
        channels_per_pixel: int,
        pixels_per_column: int,
        *,
        mode: TensorMapIm2ColWideMode | str = "w",
        swizzle: TensorMapSwizzle | str = "swizzle_128b",
        **fields: Any,
    ) -> TensorMapDescriptor:
        """As `from_im2col`, but walking along the W axis only. It needs compute capability 10.0.

        `swizzle` is 64 or 128 bytes. Mode W128 always moves 128 pixels, whatever `pixels_per_column` is.
        """
        cdef Target target = Target(array)
        cdef Encoder job = Encoder(target, TensorMapDescriptorOptions((), swizzle=swizzle, **fields), 3)
        cdef cu.CUtensorMapIm2ColWideMode width = as_member("mode", TensorMapIm2ColWideMode, mode, TypeError)
        if job.swizzle not in (cu.CU_TENSOR_MAP_SWIZZLE_64B, cu.CU_TENSOR_MAP_SWIZZLE_128B):
            raise ValueError(f"im2col-wide needs SWIZZLE_64B or SWIZZLE_128B, not {job.tensor.options.swizzle.name}.")
        cdef int lower, upper
        cdef uint32_t channels, pixels
        (lower,), (upper,) = job.tensor.corners([pixel_box_lower_corner_width], [pixel_box_upper_corner_width], 1, 16)
        channels, pixels = job.tensor.column(channels_per_pixel, pixels_per_column, 0 if width else 1)
        cdef ContextScope scope
        cdef cu.CUtensorMap encoded
        job.enter(scope, "An im2col-wide tensor map", 10, channels * (128 if width else pixels))
        check(driver.cuTensorMapEncodeIm2colWide(
            &encoded, job.data_type, job.shape.size(), job.address, job.shape.data(), job.strides.data(), lower, upper,
            channels, pixels, job.steps.data(), job.interleave, width, job.swizzle, job.promotion, job.fill),
            "TensorMapDescriptor.from_im2col_wide")
        return job.finish(cls, target, "im2col_wide", &encoded)

    cdef Target current(self):
        with cython.critical_section(self):
            if self.target is None:
                raise RuntimeError("This TensorMapDescriptor is blank: use from_tiled() or a view's as_tensor_map().")
            return self.target

    def replace_address(self, tensor: object) -> None:
        """Point at another array, to be read with the same shape and strides. Queued launches keep the old one."""
        cdef Target old = self.current(), target = Target(tensor)
        cdef ContextScope scope
        cdef cu.CUtensorMap encoded
        if target.device_id != old.device_id:
            raise ValueError(f"The array is on device {target.device_id}, but the map is for device {old.device_id}.")
        self.tensor.check_address(target.view.address)
        cdef Bytes room = target.view.bounds if target.view.has_bounds else target.view.covered()
        has = room.address + room.size - target.view.address
        if has < self.tensor.size_bytes:
            raise ValueError(f"The tensor map spans {self.tensor.size_bytes} bytes, but the array has only {has}.")
        memcpy(&encoded, old.encoded, sizeof(encoded))
        check(scope.enter(context_on(old.device_id, "replace_address")), "replace_address")
        check(driver.cuTensorMapReplaceAddress(&encoded, <void*>target.view.address), "replace_address")
        memcpy(target.encoded, &encoded, sizeof(encoded))
        with cython.critical_section(self):
            self.target = target

    @property
    def device(self) -> Device:
        """The device that it was made for."""
        return Device(self.current().device_id)

    def __bytes__(self) -> bytes:
        """The 128 bytes of the `CUtensorMap`, for a kernel that reads it from memory. They keep nothing alive."""
        cdef Target target = self.current()
        return target.encoded[:sizeof(target.encoded)]

    def __repr__(self) -> str:
        return (
            f"TensorMapDescriptor({self.kind}, rank={self.tensor.rank}, dtype={self.tensor.data_type.name}, "
            f"swizzle={self.tensor.options.swizzle.name})"
        )


@cython.final
cdef class Encoder:
    """The arguments that the driver's three encoders share, with the last axis first."""

    cdef int device_id
    cdef object tensor
    cdef void* address  # Of the first array that it was made for.
    cdef vector[uint64_t] shape, strides
    cdef vector[uint32_t] steps, box
    cdef cu.CUtensorMapDataType data_type
    cdef cu.CUtensorMapInterleave interleave
    cdef cu.CUtensorMapSwizzle swizzle
    cdef cu.CUtensorMapL2promotion promotion
    cdef cu.CUtensorMapFloatOOBfill fill

    def __init__(self, Target target, options: TensorMapDescriptorOptions, least_rank: int) -> None:
        self.device_id = target.device_id
        # The elements go by name, since NumPy has no bfloat16 without ml_dtypes.
        self.tensor = tensor = Tensor(target.view, target.view.type_name(), options, least_rank)
        self.address, self.data_type = <void*>target.view.address, tensor.data_type
        self.shape, self.steps = tensor.shape[::-1], tensor.element_strides[::-1]
        self.strides = (*tensor.byte_strides[::-1], 0)  # The extra entry keeps the pointer valid for rank 1.
        self.interleave, self.swizzle = options.interleave, options.swizzle
        self.promotion, self.fill = options.l2_promotion, options.oob_fill

    cdef int enter(self, ContextScope& scope, str feature, int major, object elements) except -1:
        """Check that the device can make copies of so many `elements`, and make its context current."""
        device = Device(self.device_id)
        if device.compute_capability[0] < major:
            raise CUDAError(
                f"{feature} needs compute capability {major}.0 or later, but device {device.device_id} is "
                f"sm_{device.arch} (CUDA_ERROR_NOT_SUPPORTED).",
                <int>cu.CUDA_ERROR_NOT_SUPPORTED,
            )
        size, limit = elements * self.tensor.itemsize, device.properties.max_shared_memory_per_multiprocessor
        if size > limit:
            raise ValueError(f"One copy would move {size} bytes, but a multiprocessor has {limit} of shared memory.")
        return check(scope.enter(context_on(self.device_id, "Making a tensor map")), "Making a tensor map")

    cdef TensorMapDescriptor finish(self, type cls, Target target, str kind, cu.CUtensorMap* encoded):
        cdef TensorMapDescriptor descriptor = cls.__new__(cls)
        memcpy(target.encoded, encoded, sizeof(target.encoded))
        descriptor.target, descriptor.tensor, descriptor.kind = target, self.tensor, kind
        return descriptor


cdef Encoder tiled_encoder(Target target, box_dim, options, dict fields):
    cdef ContextScope scope
    fields = {name: value for name, value in dict(fields, box_dim=box_dim).items() if value is not None}
    if options is not None and fields:
        raise TypeError(f"Give either options or {', '.join(fields)}, not both.")
    if options is None and box_dim is None:
        raise TypeError("A tiled tensor map needs box_dim, or options that hold it.")
    cdef Encoder job = Encoder(target, rechecked(as_options(TensorMapDescriptorOptions, options or fields)), 1)
    box_dim = job.tensor.per_axis("box_dim", job.tensor.options.box_dim)
    job.tensor.check_row("The last axis of box_dim", box_dim[-1])
    job.box = box_dim[::-1]
    moved = [(extent + step - 1) // step for extent, step in zip(box_dim, job.tensor.element_strides)]
    job.enter(scope, "A tensor map", 9, prod(moved))
    return job


cdef tuple tiled_key(Target target, box_dim, options, dict fields):
    """All that decides a tiled map but its address. None if some value could change, or equal one of another type."""
    cdef list key = [target.device_id, target.view.element, target.view.layout.shape, target.view.layout.strides]
    if not target.view.element or not (options is None or type(options) is TensorMapDescriptorOptions):
        return None
    for values in ({"box_dim": box_dim}, fields, {} if options is None else options.__dict__):
        for name, value in (<dict>values).items():
            if value is None:
                continue
            if not (all([type(n) is int for n in value]) if type(value) is tuple else isinstance(value, CONSTANTS)):
                return None
            key += (name, type(value), value)
        key.append(None)
    return tuple(key)


cdef class TensorMapPacker(Packer):
    cdef int pack(self, object value, Argument* argument) except -1:
        cdef Target target = (<TensorMapDescriptor>value).current()
        cdef int device = argument.work.context.device
        cdef Placement placement
        pack_bytes(argument, target.encoded, sizeof(target.encoded), "a TensorMapDescriptor")
        if target.device_id != device:
            check(locate(target.view.address, placement), "launch")
            if not is_reachable(target.view.address, placement, device):
                raise ValueError(
                    f"{role_of(argument)} is a tensor map of an array on device {target.device_id}, "
                    f"which device {device} cannot reach."
                )
        return target.view.join(argument.work, False)


register_packer(TensorMapDescriptor, TensorMapPacker())
