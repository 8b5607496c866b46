"""PCIe and NVLink."""

from __future__ import annotations

import warnings
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from cuda.bindings import nvml

from cuda.core.system._calls import BaseLink, NvmlObject
from cuda.core.system._nvml import Field, Reading, Record

if TYPE_CHECKING:
    from cuda.core.system._device import Device

TRANSMITTED, RECEIVED = 0, 1
NVLINK_VERSIONS = {1: (1, 0), 2: (2, 0), 3: (2, 2), 4: (3, 0), 5: (3, 1), 6: (4, 0), 7: (5, 0), 8: (6, 0)}


class PciInfo(Record, NvmlObject):
    """A device's PCI identity, and the present state of its link."""

    bus_id = Field(str, "bus_id", "The address, as domain:bus:device.function.")
    domain = Field(int, "domain", "The domain of the address.")
    bus = Field(int, "bus", "The bus of the address.")
    device = Field(int, "device_", "The device of the address.")
    vendor_id = Field(int, "vendor_id", "The vendor: 0x10DE for NVIDIA.")
    device_id = Field(int, "device_id", "The vendor's number for the product.")
    subsystem_id = Field(int, "pci_sub_system_id", "The subsystem's device and vendor ids.")
    base_class = Field(int, "base_class", "The class code.")
    sub_class = Field(int, "sub_class", "The subclass code.")

    current_link_generation = Reading(int, "curr_pcie_link_generation", "The PCIe generation in use.")
    link_generation = Reading(int, "max_pcie_link_generation", "The highest that both GPU and system allow.")
    max_link_generation = Reading(int, "gpu_max_pcie_link_generation", "The highest that the GPU allows.")
    current_link_width = Reading(int, "curr_pcie_link_width", "Lanes in use.")
    max_link_width = Reading(int, "max_pcie_link_width", "The most lanes that both GPU and system allow.")
    replay_counter = Reading(int, "pcie_replay_counter", "Packets that had to be sent again.")
    rx_throughput = Reading(int, "pcie_throughput", "KB/s received, measured over 20 ms.", RECEIVED)
    tx_throughput = Reading(int, "pcie_throughput", "KB/s sent, measured over 20 ms.", TRANSMITTED)

    def __init__(self, structure: Any, handle: int) -> None:
        device_id, vendor_id = divmod(structure.pci_device_id, 1 << 16)
        halves = {"vendor_id": vendor_id, "device_id": device_id}
        others = {member: getattr(structure, member) for member in self._sources.values() if member not in halves}
        super().__init__(SimpleNamespace(**halves, **others))
        NvmlObject.__init__(self, handle)


def nvlink_version(code: int) -> tuple[int, int]:
    if code not in NVLINK_VERSIONS:
        raise RuntimeError(f"NVML reported NVLink version code {code}: the link is down, or newer than this release.")
    return NVLINK_VERSIONS[code]


class NvlinkInfoType(type):
    @property
    def max_links(cls) -> int:
        """Deprecated: NVML's limit for any GPU."""
        warnings.warn("max_links is deprecated. Use Device.get_nvlink_count.", DeprecationWarning, stacklevel=2)
        return int(nvml.NVLINK_MAX_LINKS)


class NvlinkInfo(BaseLink, metaclass=NvlinkInfoType):
    """One NVLink of a device."""

    state = Reading(bool, "nvlink_state", "Whether the link is up.")
    version = Reading(nvlink_version, "nvlink_version", "The NVLink version, as (major, minor).")

    if TYPE_CHECKING:

        def __init__(self, device: Device, link: int) -> None: ...
