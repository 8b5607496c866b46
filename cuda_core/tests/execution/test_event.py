from multiprocessing.reduction import ForkingPickler

import pytest

from cuda.core import EventOptions
from support import busy, driver, spin, start_script

TIMED = {"timing_enabled": True}


def flags(event):
    return event.is_timing_enabled, event.is_blocking_sync, event.is_ipc_enabled


def test_a_new_event_is_untimed_and_done(device):
    event = device.create_event()
    assert isinstance(event.handle, driver.CUevent)
    assert repr(event) == f"<Event handle={int(event.handle):#x}>"
    assert flags(event) == (False, False, False)
    assert (event.device, event.context) == (device, device.context)
    assert event.is_done is True
    event.sync()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (TIMED, (True, False, False)),
        (EventOptions(blocking_sync=True), (False, True, False)),
        (EventOptions(None, None, None), (False, False, False)),
    ],
)
def test_options_set_the_flags(device, stream, options, expected):
    assert flags(device.create_event(options)) == flags(stream.record(options=options)) == expected


def test_an_event_can_be_recorded_again(stream):
    event = stream.record()
    event.sync()
    with busy(stream):
        assert event.is_done
        assert stream.record(event) is event
        assert event.is_done is False
    event.sync()
    assert event.is_done


def test_subtraction_gives_the_drivers_milliseconds(stream):
    start, end = stream.record(options=TIMED), stream.record(options=TIMED)
    end.sync()
    assert end - start == driver.cuEventElapsedTime(start.handle, end.handle)[1] >= 0


@pytest.mark.gpu
def test_elapsed_time_covers_the_work_between(stream):
    start = stream.record(options=TIMED)
    spin(stream, 0.02)
    end = stream.record(options=TIMED)
    end.sync()
    assert end - start >= 19


def test_each_reason_not_to_subtract_has_its_own_message(device, stream):
    def message(end, start):
        with pytest.raises(RuntimeError) as error:
            end - start
        return str(error.value)

    timed, untimed, unrecorded = stream.record(options=TIMED), stream.record(), device.create_event(TIMED)
    stream.sync()
    with busy(stream):
        unfinished = message(stream.record(options=TIMED), timed)
    assert "timing" in message(untimed, timed) == message(timed, untimed)
    assert "record" in message(unrecorded, timed) == message(timed, unrecorded)
    assert len({unfinished, message(untimed, timed), message(unrecorded, timed)}) == 3


def test_only_events_subtract(device):
    with pytest.raises(TypeError):
        device.create_event(TIMED) - 1


def test_ipc_options_are_checked(stream):
    with pytest.raises(TypeError, match=r"(?i)timing"):
        stream.record(options=EventOptions(timing_enabled=True, ipc_enabled=True))
    with pytest.raises(RuntimeError, match=r"(?i)ipc"):
        _ = stream.record().ipc_descriptor


USES = {
    "sync": lambda event, stream: event.sync(),
    "is_done": lambda event, stream: event.is_done,
    "device": lambda event, stream: event.device,
    "context": lambda event, stream: event.context,
    "is_timing_enabled": lambda event, stream: event.is_timing_enabled,
    "record": lambda event, stream: stream.record(event),
    "wait": lambda event, stream: stream.wait(event),
    "subtract": lambda event, stream: stream.record(options=TIMED) - event,
}


@pytest.mark.parametrize("use", USES)
def test_a_closed_event_refuses_use(stream, use):
    event = stream.record(options=TIMED)
    event.close()
    event.close()
    assert (event.is_closed, int(event.handle)) == (True, 0)
    with pytest.raises(RuntimeError, match="closed"):
        USES[use](event, stream)


def test_closing_an_event_does_not_undo_a_wait_for_it(device, stream):
    follower = device.create_stream()
    with busy(stream):
        event = stream.record()
        follower.wait(event)
        event.close()
        assert not follower.record().is_done


@pytest.mark.extension
def test_an_event_is_a_context_manager(stream):
    with stream.record() as event:
        assert not event.is_closed
    assert event.is_closed


@pytest.mark.extension
def test_a_descriptor_of_the_wrong_length_is_refused(stream):
    rebuild, (name, *rest) = stream.record(options={"ipc_enabled": True}).ipc_descriptor.__reduce__()
    for damaged in (b"", name[:-1], name + b"x"):
        with pytest.raises(ValueError, match=f"64 bytes, but this has {len(damaged)}"):
            rebuild(damaged, *rest)


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.extension
def test_another_process_sees_a_shared_event_finish(device, stream):
    source = """
        import pickle
        from cuda.core import Device
        Device().set_current()
        event = pickle.loads(bytes.fromhex(input()))
        print("opened", flush=True)
        input()
        print(event.is_done, flush=True)
        event.sync()
        print(event.is_done)
    """
    event = stream.record(options=EventOptions(ipc_enabled=True))
    with start_script(source) as child:

        def ask(line):
            print(line, file=child.stdin, flush=True)
            return child.stdout.readline()

        assert ask(ForkingPickler.dumps(event).hex()) == "opened\n"
        with busy(stream, limit=30):
            stream.record(event)
            assert ask("") == "False\n"
        assert child.communicate(timeout=30) == ("True\n", "")
