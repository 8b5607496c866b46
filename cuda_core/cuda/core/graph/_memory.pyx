"""Memory that graphs allocate as they run."""

from libc.stdint cimport uint64_t

cimport cuda_h as cu
from cuda_h cimport driver

from cuda.core._driver.handles cimport ON_STREAM, MemoryBox, MemoryRef, RelaxedCapture, Submission, drain_all
from cuda.core._driver.runtime cimport as_address, check
from cuda.core._execution.stream cimport as_stream
from cuda.core._memory.buffer cimport Buffer, as_size, wrap_buffer
from cuda.core.graph._store cimport keep
from cuda.core.graph.boxes cimport GraphAllocation

from cuda.core._execution.device import Device
from cuda.core._memory.resource import MemoryResource

cdef dict resources = {}


class GraphMemoryResource(MemoryResource):
    """Allocates while a graph is being built, so that each launch makes the allocation, at the same address.

    Closing or dropping a buffer during the capture adds the free at that point. A buffer that is still open at the end
    outlives each launch: close it before the next, or use `auto_free_on_launch`. There is one resource for each device.
    """

    def __new__(cls, device_id: int | Device) -> Self:
        resource = MemoryResource.__new__(cls)
        resource._device_id = Device(device_id).device_id
        return resources.setdefault((cls, resource._device_id), resource)

    def __init__(self, device_id: int | Device) -> None:
        pass

    def allocate(self, size: int, *, stream: IsStreamType) -> Buffer:
        """Add an allocation of `size` bytes to the graph that `stream` is capturing."""
        cdef size_t nbytes = as_size(size)
        cdef cu.CUdeviceptr address = 0
        cdef Submission work
        cdef MemoryRef memory
        check(work.begin(as_stream(stream)), "allocate")
        if not work.is_capturing:
            raise RuntimeError("A GraphMemoryResource allocates only on a stream that is capturing a graph.")
        if work.context.device != self._device_id:
            raise ValueError(f"This resource is on device {self._device_id}, but the stream on {work.context.device}.")
        if nbytes:
            check(driver.cuMemAllocAsync(&address, nbytes, work.handle), "allocate")
        memory.reset(new MemoryBox(address, nbytes, ON_STREAM, work.stream))
        memory.get().reachable_from.store(work.context.device)
        cdef Buffer buffer = wrap_buffer(Buffer, memory.get(), self)
        if nbytes:
            buffer.keeper = keep(new GraphAllocation(memory))
        return buffer

    def deallocate(self, ptr: DevicePointerType, size: int, *, stream: IsStreamType) -> None:
        """Free a graph's allocation that no `Buffer` owns, after the work on `stream`."""
        cdef Submission work
        check(work.begin(as_stream(stream)), "deallocate")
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
        return GraphMemoryResourceAttributes(self._device_id)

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


cdef uint64_t read_count(int device, cu.CUgraphMem_attribute name) except? 1:
    cdef uint64_t value
    check(driver.cuDeviceGetGraphMemAttribute(device, name, &value), "Reading graph memory use")
    return value


cdef int reset_count(int device, cu.CUgraphMem_attribute name, object value) except -1:
    cdef uint64_t zero = 0
    if value != 0:
        raise AttributeError(f"A high-water mark can only be reset to 0, not set to {value!r}.")
    return check(driver.cuDeviceSetGraphMemAttribute(device, name, &zero), "Resetting a high-water mark")


cdef class GraphMemoryResourceAttributes:
    """The memory of a device's graphs, in bytes."""

    cdef int device

    def __init__(self, device_id: int) -> None:
        self.device = device_id

    @property
    def reserved_mem_current(self) -> int:
        """What is set aside for graphs now."""
        return read_count(self.device, cu.CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT)

    @property
    def reserved_mem_high(self) -> int:
        """The most that has been set aside. Assign 0 to start again."""
        return read_count(self.device, cu.CU_GRAPH_MEM_ATTR_RESERVED_MEM_HIGH)

    @reserved_mem_high.setter
    def reserved_mem_high(self, value: int) -> None:
        reset_count(self.device, cu.CU_GRAPH_MEM_ATTR_RESERVED_MEM_HIGH, value)

    @property
    def used_mem_current(self) -> int:
        """What is mapped to graphs now."""
        return read_count(self.device, cu.CU_GRAPH_MEM_ATTR_USED_MEM_CURRENT)

    @property
    def used_mem_high(self) -> int:
        """The most that has been mapped. Assign 0 to start again."""
        return read_count(self.device, cu.CU_GRAPH_MEM_ATTR_USED_MEM_HIGH)

    @used_mem_high.setter
    def used_mem_high(self, value: int) -> None:
        reset_count(self.device, cu.CU_GRAPH_MEM_ATTR_USED_MEM_HIGH, value)

    def __repr__(self) -> str:
        names = ("reserved_mem_current", "reserved_mem_high", "used_mem_current", "used_mem_high")
        return f"{type(self).__name__}({', '.join([f'{name}={getattr(self, name)}' for name in names])})"
