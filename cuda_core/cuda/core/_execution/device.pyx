# cython: binding=True
"""Devices."""

cimport cython
from libc.string cimport memcmp
from libcpp.atomic cimport atomic

cimport cuda_h as cu
from cuda_h cimport driver

from cuda.core._driver.attribute_rows cimport AttributeOwner, attribute_owner
from cuda.core._driver.runtime cimport check
from cuda.core._execution.context cimport Context, context_on, current_device, wrap_context
from cuda.core._execution.event cimport new_event
from cuda.core._execution.stream cimport adopt_stream, default_stream_of, new_stream
from cuda.core._lifetime.handles cimport (
    ContextRef, RelaxedScope, any_capture, any_shared_stream, choose_context, current_context,
    device_has_work, drain_all, may_call_driver, primary_context, raise_fault, release_if_idle, send_pending,
)
from cuda.core._lifetime.waiting cimport wait_for

import sys
from _thread import _local

from cuda.core._driver.errors import CUDAError
from cuda.core._execution.context import device_resources
from cuda.core._support import upward
from cuda.core._support.lazy import LazyModule, publish

cdef extern from "_driver/driver.hpp":
    int loaded_version "cuda_core::driver_version"()

cdef atomic[int] waits_under_way  # While one is, `device_has_work` says too little.

_limits = LazyModule("cuda.core._execution.limits")
_properties = LazyModule("cuda.core._execution.properties")
cdef object this_thread = _local()
cdef dict modules = sys.modules


cdef int device_count() except -1:
    cdef int count
    check(driver.cuDeviceGetCount(&count), "Counting devices")
    return count


cpdef int device_attribute(int device_id, int attribute) except? -2:
    cdef int value = 0
    cdef cu.CUresult status = driver.cuDeviceGetAttribute(&value, <cu.CUdevice_attribute>attribute, device_id)
    if status != cu.CUDA_ERROR_INVALID_VALUE:  # A driver that does not know of a feature does not have it.
        check(status, "Reading a device property")
    return value


cdef object read_property(AttributeOwner owner, int code):
    return device_attribute(owner.device, code)


@cython.final
cdef class ThreadState:
    cdef dict devices
    cdef tuple all_devices
    cdef Context context  # As it was given to `set_current`.


cdef inline ThreadState thread_state():
    cdef ThreadState state
    try:
        return <ThreadState>this_thread.state
    except AttributeError:
        state = this_thread.state = ThreadState()
        state.devices, state.all_devices = {}, ()
        return state


cdef object device_at(object cls, object device_id):
    cdef dict devices = thread_state().devices
    if (device := devices.get(device_id)) is None:
        count = device_count()
        if not 0 <= device_id < count:
            raise ValueError(f"There is no device {device_id}: device_id must be from 0 to {count - 1}.")
        device = devices[device_id] = BaseDevice.__new__(cls)
        device._id = (<BaseDevice>device).ordinal = device_id
        device._properties = device._compute_capability = device._resources = None
    return device


cdef bint may_have_unseen_work() except -1:
    """Whether another library may have queued work, as far as we can tell."""
    return any_shared_stream.load() or "torch" in modules or "cupy" in modules or "jax" in modules or "numba" in modules


cdef str text_of(cu.CUuuid* uuid):
    digits = (<char*>uuid)[:sizeof(cu.CUuuid)].hex()
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"


cdef class BaseDevice:
    """The attributes of `Device` that cost less than Python's own `property` does."""

    cdef int ordinal
    cdef object resource
    cdef cu.CUuuid known_uuid
    cdef str uuid_text

    @property
    def uuid(self) -> str:
        """The UUID, as nvidia-smi shows it but without a prefix. A MIG instance has its own."""
        cdef cu.CUuuid uuid
        check(driver.cuDeviceGetUuid(&uuid, self.ordinal), "Device.uuid")
        with cython.critical_section(self):
            # A checkpoint can be restored on another GPU.
            if self.uuid_text is None or memcmp(&self.known_uuid, &uuid, sizeof(uuid)):
                self.uuid_text, self.known_uuid = text_of(&uuid), uuid
            return self.uuid_text

    @property
    def memory_resource(self) -> MemoryResource:
        """Where `allocate` takes memory from: the device's pool, unless another resource has been assigned."""
        with cython.critical_section(self):
            resource = self.resource
        if resource is None:
            resource = self.memory_resource = upward.pool.default_resource(self)
        return resource

    @memory_resource.setter
    def memory_resource(self, mr: MemoryResource) -> None:
        if mr is None or mr is not self.resource:
            upward.pool.checked_resource(mr)
            with cython.critical_section(self):
                self.resource = mr


