"""Objects are created, used, closed and dropped in random order, from one thread and from several at once.

Each buffer is given one byte value for life, and every write to it writes that value again. So whatever the order, a
buffer that reads otherwise shares its memory with one that was freed too early.
"""

import gc
import itertools
import mmap
import random
import sys
import sysconfig
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from cuda import core
from cuda.core import Buffer, LaunchConfig, Program, host_launch, launch
from cuda.core.graph import GraphDefinition
from cuda.core.utils import StridedMemoryView
from support import compile_kernel, current_context

pytestmark = [pytest.mark.extension, pytest.mark.filterwarnings("error")]

SOURCE = 'extern "C" __global__ void paint(unsigned char* bytes, int value) { bytes[threadIdx.x] = value; }'
SHAPED = """#include <cuda_core/array>
template <class T> __global__ void paint(cuda_core::Array<T, 1> bytes, int value) { bytes(threadIdx.x) = value; }"""
PAINTED = 64
STAGED = 8 << 20  # The smallest copy that goes through the pinned ring.
CONFIG = LaunchConfig(grid=1, block=PAINTED)
SIZES = (PAINTED, 4096, 80_000)  # On both sides of the largest block that is cached.
KEPT = 4  # Of each kind. With few to choose from, threads often meet on one.
ACTIONS = {}


class Entry(NamedTuple):
    thing: object
    ready: tuple = ()  # Events that must precede any use.
    value: int = 0
    size: int = 0


class ForeignStream:
    """Another library's stream, which is destroyed with this object."""

    def __init__(self, device):
        self.__cuda_stream__ = (stream := device.create_stream()).__cuda_stream__
        self.wait, self.record, self.sync = stream.wait, stream.record, stream.sync


class OwnResource(core.MemoryResource):
    is_device_accessible, is_host_accessible, device_id = True, False, 0

    def __init__(self, device):
        self.device, self.inner = device, {}

    def allocate(self, size, *, stream):
        inner = self.device.allocate(size, stream=stream)
        self.inner[inner.handle] = inner
        return Buffer.from_handle(inner.handle, size, mr=self, stream=stream)

    def deallocate(self, ptr, size, *, stream):
        self.inner.pop(ptr).close(stream)


class World:
    def __init__(self, device):
        self.device, self.lock, self.values = device, threading.Lock(), itertools.cycle(range(1, 256))
        self.entries = {kind: [] for kind in ("stream", "event", "resource", "buffer", "kernel", "graph")}
        self.shaped = Program(SHAPED)
        self.closed = deque(maxlen=KEPT)  # `is_closed` is true a moment before close() has taken effect.


class Turn:
    """One action's choices, and the objects that it has chosen."""

    def __init__(self, world, seed):
        self.world, self.device, self.choose = world, world.device, random.Random(seed).choice
        self.used, self.must_fail = [], False

    def add(self, kind, *fields):
        entries = self.world.entries[kind]
        with self.world.lock:
            entries.append(entry := Entry(*fields))
            dropped, entries[:-KEPT] = entries[:-KEPT], []
        del dropped  # Not under the lock, which would keep threads from releasing side by side.
        return entry

    def take(self, kind, remove=False):
        with self.world.lock:
            if entries := self.world.entries[kind]:
                index = self.choose(range(len(entries)))
                return entries.pop(index) if remove else entries[index]
        return ACTIONS[f"new_{kind}"](self)

    def use(self, kind):
        entry = self.take(kind)
        self.used.append(entry.thing)
        self.must_fail |= any(entry.thing is thing for thing in tuple(self.world.closed))
        return entry

    def stream_for(self, *entries):
        stream = self.use("stream").thing
        for event in events_of(entries):
            stream.wait(event)
        return stream


def is_closed(thing):
    return getattr(thing, "is_closed", False)


def events_of(entries):
    return tuple(event for entry in entries for event in entry.ready)


def action(function):
    ACTIONS[function.__name__] = function
    return function


@action
def new_stream(turn):
    own, defaults = turn.device.create_stream, (core.LEGACY_DEFAULT_STREAM, core.PER_THREAD_DEFAULT_STREAM)
    make = turn.choose([own, own, lambda: ForeignStream(turn.device), lambda: turn.choose(defaults)])
    return turn.add("stream", make())


@action
def new_event(turn):
    return turn.add("event", turn.device.create_event())


@action
def new_kernel(turn):
    return turn.add("kernel", compile_kernel(SOURCE, "paint"))


