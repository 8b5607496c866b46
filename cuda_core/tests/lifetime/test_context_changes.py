"""A finalizer or a signal handler can run wherever Python code does, and change the device there."""

import contextlib
import itertools
import sys
import threading

import numpy as np
import pytest

from cuda.core import Buffer, ContextOptions, Device, LaunchConfig, SMResourceOptions, launch
from cuda.core.utils import copy_batch
from support import compile_kernel, current_context

pytestmark = [pytest.mark.extension, pytest.mark.fake]


class Foreign:
    """An array whose library runs Python code in order to describe it."""

    def __init__(self, array):
        self.interface = array.__cuda_array_interface__ | {"stream": None}

    @property
    def __cuda_array_interface__(self):
        return self.interface


@contextlib.contextmanager
def change_device_at(position):
    """Make device 1 current at the block's Python call number `position`. Yields a list of the changes."""
    count, changes = itertools.count(), []

    def intrude(frame, event, _):
        is_the_tests = frame.f_code.co_name in ("<lambda>", "__exit__", "change_device_at")
        if event == "call" and not is_the_tests and next(count) == position:
            changes.append(Device(1).set_current())

    sys.setprofile(intrude)
    try:
        yield changes
    finally:
        sys.setprofile(None)


@pytest.fixture
def second_device_is_stuck(device, fake):
    """Whatever goes to its default stream does not run. Yields a function that tells whether the test waited for it."""
    Device(1).set_current()
    hold = fake.hold(Device(1).default_stream)
    device.set_current()
    watchdog = threading.Timer(30, fake.release, (hold,))
    watchdog.start()
    yield watchdog.finished.is_set
    watchdog.cancel()
    fake.release()


# Each name says where the source and the target are.
COPIES = {
    "host to device": lambda target, source, on: target.copy_from(source, on),
    "device to host": lambda target, source, on: source.copy_to(target, on),
    "foreign to device": lambda target, source, on: target.exporting_obj.copy_from(source, stream=on),
    "foreign to host": lambda target, source, on: copy_batch(on, [source], [target]),
}


@pytest.mark.parametrize("height", [8, 2048], ids=["small", "large"])
@pytest.mark.parametrize(
    ("route", "width"),
    [*((route, 8192) for route in COPIES), ("host to device", 4096), ("device to host", 4096)],
)
def test_a_copy_stays_on_the_default_stream_on_which_it_began(device, second_device_is_stuck, route, width, height):
    default, shape = device.default_stream, (height, 8192)
    device.to_device(np.zeros(128 << 20, "u1"), stream=default)  # Makes the ring.
    host, first, second = np.zeros(shape, "u1"), *(device.zeros(shape, "u1", stream=default) for _ in range(2))
    places = {"host": host[:, :width], "device": first[:, :width], "foreign": Foreign(second)}
    source, target = (places[name] for name in route.split(" to "))
    COPIES[route](target, source, default)  # Imports what it needs.
    for position in itertools.count():
        value = position % 255 + 1
        host.fill(value * (source is places["host"]))
        first.fill(value * (source is places["device"]), stream=default)
        second.fill(value, stream=default)
        with change_device_at(position) as changes:
            COPIES[route](target, source, default)
        device.set_current()
        assert ((target if target is places["host"] else target.to_numpy()) == value).all(), position
        assert not second_device_is_stuck()
        if not changes:
            break
    assert position or (height, width) == (8, 8192), "Only a small contiguous copy may run no Python code."


def test_a_launch_stays_on_the_default_stream_on_which_it_began(device, fake):
    kernel = compile_kernel('extern "C" __global__ void touch(char* data) { *data = 1; }', "touch")
    default, own = device.default_stream, current_context()
    arguments = default, LaunchConfig(grid=1, block=1), kernel, Foreign(device.zeros(4, "i1", stream=default))
    launch(*arguments)
    with change_device_at(0) as changes:
        launch(*arguments)
    assert changes and fake.last_launch.context == own


@pytest.mark.driver(12050)
def test_a_finalizer_that_we_put_off_does_not_change_another_devices_context(device, fake):
    class Owner:
        def __del__(self):
            finalized.append(device.set_current())

    (part,), _ = device.resources.sm.split(SMResourceOptions(count=16))
    device.set_current(device.create_context(ContextOptions(resources=[part])))
    finalized, green, other = [], current_context(), Device(1)
    other.set_current()
    stream = other.create_stream()
    memory = other.allocate(16, stream=stream)
    with fake.held(stream):
        Buffer.from_handle(memory.handle, 16, owner=Owner()).fill(0, stream=stream)
        assert not finalized
    stream.sync()
    assert finalized and int(device.create_stream().context.handle) == green
