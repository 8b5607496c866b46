cimport cuda_h as cu

from cuda.core._lifetime.handles cimport Submission

cdef struct Span:  # The bytes at one end of a copy.
    cu.CUdeviceptr address
    size_t size
    bint is_pageable  # The caller may touch it as soon as the copy returns.


cdef class HintedCopier:
    cdef bint copy(self, Submission& work, Span* target, Span* source, object options, const char* operation) except -1


cdef class HostSpan:
    cdef Py_buffer view


cdef HostSpan host_span(object array, bint is_written)
