# cython: binding=True
"""Memory resources that allocate at once, without a pool."""

cimport cuda_h as cu
from cuda_h cimport driver

from cuda.core._driver.runtime cimport as_address, check
from cuda.core._execution.context cimport current_device
from cuda.core._execution.stream cimport as_stream, sync_stream
from cuda.core._lifetime.handles cimport (
    AFTER_WORK, ContextRef, MemoryBox, MemoryRef, RelaxedScope, primary_context, release_before_waiting,
)
from cuda.core._lifetime.waiting cimport limit_backlog
from cuda.core._memory.buffer cimport Buffer, as_size, wrap_buffer
from cuda.core._memory.resource cimport MemoryResource
from cuda.core._memory.resources.release cimport Release, ReleaseCall

from cuda.core._execution.device import Device
from cuda.core._memory.resources.pressure import with_retry
from cuda.core._support.lazy import publish


cdef cu.CUresult free_host(unsigned long long address, size_t size) noexcept nogil:
    return driver.cuMemFreeHost(<void*>address)


cdef cu.CUresult free_device(unsigned long long address, size_t size) noexcept nogil:
    return driver.cuMemFree(address)


cdef ReleaseCall freer(bint on_host) noexcept:
    return free_host if on_host else free_device


cdef ContextRef context_for(object resource) except *:
    """The primary context to allocate in. Any other context could be destroyed, and would take the memory with it."""
    cdef ContextRef context
    cdef int device = current_device() if resource.is_host_accessible else resource.device_id
    check(primary_context(device, context), "allocate")
    return context


cdef Buffer allocate_now(object resource, size_t size, int device, bint on_host):
    cdef ContextRef context
    cdef RelaxedScope scope
    cdef cu.CUdeviceptr address = 0
    cdef MemoryRef box
    check(primary_context(device, context), "allocate")
    check(scope.enter(context), "allocate")
    if size and on_host:
        check(driver.cuMemHostAlloc(<void**>&address, size, cu.CU_MEMHOSTALLOC_PORTABLE), "allocate")
    elif size:
        check(driver.cuMemAlloc(&address, size), "allocate")
    box.reset(new MemoryBox(address, size, AFTER_WORK))
    if size:
        box.get().owner.reset(new Release(context, freer(on_host), address, size, True))
        box.get().reachable_from.store(device)
    return wrap_buffer(Buffer, box.get(), resource)


class SynchronousResource(MemoryResource):
    """Its buffers are ready on every stream, and are freed once the work that uses them is done."""

    def allocate(self, size: int, *, stream: IsStreamType | None = None) -> Buffer:
        """Allocate `size` bytes, ready at once. `stream` is not needed."""
        size = as_size(size)
        if stream is not None:
            as_stream(stream)
        limit_backlog()
        release_before_waiting()
        device, on_host = context_for(self).get().device, self.is_host_accessible
        return with_retry(lambda: allocate_now(self, size, device, on_host), size, device, on_host)

    def deallocate(self, ptr: DevicePointerType, size: int, *, stream: IsStreamType | None = None) -> None:
        """Free memory that no `Buffer` owns, after waiting for `stream`."""
        cdef RelaxedScope scope
        cdef size_t address = as_address(ptr, "ptr")
        if stream is not None:
            sync_stream(stream, "deallocate")
        if address:
            check(scope.enter(context_for(self)), "deallocate")
            check(freer(self.is_host_accessible)(address, 0), "deallocate")

    @property
    def is_device_accessible(self) -> bool:
        """True: kernels can use this memory."""
        return True

    @property
    def is_host_accessible(self) -> bool:
        """False: the CPU cannot use this memory."""
        return False


class LegacyPinnedMemoryResource(SynchronousResource):
    """Pinned host memory that the CPU and every device can use at once. Allocating and freeing it are slow."""

    @property
    def device_id(self) -> int:
        """-1: no device holds this memory."""
        return -1

    @property
    def is_host_accessible(self) -> bool:
        """True: the CPU can use this memory."""
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (), self.__dict__


class SynchronousMemoryResource(SynchronousResource):
    """Device memory for a device that has no pools."""

    def __init__(self, device_id: Device | int) -> None:
        self._device_id = Device(device_id).device_id

    @property
    def device_id(self) -> int:
        """The device that holds this memory."""
        return self._device_id


publish(LegacyPinnedMemoryResource)
