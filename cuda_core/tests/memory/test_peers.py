"""Memory and two devices."""

import pytest

from cuda.core import (
    Device,
    DeviceMemoryResource,
    LaunchConfig,
    PinnedMemoryResource,
    VirtualMemoryResource,
    launch,
)
from support import call, compile_kernel, current_context, driver, read, run_script, write

pytestmark = pytest.mark.multi_gpu

DATA = bytes(range(256))


@pytest.fixture
def peer(device):
    if not Device(1).can_access_peer(device):
        pytest.skip("the devices are not peers")
    return Device(1)


def touch(stream, buffer):
    kernel = compile_kernel('extern "C" __global__ void touch(char* x) { *x = 1; }', "touch")
    launch(stream, LaunchConfig(grid=1, block=1), kernel, buffer)
    stream.sync()


@pytest.mark.extension
@pytest.mark.parametrize("resource", [lambda device: device.memory_resource, VirtualMemoryResource])
def test_memory_is_copied_to_another_device_without_making_it_current(device, stream, resource):
    before, far_stream = current_context(), Device(1).create_stream()
    far = resource(Device(1)).allocate(2 << 20, stream=far_stream)
    near = device.allocate(far.size, stream=stream)
    write(near, DATA, stream)
    far.copy_from(near, stream=far_stream)
    near.close()
    assert far[:256].copy_to(bytearray(256), stream=far_stream) == DATA
    ordinal = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    assert call(driver.cuPointerGetAttribute, ordinal, far.handle) == far.device_id == 1
    far.close()
    assert current_context() == before


def test_peer_access_is_a_live_set(device, peer):
    pool = DeviceMemoryResource(device, {})
    members = pool.peer_accessible_by
    pool.peer_accessible_by = [0, 1]
    assert members == {peer} and 1 in members and 0 not in members and "1" not in members
    with pytest.raises(ValueError):
        pool.peer_accessible_by = [99]
    assert len(members) == 1
    members.discard(1)
    members.discard(99)
    assert not members
    members.add(peer)
    assert list(pool.peer_accessible_by) == [peer]
    members.clear()


@pytest.mark.extension
@pytest.mark.parametrize("options", [None, {}], ids=["cached blocks", "own pool"])
def test_a_launch_follows_changes_of_peer_access(device, stream, peer, options):
    pool, far_stream = DeviceMemoryResource(device, options), peer.create_stream()
    kept = pool.allocate(8, stream=stream)
    for _ in range(2):
        fresh = pool.allocate(8, stream=stream)
        stream.sync()
        for buffer in (kept, fresh):
            with pytest.raises(ValueError, match="peer_accessible_by"):
                touch(far_stream, buffer)
        pool.peer_accessible_by.add(peer)
        try:
            touch(far_stream, kept)
            touch(far_stream, fresh)
        finally:
            pool.peer_accessible_by = []
        fresh.close()


@pytest.mark.extension
def test_virtual_memory_is_mapped_for_its_peers_only(device, peer):
    far_stream = peer.create_stream()
    touch(far_stream, VirtualMemoryResource(device, {"peers": [1]}).allocate(1))
    with pytest.raises(ValueError, match="cannot reach"):
        touch(far_stream, VirtualMemoryResource(device).allocate(1))


@pytest.mark.extension
def test_a_pinned_pool_opens_to_the_device_that_allocates(device):
    pool, far_stream = PinnedMemoryResource({}), Device(1).create_stream()
    assert not pool._has_access(1)
    buffer = pool.allocate(8, stream=far_stream)
    assert pool._has_access(1)
    buffer.fill(4, stream=far_stream)
    far_stream.sync()
    assert read(buffer, device.default_stream) == bytes([4]) * 8


def test_devices_that_are_not_peers_are_refused():
    script = """
        import pytest
        from cuda.core import Device, DeviceMemoryResource
        Device().set_current()
        with pytest.raises(ValueError):
            DeviceMemoryResource(0, {}).peer_accessible_by = [1]
    """
    run_script(script, peer_access=False)


def test_peer_access_has_the_bulk_methods_of_a_set(device, peer):
    peers = DeviceMemoryResource(device, {"max_size": 1 << 21}).peer_accessible_by
    for method, arguments, expected in [
        (peers.update, ([1], [device]), [peer]),
        (peers.intersection_update, ([1], [peer]), [peer]),
        (peers.symmetric_difference_update, ([1],), []),
        (peers.symmetric_difference_update, ([peer],), [peer]),
        (peers.difference_update, ([7], [1]), []),
        (peers.update, ([peer],), [peer]),
        (peers.intersection_update, ([1], []), []),
    ]:
        method(*arguments)
        assert list(peers) == expected, method
