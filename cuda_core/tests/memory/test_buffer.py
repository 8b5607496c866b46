"""Buffers from a device's default pool."""

import array
import ctypes
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cuda.core import Buffer, CUDAOutOfMemoryError, MemoryResource
from support import UNCACHED, busy, call, current_context, driver, read, write

DATA = bytes(range(64))


@pytest.fixture
def buffer(device, stream):
    buffer = device.allocate(len(DATA), stream=stream)
    write(buffer, DATA, stream)
    return buffer


class Recording(MemoryResource):
    is_device_accessible, is_host_accessible, device_id = True, False, 0

    def __init__(self):
        self.freed = []

    def deallocate(self, ptr, size, *, stream):
        self.freed.append((int(ptr), size, int(stream.handle)))


def test_a_new_buffer_is_device_memory(device, buffer):
    kind = call(
        driver.cuPointerGetAttribute, driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, buffer.handle
    )
    assert kind == driver.CUmemorytype.CU_MEMORYTYPE_DEVICE
    assert (buffer.size, buffer.device_id, buffer.owner) == (64, 0, None)
    assert buffer.memory_resource is device.memory_resource
    assert (buffer.is_device_accessible, buffer.is_host_accessible) == (True, False)
    assert (buffer.is_managed, buffer.is_mapped, buffer.is_closed) == (False, False, False)
    assert repr(buffer) == f"<Buffer ptr={buffer.handle:#x} size=64>"


def test_live_buffers_never_overlap(device, stream):
    live = []
    for step, size in enumerate([1, 512, 513, 4096, 1 << 20] * 8):
        live.append(device.allocate(size, stream=stream))
        if step % 3 == 2:
            live.pop(step % len(live)).close()
    spans = sorted((buffer.handle, buffer.handle + buffer.size) for buffer in live)
    assert all(spans[index][1] <= spans[index + 1][0] for index in range(len(spans) - 1))
    assert all(start % 256 == 0 for start, _ in spans)


def test_an_empty_buffer_works(device, stream):
    empty = device.allocate(np.int32(0), stream=stream)
    assert (empty.size, empty.is_closed) == (0, False)
    empty.fill(1, stream=stream)
    assert empty.copy_to(stream=stream).size == 0


@pytest.mark.parametrize(
    ("size", "error"), [(-1, OverflowError), (2**64, OverflowError), ("1", TypeError), (2**42, CUDAOutOfMemoryError)]
)
def test_an_impossible_size_is_refused_and_allocation_goes_on(device, stream, size, error):
    with pytest.raises(error):
        device.allocate(size, stream=stream)
    assert device.allocate(8, stream=stream).size == 8


@pytest.mark.parametrize("stream_argument", [{}, {"stream": None}, {"stream": 3}])
def test_a_stream_is_required(device, buffer, stream_argument):
    for use in (lambda **kw: device.allocate(8, **kw), lambda **kw: buffer.fill(0, **kw), buffer.copy_to):
        with pytest.raises(TypeError, match=r"(?i)stream"):
            use(**stream_argument)


def test_copies_between_buffers(device, stream, buffer):
    pushed, pulled = device.allocate(64, stream=stream), device.allocate(64, stream=stream)
    assert buffer.copy_to(pushed, stream=stream) is pushed
    assert pulled.copy_from(buffer, stream=stream) is None
    fresh = buffer.copy_to(stream=stream)
    assert fresh.handle != buffer.handle
    assert fresh.memory_resource is buffer.memory_resource
    assert read(pushed, stream) == read(pulled, stream) == read(fresh, stream) == DATA


@pytest.mark.parametrize("size", [63, 65])
def test_a_copy_of_the_wrong_size_names_both_sizes(device, stream, buffer, size):
    other = device.allocate(size, stream=stream)
    for copy in (buffer.copy_to, buffer.copy_from):
        with pytest.raises(ValueError, match=f"64.*{size}|{size}.*64"):
            copy(other, stream=stream)
    assert read(buffer, stream) == DATA


def test_only_memory_can_be_copied(stream, buffer):
    for copy in (buffer.copy_to, buffer.copy_from):
        with pytest.raises(TypeError):
            copy(3, stream=stream)


def test_work_on_a_buffer_is_in_stream_order(device, stream, buffer):
    observer, copy = device.create_stream(), device.allocate(64, stream=stream)
    # On a GPU, the first fill and copy may load the driver's own kernels, which waits for the device.
    copy.fill(0, stream=stream)
    copy.copy_from(buffer, stream=stream)
    stream.sync()
    with busy(stream):
        buffer.fill(1, stream=stream)
        copy.copy_from(buffer, stream=stream)
        assert read(copy, observer) == DATA
    assert read(copy, stream) == b"\1" * 64


