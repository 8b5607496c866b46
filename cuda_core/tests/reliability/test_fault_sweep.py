"""Each driver call of each workload fails in turn. The program hears of it, and nothing leaks or is left changed."""

import functools
import gc
import itertools
import os
import re
import time
import warnings
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from arrays.producers import CudaInterface
from cuda import core
from cuda.core import Buffer, CUDAError, CUDAWarning, Device, LaunchConfig, Stream, host_launch, launch, utils
from cuda.core.graph import GraphDefinition
from cuda.core.texture import ResourceDescriptor
from support import UNCACHED, call, compile_cubin, current_context, driver

pytestmark = [pytest.mark.fake, pytest.mark.extension]

SOURCE = """
__device__ int counter;
extern "C" __global__ void add(int* total, int amount) { *total += amount + counter; }
extern "C" __global__ void take(unsigned long long handle) {}
"""
ONE, DATA, MIB = LaunchConfig(grid=1, block=1), bytes(range(256)), 1 << 20
WORKLOADS = {}

# Nobody can undo a failure to give something back, so these have their effect before they fail.
GIVES_BACK = re.compile(r"Destroy$|Free(Async|Host)?$|Unload|Release$|Unmap$|Unregister|Pop|CaptureMode")
# These explain or precede all else. cuStreamEndCapture fails by freeing an invalidated graph, as tests/graph has it do.
NOT_SWEPT = re.compile("cuInit|cuDriverGetVersion|cuGetError|cuStreamEndCapture")
# Where one of these fails there may be another way, and then nothing need be heard if the workload's checks pass.
ANOTHER_WAY = {
    "cuCtxGetCurrent cuCtxPushCurrent": "the context is pushed regardless, or once more",
    "cuMemAddressReserve cuMemMap cuMemSetAccess": "a buffer that cannot grow in place moves",
    "cuStreamQuery cuStreamIsCapturing cuEventQuery": "a release assumes the worst",
    "cuEventCreate cuEventRecord cuCtxRecordEvent cuStreamWaitEvent": "a release that cannot be ordered waits instead",
    "cuThreadExchangeStreamCaptureMode cuPointerGetAttribute": "only a precaution is lost",
    "cuLogsCurrent cuLogsDumpToMemory": "only an error's detail is lost",
}
# A batch whose graph cannot be made or patched is sent step by step.
ANOTHER_WAY_IN = {"batches": "cuGraphCreate cuGraphAddNode cuGraphInstantiateWithParams cuGraphExecNodeSetParams"}
UNREACHED = {
    "cuStreamGetGreenCtx": "only for a green context's stream under a driver from 12.5 to 12.9",
    "cuMemHostGetDevicePointer": "once in a process, which launch/test_bounds.py fails",
    "cuGetErrorName cuGetErrorString cuUserObjectRelease": "called only after a failure",
    "cuCtxGetDevice cuDevicePrimaryCtxRetain cuDevicePrimaryCtxRelease": "for a context that is new, foreign or reset",
    "cuGraphNodeGetDependentNodes cuGraphNodeGetParams": "only for an unjoined split, or a foreign conditional",
    "cuLibraryEnumerateKernels cuLibraryGetKernelCount": "only for an image whose names we cannot read",
    "cuKernelGetFunction": "only for occupancy under a driver older than 12.9",
    "cuDevSmResourceSplitByCount cuTensorMapEncodeIm2colWide": "only for another driver or device",
}
# The driver also answers "no" by failing, so these errors may name another cause.
ANSWERS = re.compile("graph is no longer valid|is capturing another graph|has not opened to device")


def workload(function):
    WORKLOADS[function.__name__] = function
    return function


def kernel(name="add"):
    return core.ObjectCode.from_cubin(compile_cubin(SOURCE)).get_kernel(name)


def round_trip(buffer, stream):
    buffer[: len(DATA)].copy_from(DATA, stream=stream)
    assert buffer[: len(DATA)].copy_to(bytearray(len(DATA)), stream=stream) == DATA


