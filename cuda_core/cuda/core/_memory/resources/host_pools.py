"""Pools of pinned and of managed memory."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

from cuda.core._driver.runtime import driver_version, require_driver
from cuda.core._execution.device import Device
from cuda.core._memory import locations
from cuda.core._memory.managed import ManagedBuffer
from cuda.core._memory.options import ManagedMemoryResourceOptions, PinnedMemoryResourceOptions
from cuda.core._memory.resources.pool import PoolResource, ShareablePool
from cuda.core._support import upward
from cuda.core._support.enums import ManagedMemoryLocationType
from cuda.core._support.lazy import publish
from cuda.core._support.options import as_options

if TYPE_CHECKING:
    from cuda.core._memory.ipc.descriptors import IPCAllocationHandle

_LOCATION_TYPES = {
    locations.DEVICE: ManagedMemoryLocationType.DEVICE,
    locations.HOST: ManagedMemoryLocationType.HOST,
    locations.HOST_NUMA: ManagedMemoryLocationType.HOST_NUMA,
}


class PinnedMemoryResource(ShareablePool):
    """Pinned host memory from the driver's current pool or, given `options`, from a new pool.

    The current device can use it, and so can any device on whose stream it allocates. The CPU can use a new buffer at
    once: memory is reused only after the work on it is done.
    """

    _numa_id = -1

    def __init__(self, options: PinnedMemoryResourceOptions | dict[str, Any] | None = None) -> None:
        device, chosen = Device(), as_options(PinnedMemoryResourceOptions, options)
        location = (locations.HOST, 0)
        # Before CUDA 13, every host pool is on one NUMA node.
        if chosen.numa_id is not None or chosen.ipc_enabled or driver_version() < 13000:
            location = locations.numa_location(chosen.numa_id, device)
            self._numa_id = location[1]
        if not _has_host_pools(device, location):
            raise RuntimeError(f"{device} cannot use pools of host memory: use a LegacyPinnedMemoryResource.")
        if options is None and location[0] == locations.HOST:
            self._use_current(location)
        else:
            self._create(location, chosen.max_size, chosen.ipc_enabled)
        self._attach(device)

    @classmethod
    def from_allocation_handle(cls, alloc_handle: int | IPCAllocationHandle) -> Self:
        """Map another process's pool. An int is duplicated, and remains the caller's to close."""
        return upward.registry.map_pool(cls, Device(), alloc_handle)

    def _attach(self, device: Device) -> None:
        self._set_access({device.device_id: True})
        self._granted = {device.device_id}

    @property
    def numa_id(self) -> int:
        """The NUMA node of the memory, or -1 if the system chooses."""
        return self._numa_id

    @property
    def device_id(self) -> int:
        """-1: no device holds this memory."""
        return -1

    @property
    def is_host_accessible(self) -> bool:
        """True: the CPU can use this memory."""
        return True


def _has_host_pools(device: Device, location: locations.DriverLocation) -> bool:
    if location[0] == locations.HOST:
        return device.properties.host_memory_pools_supported
    if driver_version() < 12090:  # It has these pools, but no property that says so.
        return device.properties.memory_pools_supported
    return device.properties.host_numa_memory_pools_supported


class ManagedMemoryResource(PoolResource):
    """Managed memory from the driver's current pool or, given `options`, from a new pool. It needs CUDA 13.

    It allocates `ManagedBuffer` objects, which the CPU can use at once.
    """

    def __init__(self, options: ManagedMemoryResourceOptions | dict[str, Any] | None = None) -> None:
        require_driver(13000, "ManagedMemoryResource")
        device = Device()
        for feature in ("concurrent_managed_access", "memory_pools_supported"):
            if not getattr(device.properties, feature):
                raise RuntimeError(f"{device} lacks {feature}, which a pool of managed memory needs.")
        self._location = _preferred_location(as_options(ManagedMemoryResourceOptions, options), device)
        self._buffer_type = ManagedBuffer
        if options is None:
            self._use_current(self._location, is_managed=True)
        else:
            self._create(self._location, is_managed=True)

    @property
    def preferred_location(self) -> tuple[ManagedMemoryLocationType, int | None] | None:
        """Where pages should stay, with the device or NUMA node if there is one. None leaves it to the driver."""
        kind, number = self._location
        return (_LOCATION_TYPES[kind], None if kind == locations.HOST else number) if kind else None

    @property
    def device_id(self) -> int:
        """The preferred device, or -1 for none."""
        return self._location[1] if self._location[0] == locations.DEVICE else -1

    @property
    def is_host_accessible(self) -> bool:
        """True: the CPU can use this memory."""
        return True

    @property
    def is_managed(self) -> bool:
        """True: this memory migrates between the host and devices."""
        return True


def _preferred_location(options: ManagedMemoryResourceOptions, device: Device) -> locations.DriverLocation:
    kind, number = options.preferred_location_type, options.preferred_location
    if kind is None and number in (None, -1):
        return locations.NOWHERE if number is None else locations.HOST, 0
    kind = ManagedMemoryLocationType("device" if kind is None else kind)
    if kind == "host_numa":
        return locations.numa_location(number, device)
    if (number is None) != (kind == "host"):
        needed = "None" if kind == "host" else "a device's ordinal"
        raise ValueError(f"With preferred_location_type '{kind}', preferred_location must be {needed}, not {number}.")
    return (locations.HOST, 0) if kind == "host" else locations.driver_location(Device(number))


publish(PinnedMemoryResource)
