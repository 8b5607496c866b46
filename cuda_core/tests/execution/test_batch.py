"""A batch does what the same calls do on its stream."""

import gc
import pickle
import struct
import threading
import weakref

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cuda import core
from cuda.core import CUDAError, LaunchConfig, host_launch, launch
from support import UNCACHED, busy, compile_cubin, gpu_library, run_script, spin

pytestmark = pytest.mark.extension

SOURCE = """
extern "C" __global__ void mix(unsigned* x, const unsigned* y, unsigned by, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) x[i] = x[i] * 31 + y[i] + by + gridDim.x * 7 + blockDim.x;
}
extern "C" __global__ void shared(unsigned* x, const unsigned* y, unsigned by, int n) {
    unsigned bytes;
    asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) x[i] = (x[i] ^ y[i]) + by + bytes;
}
extern "C" __global__ void add(int* x, int by) { x[threadIdx.x] += by; }
extern "C" __global__ void __cluster_dims__(2, 1, 1) paired(int* x, int by) { atomicAdd(x, by); }
"""
ONE, N = LaunchConfig(grid=1, block=1), 256


@pytest.fixture
def code(device):
    return core.ObjectCode.from_cubin(compile_cubin(SOURCE))


@pytest.fixture
def add(code, device, stream):
    """A kernel that has been in a batch, so that its next launches there can wait."""
    kernel, scratch = code.get_kernel("add"), device.zeros(1, "i4", stream=stream)
    with stream.batch() as batch:
        launch(batch, ONE, kernel, scratch, 0)
    return kernel


def numbers(array):
    return array.to_numpy().tolist()


# A step is what a graph fixes, and its values are what a repeat may change.
KINDS = ["mix", "mix", "shared", "copy", "fill", "pattern", "strided fill", "strided copy", "cluster", "on the stream"]
VALUES = st.tuples(st.permutations(range(3)), st.integers(0, 255), st.integers(1, N), st.sampled_from([32, 64, 256]))


