"""How one kind of value becomes a kernel argument. Higher layers subclass `Packer` for their own types."""

from libc.string cimport memcpy

from cuda.core._code.kernel cimport Kernel
from cuda.core._code.plan cimport ARRAY, FLOAT64, RECORD


cdef class Packer:
    """Writes values of one type into their parameter, and tells the submission what they need kept alive."""

    cdef int pack(self, object value, Argument* argument) except -1:
        raise mismatch(
            argument,
            f"a {type(value).__name__}",
            "Pass a number, a tuple of numbers, a Buffer, a device array, a ctypes or NumPy structure, or bytes.",
        )


cdef str role_of(Argument* argument):
    """The start of an error about this argument."""
    return f"{(<Kernel>argument.kernel).describe()}: argument {argument.index + 1}"


cdef object mismatch(Argument* argument, str what, str advice):
    """A TypeError which says that the argument is `what`, such as "a float64 tensor", and what the kernel takes."""
    return refusal(TypeError, argument, what, advice)


cdef object refusal(type error, Argument* argument, str what, str advice):
    role = role_of(argument)
    takes = (<Kernel>argument.kernel).spelling(argument.index)
    return error(f"{role} is {what}, but the kernel takes {takes}. {advice}".strip())


cdef int check_alignment(Argument* argument, size_t address) except -1:
    cdef size_t mask = argument.parameter.alignment_mask
    if address & mask:
        raise ValueError(
            f"{role_of(argument)} is at {address:#x}, which is not aligned to the {mask + 1} bytes that "
            f"{(<Kernel>argument.kernel).spelling(argument.index)} needs. Copy it, or start it at such a boundary.")
    return 0


cdef int pack_address(Argument* argument, size_t address, str what) except -1:
    """For an address or a handle, which an 8-byte integer can hold too."""
    if argument.parameter.size != sizeof(address) or argument.parameter.kind in (FLOAT64, RECORD, ARRAY):
        advice = "Check the order of the arguments."
        if argument.parameter.kind == RECORD:
            advice += " A struct is passed as a ctypes.Structure, a NumPy record or bytes."
        elif argument.parameter.kind == ARRAY:
            advice = "Pass an array. StridedMemoryView.from_buffer() gives a Buffer a shape and a dtype."
        raise mismatch(argument, what, advice)
    memcpy(argument.destination, &address, sizeof(address))
    return 0


cdef int pack_bytes(Argument* argument, const void* data, size_t size, str what) except -1:
    if argument.parameter.size != size:
        raise mismatch(argument, f"{what} of {size} bytes", f"That parameter has {argument.parameter.size} bytes.")
    memcpy(argument.destination, data, size)
    return 0