@functools.cache
def foreign_handle():
    """A stream of another library's. It is made once, so that its own calls are not swept."""
    with Device(0):
        return int(call(driver.cuStreamCreate, 1))


def has_driver(version):
    return call(driver.cuDriverGetVersion) >= version


@workload
def devices(device, stream):
    assert device.name and device.uuid and device.pci_bus_id and device.properties.warp_size == 32
    assert Device.get_all_devices()[0].can_access_peer(1)
    with device:
        assert Device() == device == core.LEGACY_DEFAULT_STREAM.device
        core.PER_THREAD_DEFAULT_STREAM.sync()
        device.set_current()
    device.sync()


@workload
def streams_and_events(device, stream):
    with device.create_stream(options={"priority": -1}) as other, device.create_event({"ipc_enabled": True}) as shared:
        assert other.priority == -1 and other.is_nonblocking
        start = other.record(options={"timing_enabled": True})
        other.wait(stream)
        other.record(shared)
        stream.wait(core.Event.from_ipc_descriptor(shared.ipc_descriptor))
        stream.wait(start)
        end = Stream.from_handle(other.handle).record(options={"timing_enabled": True})
        end.sync()
        assert end - start >= 0 and end.is_done and other.is_done


@workload
def green_contexts(device, stream):
    (share,), _ = device.resources.sm.split({"count": 16})
    with device.create_context({"resources": [share]}) as context, context.create_stream() as green:
        assert green.resources.sm.sm_count == 16 < stream.resources.sm.sm_count
        round_trip(device.allocate(256, stream=green), green)


@workload
def frees_after_other_streams(device, stream):
    """The host function keeps the fills waiting, so the fake driver would see a free that came too early."""
    other = device.create_stream()
    buffers = [device.allocate(UNCACHED, stream=stream), core.LegacyPinnedMemoryResource().allocate(256)]
    host_launch(other, lambda: time.sleep(0.002))
    host_launch(foreign := Stream.from_handle(foreign_handle()), lambda: time.sleep(0.002))
    for buffer, target in itertools.product(buffers, [other, foreign]):
        buffer[:256].fill(1, stream=target)


@workload
def arrays_of_other_libraries(device, stream):
    array = device.zeros(4, "i4", stream=stream)
    theirs = CudaInterface(array.ptr, typestr="<i4", stream=foreign_handle())
    view = utils.StridedMemoryView.from_any_interface(theirs, stream)
    builder = device.create_graph_builder().begin_building()
    try:
        launch(builder, ONE, kernel(), theirs, np.int32(1))
        graph = builder.end_building().complete()
    finally:
        builder.close()
    host_launch(stream, lambda: time.sleep(0.002))
    graph.launch(stream)
    array.fill(3, stream=stream)
    array.__dlpack__(stream=foreign_handle())
    assert array.to_numpy().tolist() == view.to_numpy(stream=stream).tolist() == [3] * 4


@workload
def copies(device, stream):
    first, second = device.allocate(256, stream=stream), device.allocate(256, stream=stream)
    for pattern in (1, np.int16(2), np.int32(3)):
        first.fill(pattern, stream=stream)
    utils.copy_batch(stream, [DATA], [first])
    second.copy_from(first, stream=stream, options={"src_access_order": "any"})
    assert second.copy_to(stream=stream).copy_to(bytearray(256), stream=stream) == DATA
    assert Buffer.from_handle(first.handle, 256).device_id == 0


@workload
def pools(device, stream):
    pool = core.DeviceMemoryResource(device, {})
    pool.peer_accessible_by = [1]
    pool.attributes.release_threshold = MIB
    round_trip(pool.allocate(256, stream=stream), stream)
    pool.trim()
    assert pool.attributes.release_threshold == MIB
    round_trip(core.DeviceMemoryResource(device).allocate(256, stream=stream), stream)


