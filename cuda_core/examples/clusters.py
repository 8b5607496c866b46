"""Count a histogram whose bins are spread over the shared memory of a cluster of blocks. Needs sm_90."""

import numpy as np

from cuda.core import Device, LaunchConfig, Program, launch

SOURCE = """
#include <cooperative_groups.h>

__global__ void histogram(const int* values, int n, int* counts, int bins_per_block) {
    extern __shared__ int bins[];
    auto cluster = cooperative_groups::this_cluster();
    for (int bin = threadIdx.x; bin < bins_per_block; bin += blockDim.x) bins[bin] = 0;
    cluster.sync();

    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) {
        int* owner = cluster.map_shared_rank(bins, values[i] / bins_per_block);
        atomicAdd(owner + values[i] % bins_per_block, 1);
    }
    cluster.sync();

    counts += cluster.block_rank() * bins_per_block;
    for (int bin = threadIdx.x; bin < bins_per_block; bin += blockDim.x) atomicAdd(counts + bin, bins[bin]);
}"""
BLOCKS, BINS_PER_BLOCK = 4, 20_000  # 320 kB of bins, which no one block could hold.
BINS = BLOCKS * BINS_PER_BLOCK

device = Device()
if not device.properties.cluster_launch:
    raise SystemExit(f"This example needs sm_90 or newer, but {device.name} is sm_{device.arch}.")
histogram = Program(SOURCE).compile().get_kernel("histogram")
samples = np.random.default_rng(0).integers(BINS, size=1 << 20, dtype=np.int32)

with device.create_stream() as stream:
    values = device.to_device(samples, stream=stream)
    counts = device.to_device(np.zeros(BINS, np.int32), stream=stream)
    # The grid counts clusters. Shared memory above 48 KB needs no other step.
    config = LaunchConfig(grid=8, cluster=BLOCKS, block=256, shmem_size=4 * BINS_PER_BLOCK)
    launch(stream, config, histogram, values, values.size, counts, BINS_PER_BLOCK)
    np.testing.assert_array_equal(counts.to_numpy(stream=stream), np.bincount(samples, minlength=BINS))
print(f"All {BINS} bins match NumPy.")
