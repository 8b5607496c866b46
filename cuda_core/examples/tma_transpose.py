"""Transpose a matrix with the tensor memory accelerator, which also deals with the ragged edges. Needs sm_90."""

import numpy as np

from cuda.core import Device, LaunchConfig, Program, launch

SOURCE = """
#include <cuda/ptx>
namespace ptx = cuda::ptx;

struct alignas(64) TensorMap { char opaque[128]; };
constexpr int TILE = 32;

__global__ void transpose(const __grid_constant__ TensorMap from, const __grid_constant__ TensorMap to) {
    __shared__ alignas(128) float tile[TILE][TILE], turned[TILE][TILE];
    __shared__ cuda::std::uint64_t arrived;
    const bool leads = threadIdx.x == 0 && threadIdx.y == 0;
    const int column = blockIdx.x * TILE, row = blockIdx.y * TILE;

    if (leads) {
        const int corner[] = {column, row};  // The fastest axis comes first.
        ptx::mbarrier_init(&arrived, 1);
        ptx::fence_proxy_async();
        ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &arrived, sizeof tile);
        ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, tile, &from, corner, &arrived);
    }
    __syncthreads();
    while (!ptx::mbarrier_try_wait_parity(&arrived, 0)) {}

    const int diagonal = (threadIdx.x + threadIdx.y) % TILE;  // A warp on a diagonal meets each bank once.
    turned[threadIdx.x][diagonal] = tile[diagonal][threadIdx.x];
    ptx::fence_proxy_async();
    __syncthreads();

    if (leads) {
        const int corner[] = {row, column};
        ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, &to, corner, turned);
        ptx::cp_async_bulk_commit_group();
        ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>());
    }
}"""
ROWS, COLUMNS, TILE = 200, 300, 32  # A row must be a multiple of 16 bytes.

device = Device()
if device.compute_capability < (9, 0):
    raise SystemExit(f"This example needs sm_90 or newer, but {device.name} is sm_{device.arch}.")
transpose = Program(SOURCE).compile().get_kernel("transpose")
matrix = np.random.default_rng(0).random((ROWS, COLUMNS), np.float32)

with device.create_stream() as stream:
    source = device.to_device(matrix, stream=stream)
    target = device.empty((COLUMNS, ROWS), np.float32, stream=stream)
    config = LaunchConfig(grid=(-(-COLUMNS // TILE), -(-ROWS // TILE)), block=(TILE, TILE))
    launch(stream, config, transpose, source.as_tensor_map((TILE, TILE)), target.as_tensor_map((TILE, TILE)))
    np.testing.assert_array_equal(target.to_numpy(stream=stream), matrix.T)
print(f"Transposed {ROWS} x {COLUMNS} values.")