@workload
def host_memory(device, stream):
    for resource in (core.PinnedMemoryResource(), core.LegacyPinnedMemoryResource()):
        buffer = resource.allocate(256, stream=stream)
        launch(stream, ONE, kernel(), buffer, 1)
        round_trip(buffer, stream)


@workload
def memory_without_pools(device, stream):
    from cuda.core._memory.resources.synchronous import SynchronousMemoryResource

    round_trip(SynchronousMemoryResource(device).allocate(256, stream=stream), stream)
    with pytest.raises(core.CUDAOutOfMemoryError):
        device.allocate(1 << 40, stream=stream)


@workload
def managed_memory(device, stream):
    resource = core.ManagedMemoryResource({})
    buffers = [resource.allocate(4096, stream=stream) for _ in range(2)]
    buffers[0].read_mostly = True
    assert buffers[0].read_mostly
    buffers[0].prefetch(device, stream=stream)
    utils.prefetch_batch(stream, buffers, core.Host())
    utils.discard_batch(stream, buffers)
    utils.discard_prefetch_batch(stream, buffers, device)


@workload
def virtual_memory(device, stream):
    resource = core.VirtualMemoryResource(device)
    with resource.allocate(1, stream=stream) as small:
        small[:256].copy_from(DATA, stream=stream)
        large = resource.modify_allocation(small, 2 * small.size)
    imported = Buffer.from_ipc_descriptor(resource, large.ipc_descriptor, stream=stream)
    assert imported[:256].copy_to(bytearray(256), stream=stream) == DATA


@workload
def shared_pools(device, stream):
    pool = core.DeviceMemoryResource(device, {"ipc_enabled": True})
    buffer = pool.allocate(256, stream=stream)
    buffer.copy_from(DATA, stream=stream)
    mapped = core.DeviceMemoryResource.from_allocation_handle(device, int(pool.allocation_handle))
    with Buffer.from_ipc_descriptor(mapped, buffer.ipc_descriptor, stream=stream) as imported:
        assert imported.copy_to(bytearray(256), stream=stream) == DATA


@workload
def own_resources(device, stream):
    class Wrapping(core.MemoryResource):
        is_device_accessible, is_host_accessible, device_id = True, False, 0

        def allocate(self, size, *, stream):
            self.inner = device.allocate(size, stream=stream)
            return Buffer.from_handle(self.inner.handle, size, mr=self, stream=stream)

        def deallocate(self, ptr, size, *, stream):
            self.inner.close(stream)

    round_trip(Wrapping().allocate(256, stream=stream), stream)


@workload
def compiling(device, stream):
    relocatable = core.Program(SOURCE, options={"relocatable_device_code": True}).compile("ptx")
    code = core.Linker(relocatable).link("cubin")
    assert sorted(code.kernel_names) == ["add", "take"] and code.get_module()
    assert code.get_global("counter").size == 4
    assert core.Kernel.from_handle(code.get_kernel("add").handle, code).num_arguments == 2
    assert core.Kernel.from_handle(code.get_kernel("add").handle, core.ObjectCode.from_cubin(code.code)).name == "add"


@workload
def launches(device, stream):
    add, buffer = kernel(), device.allocate(4, stream=stream)
    launch(stream, LaunchConfig(grid=1, block=1, cluster=2, shmem_size=64 << 10, priority=-1), add, buffer, 1)
    launch(SimpleNamespace(__cuda_stream__=stream.__cuda_stream__), ONE, add, buffer, 1)
    host_launch(stream, lambda: None)
    stream.sync()


@workload
def batches(device, stream):
    add, first, second = kernel(), device.allocate(256, stream=stream), device.allocate(256, stream=stream)
    for value in range(4):
        with stream.batch() as batch:
            first.fill(value, stream=batch)
            second.copy_from(first, stream=batch)
            launch(batch, ONE, add, first, value)
        assert second.copy_to(bytearray(256), stream=stream) == bytes([value]) * 256


