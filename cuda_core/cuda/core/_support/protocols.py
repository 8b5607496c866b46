"""Structural types for other libraries' objects."""

from typing import Protocol


class IsStreamType(Protocol):
    """What a stream parameter takes: a `Stream`, a `GraphBuilder`, or another library's stream."""

    def __cuda_stream__(self) -> tuple[int, int]:
        """The protocol's version, 0, and the address of the stream."""
        ...
