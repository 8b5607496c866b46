"""Reading, over the stand-in."""

import pydoc
import subprocess
import sys

import pytest
from cuda.bindings import nvml

from cuda.core import system
from cuda.core.system import typing as t
from system.nvml_stand_in import GPU1, UUIDS
from system.readings import READINGS, has_type_of


def extension(*values):
    return pytest.param(*values, marks=pytest.mark.extension)


@pytest.mark.parametrize("source", READINGS)
def test_reading_has_the_value_that_nvml_gave(stand_in, source):
    value = stand_in.value(source)
    assert value == READINGS[source]
    assert has_type_of(value, READINGS[source])


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (f"system.Device(uuid={UUIDS[GPU1]}).index", 1),
        (f"system.Device(uuid={UUIDS[GPU1].decode()!r}).index", 1),
        ("system.Device(pci_bus_id='00000000:1B:00.0').index", 0),
        ("system.get_process_name(41)", "python"),
        ("system.get_topology_common_ancestor(device, device)", t.GpuTopologyLevel.HOSTBRIDGE),
        ("device.get_clock('sm').get_offsets(5).clock_offset_mhz", 15),
        ("device.get_clock('video').get_min_max_clock_of_pstate_mhz(15)", (203, 1815)),
        ("[device.temperature.get_threshold(each) for each in typing.TemperatureThresholds]", list(range(90, 98))),
        ("[each.current_temp for each in device.temperature.get_thermal_settings('all')]", [45, 50]),
        ("device.dynamic_pstates_info[7].dec_threshold", 27),
        ("device.mig.get_device_by_index(0).mig.parent.index", 1),
        ("device.mig.get_device_by_index(0).uuid_without_prefix[:9]", "99999999-"),
        ("device.mig.get_device_by_index(0).compute_running_processes[0].gpu_instance_id", 1),
        ("device.mig.get_device_by_index(0).compute_running_processes[0].compute_instance_id", 2),
        (
            "device.get_field_values([1, 2, 4, 5, 6, 7]).get_all_values()",
            [2.5, 2**32 - 1, 2**64 - 1, -(2**40), -7, 65535],
        ),
        ("device.get_field_values([1, (2, 7)])[-1].scope_id", 7),
        ("device.get_field_values([1])[0].field_id.name", "DEV_ECC_CURRENT"),
        ("device.get_field_values([8, 1])[1].value", 2.5),
        ("len(device.get_field_values([]))", 0),
        extension("device.get_field_values([3])[0].value", 2**40),
        extension(f"system.Device(uuid={UUIDS[GPU1][4:]}).index", 1),
        extension("system.Device(uuid='99999999-8888-7777-6666-555555555555').mig.is_mig_device", True),
        extension("len({device, system.Device(index=1), system.Device(index=0)})", 2),
        extension("repr(device.utilization)", "Utilization(gpu=70, memory=30)"),
    ],
)
def test_arguments_select_what_is_read(stand_in, source, expected):
    assert stand_in.value(source) == expected


@pytest.mark.parametrize(
    ("answer", "source", "expected"),
    [
        ("DeviceGetBrand=99", "device.brand", "Unknown"),
        ("DeviceGetBrand=19", "device.brand", "NVIDIA NPU"),
        ("DeviceGetArchitecture=99", "device.arch.name", "UNKNOWN"),
        ("DeviceGetAddressingMode=0", "device.addressing_mode", None),
        ("DeviceGetPerformanceState=32", "device.performance_state", None),
        ("DeviceGetCoolerInfo=(0, 1)", "device.cooler.signal_type, device.cooler.target", (None, ["none"])),
        ("DeviceGetCurrentClocksEventReasons=0", "device.current_clock_event_reasons", []),
        ("DeviceGetP2PStatus=44", "system.get_p2p_status(device, device, 'read')", "unknown"),
        ("DeviceGetUUID=b'abcd-1234'", "device.uuid_without_prefix", "abcd-1234"),
        ("SystemGetDriverVersion=b'560.94'", "system.get_kernel_mode_driver_version()", (560, 94)),
        ("DeviceGetMaxMigDeviceCount=7", "[each.uuid[:4] for each in device.mig.get_all_devices()]", ["MIG-"]),
        ("DeviceGetComputeRunningProcesses_v3=NOT_SUPPORTED", "system.get_process_name(41)", "python"),
        (
            "DeviceGetComputeRunningProcesses_v3=lambda _, n, p: array(n, p, 'I', [])",
            "device.compute_running_processes",
            [],
        ),
        extension("DeviceGetSupportedEventTypes=1 << 40 | 4", "device.get_supported_event_types()", ["pstate"]),
        extension("DeviceGetCurrentClocksEventReasons=1 << 40 | 1", "device.current_clock_event_reasons", ["gpu_idle"]),
    ],
)
def test_unusual_answer_is_understood(stand_in, answer, source, expected):
    assert stand_in.value(f"answers.update({answer}); {source}") == expected


