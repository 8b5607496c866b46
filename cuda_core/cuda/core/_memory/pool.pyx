"""Memory resources over the driver's stream-ordered pools."""

from libc.stdint cimport UINT64_MAX, uint64_t

cimport cuda_h as cu
from cuda_h cimport driver

from cuda.core._driver.handles cimport MemoryRef, RelaxedCapture, Submission, allocate
from cuda.core._driver.runtime cimport as_address, binding, check
from cuda.core._execution.stream cimport as_stream
from cuda.core._memory.buffer cimport Buffer, as_size, wrap_buffer

from cuda.core._execution.device import Device


cdef class PoolResource(MemoryResource):
    """Allocates from a pool, in stream order."""

    cdef PoolRef pin(self) except *:
        cdef PoolRef box = self.slot.pin()
        if box.get() == NULL:
            raise RuntimeError(f"This {type(self).__name__} has been closed, and cannot be used any more.")
        return box

    def allocate(self, size: int, *, stream: Stream | GraphBuilder) -> Buffer:
        """Allocate `size` bytes, ready for work queued on `stream` from now on."""
        cdef PoolRef pool = self.pin()
        cdef size_t nbytes = as_size(size)
        cdef Submission work
        cdef MemoryRef memory
        check(work.begin(as_stream(stream)), "allocate")
        if work.is_capturing:
            raise RuntimeError("A pool cannot allocate on a capturing stream: use a GraphMemoryResource.")
        check(allocate(pool, nbytes, work.stream, memory), "allocate")
        return wrap_buffer(Buffer, memory.get(), self)

    def deallocate(self, ptr: DevicePointerType, size: int, *, stream: Stream | GraphBuilder) -> None:
        """Free memory that no `Buffer` owns, after the work queued on `stream`."""
        cdef Submission work
        check(work.begin(as_stream(stream)), "deallocate")
        check(driver.cuMemFreeAsync(as_address(ptr, "ptr"), work.handle), "deallocate")

    @property
    def handle(self) -> CUmemoryPool:
        """The driver's handle, which is null once closed."""
        cdef PoolRef box = self.slot.pin()
        return binding("CUmemoryPool", 0 if box.get() == NULL else <size_t>box.get().handle)


cdef class DeviceMemoryResource(PoolResource):
    """Device memory from the device's current pool."""

    def __init__(self, device_id: Device | int) -> None:
        cdef cu.CUmemoryPool handle
        cdef uint64_t threshold
        cdef RelaxedCapture relaxed
        cdef const char* operation = "DeviceMemoryResource"
        self.device = Device(device_id).device_id
        relaxed.enter()
        check(driver.cuDeviceGetMemPool(&handle, self.device), operation)
        # With the driver's threshold of 0, the pool gives all its free memory back at every sync.
        check(driver.cuMemPoolGetAttribute(handle, cu.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold), operation)
        if threshold == 0:
            threshold = UINT64_MAX
            check(driver.cuMemPoolSetAttribute(handle, cu.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold), operation)
        self.slot.reset(new PoolBox(handle, self.device, False))
        self.pin().get().caches_blocks = True

    @property
    def device_id(self) -> int:
        """The device that holds this memory."""
        return self.device

    @property
    def is_device_accessible(self) -> bool:
        """True: kernels can use this memory."""
        return True

    @property
    def is_host_accessible(self) -> bool:
        """False: the CPU cannot use this memory."""
        return False


def default_resource(device: Device) -> MemoryResource:
    return DeviceMemoryResource(device)
