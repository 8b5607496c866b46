"""What travels between processes to name memory: file descriptors and buffer descriptors."""

from __future__ import annotations

import operator
import weakref
import zlib
from collections.abc import Iterable
from multiprocessing import context, reduction
from typing import Any, Self
from uuid import UUID

from cuda.core._memory.buffer import Buffer
from cuda.core._memory.ipc.sharing import IPCAllocationHandle, adopt, duplicate
from cuda.core._support.enums import VirtualMemoryHandleType

HANDLE_SIZE = 64  # Of a pool allocation's export data, and of a fabric handle.

# A process that is being spawned inherits its file descriptors only after its arguments have been pickled.
_kept_for_spawning: weakref.WeakKeyDictionary[Any, list[IPCAllocationHandle]] = weakref.WeakKeyDictionary()


def _send(handle: IPCAllocationHandle) -> tuple[Any, ...]:
    if process := context.get_spawning_popen():
        _kept_for_spawning.setdefault(process, []).append(handle)
    return _receive, (reduction.DupFd(int(handle)), handle.uuid)


def _receive(sent: Any, uuid: UUID | None) -> IPCAllocationHandle:
    try:
        return adopt(sent.detach(), uuid)
    except (FileNotFoundError, ConnectionError, EOFError) as error:
        raise RuntimeError(
            "The process that sent this memory has exited: it must live until it is received."
        ) from error


# A pickler copies this table when it is made, so whatever can be sent must import this module beforehand.
reduction.ForkingPickler.register(IPCAllocationHandle, _send)


class IPCBufferDescriptor:
    """Names a buffer to another process, for `Buffer.from_ipc_descriptor`."""

    _size: int

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise RuntimeError(f"{type(self).__name__} objects are not constructed directly: use Buffer.ipc_descriptor.")

    @property
    def size(self) -> int:
        """The buffer's size in bytes."""
        return self._size


class PoolBufferDescriptor(IPCBufferDescriptor):
    """Names a buffer of a shared pool. It can be pickled, and does not keep the buffer alive."""

    _name: bytes
    _offset: int
    _pool: UUID | None

    def _fields(self) -> tuple[bytes, int, int, UUID | None]:
        return self._name, self._offset, self._size, self._pool

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffer._unpickle_descriptor, (*self._fields(), zlib.crc32(self._name))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PoolBufferDescriptor) and self._fields() == other._fields()

    def __hash__(self) -> int:
        return hash(self._fields())


def describe(
    name: bytes, offset: int, size: int, pool: UUID | None, checksum: int | None = None
) -> IPCBufferDescriptor:
    # The driver follows whatever the name says, so a damaged one must not reach it.
    if checksum not in (None, zlib.crc32(_opaque(name))):
        raise ValueError("This buffer descriptor was damaged on its way: its checksum does not match.")
    if operator.index(offset) < 0 or operator.index(size) < 0:
        raise ValueError(f"A buffer descriptor cannot have offset {offset} and size {size}.")
    descriptor = object.__new__(PoolBufferDescriptor)
    descriptor._name, descriptor._offset, descriptor._size, descriptor._pool = name, offset, size, pool
    return descriptor


def _opaque(handle: bytes) -> bytes:
    handle = bytes(memoryview(handle))
    if len(handle) != HANDLE_SIZE:
        raise ValueError(f"A handle to shared memory has {HANDLE_SIZE} bytes, but this has {len(handle)}.")
    return handle


class VirtualMemoryDescriptor(IPCBufferDescriptor):
    """Names the pieces of physical memory behind a `VirtualMemoryBuffer`, in order."""

    _handles: tuple[Any, ...]
    _sizes: tuple[int, ...]

    @classmethod
    def _of(cls, handles: Iterable[Any], sizes: Iterable[int], size: int | None) -> Self:
        self = object.__new__(cls)
        self._handles = handles = tuple(handles)
        self._sizes = sizes = tuple(map(operator.index, sizes))
        total = sum(sizes)
        self._size = total if size is None else operator.index(size)
        if len(handles) != len(sizes):
            raise ValueError(f"There are {len(handles)} handles but {len(sizes)} sizes.")
        if (sizes and min(sizes) <= 0) or total >= 2**64:
            raise ValueError(f"sizes must be positive, and less than 2**64 in all, not {sizes}.")
        if not 0 <= self._size <= total:
            raise ValueError(f"size must be from 0 to the sum of sizes, which is {total}, not {size}.")
        return self

    @property
    def sizes(self) -> tuple[int, ...]:
        """The size of each piece in bytes."""
        return self._sizes


class VirtualMemoryFdBufferDescriptor(VirtualMemoryDescriptor):
    """Names virtual memory by file descriptors, which keep that memory alive and close with this object."""

    @classmethod
    def from_fds(
        cls, fds: Iterable[int | IPCAllocationHandle], sizes: Iterable[int], *, size: int | None = None
    ) -> Self:
        """Rebuild a descriptor that was sent in parts. The `fds` are duplicated, and remain the caller's to close."""
        return cls._of(map(duplicate, fds), sizes, size)

    @property
    def fds(self) -> tuple[int, ...]:
        """The file descriptor of each piece, valid while this object lives."""
        return tuple([int(handle) for handle in self._handles])

    @property
    def handles(self) -> tuple[IPCAllocationHandle, ...]:
        """The owners of `fds`."""
        return self._handles

    @property
    def handle_type(self) -> VirtualMemoryHandleType:
        """The `handle_type` that the importing resource must have."""
        return VirtualMemoryHandleType.POSIX_FD

    def __reduce__(self) -> tuple[Any, ...]:
        return self._of, (self._handles, self._sizes, self._size)


class VirtualMemoryFabricBufferDescriptor(VirtualMemoryDescriptor):
    """Names virtual memory by fabric handles. It can be pickled, and does not keep the memory alive."""

    _owner_uuid: str | None

    @classmethod
    def from_handles(
        cls, handles: Iterable[bytes], sizes: Iterable[int], *, size: int | None = None, owner_uuid: str | None = None
    ) -> Self:
        """Rebuild a descriptor that was sent in parts."""
        self = cls._of(map(_opaque, handles), sizes, size)
        self._owner_uuid = owner_uuid
        return self

    @property
    def handles(self) -> tuple[bytes, ...]:
        """The 64-byte handle of each piece."""
        return self._handles

    @property
    def owner_uuid(self) -> str | None:
        """The UUID of the device that holds the memory, if it is known."""
        return self._owner_uuid

    @property
    def handle_type(self) -> VirtualMemoryHandleType:
        """The `handle_type` that the importing resource must have."""
        return VirtualMemoryHandleType.FABRIC

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffer._unpickle_fabric_descriptor, (self._handles, self._sizes, self._size, self._owner_uuid)
