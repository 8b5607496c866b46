"""Arrays and views as kernel arguments."""

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport uint32_t, uintptr_t
from libcpp.utility cimport move

cimport cuda_h as cu

from cuda.core._compiler.kernel cimport INTEGER, Parameter
from cuda.core._driver.handles cimport MemoryRef, Placement, PythonBox, Submission, is_reachable, locate
from cuda.core._driver.runtime cimport check
from cuda.core._interop.dlpack cimport (
    CODE_COMPLEX, CODE_UINT, DEVICE_CPU, DEVICE_CUDA, DLDataType, unpack_element,
)
from cuda.core._interop.readers cimport Glance, Reader, is_array, reader_for
from cuda.core._launch.packer cimport Argument, Packer, learn_types, mismatch, pack_address, role_of
from cuda.core._memory.exchange cimport MemoryArray, borrow
from cuda.core._views.view cimport StridedMemoryView


def array_packer(value: object) -> object:
    """The packer for values of this one's type, or None if it is not an array."""
    if isinstance(value, StridedMemoryView):
        return ViewPacker()
    if not is_array(value):
        return None
    cdef ArrayPacker packer = ArrayPacker()
    packer.reader = reader_for(value)
    return packer


@cython.final
cdef class ViewPacker(Packer):
    """A view may have any strides, and orders no streams."""

    cdef int pack(self, object value, Argument* argument) except -1:
        cdef MemoryRef memory = (<MemoryArray>value).pin()
        pack_array(<MemoryArray>value, "view", argument)
        argument.work.use(move(memory))
        return 0


@cython.final
cdef class ArrayPacker(Packer):
    """Another library's array must be C-contiguous, and is ordered with that library's stream."""

    cdef Reader reader

    cdef int pack(self, object value, Argument* argument) except -1:
        cdef Submission* work = argument.work
        cdef Glance seen
        learn_types(argument)
        if not (
            self.reader.glance(value, &seen)
            and seen.device.id == work.context.device
            and takes(argument.parameter, seen.element)
            and is_aligned(argument.parameter, seen.address)
        ):
            return pack_slowly(value, argument)
        pack_address(argument, seen.address, "an array")
        if argument.ordered != <PyObject*>self:  # Asking CuPy for its stream costs as much as all the rest.
            check(work.order_with(<cu.CUstream>self.reader.current_stream(seen.device), seen.device.id), "launch")
            argument.ordered = <PyObject*>self
        # Otherwise the library frees the array in the order of a stream that follows the launch.
        if work.is_capturing:
            work.hold(new PythonBox(value))
        return 0


cdef int pack_slowly(value, Argument* argument) except -1:
    if not is_array(value):  # Another instance of its type was.
        return Packer().pack(value, argument)
    cdef MemoryArray array
    check(argument.work.enter(), "launch")
    try:
        array = borrow(value, MemoryArray, argument.work)
    except BufferError as error:
        raise BufferError(f"{role_of(argument)}: {error}") from None
    noun = "tensor" if type(value).__name__ == "Tensor" else "array"
    pack_array(array, noun, argument)
    if not array.layout.is_contiguous_c:
        raise ValueError(
            f"{role_of(argument)} is not C-contiguous: it has shape {array.layout.shape} and strides "
            f"{array.layout.strides}. Make it contiguous, or pass a StridedMemoryView if the kernel knows the strides.")
    return 0


cdef int pack_array(MemoryArray array, str noun, Argument* argument) except -1:
    learn_types(argument)
    cdef Parameter* parameter = argument.parameter
    if parameter.kind == INTEGER or parameter.size != sizeof(void*):
        raise mismatch(argument, describe(array, noun), "Check the order of the arguments.")
    if (array.element or array.numpy_dtype is not None) and not takes(parameter, array.element):
        way_out = ".data_ptr()" if noun == "tensor" else ".ptr" if noun == "view" else "its address"
        raise mismatch(argument, describe(array, noun), f"Convert it, or pass {way_out} to reinterpret it.")
    if array.read_only and not parameter.is_const:
        raise mismatch(argument, f"a read-only {noun}", "Declare the parameter const, or pass a copy.")
    if array.layout.volume:
        if not is_aligned(parameter, array.address):
            raise ValueError(f"{role_of(argument)} is at {array.address:#x}, which is not aligned for its elements.")
        if array.device.kind != DEVICE_CUDA or array.device.id != argument.work.context.device:
            check_reach(array, noun, argument)
    return pack_address(argument, array.address, "an array")


cdef int check_reach(MemoryArray array, str noun, Argument* argument) except -1:
    cdef Placement placement
    cdef int device = argument.work.context.device
    check(argument.work.enter(), "launch")
    check(locate(array.address, placement), "launch")
    if (placement.is_known or array.device.kind == DEVICE_CPU) and is_reachable(array.address, placement, device):
        return 0
    where = "in pageable host memory" if array.device.kind == DEVICE_CPU else f"on device {array.device.id}"
    raise ValueError(
        f"{role_of(argument)} is {describe(array, noun)} {where}, which device {device} cannot reach. "
        "Copy it there with Device.to_device().")


cdef str describe(MemoryArray array, str noun):
    name = array.type_name()
    return f"{'an' if name.startswith(('int', 'untyped')) else 'a'} {name} {noun}"


cdef inline bint takes(const Parameter* parameter, uint32_t element) noexcept:
    """Whether the parameter may point to such elements. Signedness does not count."""
    cdef DLDataType given = unpack_element(element)
    if parameter.pointee_bits == 0:
        return parameter.kind != INTEGER
    return given.bits == parameter.pointee_bits and given.lanes == 1 and (
        given.code == parameter.pointee_code or max(given.code, parameter.pointee_code) <= CODE_UINT)


cdef inline bint is_aligned(const Parameter* parameter, uintptr_t address) noexcept:
    cdef uintptr_t size = parameter.pointee_bits // (16 if parameter.pointee_code == CODE_COMPLEX else 8)
    return size == 0 or address & (size - 1) == 0
