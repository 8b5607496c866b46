"""An index out of bounds becomes an IndexError for whoever waits for that kernel.

The fake driver runs no kernels, so there `fail` writes the record that the kernel would have written.
"""

import asyncio
import ctypes
import functools
import mmap
import struct
import sys
import threading

import numpy as np
import pytest

from cuda.core import LaunchConfig, NVRTCError, Program, Stream, launch
from cuda.core.graph import GraphDefinition
from support import gpu_library, run_script, torch_capture

pytestmark = [pytest.mark.extension, pytest.mark.keeps("library")]
ONE = LaunchConfig(grid=1, block=1)
SOURCE = """#include <cuda_core/array>
using cuda_core::Array;
__global__ void put(Array<int, 1> x, int at) { x(at) = 7; }
__global__ void get(Array<const int, 2> x, Array<int, 1> out, int row) {
    int value = 0;
    if (blockIdx.x == 2 && threadIdx.y == 1) value = x(0, 0) +
        x(1, row);
    __syncthreads();
    out(0) = __shfl_xor_sync(~0u, value, 1) + 5;
}
__global__ void all(Array<int, 1> x) { x[blockIdx.x * blockDim.x + threadIdx.x] = 7; }
__global__ void axis(Array<int, 1> x, int axis) { x(0) = x.extent(axis); }
"""
PUT = r"put\(cuda_core::Array<int, 1>, int\): argument 1 has extent 4 along axis 0, but was given index {} at line 3 of"


@functools.cache
def kernel(name):
    return Program(SOURCE, options={"name": "bounds.cu"}).kernel(name)


def play_the_kernel(fake):
    """Do what `put` would do with the arguments of the last launch, if that is to fail."""
    array, at = fake.last_launch.arguments
    (_, slot, extent, _, label), (index,) = struct.unpack("5q", array), struct.unpack("i", at)
    if not 0 <= index < extent and not ctypes.c_uint.from_address(slot).value:
        record = struct.pack("Iii24xqqQ", 2, 3, 0, index, extent, label)
        ctypes.memmove(slot, record, len(record))
        ctypes.memmove(slot + len(record) + 8, b"bounds.cu\0", 10)
        ctypes.c_uint.from_address(ctypes.c_uint64.from_address(slot + len(record)).value).value = 1


@pytest.fixture
def ran(request, device):
    """Call it after work that ends with `put`. It returns once that has run, and raises nothing."""
    from cuda.bindings import driver

    is_fake = hasattr(ctypes.CDLL("libcuda.so.1"), "fake_ledger")
    yield lambda: (driver.cuCtxSynchronize(), is_fake and play_the_kernel(request.getfixturevalue("fake")))
    device.sync()  # Each fault has been raised, and only once.


@pytest.fixture
def x(device, stream):
    array = device.zeros(12, "i4", stream=stream)[4:8]
    stream.sync()
    return array


async def awaited(what):
    await what


WAITS = {
    "sync": lambda device, stream, x: stream.sync(),
    "device": lambda device, stream, x: device.sync(),
    "event": lambda device, stream, x: stream.record().sync(),
    "await": lambda device, stream, x: asyncio.run(awaited(stream)),
    "launch": lambda device, stream, x: launch(stream, ONE, kernel("put"), x, 0),
    "to_numpy": lambda device, stream, x: x.to_numpy(),
    "to_numpy on it": lambda device, stream, x: x.to_numpy(stream=stream),
    "handle": lambda device, stream, x: Stream.from_handle(int(stream.handle)).sync(),
    "follower": lambda device, stream, x: ((other := device.create_stream()).wait(stream), other.sync()),
}


@pytest.mark.parametrize("wait", WAITS)
def test_each_kind_of_wait_raises_once(device, stream, x, ran, wait):
    launch(stream, ONE, kernel("put"), x, 4)
    ran()
    with pytest.raises(IndexError, match=PUT.format(4) + r" bounds.cu, in block \(0, 0, 0\), thread \(0, 0, 0\)"):
        WAITS[wait](device, stream, x)
    WAITS[wait](device, stream, x)


def test_a_copy_that_raises_lets_go_of_its_host_memory(device, stream, x, ran):
    buffer = device.allocate(4096, stream=stream)
    launch(stream, ONE, kernel("put"), x, 4)
    ran()
    with pytest.raises(IndexError, match=PUT.format(4)), mmap.mmap(-1, 4096) as memory:  # It cannot close while lent.
        buffer.copy_to(memory, stream=stream)


