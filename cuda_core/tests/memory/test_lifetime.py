"""A dropped buffer is not reused while anything can still touch it, and nothing is left behind."""

import time
from pathlib import Path

import numpy as np
import pytest

from cuda.core import (
    PER_THREAD_DEFAULT_STREAM,
    Buffer,
    DeviceMemoryResource,
    LaunchConfig,
    LegacyPinnedMemoryResource,
    ManagedMemoryResource,
    PinnedMemoryResource,
    VirtualMemoryResource,
    launch,
)
from support import UNCACHED, busy, compile_kernel, gpu_library, read, run_script

pytestmark = pytest.mark.extension

SIZE, STALE, FRESH = 1024, 0xEE, 7
SCRIBBLE = 'extern "C" __global__ void scribble(unsigned char* x) { x[threadIdx.x] = 0xEE; }'
CONFIG = LaunchConfig(grid=1, block=SIZE)

# Each test has a control, in which the user gets only the address. That shows that the test can see an overwrite.
with_control = pytest.mark.parametrize(
    "is_protected", [True, pytest.param(False, marks=pytest.mark.unsanitized)], ids=["protected", "control"]
)


@pytest.fixture(params=["cached blocks", "own pool"])
def pool(request, device):
    return device.memory_resource if request.param == "cached blocks" else DeviceMemoryResource(0, {})


def handed_over(buffer, is_protected):
    return buffer if is_protected else Buffer.from_handle(buffer.handle, buffer.size)


def successor(pool, stream):
    buffer = pool.allocate(SIZE, stream=stream)
    buffer.fill(FRESH, stream=stream)
    return buffer


@pytest.mark.fake
@pytest.mark.driver(12050)
@pytest.mark.parametrize("kind", ["own", "foreign", "per thread"])
def test_a_free_on_another_stream_follows_the_work_on_the_allocating_one(device, stream, foreign, fake, kind):
    own = device.create_stream()
    home = {"own": own, "foreign": foreign, "per thread": PER_THREAD_DEFAULT_STREAM}[kind]
    buffer = device.allocate(UNCACHED, stream=home)
    address = buffer.handle
    with fake.held(home):
        buffer[:64].fill(STALE, stream=home)
        buffer.close(stream)
        assert fake.is_live(address)
    device.sync()
    assert not fake.is_live(address)


@pytest.mark.fake
@pytest.mark.parametrize("is_foreign", [False, True])
def test_a_pool_is_destroyed_only_after_a_sync_has_followed_its_frees(device, stream, foreign, fake, is_foreign):
    pool, stream = DeviceMemoryResource(0, {}), foreign if is_foreign else stream
    with fake.held(stream):
        successor(pool, stream).close()
        fake.clear_calls()
        pool.close()
        assert "cuMemPoolDestroy" not in fake.calls()
    device.create_event().close()  # Any close releases what is due.
    calls = fake.calls()
    assert calls.index("cuEventSynchronize") < calls.index("cuMemPoolDestroy")


@pytest.mark.fake
def test_a_pool_and_a_buffer_keep_closed_streams_only_until_they_meet_a_new_one(device, stream, fake):
    pool, buffer = DeviceMemoryResource(0, {}), device.allocate(SIZE, stream=stream)
    before = fake.ledger()["stream"]
    for _ in range(10):
        with device.create_stream() as passing:
            successor(pool, passing).close()
            buffer.fill(FRESH, stream=passing)
        assert fake.ledger()["stream"] <= before + 1


@pytest.mark.fake
@pytest.mark.driver(12050)
def test_a_block_is_not_reused_under_a_consumers_queued_work(device, stream, pool, fake):
    consumer, old = device.create_stream(), successor(pool, stream)
    address, capsule = old.handle, old.__dlpack__(stream=int(consumer.handle))
    with fake.held(consumer):
        handed_over(old, False).fill(STALE, stream=consumer)
        del old, capsule
        assert address not in [successor(pool, stream).handle for _ in range(3)]


