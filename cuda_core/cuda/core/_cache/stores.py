"""Mappings from keys to compiled code, in memory and on disk."""

from __future__ import annotations

import abc
import contextlib
import hashlib
import math
import os
import threading
import time
from _thread import RLock
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Generic, Self, TypeAlias, TypeVar

from cuda.core._code.object_code import ObjectCode

Key = bytes | str
Value: TypeAlias = bytes | bytearray | memoryview | ObjectCode

T = TypeVar("T")

_ABANDONED_AFTER_S = 3600


class RecentlyUsed(Generic[T]):
    """A thread-safe map that drops the least recently used values once their sizes add up to more than `limit`."""

    __slots__ = ("_items", "_limit", "_lock", "_size")

    def __init__(self, limit: float) -> None:
        self._limit, self._size = limit, 0
        self._items: OrderedDict[bytes, tuple[T, int]] = OrderedDict()
        self._lock = RLock()

    def __len__(self) -> int:
        return len(self._items)

    def get(self, key: bytes) -> T | None:
        with self._lock:
            if key not in self._items:
                return None
            self._items.move_to_end(key)
            return self._items[key][0]

    def put(self, key: bytes, value: T, size: int) -> None:
        with self._lock:
            if key in self._items:
                self._size -= self._items.pop(key)[1]
            if size <= self._limit:
                self._items[key] = value, size
                self._size += size
            while self._size > self._limit:
                self._size -= self._items.popitem(last=False)[1][1]

    def pop(self, key: bytes) -> T | None:
        with self._lock:
            value, size = self._items.pop(key, (None, 0))
            self._size -= size
            return value

    def clear(self) -> None:
        with self._lock:
            self._items.clear()
            self._size = 0


