cimport cuda_h as cu
from cuda_h cimport driver

from cuda.core._driver.runtime cimport check
from cuda.core._execution.batch cimport BatchBox, may_wait_in_batch
from cuda.core._lifetime.handles cimport Submission
from cuda.core._lifetime.queueing cimport handle_of


cdef extern from "_memory/staging.hpp" namespace "cuda_core" nogil:
    const size_t least_staged_size


cdef bint stage(Submission& work, size_t target, size_t source, size_t size, const char* operation) except -1
cdef bint stage_box(
    Submission& work, size_t target, size_t source, const cu.CUDA_MEMCPY3D* box, const char* operation
) except -1
cdef bint stage_array(Submission& work, const cu.CUDA_MEMCPY3D* box, const char* operation) except -1
cdef int explain_refusal(cu.CUresult status, size_t address, size_t size, const char* operation) except -1


cdef inline int queue_copy(
    Submission& work, size_t target, size_t source, size_t size, bint may_be_pageable, const char* operation
) except -1:
    """Copy bytes in the order of a submission that has entered its context, by the quickest way."""
    if work.pending != NULL and size and may_wait_in_batch(work, target, source, operation):
        return check((<BatchBox*>work.pending).add_copy(work, target, source, size), "Sending a batch")
    if not size or (may_be_pageable and size >= least_staged_size and stage(work, target, source, size, operation)):
        return 0
    cdef cu.CUresult status = driver.cuMemcpyAsync(target, source, size, handle_of(work))
    if status != cu.CUDA_SUCCESS:
        explain_refusal(status, target, size, operation)
        explain_refusal(status, source, size, operation)
    return check(status, operation)
