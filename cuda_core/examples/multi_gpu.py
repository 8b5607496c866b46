"""Divide a dot product among all GPUs, from one thread and with no current device to keep track of. One GPU will do."""

import numpy as np

from cuda.core import Device, LaunchConfig, Program, launch

SOURCE = """
#include <cub/block/block_reduce.cuh>

__global__ void dot(const float* x, const float* y, size_t n, double* total) {
    using Reduce = cub::BlockReduce<double, 256>;
    __shared__ Reduce::TempStorage scratch;
    double sum = 0;
    for (size_t i = blockIdx.x * 256 + threadIdx.x; i < n; i += gridDim.x * 256) sum += double(x[i]) * y[i];
    sum = Reduce(scratch).Sum(sum);
    if (threadIdx.x == 0) atomicAdd(total, sum);
}"""

devices = Device.get_all_devices()
data = np.random.default_rng(0).random((2, 1 << 22), np.float32)

pending = []
for device, share in zip(devices, np.array_split(data, len(devices), axis=1), strict=True):
    # Devices of one architecture get the same cubin from the cache.
    dot = Program(SOURCE, options={"arch": f"sm_{device.arch}"}).compile().get_kernel("dot")
    stream = device.create_stream()
    x, y, total = (device.to_device(array, stream=stream) for array in (*share, np.zeros(1)))
    launch(stream, LaunchConfig(grid=4 * device.properties.multiprocessor_count, block=256), dot, x, y, x.size, total)
    pending.append((total, stream))  # x and y may be dropped: their memory outlives the kernel.

result = sum(total.to_numpy(stream=stream)[0] for total, stream in pending)
np.testing.assert_allclose(result, np.dot(*data.astype(np.float64)), rtol=1e-9)
print(f"The dot product on {len(devices)} GPU(s) is {result:.3f}, as in NumPy.")
