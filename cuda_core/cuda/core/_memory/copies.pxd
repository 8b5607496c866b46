from libcpp.vector cimport vector

cimport cuda_h as cu

from cuda.core._lifetime.handles cimport Submission
from cuda.core._memory.host_span cimport Span


cdef cppclass CopyList:
    vector[cu.CUdeviceptr] targets, sources
    vector[size_t] sizes
    vector[cu.CUmemcpyAttributes] attributes
    vector[size_t] starts  # For each entry of `attributes`, the first copy that it applies to.
    cu.CUmemcpyAttributes latest
    bint is_changed  # `latest` is not in `attributes` yet.


cdef cu.CUmemcpyAttributes attributes_of(object options) except *
cdef int add(
    CopyList& batch, Submission& work, Span* target, Span* source, object options, bint is_new, const char* operation
) except -1
cdef bint submit(CopyList& batch, cu.CUstream stream, bint is_capturing, const char* operation) except -1
