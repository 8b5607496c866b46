"""Diffuse heat on a periodic grid whose rows are divided among MPI ranks. Ranks may share a GPU.

Run it with: mpirun -n 2 python -m mpi4py mpi_halo_exchange.py
"""

import numpy as np
from mpi4py import MPI

from cuda.core import Device, LaunchConfig, Program, launch

SOURCE = """
// The first and the last row are halos: copies of the neighbours' edges.
__global__ void diffuse(const float* u, float* next, int width) {
    int x = threadIdx.x, row = (blockIdx.x + 1) * width;
    float beside = u[row + (x + 1) % width] + u[row + (x + width - 1) % width];
    next[row + x] = 0.2f * (u[row - width + x] + u[row + x] + u[row + width + x] + beside);
}"""
ROWS, WIDTH, STEPS = 64, 256, 20  # ROWS is for each rank.

world = MPI.COMM_WORLD
above, below = (world.rank - 1) % world.size, (world.rank + 1) % world.size
devices = Device.get_all_devices()
device = devices[world.Split_type(MPI.COMM_TYPE_SHARED).rank % len(devices)]

options = {"arch": f"sm_{device.arch}"}
diffuse = world.bcast(Program(SOURCE, options=options).compile().get_kernel("diffuse") if world.rank == 0 else None)
grid = np.random.default_rng(0).random((world.size * ROWS, WIDTH), np.float32)

with device.create_stream() as stream:
    u, spare = (device.empty((ROWS + 2, WIDTH), np.float32, stream=stream) for _ in range(2))
    u[1:-1].copy_from(np.split(grid, world.size)[world.rank], stream)
    received = np.empty(WIDTH, np.float32)
    for _ in range(STEPS):
        # The rows pass through the host, which works with any MPI library.
        for edge, destination, halo, origin in ((1, above, -1, below), (-2, below, 0, above)):
            world.Sendrecv(u[edge].to_numpy(stream=stream), destination, recvbuf=received, source=origin)
            u[halo].copy_from(received, stream)
        launch(stream, LaunchConfig(grid=ROWS, block=WIDTH), diffuse, u, spare, WIDTH)
        u, spare = spare, u
    parts = world.gather(u[1:-1].to_numpy(stream=stream))

if world.rank == 0:
    for _ in range(STEPS):
        grid = 0.2 * (grid + sum(np.roll(grid, shift, axis) for shift in (1, -1) for axis in (0, 1)))
    np.testing.assert_allclose(np.concatenate(parts), grid, rtol=1e-4)
    print(f"{world.size} ranks took {STEPS} steps, and the grid matches NumPy.")
