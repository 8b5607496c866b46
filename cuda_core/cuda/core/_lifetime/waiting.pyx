"""Waiting for the GPU, and releasing what the finished work had kept."""

from cpython.exc cimport PyErr_CheckSignals

cimport cuda_h as cu

from cuda.core._driver.runtime cimport check
from cuda.core._lifetime cimport handles


cdef extern from "_lifetime/wait.hpp" namespace "cuda_core" nogil:
    cdef cppclass Wait:
        cu.CUresult resume(StreamBox*)
        cu.CUresult resume(EventBox*)
        cu.CUresult resume(ContextBox*)


cdef int wait_for(Waitable* target, const char* operation) except -1:
    """Block until `target` is done, running Python's signal handlers meanwhile."""
    cdef Wait wait
    cdef cu.CUresult status
    while (status := wait.resume(target)) == cu.CUDA_ERROR_NOT_READY:
        PyErr_CheckSignals()
    check(status, operation)
    handles.drain_all()
    handles.release_if_idle()
    return 0


cdef int limit_backlog() except -1:
    """Wait while too much memory is kept for queued work. Without this, a loop that never syncs would fill the GPU."""
    cdef handles.EventRef event = handles.excess_backlog()
    while event.get() != NULL and not handles.any_capture():
        wait_for(event.get(), "Waiting for earlier work")
        event = handles.excess_backlog()
    return 0


def reclaim() -> None:
    """Release whatever was put off or cached, as far as queued work allows."""
    handles.reclaim()
