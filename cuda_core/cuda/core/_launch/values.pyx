"""The types of argument that pass by value: Python, NumPy and ctypes numbers, tuples, structures and bytes."""

from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from libc.string cimport memcpy

from cuda.core._code.kernel cimport Kernel
from cuda.core._code.plan cimport (
    ARRAY, BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INTEGER, POINTER, RECORD, UNKNOWN, UNKNOWN_RECORD, WORD, Kind,
)
from cuda.core._launch.packer cimport mismatch, pack_address, pack_bytes
from cuda.core._launch.scalars cimport pack_number, pack_parts

import sys

from cuda.core._support.lazy import LazyModule, numpy

_records = LazyModule("cuda.core._launch.records")

# Sets of kinds of parameter, as bits.
cdef unsigned UNTYPED = 1 << UNKNOWN | 1 << UNKNOWN_RECORD
cdef unsigned INTEGERS = 1 << INTEGER | 1 << WORD
cdef unsigned HALVES = 1 << FLOAT16 | 1 << BFLOAT16
cdef unsigned STRUCTS = UNTYPED | HALVES | 1 << RECORD | 1 << ARRAY | 1 << WORD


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


cdef str record_difference(object record, Argument* argument):
    """How a dtype or a ctypes type of the right size is known to differ from the parameter or its pointee, or None."""
    cdef Kernel kernel = <Kernel>argument.kernel
    key = argument.index, record
    if kernel.plan.signature is None or key in kernel.plan.fitting_records:
        return None
    difference = _records.difference(record, kernel.plan.signature.parameters[argument.index])
    if difference is None:
        if len(kernel.plan.fitting_records) >= 256:
            kernel.plan.fitting_records.clear()
        kernel.plan.fitting_records.add(key)
    return difference


cdef class PythonValue(Packer):
    """None, tuples, lists, subclasses of Python's numbers, and the handles of cuda-bindings."""

    cdef int pack(self, object value, Argument* argument) except -1:
        if isinstance(value, (tuple, list)):
            return pack_parts(value, f"a {type(value).__name__} of {len(value)}", argument)
        if value is not None:
            return pack_number(value, argument)
        if argument.parameter.kind == INTEGER:
            raise mismatch(argument, "None", "Pass a number.")
        return pack_address(argument, 0, "None")


cdef class TypedNumber(Packer):
    """A NumPy or ctypes number. It passes its bits to the kinds in `same`, and is converted for the others."""

    cdef unsigned same
    cdef size_t size
    cdef object convert

    def __cinit__(self, unsigned same, size_t size, convert):
        self.same, self.size, self.convert = same | UNTYPED, size, convert

    cdef int pack(self, object value, Argument* argument) except -1:
        cdef Kind kind = argument.parameter.kind
        cdef size_t size = argument.parameter.size
        if self.size == size and self.same & 1 << kind:
            return copy_value(value, argument)
        number = self.convert(value)
        if kind == POINTER:
            raise mismatch(argument, f"a {type(value).__name__}", "Pass an array, a Buffer or a 64-bit address.")
        if UNTYPED & 1 << kind and not isinstance(number, int):
            typed = f"np.float{8 * size}(x)" if size in (2, 4, 8) else "a structure"
            raise mismatch(argument, f"a {type(value).__name__}", f"Pass a typed value of {size} bytes, like {typed}.")
        return pack_number(number, argument)


