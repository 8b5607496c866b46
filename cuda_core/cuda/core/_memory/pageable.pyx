"""Which copies go through the pinned ring of staging.hpp."""

from libcpp cimport bool

from cuda.core._driver.runtime cimport skip_driver_log
from cuda.core._lifetime.handles cimport ContextScope, Placement, locate
from cuda.core._lifetime.waiting cimport wait_for_turn

from cuda.core._driver.errors import CUDAError
from cuda.core._support.lazy import LazyModule

_cpus = LazyModule("cuda.core._support.cpus")


cdef extern from "_memory/staging.hpp" namespace "cuda_core" nogil:
    cdef cppclass StagedCopy:
        char* host
        size_t size, row_bytes, rows, copied
        bool is_upload
        cu.CUdeviceptr address
        cu.CUarray array
        void take_shape(const cu.CUDA_MEMCPY3D&)
        bool wants_ring()
        bool find_ring(int device)
        cu.CUresult resume(cu.CUstream, int cpus)


cdef bint find_ends(StagedCopy& copy, size_t target, size_t source, const char* operation) except -1:
    """Set the ends of `copy`, and return whether one is pageable memory and the other on a device."""
    cdef Placement to, start
    check(locate(target, to), operation)
    check(locate(source, start), operation)
    copy.is_upload = start.is_host
    copy.host, copy.address = <char*>(source if start.is_host else target), target if start.is_host else source
    return to.is_host != start.is_host and not (to.is_known and start.is_known)


cdef int explain_refusal(cu.CUresult status, size_t address, size_t size, const char* operation) except -1:
    """Raise if a copy has failed because these bytes, which are one of its ends, are only partly pinned."""
    cdef Placement first, last
    if status != cu.CUDA_ERROR_INVALID_VALUE or locate(address, first) or locate(address + size - 1, last):
        return 0
    if first.is_host and last.is_host and first.is_known != last.is_known:
        skip_driver_log()
        raise CUDAError(
            f"{operation.decode()}: only a part of the host array is pinned, which the driver cannot copy "
            "(CUDA_ERROR_INVALID_VALUE). Pin the whole array, or copy the parts one by one.", <int>status)
    return 0


cdef bint stage(Submission& work, size_t target, size_t source, size_t size, const char* operation) except -1:
    """Make the copy now if it is between pageable memory and a device. Returns whether that was done."""
    cdef StagedCopy copy
    copy.size = size
    return find_ends(copy, target, source, operation) and run(work, copy, operation)


cdef bint stage_box(
    Submission& work, size_t target, size_t source, const cu.CUDA_MEMCPY3D* box, const char* operation
) except -1:
    """The same for a copy of any size that has gaps between its rows or planes."""
    cdef StagedCopy copy
    if box.WidthInBytes * box.Height * box.Depth < least_staged_size or not find_ends(copy, target, source, operation):
        return False
    copy.take_shape(box[0])
    return run(work, copy, operation)


cdef bint stage_array(Submission& work, const cu.CUDA_MEMCPY3D* box, const char* operation) except -1:
    """The same for a copy between contiguous memory and the whole of a `CUarray`."""
    cdef Placement placement
    cdef StagedCopy copy
    copy.is_upload, copy.array = box.dstArray != NULL, box.dstArray if box.dstArray != NULL else box.srcArray
    copy.host = <char*>(box.srcHost if copy.is_upload else box.dstHost)
    copy.row_bytes, copy.rows, copy.size = box.WidthInBytes, box.Height, box.WidthInBytes * box.Height * box.Depth
    if copy.size < least_staged_size:
        return False
    check(locate(<cu.CUdeviceptr>copy.host, placement), operation)
    return not placement.is_known and run(work, copy, operation)


cdef bint run(Submission& work, StagedCopy& copy, const char* operation) except -1:
    cdef cu.CUresult status = cu.CUDA_ERROR_NOT_READY
    cdef ContextScope scope
    if work.is_capturing:
        return False
    cdef int cpus = _cpus.usable_cpus() if copy.wants_ring() else 0
    cdef bint has_ring = cpus >= 2 and copy.find_ring(work.context.device)
    if cpus >= 2 and not has_ring:
        skip_driver_log()
    check(scope.enter(work.stream.get().context), operation)  # Again, as counting the cores ran Python code.
    while status == cu.CUDA_ERROR_NOT_READY:
        # Earlier work may still use the array, and nobody should hold the ring while it runs.
        # Without a ring the driver would wait for that work itself, where Ctrl-C is ignored.
        wait_for_turn(work, operation)
        if not has_ring:
            return False
        status = copy.resume(work.handle, cpus)
    if status == cu.CUDA_ERROR_TIMEOUT:
        return False  # The driver copies the whole again.
    check(status, operation)
    return True
