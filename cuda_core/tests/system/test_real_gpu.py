"""Read-only checks against the real NVML."""

import os
import subprocess

import pytest

import cuda.core
from cuda.core import system
from system.readings import READINGS, has_type_of

pytestmark = pytest.mark.gpu

UNAVAILABLE = (system.NotSupportedError, system.NoPermissionError, system.NotFoundError, system.NotReadyError)
MAY_BE_NONE = ("addressing_mode", "performance_state", "signal_type")


@pytest.fixture
def gpu():
    return cuda.core.Device(0).to_system_device()


def nvidia_smi(gpu, *fields):
    command = ["nvidia-smi", f"--id={gpu.uuid}", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    return subprocess.check_output(command, text=True).strip().split(", ")


def test_readings_agree_with_nvidia_smi(gpu):
    pci = gpu.pci_info
    ours = {
        "name": gpu.name,
        "uuid": gpu.uuid,
        "index": gpu.index,
        "count": system.get_num_devices(),
        "pci.bus_id": gpu.pci_bus_id,
        "pci.device_id": f"0x{pci.device_id:04X}{pci.vendor_id:04X}",
        "pcie.link.gen.max": pci.link_generation,
        "pcie.link.width.max": pci.max_link_width,
        "compute_cap": "{}.{}".format(*gpu.cuda_compute_capability),
        "clocks.max.sm": gpu.get_clock("sm").get_max_mhz(),
        "clocks.max.memory": gpu.get_clock("memory").get_max_mhz(),
        "persistence_mode": "Enabled" if gpu.is_persistence_mode_enabled else "Disabled",
    }
    assert dict(zip(ours, nvidia_smi(gpu, *ours), strict=True)) == {field: str(ours[field]) for field in ours}

    version, memory, temperature = nvidia_smi(gpu, "driver_version", "memory.total", "temperature.gpu")
    assert system.get_kernel_mode_driver_version() == tuple(map(int, version.split(".")))
    assert gpu.memory_info.total / 2**20 == pytest.approx(int(memory), abs=1)
    assert gpu.temperature.get_sensor() == pytest.approx(int(temperature), abs=15)


def test_cuda_and_nvml_devices_map_to_each_other(gpu):
    device = cuda.core.Device(0)
    assert gpu.to_cuda_device() is device
    assert gpu.uuid_without_prefix == device.uuid
    assert gpu.cuda_compute_capability == tuple(device.compute_capability)
    assert system.Device(pci_bus_id=gpu.pci_bus_id).uuid == system.Device(index=gpu.index).uuid == gpu.uuid


def test_process_name_is_this_interpreter():
    assert "py" in system.get_process_name(os.getpid())


def test_every_reading_has_its_type_or_is_unavailable(gpu):
    wrong, read = {}, 0
    for source, example in READINGS.items():
        try:
            value = eval(source, {"system": system, "device": gpu})
        except UNAVAILABLE:
            continue
        except Exception as error:
            # A GPU may have no fans or links, and NVML refuses a whole GPU's attributes and a GPU as its own peer.
            absent = isinstance(error, ValueError) and ("get_fan(" in source or "get_nvlink(" in source)
            refused = isinstance(error, system.InvalidArgumentError) and (".attributes" in source or "p2p" in source)
            if not absent and not refused:
                wrong[source] = error
            continue
        read += 1
        if not has_type_of(value, example) and not (value is None and source.endswith(MAY_BE_NONE)):
            wrong[source] = value
    assert wrong == {}
    assert read > len(READINGS) / 3


def test_waiting_for_an_event_times_out(gpu):
    if "double_bit_ecc_error" not in gpu.get_supported_event_types():
        pytest.skip("this GPU does not report ECC errors")
    with pytest.raises(system.NvmlTimeoutError):
        gpu.register_events("double_bit_ecc_error").wait(150)
