"""Arrays for parameters that take their shape too. `_code/shapes.py` lists those types."""

from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memcpy, memset

from cuda.core._arrays.adapter cimport Description
from cuda.core._arrays.array cimport Bytes
from cuda.core._arrays.dlpack cimport (
    CODE_COMPLEX, CODE_FLOAT, CODE_UINT, DEVICE_CUDA, DLDataType, DLTensor, pack_element, unpack_element,
)
from cuda.core._arrays.layout cimport MAX_NDIM
from cuda.core._arrays.libraries cimport order_with_library
from cuda.core._arrays.loans cimport keep_storage
from cuda.core._code.plan cimport ANY_STRIDES, DYNAMIC, LEFT, RIGHT, SPAN, STRIDE, Parameter, Shape
from cuda.core._driver.runtime cimport check
from cuda.core._launch.packer cimport mismatch, refusal
from cuda.core._launch.values cimport record_difference
from cuda.core._lifetime.handles cimport Submission

import atexit

from cuda.core._arrays.dtypes import element_name
from cuda.core._lifetime.waiting import report_faults_at_exit

atexit.register(report_faults_at_exit)


cdef enum Misfit:
    FITS
    RANK
    EXTENT
    ORDER
    BACKWARDS
    RANGE


cdef struct Axes:  # The strides count elements of the parameter's type.
    int rank
    const int64_t* extents
    const int64_t* strides
    bint is_empty
    int64_t lowest, highest  # The offsets of the outermost elements, which `fit` finds.


cdef bint pack_shaped_quickly(Adapter adapter, object value, Argument* argument) except -1:
    """Another library's array, with no allocation. False means that it takes `pack_shaped` to accept or refuse it."""
    cdef Submission* work = argument.work
    cdef Parameter* parameter = argument.parameter
    cdef Description seen
    cdef DLTensor* tensor = &seen.tensor
    if not adapter.outline(value, &seen):
        return False
    cdef uintptr_t address = <uintptr_t>tensor.data + tensor.byte_offset
    cdef Axes axes = Axes(tensor.ndim, tensor.shape, tensor.strides, False, 0, 0)
    if not (
        tensor.device.kind == DEVICE_CUDA
        and tensor.device.id == work.context.device
        and parameter.lanes == 1
        and pack_element(tensor.dtype) == parameter.scalar
        and not address & parameter.alignment_mask
        and fit(parameter.shape, &axes) == FITS
        and not axes.is_empty
    ):
        return False
    order_with_library(adapter, tensor.device.id, work)
    if work.is_capturing:
        return False
    cdef int64_t size = parameter.pointee_size
    if not work.libraries_on_stream & adapter.bit:
        used = Bytes(address + axes.lowest * size, (axes.highest - axes.lowest + 1) * size)
        keep_storage(adapter, adapter.storage_of(value, NULL), used, work)
    if not parameter.is_const and adapter.note_written is not None:
        work.note_written(<PyObject*>value, <PyObject*>adapter.note_written)
    write(argument, address, &axes)
    return True


cdef int pack_shaped(TrackedArray array, str noun, Argument* argument) except -1:
    """Check an array's elements and layout, and write the parameter."""
    cdef int64_t[MAX_NDIM] extents, strides
    cdef tuple shape = array.layout.shape, steps = array.layout.steps()
    cdef Axes axes = Axes(len(shape), &extents[0], &strides[0], False, 0, 0)
    cdef int axis
    for axis in range(axes.rank):
        extents[axis], strides[axis] = shape[axis], steps[axis]
    if argument.parameter.lanes != 1 or array.element != argument.parameter.scalar:
        if (count := numbers_in_element(array, noun, argument)) > 1:
            fold_last_axis(array, count, noun, argument, &axes, strides)
    cdef Misfit misfit = fit(argument.parameter.shape, &axes)
    if misfit != FITS:
        raise explain(misfit, array, noun, argument)
    return write(argument, array.address, &axes)


cdef Misfit fit(const Shape* shape, Axes* axes) noexcept:
    """Compare an array's axes with what the parameter can hold. The stride of an axis of one element means nothing."""
    cdef int axis, step
    cdef int64_t extent, stride, volume = 1
    if axes.rank != shape.rank:
        return RANK
    for axis in range(axes.rank):
        if shape.extents[axis] != DYNAMIC and shape.extents[axis] != axes.extents[axis]:
            return EXTENT
        if axes.extents[axis] > shape.index_limit:
            return RANGE
        axes.is_empty |= axes.extents[axis] == 0
    for step in range(0 if axes.is_empty else axes.rank):
        axis = step if shape.layout == LEFT else axes.rank - 1 - step
        extent, stride = axes.extents[axis], axes.strides[axis]
        if extent > 1 and stride != volume and shape.layout in (SPAN, RIGHT, LEFT):
            return ORDER
        volume *= extent
        if stride < 0:
            axes.lowest += (extent - 1) * stride
        else:
            axes.highest += (extent - 1) * stride
    # A negative offset wraps around to the right address only if the index has a sign, or all the bits of an address.
    if axes.lowest and not shape.is_signed and shape.index_size < 8:
        return BACKWARDS
    return FITS if max(volume, axes.highest + 1, -axes.lowest) <= shape.index_limit else RANGE


