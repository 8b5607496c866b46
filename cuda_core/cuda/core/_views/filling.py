"""Setting every element of an array to one value."""

import cmath
import contextlib
import math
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

_NUMBERS = {"i": numbers.Integral, "f": numbers.Real, "c": numbers.Complex}


def fill(array: StridedMemoryView, value: object, stream: Any) -> None:
    """The body of `DeviceArray.fill`."""
    layout, pattern = array._layout, _as_element(value, array.dtype).tobytes()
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


def _as_element(value: Any, dtype: Any) -> Any:
    """`value` as an array of one element. NumPy alone would truncate, wrap around, or overflow to infinity."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    element = np.zeros((), dtype)
    if dtype.names:
        parts: Any = value if isinstance(value, tuple | np.void) else (value,) * len(dtype.names)
        if len(parts) != len(dtype.names):
            raise TypeError(f"An array of {dtype} cannot be filled with {len(parts)} values for each record.")
        for name, part in zip(dtype.names, parts, strict=True):
            field = element[name]
            each = np.broadcast_to(np.array(part, object), field.shape).flat if field.shape else [part]
            field.flat = [_as_element(one, field.dtype) for one in each]
        return element
    # The types of ml_dtypes have the kind of a record.
    kind = "f" if "float" in dtype.name else "i" if "int" in dtype.name or dtype.kind == "b" else dtype.kind
    if kind in _NUMBERS:
        value = value.item() if isinstance(value, np.generic) else value
        if not isinstance(value, _NUMBERS[kind]):
            raise TypeError(f"An array of {dtype} cannot be filled with {value!r}. Convert the value first.")
    elif np.ndim(value):
        raise TypeError(f"fill takes one element, not {np.size(value)}. Use copy_from for an array.")
    with contextlib.suppress(OverflowError), np.errstate(over="ignore"):
        element[()] = float(value) if kind == "f" else value
        if _is_kept(value, element.item(), kind):
            return element
    raise OverflowError(f"An array of {dtype} cannot be filled with {value!r}, which does not fit.")


def _is_kept(value: Any, stored: Any, kind: str) -> bool:
    if kind in "fc":
        if value != value or abs(value) == math.inf:
            return not cmath.isfinite(stored) and cmath.isnan(stored) == cmath.isnan(value)
        # The smallest floats have no infinity, and stop at their largest value.
        return cmath.isfinite(stored) and (stored == 0 or abs(value) <= 1.5 * abs(stored))
    if kind in "SU" and isinstance(value, str | bytes):
        return not any(value[len(stored) :].encode() if isinstance(value, str) else value[len(stored) :])
    return kind != "i" or bool(stored == value)
