import pytest

from cuda.core import system
from system.nvml_stand_in import EVENT_SET, GPU1, SYSTEM_EVENT_SET

extension = pytest.mark.extension


@pytest.mark.parametrize(("events", "mask"), [("'clock'", 16), ("['pstate', typing.EventType.CLOCK, 'clock']", 20)])
def test_device_events_are_registered_as_a_mask(stand_in, events, mask):
    assert ("DeviceRegisterEvents", GPU1, mask, EVENT_SET) in stand_in.run(f"device.register_events({events}); 0").calls


def test_xid_error_has_its_details(stand_in):
    source = "e = device.register_events('xid_critical_error').wait(5); "
    source += "e.event_type, e.event_data, e.gpu_instance_id, e.compute_instance_id"
    assert stand_in.value(source) == ("xid_critical_error", 79, 5, 6)


@extension
def test_event_knows_its_device(stand_in):
    assert stand_in.value("device.register_events('clock').wait(5).device.index") == 1


def test_system_events_name_their_gpus(stand_in):
    source = "[(e.event_type, e.device.index) for e in system.register_events(['bind', 'unbind']).wait(5, 8)]"
    outcome = stand_in.run(source)
    assert outcome.value == [("bind", 1), ("unbind", 0)]
    assert ("registered", 3, SYSTEM_EVENT_SET) in outcome.calls
    assert stand_in.value("len(system.register_events('bind').wait(5))") == 1


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("device.register_events('boom')", ValueError),
        ("device.register_events(4)", TypeError),
        ("system.register_events('clock')", ValueError),
        (
            "answers.update(EventSetWait_v2=(GPU1, 16, 0, 0, 0)); device.register_events('clock').wait().event_data",
            ValueError,
        ),
        ("answers.update(EventSetWait_v2=TIMEOUT); device.register_events('clock').wait(1)", system.NvmlTimeoutError),
        ("answers.update(SystemEventSetWait=TIMEOUT); system.register_events('bind').wait(1)", system.NvmlTimeoutError),
        pytest.param("device.register_events('clock').wait(-1)", ValueError, marks=extension),
        pytest.param("system.register_events('bind').wait(1, 0)", ValueError, marks=extension),
    ],
)
def test_failure_has_its_type(stand_in, source, error):
    assert stand_in.run(source).error is error


@pytest.mark.parametrize(
    ("source", "freed"),
    [
        ("device.register_events('clock'); 0", ("EventSetFree", EVENT_SET)),
        ("system.register_events('bind'); 0", ("SystemEventSetFree",)),
        (
            "answers.update(DeviceRegisterEvents=NOT_SUPPORTED); device.register_events('clock')",
            ("EventSetFree", EVENT_SET),
        ),
    ],
)
def test_dropped_event_set_is_freed_once(stand_in, source, freed):
    assert stand_in.run(source).calls.count(freed) == 1


@extension
def test_long_wait_returns_to_python_often_enough_for_ctrl_c(stand_in):
    outcome = stand_in.run("answers.update(EventSetWait_v2=TIMEOUT); device.register_events('clock').wait(250)")
    assert outcome.error is system.NvmlTimeoutError
    assert [call[2] for call in outcome.calls if call[0] == "EventSetWait_v2"] == [100, 100, 50]
