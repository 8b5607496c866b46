"""Compile one template for three types. `launch` converts each scalar, and refuses an array of the wrong dtype."""

import numpy as np

from cuda.core import Device, LaunchConfig, Program, launch

SOURCE = """
#include <cuda_fp16.h>

template <class T>
__global__ void scale(T* x, T factor, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) x[i] *= factor;
}"""
INSTANCES = {"scale<half>": np.float16, "scale<double>": np.float64, "scale<int>": np.int32}

code = Program(SOURCE).compile(name_expressions=list(INSTANCES))
device = Device()
config = LaunchConfig(grid=2, block=256)

with device.create_stream() as stream:
    for name, dtype in INSTANCES.items():
        kernel = code.get_kernel(name)
        values = np.arange(500, dtype=dtype)
        x = device.to_device(values, stream=stream)
        launch(stream, config, kernel, x, 3, x.size)
        np.testing.assert_array_equal(x.to_numpy(stream=stream), 3 * values)
        print(f"{kernel.signature} matches NumPy.")

    try:
        launch(stream, config, code.get_kernel("scale<double>"), x, 3, x.size)
    except TypeError as error:
        print(f"Refused: {error}")
    else:
        raise SystemExit("An int32 array was accepted for a double*.")
