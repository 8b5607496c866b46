"""Element formats, and the sizes that a device allows."""

from __future__ import annotations

import functools
from typing import Any

from cuda.core._execution.device import Device
from cuda.core._support.enums import ArrayFormatType
from cuda.core._support.lazy import numpy
from cuda.core._support.values import as_integers, as_member

CODES = {  # CUarray_format
    ArrayFormatType.UINT8: 0x01,
    ArrayFormatType.UINT16: 0x02,
    ArrayFormatType.UINT32: 0x03,
    ArrayFormatType.INT8: 0x08,
    ArrayFormatType.INT16: 0x09,
    ArrayFormatType.INT32: 0x0A,
    ArrayFormatType.FLOAT16: 0x10,
    ArrayFormatType.FLOAT32: 0x20,
}
_CHANNEL_BYTES = {format: int(format.lstrip("floatuin")) // 8 for format in CODES}


def as_format(value: Any) -> ArrayFormatType:
    if not isinstance(value, str) and (isinstance(value, type) or hasattr(value, "isnative")):
        value = str(numpy.dtype(value))  # A swapped byte order has no plain name, and so is refused.
    format: ArrayFormatType = as_member("format", ArrayFormatType, value)
    return format


def as_shape(value: Any) -> tuple[int, ...]:
    shape = as_integers("shape", value, 1)
    if not 1 <= len(shape) <= 3:
        raise ValueError(f"shape must be (width,), (width, height) or (width, height, depth), not {shape}.")
    return shape


def as_channels(value: Any) -> int:
    if isinstance(value, bool) or value not in (1, 2, 4):
        raise ValueError(f"num_channels must be 1, 2 or 4, not {value!r}. Pad three channels to four.")
    return int(value)


def element_bytes(format: ArrayFormatType, channels: int) -> int:
    return _CHANNEL_BYTES[format] * channels


@functools.lru_cache(maxsize=256)  # A refusal is not remembered.
def check_extent(device_id: int, what: str, shape: tuple[int, ...], *patterns: str) -> None:
    """Raise unless `shape` is within the limits of one pattern, such as "texture2d_linear_{}" for each axis."""
    properties = Device(device_id).properties
    axes = ("width", "height", "depth")[: len(shape)]
    limits = [tuple(getattr(properties, f"maximum_{pattern.format(axis)}") for axis in axes) for pattern in patterns]
    if not any(all(extent <= most for extent, most in zip(shape, limit, strict=True)) for limit in limits):
        allowed = " or ".join(map(str, limits))
        raise ValueError(f"The shape {shape} is too large for {what}: device {device_id} allows at most {allowed}.")


@functools.lru_cache(maxsize=256)
def check_array_shape(device_id: int, shape: tuple[int, ...], is_surface: bool, is_mipmapped: bool) -> None:
    rank = len(shape)
    if is_surface:
        check_extent(device_id, "a surface", shape, f"surface{rank}d_{{}}")
    elif rank == 3:
        check_extent(device_id, "an array", shape, "texture3d_{}", "texture3d_{}_alternate")
    elif is_mipmapped:
        check_extent(device_id, "a mipmapped array", shape, f"texture{rank}d_mipmapped_{{}}")
    else:
        check_extent(device_id, "an array", shape, f"texture{rank}d_{{}}")
