"""What every resource does when memory runs out."""

cimport cuda_h as cu
from cuda_h cimport driver

from cuda.core._driver.runtime cimport check, skip_driver_log
from cuda.core._execution.context cimport context_on
from cuda.core._lifetime.handles cimport RelaxedCapture, RelaxedScope, any_capture, reclaim
from cuda.core._memory.resource cimport LARGEST_SIZE

import gc
import os

from cuda.core._driver.errors import CUDAOutOfMemoryError
from cuda.core._execution.device import Device

cdef object HOST_MEMORY = host_memory()[1]


def with_retry(attempt: Callable[[], Any], size: int, device_id: int, on_host: bool = False) -> Any:
    """Call `attempt`, which allocates `size` bytes. If memory runs out, release what can be and call it once more."""
    # The driver rounds sizes up, which near 2**64 would wrap around. And asked for more virtual host memory
    # than there is, it does not return.
    if size <= (HOST_MEMORY if on_host else LARGEST_SIZE):
        try:
            return attempt()
        except CUDAOutOfMemoryError:
            if on_host or size <= device_memory(device_id)[1]:  # Otherwise, waiting for the GPU cannot help.
                release_unused_memory(device_id)
        try:
            return attempt()
        except CUDAOutOfMemoryError:
            skip_driver_log()
    free, total = host_memory() if on_host else device_memory(device_id)
    advice = "Close other buffers, or ask for less."
    if size <= free:
        advice = "The free memory may be fragmented, or a limit such as the pool's max_size has been reached."
    raise CUDAOutOfMemoryError(
        f"Cannot allocate {amount(size)} on {'the host' if on_host else f'device {device_id}'}, which has "
        f"{amount(free)} free of {amount(total)} (CUDA_ERROR_OUT_OF_MEMORY). {advice}",
        <int>cu.CUDA_ERROR_OUT_OF_MEMORY,
    )


cdef int release_unused_memory(int device) except -1:
    cdef cu.CUmemoryPool pool
    cdef RelaxedCapture relaxed
    gc.collect()
    for _ in range(2):  # Waiting lets more be released, and those frees must finish in turn.
        reclaim()
        if not any_capture(device):
            Device(device).sync()
    relaxed.enter()
    if driver.cuDeviceGetMemPool(&pool, device) == cu.CUDA_SUCCESS:
        driver.cuMemPoolTrimTo(pool, 0)
        driver.cuDeviceGraphMemTrim(device)
    return 0


cdef tuple device_memory(int device):
    cdef size_t free, total
    cdef RelaxedScope scope
    check(scope.enter(context_on(device, "allocate")), "allocate")
    check(driver.cuMemGetInfo(&free, &total), "allocate")
    return free, total


cdef tuple host_memory():
    page = os.sysconf("SC_PAGE_SIZE")
    return os.sysconf("SC_AVPHYS_PAGES") * page, os.sysconf("SC_PHYS_PAGES") * page


cdef str amount(object size):
    if size < 1 << 20:
        return f"{size} bytes"
    return f"{size} bytes ({size / 2**20:.1f} MiB)" if size < 1 << 30 else f"{size} bytes ({size / 2**30:.1f} GiB)"