@action
def new_resource(turn):
    makers = [
        core.DeviceMemoryResource,
        core.DeviceMemoryResource,
        lambda device: core.DeviceMemoryResource(device, {}),
        lambda device: core.LegacyPinnedMemoryResource(),
        core.VirtualMemoryResource,
        OwnResource,
    ]
    return turn.add("resource", turn.choose(makers)(turn.device))


@action
def new_buffer(turn):
    stream, size = turn.stream_for(), turn.choose(SIZES)
    with turn.world.lock:
        value = next(turn.world.values)
    buffer = turn.use("resource").thing.allocate(size, stream=stream)
    buffer[:size].fill(value, stream=stream)
    return turn.add("buffer", buffer, (stream.record(),), value, size)


@action
def new_slice(turn):
    whole = turn.use("buffer")
    turn.add("buffer", whole.thing[whole.size - PAINTED : whole.size], whole.ready, whole.value, PAINTED)


@action
def new_graph(turn):
    buffer, kernel = turn.use("buffer"), turn.use("kernel").thing
    if turn.choose([True, False]):
        definition = GraphDefinition()
        definition.launch(CONFIG, kernel, buffer.thing, buffer.value).callback(lambda: None)
        return turn.add("graph", definition.instantiate(), buffer.ready)
    with turn.device.create_graph_builder().begin_building(turn.choose(["relaxed", "thread_local"])) as builder:
        launch(builder, CONFIG, kernel, buffer.thing, buffer.value)
        turn.choose([close, drop])(turn)
    return turn.add("graph", builder.complete(), buffer.ready)


@action
def stall(turn):
    """Keep later work waiting, so that objects are given up under it."""
    host_launch(turn.stream_for(), lambda: time.sleep(0.002))


@action
def fill(turn):
    buffer = turn.use("buffer")
    buffer.thing.fill(buffer.value, stream=turn.stream_for(buffer))


@action
def paint(turn):
    buffer = turn.use("buffer")
    launch(turn.stream_for(buffer), CONFIG, turn.use("kernel").thing, buffer.thing, buffer.value)


@action
def paint_in_batch(turn):
    """Objects are given up while their launches are still pending."""
    buffer, kernel = turn.use("buffer"), turn.use("kernel").thing
    with turn.device.create_stream(turn.stream_for(buffer)).batch() as batch:
        for _ in range(3):
            launch(batch, CONFIG, kernel, buffer.thing, buffer.value)
        turn.choose([close, drop])(turn)


@action
def paint_shaped(turn):
    buffer = turn.use("buffer")
    view = StridedMemoryView.from_buffer(buffer.thing, (buffer.size,), dtype=np.dtype("u1"))
    launch(turn.stream_for(buffer), CONFIG, turn.world.shaped.kernel("paint", np.uint8), view, buffer.value)


@action
def paint_by_operator(turn):
    @core.ops.operator(mutates=["x"])
    def paint_all(op, x, value: int):
        for array in (op.zeros(PAINTED, "u1"), x):
            op.launch(turn.world.shaped.kernel("paint", x.dtype), array, value, grid=1, block=PAINTED)

    x = turn.device.to_device(np.full(PAINTED, 7, "u1"), stream=turn.stream_for())
    paint_all(x, 7)
    assert set(x.to_numpy()) == {7}


@action
def move_large(turn):
    values = np.full(STAGED, turn.choose(range(1, 256)), "u1")
    assert np.array_equal(turn.device.to_device(values, stream=turn.stream_for()).to_numpy(), values)


@action
def copy_to_pinned(turn):
    buffer = turn.use("buffer")
    found = np.frombuffer(mmap.mmap(-1, buffer.size), "u1")  # With pages of its own, which no other thread pins.
    with turn.device.pin(found):
        buffer.thing[: buffer.size].copy_to(found, stream=turn.stream_for(buffer))
    assert set(found) == {buffer.value}


@action
def duplicate(turn):
    source = turn.use("buffer")
    stream = turn.stream_for(source)
    copy = source.thing[: source.size].copy_to(turn.device.allocate(source.size, stream=stream), stream=stream)
    turn.add("buffer", copy, (stream.record(),), source.value, source.size)


@action
def run_graph(turn):
    graph = turn.use("graph")
    graph.thing.launch(turn.stream_for(graph))


@action
def order(turn):
    turn.stream_for().wait(turn.stream_for().record(turn.use("event").thing))


@action
def sync(turn):
    turn.use(turn.choose(["stream", "event"])).thing.sync()


@action
def check(turn):
    buffer = turn.use("buffer")
    check_contents(buffer, turn.stream_for(buffer))


