"""The memory behind a texture or a surface."""

from __future__ import annotations

from typing import Any, Self

from cuda.core._memory.buffer import Buffer
from cuda.core._support.enums import ArrayFormatType
from cuda.core._support.values import as_integer
from cuda.core.texture._array import MipmappedArray, OpaqueArray
from cuda.core.texture._formats import as_channels, as_format, element_bytes


def _field(name: str, doc: str) -> Any:
    return property(lambda self: self._fields.get(name), doc=doc)


class ResourceDescriptor:
    """What a texture or a surface reads, and how its elements are laid out. Fields that do not apply are None."""

    __slots__ = ("_fields",)
    _fields: dict[str, Any]

    kind: str = _field("kind", 'One of "array", "mipmapped_array", "linear" and "pitch2d".')
    source: OpaqueArray | MipmappedArray | Buffer = _field("source", "The array or buffer.")
    format: ArrayFormatType | None = _field("format", "The type of a channel in a buffer.")
    num_channels: int | None = _field("num_channels", "Channels to an element in a buffer.")
    size_bytes: int | None = _field("size_bytes", "How much of the buffer a linear texture covers.")
    width: int | None = _field("width", "Elements in a row of a pitched image.")
    height: int | None = _field("height", "Rows in a pitched image.")
    pitch_bytes: int | None = _field("pitch_bytes", "The distance from one row of a pitched image to the next.")

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise RuntimeError("ResourceDescriptor objects are not constructed directly: use one of its from_* methods.")

    @classmethod
    def _over(cls, kind: str, source: Any, expected: type, **fields: object) -> Self:
        if not isinstance(source, expected):
            raise TypeError(f"Expected {expected.__name__} for a {kind!r} resource, not {type(source).__name__}")
        if source.is_closed:  # type: ignore[attr-defined]
            raise RuntimeError(f"This {expected.__name__} has been closed, and cannot be used any more.")
        descriptor = cls.__new__(cls)
        descriptor._fields = {"kind": kind, "source": source, **fields}
        return descriptor

    @classmethod
    def from_opaque_array(cls, array: OpaqueArray) -> Self:
        """For a texture or a surface over `array`."""
        return cls._over("array", array, OpaqueArray)

    @classmethod
    def from_mipmapped_array(cls, mipmapped_array: MipmappedArray) -> Self:
        """For a texture over every level. A surface takes a single one, from `get_level`."""
        return cls._over("mipmapped_array", mipmapped_array, MipmappedArray)

    @classmethod
    def from_linear(cls, buffer: Buffer, *, format: object, num_channels: int, size_bytes: int | None = None) -> Self:
        """For `tex1Dfetch` from the first `size_bytes` of `buffer`, or all of it. Nothing is filtered."""
        format, num_channels = as_format(format), as_channels(num_channels)
        descriptor = cls._over("linear", buffer, Buffer, format=format, num_channels=num_channels)
        element = element_bytes(format, num_channels)
        size = as_integer("size_bytes", buffer.size if size_bytes is None else size_bytes, element, buffer.size)
        if size % element:
            raise ValueError(f"size_bytes must be a whole number of {element}-byte elements, not {size}.")
        descriptor._fields["size_bytes"] = size
        return descriptor

    @classmethod
    def from_pitch2d(
        cls, buffer: Buffer, *, format: object, num_channels: int, width: int, height: int, pitch_bytes: int
    ) -> Self:
        """For `tex2D` from rows in `buffer`. The pitch is a multiple of the device's `texture_pitch_alignment`."""
        format, num_channels = as_format(format), as_channels(num_channels)
        descriptor = cls._over("pitch2d", buffer, Buffer, format=format, num_channels=num_channels)
        width, height = as_integer("width", width, 1), as_integer("height", height, 1)
        pitch_bytes = as_integer("pitch_bytes", pitch_bytes, width * element_bytes(format, num_channels))
        if height * pitch_bytes > buffer.size:
            raise ValueError(f"{height} rows of {pitch_bytes} bytes do not fit in a buffer of {buffer.size} bytes.")
        descriptor._fields.update(width=width, height=height, pitch_bytes=pitch_bytes)
        return descriptor

    def __repr__(self) -> str:
        shown = (
            f"{name}={value.name if name == 'format' else repr(value)}"
            for name, value in self._fields.items()
            if name != "source"
        )
        return f"ResourceDescriptor({', '.join(shown)})"
