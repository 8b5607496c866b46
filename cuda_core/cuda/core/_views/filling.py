"""Setting every element of an array to one value."""

import cmath
import numbers
from typing import Any

import numpy as np

from cuda.core._launch.config import LaunchConfig
from cuda.core._launch.launch import launch
from cuda.core._views import driver_copies
from cuda.core._views.copy_kernels import THREADS, choose_fill_kernel
from cuda.core._views.copy_plan import simplify
from cuda.core._views.strided_copy import compile_kernel
from cuda.core._views.view import StridedMemoryView


def fill(array: StridedMemoryView, value: object, stream: Any) -> None:
    """The body of `DeviceArray.fill`."""
    layout, pattern = array._layout, _as_element(value, array.dtype)
    for width in (1, 2, 4):
        is_repeat = pattern == pattern[:width] * (len(pattern) // width) and array.ptr % width == 0
        if layout.volume == 0 or (is_repeat and layout.is_contiguous_c):
            return driver_copies.memset(array, pattern[:width], stream)
    walk = simplify(layout.shape, layout[...].strides_in_bytes or (), (0,) * layout.ndim, layout.itemsize)
    call = choose_fill_kernel(walk, array.ptr % 16, len(pattern))
    kernel = compile_kernel(call.source, driver_copies.device_of(stream))
    strided = StridedMemoryView.from_any_interface(array, -1)
    launch(stream, LaunchConfig(grid=call.blocks, block=THREADS), kernel, call.plan, strided, _padded(pattern))


def _padded(pattern: bytes) -> bytes:
    return pattern + bytes(-len(pattern) % 16)


def _as_element(value: Any, dtype: Any) -> bytes:
    """The bytes of `value` as one element. NumPy alone would truncate a fraction, or overflow to infinity."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    kind = "f" if "float" in dtype.name else dtype.kind  # The types of ml_dtypes have the kind of a record.
    wanted = {"b": numbers.Integral, "i": numbers.Integral, "u": numbers.Integral, "f": numbers.Real}
    if kind in "biufc":
        value = value.item() if isinstance(value, np.generic) else value
        if not isinstance(value, wanted.get(kind, numbers.Complex)):
            raise TypeError(f"An array of {dtype} cannot be filled with {value!r}. Convert the value first.")
    too_large = OverflowError(f"An array of {dtype} cannot be filled with {value!r}, which does not fit.")
    if kind in "biu":
        low, high = (0, 1) if kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if not low <= value <= high:
            raise too_large
    with np.errstate(over="ignore"):
        element = np.array(float(value) if kind == "f" else value, dtype)
    if kind in "fc" and cmath.isfinite(value) and not cmath.isfinite(element.item()):
        raise too_large
    if element.ndim:
        raise TypeError(f"fill takes one element, not {element.size}. Use copy_from for an array.")
    return element.tobytes()