@action
def close_on_stream(turn):
    buffer = turn.take("buffer")
    buffer.thing.close(turn.stream_for(buffer))


@action
def close(turn):
    """Now and then the closed object stays, for later actions to stumble on."""
    kind = turn.choose(list(turn.world.entries))
    if turn.world.entries[kind]:
        thing = turn.take(kind, remove=(is_removed := turn.choose([True, True, False]))).thing
        getattr(thing, "close", bool)()
        if is_closed(thing) and not is_removed:
            turn.world.closed.append(thing)


@action
def drop(turn):
    kind = turn.choose(list(turn.world.entries))
    if turn.world.entries[kind]:
        turn.take(kind, remove=True)


def check_contents(buffer, stream):
    found = buffer.thing[: buffer.size].copy_to(bytearray(buffer.size), stream=stream)
    assert set(found) == {buffer.value}


def play(world, steps):
    """Each action works, unless it was given a closed object. Then it must say so."""
    context = current_context()
    for name, seed in steps:
        turn = Turn(world, seed)
        try:
            ACTIONS[name](turn)
        except RuntimeError as error:
            if "closed" not in str(error) or not any(map(is_closed, turn.used)):
                raise
        else:
            assert not turn.must_fail or name == "close_on_stream", f"{name} accepted a closed object"
        assert current_context() == context


# An early free shows only while work is waiting.
MENU = [*ACTIONS, *["stall"] * 8, *["new_buffer", "fill", "paint", "close_on_stream"] * 2]
STEPS = st.lists(st.tuples(st.sampled_from(MENU), st.integers(0, 2**16)), min_size=8, max_size=24)


class OneThread(RuleBasedStateMachine):
    def __init__(self, device, fake):
        super().__init__()
        self.world, self.fake = World(device), fake

    @initialize(seed=st.integers(0, 2**16))
    def populate(self, seed):
        play(self.world, [(name, seed + i) for i in range(2) for name in ("new_stream", "new_resource", "new_buffer")])

    @rule(steps=STEPS)
    def act(self, steps):
        play(self.world, steps)

    @rule()
    def release_what_is_due(self):
        gc.collect(0)
        self.world.device.memory_resource.trim()

    def teardown(self):
        device = self.world.device
        device.sync()
        for buffer in self.world.entries["buffer"]:
            if not buffer.thing.is_closed:
                check_contents(buffer, device.default_stream)
        self.world = buffer = None
        device.sync()
        if self.fake:
            self.fake.settle()
            assert self.fake.take_violations() == []


class SeveralThreads(OneThread):
    @rule(plans=st.lists(STEPS, min_size=2, max_size=4))
    def act_together(self, plans):
        # Unpinning waits for the whole device, which is an error if a capture begins at that moment.
        play_together(self.world, [[step for step in steps if "pinned" not in step[0]] for steps in plans])


class SeveralThreadsWithoutGraphs(OneThread):
    """For compute-sanitizer, which crashes or ends a capture when threads use graphs side by side."""

    @rule(plans=st.lists(STEPS, min_size=2, max_size=4))
    def act_together(self, plans):
        play_together(self.world, [[step for step in steps if "graph" not in step[0]] for steps in plans])


def play_together(world, plans):
    start = threading.Barrier(len(plans))
    with ThreadPoolExecutor(len(plans)) as threads:
        list(threads.map(lambda steps: (start.wait(), play(world, steps)), plans))


@pytest.fixture(params=[pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("fake", "gpu")])
def auditor(request):
    """The fake driver, or None on a GPU, where compute-sanitizer can take its part."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield request.getfixturevalue("fake") if request.param == "fake" else None
    sys.setswitchinterval(interval)


@pytest.mark.parametrize(
    "machine", [OneThread, pytest.param(SeveralThreads, marks=pytest.mark.unsanitized), SeveralThreadsWithoutGraphs]
)
def test_objects_can_be_used_and_given_up_in_any_order(device, auditor, machine):
    limits = settings(max_examples=settings().max_examples // 4, stateful_step_count=8)
    run_state_machine_as_test(lambda: machine(device, auditor), settings=limits)


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs a free-threaded Python")
def test_sixteen_threads_share_objects_with_the_gil_off(device, auditor):
    machine, rng = OneThread(device, auditor), random.Random(0)
    menu = [name for name in MENU if "pinned" not in name]
    plans = [[(rng.choice(menu), rng.getrandbits(16)) for _ in range(300)] for _ in range(16)]
    play_together(machine.world, plans)
    machine.teardown()
    assert not sys._is_gil_enabled()
