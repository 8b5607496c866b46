"""What waits for what, and when things are let go, with stand-ins for the libraries. arrays/ uses the real ones."""

import asyncio
import contextlib
import gc
import sys
import threading
import time
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from arrays.producers import CudaInterface, stand_in
from cuda.core import (
    Buffer,
    ContextOptions,
    CUDAError,
    Device,
    Kernel,
    LaunchConfig,
    LegacyPinnedMemoryResource,
    MemoryResource,
    PinnedMemoryResource,
    Program,
    SMResourceOptions,
    Stream,
    launch,
)
from cuda.core.utils import StridedMemoryView
from support import busy, call, compile_kernel, current_context, driver, spin

pytestmark = [pytest.mark.extension, pytest.mark.unsanitized]
ONE = LaunchConfig(grid=1, block=1)
SOURCE = "__global__ void copy(float* dst, const float* src) { *dst = *src; }"


@pytest.fixture
def copy():
    return Program(SOURCE).compile().get_kernel("copy")


@pytest.fixture
def memory(device, stream):
    buffer = device.allocate(256, stream=stream)
    stream.sync()
    return buffer


@pytest.fixture
def torch(monkeypatch, device):
    """A stand-in for torch, whose current stream is its `stream`."""
    library = stand_in("torch", monkeypatch)
    library.stream = device.create_stream()
    library.set_stream(library.stream)
    yield library
    library.set_stream(SimpleNamespace(handle=0))
    library.stream.close()


@contextlib.contextmanager
def released_soon(stream):
    """Keeps `stream` busy for a moment, without blocking the caller."""
    context = busy(stream)
    context.__enter__()
    timer = threading.Timer(0.2, context.__exit__, (None, None, None))
    timer.start()
    try:
        yield
    finally:
        timer.join()


def graph_of(device, queue):
    builder = device.create_graph_builder().begin_building()
    queue(builder)
    return builder.end_building().complete()


@pytest.mark.parametrize("work", ["fill", "graph", "graph that is gone", "before a capture"])
def test_a_copy_with_no_stream_follows_all_our_work(device, stream, work):
    array = device.to_device(np.zeros(4, "u1"), stream=device.create_stream())
    graph = graph_of(device, lambda builder: array.exporting_obj.fill(7, stream=builder))
    host = np.zeros(4, "u1")
    with released_soon(stream):
        graph.launch(stream) if "graph" in work else array.exporting_obj.fill(7, stream=stream)
        if work == "graph that is gone":
            graph.close()
        with stream.create_graph_builder().begin_building() if "capture" in work else contextlib.nullcontext():
            array.copy_to(host)
    assert host.tolist() == [7] * 4


@pytest.mark.fake
@pytest.mark.parametrize("route", ["view", "graph", "graph of a view", "pinned"])
def test_every_route_is_ordered_with_the_arrays_library(device, stream, memory, copy, torch, route):
    tensor = torch.make(memory.handle)
    if route == "pinned":
        memory = LegacyPinnedMemoryResource().allocate(16)
        tensor = type(tensor)(memory.handle, (4,))
        tensor.pinned = True
    array = StridedMemoryView.from_any_interface(tensor, stream)[1:] if "view" in route else tensor
    graph = graph_of(device, lambda builder: launch(builder, ONE, copy, array, array))
    for first, then in ((torch.stream, stream), (stream, torch.stream)):
        before = tensor.version_counter
        with busy(first):
            graph.launch(stream) if "graph" in route else launch(stream, ONE, copy, array, array)
            assert not then.is_done
        assert tensor.version_counter == before + 1
        device.sync()


@pytest.mark.fake
def test_memory_is_ordered_with_its_consumer_until_that_lets_go(device, stream, memory, torch, fake):
    graph = graph_of(device, lambda builder: memory.fill(1, stream=builder))
    capsule = memory.__dlpack__(stream=int(torch.stream.handle))
    for queue in (lambda: memory.fill(1, stream=stream), lambda: graph.launch(stream)):
        with busy(torch.stream):
            queue()
            assert not stream.is_done
        device.sync()
    del capsule
    with busy(torch.stream):
        memory.fill(1, stream=stream)
        assert not stream.is_done
    fake.clear_calls()
    memory.fill(1, stream=stream)
    assert [name for name in fake.calls() if "Event" in name] == []


def test_only_a_write_that_happens_raises_a_tensors_version(stream, memory, copy, torch):
    written, read = torch.make(memory.handle), torch.make(memory.handle + 16)
    launch(stream, ONE, copy, written, read)
    memory[32:48].copy_to(written, stream=stream)
    memory[32:48].copy_from(read, stream=stream)
    with pytest.raises(TypeError):
        launch(stream, ONE, copy, written, 1.5)
    assert (written.version_counter, read.version_counter) == (2, 0)


