"""Graphs whose kernels really run."""

import numpy as np
import pytest

from cuda.core import CUDAError, GraphMemoryResource, LaunchConfig, Program, launch
from cuda.core.graph import GraphCompleteOptions, GraphDefinition
from graph.kit import ONE, STEERING, kernel, number, run, zeros
from support import compile_cubin, compile_kernel, gpu_library, read, write

SOLVER = (
    STEERING
    + """
constexpr int N = 128;

__device__ double dot(double a, double b) {
    __shared__ double terms[N];
    __syncthreads();
    terms[threadIdx.x] = a * b;
    __syncthreads();
    double sum = 0;
    for (int i = 0; i < N; ++i) sum += terms[i];
    return sum;
}

extern "C" __global__ void multiply(const double* a, const double* p, double* q) {
    double sum = 0;
    for (int j = 0; j < N; ++j) sum += a[threadIdx.x * N + j] * p[j];
    q[threadIdx.x] = sum;
}

extern "C" __global__ void advance(cudaGraphConditionalHandle again, double* x, double* r, double* p, const double* q,
                                   int* steps) {
    int i = threadIdx.x;
    double before = dot(r[i], r[i]), alpha = before / dot(p[i], q[i]);
    x[i] += alpha * p[i];
    r[i] -= alpha * q[i];
    double after = dot(r[i], r[i]);
    p[i] = r[i] + after / before * p[i];
    if (i == 0) cudaGraphSetConditional(again, ++*steps < 500 && after > 1e-24);
}
"""
)
LAUNCHER = """
extern "C" __device__ __cudart_builtin__ cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t);
extern "C" __global__ void relay(cudaGraphExec_t graph, int* status) {
    *status = cudaGraphLaunch(graph, (cudaStream_t)0x0200000000000000);  // cudaStreamGraphFireAndForget
}
"""
COOPERATIVE = """
#include <cooperative_groups.h>
extern "C" __global__ void count(int* total, int* seen) {
    auto grid = cooperative_groups::this_grid();
    if (!grid.is_valid()) return;
    atomicAdd(total, 1);
    grid.sync();
    if (blockIdx.x == 0) *seen = *total;
}
"""
gpu = pytest.mark.gpu


@pytest.mark.parametrize("source", [SOLVER, LAUNCHER], ids=["solver", "launcher"])
def test_the_kernels_compile(source):
    assert compile_cubin(source, "-arch=sm_90").startswith(b"\x7fELF")


@gpu
def test_conjugate_gradient_converges_inside_one_while_node(device, stream):
    random = np.random.default_rng(0)
    root, b = random.normal(size=(128, 128)), random.normal(size=128)
    matrix = root @ root.T + 64 * np.eye(128)
    a, steps = zeros(device, stream, matrix.nbytes), zeros(device, stream)
    rhs, x, r, p, q = (zeros(device, stream, b.nbytes) for _ in range(5))
    write(a, matrix.tobytes(), stream)
    multiply, advance = (compile_kernel(SOLVER, name) for name in ("multiply", "advance"))
    config = LaunchConfig(grid=1, block=128)

    builder = device.create_graph_builder().begin_building()
    for buffer in (x, steps):
        buffer.fill(0, stream=builder)
    for buffer in (r, p):
        buffer.copy_from(rhs, stream=builder)
    again = builder.create_condition(1)
    body = builder.while_loop(again).begin_building()
    launch(body, config, multiply, a, p, q)
    launch(body, config, advance, again, x, r, p, q, steps)
    body.end_building()
    graph = builder.end_building().complete()

    for vector in (b, b[::-1]):
        write(rhs, vector.tobytes(), stream)
        run(graph, stream)
        np.testing.assert_allclose(np.frombuffer(read(x, stream)), np.linalg.solve(matrix, vector), atol=1e-11)
        assert 10 < number(steps, stream) < 128


@gpu
@pytest.mark.parametrize(("value", "expected"), [(0, 1), (1, 10), (2, 100), (3, 0)])
def test_a_kernel_steers_a_switch(device, stream, value, expected):
    choice, total, graph = zeros(device, stream), zeros(device, stream), GraphDefinition()
    condition = graph.create_condition()
    for index, branch in enumerate(graph.launch(ONE, kernel("steer"), condition, choice).switch(condition, 3).branches):
        branch.launch(ONE, kernel("add"), total, np.int32(10**index))
    write(choice, np.int32(value).tobytes(), stream)
    run(graph.instantiate(), stream)
    assert number(total, stream) == expected


@gpu
@pytest.mark.parametrize("by", ["handle", pytest.param("object", marks=pytest.mark.extension)])
def test_a_graph_launches_another_from_the_device(device, stream, by):
    total, status = zeros(device, stream), zeros(device, stream)
    inner = GraphDefinition().launch(ONE, kernel("add"), total, np.int32(5)).graph
    inner = inner.instantiate(GraphCompleteOptions(device_launch=True))
    inner.upload(stream)
    builder = device.create_graph_builder().begin_building()
    launch(builder, ONE, compile_kernel(LAUNCHER, "relay"), inner if by == "object" else int(inner.handle), status)
    outer = builder.end_building().complete()
    if by == "object":
        inner.close()
    for _ in range(3):
        run(outer, stream)
    assert (number(status, stream), number(total, stream)) == (0, 15)


