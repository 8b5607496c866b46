"""What every memory resource does, and what the pools add."""

import ctypes
import gc
import os
import threading

import numpy as np
import pytest

from cuda.core import (
    Buffer,
    CUDAOutOfMemoryError,
    DeviceMemoryResource,
    LaunchConfig,
    LegacyPinnedMemoryResource,
    ManagedMemoryResource,
    PinnedMemoryResource,
    VirtualMemoryResource,
    launch,
)
from support import UNCACHED, busy, call, compile_kernel, current_context, driver, read, run_script, write

MIB = 1 << 20
POOLS = {
    "device": lambda: DeviceMemoryResource(0),
    "own device": lambda: DeviceMemoryResource(0, {}),
    "shared device": lambda: DeviceMemoryResource(0, {"ipc_enabled": True}),
    "pinned": PinnedMemoryResource,
    "own pinned": lambda: PinnedMemoryResource({}),
    "shared pinned": lambda: PinnedMemoryResource({"ipc_enabled": True}),
    "managed": ManagedMemoryResource,
    "own managed": lambda: ManagedMemoryResource({"preferred_location": 0}),
}
RESOURCES = POOLS | {"legacy pinned": LegacyPinnedMemoryResource, "virtual": lambda: VirtualMemoryResource(0)}
each_resource = pytest.mark.parametrize("kind", RESOURCES)
each_pool = pytest.mark.parametrize("kind", POOLS)
DATA = bytes(range(256))


@each_resource
def test_a_buffer_is_where_its_resource_says(stream, kind):
    resource = RESOURCES[kind]()
    buffer = resource.allocate(len(DATA), stream=stream)
    write(buffer, DATA, stream)
    assert read(buffer, stream)[: len(DATA)] == DATA
    assert buffer.memory_resource is resource
    assert buffer.is_device_accessible
    assert buffer.is_managed == ("managed" in kind)
    assert buffer.is_host_accessible == ("pinned" in kind or "managed" in kind)
    assert buffer.device_id == (-1 if "pinned" in kind or kind == "managed" else 0)
    assert not buffer.is_mapped
    if buffer.is_host_accessible:
        assert ctypes.string_at(int(buffer.handle), len(DATA)) == DATA


@pytest.mark.gpu
@each_resource
def test_data_goes_through_a_kernel(stream, kind):
    source = 'extern "C" __global__ void square(int* x) { x[threadIdx.x] *= x[threadIdx.x]; }'
    values = np.arange(-100, 156, dtype=np.int32)
    buffer = RESOURCES[kind]().allocate(values.nbytes, stream=stream)
    write(buffer, values, stream)
    launch(stream, LaunchConfig(grid=1, block=values.size), compile_kernel(source, "square"), buffer)
    assert read(buffer, stream)[: values.nbytes] == (values * values).tobytes()


@each_resource
def test_sizes_of_nothing_and_of_less(stream, kind):
    resource = RESOURCES[kind]()
    assert resource.allocate(0, stream=stream).size == 0
    with pytest.raises(OverflowError):
        resource.allocate(-1, stream=stream)
    with pytest.raises(TypeError):
        resource.allocate("8", stream=stream)
    with pytest.raises(TypeError):
        resource.allocate(8, stream="default")


@pytest.mark.extension
@each_resource
@pytest.mark.parametrize("size", [1 << 60, 2**64 - 4 * MIB])
def test_an_impossible_size_is_named_with_the_free_memory(stream, kind, size):
    resource = RESOURCES[kind]()
    with pytest.raises(CUDAOutOfMemoryError, match=rf"{size} bytes .* has \d+ bytes .*free"):
        resource.allocate(size, stream=stream)
    assert resource.allocate(8, stream=stream).size >= 8


@pytest.mark.fake
@pytest.mark.extension
@each_resource
def test_refused_sizes_leave_no_handle_or_file_open(stream, fake, kind):
    def usage():
        fake.settle()
        return fake.ledger(), len(os.listdir("/proc/self/fd"))

    resource = RESOURCES[kind]()
    resource.allocate(8, stream=stream).close()
    before = usage()
    resource.allocate(0, stream=stream).close()
    for size, error in [(-1, OverflowError), (1 << 60, CUDAOutOfMemoryError)]:
        with pytest.raises(error):
            resource.allocate(size, stream=stream)
    assert usage() == before