@workload
def limits_and_pinning(device, stream):
    device.limits.stack_size = device.limits.stack_size
    with device.pin(values := bytearray(64)):
        device.allocate(64, stream=stream).copy_from(values, stream=stream)


@workload
def shapes_and_operators(device, stream):
    source = "#include <cuda_core/array>\n__global__ void k(cuda_core::Array<float, 1> x) {}"
    program, x = core.Program(source, options={"arch": "sm_90"}), device.empty(4, "f4", stream=stream)
    launch(stream, ONE, program.kernel("k"), x[::2])

    @core.ops.operator
    def fresh(op, x):
        op.launch(program.kernel("k"), y := op.zeros(x.shape, x.dtype), grid=1, block=1)
        return y

    assert fresh(x).to_numpy().tolist() == [0] * 4


@workload
def occupancy(device, stream):
    occupancy, config = kernel().occupancy, LaunchConfig(grid=1, block=32, cluster=2)
    assert occupancy.max_active_blocks_per_multiprocessor(32, 0)
    assert occupancy.max_potential_block_size(0, 0).max_block_size
    assert occupancy.available_dynamic_shared_memory_per_block(1, 32)
    assert occupancy.max_active_clusters(config, stream=stream)
    assert occupancy.max_potential_cluster_size(config, stream=stream)


@workload
def views(device, stream):
    values = np.arange(64, dtype="i4").reshape(8, 8)
    view = device.to_device(values, stream=stream)
    view[:, :4].copy_from(values[:, 4:], stream)
    np.testing.assert_array_equal(view[:, :4].to_numpy(stream=stream), values[:, 4:])
    tiles = view.as_tensor_map((4, 4))
    tiles.replace_address(device.empty((8, 8), "i4", stream=stream))
    core.TensorMapDescriptor.from_im2col(device.empty((1, 4, 16), "i4", stream=stream), (0,), (0,), 16, 4)


@workload
def other_libraries(device, stream):
    other, view = device.create_stream(), device.empty(64, "i4", stream=stream)
    exported = utils.StridedMemoryView.from_dlpack(view, int(other.handle))
    interface = {**view.__cuda_array_interface__, "stream": int(other.handle)}
    launch(stream, ONE, kernel(), SimpleNamespace(__cuda_array_interface__=interface, keep=exported), 1)
    stream.sync()


@workload
def textures(device, stream):
    options = {"shape": (8, 8), "format": "float32", "num_channels": 1, "is_surface_load_store": True}
    array = device.create_opaque_array(options)
    array.copy_from(DATA, stream=stream)
    assert array.copy_to(bytearray(256), stream=stream) == DATA
    level = device.create_mipmapped_array({**options, "num_levels": 2}).get_level(1)
    texture = device.create_texture_object(resource=ResourceDescriptor.from_opaque_array(level))
    surface = device.create_surface_object(resource=ResourceDescriptor.from_opaque_array(array))
    for handle in (texture, surface):
        launch(stream, ONE, kernel("take"), handle)


@workload
def opengl(device, stream):
    with device:
        with core.GraphicsResource.from_gl_buffer(256, stream=stream) as buffer:
            round_trip(buffer, stream)
        with core.GraphicsResource.from_gl_image(8, 0x0DE1) as image, image.map(stream=stream) as array:
            assert array.shape == (8, 8)


@workload
def captures(device, stream):
    buffer = device.allocate(256, stream=stream)
    with device.create_graph_builder().begin_building() as builder:
        left, right = builder.split(2)
        launch(left, ONE, kernel(), buffer, 1)
        right.callback(lambda: None)
        builder.join(left, right)
        with core.GraphMemoryResource(device).allocate(256, stream=builder) as scratch:
            scratch.fill(7, stream=builder)
            buffer.copy_from(scratch, stream=builder)
    graph = builder.complete({"upload_stream": stream})
    graph.update(builder)
    graph.launch(stream)
    assert buffer.copy_to(bytearray(256), stream=stream) == b"\7" * 256


