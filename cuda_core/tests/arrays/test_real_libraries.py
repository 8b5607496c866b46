"""What only the real torch, CuPy and JAX can show, beyond the races in test_races.py."""

import gc
from types import SimpleNamespace

import numpy as np
import pytest

from cuda.core import DeviceMemoryResource, LaunchConfig, Program, launch
from cuda.core.utils import StridedMemoryView
from support import gpu_library, run_script, spin, torch_capture

pytestmark = [pytest.mark.gpu, pytest.mark.extension, pytest.mark.unsanitized]
CONFIG = LaunchConfig(grid=4, block=256)
SOURCE = """
__global__ void add(float* y, const float* x) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    y[i] += x[i];
}"""


@pytest.fixture
def add(device):
    return Program(SOURCE).compile().get_kernel("add")


@pytest.fixture
def torch():
    return gpu_library("torch")


def graph_of(device, *launched):
    builder = device.create_graph_builder().begin_building()
    launch(builder, CONFIG, *launched)
    return builder.end_building().complete()


@pytest.mark.parametrize("route", ["launch", "on its stream", "view", "graph", "copy"])
def test_autograd_notices_that_a_saved_tensor_was_overwritten(device, stream, add, torch, route):
    weight, other = torch.ones(1024, device="cuda", requires_grad=True), torch.ones(1024, device="cuda")
    saved = torch.full((1024,), 3.0, device="cuda")
    graph, view = graph_of(device, add, saved, other), StridedMemoryView.from_any_interface(saved, stream)
    loss = (weight * saved).sum()
    launch(stream, CONFIG, add, other, saved)
    loss.backward(retain_graph=True)
    assert weight.grad.sum() == 3 * 1024
    {
        "launch": lambda: launch(stream, CONFIG, add, saved, other),
        "on its stream": lambda: launch(torch.cuda.current_stream(), CONFIG, add, saved, other),
        "view": lambda: launch(stream, CONFIG, add, view, other),
        "graph": lambda: graph.launch(stream),
        "copy": lambda: device.to_device(other, stream=stream).copy_to(saved, stream),
    }[route]()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_parameters_and_inference_tensors_can_be_written(stream, add, torch):
    with torch.inference_mode():
        inferred = torch.ones(1024, device="cuda")
    parameter = torch.nn.Parameter(torch.ones(1024, device="cuda"))
    launch(stream, CONFIG, add, parameter, inferred)
    launch(stream, CONFIG, add, inferred, parameter)
    assert (parameter.sum(), inferred.sum()) == (2048, 3072)


def test_a_tensor_whose_storage_was_freed_is_refused(stream, add, torch):
    whole, y = torch.ones(2048, device="cuda"), torch.zeros(1024, device="cuda")
    part = whole[256:1280]
    view = StridedMemoryView.from_any_interface(part, stream)
    whole.untyped_storage().resize_(0)
    for on in (stream, torch.cuda.current_stream()):
        for array in (whole, part, view):
            with pytest.raises(BufferError, match="argument 2"):
                launch(on, CONFIG, add, y, array)


def test_views_and_graphs_keep_the_storage_that_a_module_replaces(device, stream, add, torch):
    module = torch.nn.Linear(32, 32, device="cuda")
    expected, y = module.weight.detach().cpu().numpy(), torch.zeros(32, 32, device="cuda")
    view = StridedMemoryView.from_any_interface(module.weight, stream)
    module.half()
    others = [torch.full((32, 32), 9.0, device="cuda") for _ in range(8)]
    np.testing.assert_array_equal(view.to_numpy(stream=stream), expected)
    graph = graph_of(device, add, y, module.float().weight)
    expected = module.weight.detach().cpu().numpy()
    module.half()
    others += [torch.full((32, 32), 9.0, device="cuda") for _ in range(8)]
    graph.launch(stream)
    np.testing.assert_array_equal(y.cpu().numpy(), expected)


def test_nothing_writes_a_jax_array(device, stream, add):
    array = gpu_library("jax").numpy.zeros(1024, "f4")
    ours = device.to_device(np.ones(1024, "f4"), stream=stream)
    view = StridedMemoryView.from_any_interface(array, stream)
    for write in (
        lambda: launch(stream, CONFIG, add, array, ours),
        lambda: launch(stream, CONFIG, add, view, ours),
        lambda: graph_of(device, add, array, ours),
        lambda: ours.copy_to(array, stream),
        lambda: ours.exporting_obj.copy_to(array, stream=stream),
    ):
        with pytest.raises((TypeError, ValueError), match=r"read-only.*from_dlpack"):
            write()


def test_every_kind_of_torch_stream_is_accepted(add, torch):
    y, x = torch.zeros(1024, device="cuda"), torch.ones(1024, device="cuda")

    @torch.compile(backend="eager")
    def step():
        launch(torch.cuda.current_stream(), CONFIG, add, y, x)

    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        generic = torch.accelerator.current_stream()
        assert type(generic) is torch.Stream
        spin(SimpleNamespace(handle=side.cuda_stream), 0.05)
        launch(generic, CONFIG, add, y, x)
        step()
        assert y.sum() == 2048


@pytest.mark.parametrize("take", ["from_dlpack", "as_tensor"])
def test_an_export_dropped_in_a_torch_capture_spoils_nothing(device, stream, torch, take):
    y, graph = torch.zeros(1024, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        x = getattr(torch, take)(device.to_device(np.ones(1024, "f4"), stream=stream))
    y += 0 * x
    with torch_capture(graph):
        y += x
        del x
        gc.collect()
    device.sync()
    others = [device.to_device(np.full(1024, 9, "f4"), stream=stream) for _ in range(8)]
    graph.replay()
    assert (y.sum(), len(others)) == (1024, 8)


@pytest.mark.parametrize("direction", ["ours to torch", "torch's to us"])
def test_memory_stays_bounded_while_the_host_runs_ahead(device, stream, add, torch, direction):
    pool, total, size = DeviceMemoryResource(device, {}), torch.zeros(1024, device="cuda"), 128 << 20
    launch(stream, CONFIG, add, total, total + total)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.cuda.stream(torch.cuda.Stream()):
        for index in range(60):
            if index == 1:
                spin(stream, 0.5)
            if direction == "ours to torch":
                buffer = pool.allocate(size, stream=stream)
                buffer.fill(np.float32(1), stream=stream)
                total += torch.from_dlpack(buffer).view(torch.float32)[:1024]
            else:
                launch(stream, CONFIG, add, total, torch.ones(size // 4, device="cuda"))
        assert total.sum() == 60 * 1024
    assert pool.attributes.used_mem_high + torch.cuda.max_memory_allocated() - before < 1 << 30


def test_a_buffer_outlives_our_stream_under_cupys_wrapper():
    gpu_library("cupy")
    script = """
        import cupy
        from cuda.core import Device
        stream = Device().create_stream()
        buffer = Device().allocate(1 << 20, stream=cupy.cuda.ExternalStream(int(stream.handle)))
        del stream
        del buffer
        Device().sync()
    """
    assert "CUDAWarning" not in run_script(script).stderr