cdef class Bits(Packer):
    """A value that is no number, and is copied as it is into the `kinds` of parameter that it can stand for."""

    cdef unsigned kinds
    cdef bint has_fields, is_numpy

    def __cinit__(self, unsigned kinds, bint has_fields=False, bint is_numpy=False):
        self.kinds, self.has_fields, self.is_numpy = kinds, has_fields, is_numpy

    cdef int pack(self, object value, Argument* argument) except -1:
        if not self.kinds & 1 << argument.parameter.kind:
            advice = "Check the order of the arguments, or pass bytes(x) to reinterpret it."
            if argument.parameter.kind == POINTER:
                raise mismatch(argument, f"a {type(value).__name__} in host memory", "Copy it to the device.")
            raise mismatch(argument, f"a {type(value).__name__}", advice)
        copy_value(value, argument)
        if self.has_fields and argument.parameter.kind == RECORD:
            record = value.dtype if self.is_numpy else type(value)
            if (difference := record_difference(record, argument)) is not None:
                advice = f"{difference} Give it the members of that type, or pass bytes(x) to reinterpret it."
                raise mismatch(argument, f"a {type(value).__name__}", advice)
        return 0


cdef unsigned integer_kinds(size_t size, bint is_unsigned) noexcept:
    """NumPy has no bfloat16, so programs pass the bits of a 16-bit float as a uint16."""
    return INTEGERS | 1 << POINTER | (HALVES if size == 2 and is_unsigned else 0)


cdef dict SAME_KIND = {"float16": FLOAT16, "bfloat16": BFLOAT16, "float32": FLOAT32, "float64": FLOAT64, "bool": BOOL}
cdef dict CTYPES_NAMES = {"f": "float32", "d": "float64", "g": "longdouble", "?": "bool"}


cdef Packer numpy_packer(dtype):
    if dtype.kind in "iu":
        return TypedNumber(integer_kinds(dtype.itemsize, dtype.kind == "u"), dtype.itemsize, int)
    if "float" in dtype.name or dtype.kind in "bfc":
        convert = {"b": bool, "c": complex}.get(dtype.kind, float if dtype.itemsize <= 8 else long_float)
        return TypedNumber(1 << SAME_KIND.get(dtype.name, UNKNOWN), dtype.itemsize, convert)
    if dtype.kind in "mM":
        return Bits(UNTYPED | INTEGERS)
    return Bits(~(1U << POINTER)) if dtype.kind == "S" else Bits(STRUCTS, True, True) if dtype.kind == "V" else None


def long_float(number: Any) -> object:
    """What is too large for a Python float stays finite, as an integer, so that it is refused."""
    return int(number) if numpy.isfinite(number) and abs(number) > sys.float_info.max else float(number)


def ctypes_value(number: Any) -> object:
    return ord(number.value) if isinstance(number.value, (bytes, str)) else number.value


cdef Packer ctypes_packer(type cls, ctypes):
    if issubclass(cls, (ctypes.Structure, ctypes.Union, ctypes.Array)):
        return Bits(STRUCTS, True)
    code = cls._type_ if issubclass(cls, ctypes._SimpleCData) else "P"
    if getattr(cls, "__ctype_be__", None) is cls and ctypes.sizeof(cls) > 1:
        return TypedNumber(0, 0, ctypes_value)
    if code in "cubBhHiIlLqQ":
        return TypedNumber(integer_kinds(ctypes.sizeof(cls), code == "H"), ctypes.sizeof(cls), ctypes_value)
    if code in CTYPES_NAMES:
        return TypedNumber(1 << SAME_KIND.get(CTYPES_NAMES[code], UNKNOWN), ctypes.sizeof(cls), ctypes_value)
    return Bits(UNTYPED | INTEGERS | 1 << POINTER) if code == "P" else None


cdef Packer value_packer(type cls):
    """The packer for a type that passes by value, or None. A package that is not imported can have no such type."""
    if "numpy" in sys.modules and issubclass(cls, numpy.generic):
        return numpy_packer(numpy.dtype(cls))
    if (ctypes := sys.modules.get("ctypes")) is not None and issubclass(cls, ctypes.Structure.__base__):
        return ctypes_packer(cls, ctypes)
    if issubclass(cls, (bytes, bytearray)):
        return Bits(~(1U << POINTER))
    is_handle = hasattr(cls, "getPtr") and hasattr(cls, "__int__")
    return PythonValue() if is_handle or issubclass(cls, (int, float, complex, tuple, list, type(None))) else None
