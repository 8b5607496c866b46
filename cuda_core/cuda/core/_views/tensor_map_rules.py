"""The options of a tensor map, and the hardware's rules for it, checked in the array's own axis order."""

from dataclasses import dataclass
from typing import Any

from cuda.core._arrays.dtypes import as_dtype
from cuda.core._support.enums import (
    TensorMapDataType,
    TensorMapInterleave,
    TensorMapL2Promotion,
    TensorMapOOBFill,
    TensorMapSwizzle,
)
from cuda.core._support.lazy import publish
from cuda.core._support.values import as_integer, as_integers, as_member

CORNER_BITS = {3: 16, 4: 8, 5: 5}  # By rank: the spatial axes share 16 bits.


@dataclass
class TensorMapDescriptorOptions:
    """How to make a tiled tensor map. Tuples are in the order of the array's shape.

    Args:
        box_dim: The elements that one copy spans on each axis, from 1 to 256.
        element_strides: Copy only every n-th of those, with n from 1 to 8.
        data_type: A dtype or `TensorMapDataType` of the array's item size, to use instead of its own. An array
            of bytes takes any.
        interleave: The channel grouping of layouts such as NC/8HWC8.
        swizzle: How rows are permuted in shared memory, to avoid bank conflicts.
        l2_promotion: The size of the reads that fill the L2 cache.
        oob_fill: Whether floats beyond the array's edge read as zero or as NaN.
    """

    box_dim: tuple[int, ...]
    element_strides: tuple[int, ...] | None = None
    data_type: object = None
    interleave: TensorMapInterleave = TensorMapInterleave.NONE
    swizzle: TensorMapSwizzle = TensorMapSwizzle.NONE
    l2_promotion: TensorMapL2Promotion = TensorMapL2Promotion.NONE
    oob_fill: TensorMapOOBFill = TensorMapOOBFill.NONE

    def __post_init__(self) -> None:
        self.box_dim = as_integers("box_dim", self.box_dim, 1, 256)
        if self.element_strides is not None:
            self.element_strides = as_integers("element_strides", self.element_strides, 1, 8)
        if (
            type(self.interleave) is TensorMapInterleave
            and type(self.swizzle) is TensorMapSwizzle
            and type(self.l2_promotion) is TensorMapL2Promotion
            and type(self.oob_fill) is TensorMapOOBFill
        ):
            return
        self.interleave = as_member("interleave", TensorMapInterleave, self.interleave, TypeError)
        self.swizzle = as_member("swizzle", TensorMapSwizzle, self.swizzle, TypeError)
        self.l2_promotion = as_member("l2_promotion", TensorMapL2Promotion, self.l2_promotion, TypeError)
        self.oob_fill = as_member("oob_fill", TensorMapOOBFill, self.oob_fill, TypeError)


