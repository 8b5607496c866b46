"""A tiled matrix product whose tile sizes are chosen by measuring. A second run measures nothing."""

import numpy as np

from cuda.core import Device, Program, ops

SOURCE = """
#include <cuda_core/array>
using cuda_core::Array;

// A block of 16 x 16 threads makes a square of the result, and each thread makes EACH x EACH of its elements.
template <int EACH, int DEPTH>
__global__ void product(Array<const float, 2> a, Array<const float, 2> b, Array<float, 2> c) {
    constexpr int SIDE = 16 * EACH;
    __shared__ float left[DEPTH][SIDE + 1], right[DEPTH][SIDE];
    const int top = blockIdx.y * SIDE, start = blockIdx.x * SIDE, x = threadIdx.x, y = threadIdx.y;
    float sums[EACH][EACH] = {};
    for (int k = 0; k < a.extent(1); k += DEPTH) {
        for (int n = 16 * y + x; n < SIDE * DEPTH; n += 256) {
            int i = top + n / DEPTH, ka = k + n % DEPTH, kb = k + n / SIDE, j = start + n % SIDE;
            left[n % DEPTH][n / DEPTH] = i < a.extent(0) && ka < a.extent(1) ? a(i, ka) : 0;
            right[n / SIDE][n % SIDE] = kb < b.extent(0) && j < b.extent(1) ? b(kb, j) : 0;
        }
        __syncthreads();
        for (int d = 0; d < DEPTH; ++d)
            for (int i = 0; i < EACH; ++i)
                for (int j = 0; j < EACH; ++j) sums[i][j] += left[d][y + 16 * i] * right[d][x + 16 * j];
        __syncthreads();
    }
#pragma unroll
    for (int n = 0; n < EACH * EACH; ++n) {
        int i = top + y + 16 * (n / EACH), j = start + x + 16 * (n % EACH);
        if (i < c.extent(0) && j < c.extent(1)) c(i, j) = sums[n / EACH][n % EACH];
    }
}"""
program = Program(SOURCE)


@ops.operator
@ops.tune(EACH=[1, 2, 4, 8], DEPTH=[8, 16, 64], where=lambda EACH, DEPTH: EACH * DEPTH <= 256)
def matmul(op, a, b, *, EACH, DEPTH):
    if a.shape[1] != b.shape[0]:
        raise ValueError(f"Matrices of the shapes {a.shape} and {b.shape} cannot be multiplied.")
    c = op.empty((a.shape[0], b.shape[1]), a.dtype)
    grid = tuple((extent + 16 * EACH - 1) // (16 * EACH) for extent in reversed(c.shape))
    op.launch(program.kernel("product", EACH, DEPTH), a, b, c, grid=grid, block=(16, 16))
    return c


device = Device()
stream = device.create_stream()
a, b = (np.random.default_rng(0).random(shape, "f4") for shape in ((2000, 500), (1500, 500)))
c = matmul(device.to_device(a, stream=stream), device.to_device(b, stream=stream).T)
np.testing.assert_allclose(c.to_numpy(), a @ b.T, rtol=1e-4)
print(matmul.results)
print("The product matches NumPy's.")
