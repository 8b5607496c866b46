"""A package that ships its kernels compiled, so its users need only a driver."""

from importlib.resources import files

from cuda.core import ObjectCode, ops

_code = ObjectCode.from_fatbin(files(__name__).joinpath("kernels.fatbin").read_bytes())
_INSTANCES = {"float32": "leaky_relu<float>", "float16": "leaky_relu<__half>"}


@ops.operator
def leaky_relu(op, x, slope: float):
    """For a vector of float32 or float16, from torch, JAX, CuPy or cuda.core."""
    y = op.empty(x.shape, x.dtype)
    op.launch(_code.get_kernel(_INSTANCES[x.dtype.name]), x, y, slope, grid=(x.size + 255) // 256, block=256)
    return y
