"""Memory resources over the driver's stream-ordered pools."""

cimport cython
from libc.stdint cimport UINT64_MAX, uint64_t
from libc.string cimport memset

cimport cuda_h as cu
from cuda_h cimport driver

from cuda.core._driver.attribute_rows cimport AttributeOwner, attribute_owner
from cuda.core._driver.runtime cimport as_address, binding, check
from cuda.core._execution.stream cimport begin_on, begin_outside_capture
from cuda.core._lifetime.handles cimport MemoryRef, RelaxedCapture, Submission, drain, drain_all, release_if_idle
from cuda.core._lifetime.waiting cimport limit_backlog
from cuda.core._memory.buffer cimport Buffer, as_size, wrap_buffer
from cuda.core._memory.location_struct cimport location_struct
from cuda.core._memory.resource cimport LARGEST_SIZE
from cuda.core._memory.resources.allocator cimport allocate, free_cached_blocks
from cuda.core._support.publishing cimport publish_type

from cuda.core._execution.device import Device, device_attribute
from cuda.core._support import upward
from cuda.core._support.lazy import LazyModule
from cuda.core._support.options import as_options

_functools = LazyModule("functools")
_options = LazyModule("cuda.core._memory.options")
_pressure = LazyModule("cuda.core._memory.resources.pressure")
_settings = LazyModule("cuda.core._memory.resources.pool_settings")
_synchronous = LazyModule("cuda.core._memory.resources.synchronous")