@gpu
@pytest.mark.extension
@pytest.mark.parametrize("is_captured", [True, False])
def test_a_graph_replays_after_its_inputs_are_dropped_and_their_memory_is_asked_for(device, stream, is_captured):
    result, counter, add = zeros(device, stream), zeros(device, stream), kernel("add")
    address = counter.handle
    if is_captured:
        with device.create_graph_builder().begin_building() as source:
            launch(source, ONE, add, counter, 2)
            result.copy_from(counter, stream=source)
        graph = source.complete()
    else:
        source = GraphDefinition()
        source.launch(ONE, add, counter, 2).memcpy(result, counter, 4)
        graph = source.instantiate()
    del source, counter, add
    others = [zeros(device, stream) for _ in range(64)]
    run(graph, stream, 3)
    assert address not in [other.handle for other in others]
    assert (number(result, stream), {number(other, stream) for other in others}) == (6, {0})


@gpu
def test_kernel_nodes_are_updated_and_disabled(device, stream):
    total, add, definition = zeros(device, stream), kernel("add"), GraphDefinition()
    node = definition.launch(ONE, add, total, np.int32(1))
    graph = definition.instantiate()
    run(graph, stream)
    node.update(config=LaunchConfig(grid=2, block=5))
    graph.update(definition)
    run(graph, stream)
    graph[node].update(config=ONE, kernel=add, args=(total, np.int32(100)))
    run(graph, stream)
    graph[node].disable()
    run(graph, stream)
    assert number(total, stream) == 111


@gpu
@pytest.mark.extension
def test_a_node_launches_in_clusters(device, stream):
    if not device.properties.cluster_launch:
        pytest.skip("needs clusters")
    size, probe, definition = zeros(device, stream), kernel("cluster_size"), GraphDefinition()
    node = definition.launch(LaunchConfig(grid=2, cluster=4, block=1), probe, size)
    graph = definition.instantiate()
    graph[node].update(config=LaunchConfig(grid=3, cluster=4, block=1), kernel=probe, args=(size,))
    run(graph, stream)
    sizes = [number(size, stream)]
    for change in ({"args": (size,)}, {"config": LaunchConfig(grid=3, cluster=3, block=1)}, {"config": ONE}):
        node.update(**change)
        run(definition.instantiate(), stream)
        sizes.append(number(size, stream))
    assert sizes == [4, 4, 3, 1]
    with pytest.raises(CUDAError, match="cluster size"):
        graph.update(definition)


@gpu
@pytest.mark.extension
def test_a_node_launches_cooperatively(device, stream):
    total, seen = zeros(device, stream), zeros(device, stream)
    config = LaunchConfig(grid=8, block=32, is_cooperative=True)
    node = GraphDefinition().launch(config, Program(COOPERATIVE).compile().get_kernel("count"), total, seen)
    run(node.graph.instantiate(), stream)
    assert (number(seen, stream), node.config) == (256, config)


@gpu
@pytest.mark.parametrize("auto_free", [False, True])
def test_graph_memory_outlives_a_launch_until_it_is_freed(device, stream, auto_free):
    resource, add = GraphMemoryResource(device), kernel("add")
    builder = stream.create_graph_builder().begin_building()
    buffer = resource.allocate(4, stream=builder)
    buffer.fill(0, stream=builder)
    launch(builder, ONE, add, buffer, np.int32(7))
    graph = builder.end_building().complete(GraphCompleteOptions(auto_free_on_launch=auto_free))
    run(graph, stream, 3 if auto_free else 1)
    assert number(buffer, stream) == 7
    assert resource.attributes.reserved_mem_current >= resource.attributes.used_mem_current > 0
    buffer.close()
    run(graph, stream)  # The driver refuses this while the last launch's allocation is live.


@gpu
@pytest.mark.extension
def test_torch_work_on_the_builders_stream_is_captured(device, stream):
    torch = gpu_library("torch")
    values = torch.zeros(1, dtype=torch.int32, device="cuda").mul_(2)
    torch.cuda.synchronize()
    builder = device.create_graph_builder()
    with builder.begin_building(), torch.cuda.stream(torch.cuda.ExternalStream(int(builder.stream.handle))):
        launch(builder, ONE, kernel("add"), values, 1)
        values.mul_(2)
    assert values.item() == 0
    assert builder._repr_svg_().count('class="arrow"') == 1  # One of the kernels is not ours.
    run(builder.complete(), stream, 3)
    assert values.item() == 14


@gpu
@pytest.mark.extension
def test_cupy_work_on_the_builders_stream_is_captured(device, stream):
    cupy = gpu_library("cupy")
    values = cupy.zeros(1, "i4")
    values *= 2
    device.sync()
    builder = device.create_graph_builder()
    with cupy.cuda.Stream.from_external(builder.stream), builder.begin_building():
        launch(builder, ONE, kernel("add"), values, 1)
        values *= 2
    assert values.item() == 0
    run(builder.complete(), stream, 3)
    assert values.item() == 14
