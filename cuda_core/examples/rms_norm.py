"""A fused, tuned RMSNorm with its gradient. rms_norm_torch.py and rms_norm_jax.py train models with it."""

import numpy as np

from cuda.core import Device, Program, ops

SOURCE = """
#include <cuda_core/array>
using cuda_core::Array;

// The sum of a value over the block, for every thread.
template <int BLOCK> __device__ float block_sum(float value) {
    __shared__ float of_warp[BLOCK / 32];
    for (int step = 16; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
    __syncthreads();
    of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    value = 0;
    for (float part : of_warp) value += part;
    return value;
}

template <class T, int LANES> struct alignas(sizeof(T) * LANES) Pack { T lane[LANES]; };

// A block takes a row, LANES numbers at a time, and keeps it in registers between the two passes.
template <class T, int BLOCK, int LANES, int TURNS, class P = Pack<T, LANES>>
__global__ void forward(const P* __restrict__ x, const P* __restrict__ w, P* __restrict__ y, int packs, float epsilon) {
    x += size_t(blockIdx.x) * packs, y += size_t(blockIdx.x) * packs;
    P row[TURNS] = {};
    float squares = 0;
    for (int turn = 0; turn < TURNS; ++turn)
        if (int j = turn * BLOCK + threadIdx.x; j < packs) row[turn] = x[j];
    for (const P& pack : row)
        for (float value : pack.lane) squares += value * value;
    float scale = rsqrtf(block_sum<BLOCK>(squares) / (packs * LANES) + epsilon);
    for (int turn = 0; turn < TURNS; ++turn) {
        if (int j = turn * BLOCK + threadIdx.x; j < packs) {
            P out = w[j];
            for (int k = 0; k < LANES; ++k) out.lane[k] = float(row[turn].lane[k]) * scale * float(out.lane[k]);
            y[j] = out;
        }
    }
}

template <class T, int BLOCK>
__global__ void backward(Array<const T, 2> x, Array<const T, 1> w, Array<const T, 2> dy, Array<T, 2> dx,
                         Array<float, 1> dw, float epsilon) {
    int i = blockIdx.x, n = x.extent(1);
    float squares = 0, along = 0;
    for (int j = threadIdx.x; j < n; j += BLOCK) {
        float value = x(i, j);
        squares += value * value, along += value * float(w(j)) * float(dy(i, j));
    }
    float scale = rsqrtf(block_sum<BLOCK>(squares) / n + epsilon);
    along = block_sum<BLOCK>(along) * scale * scale / n;
    for (int j = threadIdx.x; j < n; j += BLOCK) {
        float value = x(i, j), up = dy(i, j);
        dx(i, j) = scale * (up * float(w(j)) - value * along);
        atomicAdd(&dw(j), up * value * scale);
    }
}"""
program = Program(SOURCE)


@ops.operator
@ops.tune(BLOCK=[256, 64, 128, 512, 1024])
def rms_norm(op, x, w, epsilon: float, *, BLOCK):
    """Divide each row of `x` by its root mean square, and multiply it by `w`."""
    rows, columns = x.shape
    if w.shape != (columns,):
        raise ValueError(f"w must have the shape ({columns},), not {w.shape}.")
    lanes = 1 if columns * x.dtype.itemsize % 16 else 16 // x.dtype.itemsize
    packs = columns // lanes
    y = op.empty(x.shape, x.dtype)
    kernel = program.kernel("forward", x.dtype, BLOCK, lanes, (packs + BLOCK - 1) // BLOCK)
    op.launch(kernel, x, w, y, packs, epsilon, grid=rows, block=BLOCK)
    return y


@ops.operator
def rms_norm_backward(op, x, w, dy, epsilon: float):
    dx, dw = op.empty(x.shape, x.dtype), op.zeros(w.shape, "float32")
    op.launch(program.kernel("backward", x.dtype, 256), x, w, dy, dx, dw, epsilon, grid=x.shape[0], block=256)
    return dx, dw


@rms_norm.gradient
def _(inputs, y, dy):
    x, w, epsilon = inputs
    return rms_norm_backward(x, w, dy, epsilon)


if __name__ == "__main__":
    device = Device()
    stream = device.create_stream()
    x, w = (np.random.default_rng(0).normal(size=shape).astype("f4") for shape in ((300, 1000), 1000))
    y = rms_norm(device.to_device(x, stream=stream), device.to_device(w, stream=stream), 1e-6)
    np.testing.assert_allclose(y.to_numpy(), x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6) * w, rtol=1e-4)
    print(rms_norm.results)
    print("The rows match NumPy's.")