@pytest.mark.gpu
@pytest.mark.unsanitized
@with_control
@pytest.mark.parametrize("work", ["launch", "fill", "copy", "slice"])
def test_work_on_another_stream_does_not_overwrite_a_new_buffer(device, stream, pool, work, is_protected):
    other, kernel = device.create_stream(), compile_kernel(SCRIBBLE, "scribble")
    stale = device.allocate(SIZE, stream=other)
    launch(other, CONFIG, kernel, stale)
    old = successor(pool, stream)
    old.copy_from(device.allocate(SIZE, stream=stream), stream=stream)  # Loading its kernel later would wait.
    device.sync()
    queue = {
        "launch": lambda buffer: launch(other, CONFIG, kernel, buffer),
        "fill": lambda buffer: buffer.fill(STALE, stream=other),
        "copy": lambda buffer: buffer.copy_from(stale, stream=other),
        "slice": lambda buffer: launch(other, CONFIG, kernel, buffer[:SIZE]),
    }[work]
    with busy(other):
        queue(handed_over(old, is_protected))
        old.close()
        new = successor(pool, stream)
        deadline = time.monotonic() + (0.2 if is_protected else 5)
        while not stream.is_done and time.monotonic() < deadline:
            time.sleep(0.005)
    device.sync()
    assert set(read(new, stream)) == {FRESH if is_protected else STALE}


@pytest.mark.gpu
@with_control
def test_a_graph_does_not_overwrite_a_new_buffer(device, stream, pool, is_protected):
    kernel, old = compile_kernel(SCRIBBLE, "scribble"), successor(pool, stream)
    builder = device.create_graph_builder().begin_building()
    launch(builder, CONFIG, kernel, handed_over(old, is_protected))
    graph = builder.end_building().complete()
    old.close()
    new = successor(pool, stream)
    graph.launch(stream)
    assert set(read(new, stream)) == {FRESH if is_protected else STALE}


@pytest.mark.gpu
@with_control
def test_cupy_does_not_overwrite_a_new_buffer(device, stream, pool, is_protected):
    cupy = gpu_library("cupy")
    old = successor(pool, stream)
    stream.sync()
    array = cupy.from_dlpack(handed_over(old, is_protected))
    old.close()
    new = successor(pool, stream)
    stream.sync()
    array.set(np.full(SIZE, STALE, np.uint8).view(array.dtype))
    device.sync()
    assert set(read(new, stream)) == {FRESH if is_protected else STALE}


@pytest.mark.fake
@with_control
@pytest.mark.parametrize(
    "resource",
    [lambda: DeviceMemoryResource(0, {}), PinnedMemoryResource, ManagedMemoryResource],
    ids=["device", "pinned", "managed"],
)
def test_a_pool_frees_after_every_stream(device, stream, fake, resource, is_protected):
    buffer, other = resource().allocate(SIZE, stream=stream), device.create_stream()
    with fake.held(other):
        handed_over(buffer, is_protected).fill(STALE, stream=other)
        buffer.close()
    other.sync()
    assert ["freed before it ran" in text for text in fake.take_violations()] == ([] if is_protected else [True])


@pytest.mark.fake
@pytest.mark.parametrize("resource", [LegacyPinnedMemoryResource, lambda: VirtualMemoryResource(0)])
def test_memory_that_is_freed_at_once_waits_for_every_stream(device, stream, fake, resource):
    buffer, other = resource().allocate(SIZE, stream=stream), device.create_stream()
    address = buffer.handle
    with fake.held(other):
        buffer.fill(STALE, stream=other)
        buffer.close()
        stream.sync()
        assert Buffer.from_handle(address, SIZE).is_device_accessible
    other.sync()
    assert not Buffer.from_handle(address, SIZE).is_device_accessible


@pytest.mark.fake
def test_one_stream_pays_for_no_events(device, stream, fake):
    fake.clear_calls()
    for size in (SIZE, UNCACHED):
        with device.allocate(size, stream=stream) as first, device.allocate(size, stream=stream) as second:
            first.fill(1, stream=stream)
            second.copy_from(first, stream=stream)
    assert "cuMemFreeAsync" in fake.calls()
    assert not [name for name in fake.calls() if "Event" in name or "Synchronize" in name or "Query" in name]


@pytest.mark.parametrize("scenario", ["allocations", "imports"])
def test_memory_and_descriptors_return_to_where_they_began(scenario):
    assert run_script(Path(__file__).with_name("scenarios.py"), f"many_{scenario}").stderr == ""
