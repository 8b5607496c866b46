"""Virtual memory."""

import os
import pickle

import pytest

from cuda.core import Buffer, CUDAError, LaunchConfig, VirtualMemoryBuffer, VirtualMemoryResource, launch
from support import call, compile_kernel, driver, read, spin, write

DATA = bytes(range(256))
MIB = 1 << 20


@pytest.fixture
def resource(device):
    return VirtualMemoryResource(device)


@pytest.fixture
def buffer(resource, stream):
    buffer = resource.allocate(1, stream=stream)
    write(buffer, DATA, stream)
    return buffer


def is_mapped(address):
    kind = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    return driver.cuPointerGetAttribute(kind, address)[0] == driver.CUresult.CUDA_SUCCESS


def test_sizes_round_up_and_addresses_align(device, buffer):
    assert isinstance(buffer, VirtualMemoryBuffer) and buffer.size % (64 << 10) == 0
    assert int(VirtualMemoryResource(device, {"addr_align": 64 * MIB}).allocate(1).handle) % (64 * MIB) == 0
    with pytest.raises(OverflowError):
        buffer.memory_resource.allocate(2**64 - 1)


def test_growing_keeps_the_contents_in_every_alias(resource, buffer, stream):
    # The second cannot have the addresses after `buffer` if the first has them, so at least one is mapped anew.
    grown = [resource.modify_allocation(buffer, 2 * buffer.size + 1) for _ in range(2)]
    assert grown[0].handle != grown[1].handle
    assert [alias.size for alias in grown] == [3 * buffer.size] * 2
    assert [read(alias, stream)[:256] for alias in grown] == [DATA, DATA]
    grown[0].fill(5, stream=stream)
    assert set(read(buffer, stream)) == {5}
    size = buffer.size
    buffer.close()
    grown[0].close()
    again = resource.modify_allocation(grown[1], 4 * size)
    grown[1].close()
    assert set(read(again, stream)[:size]) == {5}


@pytest.mark.fake
def test_growing_stays_in_place_when_it_can(resource, buffer):
    assert resource.modify_allocation(buffer, 2 * buffer.size).handle == buffer.handle


def test_growing_to_less_gives_a_whole_alias(resource, buffer, stream):
    alias = resource.modify_allocation(buffer, 1)
    assert alias is not buffer and (alias.handle, alias.size) == (buffer.handle, buffer.size)
    alias.close()
    assert read(buffer, stream)[:256] == DATA


def test_growing_refuses_what_is_not_its_own(device, resource, buffer, stream):
    for stranger in (device.allocate(8, stream=stream), VirtualMemoryResource(device).allocate(1)):
        with pytest.raises(TypeError):
            resource.modify_allocation(stranger, 8 * MIB)
    with pytest.raises(ValueError, match="handle_type"):
        resource.modify_allocation(buffer, 8 * MIB, {"handle_type": None})
    with pytest.raises(CUDAError):
        resource.modify_allocation(buffer, 1 << 40)
    assert read(buffer, stream)[:256] == DATA
    buffer.close()
    with pytest.raises(RuntimeError):
        resource.modify_allocation(buffer, 8 * MIB)


def test_closing_waits_for_queued_work_and_then_unmaps(device, buffer, stream):
    target, address = device.allocate(buffer.size, stream=stream), int(buffer.handle)
    spin(stream, 0.05)
    buffer.copy_to(target, stream=stream)
    assert is_mapped(address)
    buffer.close()
    assert not is_mapped(address)
    assert read(target, stream)[:256] == DATA


@pytest.mark.fake
def test_physical_memory_returns_with_the_last_alias(resource, fake):
    fake.set_free_memory(4 * MIB)
    for _ in range(3):
        small = resource.allocate(2 * MIB)
        large = resource.modify_allocation(small, 4 * MIB)
        small.close()
        assert call(driver.cuMemGetInfo)[0] == 0
        large.close()
        assert call(driver.cuMemGetInfo)[0] == 4 * MIB


@pytest.mark.fake
@pytest.mark.extension
@pytest.mark.parametrize("is_grown", [False, True])
def test_physical_memory_returns_only_after_queued_work(device, resource, stream, fake, is_grown):
    fake.set_free_memory(4 * MIB)
    other, small = device.create_stream(), resource.allocate(2 * MIB, stream=stream)
    with fake.held(other):
        small.fill(1, stream=other)
        if is_grown:
            resource.modify_allocation(small, 4 * MIB).close()
        small.close()
        stream.sync()
        assert call(driver.cuMemGetInfo)[0] <= 2 * MIB
    other.sync()
    assert call(driver.cuMemGetInfo)[0] == 4 * MIB


