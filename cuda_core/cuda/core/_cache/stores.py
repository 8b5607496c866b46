"""Mappings from keys to compiled code, in memory and on disk."""

from __future__ import annotations

import abc
import contextlib
import hashlib
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Self, TypeAlias

from cuda.core._code.object_code import ObjectCode

Key = bytes | str
Value: TypeAlias = bytes | bytearray | memoryview | ObjectCode

_ABANDONED_AFTER_S = 3600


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
        """Store the items one by one."""
        for key, value in items.items() if isinstance(items, Mapping) else items:
            self[key] = value

    def close(self) -> None:  # noqa: B027
        """Release what the cache holds open. The built-in caches hold nothing."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exc_type: object, exc_value: object, traceback: object) -> None:
        self.close()


class InMemoryProgramCache(ProgramCacheResource):
    """A thread-safe cache for this process. Past `max_size_bytes` it drops the least recently used entries."""

    def __init__(self, *, max_size_bytes: int | None = None) -> None:
        self._limit = _as_limit(max_size_bytes)
        self._entries: OrderedDict[bytes, bytes] = OrderedDict()
        self._size = 0
        self._lock = threading.RLock()

    def __getitem__(self, key: Key) -> bytes:
        name = _as_key(key)
        with self._lock:
            if name not in self._entries:
                raise KeyError(key)
            self._entries.move_to_end(name)
            return self._entries[name]

    def __setitem__(self, key: Key, value: Value) -> None:
        name, data = _as_key(key), _as_value(value)
        with self._lock:
            self._size -= len(self._entries.pop(name, b""))
            if len(data) <= self._limit:
                self._entries[name] = data
                self._size += len(data)
            while self._size > self._limit:
                self._size -= len(self._entries.popitem(last=False)[1])

    def __delitem__(self, key: Key) -> None:
        with self._lock:
            self._size -= len(self[key])
            del self._entries[_as_key(key)]

    def __len__(self) -> int:
        return len(self._entries)

    def clear(self) -> None:
        """Remove all entries."""
        with self._lock:
            self._entries.clear()
            self._size = 0


class FileStreamProgramCache(ProgramCacheResource):
    """A cache in a folder that many processes can share. Each file is one whole value, or absent.

    `path` defaults to `cuda-python/program-cache` under `$XDG_CACHE_HOME` or `~/.cache`. Past `max_size_bytes`, a write
    drops the least recently used entries. Each further process that writes at the same time can add an eighth to that.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None, *, max_size_bytes: int | None = None) -> None:
        self._limit = _as_limit(max_size_bytes)
        root = os.path.abspath(user_cache_folder("cuda-python", "program-cache") if path is None else path)
        self._entries, self._staging = os.path.join(root, "entries"), os.path.join(root, "tmp")
        self._lock = threading.Lock()
        self._size = 0
        self._unsurveyed = self._limit  # Bytes written since the folder was last listed.
        self._victims: list[tuple[int, str]] = []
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
        if self._limit != float("inf"):
            with self._lock:
                self._evict(len(data), replaced)

    def __delitem__(self, key: Key) -> None:
        try:
            os.unlink(self._path(key))
        except FileNotFoundError:
            raise KeyError(key) from None
        self._unsurveyed = self._limit

    def __len__(self) -> int:
        return sum(1 for _ in self._files())

    def clear(self) -> None:
        """Remove all entries."""
        for path, _ in self._files():
            _remove(path)
        self._drop_abandoned_writes()
        self._unsurveyed = self._limit

    def _make_durable(self, descriptor: int) -> None:
        os.fsync(descriptor)

    def _path(self, key: Key) -> str:
        name = hashlib.sha256(_as_key(key)).hexdigest()
        return os.path.join(self._entries, name[:2], name[2:])

    def _files(self) -> Iterator[tuple[str, os.stat_result]]:
        return _walk(self._entries)

    def _drop_abandoned_writes(self) -> None:
        for path, status in _walk(self._staging):
            if time.time() - status.st_mtime > _ABANDONED_AFTER_S:
                _remove(path)

    def _evict(self, written: int, replaced: int = 0) -> None:
        # Listing the folder at every write would make filling it quadratic, so one listing serves many writes.
        self._size += written - replaced
        self._unsurveyed += written
        if self._unsurveyed * 8 >= self._limit or (self._size > self._limit and not self._victims):
            files = list(self._files())
            self._size, self._unsurveyed = sum(status.st_size for _, status in files), 0
            self._victims = sorted(((status.st_atime_ns, path) for path, status in files), reverse=True)
        while self._size > self._limit and self._victims:
            last_used, path = self._victims.pop()
            with contextlib.suppress(OSError):
                status = os.stat(path)
                if status.st_atime_ns == last_used:
                    os.unlink(path)
                    self._size -= status.st_size
        if self._size > self._limit and written:
            self._evict(0)


def user_cache_folder(*parts: str) -> str:
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), *parts)


def _walk(root: str) -> Iterator[tuple[str, os.stat_result]]:
    for folder, _, names in os.walk(root):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                yield os.path.join(folder, name), os.stat(os.path.join(folder, name))


def _mark_used(path: str) -> None:
    # Most file systems are mounted so that reading does not do this.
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
    return float("inf") if max_size_bytes is None else max_size_bytes


def _as_key(key: object) -> bytes:
    if isinstance(key, str):
        return key.encode()
    if isinstance(key, bytes | bytearray):
        return bytes(key)
    raise TypeError(f"A cache key is bytes or str, not {type(key).__name__}.")


def _as_value(value: object) -> bytes:
    if isinstance(value, ObjectCode):
        return value._read()
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    raise TypeError(f"A cache value is bytes-like or an ObjectCode, not {type(value).__name__}.")
