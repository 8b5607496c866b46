"""A GPU as NVML sees it."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial

from cuda.bindings import nvml

from cuda.core._execution.device import Device as CudaDevice
from cuda.core.system._board import (
    BAR1MemoryInfo,
    DeviceAttributes,
    MemoryInfo,
    ProcessInfo,
    RepairStatus,
    Utilization,
)
from cuda.core.system._calls import (
    NvmlObject,
    as_requests,
    call,
    code_of,
    find_by_uuid,
    make,
    pair,
    without_prefix,
)
from cuda.core.system._clocks import GpuDynamicPstatesInfo, known_pstate, known_pstates
from cuda.core.system._events import DeviceEvents, event_mask
from cuda.core.system._fields import only_value
from cuda.core.system._links import NvlinkInfo, PciInfo
from cuda.core.system._nvml import Part, Reading, Setting, as_number, check_index, items, set_bits
from cuda.core.system._parts import BaseGpu, InforomInfo
from cuda.core.system._thermal import CoolerInfo, FanInfo, Temperature
from cuda.core.system.typing import (
    AddressingMode,
    AffinityScope,
    ClocksEventReasons,
    DeviceArch,
    EventType,
    FieldId,
    GpuTopologyLevel,
)

BRANDS = (
    "Unknown", "Quadro", "Tesla", "NVS", "GRID", "GeForce", "Titan", "NVIDIA vApps", "NVIDIA VPC", "NVIDIA VCS",
    "NVIDIA VWS", "NVIDIA vGaming", "Quadro RTX", "NVIDIA RTX", "NVIDIA", "GeForce RTX", "Titan RTX", "NVIDIA DLA",
    "NVIDIA vGameDev", "NVIDIA NPU",
)  # fmt: skip


def brand_name(code: int) -> str:
    return BRANDS[code if 0 <= code < len(BRANDS) else 0]


@cache
def architecture(code: int) -> DeviceArch:
    return next((arch for arch in DeviceArch if arch == code), DeviceArch.UNKNOWN)


class MigInfo(NvmlObject):
    """How a GPU is divided into MIG (Multi-Instance GPU) devices."""

    is_mig_device = Reading(bool, "is_mig_device_handle", "Whether this is a MIG device and not a whole GPU.")
    pending_mode = Reading(lambda modes: bool(modes[1]), "mig_mode", "What `mode` will be after the next reset.")
    device_count = Reading(int, "max_mig_device_count", "How many MIG devices the GPU has room for.")
    parent = Reading(
        lambda handle: Device._from_handle(handle),
        "device_handle_from_mig_device_handle",
        "The GPU that a MIG device is part of.",
    )

    @property
    def mode(self) -> bool:
        """Whether MIG is on. Setting it needs root and may reset the GPU; it warns if the change is left pending."""
        return bool(self._call("device_get_mig_mode")[0])

    @mode.setter
    def mode(self, on: bool) -> None:
        if status := self._call("device_set_mig_mode", bool(as_number("MigInfo.mode", on))):
            reason = nvml.error_string(status)
            warnings.warn(f"The new MIG mode is pending, not active: {reason}.", RuntimeWarning, stacklevel=2)

    def get_device_by_index(self, index: int) -> Device:
        """The MIG device in one of the `device_count` places. Raises `NotFoundError` if that place is empty."""
        device: Device = make(Device, self._call("device_get_mig_device_handle_by_index", index))
        return device

    def get_all_devices(self) -> Iterator[Device]:
        """The MIG devices that exist on this GPU."""
        for index in range(self.device_count):
            try:
                device = self.get_device_by_index(index)
            except nvml.NotFoundError:
                continue
            yield device


class Device(BaseGpu):
    """A GPU or MIG instance, for monitoring and management. It needs no CUDA context, and makes none.

    Give exactly one of `index`, `uuid` (with or without its "GPU-" prefix) and `pci_bus_id`. NVML ignores
    CUDA_VISIBLE_DEVICES and has its own order, so `index` need not be CUDA's device id. Attributes are read afresh
    each time; one that the hardware lacks raises `NotSupportedError`.
    """

    __module__ = "cuda.core.system"  # Pickles name the class by this, so they survive a move of this file.

    name = Reading(str, "name", "The product name.")
    brand = Reading(brand_name, "brand", 'The product line, or "Unknown".')
    arch = Reading(architecture, "architecture", "The architecture.")
    cuda_compute_capability = Reading(pair, "cuda_compute_capability", "(major, minor).")
    index = Reading(int, "index", "Its place in NVML's order, which can change at a reboot.")
    uuid = Reading(str, "uuid", 'The UUID, usually starting "GPU-" or "MIG-".')
    uuid_without_prefix = Reading(without_prefix, "uuid", "The UUID as CUDA writes it.")
    serial = Reading(str, "serial", "The board's serial number.")
    module_id = Reading(int, "module_id", "Its position on a baseboard, or 0 if it is not on one.")
    minor_number = Reading(int, "minor_number", "The N of /dev/nvidiaN.")
    numa_node_id = Reading(int, "numa_node_id", "Its NUMA node, where GPUs are NUMA nodes themselves.")
    attributes = Reading(DeviceAttributes, "attributes_v2", "The engines and memory of a MIG device.")
    addressing_mode = Reading(AddressingMode._find, "addressing_mode.value", "How it reaches pageable memory, or None.")
    is_c2c_enabled = Reading(bool, "c2c_mode_info_v.is_c2c_enabled", "Whether NVLink-C2C is on.")
    is_display_connected = Reading(bool, "display_mode", "Whether a monitor is plugged in.")
    is_display_active = Reading(bool, "display_active", "Whether it holds a screen, with or without a monitor.")
    is_persistence_mode_enabled = Setting(
        bool, "persistence_mode", "Whether the driver stays loaded with no clients. Setting it needs root."
    )

    memory_info = Reading(MemoryInfo, "memory_info_v2", "Memory in use and free.")
    bar1_memory_info = Reading(BAR1MemoryInfo, "bar1_memory_info", "The PCIe window onto its memory.")
    utilization = Reading(Utilization, "utilization_rates", "How busy it has just been.")
    repair_status = Reading(RepairStatus, "repair_status", "Repairs that are pending.")
    cooler = Reading(CoolerInfo, "cooler_info", "Its cooler.")
    num_fans = Reading(int, "num_fans", "How many fans it has.")
    temperature = Part(Temperature, "Its temperatures and their thresholds.")
    inforom = Part(InforomInfo, "Its board's InfoROM.")
    mig = Part(MigInfo, "Its MIG mode and instances.")

    performance_state = Reading(known_pstate, "performance_state", "From 0 (fastest) to 15, or None if unknown.")
    supported_pstates = Reading(known_pstates, "supported_performance_states", "Its performance states.")
    dynamic_pstates_info = Reading(GpuDynamicPstatesInfo, "dynamic_pstates_info", "The load on each domain.")
    current_clock_event_reasons = Reading(
        ClocksEventReasons._unpack, "current_clocks_event_reasons", "What is holding its clocks down."
    )
    supported_clock_event_reasons = Reading(
        ClocksEventReasons._unpack, "supported_clocks_event_reasons", "What it can report as holding its clocks down."
    )
    is_auto_boosted_clocks_enabled = Reading(
        lambda on: (bool(on[0]), bool(on[1])),
        "auto_boosted_clocks_enabled",
        "Whether auto boost is on: (now, by default).",
    )

    @classmethod
    def _from_uuid(cls, uuid: str) -> Device:
        device: Device = make(cls, find_by_uuid(uuid))
        return device

    def __eq__(self, other: object) -> bool:
        return self._handle == other._handle if isinstance(other, Device) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._handle)

    def __reduce__(self) -> tuple[Callable[[], Device], tuple[()]]:
        # A handle is an address in this process only.
        return partial(type(self), uuid=self.uuid), ()

    @classmethod
    def get_device_count(cls) -> int:
        """How many GPUs the machine has."""
        return int(call("device_get_count_v2"))

    @classmethod
    def get_all_devices(cls) -> Iterator[Device]:
        """Every GPU, in index order."""
        return (cls(index=index) for index in range(cls.get_device_count()))

    @classmethod
    def get_all_devices_with_cpu_affinity(cls, cpu_index: int) -> Iterator[Device]:
        """The GPUs that are close to a CPU."""
        return map(cls._from_handle, call("system_get_topology_gpu_set", cpu_index))

    def get_topology_nearest_gpus(self, level: GpuTopologyLevel | str) -> Iterator[Device]:
        """The GPUs that are joined to this one at `level`."""
        return map(self._from_handle, self._call("device_get_topology_nearest_gpus", code_of(GpuTopologyLevel, level)))

    def to_cuda_device(self) -> CudaDevice:
        """The `cuda.core.Device` with this UUID. Raises `RuntimeError` if CUDA sees none."""
        uuid = self.uuid_without_prefix
        for device in CudaDevice.get_all_devices():
            if device.uuid == uuid:
                return device
        raise RuntimeError(f"CUDA has no device {self.uuid}: CUDA_VISIBLE_DEVICES hides it, or MIG has divided it.")

    @property
    def pci_info(self) -> PciInfo:
        """Its PCI identity and link. Raises `RuntimeError` for a device that has none, such as a MIG device."""
        try:
            return PciInfo(self._call("device_get_pci_info_ext"), self._handle)
        except nvml.InvalidArgumentError as error:
            raise RuntimeError("This device is not on a PCI bus. If it is a MIG device, ask mig.parent.") from error

    @property
    def pci_bus_id(self) -> str:
        """Its PCI address, as domain:bus:device.function."""
        return self.pci_info.bus_id

    @property
    def compute_running_processes(self) -> list[ProcessInfo]:
        """The processes that have a compute context on it; those that only draw are left out."""
        return [ProcessInfo(process, self) for process in items(self._call("device_get_compute_running_processes_v3"))]

    def get_fan(self, fan: int = 0) -> FanInfo:
        """One of its `num_fans` fans."""
        check_index("fan", fan, self.num_fans)
        return FanInfo(self._handle, fan)

    def get_nvlink_count(self) -> int:
        """How many NVLinks it has, up or down."""
        return int(only_value(self._call("device_get_field_values", [(FieldId.DEV_NVLINK_LINK_COUNT, 0)])))

    def get_nvlink(self, link: int) -> NvlinkInfo:
        """One of its NVLinks."""
        check_index("NVLink", link, self.get_nvlink_count())
        return NvlinkInfo(self, link)

    def get_nvlinks(self) -> Iterator[NvlinkInfo]:
        """All its NVLinks."""
        return (NvlinkInfo(self, link) for link in range(self.get_nvlink_count()))

    def clear_field_values(self, field_ids: Iterable[int | tuple[int, int]]) -> None:
        """Reset counters for every user of the GPU. They are named as for `get_field_values`."""
        if requests := as_requests(field_ids):
            self._call("device_clear_field_values", requests)

    def get_cpu_affinity(self, scope: AffinityScope | str = AffinityScope.NODE) -> list[int]:
        """The CPUs that are closest to it."""
        return self._affinity("device_get_cpu_affinity_within_scope", scope)

    def get_memory_affinity(self, scope: AffinityScope | str = AffinityScope.NODE) -> list[int]:
        """The NUMA nodes, or the sockets, whose memory is closest to it."""
        return self._affinity("device_get_memory_affinity", scope)

    def _affinity(self, function: str, scope: str) -> list[int]:
        words = (os.sysconf("SC_NPROCESSORS_CONF") + 63) // 64
        return set_bits(self._call(function, words, code_of(AffinityScope, scope)))

    def set_cpu_affinity(self) -> None:
        """Bind the calling thread to the CPUs that are closest to this device."""
        self._call("device_set_cpu_affinity")

    def clear_cpu_affinity(self) -> None:
        """Let the calling thread run on any CPU again."""
        self._call("device_clear_cpu_affinity")

    def get_supported_event_types(self) -> list[EventType]:
        """What `register_events` can record on this device."""
        return EventType._unpack(self._call("device_get_supported_event_types"))

    def register_events(self, events: EventType | str | Iterable[EventType | str]) -> DeviceEvents:
        """Start recording events of these types. Take them with the result's `wait`."""
        return DeviceEvents(self, event_mask(EventType, events))