@pytest.mark.parametrize("kind", ["device", "virtual"])
def test_the_program_goes_on_after_asking_for_more_than_the_device_has(stream, kind):
    resource = RESOURCES[kind]()
    with pytest.raises(CUDAOutOfMemoryError):
        resource.allocate(1 << 40, stream=stream)
    buffer = resource.allocate(64, stream=stream)
    buffer.fill(3, stream=stream)
    assert set(read(buffer, stream)) == {3}


@pytest.mark.extension
def test_a_full_pool_recovers_garbage_before_it_gives_up(stream):
    pool = DeviceMemoryResource(0, {"max_size": 32 * MIB})
    gc.disable()
    try:
        cycle = [pool.allocate(24 * MIB, stream=stream)]
        cycle.append(cycle)
        with pytest.raises(CUDAOutOfMemoryError, match="max_size"):
            pool.allocate(24 * MIB, stream=stream)
        del cycle
        assert pool.allocate(24 * MIB, stream=stream).size == 24 * MIB
    finally:
        gc.enable()


@pytest.mark.fake
@pytest.mark.extension
@pytest.mark.parametrize("kind", ["device", "own device", "virtual"])
def test_cached_blocks_are_released_when_memory_runs_out(device, stream, fake, kind):
    fake.set_free_memory(2 * MIB)
    device.allocate(4096, stream=stream).close()
    assert RESOURCES[kind]().allocate(2 * MIB, stream=stream).size == 2 * MIB


@pytest.mark.fake
@pytest.mark.extension
@each_resource
def test_a_failure_of_any_driver_call_leaks_nothing(stream, fake, kind):
    from cuda.core import CUDAError

    def use():
        return RESOURCES[kind]().allocate(UNCACHED if kind == "device" else MIB, stream=stream)

    use()
    failures = 0
    for name in set(fake.calls()):
        if any(word in name for word in ("Create", "Alloc", "Reserve", "Map", "Access", "Export")):
            fake.fail(name, times=2)
            try:
                use()
            except CUDAError:
                failures += 1
            fake.clear_failures()
    assert failures


@pytest.mark.extension
@pytest.mark.filterwarnings("error")
@each_resource
def test_a_thread_with_no_context_allocates_and_frees(stream, kind):
    resource, contexts = RESOURCES[kind](), []
    held = [resource.allocate(64, stream=stream)]

    def work():
        held.append(resource.allocate(64, stream=stream))
        held.clear()
        contexts.append(current_context())

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert contexts == [0]


@pytest.mark.gpu
@pytest.mark.extension
@each_resource
def test_a_capture_survives_a_resource_that_comes_and_goes(device, stream, kind):
    target = device.allocate(64, stream=stream)
    target.fill(0, stream=stream)
    stream.sync()
    builder = device.create_graph_builder().begin_building(mode="global")
    RESOURCES[kind]().allocate(MIB, stream=stream).close()
    target.fill(6, stream=builder)
    graph = builder.end_building().complete()
    graph.launch(stream)
    assert set(read(target, stream)) == {6}


@pytest.mark.extension
def test_a_host_only_resource_needs_no_driver():
    script = """
        import ctypes
        from cuda.core import Buffer, MemoryResource

        class Heap(MemoryResource):
            is_device_accessible, is_host_accessible, device_id = False, True, -1

            def allocate(self, size, *, stream=None):
                self.block = ctypes.create_string_buffer(b"host", size)
                return Buffer.from_handle(ctypes.addressof(self.block), size, mr=self)

            def deallocate(self, ptr, size, *, stream):
                print("freed", size)

        with Heap().allocate(4) as buffer:
            print(bytes(memoryview(buffer)))
    """
    assert run_script(script, driver="none").stdout == "b'host'\nfreed 4\n"


@each_pool
@pytest.mark.driver(13000)
def test_a_closed_pool_stops_allocating_and_keeps_its_buffers(stream, kind):
    pool = POOLS[kind]()
    assert pool.is_handle_owned == (" " in kind)
    assert pool.is_ipc_enabled == ("shared" in kind) == (pool.uuid is not None)
    buffer = pool.allocate(len(DATA), stream=stream)
    write(buffer, DATA, stream)
    pool.close()
    pool.close()
    assert pool.is_closed and int(pool.handle) == 0
    assert read(buffer, stream) == DATA
    for use in (lambda: pool.allocate(8, stream=stream), lambda: pool.attributes, pool.trim):
        with pytest.raises(RuntimeError, match="closed"):
            use()


