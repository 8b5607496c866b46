"""Compile a kernel once, and link it with different device functions, which the linker inlines."""

import numpy as np

from cuda.core import Device, LaunchConfig, Linker, Program, launch

SOURCE = """
extern __device__ float operation(float x);

__global__ void transform(const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = operation(x[i]);
}"""
OPERATIONS = {"x * x": np.square, "sqrtf(x)": np.sqrt}
LTO = {"link_time_optimization": True}

skeleton = Program(SOURCE, options=LTO).compile("ltoir")
device = Device()
values = np.linspace(1, 2, 1000, dtype=np.float32)

with device.create_stream() as stream:
    x, y = device.to_device(values, stream=stream), device.empty(values.shape, np.float32, stream=stream)
    for expression, reference in OPERATIONS.items():
        function = Program(f"__device__ float operation(float x) {{ return {expression}; }}", options=LTO)
        transform = Linker(skeleton, function.compile("ltoir"), options=LTO).link("cubin").get_kernel("transform")
        launch(stream, LaunchConfig(grid=4, block=256), transform, x, y, x.size)
        np.testing.assert_allclose(y.to_numpy(stream=stream), reference(values), rtol=1e-6)
        print(f"Linked with {expression}: matches NumPy.")
