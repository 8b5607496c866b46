cdef class HostSpan:
    cdef Py_buffer view


cdef HostSpan host_span(object array, bint is_written)