@pytest.mark.parametrize(
    ("value", "pattern"),
    [
        (255, b"\xff"),
        (True, b"\1"),
        (b"ab", b"ab"),
        (np.int8(-2), b"\xfe"),
        (np.uint16(0x0102), b"\2\1"),
        (np.float32(1), b"\0\0\x80\x3f"),
        (ctypes.c_int(3), b"\3\0\0\0"),
        (np.array([1, 2], "u1"), b"\1\2"),
    ],
)
def test_fill_repeats_the_values_bytes(stream, buffer, value, pattern):
    buffer.fill(value, stream=stream)
    assert read(buffer, stream) == pattern * (64 // len(pattern))


@pytest.mark.parametrize(
    ("value", "error"),
    [
        (256, OverflowError),
        (-1, OverflowError),
        (1.0, TypeError),
        ("a", TypeError),
        (b"", ValueError),
        (b"abc", ValueError),
        (np.int64(1), ValueError),
    ],
)
def test_fill_refuses_what_is_not_1_2_or_4_bytes(stream, buffer, value, error):
    with pytest.raises(error):
        buffer.fill(value, stream=stream)
    assert read(buffer, stream) == DATA


def test_fill_refuses_a_pattern_that_does_not_divide_the_buffer(device, stream):
    with pytest.raises(ValueError, match="6"):
        device.allocate(6, stream=stream).fill(b"abcd", stream=stream)


@pytest.mark.parametrize("pointer", [int, driver.CUdeviceptr])
def test_from_handle_borrows(stream, buffer, pointer):
    part = Buffer.from_handle(pointer(buffer.handle + 8), 4)
    assert (part.handle, part.size, part.memory_resource) == (buffer.handle + 8, 4, None)
    assert (part.device_id, part.is_device_accessible, part.is_host_accessible) == (0, True, False)
    assert Buffer.from_handle(buffer.handle, 4) != buffer
    part.fill(0, stream=stream)
    with pytest.raises(ValueError):
        part.copy_to(stream=stream)
    part.close()
    assert read(buffer, stream) == DATA[:8] + bytes(4) + DATA[12:]


def test_from_handle_keeps_the_owner_until_closed(stream, buffer):
    owner = np.zeros(64, "u1")
    watch, host = weakref.ref(owner), Buffer.from_handle(owner.ctypes.data, 64, owner=owner)
    del owner
    assert (host.device_id, host.is_device_accessible, host.is_host_accessible) == (-1, False, True)
    buffer.copy_to(host, stream=stream)
    stream.sync()
    assert host.owner.tobytes() == DATA
    host.close()
    stream.sync()
    assert (host.owner, watch()) == (None, None)


def test_from_handle_deallocates_once_on_the_chosen_stream(device, stream, buffer):
    resource, other = Recording(), device.create_stream()
    closed, moved, dropped = (Buffer.from_handle(buffer.handle, n, mr=resource, stream=stream) for n in (1, 2, 3))
    closed.close(other)
    closed.close()
    moved.set_deallocation_stream(other)
    del closed, moved, dropped
    gc.collect()
    device.sync()
    streams = {1: other, 2: other, 3: stream}
    assert sorted(resource.freed) == [(buffer.handle, size, int(on.handle)) for size, on in streams.items()]


@pytest.mark.extension
def test_from_handle_deallocates_once_when_dropped_on_a_thread_with_no_context(device, stream, buffer):
    resource = Recording()
    held = [Buffer.from_handle(buffer.handle, 64, mr=resource, stream=stream)]
    held.append(held.pop()[8:])
    assert resource.freed == []
    with ThreadPoolExecutor(1) as pool:
        pool.submit(held.clear).result()
        assert pool.submit(current_context).result() == 0
    device.sync()
    gc.collect()
    assert resource.freed == [(buffer.handle, 64, int(stream.handle))]


def test_from_handle_refuses_contradictions(stream, buffer):
    with pytest.raises(ValueError, match="owner"):
        Buffer.from_handle(buffer.handle, 64, mr=Recording(), owner=buffer)
    with pytest.raises(ValueError, match="stream"):
        Buffer.from_handle(buffer.handle, 64, stream=stream)
    with pytest.raises(OverflowError):
        Buffer.from_handle(buffer.handle, -1)
    with pytest.raises(TypeError):
        Buffer.from_handle(None, 0)


USES = {
    "fill": lambda closed, live, stream: closed.fill(0, stream=stream),
    "copy_to": lambda closed, live, stream: closed.copy_to(live, stream=stream),
    "copy_from": lambda closed, live, stream: closed.copy_from(live, stream=stream),
    "be_copied": lambda closed, live, stream: live.copy_from(closed, stream=stream),
    "be_copied_to": lambda closed, live, stream: live.copy_to(closed, stream=stream),
    "device_id": lambda closed, live, stream: closed.device_id,
    "is_device_accessible": lambda closed, live, stream: closed.is_device_accessible,
    "set_deallocation_stream": lambda closed, live, stream: closed.set_deallocation_stream(stream),
}


@pytest.mark.parametrize("use", USES)
def test_a_closed_buffer_refuses_use(device, stream, buffer, use):
    with device.allocate(64, stream=stream) as closed:
        assert not closed.is_closed
    closed.close()
    assert (closed.is_closed, closed.handle, closed.size, closed.memory_resource) == (True, 0, 0, None)
    with pytest.raises(RuntimeError, match="closed"):
        USES[use](closed, buffer, stream)


def test_a_bad_stream_leaves_the_buffer_open(stream, buffer):
    with pytest.raises(TypeError):
        buffer.close(3)
    assert read(buffer, stream) == DATA


def test_a_buffer_outlives_the_stream_that_allocated_it(device, stream):
    first = device.create_stream()
    buffer = device.allocate(4, stream=first)
    buffer.fill(3, stream=first)
    first.sync()
    first.close()
    assert read(buffer, stream) == b"\3" * 4


@pytest.mark.fake
def test_a_free_waits_for_its_stream(device, stream, fake):
    buffer = device.allocate(UNCACHED, stream=stream)
    address = buffer.handle
    with fake.held(stream):
        buffer[:64].fill(0, stream=stream)
        buffer.close()
        assert fake.is_live(address)
    stream.sync()
    assert not fake.is_live(address)


HOSTS = {
    "numpy": lambda data: np.frombuffer(bytearray(data), "f4").reshape(4, 4),
    "records": lambda data: np.frombuffer(bytearray(data), "i4,u4"),
    "datetimes": lambda data: np.frombuffer(bytearray(data), "M8[s]"),
    "bytearray": bytearray,
    "array": lambda data: array.array("H", data),
    "ctypes": (ctypes.c_int * 16).from_buffer_copy,
}


@pytest.mark.extension
@pytest.mark.parametrize("kind", HOSTS)
def test_host_objects_copy_in_and_out_without_a_sync(stream, buffer, kind):
    source, result = HOSTS[kind](DATA[::-1]), HOSTS[kind](bytes(64))
    buffer.copy_from(source, stream=stream)
    assert buffer.copy_to(result, stream=stream) is result
    assert (result.tobytes() if isinstance(result, np.ndarray) else bytes(result)) == DATA[::-1]


@pytest.mark.extension
def test_a_host_source_can_change_once_the_copy_returns(device, stream):
    source = np.ones(1 << 22, "u1")
    buffer = device.allocate(source.size, stream=stream)
    buffer.copy_from(source, stream=stream)
    source[:] = 0
    assert read(buffer, stream) == b"\1" * source.size


@pytest.mark.extension
def test_unfit_host_objects_are_refused_untouched(stream, buffer):
    for copy in (buffer.copy_from, buffer.copy_to):
        with pytest.raises(ValueError, match=r"64.*72|72.*64"):
            copy(np.zeros(9), stream=stream)
        with pytest.raises((ValueError, BufferError), match="contiguous"):
            copy(np.zeros(16)[::2], stream=stream)
        with pytest.raises((TypeError, ValueError, BufferError), match=r"(?i)object"):
            copy(np.array([None] * 8), stream=stream)
    frozen = np.zeros(8)
    frozen.flags.writeable = False
    for target in (frozen, bytes(64)):
        with pytest.raises((ValueError, BufferError), match=r"read-only|writable"):
            buffer.copy_to(target, stream=stream)
        assert not any(target)
    assert read(buffer, stream) == DATA


@pytest.mark.extension
def test_a_slice_shares_memory_and_keeps_it_alive(device, stream):
    parent = device.allocate(1 << 22, stream=stream)
    write(parent, DATA, stream)
    part = parent[8:64][:-40]
    assert (part.handle, part.size) == (parent.handle + 8, 16)
    assert (parent[5:5].size, parent[-4:].size, parent[: 1 << 30].size) == (0, 4, 1 << 22)
    with pytest.raises(ValueError, match="step"):
        parent[::2]
    parent.close()
    device.allocate(1 << 22, stream=stream).fill(0, stream=stream)
    assert read(part, stream) == DATA[8:24]


def test_a_size_may_be_a_whole_float(device, stream):
    assert device.allocate(1e3, stream=stream).size == 1000
