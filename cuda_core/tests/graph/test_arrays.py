"""Arrays and views as the arguments of explicit nodes."""

import os
import struct
import weakref

import numpy as np
import pytest

from arrays.producers import stand_in
from cuda.core import LaunchConfig, Program
from cuda.core.graph import GraphDefinition
from cuda.core.utils import StridedMemoryView
from graph.kit import ONE, is_released, owned, run, stays, zeros
from support import gpu_library

pytestmark = [pytest.mark.extension, pytest.mark.keeps("library", "kernel")]
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
SOURCE = "__global__ void accumulate(const float* x, float* y) { y[threadIdx.x] += x[threadIdx.x]; }"
FOUR = LaunchConfig(grid=1, block=4)


@pytest.fixture
def accumulate(device):
    return Program(SOURCE).compile().get_kernel("accumulate")


@pytest.fixture(params=["torch", "older torch", "exchange", "cupy", "interface"])
def library(request, monkeypatch):
    return stand_in(request.param, monkeypatch)


@pytest.mark.fake
def test_a_node_and_its_updates_pass_an_arrays_address(library, accumulate, device, stream, fake):
    memory = zeros(device, stream, 64)
    a, b, c = (library.make(memory.handle + offset) for offset in (0, 16, 32))
    node, offsets = GraphDefinition().launch(ONE, accumulate, a, b), []
    graph = node.graph.instantiate()
    for change in (
        lambda: None,
        lambda: node.update(args=(b, c)) or graph.update(node.graph),
        lambda: graph[node].update(config=ONE, kernel=accumulate, args=[c, a]),
    ):
        change()
        run(graph, stream)
        offsets.append([struct.unpack("P", raw)[0] - memory.handle for raw in fake.last_launch.arguments])
    assert offsets == [[0, 16], [16, 32], [32, 0]]


def test_a_node_refuses_the_arrays_that_a_launch_does(library, accumulate, device, stream):
    memory, graph = zeros(device, stream, 64), GraphDefinition()
    for array, error, words in [
        (library.make(memory.handle, dtype="f8"), TypeError, "argument 1 is a float64"),
        (library.make(memory.handle, strides=(2,)), ValueError, "not C-contiguous"),
    ]:
        with pytest.raises(error, match=words):
            graph.launch(ONE, accumulate, array, memory)
    assert graph.nodes() == set()


def test_a_graph_keeps_a_nodes_array(library, accumulate, device, stream):
    memory = zeros(device, stream, 64)
    array = library.make(memory.handle)
    reference, node = weakref.ref(array), GraphDefinition().launch(ONE, accumulate, array, memory)
    node.update(config=FOUR)
    graph = node.graph.instantiate()
    del array, node
    run(graph, stream)
    assert stays(reference)
    graph.close()
    assert is_released(reference)


def test_a_graph_keeps_the_memory_of_a_nodes_view(accumulate, device, stream):
    buffer, owner = owned(zeros(device, stream, 64))
    reference, view = weakref.ref(owner), StridedMemoryView.from_buffer(buffer, (16,), dtype="f4")
    graph = GraphDefinition().launch(ONE, accumulate, view[::2], view[8:]).graph.instantiate()
    buffer.close()
    del buffer, owner, view
    run(graph, stream)
    assert stays(reference)
    graph.close()
    assert is_released(reference)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["view", "torch", "cupy", pytest.param("jax", marks=pytest.mark.unsanitized)])
def test_a_node_reads_a_dropped_array_at_each_launch(name, accumulate, device, stream):
    module = None if name == "view" else gpu_library(name)
    make = {
        "view": lambda values: device.to_device(values, stream=stream),
        "torch": lambda values: module.tensor(values, device="cuda"),
        "cupy": lambda values: module.array(values),
        "jax": lambda values: module.numpy.array(values).block_until_ready(),
    }[name]
    total = device.to_device(np.zeros(4, "f4"), stream=stream)
    graph = GraphDefinition().launch(FOUR, accumulate, make(np.arange(4, dtype="f4")), total).graph.instantiate()
    others = [make(np.full(4, 100, "f4")) for _ in range(16)]  # One of them would get the array's memory.
    device.sync()
    run(graph, stream, 3)
    del others
    assert total.to_numpy(stream=stream).tolist() == [0, 3, 6, 9]
