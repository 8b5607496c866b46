cimport cython


@cython.final
cdef class Memo:
    cdef object code, code_type, name, symbol_mapping
    cdef dict facts
    cdef object headers
    cdef str log
    cdef tuple request

    cdef object new_code(self)


cdef tuple key_of(str source, options, target_type, name_expressions)
cdef Memo recall(tuple key)
