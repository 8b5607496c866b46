"""Arguments that pass by value: Python, NumPy and ctypes numbers, structures and bytes."""

from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.stdint cimport int64_t, uint16_t
from libc.string cimport memcpy

from cuda.core._compiler.kernel cimport (
    BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INTEGER, POINTER, RECORD, UNKNOWN, WORD, Kind
)
from cuda.core._launch.packer cimport learn_types, mismatch, pack_address, pack_bytes, role_of

import sys


cdef extern from "_launch/launch.hpp" namespace "cuda_core" nogil:
    uint16_t narrow_float(double value, int fraction_bits)


cdef inline bint is_float(Kind kind) noexcept:
    return FLOAT16 <= kind <= FLOAT64


cdef inline bint is_opaque(Kind kind) noexcept:
    return kind == UNKNOWN or kind == RECORD


cdef object wrong_float(Argument* argument, str what):
    size = argument.parameter.size
    typed = f"np.float{8 * size}(x)" if size in (2, 4, 8) else "a structure"
    return mismatch(argument, what, f"Pass a typed value of {size} bytes, such as {typed}.")


cdef int pack_float(double value, Argument* argument) except -1:
    cdef Kind kind = argument.parameter.kind
    cdef float single = <float>value
    cdef uint16_t half
    if kind == FLOAT32:
        memcpy(argument.destination, &single, 4)
    elif kind == FLOAT16 or kind == BFLOAT16:
        half = narrow_float(value, 10 if kind == FLOAT16 else 7)
        memcpy(argument.destination, &half, 2)
    elif kind == FLOAT64 or (kind == UNKNOWN and argument.parameter.size == 8):
        memcpy(argument.destination, &value, 8)
    elif is_opaque(kind) and learn_types(argument):
        return pack_float(value, argument)
    elif is_opaque(kind):
        raise wrong_float(argument, f"the float {value}")
    else:
        raise mismatch(argument, f"the float {value}", "" if kind == POINTER else "Round it with int().")
    return 0


cdef int pack_int(object value, Argument* argument) except -1:
    cdef Kind kind = argument.parameter.kind
    cdef size_t size = argument.parameter.size
    cdef int overflow
    cdef int64_t bits = PyLong_AsLongLongAndOverflow(value, &overflow)
    if is_opaque(kind) and learn_types(argument):
        return pack_int(value, argument)
    if is_float(kind):
        return pack_float(value, argument)
    if kind == BOOL:
        argument.destination[0] = bits != 0
    elif not overflow and size == 8:
        memcpy(argument.destination, &bits, 8)
    elif not overflow and size in (1, 2, 4) and -(1LL << (8 * size - 1)) <= bits < 1LL << (8 * size):
        memcpy(argument.destination, &bits, size)  # Little-endian, as every CUDA host is.
    elif size not in (1, 2, 4, 8) and (size != 16 or kind == RECORD):
        raise mismatch(argument, "an integer", f"Pass a structure of {size} bytes.")
    else:
        try:
            wide = int.to_bytes(value, size, "little", signed=value < 0)
        except OverflowError:
            raise OverflowError(f"{role_of(argument)} is {value}, which does not fit in {8 * size} bits.") from None
        memcpy(argument.destination, <const char*>wide, size)
    return 0


cdef int copy_value(object value, Argument* argument) except -1:
    cdef Py_buffer view
    PyObject_GetBuffer(value, &view, PyBUF_SIMPLE)
    try:
        if <size_t>view.len == argument.parameter.size:
            memcpy(argument.destination, view.buf, view.len)
            return 0
        return pack_bytes(argument, view.buf, view.len, f"a {type(value).__name__}")
    finally:
        PyBuffer_Release(&view)


cdef class PythonNumber(Packer):
    """None, subclasses of int and float, and the handles of cuda-bindings."""

    cdef int pack(self, object value, Argument* argument) except -1:
        cdef double[2] parts
        if value is None:
            return pack_address(argument, 0, "None")
        if isinstance(value, float):
            return pack_float(value, argument)
        if not isinstance(value, complex):
            return pack_int(int(value), argument)
        if argument.parameter.size != sizeof(parts):
            raise mismatch(argument, "a complex number", "Pass np.complex64(z) for a pair of floats.")
        parts[0], parts[1] = value.real, value.imag
        return pack_bytes(argument, parts, sizeof(parts), "a complex number")


