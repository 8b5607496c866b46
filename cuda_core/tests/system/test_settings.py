"""Calls that change a GPU. They are source text, which only the stand-in's process runs."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cuda.core import system
from system.nvml_stand_in import GPU1


@pytest.mark.parametrize(
    ("source", "call"),
    [
        ("device.is_persistence_mode_enabled = True", ("DeviceSetPersistenceMode", GPU1, 1)),
        ("device.is_persistence_mode_enabled = False", ("DeviceSetPersistenceMode", GPU1, 0)),
        ("device.mig.mode = True", ("DeviceSetMigMode", GPU1, 1)),
        ("device.mig.mode = False", ("DeviceSetMigMode", GPU1, 0)),
        ("device.get_fan(1).speed = 65", ("DeviceSetFanSpeed_v2", GPU1, 1, 65)),
        ("device.get_fan(1).set_default_speed()", ("DeviceSetDefaultFanSpeed_v2", GPU1, 1)),
        ("device.clear_field_values([1, (2, 3)])", ("cleared", [(1, 0), (2, 3)])),
        ("device.set_cpu_affinity()", ("DeviceSetCpuAffinity", GPU1)),
        ("device.clear_cpu_affinity()", ("DeviceClearCpuAffinity", GPU1)),
    ],
)
def test_setting_reaches_nvml(stand_in, source, call):
    outcome = stand_in.run(source)
    assert (outcome.error, outcome.calls[-1], outcome.warnings) == (None, call, [])


def test_clearing_no_fields_calls_nothing(stand_in):
    outcome = stand_in.run("device.clear_field_values([])")
    assert (outcome.error, outcome.calls) == (None, [])


def test_refused_setting_raises(stand_in):
    source = "answers.update(DeviceSetPersistenceMode=Status(4)); device.is_persistence_mode_enabled = True"
    assert stand_in.run(source).error is system.NoPermissionError


@pytest.mark.extension
@pytest.mark.parametrize("target", ["device.is_persistence_mode_enabled", "device.mig.mode", "device.get_fan().speed"])
@pytest.mark.parametrize("value", ["off", "0", None])
def test_text_is_not_taken_for_a_setting(stand_in, target, value):
    outcome = stand_in.run(f"{target} = {value!r}")
    assert outcome.error is TypeError
    assert not [call for call in outcome.calls if "Set" in call[0]]


@pytest.mark.extension
def test_mig_mode_that_stays_pending_warns(stand_in):
    outcome = stand_in.run("answers.update(DeviceSetMigMode=19); device.mig.mode = True")
    assert (outcome.error, outcome.warnings) == (None, [(RuntimeWarning, "<test>")])


def test_stand_in_refuses_to_run_beside_another_nvml(stand_in, tmp_path):
    other = shutil.copy(stand_in.value("Path(sys.argv[1], 'libnvidia-ml.so.1')"), tmp_path / "libnvidia-ml.so.2")
    source = f"""
from nvml_stand_in import *
path = load(Path({str(tmp_path)!r}))
ctypes.CDLL({str(other)!r})
require_only(path)"""
    done = subprocess.run([sys.executable, "-c", source], cwd=Path(__file__).parent, capture_output=True, text=True)
    assert done.returncode == 1
    assert "refusing to run" in done.stderr
