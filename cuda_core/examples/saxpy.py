"""Compile saxpy, launch it, check it against NumPy, and print what a launch costs. Without a GPU, only compile."""

import statistics
import time

import numpy as np

from cuda.core import CUDAError, Device, Kernel, LaunchConfig, Program, launch

SOURCE = """
__global__ void saxpy(float a, const float* x, float* y, size_t n) {
    size_t i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}"""


def run(device: Device, saxpy: Kernel, n: int = 1 << 16) -> None:
    x, y = np.random.default_rng(0).random((2, n), np.float32)
    config = LaunchConfig(grid=n // 256, block=256)
    with device.create_stream() as stream:
        device_x, device_y = device.to_device(x, stream=stream), device.to_device(y, stream=stream)
        launch(stream, config, saxpy, 2.5, device_x, device_y, n)
        np.testing.assert_allclose(device_y.to_numpy(stream=stream), 2.5 * x + y, rtol=1e-6)
        print(f"Launched {saxpy.signature} on {device.name}: all {n} values match NumPy.")

        costs = []
        for _ in range(50):
            start = time.perf_counter()
            for _ in range(200):
                launch(stream, config, saxpy, 2.5, device_x, device_y, n)
            costs.append((time.perf_counter() - start) / 200)
            stream.sync()
    print(f"A checked launch takes {statistics.median(costs) * 1e6:.2f} microseconds of host time.")


def main() -> None:
    try:
        device = Device()
    except CUDAError as reason:
        code = Program(SOURCE, options={"arch": "sm_90"}).compile()
        print(f"Compiled for sm_90: a cubin of {len(code.code)} bytes with the kernel {code.kernel_names[0]}.")
        print(f"Nothing was launched, as there is no usable GPU. {reason}")
    else:
        run(device, Program(SOURCE).compile().get_kernel("saxpy"))


if __name__ == "__main__":
    main()