def test_attributes_follow_allocation_and_trim(stream):
    pool = DeviceMemoryResource(0, {})
    attributes = pool.attributes
    attributes.release_threshold = 2**64 - 1
    buffer = pool.allocate(MIB, stream=stream)
    assert attributes.used_mem_current == MIB
    buffer.close()
    stream.sync()
    assert (attributes.used_mem_current, attributes.used_mem_high) == (0, MIB)
    assert attributes.reserved_mem_current >= MIB
    pool.trim()
    attributes.used_mem_high = 0
    assert (attributes.reserved_mem_current, attributes.used_mem_high) == (0, 0)


@pytest.mark.parametrize("name", ["follow_event_dependencies", "allow_opportunistic", "allow_internal_dependencies"])
def test_reuse_can_be_switched_off(device, name):
    attributes = DeviceMemoryResource(0, {}).attributes
    setattr(attributes, f"reuse_{name}", False)
    assert repr(attributes).count("=False") == 1
    assert getattr(attributes, f"reuse_{name}") is False


def test_attributes_refuse_what_cannot_be_set(device):
    attributes = DeviceMemoryResource(0, {}).attributes
    for name in ("used_mem_high", "used_mem_current"):
        with pytest.raises(AttributeError):
            setattr(attributes, name, 5)
    with pytest.raises(OverflowError):
        attributes.release_threshold = -1


@pytest.mark.fake
@pytest.mark.extension
def test_a_sync_after_a_free_reaches_the_driver(stream, fake):
    """The driver trims only what a synchronisation has shown it to be free. A query is not enough."""
    buffer = DeviceMemoryResource(0, {}).allocate(MIB, stream=stream)
    stream.sync()
    buffer.close()
    fake.clear_calls()
    stream.sync()
    assert "cuStreamSynchronize" in fake.calls()


def test_small_freed_blocks_are_neither_counted_nor_kept_from_trim():
    run_script("""
        from cuda.core import Device
        device = Device()
        device.set_current()
        stream, pool = device.create_stream(), device.memory_resource
        for check in ("used_mem_current", "reserved_mem_current"):
            device.allocate(4096, stream=stream).close()
            stream.sync()
            if check == "reserved_mem_current":
                pool.trim()
            assert getattr(pool.attributes, check) == 0, pool.attributes
    """)


def test_a_pool_that_someone_made_current_gets_its_blocks_back_at_once(stream):
    own, default = DeviceMemoryResource(0, {}), call(driver.cuDeviceGetDefaultMemPool, 0)
    call(driver.cuDeviceSetMemPool, 0, own.handle)
    try:
        current = DeviceMemoryResource(0)
    finally:
        call(driver.cuDeviceSetMemPool, 0, default)
    assert int(current.handle) == int(own.handle)
    current.allocate(64, stream=stream).close()
    stream.sync()
    used = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_CURRENT
    assert int(call(driver.cuMemPoolGetAttribute, own.handle, used)) == 0


@pytest.mark.parametrize("kind", ["own device", "legacy pinned"])
def test_a_resource_frees_a_raw_pointer(stream, kind):
    resource = RESOURCES[kind]()
    if kind == "own device":
        address = int(call(driver.cuMemAllocFromPoolAsync, 64, resource.handle, stream.handle))
    else:
        address = int(call(driver.cuMemAllocHost, 64))
    Buffer.from_handle(address, 64, mr=resource, stream=stream).close()
    stream.sync()
    if kind == "own device":
        assert resource.attributes.used_mem_current == 0
    else:
        assert driver.cuMemHostGetDevicePointer(address, 0)[0] == driver.CUresult.CUDA_ERROR_INVALID_VALUE


@pytest.mark.driver(13000)
def test_pinned_memory_on_a_numa_node(device):
    node = max(device.properties.host_numa_id, 0)
    assert PinnedMemoryResource().numa_id == -1
    assert PinnedMemoryResource({"numa_id": node}).numa_id == node
    with pytest.raises(ValueError, match="numa_id"):
        PinnedMemoryResource({"numa_id": -1})


@pytest.mark.extension
def test_dropping_pinned_memory_does_not_wait_for_the_copy_that_reads_it(device, stream):
    source, target = LegacyPinnedMemoryResource().allocate(len(DATA)), device.allocate(len(DATA), stream=stream)
    memoryview(source)[:] = DATA
    with busy(stream):
        target.copy_from(source, stream=stream)
        source.close()
        assert not stream.is_done
    assert read(target, stream) == DATA
    stream.sync()


