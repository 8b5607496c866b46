"""Pools of pinned and of managed memory."""

cimport cuda_h as cu

from cuda.core._driver.runtime cimport require_driver
from cuda.core._execution.context cimport current_device
from cuda.core._memory.resources.pool cimport PoolResource, ShareablePool
from cuda.core._support.publishing cimport publish_type

from cuda.core._driver.runtime import driver_version
from cuda.core._execution.device import Device, device_attribute
from cuda.core._memory.locations import DEVICE, HOST, HOST_NUMA, NOWHERE, driver_location, numa_location
from cuda.core._memory.managed import ManagedBuffer
from cuda.core._memory.options import ManagedMemoryResourceOptions, PinnedMemoryResourceOptions
from cuda.core._support import upward
from cuda.core._support.enums import ManagedMemoryLocationType
from cuda.core._support.options import as_options

cdef dict LOCATION_TYPES = {
    DEVICE: ManagedMemoryLocationType.DEVICE,
    HOST: ManagedMemoryLocationType.HOST,
    HOST_NUMA: ManagedMemoryLocationType.HOST_NUMA,
}


cdef class PinnedMemoryResource(ShareablePool):
    """PinnedMemoryResource(options=None)\n--\n
    Pinned host memory from the driver's current pool or, given `options`, from a new pool.

    The current device can use it, and so can any device on whose stream it allocates. The CPU can use a new buffer at
    once: memory is reused only after the work on it is done.
    """

    cdef dict __dict__
    cdef int node

    def __cinit__(self):
        self.node = -1

    def __init__(self, options: PinnedMemoryResourceOptions | dict[str, Any] | None = None) -> None:
        cdef int device = current_device()
        chosen, location = as_options(PinnedMemoryResourceOptions, options), (HOST, 0)
        # Before CUDA 13, every host pool is on one NUMA node.
        if chosen.numa_id is not None or chosen.ipc_enabled or driver_version() < 13000:
            location = numa_location(chosen.numa_id, Device(device))
            self.node = location[1]
        if not has_host_pools(device, location):
            raise RuntimeError(f"{Device(device)} cannot use pools of host memory: use a LegacyPinnedMemoryResource.")
        if options is None and location[0] == HOST:
            self._use_current(location)
        else:
            self._create(location, chosen.max_size, chosen.ipc_enabled)
        self._attach(device)

    @classmethod
    def from_allocation_handle(cls, alloc_handle: int | IPCAllocationHandle) -> Self:
        """Map another process's pool. An int is duplicated, and remains the caller's to close."""
        return upward.registry.map_pool(cls, Device(), alloc_handle)

    def _attach(self, device_id: int) -> None:
        self._set_access({device_id: True})
        self._granted = {device_id}

    @property
    def numa_id(self) -> int:
        """The NUMA node of the memory, or -1 if the system chooses."""
        return self.node

    @property
    def device_id(self) -> int:
        """-1: no device holds this memory."""
        return -1

    @property
    def is_host_accessible(self) -> bool:
        """True: the CPU can use this memory."""
        return True


cdef bint has_host_pools(int device, tuple location) except -1:
    if location[0] == HOST:
        return device_attribute(device, cu.CU_DEVICE_ATTRIBUTE_HOST_MEMORY_POOLS_SUPPORTED)
    if driver_version() < 12090:  # It has these pools, but no property that says so.
        return device_attribute(device, cu.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)
    return device_attribute(device, cu.CU_DEVICE_ATTRIBUTE_HOST_NUMA_MEMORY_POOLS_SUPPORTED)


cdef class ManagedMemoryResource(PoolResource):
    """ManagedMemoryResource(options=None)\n--\n
    Managed memory from the driver's current pool or, given `options`, from a new pool. It needs CUDA 13.

    It allocates `ManagedBuffer` objects, which the CPU can use at once.
    """

    cdef dict __dict__
    cdef object preference
    cdef int preferred_device

    def __cinit__(self):
        self._buffer_type, self.preferred_device = ManagedBuffer, -1

    def __init__(self, options: ManagedMemoryResourceOptions | dict[str, Any] | None = None) -> None:
        require_driver(13000, "ManagedMemoryResource")
        cdef int device = current_device()
        if not device_attribute(device, cu.CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS):
            raise lacking(device, "concurrent_managed_access")
        if not device_attribute(device, cu.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED):
            raise lacking(device, "memory_pools_supported")
        if options is None:
            self._use_current((NOWHERE, 0), True)
            return
        kind, number = location = chosen_location(as_options(ManagedMemoryResourceOptions, options), Device(device))
        self._create(location, is_managed=True)
        self.preference = (LOCATION_TYPES[kind], None if kind == HOST else number) if kind else None
        self.preferred_device = number if kind == DEVICE else -1

    @property
    def preferred_location(self) -> tuple[ManagedMemoryLocationType, int | None] | None:
        """Where pages should stay, with the device or NUMA node if there is one. None leaves it to the driver."""
        return self.preference

    @property
    def device_id(self) -> int:
        """The preferred device, or -1 for none."""
        return self.preferred_device

    @property
    def is_host_accessible(self) -> bool:
        """True: the CPU can use this memory."""
        return True

    @property
    def is_managed(self) -> bool:
        """True: this memory migrates between the host and devices."""
        return True


cdef object lacking(int device, str feature):
    return RuntimeError(f"{Device(device)} lacks {feature}, which a pool of managed memory needs.")


cdef tuple chosen_location(object options, object device):
    kind, number = options.preferred_location_type, options.preferred_location
    if kind is None and number in (None, -1):
        return NOWHERE if number is None else HOST, 0
    kind = ManagedMemoryLocationType("device" if kind is None else kind)
    if kind == "host_numa":
        return numa_location(number, device)
    if (number is None) != (kind == "host"):
        needed = "None" if kind == "host" else "a device's ordinal"
        raise ValueError(f"With preferred_location_type '{kind}', preferred_location must be {needed}, not {number}.")
    return (HOST, 0) if kind == "host" else driver_location(Device(number))


publish_type(PinnedMemoryResource, "cuda.core.PinnedMemoryResource")
