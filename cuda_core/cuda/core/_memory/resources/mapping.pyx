"""The three parts of virtual memory, which each release themselves, and the buffer made of them."""

from libc.string cimport memset

cimport cuda_h as cu
from cuda_h cimport driver

from cuda.core._driver.runtime cimport as_address, check
from cuda.core._execution.stream cimport as_stream, sync_stream
from cuda.core._lifetime.handles cimport (
    AFTER_WORK, ContextRef, MemoryBox, MemoryRef, PythonBox, Ref, RelaxedScope, StreamRef, default_stream, drain_all,
    may_call_driver, primary_context,
)
from cuda.core._lifetime.waiting cimport wait_quietly
from cuda.core._memory.buffer cimport Buffer, as_size, wrap_buffer
from cuda.core._memory.location_struct cimport location_struct
from cuda.core._memory.resources.release cimport Release, ReleaseCall

cdef const char* OPERATION = "VirtualMemoryResource"
HANDLE_TYPES = {
    None: cu.CU_MEM_HANDLE_TYPE_NONE,
    "posix_fd": cu.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
    "win32_kmt": cu.CU_MEM_HANDLE_TYPE_WIN32_KMT,
    "fabric": cu.CU_MEM_HANDLE_TYPE_FABRIC,
}


cdef cu.CUresult free_addresses(unsigned long long address, size_t size) noexcept nogil:
    return driver.cuMemAddressFree(address, size)


cdef cu.CUresult release_physical(unsigned long long handle, size_t size) noexcept nogil:
    return driver.cuMemRelease(handle)


cdef cu.CUresult unmap(unsigned long long address, size_t size) noexcept nogil:
    return driver.cuMemUnmap(address, size)


cdef class Part:
    """Something that the driver made for us, which `box` releases once nothing uses it."""

    cdef Ref[Release] box
    cdef ContextRef context
    cdef readonly unsigned long long handle
    cdef readonly size_t size

    cdef int enter(self, int device, RelaxedScope& scope) except -1:
        check(primary_context(device, self.context), OPERATION)
        return check(scope.enter(self.context), OPERATION)

    cdef void own(self, ReleaseCall call, size_t size) noexcept:
        self.size = size
        self.box.reset(new Release(self.context, call, self.handle, size, False))


cdef class Reservation(Part):
    """A range of addresses, which starts at `handle`."""

    def __init__(self, device_id: int, size: int, alignment: int, hint: int) -> None:
        cdef RelaxedScope scope
        self.enter(device_id, scope)
        check(driver.cuMemAddressReserve(&self.handle, size, alignment, hint, 0), "Reserving virtual addresses")
        self.own(free_addresses, size)


cdef cu.CUmemAllocationProp properties_of(tuple location, object handle_type, bint for_rdma) except *:
    cdef cu.CUmemAllocationProp properties
    memset(&properties, 0, sizeof(properties))
    properties.type = cu.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location = location_struct(location)
    properties.requestedHandleTypes = HANDLE_TYPES[handle_type]
    properties.allocFlags.gpuDirectRDMACapable = for_rdma
    return properties


def granularity(location: DriverLocation, handle_type: str | None, for_rdma: bool, is_recommended: bool) -> int:
    cdef cu.CUmemAllocationProp properties = properties_of(location, handle_type, for_rdma)
    cdef size_t size
    cdef cu.CUmemAllocationGranularity_flags kind = cu.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    if is_recommended:
        kind = cu.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
    check(driver.cuMemGetAllocationGranularity(&size, &properties, kind), OPERATION)
    return size


cdef class Physical(Part):
    """A piece of memory, with no address of its own."""

    cdef readonly bint is_imported

    @staticmethod
    def create(int device_id, size: int, location: DriverLocation, handle_type: str | None, bint for_rdma) -> Physical:
        cdef Physical self = Physical()
        cdef cu.CUmemAllocationProp properties = properties_of(location, handle_type, for_rdma)
        cdef RelaxedScope scope
        self.enter(device_id, scope)
        drain_all()
        check(driver.cuMemCreate(&self.handle, size, &properties, 0), "Allocating virtual memory")
        self.own(release_physical, size)
        return self

    @staticmethod
    def open(device_id: int, size: int, name: bytes | int) -> Physical:
        """Import a fabric handle or a file descriptor."""
        cdef Physical self = Physical()
        cdef bint is_fabric = isinstance(name, bytes)
        cdef void* source = <void*><char*>name if is_fabric else <void*><size_t>name
        cdef cu.CUmemAllocationHandleType kind = HANDLE_TYPES["fabric" if is_fabric else "posix_fd"]
        cdef cu.CUmemAllocationProp properties
        cdef RelaxedScope scope
        self.enter(device_id, scope)
        check(driver.cuMemImportFromShareableHandle(&self.handle, source, kind), "Importing virtual memory")
        self.own(release_physical, size)
        self.is_imported = True
        check(driver.cuMemGetAllocationPropertiesFromHandle(&properties, self.handle), "Importing virtual memory")
        if properties.location.id != device_id:
            raise ValueError(f"The memory is on device {properties.location.id}, but mr is for device {device_id}.")
        return self

    def export_fd(self) -> int:
        cdef int fd
        cdef cu.CUmemAllocationHandleType kind = cu.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        check(driver.cuMemExportToShareableHandle(&fd, self.handle, kind, 0), "Buffer.ipc_descriptor")
        return fd

    def export_fabric(self) -> bytes:
        cdef cu.CUmemFabricHandle name
        cdef cu.CUmemAllocationHandleType kind = cu.CU_MEM_HANDLE_TYPE_FABRIC
        check(driver.cuMemExportToShareableHandle(&name, self.handle, kind, 0), "Buffer.ipc_descriptor")
        return (<char*>&name)[:sizeof(name)]


