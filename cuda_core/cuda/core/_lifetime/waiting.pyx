"""Waiting for the GPU, and releasing what the finished work had kept."""

from cpython.exc cimport PyErr_CheckSignals

cimport cuda_h as cu
from cuda_h cimport driver

from cuda.core._driver.runtime cimport check
from cuda.core._lifetime cimport handles

from cuda.core._driver.errors import CUDAError
from cuda.core._driver.runtime import driver_version


cdef extern from "_lifetime/wait.hpp" namespace "cuda_core" nogil:
    cdef cppclass Wait:
        cu.CUresult resume(StreamBox*)
        cu.CUresult resume(EventBox*)
        cu.CUresult resume(ContextBox*)
        cu.CUresult resume(Submission*)


cdef int wait_for(Waitable* target, const char* operation) except -1:
    """Block until `target` is done, and raise `IndexError` if a kernel that it waited for has gone out of bounds."""
    try:
        wait_quietly(target, operation)
    except CUDAError:
        handles.raise_fault(target[0])  # It may be why the context has failed.
        raise
    return handles.raise_fault(target[0])


cdef int wait_quietly(Waitable* target, const char* operation) except -1:
    """Block until `target` is done, running Python's signal handlers meanwhile."""
    cdef Wait wait
    cdef cu.CUresult status
    while (status := wait.resume(target)) == cu.CUDA_ERROR_NOT_READY:
        PyErr_CheckSignals()
    check(status, operation)
    handles.drain_all()
    handles.release_if_idle()
    return 0


cdef int wait_for_turn(Submission& work, const char* operation) except -1:
    """Handle signals and wait for the stream, in the middle of an operation that has nothing queued there itself."""
    cdef handles.KeptContext kept
    kept.begin()
    try:
        PyErr_CheckSignals()
        return wait_for(work.stream.get(), operation)
    except BaseException:
        work.abandon()  # A signal handler may have destroyed the stream.
        raise


cdef int limit_backlog() except -1:
    """Wait while too much memory is kept for queued work. Without this, a loop that never syncs would fill the GPU."""
    cdef handles.KeptContext kept
    cdef handles.EventRef event = handles.excess_backlog()
    while event.get() != NULL and not handles.any_capture():
        kept.begin()
        wait_quietly(event.get(), "Waiting for earlier work")
        event = handles.excess_backlog()
    return 0


def report_faults_at_exit() -> None:
    """Print the bounds errors that no wait has raised. Kernels that are still running get a few seconds."""
    import sys
    import time

    cdef handles.ContextRef context
    deadline = time.monotonic() + 5
    if not handles.may_call_driver():
        return
    for device in handles.devices_with_faults():
        if handles.primary_context(device, context) == cu.CUDA_SUCCESS and not handles.any_capture(device):
            wait_until(context, lambda: time.monotonic() > deadline)
    while True:
        try:
            handles.raise_any_fault()
            return
        except IndexError as error:
            print(f"cuda.core: nothing waited for a kernel that failed.\nIndexError: {error}", file=sys.stderr)


cdef int wait_until(handles.ContextRef context, is_late) except -1:
    cdef handles.RelaxedScope scope
    cdef Wait wait
    if scope.enter(context) == cu.CUDA_SUCCESS and driver_version() < 12050:
        driver.cuCtxSynchronize()
        return 0
    while wait.resume(context.get()) == cu.CUDA_ERROR_NOT_READY and not is_late():
        PyErr_CheckSignals()
    return 0


def reclaim() -> None:
    """Release whatever was put off or cached, as far as queued work allows."""
    handles.reclaim()