def test_a_storage_that_was_resized_is_refused(device, stream, memory, copy, torch):
    tensor = torch.make(memory.handle)
    view = StridedMemoryView.from_any_interface(tensor, -1)
    graph = graph_of(device, lambda builder: launch(builder, ONE, copy, tensor, tensor))
    tensor.untyped_storage().size = 0
    emptied = torch.make(0x400)
    emptied.untyped_storage().size = 0
    for use in (
        lambda: launch(torch.stream, ONE, copy, emptied, memory),
        lambda: launch(stream, ONE, copy, view, memory),
        lambda: graph.launch(stream),
        view.to_numpy,
    ):
        with pytest.raises(BufferError, match="storage has been resized"):
            use()


@pytest.mark.parametrize("wait", ["sync", "await", "event", "is_done"])
def test_off_its_stream_a_storage_is_kept_until_any_wait_finds_the_work_done(stream, memory, copy, torch, wait):
    launch(stream, ONE, copy, memory, memory)
    tensor = torch.make(memory.handle)
    storage = weakref.ref(tensor.untyped_storage())
    with busy(stream):
        launch(stream, ONE, copy, memory, tensor)
        del tensor
        assert storage() is not None

    async def until_done():
        await stream

    waits = {"sync": stream.sync, "await": lambda: asyncio.run(until_done()), "event": lambda: stream.record().sync()}
    while wait == "is_done" and not stream.is_done:
        time.sleep(0.001)
    waits.get(wait, int)()
    assert storage() is None


@pytest.mark.fake
def test_a_wait_does_not_ask_about_each_thing_kept_for_another_stream(device, stream, memory, copy, fake):
    idle = device.create_stream()
    with busy(stream):
        for _ in range(300):
            launch(stream, ONE, copy, memory, CudaInterface(memory.handle))
        fake.clear_calls()
        idle.sync()
        assert fake.calls().count("cuEventQuery") == 1


def tensor_of(torch, memory, index, size):
    tensor = torch.make(memory.handle)
    storage = tensor.untyped_storage()
    storage.address, storage.size = memory.handle - index, size
    return tensor, weakref.ref(storage)


@pytest.mark.fake
def test_a_loop_over_the_same_arrays_shares_events(stream, memory, copy, torch, fake):
    tensor, _ = tensor_of(torch, memory, 0, 1 << 30)
    with busy(stream):
        fake.clear_calls()
        for _ in range(200):
            launch(stream, ONE, copy, memory, tensor)
        assert fake.calls().count("cuEventCreate") <= 5


def test_a_shared_event_covers_the_last_operation(device, stream, memory, copy, torch):
    idle = device.create_stream()
    launch(stream, ONE, copy, memory, memory)
    stream.sync()
    (first, _), (second, storage) = (tensor_of(torch, memory, index, 256) for index in range(2))
    launch(stream, ONE, copy, memory, first)
    call(driver.cuStreamSynchronize, stream.handle)  # Its event has completed, unseen by us.
    with busy(stream):
        launch(stream, ONE, copy, memory, second)
        del second
        idle.sync()
        assert storage() is not None
    stream.sync()
    assert storage() is None


def test_later_work_does_not_hold_up_a_large_array(device, stream, memory, copy, torch):
    (large, storage), (other, _) = (tensor_of(torch, memory, index, 8 << 20) for index in range(2))
    launch(stream, ONE, copy, memory, large)
    del large
    done = stream.record()
    with busy(stream):
        launch(stream, ONE, copy, memory, other)
        done.sync()
        assert storage() is None


@pytest.mark.fake
def test_the_host_waits_rather_than_keep_unbounded_memory(stream, memory, copy, torch):
    storages, most = weakref.WeakSet(), 0
    with released_soon(stream):
        for index in range(12):
            tensor = torch.make(memory.handle)
            storages.add(storage := tensor.untyped_storage())
            storage.address, storage.size = memory.handle - index, 128 << 20
            launch(stream, ONE, copy, memory, tensor)
            most = max(most, len(storages))
    assert 3 <= most <= 5
    with busy(stream):  # The same memory counts once, so this must not wait.
        for _ in range(12):
            launch(stream, ONE, copy, memory, tensor)


def test_a_new_pinned_buffer_is_the_cpus_at_once(device, stream):
    pinned, batches = PinnedMemoryResource(), [device.allocate(64, stream=stream) for _ in range(4)]
    batches[0].copy_from(pinned.allocate(64, stream=stream), stream=stream)
    with busy(stream):
        for index, batch in enumerate(batches):
            with pinned.allocate(64, stream=stream) as staging:
                np.frombuffer(staging, "u1")[:] = index
                batch.copy_from(staging, stream=stream)
        assert not stream.is_done
    assert [set(batch.copy_to(bytearray(64), stream=stream)) for batch in batches] == [{0}, {1}, {2}, {3}]