@workload
def conditionals(device, stream):
    buffer = device.allocate(256, stream=stream)
    with (
        device.create_graph_builder().begin_building() as builder,
        builder.if_then(builder.create_condition(1)).begin_building() as body,
    ):
        buffer.fill(7, stream=body)
    builder.complete().launch(stream)
    assert buffer.copy_to(bytearray(256), stream=stream) == b"\7" * 256


@workload
def captures_of_other_libraries(device, stream):
    other, buffer, add = device.create_stream(), device.allocate(256, stream=stream), kernel()
    begin, end = driver.cuStreamBeginCapture, driver.cuStreamEndCapture
    if begin(other.handle, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)[0]:
        raise CUDAError("The other library could not begin its capture.")
    try:
        launch(other, ONE, add, buffer, 1)
    finally:
        status, graph = end(other.handle)
        status = driver.cuGraphDestroy(graph)[0] or status
    if status:
        raise CUDAError("The other library could not end its capture.")


@workload
def graph_nodes(device, stream):
    add, buffer, event = kernel(), device.allocate(256, stream=stream), device.create_event()
    child, definition = GraphDefinition(), GraphDefinition()
    with device:
        child.memset(buffer, 7, 256)
        node = definition.embed(child).launch(LaunchConfig(grid=1, block=1, cluster=2), add, buffer, 1)
        last = node.memcpy(buffer[:8], buffer[8:16], 8).record(event).wait(event).callback(lambda: None)
        node.update(args=(buffer, 2))
        graph = definition.instantiate()
    graph[node].update(config=node.config, kernel=add, args=(buffer, 3))
    graph[node].disable()
    assert not graph[node].is_enabled and last.pred
    graph.launch(stream)
    assert buffer.copy_to(bytearray(256), stream=stream) == b"\7" * 256


@workload
def graph_inspection(device, stream):
    buffer, event, definition = device.allocate(256, stream=stream), device.create_event(), GraphDefinition()
    with device:
        first, second, child = definition.empty(), definition.empty(), GraphDefinition()
        first.succ.add(second)
        first.succ.discard(second)
        second.destroy()
        child.memset(buffer, 7, 256).memcpy(buffer[:8], buffer[8:16], 8).record(event).wait(event).callback(print)
        wanted = {"MemsetNode": "value", "MemcpyNode": "size", "HostCallbackNode": "callback"}
        for node in definition.embed(child).child_graph.nodes():
            assert getattr(node, wanted.get(type(node).__name__, "event"))
        allocation = first.allocate(256)
        assert allocation.bytesize == 256 and allocation.deallocate(allocation.dptr).dptr
    assert definition.handle
    definition.debug_dot_print(os.devnull)
    if has_driver(13010):
        assert definition.id and definition.instantiate().id and first.tools_id and first.local_id >= 0
    resource = core.GraphMemoryResource(device)
    resource.trim()
    resource.attributes.used_mem_high = 0
    assert resource.attributes.used_mem_high >= 0


@workload
def checkpoints(device, stream, pids=itertools.count(1 << 20)):  # noqa: B008
    process = core.checkpoint.Process(next(pids))
    for step in (process.lock, process.checkpoint, process.restore, process.unlock):
        step()
    assert process.state == "running" and process.restore_thread_id


@pytest.fixture
def elsewhere(device):
    """Device 1 is current, so that work on device 0 must change the context, and change it back."""
    Device(1).set_current()
    gc.freeze()  # Each failure is followed by a collection, which then has little to visit.
    yield
    gc.unfreeze()


def run(name, fake):
    """What the program heard: the workload's exception, and its warnings."""
    heard = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            WORKLOADS[name](Device(0), Device(0).create_stream())
        except Exception as error:
            heard.append((type(error), str(error)))
        fake.wait_until_idle()
        fake.settle()
    return heard + [(warning.category, str(warning.message)) for warning in caught]