class ProgramCacheResource(abc.ABC):
    """The interface of the caches that `Program.compile(cache=...)` takes.

    Keys are bytes, or text that stands for its UTF-8. Values come back as bytes; an `ObjectCode` is stored as its
    code alone. There is no `in`, as an entry can be evicted at any moment: use `get`.
    """

    @abc.abstractmethod
    def __getitem__(self, key: Key) -> bytes:
        """Return an entry, or raise `KeyError`."""

    @abc.abstractmethod
    def __setitem__(self, key: Key, value: Value) -> None:
        """Add or replace an entry."""

    @abc.abstractmethod
    def __delitem__(self, key: Key) -> None:
        """Remove an entry, or raise `KeyError`."""

    @abc.abstractmethod
    def __len__(self) -> int:
        """Count the entries."""

    @abc.abstractmethod
    def clear(self) -> None:
        """Remove all entries."""

    def get(self, key: Key, default: bytes | None = None) -> bytes | None:
        """Return an entry, or `default` if there is none."""
        try:
            return self[key]
        except KeyError:
            return default

    def update(self, items: Mapping[Key, Value] | Iterable[tuple[Key, Value]], /) -> None:
        """Store each item of a mapping, or each pair of a key and a value."""
        for key, value in items.items() if isinstance(items, (dict, Mapping)) else items:
            self[key] = value

    def close(self) -> None:  # noqa: B027
        """Release what the cache holds open. The built-in caches hold nothing."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exc_type: object, exc_value: object, traceback: object) -> None:
        self.close()


class InMemoryProgramCache(ProgramCacheResource):
    """A thread-safe cache for this process.

    Args:
        max_size_bytes: Past this size the least recently used entries are dropped. By default there is no limit.

    Example:
        >>> from cuda.core.utils import InMemoryProgramCache
        >>> cache = InMemoryProgramCache(max_size_bytes=1 << 20)
        >>> code = Program("__global__ void k() {}").compile("cubin", cache=cache)
        >>> len(cache)
        1
    """

    def __init__(self, *, max_size_bytes: int | None = None) -> None:
        limit = math.inf if max_size_bytes is None else _as_limit(max_size_bytes)
        self._entries: RecentlyUsed[bytes] = RecentlyUsed(limit)

    def __getitem__(self, key: Key) -> bytes:
        if (data := self._entries.get(_as_key(key))) is None:
            raise KeyError(key)
        return data

    def __setitem__(self, key: Key, value: Value) -> None:
        name, data = _as_key(key), _as_value(value)
        self._entries.put(name, data, len(data))

    def __delitem__(self, key: Key) -> None:
        if self._entries.pop(_as_key(key)) is None:
            raise KeyError(key)

    def __len__(self) -> int:
        return len(self._entries)

    def clear(self) -> None:
        """Remove all entries."""
        self._entries.clear()


class FileStreamProgramCache(ProgramCacheResource):
    """A cache in a folder that many processes can share. A reader never sees a value that is half written.

    Args:
        path: The folder, which is created if need be. By default it is `cuda-python/program-cache` under
            `$XDG_CACHE_HOME` or `~/.cache`.
        max_size_bytes: Past this size a write drops the least recently used entries. Each further process that writes
            at the same time can add an eighth to it. By default there is no limit.

    Example:
        >>> from tempfile import TemporaryDirectory
        >>> from cuda.core.utils import FileStreamProgramCache
        >>> with TemporaryDirectory() as folder:
        ...     code = Program("__global__ void k() {}").compile("cubin", cache=FileStreamProgramCache(folder))
        ...     print(len(FileStreamProgramCache(folder)))
        1
    """

    def __init__(self, path: str | os.PathLike[str] | None = None, *, max_size_bytes: int | None = None) -> None:
        self._limit = _as_limit(max_size_bytes)
        root = os.path.abspath(user_cache_folder("cuda-python", "program-cache") if path is None else path)
        self._entries, self._staging = os.path.join(root, "entries"), os.path.join(root, "tmp")
        self._lock = threading.Lock()  # It guards the three fields below while entries are evicted.
        self._size = 0
        self._written_since_listing = self._limit  # A value this large makes the next write list the folder.
        self._eviction_order: list[tuple[int, str]] = []  # Times of last use and paths, with the oldest at the end.
        for folder in (self._entries, self._staging):
            os.makedirs(folder, exist_ok=True)
        self._drop_abandoned_writes()

    def __getitem__(self, key: Key) -> bytes:
        path = self._path(key)
        try:
            with open(path, "rb") as file:
                data = file.read()
        except FileNotFoundError:
            raise KeyError(key) from None
        _mark_used(path)
        return data

    def __setitem__(self, key: Key, value: Value) -> None:
        path, data = self._path(key), _as_value(value)
        if len(data) > self._limit:
            _remove(path)
            return
        for folder in (os.path.dirname(path), self._staging):
            if not os.path.isdir(folder):
                os.makedirs(folder, exist_ok=True)
        staged = os.path.join(self._staging, os.urandom(16).hex())
        try:
            with open(os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(data)
                file.flush()
                self._make_durable(file.fileno())
            _mark_used(staged)
            replaced = _size_of(path)
            os.replace(staged, path)
        except BaseException:
            _remove(staged)
            raise
        if self._limit != math.inf:
            with self._lock:
                self._evict(len(data), replaced)

    def __delitem__(self, key: Key) -> None:
        try:
            os.unlink(self._path(key))
        except FileNotFoundError:
            raise KeyError(key) from None
        self._written_since_listing = self._limit

    def __len__(self) -> int:
        return sum([len(_names_in(os.path.join(self._entries, part))) for part in _names_in(self._entries)])

    def clear(self) -> None:
        """Remove all entries."""
        for path, _ in self._files():
            _remove(path)
        self._drop_abandoned_writes()
        self._written_since_listing = self._limit

    def _make_durable(self, descriptor: int) -> None:
        os.fsync(descriptor)

    def _path(self, key: Key) -> str:
        name = hashlib.sha256(_as_key(key)).hexdigest()
        return os.path.join(self._entries, name[:2], name[2:])

    def _files(self) -> Iterator[tuple[str, os.stat_result]]:
        return walk(self._entries)

    def _drop_abandoned_writes(self) -> None:
        """Remove the temporary files of writers that were killed."""
        for path, status in walk(self._staging):
            if time.time() - status.st_mtime > _ABANDONED_AFTER_S:
                _remove(path)

    def _evict(self, written: int, replaced: int = 0) -> None:
        """Account for a write, and remove the least recently used entries until the folder is within its limit."""
        # Listing the folder at every write would make filling it quadratic, so one listing serves many writes.
        self._size += written - replaced
        self._written_since_listing += written
        if self._written_since_listing * 8 >= self._limit or (self._size > self._limit and not self._eviction_order):
            files = list(self._files())
            self._size, self._written_since_listing = sum(status.st_size for _, status in files), 0
            self._eviction_order = sorted(((status.st_atime_ns, path) for path, status in files), reverse=True)
        while self._size > self._limit and self._eviction_order:
            last_used, path = self._eviction_order.pop()
            with contextlib.suppress(OSError):
                status = os.stat(path)
                if status.st_atime_ns == last_used:  # Otherwise it has been used since the listing.
                    os.unlink(path)
                    self._size -= status.st_size
        if self._size > self._limit and written:
            self._evict(0)  # The listing was too old to free enough, so try once more with a new one.


def user_cache_folder(*parts: str) -> str:
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), *parts)


def walk(root: str) -> Iterator[tuple[str, os.stat_result]]:
    for folder, _, names in os.walk(root):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                yield os.path.join(folder, name), os.stat(os.path.join(folder, name))


def _names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _mark_used(path: str) -> None:
    # Most file systems are mounted so that reading does not update a file's access time.
    with contextlib.suppress(OSError):
        os.utime(path, ns=(time.time_ns(), os.stat(path).st_mtime_ns))


def _size_of(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError:
        return 0


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def _as_limit(max_size_bytes: int | None) -> float:
    if max_size_bytes is not None and max_size_bytes <= 0:
        raise ValueError(f"max_size_bytes must be positive, or None for no limit, not {max_size_bytes}.")
    return math.inf if max_size_bytes is None else max_size_bytes


def _as_key(key: object) -> bytes:
    if type(key) is bytes:
        return key
    if isinstance(key, str):
        return key.encode()
    if isinstance(key, (bytes, bytearray)):
        return bytes(key)
    raise TypeError(f"A cache key is bytes or str, not {type(key).__name__}.")


def _as_value(value: object) -> bytes:
    if isinstance(value, (bytes, bytearray, memoryview)):
        return value if type(value) is bytes else bytes(value)
    if isinstance(value, ObjectCode):
        return value._read()
    raise TypeError(f"A cache value is bytes-like or an ObjectCode, not {type(value).__name__}.")
