"""Options for arrays and textures."""

from dataclasses import dataclass

from cuda.core._support.enums import AddressModeType, FilterModeType, ReadModeType
from cuda.core._support.lazy import publish
from cuda.core._support.values import as_integer, as_member
from cuda.core.texture._formats import as_channels, as_format, as_shape


def _normalize(options: "OpaqueArrayOptions | MipmappedArrayOptions") -> None:
    options.shape = as_shape(options.shape)
    options.format = as_format(options.format)
    options.num_channels = as_channels(options.num_channels)


@dataclass
class OpaqueArrayOptions:
    """How to allocate an `OpaqueArray`.

    Args:
        shape: Width, then height and depth if any, in elements. This is the reverse of NumPy's order.
        format: The type of a channel: an `ArrayFormatType`, its name or a NumPy dtype.
        num_channels: 1, 2 or 4 to an element.
        is_surface_load_store: Let a `SurfaceObject` use the array.
    """

    shape: tuple[int, ...]
    format: object
    num_channels: int
    is_surface_load_store: bool = False

    def __post_init__(self) -> None:
        _normalize(self)


@dataclass
class MipmappedArrayOptions:
    """How to allocate a `MipmappedArray`. The fields describe level 0, as in `OpaqueArrayOptions`.

    Args:
        num_levels: How many levels, level 0 included. The chain ends early once every axis is down to 1.
    """

    shape: tuple[int, ...]
    format: object
    num_channels: int
    num_levels: int
    is_surface_load_store: bool = False

    def __post_init__(self) -> None:
        _normalize(self)
        self.num_levels = as_integer("num_levels", self.num_levels, 1)


@dataclass
class TextureObjectOptions:
    """How a texture samples.

    Args:
        address_mode: What lies beyond the edge, for all axes or for each. The last one given serves the other axes.
            Wrapping and mirroring need `normalized_coords`.
        filter_mode: Take the nearest element, or blend the neighbours.
        read_mode: Give 8- and 16-bit integers as they are, or scaled to floats in [0, 1] ([-1, 1] if signed).
        normalized_coords: Coordinates run from 0 to 1 instead of counting elements.
        srgb: Convert 8-bit sRGB values to linear light.
        disable_trilinear_optimization: Blend levels exactly, at some cost in speed.
        seamless_cubemap: Filter across the faces of a cube map.
        max_anisotropy: The most samples that anisotropic filtering takes; the hardware stops at 16.
        mipmap_filter_mode: Take the nearest level, or blend two.
        mipmap_level_bias: Added to the level that a read asks for.
        min_mipmap_level_clamp: The first level that can be read.
        max_mipmap_level_clamp: The last level that can be read. Raise it to use any level but 0.
        border_color: The four channels of the "border" mode. The default is zeros.
    """

    address_mode: AddressModeType | str | tuple[AddressModeType | str, ...] = AddressModeType.CLAMP
    filter_mode: FilterModeType | str = FilterModeType.POINT
    read_mode: ReadModeType | str = ReadModeType.ELEMENT_TYPE
    normalized_coords: bool = False
    srgb: bool = False
    disable_trilinear_optimization: bool = False
    seamless_cubemap: bool = False
    max_anisotropy: int = 0
    mipmap_filter_mode: FilterModeType | str = FilterModeType.POINT
    mipmap_level_bias: float = 0.0
    min_mipmap_level_clamp: float = 0.0
    max_mipmap_level_clamp: float = 0.0
    border_color: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        self.filter_mode = as_member("filter_mode", FilterModeType, self.filter_mode)
        self.read_mode = as_member("read_mode", ReadModeType, self.read_mode)
        self.mipmap_filter_mode = as_member("mipmap_filter_mode", FilterModeType, self.mipmap_filter_mode)


publish(MipmappedArrayOptions, OpaqueArrayOptions, TextureObjectOptions, package="cuda.core.texture")
