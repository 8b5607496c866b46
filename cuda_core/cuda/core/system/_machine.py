"""What concerns the whole machine: versions, processes, topology, and GPUs coming and going."""

from collections.abc import Iterable
from contextlib import suppress

from cuda.bindings import nvml

from cuda.core._support.values import as_integer
from cuda.core.system._calls import call, code_of, handle_of
from cuda.core.system._device import Device
from cuda.core.system._events import EventSet, event_mask
from cuda.core.system._nvml import Field, Item, Records, items
from cuda.core.system.typing import GpuP2PCapsIndex, GpuP2PStatus, GpuTopologyLevel, SystemEventType


def get_num_devices() -> int:
    """How many GPUs the machine has, whatever CUDA_VISIBLE_DEVICES says."""
    return int(call("device_get_count_v2"))


def get_user_mode_driver_version() -> tuple[int, ...]:
    """The CUDA version that the driver supports, such as (13, 0)."""
    version = call("system_get_cuda_driver_version")
    return version // 1000, version % 1000 // 10


def get_kernel_mode_driver_version() -> tuple[int, ...]:
    """The driver's release, such as (580, 65, 6). Some have only two parts."""
    return tuple(map(int, call("system_get_driver_version").split(".")))


def get_nvml_version() -> tuple[int, ...]:
    """NVML's own version, such as (13, 580, 65, 6)."""
    return tuple(map(int, call("system_get_nvml_version").split(".")))


def get_driver_branch() -> str:
    """The name of the driver's release branch."""
    return str(call("system_get_driver_branch"))


def get_process_name(pid: int) -> str:
    """The name of a process. Raises `NotFoundError` if there is no such process."""
    with suppress(nvml.NotFoundError):
        return str(call("system_get_process_name", pid))
    # NVML may know the name only once it has listed the process on a device.
    for index in range(get_num_devices()):
        with suppress(nvml.NvmlError):
            Device(index=index)._call("device_get_compute_running_processes_v3")
    return str(call("system_get_process_name", pid))


def get_topology_common_ancestor(device1: Device, device2: Device) -> GpuTopologyLevel:
    """The nearest thing that joins two GPUs."""
    return GpuTopologyLevel._decode(call("device_get_topology_common_ancestor", handle_of(device1), handle_of(device2)))


def get_p2p_status(device1: Device, device2: Device, index: GpuP2PCapsIndex | str) -> GpuP2PStatus:
    """Whether a kind of peer access works between two GPUs.

    Args:
        device1: The GPU that would make the access.
        device2: Its peer.
        index: The kind of access, such as "read" or "nvlink".
    """
    status = call("device_get_p2p_status", handle_of(device1), handle_of(device2), code_of(GpuP2PCapsIndex, index))
    return GpuP2PStatus._decode(status)


class SystemEvent(Item):
    """The driver took on a GPU, or let one go."""

    event_type = Field(SystemEventType._decode, "event_type", "Which of the two.")
    gpu_id = Field(int, "gpu_id", "The GPU's PCI address, packed as domain << 16 | bus << 8 | device.")

    @property
    def device(self) -> Device:
        """The GPU. Raises `NotFoundError` while the driver does not have it."""
        gpu = self.gpu_id
        return Device(pci_bus_id=f"{gpu >> 16:08X}:{gpu >> 8 & 0xFF:02X}:{gpu & 0xFF:02X}.0")


class SystemEvents(Records[SystemEvent]):
    """The events that one wait took."""


class RegisteredSystemEvents(EventSet):
    """The machine's events since `register_events`. Recording stops when this is dropped."""

    def __init__(self, mask: int) -> None:
        super().__init__("system_event_set")
        call("system_register_events", mask, self._handle)

    def wait(self, timeout_ms: int = 0, buffer_size: int = 1) -> SystemEvents:
        """Take up to `buffer_size` events, or raise `NvmlTimeoutError` if none comes within `timeout_ms`."""
        buffer_size = as_integer("buffer_size", buffer_size, 1)
        # One at a time, because cuda-bindings 13.3 fails, and loses the events, when a buffer is not filled.
        events = self._take_one(timeout_ms)
        with suppress(nvml.TimeoutError):
            while len(events) < buffer_size and (more := self._take_one(1)):
                events += more
        return SystemEvents(events)

    def _take_one(self, timeout_ms: int) -> list[SystemEvent]:
        return list(map(SystemEvent, items(self._wait("system_event_set_wait", timeout_ms, 1))))


def register_events(events: SystemEventType | str | Iterable[SystemEventType | str]) -> RegisteredSystemEvents:
    """Start recording GPUs being bound to the driver or unbound. Take the events with the result's `wait`."""
    return RegisteredSystemEvents(event_mask(SystemEventType, events))
