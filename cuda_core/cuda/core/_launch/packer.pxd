from cpython.object cimport PyObject

from cuda.core._code.plan cimport Parameter
from cuda.core._lifetime.handles cimport Submission


cdef struct Argument:  # One argument on its way to its parameter.
    Parameter* parameter
    char* destination
    size_t index
    PyObject* kernel
    Submission* work  # Without a stream for a graph node.


cdef class Packer:
    cdef int pack(self, object value, Argument* argument) except -1


cdef str role_of(Argument* argument)
cdef object mismatch(Argument* argument, str what, str advice)
cdef object refusal(type error, Argument* argument, str what, str advice)
cdef int check_alignment(Argument* argument, size_t address) except -1
cdef int pack_address(Argument* argument, size_t address, str what) except -1
cdef int pack_bytes(Argument* argument, const void* data, size_t size, str what) except -1