cdef class Mapping(Part):
    """Physical memory at the address `handle`. `access` maps each DriverLocation to "rw" or "r"."""

    cdef readonly Physical physical
    cdef readonly dict access

    def __init__(self, Reservation span not None, address: int, Physical physical not None, dict access):
        cdef cu.CUmemAccessDesc grant
        cdef RelaxedScope scope
        self.enter(span.context.get().device, scope)
        self.handle, self.physical, self.access = address, physical, access
        check(driver.cuMemMap(self.handle, physical.size, 0, physical.handle, 0), "Mapping virtual memory of this size")
        self.own(unmap, physical.size)
        self.box.get().add(span.box.get())
        self.box.get().add(physical.box.get())
        for location, mode in access.items():
            grant.location = location_struct(location)
            grant.flags = cu.CU_MEM_ACCESS_FLAGS_PROT_READWRITE if mode == "rw" else cu.CU_MEM_ACCESS_FLAGS_PROT_READ
            check(driver.cuMemSetAccess(self.handle, self.size, &grant, 1), "Giving access to virtual memory")


class Mappings(tuple[Mapping, ...]):
    """The owner of a buffer's memory."""


cdef class VirtualMemoryBuffer(Buffer):
    """A buffer of a `VirtualMemoryResource`. Its memory goes when no buffer, slice or descriptor has it any more."""

    def close(self, stream: IsStreamType | None = None) -> None:
        """Wait for `stream`, or else for the stream given at allocation, and give up the memory.

        In a host function, or while that stream is capturing, nothing waits, and the memory is released later.
        """
        if stream is not None and not self.closed:
            self.set_deallocation_stream(stream)
        cdef MemoryRef box = self.slot.pin()
        cdef StreamRef free_stream
        if box.get() != NULL:
            free_stream = box.get().free_stream()
        box.reset()
        try:
            if free_stream.get() != NULL and may_call_driver() and not free_stream.get().is_capturing():
                wait_quietly(free_stream.get(), "VirtualMemoryBuffer.close")
        finally:
            Buffer.close(self)

    @property
    def ipc_descriptor(self) -> VirtualMemoryFdBufferDescriptor | VirtualMemoryFabricBufferDescriptor:
        """A new descriptor for `Buffer.from_ipc_descriptor` in another process. Imported memory has none."""
        mappings = mappings_of(self)
        return self.memory_resource._describe(mappings, self.nbytes)

    @property
    def is_mapped(self) -> bool:
        """Whether any of the memory was imported from a descriptor."""
        return not self.closed and any([mapping.physical.is_imported for mapping in owner_of(self) or ()])


cdef object owner_of(VirtualMemoryBuffer buffer):
    cdef MemoryRef box = buffer.pin()
    cdef PythonBox* owner = <PythonBox*>box.get().owner.get()
    return <object>owner.object if owner != NULL and type(<object>owner.object) is Mappings else None


def mappings_of(VirtualMemoryBuffer buffer not None) -> tuple[Mapping, ...]:
    mappings = owner_of(buffer)
    if mappings is None or (mappings and mappings[0].handle != buffer.address):
        raise ValueError("Only a buffer that starts where its allocation starts can be grown or shared, not a slice.")
    return mappings


def assemble(resource: MemoryResource, device_id: int, mappings: list[Mapping], after: object) -> VirtualMemoryBuffer:
    """A buffer over adjacent mappings. It is freed after a stream, another buffer's stream, or the default stream."""
    cdef StreamRef free_stream
    cdef ContextRef context
    cdef MemoryRef box
    if isinstance(after, Buffer):
        free_stream = (<Buffer>after).pin().get().free_stream()
    elif after is not None:
        free_stream = as_stream(after)
    if free_stream.get() == NULL or free_stream.get().context.get() == NULL:
        check(primary_context(device_id, context), OPERATION)
        free_stream = default_stream(<cu.CUstream>1, context)
    size = sum([mapping.size for mapping in mappings])
    box.reset(new MemoryBox(mappings[0].handle if mappings else 0, size, AFTER_WORK, free_stream))
    owner = Mappings(mappings)
    box.get().owner.reset(new PythonBox(owner))
    return wrap_buffer(VirtualMemoryBuffer, box.get(), resource)


def free_range(ptr: DevicePointerType, size: int, stream: IsStreamType | None) -> None:
    """Unmap and free a range that no part owns."""
    cdef size_t address = as_address(ptr, "ptr"), nbytes = as_size(size)
    if stream is not None:
        sync_stream(stream, "deallocate")
    if nbytes:
        check(unmap(address, nbytes), "deallocate")
        check(free_addresses(address, nbytes), "deallocate")
