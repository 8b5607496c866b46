"""Advice on managed memory, and moving it."""

import pytest

from cuda.core import Host, ManagedBuffer, ManagedMemoryResource
from cuda.core.utils import discard_batch, discard_prefetch_batch, prefetch_batch
from support import call, driver, read, write

SIZE = 64 << 10
DATA = bytes(range(256))


@pytest.fixture
def buffers(device):
    """Allocations of their own, because a pool's pages keep their advice from one buffer to the next."""
    addresses = [call(driver.cuMemAllocManaged, SIZE, driver.CUmemAttach_flags.CU_MEM_ATTACH_GLOBAL) for _ in range(2)]
    yield [ManagedBuffer.from_handle(address, SIZE) for address in addresses]
    for address in addresses:
        call(driver.cuMemFree, address)


@pytest.mark.parametrize(
    ("options", "location"),
    [
        (None, None),
        ({"preferred_location": 0}, ("device", 0)),
        ({"preferred_location": -1}, ("host", None)),
        ({"preferred_location_type": "host"}, ("host", None)),
        ({"preferred_location_type": "host_numa", "preferred_location": 0}, ("host_numa", 0)),
    ],
)
def test_a_pool_has_its_preferred_location(device, options, location):
    assert ManagedMemoryResource(options).preferred_location == location


@pytest.mark.parametrize(
    ("kind", "number"), [(None, -2), ("device", None), ("host", 0), ("host_numa", -1), ("moon", 0)]
)
def test_a_contradictory_location_is_refused(device, kind, number):
    with pytest.raises(ValueError):
        ManagedMemoryResource({"preferred_location_type": kind, "preferred_location": number})


def test_a_pools_buffer_keeps_its_contents_as_it_moves(device, stream):
    buffer = ManagedMemoryResource({}).allocate(len(DATA), stream=stream)
    write(buffer, DATA, stream)
    for location in (device, Host()):
        buffer.prefetch(location, stream=stream)
        stream.sync()
        assert buffer.last_prefetch_location == location
    assert read(buffer, stream) == DATA


def test_advice_reads_back(device, buffers):
    buffer = buffers[0]
    assert (buffer.read_mostly, buffer.preferred_location, buffer.last_prefetch_location) == (False, None, None)
    for value in (True, False):
        buffer.read_mostly = value
        assert buffer.read_mostly is value
    for location in (device, Host(), None):
        buffer.preferred_location = location
        assert buffer.preferred_location == location


def test_accessed_by_is_a_live_set(device, buffers):
    members = buffers[0].accessed_by
    assert len(members) == 0
    members.add(device)
    assert device in members and Host() not in members and 0 not in members
    buffers[0].accessed_by = [Host()]
    assert members == {Host()}
    with pytest.raises(ValueError):
        buffers[0].accessed_by = [device, Host(0)]
    assert members == {Host()}
    members.discard(Host())
    members.discard("anything")
    assert not members


@pytest.mark.parametrize("operation", [prefetch_batch, discard_prefetch_batch])
@pytest.mark.parametrize("is_legacy", [False, pytest.param(True, marks=pytest.mark.extension)])
def test_a_batch_moves_each_buffer_to_its_own_location(device, stream, buffers, operation, is_legacy):
    stream = device.default_stream if is_legacy else stream
    for locations, expected in [([device, Host()], [device, Host()]), (device, [device, device])]:
        operation(stream, buffers, locations)
        stream.sync()
        assert [buffer.last_prefetch_location for buffer in buffers] == expected


def test_discarded_memory_can_be_written_again(device, stream, buffers):
    discard_batch(stream, buffers)
    buffers[0].discard(stream=stream)
    buffers[1].discard_prefetch(device, stream=stream)
    for buffer in buffers:
        buffer.fill(9, stream=stream)
        assert set(read(buffer, stream)) == {9}


def test_a_bad_batch_loses_nothing(device, stream, buffers):
    write(buffers[0], DATA, stream)
    for items, locations, error in [
        (buffers[0], device, TypeError),
        ([], device, ValueError),
        ([buffers[0], 1], device, TypeError),
        ([buffers[0], device.allocate(8, stream=stream)], device, ValueError),
        (buffers, [device], ValueError),
        (buffers, 0, TypeError),
        (buffers, None, ValueError),
    ]:
        with pytest.raises(error):
            discard_prefetch_batch(stream, items, locations)
    assert read(buffers[0], stream)[:256] == DATA


@pytest.mark.fake
@pytest.mark.extension
def test_a_buffer_is_found_to_be_managed_only_once(buffers, fake):
    fake.clear_calls()
    assert [buffers[0].read_mostly for _ in range(3)] == [False] * 3
    assert fake.calls().count("cuPointerGetAttributes") == 1


@pytest.mark.extension
def test_memory_that_is_not_managed_is_refused_each_time(device, stream):
    plain = device.allocate(SIZE, stream=stream)
    buffer = ManagedBuffer.from_handle(plain.handle, SIZE, owner=plain)
    for _ in range(2):
        with pytest.raises(ValueError, match="not managed memory"):
            buffer.prefetch(device, stream=stream)
