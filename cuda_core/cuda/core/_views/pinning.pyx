"""Pinning a host array where it is."""

from libcpp.vector cimport vector

cimport cuda_h as cu
from cuda_h cimport driver

from cuda.core._arrays.array cimport UNORDERED, Bytes
from cuda.core._arrays.dlpack cimport DEVICE_CPU
from cuda.core._arrays.readers cimport is_array
from cuda.core._driver.runtime cimport check
from cuda.core._execution.context cimport context_on
from cuda.core._lifetime.handles cimport (
    AFTER_WORK, ContextRef, MemoryBox, MemoryRef, PythonBox, RelaxedScope, any_capture, started_primary_contexts,
)
from cuda.core._views.view cimport StridedMemoryView

import contextlib
import time
from _thread import RLock

from cuda.core._driver.errors import CUDAError
from cuda.core._execution.device import Device
from cuda.core._support.lazy import numpy

PATIENCE_SECONDS = 5  # For another thread's capture to end.
cdef dict users = {}  # How many blocks have pinned each range, by its address and size.
cdef object lock = RLock()


@contextlib.contextmanager
def pinned(int device, array: Any) -> Iterator[Any]:
    """The body of `Device.pin`."""
    # The view keeps the array, and keeps NumPy from resizing it.
    cdef StridedMemoryView view = StridedMemoryView.from_any_interface(
        array if is_array(array) else numpy.asarray(memoryview(array)), UNORDERED)
    if view.device.kind != DEVICE_CPU:
        raise ValueError("Only an array in ordinary host memory can be pinned, and this one is the GPU's already.")
    cdef Bytes covered = view.covered()
    if not view.layout.volume:
        yield array
        return
    begin(device, covered.address, covered.size, view.read_only)
    try:
        yield array
    finally:
        end(device, covered.address, covered.size, view)


cdef int begin(int device, size_t address, size_t size, bint is_read_only) except -1:
    cdef RelaxedScope scope
    cdef unsigned flags = cu.CU_MEMHOSTREGISTER_PORTABLE | cu.CU_MEMHOSTREGISTER_DEVICEMAP
    cdef cu.CUresult status
    with lock:
        if (address, size) not in users:
            check(scope.enter(context_on(device, "Device.pin")), "Device.pin")
            status = driver.cuMemHostRegister(<void*>address, size, flags)
            if status != cu.CUDA_SUCCESS and is_read_only:  # Such as a file that is mapped for reading.
                status = driver.cuMemHostRegister(<void*>address, size, flags | cu.CU_MEMHOSTREGISTER_READ_ONLY)
            if status == cu.CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED:
                raise ValueError("Some of this array's memory is pinned already. Pin the whole once, and slice it.")
            check(status, "Device.pin")
        users[address, size] = users.get((address, size), 0) + 1
    return 0


cdef int end(int device, size_t address, size_t size, StridedMemoryView view) except -1:
    cdef vector[ContextRef] contexts = started_primary_contexts()
    cdef MemoryRef later
    try:
        wait_for_captures()
        for each in dict.fromkeys([device, *[context.get().device for context in contexts]]):
            Device(each).sync()
    finally:
        if any_capture():  # Nothing may wait for a device now, so the unpinning follows the work instead.
            later.reset(new MemoryBox(address, size, AFTER_WORK))
            later.get().owner.reset(new PythonBox(Unpinner(device, address, size, view)))
            for context in contexts:
                later.get().keep_for(context)
        else:
            unpin(device, address, size)
    return 0


cdef int wait_for_captures() except -1:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while any_capture():
        if time.monotonic() > deadline:
            raise CUDAError(
                "The end of a Device.pin block cannot wait for the GPU while a graph is being captured "
                "(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED). End the capture first.",
                <int>cu.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
            )
        time.sleep(0.001)
    return 0


cdef int unpin(int device, size_t address, size_t size) except -1:
    with lock:
        users[address, size] -= 1
        if not users[address, size]:
            del users[address, size]
            try:
                unregister(device, address)
            except CUDAError:  # The program cannot repeat this, and the memory is about to be reused.
                unregister(device, address)
                raise
    return 0


cdef int unregister(int device, size_t address) except -1:
    cdef RelaxedScope scope
    check(scope.enter(context_on(device, "Device.pin")), "Device.pin")
    if not any_capture():  # The wait before this may have been interrupted.
        check(driver.cuCtxSynchronize(), "Unpinning an array")
    return check(driver.cuMemHostUnregister(<void*>address), "Unpinning an array")


class Unpinner:
    def __init__(self, device: int, address: int, size: int, view: StridedMemoryView) -> None:
        self.pinned, self.view = (device, address, size), view

    def __del__(self) -> None:
        unpin(self.pinned[0], self.pinned[1], self.pinned[2])