cdef class PoolResource(MemoryResource):
    """Allocates from a pool, in stream order."""

    def __cinit__(self):
        self._buffer_type = Buffer

    cdef PoolRef pin(self) except *:
        cdef PoolRef box = self.slot.pin()
        if box.get() == NULL:
            raise RuntimeError(f"This {type(self).__name__} has been closed, and cannot be used any more.")
        return box

    def allocate(self, size: int, *, stream: IsStreamType) -> Buffer:
        """Allocate `size` bytes, ready for work queued on `stream` from now on.

        Raises:
            CUDAOutOfMemoryError: There is no room, even after all unused memory has been released.
            RuntimeError: The resource is closed, or the stream is capturing, which needs a `GraphMemoryResource`.
            TypeError: The pool belongs to another process.
        """
        cdef PoolRef pool = self.pin()
        cdef size_t nbytes = as_size(size)
        cdef Submission work
        cdef MemoryRef memory
        if self._is_mapped:
            raise TypeError("This pool belongs to another process: allocate there, and import the buffer here.")
        limit_backlog()
        begin_on(work, stream, "allocate")
        if work.is_capturing:
            raise RuntimeError("A pool cannot allocate on a capturing stream: use a GraphMemoryResource.")
        if self._granted is not None and work.context.device not in self._granted:
            self._set_access({work.context.device: True})
            self._granted.add(work.context.device)
        cdef cu.CUresult status = cu.CUDA_ERROR_OUT_OF_MEMORY
        if nbytes <= LARGEST_SIZE:
            status = allocate(pool, nbytes, work.stream, memory)
        if status != cu.CUDA_ERROR_OUT_OF_MEMORY:
            check(status, "allocate")
            return wrap_buffer(self._buffer_type, memory.get(), self)
        cdef int device = pool.get().device
        attempt = _functools.partial(self._allocate_checked, nbytes, stream)
        return _pressure.with_retry(attempt, nbytes, work.context.device if device < 0 else device, device < 0)

    def _allocate_checked(self, size: int, stream: IsStreamType) -> Buffer:
        cdef Submission work
        cdef MemoryRef memory
        begin_on(work, stream, "allocate")
        check(allocate(self.pin(), size, work.stream, memory), "allocate")
        return wrap_buffer(self._buffer_type, memory.get(), self)

    def deallocate(self, ptr: DevicePointerType, size: int, *, stream: IsStreamType) -> None:
        """Free memory that no `Buffer` owns, after the work queued on `stream`."""
        cdef Submission work
        begin_outside_capture(work, stream, "deallocate")
        check(self.pin().get().free(work.stream.get()[0], as_address(ptr, "ptr")), "deallocate")

    def trim(self, min_bytes_to_keep: int = 0) -> None:
        """Give unused memory back to the system. A freed buffer counts as unused once its stream has been synced."""
        cdef PoolRef pool = self.pin()
        cdef RelaxedCapture relaxed
        count_unused_as_free(pool.get(), "trim")
        relaxed.enter()
        check(driver.cuMemPoolTrimTo(pool.get().handle, as_size(min_bytes_to_keep)), "trim")

    def close(self) -> None:
        """Stop allocating. Existing buffers stay valid, and a pool made by this resource goes with the last of them."""
        self.slot.reset()
        with cython.critical_section(self):
            self._handle = self.known_attributes = None
        drain()

    @property
    def attributes(self) -> MemPoolAttributes:
        """The pool's usage and its settings."""
        with cython.critical_section(self):
            if self.known_attributes is not None:
                return self.known_attributes
        cdef PoolHolder holder = PoolHolder.__new__(PoolHolder)
        holder.pool = self.pin()
        made = attribute_owner(_settings.MemPoolAttributes, read_attribute, write_attribute, holder, -1)
        with cython.critical_section(self):
            self.known_attributes = None if self.slot.empty() else made
        return made

    @property
    def handle(self) -> CUmemoryPool:
        """The driver's handle, which is null once closed."""
        cdef PoolRef box = self.slot.pin()
        return binding("CUmemoryPool", 0 if box.get() == NULL else <size_t>box.get().handle)

    @property
    def is_closed(self) -> bool:
        """Whether `close` has been called."""
        return self.slot.empty()

    @property
    def is_handle_owned(self) -> bool:
        """Whether this resource made or imported its pool, rather than using the driver's."""
        cdef PoolRef box = self.slot.pin()
        return box.get() != NULL and box.get().is_owned

    @property
    def is_device_accessible(self) -> bool:
        """True: kernels can use this memory."""
        return True

    @property
    def is_ipc_enabled(self) -> bool:
        """Whether the pool and its buffers can be sent to other processes."""
        return self._is_mapped or self._uuid is not None

    @property
    def is_mapped(self) -> bool:
        """Whether the pool belongs to another process, so that it imports buffers and cannot allocate."""
        return self._is_mapped

    @property
    def uuid(self) -> UUID | None:
        """The name of a shared pool in every process."""
        return self._uuid

    def __reduce__(self) -> tuple[Any, ...]:
        upward.registry.require_shared(self)
        return type(self).from_registry, (self._uuid,)

    def _use_current(self, location: DriverLocation, is_managed: bool = False) -> None:
        cdef cu.CUmemLocation native = location_struct(location)
        cdef cu.CUmemoryPool handle
        cdef RelaxedCapture relaxed
        relaxed.enter()
        check(driver.cuMemGetMemPool(&handle, &native, allocation_type(is_managed)), "Finding a memory pool")
        self.slot.reset(new PoolBox(handle, -1, False))
        self.pin().get().is_host_accessible.store(self.is_host_accessible)

    def _create(self, location: DriverLocation, max_size: int = 0, bint is_shared=False, bint is_managed=False) -> None:
        cdef cu.CUmemPoolProps properties
        cdef cu.CUmemoryPool handle
        cdef RelaxedCapture relaxed
        memset(&properties, 0, sizeof(properties))
        properties.allocType = allocation_type(is_managed)
        properties.location = location_struct(location)
        properties.maxSize = as_size(max_size)
        if is_shared:
            device = Device(location[1] if properties.location.type == cu.CU_MEM_LOCATION_TYPE_DEVICE else None)
            if not device.properties.mempool_supported_handle_types & <int>cu.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR:
                raise RuntimeError(
                    f"ipc_enabled needs file descriptors in mempool_supported_handle_types, which {device} lacks."
                )
            properties.handleTypes = cu.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        relaxed.enter()
        check(driver.cuMemPoolCreate(&handle, &properties), "Creating a memory pool")
        on_device = properties.location.type == cu.CU_MEM_LOCATION_TYPE_DEVICE and not is_managed
        self.slot.reset(new PoolBox(handle, properties.location.id if on_device else -1, True))
        self.pin().get().is_host_accessible.store(self.is_host_accessible)
        if is_shared:
            upward.registry.share(self)

    def _peers(self) -> list[int]:
        cdef int count, own = self.device_id
        check(driver.cuDeviceGetCount(&count), "Counting devices")
        return [device for device in range(count) if device != own and self._has_access(device)]

    def _has_access(self, device_id: int) -> bool:
        cdef PoolRef pool = self.pin()
        cdef cu.CUmemLocation location = location_struct((cu.CU_MEM_LOCATION_TYPE_DEVICE, device_id))
        cdef cu.CUmemAccess_flags flags
        cdef RelaxedCapture relaxed
        relaxed.enter()
        check(driver.cuMemPoolGetAccess(&flags, pool.get().handle, &location), "Reading a pool's access")
        return flags == cu.CU_MEM_ACCESS_FLAGS_PROT_READWRITE

    def _set_access(self, changes: dict[int, bool]) -> None:
        cdef PoolRef pool = self.pin()
        cdef cu.CUmemAccessDesc access
        cdef RelaxedCapture relaxed
        relaxed.enter()
        for device_id, is_allowed in changes.items():
            access.location = location_struct((cu.CU_MEM_LOCATION_TYPE_DEVICE, device_id))
            access.flags = cu.CU_MEM_ACCESS_FLAGS_PROT_READWRITE if is_allowed else cu.CU_MEM_ACCESS_FLAGS_PROT_NONE
            check(driver.cuMemPoolSetAccess(pool.get().handle, &access, 1), "Changing a pool's access")


