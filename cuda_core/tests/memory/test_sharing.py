"""Memory shared between processes."""

import copy
import os
import pickle
import uuid
from pathlib import Path

import pytest

from cuda.core import Buffer, CUDAError, DeviceMemoryResource, PinnedMemoryResource, VirtualMemoryResource
from support import run_script

SHARED = {"ipc_enabled": True}


def run(*arguments, **settings):
    """Nothing may reach stderr, which is where a warning about fork would go."""
    assert run_script(Path(__file__).with_name("scenarios.py"), *arguments, timeout=110, **settings).stderr == ""


def open_files():
    return len(os.listdir("/proc/self/fd"))


@pytest.fixture
def pool(device):
    return DeviceMemoryResource(device, SHARED)


@pytest.mark.extension
@pytest.mark.parametrize("kind", ["device", "pinned", "virtual"])
def test_children_change_buffers_sent_by_argument_queue_pipe_and_pool(kind):
    run("every_channel", kind)


@pytest.mark.fake
@pytest.mark.extension
def test_fabric_handles_travel_too():
    run("every_channel", "fabric", attributes={"HANDLE_TYPE_FABRIC_SUPPORTED": 1})


@pytest.mark.extension
@pytest.mark.parametrize("kind", ["device", "pinned"])
def test_a_pool_is_mapped_by_hand_and_a_buffer_imported_twice(kind):
    run("by_hand", kind)


@pytest.mark.extension
def test_slices_travel_both_ways_and_cannot_claim_more_than_there_is():
    run("slices")


@pytest.mark.parametrize("kind", ["device", "virtual"])
@pytest.mark.extension
def test_the_owner_goes_on_when_an_importer_is_killed(kind):
    run("importer_dies", kind)


@pytest.mark.fake
@pytest.mark.extension
@pytest.mark.parametrize("kind", ["device", "virtual"])
def test_a_killed_importer_leaves_the_owner_no_handle_or_file(kind):
    run("importers_die_without_a_trace", kind)


@pytest.mark.fake
@pytest.mark.extension
def test_events_travel_by_argument_and_queue():
    run("events")


@pytest.mark.extension
def test_receiving_from_a_process_that_has_exited_says_so():
    run("sender_dies", "device")


@pytest.mark.extension
def test_virtual_memory_outlives_the_process_that_made_it():
    run("owner_dies")


def test_ordinary_memory_is_not_shared(device, stream):
    pool = DeviceMemoryResource(device, {})
    buffer = pool.allocate(8, stream=stream)
    for use in (
        lambda: buffer.ipc_descriptor,
        lambda: pickle.dumps(buffer),
        lambda: pool.allocation_handle,
        lambda: pool.register(uuid.uuid4()),
    ):
        with pytest.raises(RuntimeError, match="not IPC-enabled"):
            use()


def test_the_registry_knows_a_pool_by_its_own_uuid_only(pool):
    assert pool.allocation_handle.uuid == pool.uuid
    with pytest.raises(RuntimeError):
        DeviceMemoryResource.from_registry(uuid.uuid4())
    with pytest.raises(ValueError):
        pool.register(uuid.uuid4())


@pytest.mark.extension
def test_a_pool_and_its_file_descriptor_go_together(device):
    DeviceMemoryResource(device, SHARED).close()
    before = open_files()
    pool = DeviceMemoryResource(device, SHARED)
    name = pool.uuid
    assert open_files() > before
    assert pickle.loads(pickle.dumps(pool)) is pool
    with pytest.raises(TypeError, match="multiprocessing"):
        pickle.dumps(pool.allocation_handle)
    with pytest.raises(TypeError, match="not a PinnedMemoryResource"):
        PinnedMemoryResource.from_registry(name)
    pool.close()
    assert open_files() == before
    with pytest.raises(RuntimeError, match=str(name)):
        DeviceMemoryResource.from_registry(name)


@pytest.mark.extension
def test_a_buffer_that_comes_home_is_the_same_memory_until_freed(pool, stream):
    buffer = pool.allocate(64, stream=stream)
    descriptor = pickle.loads(pickle.dumps(buffer.ipc_descriptor))
    assert descriptor.size == 64
    with copy.copy(buffer) as twin:
        assert twin == buffer and not twin.is_mapped
    assert pickle.loads(pickle.dumps(buffer[:0])).size == 0
    buffer.close()
    with pytest.raises(ValueError, match="freed"):
        Buffer.from_ipc_descriptor(pool, descriptor, stream=stream)


@pytest.mark.extension
def test_a_damaged_descriptor_never_reaches_the_driver(pool, stream):
    buffer = pool.allocate(64, stream=stream)
    rebuild, (name, offset, size, *rest) = buffer.ipc_descriptor.__reduce__()
    for fields, text in [
        ((name[:-1], offset, size), "has 63"),
        ((name + b"x", offset, size), "has 65"),
        ((name[::-1], offset, size), "checksum"),
        ((name, -1, size), "offset -1"),
        ((name, offset, size + 1), "claims 65 bytes"),
    ]:
        with pytest.raises(ValueError, match=text):
            Buffer.from_ipc_descriptor(pool, rebuild(*fields, *rest), stream=stream)


@pytest.mark.extension
def test_a_descriptor_needs_its_own_pool(device, pool, stream):
    buffer = pool.allocate(64, stream=stream)
    for resource, descriptor, error in [
        (DeviceMemoryResource(device, SHARED), buffer.ipc_descriptor, ValueError),
        (DeviceMemoryResource(device), buffer.ipc_descriptor, RuntimeError),
        (VirtualMemoryResource(device), buffer.ipc_descriptor, TypeError),
        (None, buffer.ipc_descriptor, TypeError),
        (pool, b"descriptor", TypeError),
    ]:
        with pytest.raises(error):
            Buffer.from_ipc_descriptor(resource, descriptor, stream=stream)


@pytest.mark.extension
def test_a_file_that_is_no_pool_is_refused_and_left_open(device):
    with pytest.raises(OSError, match="-1"):
        DeviceMemoryResource.from_allocation_handle(device, -1)
    with open(os.devnull) as file:
        with pytest.raises((CUDAError, ValueError), match="file descriptor"):
            DeviceMemoryResource.from_allocation_handle(device, file.fileno())
        assert file.read() == ""


@pytest.mark.extension
def test_file_descriptors_are_not_inherited_and_close_with_their_handles(device):
    first = VirtualMemoryResource(device).allocate(1).ipc_descriptor
    second = type(first).from_fds(first.fds, first.sizes)
    fds = first.fds + second.fds
    assert [os.get_inheritable(fd) for fd in fds] == [False, False]
    before = open_files()
    first.handles[0].close()
    first.handles[0].close()
    del first, second
    assert open_files() == before - 2
