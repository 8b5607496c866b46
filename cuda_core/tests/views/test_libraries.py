"""torch, CuPy and JAX arrays on a real GPU."""

import contextlib
import gc
import time
from types import SimpleNamespace

import numpy as np
import pytest

from cuda.core import LaunchConfig, Program, launch
from cuda.core.utils import StridedMemoryView
from support import busy, driver, gpu_library, run_script, spin, torch_capture

pytestmark = [pytest.mark.gpu, pytest.mark.extension, pytest.mark.unsanitized]

FIRST_PROGRAM = '''
import numpy as np
from cuda.core import Device, LaunchConfig, Program, launch

saxpy = Program("""
__global__ void saxpy(float a, const float* x, float* y, size_t n) {
    size_t i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}""").compile().get_kernel("saxpy")

device = Device()
stream = device.create_stream()
x = device.to_device(np.ones(1024, "f4"), stream=stream)   # or a torch, CuPy or JAX array
y = device.to_device(np.zeros(1024, "f4"), stream=stream)
launch(stream, LaunchConfig(grid=4, block=256), saxpy, 2.0, x, y, 1024)
print(y.to_numpy(stream=stream))
'''
CONFIG = LaunchConfig(grid=4, block=256)
ONES = np.ones(1024, "f4")


@pytest.fixture
def saxpy(device):
    return Program(FIRST_PROGRAM.split('"""')[1]).compile().get_kernel("saxpy")


def load(name):
    """One interface to the three libraries. `side_stream()` makes a new stream current, and gives its address."""
    module = gpu_library(name)
    if name == "jax":
        return SimpleNamespace(array=module.numpy.array, numpy=np.array, from_dlpack=module.numpy.from_dlpack)

    @contextlib.contextmanager
    def side_stream():
        stream = module.cuda.Stream() if name == "torch" else module.cuda.Stream(non_blocking=True)
        with module.cuda.stream(stream) if name == "torch" else stream:
            yield stream.cuda_stream if name == "torch" else stream.ptr

    return SimpleNamespace(
        array=(lambda array: module.tensor(array, device="cuda")) if name == "torch" else module.array,
        numpy=(lambda tensor: tensor.cpu().numpy()) if name == "torch" else module.asnumpy,
        from_dlpack=module.from_dlpack,
        side_stream=side_stream,
    )


every_library = pytest.mark.parametrize("name", ["torch", "cupy", "jax"])
with_streams = pytest.mark.parametrize("name", ["torch", "cupy"])


def unordered(array):
    return StridedMemoryView.from_any_interface(array, -1)


def let_run(handle):
    """Give a stream time to finish, if nothing holds it back."""
    deadline = time.monotonic() + 0.4
    while driver.cuStreamQuery(handle)[0] != driver.CUresult.CUDA_SUCCESS and time.monotonic() < deadline:
        time.sleep(0.005)


def test_the_first_program():
    assert run_script(FIRST_PROGRAM).stdout == f"{2 * ONES}\n"


@every_library
def test_the_first_program_with_a_librarys_arrays(name, saxpy, device, stream):
    library = load(name)
    x, y = library.array(ONES), library.array(0 * ONES)
    ours = device.to_device(y, stream=stream)
    launch(stream, CONFIG, saxpy, 2.0, x, ours, 1024)
    np.testing.assert_array_equal(ours.to_numpy(stream=stream), 2 * ONES)
    if name == "jax":
        with pytest.raises(TypeError, match=r"argument 3 is a read-only array.*from_dlpack"):
            launch(stream, CONFIG, saxpy, 3.0, x, y, 1024)
        launch(stream, CONFIG, saxpy, 1.0, x, ours, 1024)
        y = library.from_dlpack(ours)
    else:
        launch(stream, CONFIG, saxpy, 3.0, x, y, 1024)
    np.testing.assert_array_equal(library.numpy(y + 1), 4 * ONES)