class Device(BaseDevice):
    """A GPU, and the starting point for its streams, events and memory.

    `Device(i)` is the same object each time on one thread. `Device()` is the device of the current context, or
    device 0. Its methods need no `set_current()`. `with device:` makes it current until the end of the block.

    Raises:
        ValueError: There is no device with that ordinal.

    Example:
        >>> Device(0) is Device(0)
        True
        >>> with Device(0):
        ...     Device().device_id
        0
    """

    __slots__ = ("__weakref__", "_compute_capability", "_id", "_properties", "_resources")

    def __new__(cls, device_id: Device | int | None = None) -> Device:
        if device_id is None:
            device_id = current_device()
        elif type(device_id) is not int:
            if isinstance(device_id, Device):
                return device_id
            if not hasattr(device_id, "__index__"):
                raise TypeError(f"device_id must be an int, a Device or None, not {type(device_id).__name__}")
            device_id = device_id.__index__()
        return device_at(cls, device_id)

    @classmethod
    def get_all_devices(cls) -> tuple[Device, ...]:
        """Every GPU that this process can use."""
        cdef ThreadState state = thread_state()
        cdef int count = device_count()
        if len(state.all_devices) != count:
            state.all_devices = tuple([device_at(cls, device_id) for device_id in range(count)])
        return state.all_devices

    @property
    def device_id(self) -> int:
        """The device's CUDA ordinal."""
        return self._id

    @property
    def name(self) -> str:
        """The product name."""
        cdef char[256] name
        check(driver.cuDeviceGetName(name, sizeof(name), self._id), "Device.name")
        return (<char*>name).decode()

    @property
    def pci_bus_id(self) -> str:
        """The PCI address, as domain:bus:device.function."""
        cdef char[32] address
        check(driver.cuDeviceGetPCIBusId(address, sizeof(address), self._id), "Device.pci_bus_id")
        return (<char*>address).decode()

    @property
    def properties(self) -> DeviceProperties:
        """The device's limits and features."""
        if (known := self._properties) is None:
            known = attribute_owner(_properties.DeviceProperties, read_property, NULL, None, self._id)
            self._properties = known
        return known

    @property
    def compute_capability(self) -> ComputeCapability:
        """The (major, minor) version of the architecture."""
        if (known := self._compute_capability) is None:
            version = self.properties.compute_capability_major, self.properties.compute_capability_minor
            known = self._compute_capability = _properties.ComputeCapability(*version)
        return known

    @property
    def arch(self) -> str:
        """The compute capability as it follows `sm_`, such as "90"."""
        major = device_attribute(self._id, cu.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
        return f"{major}{device_attribute(self._id, cu.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)}"

    def can_access_peer(self, peer: Device | int) -> bool:
        """Whether this device can be given access to the memory of `peer`."""
        cdef int other = device_of(peer)._id, can_access = 1
        if other != self._id:
            check(driver.cuDeviceCanAccessPeer(&can_access, self._id, other), "Device.can_access_peer")
        return can_access != 0

    @property
    def context(self) -> Context:
        """Where this device's methods work: the context that `set_current` chose on this thread, or the primary one."""
        return as_context(context_on(self._id, "Device.context"), thread_state())

    def set_current(self, ctx: Context | None = None) -> Context | None:
        """Make the primary context, which torch and CuPy share, current on this thread.

        With `ctx`, make that context current instead, and return the one that it replaces, if any.
        """
        cdef ContextRef previous, target
        cdef cu.CUcontext handle
        cdef unsigned flags
        cdef int is_active
        if ctx is None:
            check(primary_context(self._id, target), "Device.set_current")
            # A client may have reset the primary context, and only retaining it starts it again.
            check(driver.cuDevicePrimaryCtxGetState(self._id, &flags, &is_active), "Device.set_current")
            if not is_active:
                check(driver.cuDevicePrimaryCtxRetain(&handle, self._id), "Device.set_current")
                check(driver.cuDevicePrimaryCtxRelease(self._id), "Device.set_current")
        elif isinstance(ctx, Context):
            target = (<Context>ctx).pin()
            check(current_context(previous), "Device.set_current")
        else:
            raise TypeError(f"ctx must be a Context or None, not {type(ctx).__name__}")
        check(driver.cuCtxSetCurrent(target.get().handle), "Device.set_current")
        choose_context(target)
        cdef ThreadState state = thread_state()
        replaced = None if previous.get() == NULL else as_context(previous, state)
        state.context = as_context(target, state) if ctx is None else ctx
        return replaced

    def __enter__(self) -> Self:
        cdef ContextRef context = context_on(self._id, "with Device")
        check(driver.cuCtxPushCurrent(context.get().handle), "with Device")
        return self

    def __exit__(self, exc_type: object, exc_val: object, exc_tb: object) -> None:
        cdef cu.CUcontext popped
        if may_call_driver():
            check(driver.cuCtxPopCurrent(&popped), "with Device")

    def sync(self) -> None:
        """Block until all work in the device's context is done. Ctrl-C interrupts the wait, from CUDA 12.5 on.

        Raises:
            CUDAError: A stream of this device is capturing a graph, or earlier work has failed.
            IndexError: A kernel on any of its streams has indexed a `cuda_core::Array` out of bounds.
        """
        cdef ContextRef context = context_on(self._id, "Device.sync")
        cdef RelaxedScope scope
        if any_capture(context.get().device):
            raise CUDAError(
                "Device.sync: a stream of this device is capturing a graph (CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED). "
                "End the capture first, or sync the other streams one by one.",
                <int>cu.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
            )
        check(scope.enter(context), "Device.sync")
        check(send_pending(context.get()[0]), "Sending a batch")
        cdef int device = context.get().device
        cdef bint had_work = device_has_work[device].load() or waits_under_way.load()
        if context.get().green == NULL:
            device_has_work[device].store(False)
        # The driver's own wait ignores Ctrl-C, but it is quicker, so it serves where there is nothing to wait for.
        if not (had_work or may_have_unseen_work()) or loaded_version() < 12050:
            check(driver.cuCtxSynchronize(), "Device.sync")
            drain_all()
            release_if_idle()
            raise_fault(context.get()[0])
            return
        waits_under_way.fetch_add(1)
        try:
            wait_for(context.get(), "Device.sync")
        except BaseException:
            device_has_work[device].store(True)
            raise
        finally:
            waits_under_way.fetch_sub(1)

    @property
    def limits(self) -> DeviceLimits:
        """The sizes of the stack, the heap and the buffer of `printf`, and their kin. They can be set.

        Example:
            >>> device.limits.stack_size >= 1024
            True
        """
        return _limits.limits_of(self._id)

    def pin(self, array: Any) -> AbstractContextManager[Any]:
        """Pin a host array where it is, for a `with` block. Its copies then run at full speed, and kernels can use it.

        The end of the block waits for the GPU before it unpins the array. A graph that has it must not run after that.

        Example:
            >>> values = np.ones(1 << 20, "f4")
            >>> with device.pin(values):
            ...     x = device.to_device(values, stream=stream)
        """
        return upward.pinning.pinned(self._id, array)

    @property
    def default_stream(self) -> Stream:
        """The legacy default stream, or the per-thread one if CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM is set.

        It runs in whichever context is current, and on this device where none is.
        """
        return default_stream_of(self._id)

    def create_stream(
        self, obj: IsStreamType | None = None, options: StreamOptions | dict[str, Any] | None = None
    ) -> Stream:
        """Create a stream, or wrap another library's.

        Args:
            obj: A torch or CuPy stream, or anything with `__cuda_stream__`. The wrapper keeps it alive.
            options: For a new stream. By default it is non-blocking, and has the lowest priority.

        Raises:
            ValueError: Both `obj` and `options` are given, or the priority is outside the device's range.

        Example:
            >>> with device.create_stream(options=StreamOptions(nonblocking=False)) as blocking:
            ...     blocking.is_nonblocking
            False
        """
        if obj is None:
            return new_stream(context_on(self._id, "Device.create_stream"), options)
        if options is not None:
            raise ValueError("Give either a stream to wrap or options for a new one, not both.")
        return adopt_stream(obj)

    def create_event(self, options: EventOptions | dict[str, Any] | None = None) -> Event:
        """Create an event that is not yet recorded."""
        cdef ContextRef context = context_on(self._id, "Device.create_event")
        return new_event(context, options)

    def allocate(self, size: int, *, stream: IsStreamType) -> Buffer:
        """Allocate uninitialised memory from `memory_resource`.

        Args:
            size: In bytes.
            stream: The memory is ready for the work that is queued here from now on.

        Returns:
            A buffer, which frees its memory when it is closed or dropped.

        Raises:
            CUDAOutOfMemoryError: There is no room, even after all unused memory has been released.

        Example:
            >>> with device.allocate(1024, stream=stream) as buffer:
            ...     buffer.size
            1024
        """
        return self.memory_resource.allocate(size, stream=stream)

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike, *, stream: IsStreamType) -> DeviceArray:
        """Allocate a C-order array on this device, without initialising it.

        Args:
            shape: The extent of each axis, or of the only one.
            dtype: Anything that `numpy.dtype` takes, or the name of a type of ml_dtypes, such as "bfloat16".
            stream: The array is ready for the work that is queued here from now on.

        Returns:
            A new array, which frees its memory when it is dropped.
        """
        return upward.creation.empty(self, shape, dtype, stream)

    def zeros(self, shape: int | tuple[int, ...], dtype: DTypeLike, *, stream: IsStreamType) -> DeviceArray:
        """As `empty`, and set every byte to zero on `stream`.

        Example:
            >>> device.zeros(3, "i4", stream=stream).to_numpy()
            array([0, 0, 0], dtype=int32)
        """
        return upward.creation.zeros(self, shape, dtype, stream)

    def to_device(self, array: object, *, stream: IsStreamType) -> DeviceArray:
        """Copy an array to this device.

        Args:
            array: A NumPy array, anything that NumPy can convert, or another library's array.
            stream: The copy is queued here. Host memory may be changed as soon as the call returns.

        Returns:
            A new C-order array with the same shape and dtype, which frees its memory when it is dropped.

        Example:
            >>> device.to_device([0.5, 1.5], stream=stream).to_numpy()
            array([0.5, 1.5])
        """
        return upward.creation.to_device(self, array, stream)

    def create_graph_builder(self) -> GraphBuilder:
        """A builder that captures work as a graph, on a stream of its own."""
        return upward._builder.builder_on(self.create_stream())

    @property
    def resources(self) -> DeviceResources:
        """The device's multiprocessors and work queues, to divide among green contexts."""
        if (known := self._resources) is None:
            known = self._resources = device_resources(self._id)
        return known

    def create_context(self, options: ContextOptions | dict[str, Any] | None = None) -> Context:
        """Create a green context from the resources in `options`. It does not become current.

        Raises:
            ValueError: There are no resources, or one is empty, repeated, from a dry run or of another device.
        """
        return upward.green.create_context(self._id, options)

    def create_opaque_array(self, options: OpaqueArrayOptions | dict[str, Any]) -> OpaqueArray:
        """Allocate an array in the layout that textures and surfaces use."""
        return upward._array.create_opaque_array(self._id, options)

    def create_mipmapped_array(self, options: MipmappedArrayOptions | dict[str, Any]) -> MipmappedArray:
        """Allocate a chain of opaque arrays, each half the size of the one before."""
        return upward._array.create_mipmapped_array(self._id, options)

    def create_texture_object(
        self, *, resource: ResourceDescriptor, options: TextureObjectOptions | dict[str, Any] | None = None
    ) -> TextureObject:
        """Create a texture, through which kernels sample `resource`."""
        return upward._objects.create_texture_object(self._id, resource, options)

    def create_surface_object(self, *, resource: ResourceDescriptor) -> SurfaceObject:
        """Create a surface, through which kernels read and write an opaque array.

        Raises:
            ValueError: `resource` is not an opaque array that was created with `is_surface_load_store`.
        """
        return upward._objects.create_surface_object(self._id, resource)

    def to_system_device(self) -> SystemDevice:
        """The same GPU as NVML sees it."""
        return upward._device.Device._from_uuid(self.uuid)

    def __int__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return self._id == other._id if isinstance(other, Device) else NotImplemented

    def __hash__(self) -> int:
        return hash((Device, self._id))

    def __reduce__(self) -> tuple[Any, ...]:
        return Device, (self._id,)

    def _repr_html_(self) -> str:
        return upward.tables.device_table(self)

    def __repr__(self) -> str:
        return f"<Device {self._id} ({self.name})>"


cdef inline object device_of(object device):
    return device_at(Device, device) if type(device) is int else Device(device)


cdef Context as_context(ContextRef box, ThreadState state):
    """The object that this thread last made current if it stands for `box`, and otherwise a new one."""
    if state.context is not None and state.context.slot.pin().get() == box.get():
        return state.context
    return wrap_context(box)


publish(Device)