@pytest.mark.extension
def test_a_device_without_pools_still_allocates():
    script = """
        import pytest
        from cuda.core import CUDAOutOfMemoryError, Device, DeviceMemoryResource, PinnedMemoryResource
        device = Device()
        stream = device.create_stream()
        for _ in range(5):
            with device.allocate(600, stream=stream) as buffer:
                buffer.fill(7, stream=stream)
                assert buffer.copy_to(bytearray(600), stream=stream) == bytes([7]) * 600
                assert (buffer.device_id, buffer.is_host_accessible) == (0, False)
                with pytest.raises(CUDAOutOfMemoryError, match="600 bytes .* 400 bytes free"):
                    device.allocate(600, stream=stream)
        with pytest.raises(RuntimeError, match="no memory pools"):
            DeviceMemoryResource(device)
        with pytest.raises(RuntimeError, match="LegacyPinnedMemoryResource"):
            PinnedMemoryResource()
    """
    run_script(script, capacity=1000, attributes={"MEMORY_POOLS_SUPPORTED": 0, "HOST_MEMORY_POOLS_SUPPORTED": 0})


@pytest.mark.extension
def test_the_oldest_driver_gets_fallbacks_or_a_version_error():
    script = """
        import pytest
        from cuda.core import *
        from cuda.core import utils
        from support import call, driver
        device = Device()
        device.set_current()
        stream = device.create_stream()
        source, target = PinnedMemoryResource().allocate(4, stream=stream), device.allocate(4, stream=stream)
        memoryview(source)[:] = b"data"
        utils.copy_batch(stream, [source], [target], options={"src_access_order": "during_api_call"})
        assert target.copy_to(bytearray(4), stream=stream) == b"data"
        managed = [ManagedBuffer.from_handle(call(driver.cuMemAllocManaged, 8, 1), 8) for _ in range(2)]
        utils.prefetch_batch(stream, managed, [device, Host()])
        assert [buffer.last_prefetch_location for buffer in managed] == [device, Host()]
        for too_new in (ManagedMemoryResource, lambda: utils.discard_batch(stream, managed)):
            with pytest.raises(CUDAVersionError, match="13.0"):
                too_new()
    """
    run_script(script, driver_version=12040)


@pytest.mark.extension
@pytest.mark.driver(13000)
def test_a_resource_that_the_device_lacks_fails_at_creation_and_names_the_feature():
    script = """
        import pytest
        from cuda.core import *
        from support import FakeDriver

        fake, on_host = FakeDriver(), {"location_type": "host", "handle_type": None}
        on_node = on_host | {"location_type": "host_numa", "numa_id": 0}
        for feature, make, arguments in [
            ("concurrent_managed_access", ManagedMemoryResource, ()),
            ("memory_pools_supported", ManagedMemoryResource, ()),
            ("memory_pools_supported", ManagedMemoryResource, ({},)),
            ("memory_pools_supported", GraphMemoryResource, (0,)),
            ("mempool_supported_handle_types", DeviceMemoryResource, (0, {"ipc_enabled": True})),
            ("mempool_supported_handle_types", PinnedMemoryResource, ({"ipc_enabled": True},)),
            ("virtual_memory_management_supported", VirtualMemoryResource, (0,)),
            ("handle_type_posix_file_descriptor_supported", VirtualMemoryResource, (0,)),
            ("handle_type_fabric_supported", VirtualMemoryResource, (0, {"handle_type": "fabric"})),
            ("gpu_direct_rdma_supported", VirtualMemoryResource, (0, {"gpu_direct_rdma": True})),
            ("host_virtual_memory_management_supported", VirtualMemoryResource, (0, on_host)),
            ("host_numa_virtual_memory_management_supported", VirtualMemoryResource, (0, on_node)),
        ]:
            fake.set_attribute(feature.upper(), 0)
            with pytest.raises(RuntimeError, match=f" {feature}"):
                make(*arguments)
            fake.set_attribute(feature.upper(), 1)
            make(*arguments)
    """
    run_script(script, driver="fake")


@pytest.mark.fake
@pytest.mark.extension
def test_freed_blocks_are_reused_up_to_a_bound(device, stream, fake):
    for size in (1, MIB + 1, 64 * MIB):
        device.allocate(size, stream=stream).close()
        fake.clear_calls()
        device.allocate(size, stream=stream).close()
        assert not [name for name in fake.calls() if "Mem" in name]
    for sizes in ([60 * MIB] * 7, range(1, 400)):
        addresses = [buffer.handle for buffer in [device.allocate(size, stream=stream) for size in sizes]]
        stream.sync()
        assert sum(map(fake.is_live, addresses)) == min(256, 256 * MIB // sizes[0])