@with_streams
@pytest.mark.parametrize("on_side_stream", [False, True])
@pytest.mark.parametrize("slow", ["producer", "kernel"])
def test_ordering_holds_and_the_race_shows_without_it(name, on_side_stream, slow, saxpy, device):
    library, streams = load(name), []

    def is_ordered(wrap, theirs):
        """One side sets `x` to ones and the other adds `x` to `y`, which gives ones only in that order."""
        streams.append(stream := device.create_stream())
        ones, x, y = library.array(ONES), library.array(0 * ONES), library.array(0 * ONES)
        # Loading a kernel waits for the device, so each one runs once beforehand.
        x += y
        launch(stream, CONFIG, saxpy, 0.0, x, y, 1024)
        with busy(stream):
            pass
        device.sync()
        if slow == "producer":
            with busy(SimpleNamespace(handle=theirs)):
                x += ones
                launch(stream, CONFIG, saxpy, 1.0, wrap(x), wrap(y), 1024)
                let_run(stream.handle)
        else:
            with busy(stream):
                launch(stream, CONFIG, saxpy, 1.0, wrap(ones), wrap(x), 1024)
                y += x
                let_run(theirs)
        device.sync()
        return (library.numpy(y) == 1).all()

    with library.side_stream() if on_side_stream else contextlib.nullcontext(1) as theirs:
        assert is_ordered(lambda array: array, theirs)
        # Two streams may share a hardware queue, which orders them by chance, so the control gets several tries.
        assert not all(is_ordered(unordered, theirs) for _ in range(8))


def test_a_launch_waits_for_a_slow_jax_producer_and_races_with_only_its_address(saxpy, device, stream):
    load("jax")
    import jax

    @jax.jit
    def slowly_add_one(x):
        noise = x
        for _ in range(60):
            noise = jax.numpy.sin(noise)
        return x + (noise < 2)

    x = slowly_add_one(jax.numpy.zeros(1 << 25, "f4") - 1).block_until_ready()
    y = device.to_device(0 * ONES, stream=stream)
    launch(stream, CONFIG, saxpy, 0.0, x, y, 1024)
    steps = 0

    def is_ordered(wrap):
        nonlocal x, steps
        for _ in range(20):
            x, steps = slowly_add_one(x), steps + 1
        y.exporting_obj.fill(0, stream=stream)
        launch(stream, CONFIG, saxpy, 1.0, wrap(x), y, 1024)
        return (y.to_numpy(stream=stream) == steps).all()

    assert all(is_ordered(lambda array: array) for _ in range(8))
    assert not all(is_ordered(lambda array: array.unsafe_buffer_pointer()) for _ in range(8))


@every_library
def test_a_dropped_array_is_not_reused_under_a_slow_kernel(name, saxpy, device, stream):
    library = load(name)
    y, five = device.to_device(0 * ONES, stream=stream), library.array(5 * ONES)
    launch(stream, CONFIG, saxpy, 0.0, five + five, y, 1024)
    x = library.array(ONES)
    spin(stream, 0.3)
    launch(stream, CONFIG, saxpy, 1.0, x, y, 1024)
    del x
    others = [five + five for _ in range(8)]
    np.testing.assert_array_equal(y.to_numpy(stream=stream), ONES)
    np.testing.assert_array_equal(library.numpy(others[0]), 10 * ONES)


@every_library
def test_a_consumer_sees_pending_work_and_keeps_the_memory(name, saxpy, device, stream):
    library = load(name)
    x, y = device.to_device(ONES, stream=stream), device.to_device(0 * ONES, stream=stream)
    launch(stream, CONFIG, saxpy, 0.0, x, y, 1024)
    library.numpy(library.from_dlpack(x))
    spin(stream, 0.3)
    launch(stream, CONFIG, saxpy, 2.0, x, y, 1024)
    theirs = library.from_dlpack(y)
    np.testing.assert_array_equal(library.numpy(theirs), 2 * ONES)
    y.exporting_obj.close()
    del y
    gc.collect()
    others = [device.to_device(9 * ONES, stream=stream) for _ in range(4)]
    np.testing.assert_array_equal(library.numpy(theirs + 1), 3 * ONES)
    assert len({other.ptr for other in others}) == 4


def test_cupy_reads_the_cuda_interface_after_pending_work(saxpy, device, stream):
    load("cupy")
    import cupy

    x, y = device.to_device(ONES, stream=stream), device.to_device(0 * ONES, stream=stream)
    launch(stream, CONFIG, saxpy, 0.0, x, y, 1024)
    spin(stream, 0.2)
    launch(stream, CONFIG, saxpy, 2.0, x, y, 1024)
    assert cupy.asarray(y[::2]).get().tolist() == [2] * 512


@with_streams
def test_a_consumers_queued_work_is_not_overwritten(name, device, stream):
    library = load(name)
    with library.side_stream() as handle:
        total = library.array(0 * ONES)
        total += total
        theirs = library.from_dlpack(device.to_device(ONES, stream=stream))
        spin(SimpleNamespace(handle=handle), 0.3)
        total += theirs
        del theirs
        for _ in range(4):
            device.to_device(9 * ONES, stream=stream)
        np.testing.assert_array_equal(library.numpy(total), ONES)