def do(kind, values, target, stream, kernels, arrays):
    (first, second, _), number, count, block = values
    x, y, grid = arrays[first], arrays[second], -(-count // block)
    if kind in ("mix", "shared"):
        config = LaunchConfig(grid=grid, block=block, shmem_size=4 * number if kind == "shared" else 0)
        launch(target, config, kernels[kind], x, y, number, count)
    elif kind == "cluster":
        launch(target, LaunchConfig(grid=grid, cluster=2, block=block), kernels["mix"], x, y, number, count)
    elif kind == "copy":
        x[:count].copy_from(y[N - count :], target)
    elif kind == "fill":
        x.exporting_obj[number : number + count].fill(number, stream=target)
    elif kind == "pattern":
        x[:count].fill(number * 0x10203, stream=target)
    elif kind == "strided fill":
        x[::2].fill(number, stream=target)
    elif kind == "strided copy":
        x[::2].copy_from(y[1::2], target)
    else:
        x[:count].copy_from(y[:count], stream)


@settings(max_examples=25, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.data())
@pytest.mark.keeps("library", "kernel")
def test_random_batches_equal_the_same_calls_on_a_stream(device, stream, code, data):
    """On the fake driver kernels do nothing, so there this compares the copies and fills."""
    kernels = {name: code.get_kernel(name) for name in ("mix", "shared")}
    allowed = data.draw(st.sampled_from([KINDS[:3], KINDS[:6], KINDS[:6], KINDS]))
    kinds = data.draw(st.lists(st.sampled_from(allowed), min_size=1, max_size=8)) * data.draw(st.integers(1, 9))
    start = np.arange(3 * N, dtype="u4").reshape(3, N)
    batched, plain = ([device.to_device(row, stream=stream) for row in start] for _ in range(2))
    pool = data.draw(st.lists(VALUES, min_size=1, max_size=7))
    for repeat in range(5):
        steps = [(kind, pool[(index + repeat * (index % 3)) % len(pool)]) for index, kind in enumerate(kinds)]
        with stream.batch() as batch:
            for kind, values in steps:
                do(kind, values, batch, stream, kernels, batched)
        for kind, values in steps:
            do(kind, values, stream, stream, kernels, plain)
    assert list(map(numbers, batched)) == list(map(numbers, plain))


@pytest.mark.fake
def test_a_sequence_that_comes_again_is_a_graph_with_only_its_changes_patched(device, stream, add, fake):
    x = device.zeros(1, "i4", stream=stream)

    def calls_for(*amounts, grid=1):
        fake.clear_calls()
        with stream.batch() as batch:
            for amount in amounts:
                launch(batch, LaunchConfig(grid=grid, block=1), add, x, amount)
            assert "cuLaunchKernelEx" not in fake.calls()
        names = "cuLaunchKernelEx", "cuGraphInstantiateWithParams", "cuGraphExecNodeSetParams", "cuGraphLaunch"
        return [fake.calls().count(name) for name in names]

    assert calls_for(1, 2, 3) == [3, 0, 0, 0]
    assert calls_for(1, 2, 4) == [0, 1, 0, 1]
    assert calls_for(1, 2, 4) == [0, 0, 0, 1]
    assert calls_for(1, 2, 5) == [0, 0, 1, 1]
    assert fake.last_launch.arguments[1] == struct.pack("i", 5)
    assert calls_for(1, 2, 5, grid=9) == [0, 0, 3, 1]
    assert fake.last_launch.grid == (9, 1, 1)


USES = {
    "sync": lambda stream, x: stream.sync(),
    "is_done": lambda stream, x: stream.is_done,
    "record": lambda stream, x: stream.record(),
    "wait": lambda stream, x: stream.wait(stream.device.create_event()),
    "being waited for": lambda stream, x: stream.device.create_stream().wait(stream),
    "handle": lambda stream, x: stream.handle,
    "protocol": lambda stream, x: stream.__cuda_stream__(),
    "a wrapper": lambda stream, x: stream.device.create_stream(stream).sync(),
    "allocate": lambda stream, x: stream.device.allocate(4, stream=stream),
    "host_launch": lambda stream, x: host_launch(stream, list),
    "capture": lambda stream, x: stream.create_graph_builder().begin_building().end_building(),
    "device sync": lambda stream, x: stream.device.sync(),
    "the legacy stream": lambda stream, x: core.LEGACY_DEFAULT_STREAM.sync(),
    "to_numpy": lambda stream, x: x.to_numpy(),
    "export": lambda stream, x: x.__dlpack__(stream=1),
    "another batch": lambda stream, x: x.fill(0, stream=stream.batch().__enter__()),
    "another thread": lambda stream, x: (thread := threading.Thread(target=stream.sync), thread.start(), thread.join()),
}


@pytest.mark.fake
@pytest.mark.parametrize("use", USES)
def test_any_other_use_of_the_stream_first_sends_what_is_pending(device, stream, add, fake, use):
    x = device.zeros(1, "i4", stream=stream)
    with stream.batch() as batch:
        fake.clear_calls()
        launch(batch, ONE, add, x, 7)
        device.create_stream().sync()
        assert "cuLaunchKernelEx" not in fake.calls()
        USES[use](stream, x)
        assert fake.calls().count("cuLaunchKernelEx") == 1
    assert fake.calls().count("cuLaunchKernelEx") == 1


REFUSED = {
    "count": (TypeError, lambda batch, add, x: launch(batch, ONE, add, x)),
    "range": (OverflowError, lambda batch, add, x: launch(batch, ONE, add, x, 2**40)),
    "block": (CUDAError, lambda batch, add, x: launch(batch, LaunchConfig(grid=1, block=2048), add, x, 1)),
    "cluster": (CUDAError, lambda batch, add, x: launch(batch, LaunchConfig(1, 64, 1), add, x, 1)),
    "host copy": (TypeError, lambda batch, add, x: x.copy_from(np.zeros(1, "i4"), batch)),
    "host bytes": (TypeError, lambda batch, add, x: x.exporting_obj.copy_to(bytearray(4), stream=batch)),
    "blocking": (TypeError, lambda batch, add, x: x.copy_from(x, batch, blocking=True)),
    "callback": (TypeError, lambda batch, add, x: host_launch(batch, list)),
    "allocation": (TypeError, lambda batch, add, x: core.Device().allocate(4, stream=batch)),
    "pickle": (TypeError, lambda batch, add, x: pickle.dumps(batch)),
    "nesting": (RuntimeError, lambda batch, add, x: batch.__enter__()),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_is_raised_at_its_line_and_what_came_before_still_runs(device, stream, add, name):
    error, refused = REFUSED[name]
    x, lines = device.zeros(1, "i4", stream=stream), []
    with pytest.raises(error), stream.batch() as batch:
        x.fill(5, stream=batch)
        refused(batch, add, x)
        lines.append("the next")
    assert (lines, numbers(x)) == ([], [5])


@pytest.mark.gpu
def test_a_launch_that_only_the_driver_refuses_is_raised_at_its_line_too(device, stream, code):
    paired, x = code.get_kernel("paired"), device.zeros(1, "i4", stream=stream)
    with stream.batch() as batch:
        for _ in range(3):
            launch(batch, LaunchConfig(grid=2, block=1), paired, x, 1)
        with pytest.raises(CUDAError):
            launch(batch, LaunchConfig(grid=3, block=1), paired, x, 100)
    assert numbers(x) == [6]


def test_a_batch_is_no_stream_and_takes_work_only_inside_its_block(device, stream, add):
    x, batch = device.zeros(1, "i4", stream=stream), stream.batch()
    assert not hasattr(batch, "__cuda_stream__")
    for _ in range(2):
        with pytest.raises(RuntimeError, match="only inside"):
            x.fill(1, stream=batch)
        with batch:
            x.fill(2, stream=batch)
    assert numbers(x) == [2]


def test_a_batch_whose_block_never_ends_is_sent_when_it_is_dropped(device, stream):
    def steps():
        with stream.batch() as batch:
            x.fill(3, stream=batch)
            yield

    x = device.zeros(1, "i4", stream=stream)
    next(steps())
    x.fill(4, stream=stream.batch().__enter__())
    assert numbers(x) == [4]


@pytest.mark.parametrize("kind", ["legacy", "per thread", "foreign", "capturing"])
def test_every_kind_of_stream_has_batches(device, stream, foreign, kind):
    x = device.zeros(4, "i4", stream=stream)
    stream.sync()
    builder = stream.create_graph_builder()
    target = {"legacy": core.LEGACY_DEFAULT_STREAM, "per thread": core.PER_THREAD_DEFAULT_STREAM}.get(kind)
    target = target or (device.create_stream(foreign) if kind == "foreign" else builder.begin_building().stream)
    for value in range(1, 5):
        with target.batch() as batch:
            x[:2].fill(value, stream=batch)
            x[2:].copy_from(x[:2], batch)
    if kind == "capturing":
        builder.end_building().complete().launch(stream)
    assert numbers(x) == [4] * 4


@pytest.mark.fake
@pytest.mark.parametrize("passed", ["itself", "its address"])
def test_memory_that_is_dropped_inside_the_block_outlives_its_launch(device, stream, add, fake, passed):
    buffer = device.allocate(UNCACHED, stream=stream)
    address = buffer.handle
    with stream.batch() as batch:
        launch(batch, ONE, add, buffer if passed == "itself" else address, 1)
        buffer.close()
        fake.wait_until_idle()
        assert fake.is_live(address)
    stream.sync()
    assert not fake.is_live(address)


def test_the_cache_keeps_no_memory_and_no_code(device, stream):
    code = core.ObjectCode.from_cubin(compile_cubin(SOURCE))
    alive = weakref.ref(code)
    for value in range(5):
        pool = core.DeviceMemoryResource(device, {})
        usage, x, y = pool.attributes, pool.allocate(4096, stream=stream), pool.allocate(4096, stream=stream)
        with stream.batch() as batch:
            x.fill(value, stream=batch)
            y.copy_from(x, stream=batch)
            launch(batch, ONE, code.get_kernel("add"), x, 1)
        assert y.copy_to(bytearray(4096), stream=stream) == bytes([value]) * 4096
        del x, y
        stream.sync()
        assert usage.used_mem_current == 0
    del code
    stream.sync()
    assert alive() is None


@pytest.mark.fake
def test_the_cache_is_bounded_and_goes_with_its_code(device, stream, fake):
    def graphs():
        return fake.calls().count("cuGraphInstantiateWithParams") - fake.calls().count("cuGraphExecDestroy")

    code, x, most = core.ObjectCode.from_cubin(compile_cubin(SOURCE)), device.allocate(4, stream=stream), 0
    add, live = code.get_kernel("add"), 0
    for pattern in range(300):
        fake.clear_calls()
        for _ in range(2):
            with stream.batch() as batch:
                launch(batch, ONE, add, x, 1)
                for bit in range(9):
                    x.fill(np.uint16(0) if pattern >> bit & 1 else 0, stream=batch)
        live += graphs()
        most = max(most, live)
    assert 200 < most <= 256
    fake.clear_calls()
    del code, add
    assert live + graphs() <= 1


@pytest.mark.gpu
def test_a_patch_leaves_the_launches_that_are_still_queued_as_they_were(device, stream, add):
    x = device.zeros(1, "i4", stream=stream)

    def run(amount):
        with stream.batch() as batch:
            for step in range(70):
                launch(batch, ONE, add, x, amount + step)

    run(0)
    with busy(stream):
        for amount in range(1, 20):
            run(amount)
    assert numbers(x) == [sum(amount + step for amount in range(20) for step in range(70))]


@pytest.mark.gpu
def test_threads_can_batch_on_their_own_streams_and_on_one(device, stream, add):
    def work(own):
        for _ in range(50):
            with own.batch() as batch:
                for _ in range(40):
                    launch(batch, ONE, add, counts[streams.index(own)], 1)

    streams = [stream, device.create_stream(), device.create_stream()]
    counts = [device.zeros(1, "i4", stream=own) for own in streams]
    threads = [threading.Thread(target=work, args=[own]) for own in [*streams, stream, stream]]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert list(map(numbers, counts)) == [[6000], [2000], [2000]]


@pytest.mark.gpu
@pytest.mark.parametrize("on_its_stream", [False, True])
@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_another_library_s_arrays_are_ordered_and_kept(device, stream, name, on_its_stream):
    library, add = gpu_library(name), core.Program(SOURCE).compile().get_kernel("add")
    theirs = core.LEGACY_DEFAULT_STREAM
    target = theirs if on_its_stream else stream

    def full(value):
        return library.full((1,), value, dtype=library.int32, **({"device": "cuda"} if name == "torch" else {}))

    (full(1) + 1).tolist()
    for _ in range(4):
        spin(theirs, 0.02)
        x = full(100)
        with target.batch() as batch:
            for _ in range(3):
                launch(batch, ONE, add, x, 1)
                launch(batch, ONE, add, full(0), 1000)
                bystander = full(7)
        assert ((x + 1).tolist(), bystander.tolist()) == ([104], [7])
        assert name != "torch" or x._version > 0
    gc.collect()


class OnStream:
    """Another library's array, whose work is on `stream`."""

    def __init__(self, array, stream):
        self.array = array
        fixed = {"version": 3, "shape": array.shape, "typestr": "<i4", "data": (array.ptr, False)}
        self.__cuda_array_interface__ = fixed | {"stream": int(stream.handle)}


def test_an_array_of_a_library_on_its_own_stream_does_not_wait_in_the_batch(device, stream):
    theirs, third = device.create_stream(), device.create_stream()
    shared, out = OnStream(device.zeros(4, "i4", stream=theirs), theirs), device.zeros(4, "i4", stream=third)
    sevens = device.to_device(np.full(4, 7, "i4"), stream=stream)
    with stream.batch() as batch:
        sevens.copy_to(shared, batch)
        out.copy_from(shared, third)
        assert numbers(out) == [7] * 4
        sevens.fill(3, stream=batch)
        builder = theirs.create_graph_builder().begin_building()
    builder.end_building()
    assert numbers(sevens) == [3] * 4


def test_the_owner_learns_of_a_send_that_failed_for_someone_else(device, stream, fake):
    x = device.zeros(4, "i4", stream=stream)
    with pytest.raises(CUDAError, match="Sending a batch"), stream.batch() as batch:
        x.fill(0x102, stream=batch)
        fake.fail("cuMemsetD32Async", "OUT_OF_MEMORY")
        with pytest.raises(CUDAError):
            device.sync()


def test_a_block_that_ends_in_a_host_function_is_sent_by_the_next_use(device, stream):
    x, other, batch = device.zeros(1, "i4", stream=stream), device.create_stream(), stream.batch()
    x.fill(5, stream=batch.__enter__())
    host_launch(other, lambda: batch.__exit__(None, None, None))
    other.sync()
    assert numbers(x) == [5]


def test_a_kernels_attribute_changes_only_after_the_pending_launches(device, stream, code):
    x, add = device.zeros(1, "i4", stream=stream), code.get_kernel("add")
    with stream.batch() as batch:
        for _ in range(3):
            launch(batch, LaunchConfig(grid=1, block=1, shmem_size=100_000), add, x, 0)
        x.fill(5, stream=batch)
        add.attributes.max_dynamic_shared_size_bytes = 1024
    assert numbers(x) == [5]


def test_a_refused_patch_costs_one_new_graph(device, stream, fake):
    x = device.zeros(4, "i4", stream=stream)
    for turn in range(4):
        if turn == 2:
            fake.fail("cuGraphExecNodeSetParams", "INVALID_VALUE")
        fake.clear_calls()
        with stream.batch() as batch:
            x.fill(0x100, stream=batch)
            x[1:].fill(0x100 + turn, stream=batch)
        assert ("cuGraphLaunch" in fake.calls()) == (turn % 2 == 1)
        assert numbers(x) == [0x100] + [0x100 + turn] * 3


@pytest.mark.gpu
@pytest.mark.driver(12050)
def test_a_batch_stays_on_a_green_context_s_multiprocessors(device):
    source = '__global__ void mark(int* seen) { unsigned sm; asm("mov.u32 %0, %%smid;" : "=r"(sm)); seen[sm] = 1; }'
    mark = core.Program(source).compile().get_kernel("mark")
    (share,), _ = device.resources.sm.split({"count": 16})
    green = device.create_context({"resources": [share]}).create_stream()
    seen = device.zeros(512, "i4", stream=green)
    for _ in range(4):
        with green.batch() as batch:
            for _ in range(4):
                launch(batch, LaunchConfig(grid=4096, block=32), mark, seen)
    assert 0 < sum(numbers(seen)) <= share.sm_count


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_what_a_kernel_prints_is_flushed_by_each_kind_of_wait():
    script = """
        import os
        from cuda.core import Device, LaunchConfig, Program, launch
        say = Program('__global__ void say(int n) { printf("%d\\\\n", n); }').compile().get_kernel("say")
        device, one = Device(), LaunchConfig(grid=1, block=1)
        stream, flush = device.create_stream(), __import__("ctypes").CDLL(None).fflush
        joined = lambda: ((other := device.create_stream()).wait(stream), other.sync())
        for number, wait in enumerate([stream.sync, device.sync, lambda: stream.record().sync(), joined] * 2):
            with stream.batch() as batch:
                launch(batch if number > 3 else stream, one, say, number)
            wait()
            flush(None)
            os.write(1, b"waited\\n")
    """
    assert run_script(script).stdout.split() == [word for number in range(8) for word in (str(number), "waited")]