cdef int write(Argument* argument, uintptr_t address, const Axes* axes) except -1:
    cdef const Shape* shape = argument.parameter.shape
    cdef uint64_t* words = <uint64_t*>argument.destination
    cdef char* place = argument.destination + 8
    cdef int axis
    cdef int64_t stride
    if shape.layout == ANY_STRIDES:
        check(argument.work.fault_slot(words[1]), "Making room for a bounds error")
        for axis in range(axes.rank):
            words[2 + axis], words[2 + axes.rank + axis] = axes.extents[axis], axes.strides[axis]
        words[0], words[2 + 2 * axes.rank] = address, shape.label
        return 0
    memset(words, 0, argument.parameter.size)
    words[0] = address
    for axis in range(axes.rank):
        if shape.extents[axis] == DYNAMIC:
            memcpy(place, &axes.extents[axis], shape.index_size)  # Little-endian, as every CUDA host is.
            place += shape.index_size
    for axis in range(axes.rank if shape.layout == STRIDE else 0):
        stride = axes.strides[axis]
        if (axes.is_empty or axes.extents[axis] == 1) and not 0 < stride <= shape.index_limit:
            stride = 1
        memcpy(place + axis * shape.index_size, &stride, shape.index_size)
    return 0


cdef int64_t numbers_in_element(TrackedArray array, str noun, Argument* argument) except -1:
    """How many of the array's items make one of the parameter's elements, such as 3 for `float3`."""
    cdef Parameter* parameter = argument.parameter
    cdef DLDataType given = unpack_element(array.element)
    cdef int64_t itemsize = array.layout.itemsize, size = parameter.pointee_size
    cdef uint32_t part = pack_element(DLDataType(CODE_FLOAT, given.bits // 2, 1))
    if array.element and array.element == parameter.scalar:
        return parameter.lanes
    advice = f"Pass records of {size} bytes." if size else "The size of its elements is not known."
    if parameter.scalar:
        advice = f"Convert it to {'complex numbers of ' * parameter.is_complex}{element_name(parameter.scalar)}."
    if itemsize == size:
        if array.element:
            if given.code == CODE_COMPLEX and part == parameter.scalar:
                return 1
            if size == 1 and given.code <= CODE_UINT and not parameter.scalar:  # A char or a byte.
                return 1
        elif array.numpy_dtype is None:
            return 1
        elif array.numpy_dtype.kind in "SV":
            if (difference := record_difference(array.numpy_dtype, argument)) is None:
                return 1
            advice = f"{difference} Give it the members of that type."
    raise mismatch(argument, array.phrase(noun), advice)


cdef int fold_last_axis(
    TrackedArray array, int64_t count, str noun, Argument* argument, Axes* axes, int64_t* strides
) except -1:
    """Make the numbers along the last axis into one element."""
    cdef int axis, last = axes.rank - 1
    if last != argument.parameter.shape.rank or axes.extents[last] != count:
        rank = argument.parameter.shape.rank + 1
        advice = f"Each element is {count} numbers, so pass {rank} axes, the last of {count}."
        raise mismatch(argument, f"{array.phrase(noun)} of shape {array.layout.shape}", advice)
    for axis in range(axes.rank if array.layout.volume else 0):
        if strides[axis] != 1 if axis == last else axes.extents[axis] > 1 and strides[axis] % count:
            advice = f"Each element must be {count} adjacent numbers. Pass a contiguous copy."
            raise refusal(ValueError, argument, with_layout(array, noun), advice)
        strides[axis] //= count
    axes.rank = last
    return 0


cdef object explain(Misfit misfit, TrackedArray array, str noun, Argument* argument):
    cdef const Shape* shape = argument.parameter.shape
    if misfit == RANK:
        advice = f"That has {shape.rank} {'axis' if shape.rank == 1 else 'axes'}."
        return mismatch(argument, f"{array.phrase(noun)} of shape {array.layout.shape}", advice)
    if misfit == EXTENT:
        wanted = ", ".join(["any" if shape.extents[i] == DYNAMIC else str(shape.extents[i]) for i in range(shape.rank)])
        what = f"{array.phrase(noun)} of shape {array.layout.shape}"
        return refusal(ValueError, argument, what, f"Its shape must be ({wanted}).")
    if misfit == ORDER:
        order = "Fortran-contiguous" if shape.layout == LEFT else "C-contiguous"
        advice = f"Pass a {order} copy, or declare it as a cuda_core::Array, which takes any strides."
        return refusal(ValueError, argument, with_layout(array, noun), advice)
    if misfit == BACKWARDS:
        return refusal(ValueError, argument, with_layout(array, noun), "A negative stride needs a signed index type.")
    advice = f"Its index type counts only to {shape.index_limit}: choose a wider one."
    return refusal(OverflowError, argument, with_layout(array, noun), advice)


cdef str with_layout(TrackedArray array, str noun):
    return f"{array.phrase(noun)} of shape {array.layout.shape} and strides {array.layout.steps()}"
