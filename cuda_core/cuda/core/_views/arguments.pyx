"""Arrays and views as kernel arguments."""

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport uint32_t
from libc.string cimport memcpy

from cuda.core._arrays.adapter cimport Adapter, Glance
from cuda.core._arrays.array cimport Bytes
from cuda.core._arrays.dlpack cimport (
    CODE_COMPLEX, CODE_FLOAT, CODE_UINT, DEVICE_CPU, DEVICE_CUDA, DLDataType, pack_element, same_but_for_sign,
    unpack_element,
)
from cuda.core._arrays.libraries cimport adapter_for, order_with_library
from cuda.core._arrays.loans cimport TrackedArray, keep_storage
from cuda.core._arrays.readers cimport is_array
from cuda.core._code.kernel cimport Kernel
from cuda.core._code.plan cimport ARRAY, POINTER, RECORD, UNKNOWN, UNKNOWN_RECORD, WORD, Parameter
from cuda.core._driver.runtime cimport check
from cuda.core._launch.packer cimport Argument, Packer, check_alignment, mismatch, role_of
from cuda.core._launch.scalars cimport pack_parts
from cuda.core._launch.values cimport record_difference, value_packer
from cuda.core._lifetime.handles cimport Placement, Submission, is_reachable, locate
from cuda.core._views.device_array cimport DeviceArray
from cuda.core._views.shaped cimport pack_shaped, pack_shaped_quickly
from cuda.core._views.view cimport StridedMemoryView

import sys

from cuda.core._arrays.dtypes import element_name
from cuda.core._support.lazy import LazyModule

_records = LazyModule("cuda.core._launch.records")


def array_packer(value: object) -> object:
    """The packer for values of this one's type, or None if it is not an array."""
    if isinstance(value, StridedMemoryView):
        return ViewPacker()
    if isinstance(value, getattr(sys.modules.get("jax.core"), "Tracer", ())):
        return TracerPacker()
    if not is_array(value):
        return None
    cdef ArrayPacker packer = ArrayPacker()
    packer.adapter = adapter_for(value)
    return packer


@cython.final
cdef class TracerPacker(Packer):
    cdef int pack(self, object value, Argument* argument) except -1:
        raise TypeError(
            f"{role_of(argument)} is being traced by JAX, so it has no memory yet. Under jax.jit, grad or vmap, launch "
            "the kernel from a function with @cuda.core.ops.operator.")


@cython.final
cdef class ViewPacker(Packer):
    """A DeviceArray is checked like any other array, whereas a plain view may have any strides."""

    cdef int pack(self, object value, Argument* argument) except -1:
        cdef bint is_ours = type(value) is DeviceArray
        pack_array(<TrackedArray>value, "array" if is_ours else "view", argument)
        try:
            return (<TrackedArray>value).join(argument.work, not argument.parameter.is_const)
        except BufferError as error:
            raise BufferError(f"{role_of(argument)}: {error}") from None


@cython.final
cdef class ArrayPacker(Packer):
    """Another library's array. The usual case is settled here with no allocation, and `pack_slowly` does the rest."""

    cdef Adapter adapter

    cdef int pack(self, object value, Argument* argument) except -1:
        try:
            if argument.parameter.kind == ARRAY:
                return pack_shaped_quickly(self.adapter, value, argument) or pack_slowly(value, argument)
            return self.pack_quickly(value, argument) or pack_slowly(value, argument)
        except BufferError as error:
            raise BufferError(f"{role_of(argument)}: {error}") from None

    cdef inline bint pack_quickly(self, object value, Argument* argument) except -1:
        cdef Submission* work = argument.work
        cdef Parameter* parameter = argument.parameter
        cdef Glance seen
        if not (
            takes_address(parameter)
            and self.adapter.glance(value, &seen)
            and seen.device.id == work.context.device
            and takes_plainly(parameter, seen.element)
            and not seen.address & parameter.alignment_mask
        ):
            return False
        order_with_library(self.adapter, seen.device.id, work)
        if work.is_capturing:
            return False
        (<size_t*>argument.destination)[0] = seen.address
        if not work.libraries_on_stream & self.adapter.bit:
            storage = self.adapter.storage_of(value, &seen)
            keep_storage(self.adapter, storage, Bytes(seen.address, seen.size), work)
        if not parameter.is_const and self.adapter.note_written is not None:
            work.note_written(<PyObject*>value, <PyObject*>self.adapter.note_written)
        return True