@pytest.mark.parametrize("is_closed", [False, True])
def test_reading_the_result_raises_whichever_stream_wrote_it(device, x, ran, is_closed):
    other = device.create_stream()
    launch(other, ONE, kernel("put"), x, -1)
    if is_closed:
        other.close()
    ran()
    with pytest.raises(IndexError, match=PUT.format(-1)):
        x.to_numpy()


def test_a_fault_stays_with_its_stream(device, stream, x, ran):
    first, second = device.create_stream(), device.default_stream
    stream.wait(first)
    stream.sync()
    for each, index in ((first, 5), (second, 6)):
        launch(each, ONE, kernel("put"), x, index)
        ran()
    launch(stream, ONE, kernel("put"), x, 0)
    stream.sync()
    for each, index in ((second, 6), (first, 5)):
        with pytest.raises(IndexError, match=PUT.format(index)):
            each.sync()


def test_a_batch_raises_at_its_next_launch(stream, x, ran):
    for index in (0, 1, 2, 9):
        with stream.batch() as batch:
            launch(batch, ONE, kernel("put"), x, 0)
            launch(batch, ONE, kernel("put"), x, index)
    ran()
    with stream.batch() as batch, pytest.raises(IndexError, match=PUT.format(9)):
        launch(batch, ONE, kernel("put"), x, 0)


@pytest.mark.parametrize("way", ["capture", "node", "update", "embedded"])
def test_a_graph_fails_on_the_stream_that_launched_it(device, stream, x, ran, way):
    if way == "capture":
        with stream.create_graph_builder().begin_building() as builder:
            launch(builder, ONE, kernel("put"), x, 8)
        graph = builder.complete()
    else:
        definition = GraphDefinition()
        node = definition.launch(ONE, kernel("put"), x, 0 if way == "update" else 8)
        if way == "embedded":
            (outer := GraphDefinition()).embed(definition)
            definition = outer
        graph = definition.instantiate()
        for index in [0] * 600 + [8] if way == "update" else ():
            graph[node].update(config=ONE, kernel=kernel("put"), args=(x, index))
    for other in (device.create_stream(), device.create_stream()):
        graph.launch(other)
        ran()
        stream.sync()
        with pytest.raises(IndexError, match=PUT.format(8)):
            graph.launch(other)
        other.sync()


@pytest.mark.gpu
def test_a_read_names_its_line_and_thread_and_the_others_go_on(device, stream):
    x, out = device.zeros((2, 3), "i4", stream=stream), device.zeros(1, "i4", stream=stream)
    launch(stream, LaunchConfig(grid=3, block=(1, 64)), kernel("get"), x, out, 3)
    words = r"1 has extent 3 along axis 1, but was given index 3 at line 7 of bounds.cu, in block \(2, 0, 0\), "
    with pytest.raises(IndexError, match=words + r"thread \(0, 1, 0\)"):
        stream.sync()
    launch(stream, LaunchConfig(grid=3, block=(1, 64)), kernel("get"), x, out, 2)
    assert out.to_numpy().tolist() == [5]


@pytest.mark.gpu
def test_a_write_touches_nothing_beside_the_array(device, stream):
    whole = device.zeros(1 << 22, "i4", stream=stream)
    for _ in range(3):
        with pytest.raises(IndexError, match="extent 100 "):
            for _ in range(10):  # One error stands for all that were queued.
                launch(stream, LaunchConfig.for_elements(1 << 21), kernel("all"), whole[1000:1100])
            stream.sync()
        assert np.flatnonzero(whole.to_numpy()).tolist() == list(range(1000, 1100))


@pytest.mark.gpu
def test_an_axis_is_checked_too(stream, x):
    launch(stream, ONE, kernel("axis"), x, 1)
    with pytest.raises(IndexError, match="has 1 axes, but was asked about axis 1 at line 12"):
        stream.sync()


@pytest.mark.gpu
def test_two_threads_get_their_own_faults(device, x):
    def work(index):
        device.set_current()
        stream = device.create_stream()
        for turn in range(200):
            together.wait(30)
            launch(stream, ONE, kernel("put"), x, index if turn % index else 0)
            try:
                stream.sync()
                seen[index].append(None)
            except IndexError as error:
                seen[index].append(f"index {index} " in str(error))

    kernel("put")
    together, seen = threading.Barrier(2), {5: [], 6: []}
    threads = [threading.Thread(target=work, args=(index,)) for index in seen]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert seen == {index: [True if turn % index else None for turn in range(200)] for index in seen}


