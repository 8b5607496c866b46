"""Orders of events that threads rarely meet, each brought about on purpose."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from cuda.core import PER_THREAD_DEFAULT_STREAM, Buffer, LegacyPinnedMemoryResource, host_launch
from support import UNCACHED

pytestmark = [pytest.mark.extension, pytest.mark.filterwarnings("error")]

MIB = 1 << 20


def on_new_thread(function):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function).result()


def test_a_sync_returns_while_another_thread_keeps_the_stream_busy(stream):
    queued, is_synced, gave_up = threading.Semaphore(0), threading.Event(), threading.Event()

    def feed():
        """Each function ends only once the next one is queued, so the stream is never idle."""
        deadline = time.monotonic() + 5
        while not is_synced.wait(0.002) and time.monotonic() < deadline:
            host_launch(stream, queued.acquire)
            queued.release()
        if not is_synced.is_set():
            gave_up.set()
        queued.release()

    host_launch(stream, queued.acquire)
    feeder = threading.Thread(target=feed)
    feeder.start()
    stream.sync()
    is_synced.set()
    feeder.join()
    stream.sync()
    assert not gave_up.is_set()


@pytest.mark.fake
def test_a_new_thread_is_not_taken_for_one_that_has_ended(device, fake):
    held = []

    def use():
        held.append(device.allocate(MIB, stream=PER_THREAD_DEFAULT_STREAM))
        with device:
            fake.hold(PER_THREAD_DEFAULT_STREAM)
        held[0].fill(1, stream=PER_THREAD_DEFAULT_STREAM)
        return threading.get_ident()

    def drop():
        if threading.get_ident() == ended:
            held.clear()

    ended = on_new_thread(use)
    address = held[0].handle
    for _ in itertools.takewhile(lambda _: held, range(1000)):
        on_new_thread(drop)
    assert not held, "no later thread was given the same identifier"
    assert fake.is_live(address)
    fake.release()
    assert not fake.is_live(address)


def test_memory_returns_while_another_library_s_stream_stays_busy(device, foreign):
    class Owner:
        def __del__(self):
            released.set()

    released, gates = threading.Event(), [threading.Event(), threading.Event()]
    stream, pinned = foreign, LegacyPinnedMemoryResource().allocate(64)
    pinned.fill(0, stream=foreign)
    stream.sync()
    try:
        host_launch(stream, lambda: gates[0].wait(10))
        Buffer.from_handle(pinned.handle, 64, owner=Owner()).fill(1, stream=foreign)
        first = stream.record()
        host_launch(stream, lambda: gates[1].wait(10))
        pinned.fill(2, stream=foreign)
        assert not released.is_set()
        gates[0].set()
        first.sync()
        assert released.is_set()
    finally:
        for gate in gates:
            gate.set()
        stream.sync()


def freed_there(device, stream):
    return device.allocate(UNCACHED, stream=stream)


def used_there(resource, stream):
    home = stream.device.create_stream()
    buffer = resource.allocate(UNCACHED, stream=home)
    buffer[:64].fill(1, stream=stream)
    return buffer


@pytest.mark.fake
@pytest.mark.parametrize(
    ("call", "make"),
    [
        ("cuMemFreeAsync", freed_there),
        ("cuEventRecord", used_there),
        ("cuStreamQuery", lambda device, stream: used_there(LegacyPinnedMemoryResource(), stream)),
    ],
)
def test_a_capture_that_begins_during_another_thread_s_release_does_not_take_it_in(device, stream, fake, call, make):
    buffer = make(device, stream)
    address, closer = buffer.handle, threading.Thread(target=buffer.close)
    fake.clear_calls()
    fake.delay(call, 0.1)
    closer.start()
    while call not in fake.calls():
        time.sleep(0.001)
    with stream.create_graph_builder().begin_building() as builder:
        closer.join()
    assert not builder.graph_definition.nodes()
    device.sync()
    assert not fake.is_live(address)


@pytest.mark.fake
@pytest.mark.parametrize("call", ["cuMemsetD8Async", "cuEventRecord", "cuStreamWaitEvent"])
def test_a_call_on_a_stream_waits_while_another_thread_ends_its_capture(device, stream, fake, call):
    buffer, event = device.allocate(64, stream=stream), stream.record()
    builder = stream.create_graph_builder().begin_building()
    use = {
        "cuMemsetD8Async": lambda: buffer.fill(1, stream=stream),
        "cuEventRecord": stream.record,
        "cuStreamWaitEvent": lambda: stream.wait(event),
    }[call]
    ender = threading.Thread(target=builder.end_building)
    fake.clear_calls()
    fake.delay("cuStreamEndCapture", 0.1)
    ender.start()
    while "cuStreamEndCapture" not in fake.calls():
        time.sleep(0.001)
    use()
    assert stream.is_done in (True, False)  # It would raise if the capture were still open.
    ender.join()
    assert not builder.graph_definition.nodes()
