"""Compile one template for three types. `launch` converts each scalar, and refuses an array of the wrong dtype."""

import numpy as np

from cuda.core import Device, LaunchConfig, Program, launch

SOURCE = """
#include <cuda_core/array>

template <class T>
__global__ void scale(cuda_core::Array<T, 1> x, T factor) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < x.size()) x(i) *= factor;
}"""
program = Program(SOURCE)
device = Device()
config = LaunchConfig.for_elements(500)

with device.create_stream() as stream:
    for dtype in (np.float16, np.float64, np.int32):
        kernel = program.kernel("scale", dtype)
        values = np.arange(500, dtype=dtype)
        x = device.to_device(values, stream=stream)
        launch(stream, config, kernel, x, 3)
        np.testing.assert_array_equal(x.to_numpy(), 3 * values)
        print(f"{kernel.signature} matches NumPy.")

    try:
        launch(stream, config, program.kernel("scale", np.float64), x, 3)
    except TypeError as error:
        print(f"Refused: {error}")
    else:
        raise SystemExit("An int32 array was accepted for doubles.")
