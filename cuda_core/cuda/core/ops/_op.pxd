cimport cython

from cuda.core._code.kernel cimport Kernel
from cuda.core._launch.config cimport LaunchConfig


@cython.final
cdef class Operand:
    cdef readonly tuple shape  # type: tuple[int, ...]
    """The extent of each axis. Under `torch.compile` they may be symbolic."""
    cdef readonly object dtype  # type: numpy.dtype[Any]
    """A NumPy dtype, whichever library the array is from."""
    cdef readonly object _value  # The library's array, if the operator is running and not just being traced.
    cdef readonly object _name  # Of its parameter, or None for one that the operator has made.
    cdef readonly int _index  # Its place among the inputs, or among the arrays that were made.
    cdef readonly bint _is_writable
    cdef object call  # Tells one call's operands from another's.
    cdef bint is_known_dense
    cdef object dense  # A contiguous copy of a read-only `_value`.


cdef class Op:
    cdef object call
    cdef readonly list _inputs, _made

    cdef Operand add_input(self, str name, value, shape, dtype, bint is_writable)
    cdef Operand make(self, shape, dtype, bint is_zeroed)
    cdef object allocate(self, Operand array, bint is_zeroed)
    cdef int queue(self, LaunchConfig config, Kernel kernel, tuple arguments) except -1
    cdef int check_arguments(self, Kernel kernel, tuple arguments) except -1
    cdef bint skips_launches(self) noexcept
