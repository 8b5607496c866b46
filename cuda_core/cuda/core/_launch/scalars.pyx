"""Converting numbers to a parameter's type. A float may round, but nothing wraps, overflows or is reinterpreted."""

from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.math cimport isfinite
from libc.stdint cimport int64_t, uint16_t
from libc.string cimport memcpy

from cuda.core._arrays.dlpack cimport CODE_BFLOAT, CODE_BOOL, CODE_FLOAT, CODE_UINT, DLDataType, unpack_element
from cuda.core._code.kernel cimport Kernel
from cuda.core._code.plan cimport (
    ARRAY, BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INTEGER, POINTER, RECORD, UNKNOWN, UNKNOWN_RECORD, Kind,
    Parameter,
)
from cuda.core._launch.packer cimport mismatch, pack_bytes, role_of

from cuda.core._arrays.dtypes import dtype_of


cdef extern from "_launch/launch.hpp" namespace "cuda_core" nogil:
    uint16_t narrow_float(double value, int fraction_bits)


cdef object too_large(Argument* argument, object value, str advice):
    takes = (<Kernel>argument.kernel).spelling(argument.index)
    is_huge = isinstance(value, int) and value.bit_length() > 256
    shown = f"an integer of {value.bit_length()} bits" if is_huge else value
    return OverflowError(f"{role_of(argument)} is {shown}, but the kernel takes {takes}, {advice}")


cdef inline bint is_float8(Parameter* parameter) noexcept:
    return parameter.kind == RECORD and parameter.size == 1 and unpack_element(parameter.scalar).code > CODE_BOOL


cdef int pack_float(double value, Argument* argument) except -1:
    cdef Kind kind = argument.parameter.kind
    cdef size_t size = argument.parameter.size
    cdef float single = <float>value
    cdef uint16_t half
    cdef bint fits = True
    if kind == FLOAT32:
        memcpy(argument.destination, &single, 4)
        fits = isfinite(single)
    elif kind == FLOAT64 or (kind == UNKNOWN and size == 8):
        memcpy(argument.destination, &value, 8)
    elif kind == FLOAT16 or kind == BFLOAT16:
        half = narrow_float(value, 10 if kind == FLOAT16 else 7)
        memcpy(argument.destination, &half, 2)
        fits = half & 0x7FFF != (0x7C00 if kind == FLOAT16 else 0x7F80)
    elif is_float8(argument.parameter):
        float8 = dtype_of(argument.parameter.scalar).type(value)
        argument.destination[0] = int.from_bytes(float8.tobytes(), signed=True)
        fits = isfinite(float8)
        if not fits and value == value and float8 != value:  # Some of these types have no infinity.
            raise too_large(argument, value, "which cannot hold that. Clamp it to the type's range.")
    elif kind == RECORD:
        return pack_in_record(value, f"the float {value}", argument)
    elif kind == UNKNOWN or kind == UNKNOWN_RECORD:
        typed = f"np.float{8 * size}(x)" if size in (2, 4, 8) else "a structure"
        raise mismatch(argument, f"the float {value}", f"Pass a typed value of {size} bytes, such as {typed}.")
    else:
        raise mismatch(argument, f"the float {value}", way_to_pass(argument.parameter) or "Round it with int().")
    if not fits and isfinite(value):
        raise too_large(argument, value, "in which that is infinite. Pass a smaller value, or float('inf').")
    return 0


cdef int pack_int(object value, Argument* argument) except -1:
    cdef Parameter* parameter = argument.parameter
    cdef size_t size = parameter.size
    cdef int overflow
    cdef int64_t bits = PyLong_AsLongLongAndOverflow(value, &overflow), half
    if FLOAT16 <= parameter.kind <= FLOAT64 or is_float8(parameter):
        if overflow and value.bit_length() > 1023:
            raise too_large(argument, value, "in which that is infinite. Pass a smaller value, or float('inf').")
        return pack_float(value, argument)
    if parameter.kind == RECORD:
        return pack_in_record(value, f"the integer {value}" if not overflow else "an integer", argument)
    if parameter.kind == ARRAY:
        raise mismatch(argument, "an integer", way_to_pass(parameter))
    if parameter.kind == BOOL:
        if bits != 0 and bits != 1:
            raise too_large(argument, value, "which is 0 or 1. Pass bool(x).")
        argument.destination[0] = bits
        return 0
    if not overflow and size in (1, 2, 4, 8) and (bits >= 0 or parameter.sign <= 0):
        half = 1LL << (8 * size - 1) if size < 8 else 0
        if size == 8 or -half <= bits < (half if parameter.sign < 0 else 2 * half):
            memcpy(argument.destination, &bits, size)  # Little-endian, as every CUDA host is.
            return 0
    return pack_wide_int(value, argument)