def surroundings(fake):
    mode = call(driver.cuThreadExchangeStreamCaptureMode, driver.CUstreamCaptureMode(0))
    return current_context(), fake.context_depth(), mode, len(os.listdir("/proc/self/fd"))


def calls_of(name, fake):
    for _ in range(2):  # The first run fills the caches.
        fake.begin_test()
        assert run(name, fake) == []
    return Counter(fake.calls())


NEEDS = {"green_contexts": 12050, "checkpoints": 12080, "compiling": 12090, "managed_memory": 13000}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.driver(NEEDS.get(name, 0))) for name in WORKLOADS]
)
def test_every_failure_is_reported_and_leaves_nothing_behind(fake, elsewhere, name):
    faults, before = [], surroundings(fake)
    unheard = " ".join([*ANOTHER_WAY, ANOTHER_WAY_IN.get(name, "")]).split()
    for entry, count in calls_of(name, fake).items():
        for nth in range(1, 0 if NOT_SWEPT.match(entry) else count + 1):
            fake.begin_test()
            fake.fail(entry, "UNKNOWN", nth=nth, late=bool(GIVES_BACK.search(entry)))
            heard = run(name, fake)
            has_failed = not fake.clear_failures()
            found = fake.take_violations()
            for kind, text in heard:
                if not issubclass(kind, (CUDAError, CUDAWarning)) and not ANSWERS.search(text):
                    found.append(f"{kind.__name__}: {text}")
            if has_failed and not heard and entry not in unheard:
                found.append("nothing was raised or warned")
            if fake.ledger():
                found.append(f"leaked {dict(fake.ledger())} {heard}")
            if (after := surroundings(fake)) != before:
                found.append(f"context, depth, capture mode and descriptors went from {before} to {after}")
                before = after
            faults += [f"{entry} {nth} of {count}: {fault}" for fault in found]
    fake.begin_test()
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    ("entry", "operation"),
    [
        ("cuCtxPushCurrent", lambda stream, event: stream.sync()),
        ("cuStreamIsCapturing", lambda stream, event: stream.sync()),
        ("cuStreamQuery", lambda stream, event: stream.is_done),
        ("cuEventQuery", lambda stream, event: event.is_done),
        ("cuEventCreate", lambda stream, event: stream.record()),
        ("cuEventRecord", lambda stream, event: stream.record(event)),
        ("cuStreamWaitEvent", lambda stream, event: stream.wait(event)),
        pytest.param("cuCtxRecordEvent", lambda stream, event: stream.device.sync(), marks=pytest.mark.driver(12050)),
        ("cuMemAddressReserve", lambda stream, event: core.VirtualMemoryResource(0).allocate(1)),
        ("cuMemMap", lambda stream, event: core.VirtualMemoryResource(0).allocate(1)),
        ("cuMemSetAccess", lambda stream, event: core.VirtualMemoryResource(0).allocate(1)),
    ],
)
def test_a_failure_is_raised_where_there_is_no_other_way(fake, stream, elsewhere, entry, operation):
    event = stream.record()
    fake.fail(entry)
    with pytest.raises(CUDAError, match="CUDA_ERROR_UNKNOWN"):
        operation(stream, event)


@pytest.mark.keeps("event")
def test_a_release_that_cannot_enter_its_context_warns(fake, stream, elsewhere):
    event = stream.record()
    fake.fail("cuCtxPushCurrent", times=2)
    with pytest.warns(CUDAWarning, match="may have leaked"):
        event.close()


@pytest.mark.driver(max(NEEDS.values()))
def test_the_workloads_reach_every_entry_point(fake, elsewhere):
    table = Path(__file__).parents[2] / "cuda/core/_driver/entry_points.def"
    entries = re.findall(r"^ENTRY\((\w+), (\d+)", table.read_text(), flags=re.M)
    reached = {entry for name in WORKLOADS for entry in calls_of(name, fake)}
    missed = {entry for entry, version in entries if has_driver(int(version))} - reached
    assert missed <= set(" ".join(UNREACHED).split())