class Tensor:
    """What every kind of tensor map says of its array. Making one checks the rules that they share."""

    def __init__(self, view: Any, element: str, options: TensorMapDescriptorOptions, least_rank: int) -> None:
        layout = view._layout
        self.data_type, self.itemsize = _data_type(options.data_type, element, layout.itemsize)
        if self.itemsize != layout.itemsize:  # Bytes, whose last axis is taken in groups.
            layout = layout.repacked(self.itemsize, view.ptr)
        self.options, self.shape, self.rank = options, layout.shape, len(layout.shape)
        self.alignment = 32 if options.interleave == TensorMapInterleave.INTERLEAVE_32B else 16
        least_rank = 3 if options.interleave else least_rank
        if not least_rank <= self.rank <= 5:
            raise ValueError(f"This kind of tensor map needs rank {least_rank} to 5, but the shape is {self.shape}.")
        as_integers("shape", self.shape, 1, 2**32)
        self.check_address(view.ptr)
        self.byte_strides = self._byte_strides(layout.strides)
        steps = zip(self.shape, (*self.byte_strides, self.itemsize), strict=True)
        self.size_bytes = self.itemsize + sum((extent - 1) * stride for extent, stride in steps)
        self.element_strides = self.per_axis("element_strides", options.element_strides or (1,) * self.rank)
        if self.alignment == 32 and options.swizzle != TensorMapSwizzle.SWIZZLE_32B:
            raise ValueError(f"INTERLEAVE_32B needs swizzle=SWIZZLE_32B, not {options.swizzle.name}.")
        if options.oob_fill and "FLOAT" not in self.data_type.name:
            raise ValueError(f"oob_fill can give NaN only for floating-point elements, not {self.data_type.name}.")

    def check_address(self, address: int) -> None:
        if address % self.alignment:
            raise ValueError(f"A tensor map's array must be aligned to {self.alignment} bytes, but is at {address:#x}.")

    def per_axis(self, name: str, values: tuple[int, ...]) -> tuple[int, ...]:
        if len(values) != self.rank:
            raise ValueError(f"{name} must have {self.rank} elements, one for each axis of {self.shape}, not {values}.")
        return values

    def _byte_strides(self, strides: tuple[int, ...] | None) -> tuple[int, ...]:
        """For every axis but the last, which the hardware takes to be contiguous."""
        if strides and strides[-1] != 1 and self.shape[-1] > 1:
            raise ValueError(
                f"A tensor map's last axis must be contiguous, but the strides are {strides}. "
                "Transpose the array so that its contiguous axis is last."
            )
        found: list[int] = []
        dense = self.itemsize
        for axis in reversed(range(self.rank - 1)):
            dense *= self.shape[axis + 1]
            stride = strides[axis] * self.itemsize if strides else dense
            if self.shape[axis] == 1:  # It is never stepped along, so any stride that the driver accepts will do.
                stride = -(-dense // self.alignment) * self.alignment
            if stride % self.alignment or not 0 <= stride < 2**40:
                raise ValueError(
                    f"The stride of axis {axis} is {stride} bytes, but a tensor map needs a multiple of "
                    f"{self.alignment} from 0 to 2**40. Pad the array's rows."
                )
            found.insert(0, stride)
        return tuple(found)

    def check_row(self, name: str, elements: int) -> None:
        """The rules for the innermost extent of what one copy moves."""
        size, swizzle = elements * self.itemsize, self.options.swizzle
        if self.options.interleave:
            return
        if size % 16:
            raise ValueError(f"{name} is {elements} elements or {size} bytes, but must be a multiple of 16 bytes.")
        if swizzle and size > 16 << swizzle:
            raise ValueError(f"{name} is {elements} elements or {size} bytes, which is wider than {swizzle.name}.")

    def corners(self, lower: object, upper: object, axes: int, bits: int) -> list[tuple[int, ...]]:
        """The offsets of an im2col box from both ends of the `axes` that come before the channels."""
        extents, limit = self.shape[-1 - axes : -1], 2 ** (bits - 1)
        found = [
            as_integers(name, offsets, -limit, limit - 1)
            for name, offsets in (("pixel_box_lower_corner", lower), ("pixel_box_upper_corner", upper))
        ]
        if any(len(offsets) != axes for offsets in found):
            raise ValueError(f"Each corner must have {axes} elements, one for each spatial axis, not {found}.")
        if any(extent + high - low < 1 for extent, low, high in zip(extents, *found, strict=True)):
            raise ValueError(f"The corners {found[0]} and {found[1]} leave no pixels of an image of shape {extents}.")
        return found

    def column(self, channels: object, pixels: object, least_pixels: int = 1) -> tuple[int, int]:
        channels = as_integer("channels_per_pixel", channels, 1, 256)
        self.check_row("channels_per_pixel", channels)
        return channels, as_integer("pixels_per_column", pixels, least_pixels, 1024)


def _data_type(given: object, element: str, itemsize: int) -> tuple[TensorMapDataType, int]:
    if not isinstance(given, TensorMapDataType):
        name = given if isinstance(given, str) and given.upper() in TensorMapDataType.__members__ else None
        name = (name or (element if given is None else str(as_dtype(given)))).upper()
        if name not in TensorMapDataType.__members__:
            raise ValueError(
                f"A tensor map has no {name.lower()} elements. Pass a data_type of the same size, "
                f"such as uint{8 * min(itemsize, 8)}, to move their bits."
            )
        given = TensorMapDataType[name]
    size = int("".join(filter(str.isdigit, given.name))) // 8
    if itemsize not in (1, size):
        raise ValueError(f"data_type {given.name} has {size} bytes, but the array's elements have {itemsize}.")
    return given, size


publish(TensorMapDescriptorOptions)