cdef class PoolHolder:
    cdef PoolRef pool


cdef object read_attribute(AttributeOwner owner, int code):
    cdef PoolBox* pool = (<PoolHolder>owner.subject).pool.get()
    cdef uint64_t value = 0  # For a boolean attribute the driver writes only the low 4 bytes.
    cdef RelaxedCapture relaxed
    if code > cu.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD:
        count_unused_as_free(pool, "attributes")
    relaxed.enter()
    check(driver.cuMemPoolGetAttribute(pool.handle, <cu.CUmemPool_attribute>code, &value), "attributes")
    return value


cdef int write_attribute(AttributeOwner owner, int code, object number) except -1:
    cdef PoolBox* pool = (<PoolHolder>owner.subject).pool.get()
    cdef uint64_t value = number
    cdef RelaxedCapture relaxed
    count_unused_as_free(pool, "attributes")
    relaxed.enter()
    return check(driver.cuMemPoolSetAttribute(pool.handle, <cu.CUmemPool_attribute>code, &value), "attributes")


cdef int count_unused_as_free(PoolBox* pool, const char* operation) except -1:
    """Give the driver the memory that the program has let go of and that we still hold."""
    drain_all()
    release_if_idle()
    if not pool.is_owned:  # Another resource may stand for the same pool, and keep its blocks.
        free_cached_blocks()
    return check(pool.settle(), operation)


cdef cu.CUmemAllocationType allocation_type(bint is_managed) noexcept:
    return cu.CU_MEM_ALLOCATION_TYPE_MANAGED if is_managed else cu.CU_MEM_ALLOCATION_TYPE_PINNED


