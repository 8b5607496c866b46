"""Halve an image with the texture unit, whose bilinear filter averages four pixels in one read."""

import numpy as np

from cuda.core import Device, LaunchConfig, Program, launch
from cuda.core.texture import OpaqueArrayOptions, ResourceDescriptor

SOURCE = """
__global__ void halve(cudaTextureObject_t image, float* out, int width, int height) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    // Pixels have their centres at halves, so a whole coordinate is the corner between four.
    if (x < width && y < height) out[y * width + x] = tex2D<float>(image, 2 * x + 1, 2 * y + 1);
}"""
WIDTH, HEIGHT = 64, 48  # Of the result.

halve = Program(SOURCE).compile().get_kernel("halve")
image = np.random.default_rng(0).random((2 * HEIGHT, 2 * WIDTH), np.float32)

device = Device()
array = device.create_opaque_array(OpaqueArrayOptions((2 * WIDTH, 2 * HEIGHT), np.float32, num_channels=1))
resource = ResourceDescriptor.from_opaque_array(array)
texture = device.create_texture_object(resource=resource, options={"filter_mode": "linear"})

with device.create_stream() as stream:
    array.copy_from(image, stream=stream)
    out = device.empty((HEIGHT, WIDTH), np.float32, stream=stream)
    launch(stream, LaunchConfig(grid=(WIDTH // 16, HEIGHT // 16), block=(16, 16)), halve, texture, out, WIDTH, HEIGHT)
    expected = image.reshape(HEIGHT, 2, WIDTH, 2).mean(axis=(1, 3))
    np.testing.assert_allclose(out.to_numpy(stream=stream), expected, atol=1e-5)
print(f"The {WIDTH} x {HEIGHT} image matches NumPy.")