cdef int pack_slowly(value, Argument* argument) except -1:
    if not is_array(value):  # Another instance of its type was.
        return Packer().pack(value, argument)
    if not takes_address(argument.parameter) and isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ())):
        # A record of the parameter's own size is that struct, made by hand.
        if argument.parameter.kind != ARRAY or (not value.ndim and value.itemsize == argument.parameter.size
                                                and value.itemsize != argument.parameter.pointee_size):
            return pack_by_value(value, argument)
    cdef TrackedArray array = TrackedArray.__new__(TrackedArray)
    check(argument.work.enter(), "launch")
    array.borrow(value, argument.work, not argument.parameter.is_const)
    return pack_array(array, "tensor" if type(value).__name__ == "Tensor" else "array", argument)


cdef int pack_by_value(array, Argument* argument) except -1:
    """A NumPy array for a parameter that is no pointer stands for its elements."""
    what = f"a NumPy array of {array.dtype} and shape {array.shape}"
    if array.ndim == 0 and (packer := value_packer(type(array[()]))) is not None:
        return (<Packer>packer).pack(array[()], argument)
    fits = argument.parameter.kind == RECORD and array.size == argument.parameter.lanes
    return pack_parts(array.ravel().tolist() if fits else (), what, argument)


cdef int pack_array(TrackedArray array, str noun, Argument* argument) except -1:
    cdef Parameter* parameter = argument.parameter
    cdef size_t address = array.address
    cdef bint is_shaped = parameter.kind == ARRAY
    if not is_shaped and not takes_address(parameter):
        advice = "Check the order of the arguments. To pass its value, read that on the host first."
        if (<Kernel>argument.kernel).spelling(argument.index).startswith("cuda::std::mdspan<"):
            advice = (
                "An array fills only an mdspan with the default accessor, a plain layout and the usual size, which "
                "NVRTC 12.9 does not give it in C++20. Declare a cuda_core::Array, or there compile as C++17."
            )
        raise mismatch(argument, array.phrase(noun), advice)
    if is_shaped:
        pack_shaped(array, noun, argument)
    elif not takes_plainly(parameter, array.element):
        check_elements(array, noun, argument)
    if array.read_only and not parameter.is_const:
        advice = f"Declare {'its elements' if is_shaped else 'the parameter'} const if the kernel only reads it. "
        advice += array.write_advice("Or pass a copy.")
        raise mismatch(argument, f"a read-only {noun}", advice)
    if not is_shaped and noun != "view" and not array.layout.is_contiguous_c:
        raise ValueError(
            f"{role_of(argument)} is not C-contiguous: it has shape {array.layout.shape} and strides "
            f"{array.layout.strides}, but the kernel takes only an address. Pass a contiguous copy, as from "
            "Device.to_device(). Or declare the parameter as a cuda_core::Array, which takes any strides. If the "
            "kernel knows the strides, pass StridedMemoryView.from_any_interface(array, stream).")
    if array.layout.volume:
        check_alignment(argument, array.address)
        if array.device.kind != DEVICE_CUDA or array.device.id != argument.work.context.device:
            address = address_in_reach(array, noun, argument)
    memcpy(argument.destination, &address, sizeof(address))  # It comes first in a parameter with a shape too.
    return 0


