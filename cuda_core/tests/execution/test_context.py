"""Objects work in their own context, and leave the caller's as it was."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cuda.core import LEGACY_DEFAULT_STREAM, Device, LaunchConfig, launch
from support import call, compile_kernel, current_context, driver, run_script

EMPTY = 'extern "C" __global__ void empty() {}'


@pytest.fixture
def second(device):
    """Device 1, ready for use, while device 0 is current."""
    Device(1).set_current()
    device.set_current()
    return Device(1)


def use_everything(device):
    """Returns the stream's context and a byte that went through the device."""
    stream = device.create_stream()
    event = device.create_event()
    buffer = device.allocate(4, stream=stream)
    buffer.fill(7, stream=stream)
    launch(stream, LaunchConfig(grid=1, block=1), compile_kernel(EMPTY, "empty"))
    host = np.zeros(4, "u1")
    buffer.copy_to(host, stream=stream)
    stream.wait(stream.record(event))
    event.sync()
    stream.sync()
    device.sync()
    assert buffer.device_id == event.device.device_id == stream.device.device_id == device.device_id
    return int(call(driver.cuStreamGetCtx, stream.handle)), host[3]


def test_a_devices_context_is_the_primary_one(device):
    context = device.context
    assert isinstance(context.handle, driver.CUcontext)
    assert int(context.handle) == current_context()
    assert repr(context) == f"<Context handle={current_context():#x} device=0>"
    assert not context.is_green
    assert not context.is_closed


def test_the_current_context_cannot_be_closed(device):
    with pytest.raises(RuntimeError, match="current"):
        device.context.close()
    assert not device.context.is_closed


def test_set_current_takes_only_a_context(device):
    assert device.set_current(device.context) == device.context
    with pytest.raises(TypeError):
        device.set_current(1)


@pytest.mark.multi_gpu
def test_set_current_returns_the_context_to_go_back_to(device, second):
    previous = second.set_current(second.context)
    assert (previous, Device()) == (device.context, second)
    assert second.set_current(previous) == second.context
    assert Device() is device


@pytest.mark.multi_gpu
def test_a_stream_is_made_on_its_own_device(device, second):
    stream = second.create_stream()
    assert stream.context == second.context != device.context
    assert int(call(driver.cuStreamGetCtx, stream.handle)) == int(second.context.handle)
    assert current_context() == int(device.context.handle)


@pytest.mark.multi_gpu
def test_a_default_stream_belongs_to_whichever_context_is_current(device, second):
    for current in (device, second, device):
        current.set_current()
        assert LEGACY_DEFAULT_STREAM.device is current
        assert LEGACY_DEFAULT_STREAM.context == current.context
        assert LEGACY_DEFAULT_STREAM.record().device is current


@pytest.mark.multi_gpu
def test_a_stream_waits_for_one_on_another_device(stream, second):
    other = second.create_stream()
    stream.wait(other)
    stream.wait(other.record())
    stream.sync()
    assert Device().device_id == 0


@pytest.mark.extension
@pytest.mark.multi_gpu
def test_another_device_is_usable_and_the_current_one_stays(device):
    before = current_context()
    assert use_everything(Device(1)) == (int(Device(1).context.handle), 7)
    assert current_context() == before


@pytest.mark.extension
def test_a_thread_with_no_context_can_use_a_device_and_still_has_none(device):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(use_everything, device).result() == (current_context(), 7)
        assert pool.submit(current_context).result() == 0


@pytest.mark.extension
def test_a_context_that_another_library_pushed_is_left_alone(device):
    primary = current_context()
    parameters = [] if hasattr(driver, "cuCtxCreate_v3") else [None]  # cuda-bindings 12 takes none.
    foreign = call(driver.cuCtxCreate, *parameters, 0, 0)
    try:
        assert use_everything(device) == (primary, 7)
        assert current_context() == int(foreign)
        assert int(LEGACY_DEFAULT_STREAM.context.handle) == int(foreign)
    finally:
        call(driver.cuCtxDestroy, foreign)


@pytest.mark.extension
def test_nothing_needs_set_current():
    source = """
        from cuda.core import Device
        stream = Device().create_stream()
        Device().allocate(16, stream=stream).fill(0, stream=stream)
        stream.record().sync()
        Device().sync()
        print(Device().context == stream.context)
    """
    assert run_script(source).stdout == "True\n"


@pytest.mark.extension
def test_with_a_device_restores_having_no_context(device):
    def enter_and_leave():
        with Device(0) as entered:
            inside = entered.device_id, current_context()
        return inside, current_context()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(enter_and_leave).result() == ((0, current_context()), 0)


@pytest.mark.extension
@pytest.mark.multi_gpu
def test_with_a_device_nests_and_survives_an_exception(device):
    with pytest.raises(KeyError), Device(1):
        with Device(0), Device(1):
            assert Device().device_id == 1
        assert Device().device_id == 1
        raise KeyError
    assert Device() is device