@pytest.mark.gpu
def test_a_graph_of_torch_fails_at_our_next_wait(stream):
    torch = gpu_library("torch")
    x, graph = torch.zeros(4, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    kernel("put")
    with torch_capture(graph):
        launch(torch.cuda.current_stream(), ONE, kernel("put"), x, 4)
    graph.replay()
    torch.cuda.synchronize()
    with pytest.raises(IndexError, match=PUT.format(4)):
        stream.sync()


def test_the_compiler_gives_the_line_of_the_access_and_refuses_a_fraction():
    source = "#include <cuda_core/array>\n#line 4321\n__global__ void k(cuda_core::Array<int,1> x, KIND i){x(i) = 1;}"
    for kind in ("int", "size_t", "unsigned char"):
        code = Program(source, options={"arch": "compute_90", "define_macro": ("KIND", kind)}).compile("ptx")
        assert b"4321" in code.code
    with pytest.raises(NVRTCError, match="deleted"):
        Program(source, options={"arch": "compute_90", "define_macro": "KIND=float"}).compile("ptx")


def test_the_check_can_be_compiled_out():
    def ptx(**options):
        source = SOURCE.partition("__global__ void get")[0]
        return Program(source, options={"arch": "compute_90", **options}).compile("ptx").code

    assert b"exit;" in ptx() and b"exit;" in ptx(check_bounds=True)
    assert b"exit;" not in ptx(check_bounds=False) and b"bra" not in ptx(check_bounds=False)


@pytest.mark.parametrize("std", ["c++11", "c++20"])
def test_the_header_compiles_without_a_word(std, capsys):
    source = SOURCE + "__global__ void scalar(Array<float, 0> x) { x() = x.size(); }"
    macros = [(letter, 3) for letter in "NTU"]  # Tutorials define these.
    Program(source, options={"arch": "sm_90", "std": std, "define_macro": macros}).compile(logs=sys.stdout)
    assert not capsys.readouterr().out.strip()


SCRIPT = f"""
from cuda.core import *
stream = Device().create_stream()
x = Device().zeros(4, "i4", stream=stream)
put = Program({SOURCE!r}).kernel("put")
"""


@pytest.mark.fake
@pytest.mark.parametrize("call", ["cuMemHostRegister", "cuMemHostGetDevicePointer"])
def test_a_launch_fails_cleanly_if_the_record_cannot_be_pinned(call):
    script = f"""
from support import FakeDriver
FakeDriver().fail({call!r}, "OUT_OF_MEMORY")
for _ in range(2):
    try:
        print(launch(stream, LaunchConfig(grid=1, block=1), put, x, 0))
    except CUDAError as error:
        print(type(error).__name__)
"""
    assert run_script(SCRIPT + script).stdout.split() == ["CUDAOutOfMemoryError", "None"]


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_a_fault_that_nobody_waits_for_is_reported_at_exit():
    done = run_script(SCRIPT + "launch(stream, LaunchConfig(grid=1, block=1), put, x, 44)")
    assert "IndexError: put(" in done.stderr and "index 44 at line 3" in done.stderr


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_a_cooperative_kernel_ends_instead_of_waiting_for_ever():
    script = """
try:
    launch(stream, LaunchConfig(grid=2, block=1, is_cooperative=True), put, x, 44)
    stream.sync()
except IndexError as error:
    print(type(error.__context__).__name__, error)
"""
    assert run_script(SCRIPT + script).stdout.startswith("CUDAError put(")


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_an_earlier_cooperative_launch_does_not_make_a_fault_fatal():
    script = """
for _ in range(50):
    launch(stream, LaunchConfig(grid=2, block=1, is_cooperative=True), put, x, 1)
    launch(stream, LaunchConfig(grid=1, block=1), put, x, 44)
    try:
        stream.sync()
    except IndexError as error:
        print(error.__context__)
"""
    assert run_script(SCRIPT + script).stdout.split() == ["None"] * 50


@pytest.mark.fake
def test_an_array_is_told_whether_its_launch_is_cooperative(device, stream, fake):
    put, x = Program(SOURCE).kernel("put"), device.zeros(4, "i4", stream=stream)
    node = (definition := GraphDefinition()).launch(LaunchConfig(grid=1, block=1), put, x, 1)
    for is_cooperative in (True, False):
        launch(stream, config := LaunchConfig(grid=1, block=1, is_cooperative=is_cooperative), put, x, 1)
        assert fake.last_launch.arguments[0][-1] == 128 * is_cooperative
        node.update(config=config)
        definition.instantiate().launch(stream)
        stream.sync()
        assert fake.last_launch.arguments[0][-1] == 128 * is_cooperative
