"""What a device is made of, and what is using it."""

from typing import Any

from cuda.bindings import nvml

from cuda.core.system._calls import NvmlObject, pair
from cuda.core.system._nvml import Field, Item, Record


class DeviceAttributes(Record):
    """The share of a GPU that a MIG device has."""

    multiprocessor_count = Field(int, "multiprocessor_count", "Streaming multiprocessors.")
    shared_copy_engine_count = Field(int, "shared_copy_engine_count", "Copy engines.")
    shared_decoder_count = Field(int, "shared_decoder_count", "Video decoders.")
    shared_encoder_count = Field(int, "shared_encoder_count", "Video encoders.")
    shared_jpeg_count = Field(int, "shared_jpeg_count", "JPEG engines.")
    shared_ofa_count = Field(int, "shared_ofa_count", "Optical flow accelerators.")
    gpu_instance_slice_count = Field(int, "gpu_instance_slice_count", "Slices in its GPU instance.")
    compute_instance_slice_count = Field(int, "compute_instance_slice_count", "Slices in its compute instance.")
    memory_size_mb = Field(int, "memory_size_mb", "Memory, in MiB.")


class MemoryInfo(Record):
    """A device's memory, over all processes."""

    total = Field(int, "total", "Bytes installed.")
    reserved = Field(int, "reserved", "Bytes that the driver and firmware keep.")
    used = Field(int, "used", "Bytes allocated.")
    free = Field(int, "free", "Bytes left.")


class BAR1MemoryInfo(MemoryInfo):
    """The window through which the CPU and other PCIe devices reach device memory. It has no `reserved`."""

    total = Field(int, "bar1_total", "Bytes in the window.")
    used = Field(int, "bar1_used", "Bytes mapped.")
    free = Field(int, "bar1_free", "Bytes left.")


class Utilization(Record):
    """How busy a device was in NVML's last sample period, which lasts between 1/6 s and 1 s."""

    gpu = Field(int, "gpu", "Percent of the time that a kernel was running.")
    memory = Field(int, "memory", "Percent of the time that device memory was being read or written.")


class RepairStatus(Record):
    """Faulty units that are waiting to be swapped for spares."""

    channel_repair_pending = Field(bool, "b_channel_repair_pending", "Whether a memory channel is.")
    tpc_repair_pending = Field(bool, "b_tpc_repair_pending", "Whether a texture processing cluster is.")


class ProcessInfo(Item):
    """A process that has a compute context on a device."""

    pid = Field(int, "pid", "Its process id.")
    used_gpu_memory = Field(int, "used_gpu_memory", "Bytes of device memory that it holds.")

    def __init__(self, structure: Any, device: NvmlObject) -> None:
        super().__init__(structure)
        self._device, self._instances = device, pair((structure.gpu_instance_id, structure.compute_instance_id))

    @property
    def gpu_instance_id(self) -> int:
        """Its GPU instance. Raises `NotSupportedError` unless it was listed by a MIG device."""
        return self._instance(0)

    @property
    def compute_instance_id(self) -> int:
        """Its compute instance. Raises `NotSupportedError` unless it was listed by a MIG device."""
        return self._instance(1)

    def _instance(self, which: int) -> int:
        if not self._device._call("device_is_mig_device_handle"):
            raise _not_supported(f"Process {self.pid} has no instance ids, because its device is not a MIG device.")
        return self._instances[which]


def _not_supported(message: str) -> Exception:
    error: Exception = nvml.NotSupportedError(nvml.Return.ERROR_NOT_SUPPORTED)
    error.args = (message,)
    return error