@every_library
def test_views_and_copies_of_a_librarys_arrays(name, device, stream):
    library, array = load(name), np.arange(24, dtype="i4").reshape(4, 6)
    theirs = library.array(array)
    for stream_ptr in (stream.handle, -1):
        view = StridedMemoryView.from_any_interface(theirs[1:, ::2], stream_ptr)
        assert (view.shape, view.dtype, view.device_id, view.is_device_accessible) == ((3, 3), np.int32, 0, True)
        np.testing.assert_array_equal(view.to_numpy(stream=stream), array[1:, ::2])
    np.testing.assert_array_equal(device.to_device(theirs.T, stream=stream).to_numpy(stream=stream), array.T)
    buffer = device.allocate(96, stream=stream)
    buffer.copy_from(theirs, stream=stream)
    np.testing.assert_array_equal(buffer.copy_to(np.empty_like(array), stream=stream), array)
    assert unordered(theirs[:0]).size == 0
    if name != "jax":
        spin(stream, 0.1)
        device.to_device(array[0], stream=stream).copy_to(theirs[:, :], stream)
        np.testing.assert_array_equal(library.numpy(theirs), np.broadcast_to(array[0], (4, 6)))


@with_streams
def test_wrong_arrays_are_refused(name, saxpy, stream):
    library = load(name)
    good, square = library.array(ONES), library.array(np.ones((32, 32), "f4"))
    for bad, error, words in [
        (library.array(np.ones(1024)), TypeError, "argument 2 is a float64"),
        (square.T, ValueError, "not C-contiguous"),
        (square[:, 0], ValueError, "not C-contiguous"),
    ]:
        with pytest.raises(error, match=words):
            launch(stream, CONFIG, saxpy, 1.0, bad, good, 32)


def test_torch_special_cases(saxpy, device, stream):
    load("torch")
    import torch

    y = torch.zeros(1024, device="cuda")
    assert StridedMemoryView.from_cuda_array_interface(y, stream.handle).ptr == y.data_ptr()
    launch(stream, CONFIG, saxpy, 1.0, torch.ones(1024).pin_memory(), y, 1024)
    launch(stream, CONFIG, saxpy, 1.0, torch.nn.Parameter(torch.ones(1024, device="cuda")), y, 1024)
    assert y.sum() == 2048
    anything = Program("__global__ void anything(void* x) {}").compile().get_kernel("anything")
    with pytest.raises(BufferError, match="resolve_conj"):
        launch(stream, CONFIG, anything, torch.tensor([1j], device="cuda").conj())
    for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2):
        tensor = torch.tensor([1.5, -2], device="cuda").to(dtype)
        again = torch.from_dlpack(device.to_device(tensor, stream=stream))
        assert (again.dtype, again.float().tolist()) == (dtype, [1.5, -2])


def test_a_launch_on_our_stream_joins_a_torch_capture(saxpy, stream):
    load("torch")
    import torch

    x, y, graph = torch.ones(1024, device="cuda"), torch.zeros(1024, device="cuda"), torch.cuda.CUDAGraph()
    launch(stream, CONFIG, saxpy, 0.0, x, y, 1024)
    with torch_capture(graph):
        launch(stream, CONFIG, saxpy, 1.0, x + x, y, 1024)
    graph.replay()
    graph.replay()
    assert y.sum() == 4096


def test_cupy_records_and_managed_memory(saxpy, device, stream):
    load("cupy")
    import cupy

    records = np.array([(1, 2.5), (3, 4.5)], "i4,f4")
    theirs = cupy.ndarray(2, records.dtype, cupy.array(records.view("i8")).data)
    np.testing.assert_array_equal(device.to_device(theirs, stream=stream).to_numpy(stream=stream), records)
    managed = cupy.ndarray(1024, "f4", cupy.cuda.malloc_managed(4096))
    managed.fill(1)
    launch(stream, CONFIG, saxpy, 1.0, cupy.array(ONES), managed, 1024)
    assert managed.sum() == 2048


@with_streams
def test_viewing_fresh_arrays_in_a_loop_holds_no_memory(name, saxpy, stream):
    module = gpu_library(name)
    in_use = module.cuda.memory_allocated if name == "torch" else module.get_default_memory_pool().used_bytes
    gc.collect()
    stream.sync()
    before = in_use()
    for _ in range(20):
        array = module.zeros(1 << 24, device="cuda") if name == "torch" else module.zeros(1 << 24, "f4")
        view = StridedMemoryView.from_any_interface(array, stream)
        launch(stream, CONFIG, saxpy, 1.0, view, view[1024:], 1024)
        del array, view
        stream.sync()
        assert in_use() <= before
