# cython: binding=True
"""Memory that graphs allocate as they run."""

from libc.stdint cimport uint64_t

cimport cuda_h as cu
from cuda_h cimport driver

from cuda.core._driver.attribute_rows cimport AttributeOwner, attribute_owner
from cuda.core._driver.runtime cimport as_address, check
from cuda.core._execution.stream cimport begin_on
from cuda.core._lifetime.handles cimport MemoryRef, RelaxedCapture, Submission, drain_all
from cuda.core._memory.buffer cimport Buffer, as_size, wrap_buffer
from cuda.core.graph._state cimport hold_box
from cuda.core.graph.boxes cimport GraphAllocation, GraphMemory

from cuda.core._execution.device import Device
from cuda.core._memory.resource import MemoryResource
from cuda.core._memory.resources.pool_settings import GraphMemoryResourceAttributes

cdef dict resources = {}


class GraphMemoryResource(MemoryResource):
    """Allocates while a graph is being built, so that each launch makes the allocation, at the same address.

    Closing or dropping a buffer during the capture adds the free at that point. A buffer that is still open at the end
    outlives each launch: close it before the next, or use `auto_free_on_launch`. There is one resource for each device.
    """

    def __new__(cls, device_id: int | Device) -> Self:
        if type(device_id) is int and (known := resources.get((cls, device_id))) is not None:
            return known
        device = Device(device_id)
        if not device.properties.memory_pools_supported:
            raise RuntimeError(f"{device} lacks memory_pools_supported, which a graph needs to allocate.")
        resource = MemoryResource.__new__(cls)
        resource._device_id = device.device_id
        resource._attributes = attribute_owner(
            GraphMemoryResourceAttributes, read_attribute, write_attribute, None, device.device_id)
        return resources.setdefault((cls, resource._device_id), resource)

    def __init__(self, device_id: int | Device) -> None:
        pass

    def allocate(self, size: int, *, stream: IsStreamType) -> Buffer:
        """Add an allocation of `size` bytes to the graph that `stream` is capturing."""
        cdef size_t nbytes = as_size(size)
        cdef cu.CUdeviceptr address = 0
        cdef Submission work
        cdef MemoryRef memory
        begin_on(work, stream, "allocate")
        if not work.is_capturing:
            raise RuntimeError("A GraphMemoryResource allocates only on a stream that is capturing a graph.")
        if work.context.device != self._device_id:
            raise ValueError(f"This resource is on device {self._device_id}, but the stream on {work.context.device}.")
        if nbytes:
            check(driver.cuMemAllocAsync(&address, nbytes, work.handle), "allocate")
        memory.reset(new GraphMemory(address, nbytes, work.stream))
        memory.get().reachable_from.store(work.context.device)
        cdef Buffer buffer = wrap_buffer(Buffer, memory.get(), self)
        if nbytes:
            buffer.owner_object = hold_box(new GraphAllocation(memory))
        return buffer

    def deallocate(self, ptr: DevicePointerType, size: int, *, stream: IsStreamType) -> None:
        """Free a graph's allocation that no `Buffer` owns, after the work on `stream`."""
        cdef Submission work
        begin_on(work, stream, "deallocate")
        check(driver.cuMemFreeAsync(as_address(ptr, "ptr"), work.handle), "deallocate")

    def trim(self) -> None:
        """Give back the memory that is reserved for graphs and that none is using."""
        cdef RelaxedCapture relaxed
        drain_all()
        relaxed.enter()
        check(driver.cuDeviceGraphMemTrim(self._device_id), "GraphMemoryResource.trim")

    def close(self) -> None:
        """Nothing: the memory belongs to the device."""

    @property
    def attributes(self) -> GraphMemoryResourceAttributes:
        """How much memory the device's graphs have."""
        return self._attributes

    @property
    def device_id(self) -> int:
        """The device that holds this memory."""
        return self._device_id

    @property
    def is_device_accessible(self) -> bool:
        """True: kernels can use this memory."""
        return True

    @property
    def is_host_accessible(self) -> bool:
        """False: the CPU cannot use this memory."""
        return False


cdef object read_attribute(AttributeOwner owner, int code):
    cdef uint64_t value
    check(driver.cuDeviceGetGraphMemAttribute(owner.device, <cu.CUgraphMem_attribute>code, &value), "attributes")
    return value


cdef int write_attribute(AttributeOwner owner, int code, object number) except -1:
    cdef uint64_t value = number
    return check(driver.cuDeviceSetGraphMemAttribute(owner.device, <cu.CUgraphMem_attribute>code, &value), "attributes")