@pytest.mark.parametrize(
    ("source", "error", "words"),
    [
        ("system.Device()", ValueError, "exactly one"),
        ("system.Device(index=0, uuid='x')", ValueError, "exactly one"),
        ("system.Device(index=5)", system.InvalidArgumentError, "no device 5"),
        ("system.Device(uuid='nothing')", system.NotFoundError, "no device 'nothing'"),
        ("system.Device(uuid=3)", TypeError, "uuid"),
        ("system.get_process_name(1)", system.NotFoundError, "process_name"),
        ("system.get_p2p_status(device, 0, 'read')", TypeError, "to_system_device"),
        ("device.name = 'other'", AttributeError, "Device.name"),
        ("device.get_clock('core')", ValueError, "graphics, sm, memory, video"),
        ("device.get_cpu_affinity('core')", ValueError, "node, socket"),
        ("device.get_clock('sm').get_offsets(16)", ValueError, "16"),
        ("device.get_fan(2)", ValueError, "fan 2"),
        ("device.get_fan(-1)", ValueError, "fan -1"),
        extension("system.NvlinkInfo(device, -1)", ValueError, "link"),
        ("device.get_nvlink(3)", ValueError, "NVLink 3"),
        ("device.get_field_values(['a'])", ValueError, "'a'"),
        ("device.get_field_values([(1, 2, 3)])", ValueError, "(1, 2, 3)"),
        ("device.get_field_values([1, 8]).validate()", system.NotSupportedError, "field 8"),
        ("device.compute_running_processes[0].gpu_instance_id", system.NotSupportedError, "MIG"),
        ("device.mig.get_device_by_index(1)", system.NotFoundError, "mig_device"),
        ("answers.update(DeviceGetSerial=NOT_SUPPORTED); device.serial", system.NotSupportedError, "get_serial"),
        (
            "answers.update(DeviceValidateInforom=Status(14)); device.inforom.validate()",
            system.CorruptedInforomError,
            "inforom",
        ),
        ("answers.update(DeviceGetPciInfoExt=INVALID_ARGUMENT); device.pci_info", RuntimeError, "PCI"),
        ("answers.update(DeviceGetNvLinkVersion=0); device.get_nvlink(0).version", RuntimeError, "code 0"),
    ],
)
def test_failure_names_its_cause(stand_in, source, error, words):
    outcome = stand_in.run(source)
    assert outcome.error is error
    if hasattr(sys.modules["cuda.core"], "implementation"):  # NVIDIA's wording differs.
        assert words in outcome.message


@pytest.mark.extension
def test_function_that_the_driver_lacks_asks_for_a_newer_one(stand_in):
    outcome = stand_in.run("system._calls.call('device_get_vbios_version', GPU0)")
    assert issubclass(outcome.error, RuntimeError)
    assert "device_get_vbios_version" in outcome.message
    assert "newer" in outcome.message


@pytest.mark.extension
def test_pickled_device_is_found_again_by_uuid(stand_in):
    assert UUIDS[GPU1] in stand_in.value("pickle.dumps(device)")
    assert stand_in.value("b'cuda.core.system' in pickle.dumps(device) and b'._device' not in pickle.dumps(device)")
    assert stand_in.value("pickle.loads(pickle.dumps(device)) == device")


@pytest.mark.extension
@pytest.mark.parametrize("source", ["memory_info", "cooler", "dynamic_pstates_info", "get_field_values([1, 8])"])
def test_pickled_record_keeps_its_values(stand_in, source):
    copy, original = stand_in.value(f"it = device.{source}; repr(pickle.loads(pickle.dumps(it))), repr(it)")
    assert copy == original