cdef int check_elements(TrackedArray array, str noun, Argument* argument) except -1:
    """Raise unless an array that is not of the pointee's own scalar type can stand for it all the same."""
    cdef Parameter* parameter = argument.parameter
    cdef DLDataType given = unpack_element(array.element)
    cdef size_t itemsize = array.layout.itemsize, size = parameter.pointee_size
    cdef uint32_t part = pack_element(DLDataType(CODE_FLOAT, given.bits // 2, 1))
    is_untyped = not array.element and array.numpy_dtype is None
    if is_untyped or (given.code == CODE_COMPLEX and part == parameter.scalar and parameter.lanes % 2 == 0):
        return 0
    way_out = "its .data_ptr()" if noun == "tensor" else "its address"
    advice = f"Convert it, or pass {way_out} to reinterpret it."
    if parameter.is_number:
        raise mismatch(argument, array.phrase(noun), advice)
    if array.element:
        if given.code <= CODE_UINT and itemsize == 1:
            return 0
        if not parameter.scalar and can_hold_structs(array, argument):
            return 0
        advice = f"Pass records of {size} bytes, or view it as uint8 to reinterpret it."
        if parameter.scalar:
            advice = f"Convert it to {element_name(parameter.scalar)}, or view it as uint8 to reinterpret it."
    elif itemsize != size and (itemsize != 1 or array.numpy_dtype.names):
        advice = (
            f"Its records have {itemsize} bytes and the struct has {size}. If the fields are the same, "
            "make the dtype with align=True.")
    elif array.numpy_dtype.names is None and array.numpy_dtype.kind not in "SV":
        pass  # Dates, and numbers in a foreign byte order.
    elif itemsize != size or (difference := record_difference(array.numpy_dtype, argument)) is None:
        return 0
    else:
        advice = f"{difference} Give it the members of that type, or view it as uint8 to reinterpret it."
    raise mismatch(argument, array.phrase(noun), advice)


cdef bint can_hold_structs(TrackedArray array, Argument* argument) except -1:
    """Whether rows of plain numbers could be structs that have padding, or whose members we do not know."""
    cdef size_t row = array.layout.itemsize
    known = (<Kernel>argument.kernel).plan.signature.parameters[argument.index]
    if not _records.could_hold(array.type_name(), row, known):
        return False
    shape = array.layout.shape
    for extent in reversed(shape[1:] or shape):
        row *= extent
    return row % argument.parameter.pointee_size == 0


cdef size_t address_in_reach(TrackedArray array, str noun, Argument* argument) except? 0:
    cdef Placement placement, end
    cdef Bytes covered = array.covered()
    cdef int device = argument.work.context.device
    check(argument.work.enter(), "launch")
    check(locate(array.address, placement), "launch")
    if (placement.is_known or array.device.kind == DEVICE_CPU) and is_reachable(array.address, placement, device):
        for byte in (covered.address, covered.address + covered.size - 1) if placement.is_host else ():
            check(locate(byte, end), "launch")
            if not is_reachable(byte, end, device):
                raise ValueError(f"{role_of(argument)} is {array.phrase(noun)} of which only a part is pinned.")
        return placement.on_device
    where = "in pageable host memory" if array.device.kind == DEVICE_CPU else f"on device {array.device.id}"
    raise ValueError(
        f"{role_of(argument)} is {array.phrase(noun)} {where}, which device {device} cannot reach. "
        "Copy it there with Device.to_device().")


cdef inline bint takes_address(const Parameter* parameter) noexcept:
    return parameter.size == 8 and parameter.kind in (POINTER, WORD, UNKNOWN, UNKNOWN_RECORD)


cdef inline bint takes_plainly(const Parameter* parameter, uint32_t element) noexcept:
    """Whether the pointee consists of such elements, or is `void`, `char` or not known, and so takes any."""
    return same_but_for_sign(element, parameter.scalar) if parameter.scalar else parameter.pointee_size <= 1
