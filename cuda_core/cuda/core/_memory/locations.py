"""Where memory lives, as the driver numbers it."""

from __future__ import annotations

from typing import TypeAlias

from cuda.core._execution.device import Device
from cuda.core._execution.host import Host

DriverLocation: TypeAlias = tuple[int, int]  # A CUmemLocationType, and the device or NUMA node.
NOWHERE, DEVICE, HOST, HOST_NUMA, HOST_NUMA_CURRENT = range(5)


def driver_location(location: object, what: str = "location") -> DriverLocation:
    if isinstance(location, Device):
        return DEVICE, location.device_id
    if not isinstance(location, Host):
        error = ValueError if location is None else TypeError
        raise error(f"{what} must be a Device or a Host, not {location!r}")
    if location.numa_id is not None:
        return HOST_NUMA, location.numa_id
    return HOST_NUMA_CURRENT if location.is_numa_current else HOST, 0


def numa_location(numa_id: int | None, device: Device) -> DriverLocation:
    """That NUMA node, or the one nearest to `device`. A machine without NUMA has node 0."""
    if numa_id is None:
        return HOST_NUMA, max(device.properties.host_numa_id, 0)
    return driver_location(Host(numa_id))
