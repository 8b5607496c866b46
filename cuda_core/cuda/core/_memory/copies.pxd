from libcpp.vector cimport vector

cimport cuda_h as cu


cdef cppclass Batch:
    vector[cu.CUdeviceptr] targets, sources
    vector[size_t] sizes
    vector[cu.CUmemcpyAttributes] attributes
    vector[size_t] starts  # For each entry of `attributes`, the first copy that it applies to.


cdef int add(Batch& batch, size_t target, size_t source, size_t size, object options, bint is_new) except -1
cdef bint submit(Batch& batch, cu.CUstream stream, bint is_capturing, const char* operation) except -1