def test_the_handle_of_our_stream_keeps_it_alive(device, fake):
    stream = device.create_stream()
    handle = int(stream.handle)
    buffer = device.allocate(1 << 20, stream=SimpleNamespace(__cuda_stream__=lambda: (0, handle)))
    del stream
    assert fake.is_live(handle)
    del buffer
    assert not fake.is_live(handle)


def test_the_handle_of_our_kernel_keeps_it_loaded_and_typed(device, stream, memory):
    kernel = Program('extern "C" __global__ void set(float* x, float to) { *x = to; }').compile().get_kernel("set")
    again = Kernel.from_handle(kernel.handle)
    del kernel
    gc.collect()
    device.sync()
    launch(stream, ONE, again, memory, 2)
    assert str(again.signature) == "set(float*, float)"


THINGS = {
    "cuLibraryUnload": lambda _: compile_kernel('extern "C" __global__ void k() {}', "k"),
    "cuMemFreeHost": lambda _: LegacyPinnedMemoryResource().allocate(1 << 20),
    "cuArrayDestroy": lambda device: device.create_opaque_array({"shape": (9,), "format": "uint8", "num_channels": 1}),
}


@pytest.mark.fake
@pytest.mark.parametrize("release", THINGS)
def test_a_release_that_waits_for_the_device_is_put_off_until_it_is_idle(device, stream, fake, release):
    thing, other = THINGS[release](device), device.create_stream()
    with busy(stream):
        fake.clear_calls()
        getattr(thing, "close", int)()
        del thing
        other.sync()
        assert release not in fake.calls()
    stream.sync()
    assert release in fake.calls()


@pytest.mark.gpu
@pytest.mark.parametrize("release", THINGS)
def test_dropping_never_waits_for_the_gpu(device, stream, release):
    spin(stream, 0)
    thing = THINGS[release](device)
    if isinstance(thing, Kernel):
        launch(stream, ONE, thing)
    with busy(stream, limit=3):
        del thing
        assert not stream.is_done


class Stuck(MemoryResource):
    """Stands for any code of the user's that waits for another thread in the middle of one of our calls."""

    is_device_accessible, is_host_accessible, device_id = True, False, 0

    def __init__(self):
        self.is_inside, self.may_leave = threading.Event(), threading.Event()

    def deallocate(self, *_, **__):
        self.is_inside.set()
        self.may_leave.wait(30)

    def __dlpack_device__(self):
        self.deallocate()
        raise BufferError

    __dlpack__ = None


@pytest.mark.fake
@pytest.mark.parametrize("step", ["begin", "end"])
def test_a_capture_never_goes_ahead_unguarded(device, stream, memory, copy, step):
    stuck, builder = Stuck(), device.create_graph_builder()

    def get_stuck():
        if step == "begin":
            return Buffer.from_handle(memory.handle, 4, mr=stuck, stream=stream).close()
        with pytest.raises(BufferError):
            launch(builder, ONE, copy, memory, stuck)

    act = builder.begin_building if step == "begin" else builder.begin_building().end_building
    thread = threading.Thread(target=get_stuck)
    thread.start()
    assert stuck.is_inside.wait(30)
    with pytest.raises(CUDAError, match="try again later"):
        act()
    stuck.may_leave.set()
    thread.join()
    assert act().is_building == (step == "begin")
    builder.close()


@pytest.mark.parametrize("library", ["torch", "cupy.cuda"])
def test_older_libraries_streams_are_accepted(device, memory, monkeypatch, library):
    handle = call(driver.cuStreamCreate, 1)
    kind = type("Stream", (), {"cuda_stream" if library == "torch" else "ptr": int(handle)})
    monkeypatch.setitem(sys.modules, library, SimpleNamespace(Stream=kind))
    with device.create_stream(kind()) as wrapped:
        assert wrapped == Stream.from_handle(handle)
        device.create_stream().wait(kind())
    call(driver.cuStreamDestroy, handle)


@pytest.mark.driver(12050)
def test_a_finalizer_that_we_put_off_does_not_change_the_current_context(device, stream, memory):
    finalized = []

    class Owner:
        def __del__(self):
            finalized.append(Device(0).set_current())

    (part,), _ = device.resources.sm.split(SMResourceOptions(count=16))
    device.set_current(device.create_context(ContextOptions(resources=[part])))
    green = current_context()
    with busy(stream):
        Buffer.from_handle(memory.handle, 16, owner=Owner()).fill(0, stream=stream)
        assert not finalized
    stream.sync()
    assert finalized and current_context() == green == int(device.create_stream().context.handle)
