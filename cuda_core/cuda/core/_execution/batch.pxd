cimport cython
from libc.stdint cimport uint32_t
from libcpp cimport bool
from libcpp.atomic cimport atomic

cimport cuda_h as cu

from cuda.core._lifetime.handles cimport PendingWork, Ref, Resource, StreamRef, Submission


cdef extern from "_execution/batch.hpp" namespace "cuda_core" nogil:
    cdef cppclass BatchBox(PendingWork):
        BatchBox(StreamRef)
        atomic[bool] may_print
        cu.CUresult add_launch(
            Submission&, cu.CUlaunchConfig&, cu.CUkernel, Resource* library, char* bytes, size_t, void**, size_t count
        )
        cu.CUresult add_copy(Submission&, cu.CUdeviceptr target, cu.CUdeviceptr source, size_t)
        cu.CUresult add_fill(Submission&, cu.CUdeviceptr target, size_t, uint32_t pattern, uint32_t width)


@cython.final
cdef class Batch:
    cdef Ref[BatchBox] box
    cdef object stream
    cdef object __weakref__

    cdef int begin(self, Submission& work, const char* operation) except -1


cdef Batch new_batch(object stream, StreamRef box)
cdef bint may_wait_in_batch(Submission& work, size_t first, size_t second, const char* operation) except -1
