"""The host as a place for memory."""

from __future__ import annotations

from typing import Any, ClassVar

from cuda.core._support.lazy import publish


class Host:
    """The CPU as a location for managed memory: anywhere, one NUMA node, or the node of the calling thread.

    Equal locations are the same object.
    """

    __slots__ = ("__weakref__", "_key")
    _key: tuple[int | None, bool]
    _instances: ClassVar[dict[tuple[int | None, bool], Host]] = {}

    def __new__(cls, numa_id: int | None = None, *, is_numa_current: bool = False) -> Host:
        if numa_id is None and (known := cls._instances.get((None, bool(is_numa_current)))):
            return known
        if numa_id is not None and is_numa_current:
            raise ValueError("Give either numa_id or is_numa_current, not both.")
        if numa_id is not None and (isinstance(numa_id, bool) or not isinstance(numa_id, int) or numa_id < 0):
            raise ValueError(f"numa_id must be a non-negative int, not {numa_id!r}")
        host = super().__new__(cls)
        host._key = (numa_id, bool(is_numa_current))
        return cls._instances.setdefault(host._key, host)

    @classmethod
    def numa_current(cls) -> Host:
        """The NUMA node of whichever thread uses this location."""
        return cls._instances.get((None, True)) or cls(is_numa_current=True)

    @property
    def numa_id(self) -> int | None:
        """The NUMA node, if one was named."""
        return self._key[0]

    @property
    def is_numa_current(self) -> bool:
        """Whether this stands for the calling thread's NUMA node."""
        return self._key[1]

    def __reduce__(self) -> tuple[Any, ...]:
        return (Host.numa_current, ()) if self.is_numa_current else (Host, (self.numa_id,))

    def __repr__(self) -> str:
        if self.is_numa_current:
            return "Host.numa_current()"
        return "Host()" if self.numa_id is None else f"Host(numa_id={self.numa_id})"


publish(Host)
