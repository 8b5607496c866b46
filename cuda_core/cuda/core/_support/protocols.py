"""Structural types for other libraries' objects."""

from typing import Protocol


class IsStreamType(Protocol):
    """An object that stands for a CUDA stream."""

    def __cuda_stream__(self) -> tuple[int, int]:
        """The protocol's version, 0, and the address of the stream."""
        ...
