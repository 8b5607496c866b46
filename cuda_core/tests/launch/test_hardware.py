"""Clusters, cooperative grids and programmatic dependent launch, seen from inside real kernels."""

import numpy as np
import pytest

from cuda.core import LaunchConfig, launch
from support import compile_kernel, read, write

pytestmark = pytest.mark.gpu

CLUSTER = """
#include <cooperative_groups.h>
extern "C" __global__ void from_neighbour(const int* in, int* out) {
    __shared__ int mine[32];
    auto cluster = cooperative_groups::this_cluster();
    int i = blockIdx.x * 32 + threadIdx.x;
    mine[threadIdx.x] = in[i];
    cluster.sync();
    out[i] = cluster.map_shared_rank(mine, (cluster.block_rank() + 1) % cluster.num_blocks())[threadIdx.x];
    cluster.sync();
}
"""

# Block 0 is late in every round, so without the barrier the others would read its old values.
COOPERATIVE = """
#include <cooperative_groups.h>
extern "C" __global__ void add_mirror(volatile int* values, int rounds) {
    auto grid = cooperative_groups::this_grid();
    int i = grid.thread_rank();
    for (int round = 0; round < rounds; round++) {
        int next = 2 * values[i] + values[grid.size() - 1 - i];
        grid.sync();
        for (long long start = clock64(); blockIdx.x == 0 && clock64() - start < 100000;) {}
        values[i] = next;
        grid.sync();
    }
}
"""

# The first kernel waits a bounded time for a sign from the second, which only an overlap can give.
DEPENDENT = """
extern "C" __global__ void first(volatile int* state, long long patience) {
    asm volatile("griddepcontrol.launch_dependents;");
    for (long long start = clock64(); !state[0] && clock64() - start < patience;) {}
    state[1] = state[0] ? 1 : 2;
}
extern "C" __global__ void second(volatile int* state) {
    state[0] = 1;
    __threadfence();
    asm volatile("griddepcontrol.wait;" ::: "memory");
    state[2] = 10 * state[1];
}
"""


@pytest.fixture
def hopper(device):
    if device.compute_capability < (9, 0):
        pytest.skip("needs compute capability 9.0")


def upload(device, stream, values):
    buffer = device.allocate(values.nbytes, stream=stream)
    write(buffer, values, stream)
    return buffer


@pytest.mark.parametrize("size", [2, 4, 8])
def test_a_block_reads_its_cluster_neighbour_s_shared_memory(hopper, device, stream, size):
    values = np.random.default_rng(0).integers(0, 2**31, (3, size, 32), "i4")
    source, result = upload(device, stream, values), upload(device, stream, 0 * values)
    config = LaunchConfig(grid=3, cluster=size, block=32)
    launch(stream, config, compile_kernel(CLUSTER, "from_neighbour"), source, result)
    assert read(result, stream) == np.roll(values, -1, axis=1).tobytes()


def test_a_cooperative_grid_synchronises(device, stream):
    blocks = device.properties.multiprocessor_count
    values = np.random.default_rng(0).integers(0, 1000, blocks * 64, "i4")
    buffer = upload(device, stream, values)
    config = LaunchConfig(grid=blocks, block=64, is_cooperative=True)
    launch(stream, config, compile_kernel(COOPERATIVE, "add_mirror"), buffer, np.int32(5))
    for _ in range(5):
        values = 2 * values + values[::-1]
    assert read(buffer, stream) == values.tobytes()


@pytest.mark.unsanitized
@pytest.mark.parametrize(
    ("overlaps", "patience", "expected"), [(True, 4 * 10**9, [1, 1, 10]), (False, 10**8, [1, 2, 20])]
)
def test_a_dependent_kernel_starts_early_only_if_asked(hopper, device, stream, overlaps, patience, expected):
    first, second = compile_kernel(DEPENDENT, "first"), compile_kernel(DEPENDENT, "second")
    config = LaunchConfig(grid=1, block=1, programmatic_stream_serialization=overlaps)
    state = upload(device, stream, np.zeros(3, "i4"))
    launch(stream, config, second, state)  # Loading it later would wait for the first kernel.
    write(state, np.zeros(3, "i4"), stream)
    launch(stream, LaunchConfig(grid=1, block=1), first, state, np.int64(patience))
    launch(stream, config, second, state)
    assert np.frombuffer(read(state, stream), "i4").tolist() == expected
