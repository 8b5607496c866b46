"""Solve a tridiagonal system by Jacobi iteration in one graph launch. The GPU itself decides when to stop."""

import numpy as np

from cuda.core import Device, LaunchConfig, Program, launch

SOURCE = """
extern "C" __device__ __cudart_builtin__ void cudaGraphSetConditional(cudaGraphConditionalHandle, unsigned);

// One sweep for 3 x[i] - x[i - 1] - x[i + 1] = b[i].
__global__ void sweep(const float* b, const float* x, float* next, int n, float* change) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    next[i] = (b[i] + (i > 0 ? x[i - 1] : 0) + (i + 1 < n ? x[i + 1] : 0)) / 3;
    // Floats that are not negative sort as their bits do.
    atomicMax(reinterpret_cast<int*>(change), __float_as_int(fabsf(next[i] - x[i])));
}

__global__ void decide(cudaGraphConditionalHandle again, float* change, int* sweeps, float tolerance) {
    *sweeps += 2;
    cudaGraphSetConditional(again, *change > tolerance && *sweeps < 1000);
    *change = 0;
}"""
N = 1024

code = Program(SOURCE).compile()
sweep, decide = code.get_kernel("sweep"), code.get_kernel("decide")
config = LaunchConfig(grid=N // 256, block=256)
rhs = np.random.default_rng(0).random(N, np.float32)

device = Device()
stream = device.create_stream()
b = device.to_device(rhs, stream=stream)
x, y, change = (device.to_device(np.zeros(size, np.float32), stream=stream) for size in (N, N, 1))
sweeps = device.to_device(np.zeros(1, np.int32), stream=stream)

builder = device.create_graph_builder()
with builder.begin_building():
    again = builder.create_condition(default_value=1)
    with builder.while_loop(again).begin_building() as loop:
        launch(loop, config, sweep, b, x, y, N, change)
        launch(loop, config, sweep, b, y, x, N, change)
        launch(loop, LaunchConfig(grid=1, block=1), decide, again, change, sweeps, 1e-5)
builder.complete().launch(stream)

matrix = 3 * np.eye(N) - np.eye(N, k=1) - np.eye(N, k=-1)
np.testing.assert_allclose(matrix @ x.to_numpy(stream=stream), rhs, atol=1e-4)
count = sweeps.to_numpy(stream=stream)[0]
np.testing.assert_array_less(count, 100)
print(f"Solved {N} equations in {count} sweeps and one launch.")