cdef class ShareablePool(PoolResource):
    """A pool that other processes can map, if it is created with `ipc_enabled`."""

    @property
    def allocation_handle(self) -> IPCAllocationHandle:
        """The file descriptor that `from_allocation_handle` takes in another process."""
        with cython.critical_section(self):
            handle = self._handle
        if handle is None:
            upward.registry.require_shared(self)
        return handle

    @classmethod
    def from_registry(cls, uuid: UUID) -> Self:
        """The open resource that this process has registered under `uuid`.

        Raises:
            RuntimeError: There is none.
        """
        pool = upward.registry.pools.get(getattr(uuid, "int", None))
        if type(pool) is cls and not (<ShareablePool>pool).slot.empty():
            return pool
        return upward.registry.registered(cls, uuid)

    def register(self, uuid: UUID) -> Self:
        """Give a mapped pool its owner's `uuid`, so that pickled buffers find it. Returns the one registered first."""
        if uuid is self._uuid is not None and not self.slot.empty():
            return self
        return upward.registry.register(self, uuid)


cdef class DeviceMemoryResource(ShareablePool):
    """DeviceMemoryResource(device_id, options=None)\n--\n
    Device memory from the device's current pool or, given `options`, from a new pool.
    """

    def __init__(
        self, device_id: Device | int, options: DeviceMemoryResourceOptions | dict[str, Any] | None = None
    ) -> None:
        self._device = Device(device_id).device_id
        if not has_pools(self._device):
            raise RuntimeError(f"Device {self._device} has no memory pools: use Device.allocate(), which needs none.")
        if options is None:
            use_device_pool(self)
        else:
            options = as_options(_options.DeviceMemoryResourceOptions, options)
            self._create((cu.CU_MEM_LOCATION_TYPE_DEVICE, self._device), options.max_size, options.ipc_enabled)
        self.is_plain, self.plain_device = type(self) is DeviceMemoryResource, self._device

    @classmethod
    def from_allocation_handle(cls, device_id: Device | int, alloc_handle: int | IPCAllocationHandle) -> Self:
        """Map another process's pool for a device. An int is duplicated, and remains the caller's to close."""
        return upward.registry.map_pool(cls, Device(device_id), alloc_handle)

    def _attach(self, device_id: int) -> None:
        self._device = device_id
        if not self._has_access(self._device):
            self._set_access({self._device: True})

    @property
    def peer_accessible_by(self) -> PeerAccessibleBySet:
        """The other devices whose kernels may use every buffer of this pool, as a set that can be changed."""
        self.pin()
        peers = _settings.PeerAccessibleBySet()
        peers._pool = self
        return peers

    @peer_accessible_by.setter
    def peer_accessible_by(self, devices: Iterable[Device | int]) -> None:
        self.peer_accessible_by.replace(devices)

    @property
    def device_id(self) -> int:
        """The device that holds this memory."""
        return self._device

    @property
    def is_host_accessible(self) -> bool:
        """False: the CPU cannot use this memory."""
        return False


cdef int use_device_pool(DeviceMemoryResource resource) except -1:
    cdef cu.CUmemoryPool handle, default
    cdef uint64_t threshold
    cdef RelaxedCapture relaxed
    cdef const char* operation = "DeviceMemoryResource"
    relaxed.enter()
    check(driver.cuDeviceGetMemPool(&handle, resource._device), operation)
    check(driver.cuDeviceGetDefaultMemPool(&default, resource._device), operation)
    # With the driver's threshold of 0, the pool gives all its free memory back at every sync.
    check(driver.cuMemPoolGetAttribute(handle, cu.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold), operation)
    if threshold == 0:
        threshold = UINT64_MAX
        check(driver.cuMemPoolSetAttribute(handle, cu.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold), operation)
    resource.slot.reset(new PoolBox(handle, resource._device, False))
    resource.pin().get().caches_blocks = handle == default  # Another pool could be destroyed under our cache.
    return 0


cdef bint has_pools(int device) except -1:
    return device_attribute(device, cu.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)


def default_resource(device: Device) -> MemoryResource:
    if has_pools(device.device_id):
        return DeviceMemoryResource(device)
    return _synchronous.SynchronousMemoryResource(device)


def checked_resource(mr: object) -> MemoryResource:
    if not isinstance(mr, MemoryResource):
        raise TypeError(f"memory_resource must be a MemoryResource, not {type(mr).__name__}")
    return mr


publish_type(DeviceMemoryResource, "cuda.core.DeviceMemoryResource")