cdef class TypedNumber(Packer):
    """A NumPy or ctypes number, which is converted for a known type and passes its bits to an unknown one."""

    cdef Kind kind  # UNKNOWN for a floating-point type that no parameter can have.
    cdef size_t size
    cdef bint is_ctypes, is_raw_half

    def __cinit__(self, Kind kind, size_t size, bint is_ctypes, bint is_raw_half):
        self.kind, self.size, self.is_ctypes, self.is_raw_half = kind, size, is_ctypes, is_raw_half

    cdef int pack(self, object value, Argument* argument) except -1:
        cdef Kind kind = argument.parameter.kind
        if is_opaque(kind) and learn_types(argument):
            return self.pack(value, argument)
        if self.size == argument.parameter.size and (
            kind == self.kind
            or is_opaque(kind)
            or (self.kind == INTEGER and (kind == WORD or kind == POINTER))
            or self.is_raw_half  # NumPy has no bfloat16, so programs pass its bits as a uint16.
        ):
            return copy_value(value, argument)
        number = value.value if self.is_ctypes else value
        if self.kind == INTEGER or self.kind == BOOL:
            return pack_int(ord(number) if isinstance(number, bytes) else int(number), argument)
        if is_opaque(kind):
            raise wrong_float(argument, f"a {type(value).__name__}")
        return pack_float(float(number), argument)


cdef class Record(Packer):
    """Bytes that are copied as they are."""

    cdef bint may_be_address

    def __cinit__(self, bint may_be_address):
        self.may_be_address = may_be_address

    cdef int pack(self, object value, Argument* argument) except -1:
        if is_float(argument.parameter.kind) and hasattr(value, "_type_"):
            raise mismatch(argument, f"a {type(value).__name__}", "Check the order of the arguments.")
        if not self.may_be_address and argument.parameter.kind in (WORD, POINTER):
            learn_types(argument)
            if argument.parameter.kind == POINTER:
                raise mismatch(argument, f"a {type(value).__name__} in host memory", "Copy it to the device.")
        return copy_value(value, argument)


cdef dict NUMPY_FLOATS = {"float16": FLOAT16, "bfloat16": BFLOAT16, "float32": FLOAT32, "float64": FLOAT64}
cdef dict CTYPES_KINDS = {**dict.fromkeys("cbBhHiIlLqQ", INTEGER), "?": BOOL, "f": FLOAT32, "d": FLOAT64}


cdef Packer value_packer(type cls):
    """The packer for a type that passes by value, or None. A package that is not imported can have no such type."""
    numpy, ctypes = sys.modules.get("numpy"), sys.modules.get("ctypes")
    if numpy is not None and issubclass(cls, numpy.generic):
        dtype = numpy.dtype(cls)
        if dtype.kind in "iub":
            return TypedNumber(BOOL if dtype.kind == "b" else INTEGER, dtype.itemsize, False, dtype == "uint16")
        if "float" in dtype.name:
            return TypedNumber(NUMPY_FLOATS.get(dtype.name, UNKNOWN), dtype.itemsize, False, False)
        return Record(False) if dtype.kind in "cVmMS" else None
    if ctypes is not None and issubclass(cls, ctypes.Structure.__base__):
        code = cls._type_ if issubclass(cls, ctypes._SimpleCData) else None
        if code in CTYPES_KINDS:
            return TypedNumber(CTYPES_KINDS[code], ctypes.sizeof(cls), True, code == "H")
        return None if code in ("O", "z", "Z") else Record(not issubclass(cls, ctypes.Array))
    if issubclass(cls, (bytes, bytearray)):
        return Record(False)
    if issubclass(cls, (int, float, complex, type(None))) or (hasattr(cls, "getPtr") and hasattr(cls, "__int__")):
        return PythonNumber()
    return None