@pytest.mark.parametrize(
    "config",
    [
        {"location_type": "host"},
        {"location_type": "host_numa"},
        {"location_type": "host_numa", "numa_id": -1},
        {"location_type": "host_numa_current"},
        {"numa_id": 0},
        {"allocation_type": "managed"},
        pytest.param({"addr_align": 3}, marks=pytest.mark.extension),
        pytest.param({"peers": [99]}, marks=pytest.mark.extension),
        pytest.param({"self_access": "w"}, marks=pytest.mark.extension),
    ],
    ids=str,
)
def test_impossible_options_fail_at_creation(device, config):
    with pytest.raises(ValueError):
        VirtualMemoryResource(device, config)


@pytest.mark.extension
def test_host_memory_grows_too(device):
    node = max(device.properties.host_numa_id, 0)
    resource = VirtualMemoryResource(device, {"location_type": "host_numa", "numa_id": node, "handle_type": None})
    assert (resource.device, resource.device_id, resource.is_ipc_enabled) == (None, -1, False)
    buffer = resource.allocate(1)
    memoryview(buffer)[:256] = DATA
    assert memoryview(resource.modify_allocation(buffer, buffer.size + 1))[:256] == DATA


@pytest.mark.extension
def test_kernels_get_host_memory_only_if_their_device_is_a_peer(device, stream):
    kernel = compile_kernel('extern "C" __global__ void touch(char* x) { *x = 1; }', "touch")
    config, on_host = LaunchConfig(grid=1, block=1), {"location_type": "host", "handle_type": None}
    launch(stream, config, kernel, VirtualMemoryResource(device, on_host | {"peers": [0]}).allocate(1))
    with pytest.raises(ValueError, match="not opened to device 0"):
        launch(stream, config, kernel, VirtualMemoryResource(device, on_host).allocate(1))
    stream.sync()


@pytest.mark.fake
@pytest.mark.extension
def test_more_host_memory_than_exists_is_never_asked_of_the_driver(device, fake):
    resource = VirtualMemoryResource(device, {"location_type": "host", "handle_type": None})
    with pytest.raises(MemoryError, match="on the host"):
        resource.allocate(1 << 50)
    assert "cuMemCreate" not in fake.calls()


def test_a_resource_pickles_with_its_options(device):
    resource = VirtualMemoryResource(device, {"granularity": "minimum"})
    twin = pickle.loads(pickle.dumps(resource))
    assert (twin.device_id, twin.config) == (0, resource.config)


def test_a_descriptor_is_rebuilt_from_its_parts_and_keeps_the_memory(resource, buffer, stream):
    grown = resource.modify_allocation(buffer, 2 * buffer.size)
    sent = grown.ipc_descriptor
    assert sent.sizes == (buffer.size, buffer.size) and sent.handle_type == "posix_fd"
    rebuilt, fds = type(sent).from_fds(sent.fds, sent.sizes, size=256), sent.fds
    del sent
    with pytest.raises(OSError):
        os.fstat(fds[0])
    buffer.close()
    grown.close()
    imported = Buffer.from_ipc_descriptor(resource, rebuilt, stream=stream)
    assert imported.is_mapped and read(imported, stream) == DATA
    with pytest.raises(RuntimeError):
        _ = imported.ipc_descriptor


@pytest.mark.extension
def test_a_descriptor_of_the_wrong_size_maps_nothing(resource, buffer, stream):
    good = buffer.ipc_descriptor
    for sizes, size in [([], None), ([0], None), ([1000], None), ([2**64], None), (good.sizes, good.size + 1)]:
        with pytest.raises(ValueError, match="size"):
            Buffer.from_ipc_descriptor(resource, good.from_fds(good.fds, sizes, size=size), stream=stream)
    with pytest.raises(CUDAError, match="size"):
        Buffer.from_ipc_descriptor(resource, good.from_fds(good.fds, [2 * good.size]), stream=stream)
    with pytest.raises(ValueError, match="slice"):
        _ = buffer[8:].ipc_descriptor
    with pytest.raises(TypeError, match="multiprocessing"):
        pickle.dumps(buffer)
