"""Reduces a copy between two layouts to its simplest form. Arithmetic only: nothing here touches memory."""

from collections.abc import Sequence
from typing import NamedTuple

_MAX_PITCH = 2**31 - 1
# The copy engines work row by row, so below this width a kernel or a pass on the host is faster.
_MIN_ROW_BYTES = 512


class Axis(NamedTuple):
    """One loop of a copy. The strides are in bytes."""

    extent: int
    dst: int
    src: int


class Walk(NamedTuple):
    """A copy as nested loops, innermost first, around a run of bytes that is contiguous on both sides."""

    run: int
    axes: tuple[Axis, ...]
    dst_offset: int
    src_offset: int


class Box(NamedTuple):
    """A copy as the driver takes it: `depth` planes of `height` rows of `width` bytes."""

    width: int
    height: int
    depth: int
    dst_pitch: int
    dst_plane_rows: int
    src_pitch: int
    src_plane_rows: int


def simplify(shape: Sequence[int], dst_strides: Sequence[int], src_strides: Sequence[int], itemsize: int) -> Walk:
    """The fewest loops that do a non-empty copy, going upwards through the destination. Strides are in bytes."""
    dst_offset = src_offset = 0
    axes = []
    for extent, dst, src in zip(shape, dst_strides, src_strides, strict=True):
        if dst < 0:
            dst_offset += (extent - 1) * dst
            src_offset += (extent - 1) * src
            dst, src = -dst, -src
        if extent > 1:
            axes.append(Axis(extent, dst, src))
    merged = [Axis(itemsize, 1, 1)]
    for axis in sorted(axes, key=lambda axis: axis.dst):
        inner = merged[-1]
        if axis.dst == inner.extent * inner.dst and axis.src == inner.extent * inner.src:
            merged[-1] = Axis(inner.extent * axis.extent, inner.dst, inner.src)
        else:
            merged.append(axis)
    return Walk(merged[0].extent, tuple(merged[1:]), dst_offset, src_offset)


def as_box(walk: Walk) -> Box | None:
    """The 1-D, 2-D or 3-D driver copy that does `walk` efficiently, if there is one."""
    if not walk.axes:
        return Box(walk.run, 1, 1, walk.run, 1, walk.run, 1)
    if len(walk.axes) > 2 or walk.run < _MIN_ROW_BYTES:
        return None
    rows = walk.axes[0]
    if not (walk.run <= rows.dst <= _MAX_PITCH and walk.run <= rows.src <= _MAX_PITCH):
        return None
    planes = walk.axes[1] if len(walk.axes) == 2 else Axis(1, rows.extent * rows.dst, rows.extent * rows.src)
    dst_rows, dst_rest = divmod(planes.dst, rows.dst)
    src_rows, src_rest = divmod(planes.src, rows.src)
    if dst_rest or src_rest or min(dst_rows, src_rows) < rows.extent:
        return None
    return Box(walk.run, rows.extent, planes.extent, rows.dst, dst_rows, rows.src, src_rows)
