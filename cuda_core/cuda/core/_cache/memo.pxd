cimport cython

from cuda.core._code.object_code cimport CodeFields


@cython.final
cdef class Memo:
    cdef CodeFields code
    cdef object headers
    cdef str log
    cdef tuple request


cdef tuple key_of(str source, options, target_type, name_expressions)
cdef Memo recall(tuple key)