cdef int pack_wide_int(object value, Argument* argument) except -1:
    """An integer that needs more than 63 bits, or that does not fit."""
    cdef Parameter* parameter = argument.parameter
    size = <object>parameter.size
    if size not in (1, 2, 4, 8) and (size != 16 or parameter.kind == UNKNOWN_RECORD):
        raise mismatch(argument, "an integer", f"Pass a structure of {size} bytes.")
    half = 1 << (8 * size - 1)
    low, high = 0 if parameter.sign > 0 else -half, (half if parameter.sign < 0 else 2 * half) - 1
    if not low <= value <= high:
        advice = f"which holds {low} to {high}."
        if -half <= value < 2 * half:
            typed = f"np.{'' if value < 0 else 'u'}int{8 * size}({value})"
            advice += f" To pass its bits, write {typed}." if size <= 8 else " To pass its bits, use int.to_bytes()."
        else:
            advice += " Pass a smaller value, or widen the parameter."
        raise too_large(argument, value, advice)
    wide = int.to_bytes(value, size, "little", signed=value < 0)
    memcpy(argument.destination, <const char*>wide, size)
    return 0


cdef int pack_complex(object value, Argument* argument) except -1:
    cdef Parameter* parameter = argument.parameter
    cdef double[2] parts
    cdef int code = unpack_element(parameter.scalar).code
    if parameter.kind == RECORD and parameter.lanes == 2 and (code == CODE_FLOAT or code == CODE_BFLOAT):
        return pack_parts((value.real, value.imag), "a complex number", argument)
    if parameter.kind != UNKNOWN and parameter.kind != UNKNOWN_RECORD:
        raise mismatch(argument, f"the complex number {value}", way_to_pass(parameter) or "Pass its .real.")
    if parameter.size != sizeof(parts):
        raise mismatch(argument, "a complex number", "Pass np.complex64(z) for a pair of floats.")
    parts[0], parts[1] = value.real, value.imag
    return pack_bytes(argument, parts, sizeof(parts), "a complex number")


cdef int pack_in_record(object value, str what, Argument* argument) except -1:
    """A real number for a struct, which must be complex or hold just one number."""
    if argument.parameter.is_complex or argument.parameter.lanes == 1:
        return pack_parts((value, 0) if argument.parameter.is_complex else (value,), what, argument)
    raise mismatch(argument, what, way_to_pass(argument.parameter))


cdef str way_to_pass(Parameter* parameter):
    if parameter.kind == RECORD and parameter.scalar:
        return f"Pass a tuple of {parameter.lanes} number{'' if parameter.lanes == 1 else 's'}."
    if parameter.kind in (RECORD, UNKNOWN_RECORD, UNKNOWN):
        return f"Pass a ctypes.Structure, a NumPy record or bytes, of {parameter.size} bytes."
    if parameter.kind == ARRAY:
        return "Pass an array."
    return "Pass an array, a Buffer or an address." if parameter.kind == POINTER else None


cdef int pack_number(object value, Argument* argument) except -1:
    """Any of Python's own numbers."""
    if isinstance(value, float):
        return pack_float(value, argument)
    if isinstance(value, complex):
        return pack_complex(value, argument)
    if isinstance(value, bool) and argument.parameter.kind == POINTER:
        raise mismatch(argument, f"the bool {value}", way_to_pass(argument.parameter))
    return pack_int(int(value), argument)


cdef int pack_parts(object values, str what, Argument* argument) except -1:
    """A sequence of numbers, one for each component of a vector, a complex type or a struct of one scalar type."""
    cdef Parameter* whole = argument.parameter
    cdef DLDataType scalar = unpack_element(whole.scalar)
    if whole.kind != RECORD or not whole.scalar or len(values) != whole.lanes:
        raise mismatch(argument, what, way_to_pass(whole) or "Pass one number.")
    cdef Parameter part = whole[0]
    cdef Argument inner = argument[0]
    part.kind, part.size, part.lanes, part.is_complex = kind_of(scalar), scalar.bits // 8, 1, False
    inner.parameter = &part
    for lane, value in enumerate(tuple(values)[:whole.lanes]):
        inner.destination = argument.destination + <size_t>lane * part.size
        number = value.item() if hasattr(value, "dtype") and getattr(value, "shape", None) == () else value
        if not isinstance(number, (int, float)):
            raise mismatch(argument, f"{what} that holds a {type(value).__name__}", way_to_pass(whole))
        pack_number(number, &inner)
    return 0


cdef Kind kind_of(DLDataType scalar) noexcept:
    if scalar.code == CODE_FLOAT:
        return FLOAT16 if scalar.bits == 16 else FLOAT32 if scalar.bits == 32 else FLOAT64
    if scalar.code <= CODE_UINT:
        return INTEGER
    return BFLOAT16 if scalar.code == CODE_BFLOAT else BOOL if scalar.code == CODE_BOOL else RECORD