@pytest.mark.extension
def test_a_record_that_a_release_pickled_as_text_loads(stand_in):
    stored = (
        b"ccopy_reg\n_reconstructor\n(ccuda.core.system._board\nMemoryInfo\nc__builtin__\nobject\nNtR"
        b"(dV_members\n(dVtotal\nI7\nsVreserved\nI1\nsVused\nI2\nsVfree\nI4\nssb."
    )
    assert stand_in.value(f"repr(pickle.loads({stored}))") == "MemoryInfo(total=7, reserved=1, used=2, free=4)"


def test_a_uuid_may_be_a_subclass_of_str(stand_in):
    assert stand_in.value("type(device)(uuid=type('Text', (str,), {})(device.uuid)).uuid == device.uuid")


def test_records_keep_the_values_of_their_moment(stand_in):
    source = """
load, sensors = device.utilization, device.temperature.get_thermal_settings("all")
answers.update(DeviceGetUtilizationRates=(1, 2), DeviceGetThermalSettings=(1, *[0] * 10))
later = device.utilization, device.temperature.get_thermal_settings("all")
load.gpu, sensors[0].current_temp, later[0].gpu, later[1][0].current_temp"""
    assert stand_in.value(source) == (70, 45, 1, 0)


@pytest.mark.extension
def test_forked_child_starts_nvml_again(stand_in):
    source = """
import os
if not (pid := os.fork()):
    device.name, device.name
    os._exit(calls.count(("Init_v2",)))
os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])"""
    assert stand_in.value(source) == 1


@pytest.mark.parametrize(
    ("architecture", "threshold", "warns"), [(7, "shutdown", 0), (8, "gpu_max", 1), (8, "gps_curr", 0)]
)
def test_thresholds_that_nvml_deprecates_warn(stand_in, architecture, threshold, warns):
    source = f"answers.update(DeviceGetArchitecture={architecture}); device.temperature.get_threshold({threshold!r})"
    assert [category for category, _ in stand_in.run(source).warnings] == [DeprecationWarning] * warns


def test_max_links_is_deprecated():
    with pytest.warns(DeprecationWarning, match="get_nvlink_count"):
        assert system.NvlinkInfo.max_links == nvml.NVLINK_MAX_LINKS


def test_errors_are_those_of_cuda_bindings():
    assert system.NotSupportedError is system.exceptions.NotSupportedError is nvml.NotSupportedError
    assert system.NvmlTimeoutError is system.TimeoutError is nvml.TimeoutError
    assert t.FieldId is nvml.FieldId


@pytest.mark.extension
@pytest.mark.parametrize("name", sorted(set(t.__all__) - {"FieldId"}))
def test_enum_numbers_are_those_of_cuda_bindings(name):
    theirs = getattr(nvml, {"AddressingMode": "DeviceAddressingModeType"}.get(name, name)).__members__
    spellings = {"ClockType.MEMORY": "MEM", "FanControlPolicy.TEMPERATURE_CONTROLLED": "SW"}
    too_new_for_some = {"BOARD_LIMIT", "RELIABILITY"}
    for member in getattr(t, name):
        ending = "_" + spellings.get(f"{name}.{member.name}", member.name)
        codes = {int(code) for label, code in theirs.items() if f"_{label}".endswith(ending)}
        assert getattr(member, "_code", member) in codes or (not codes and member.name in too_new_for_some)


@pytest.mark.extension
def test_help_describes_each_row():
    assert "The N of /dev/nvidiaN." in pydoc.render_doc(system.Device)


def test_import_does_not_load_nvml():
    source = "import cuda.core.system; print(open('/proc/self/maps').read())"
    assert "libnvidia-ml" not in subprocess.check_output([sys.executable, "-c", source], text=True)


@pytest.mark.extension
def test_missing_nvml_says_what_to_install(monkeypatch):
    from cuda.core.system._calls import _start_again

    def not_found():
        raise RuntimeError("a long list of the places searched")

    monkeypatch.setattr(nvml, "init_v2", not_found)
    _start_again()
    with pytest.raises(RuntimeError, match="Install the NVIDIA driver"):
        system.get_num_devices()
