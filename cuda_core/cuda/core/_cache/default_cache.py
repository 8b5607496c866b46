"""The cache that every compile uses unasked. Whatever goes wrong here reads as a miss.

The entry format is described in docs/caching.md.
"""

import contextlib
import functools
import hashlib
import json
import os
import struct
import zlib
from typing import Any

from cuda.core._cache import memo
from cuda.core._cache.stores import FileStreamProgramCache, InMemoryProgramCache, Key, user_cache_folder

_MAGIC = b"CUCACHE\0"
_VERSION = 2
# Users' own caches are keyed by `make_key` too, so their entries are lost if this changes.
_KEY_VERSION = 1
_PREFIX = struct.Struct("<8sII32s")
_MEMORY_BYTES = 32 << 20
_DISK_BYTES = 512 << 20
_MAX_RECORD_BYTES = 64 << 20


class _Folder(FileStreamProgramCache):
    def __getitem__(self, key: Key) -> bytes:
        if os.path.getsize(self._path(key)) > self._limit:  # We never wrote it, so do not read it into memory.
            raise KeyError(key)
        return super().__getitem__(key)

    def _make_durable(self, descriptor: int) -> None:
        """Do not wait for the disk: the checksum catches an entry that a power cut tore."""


def is_enabled() -> bool:
    return os.environ.get("CUDA_CORE_CACHE", "").strip().lower() not in ("0", "false", "no", "off")


def directory() -> str:
    return os.path.abspath(os.path.expanduser(os.environ.get("CUDA_CORE_CACHE_DIR") or user_cache_folder("cuda-core")))


def max_size() -> int:
    setting = os.environ.get("CUDA_CORE_CACHE_MAX_BYTES", "").strip()
    if setting and not (setting.isdecimal() and int(setting)):
        raise ValueError(f"CUDA_CORE_CACHE_MAX_BYTES must be a positive number of bytes, not {setting!r}.")
    return int(setting or _DISK_BYTES)


def usage() -> tuple[int, int]:
    """Return the number of entries on disk and their bytes."""
    disk = _stores(directory(), max_size())[1]
    sizes = [] if disk is None else [status.st_size for _, status in disk._files()]
    return len(sizes), sum(sizes)


def clear() -> None:
    memo.clear()
    for store in _stores(directory(), max_size()):
        if store is not None:
            store.clear()


def private_folder(path: str) -> bool:
    """Create a folder, and say whether no other user can plant code in it."""
    try:
        os.makedirs(path, mode=0o700, exist_ok=True)
        status = os.stat(path)
    except OSError:
        return False
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def make_key(*parts: Any) -> bytes:
    """Digest JSON values and bytes."""
    text = json.dumps([_KEY_VERSION, *parts], sort_keys=True, default=lambda data: [hashlib.sha256(data).hexdigest()])
    return hashlib.sha256(text.encode()).digest()


def get(key: bytes) -> tuple[Any, bytes] | None:
    """Return an entry's record and payload."""
    memory, disk = _stores(directory(), max_size())
    if data := memory.get(key):
        return decode(key, data)
    with contextlib.suppress(OSError):
        if disk is not None and (data := disk.get(key)) and (entry := decode(key, data)):
            memory[key] = data
            return entry
    return None


def put(key: bytes, record: Any, payload: bytes = b"") -> None:
    memory, disk = _stores(directory(), max_size())
    memory[key] = data = encode(key, record, payload)
    with contextlib.suppress(OSError):
        if disk is not None:
            disk[key] = data


def keep_file(data: bytes) -> str | None:
    """Store bytes as a plain file among the entries, for another program to read, and return its path."""
    disk = _stores(directory(), max_size())[1] if is_enabled() else None
    with contextlib.suppress(OSError):
        if disk is not None:
            disk[key := make_key("file", data)] = data
            return disk._path(key)
    return None


def encode(key: bytes, record: Any, payload: bytes) -> bytes:
    packed = zlib.compress(json.dumps(record).encode(), 1)
    return _PREFIX.pack(_MAGIC, _VERSION, len(packed), _checksum(key, packed + payload)) + packed + payload


def decode(key: bytes, data: bytes) -> tuple[Any, bytes] | None:
    try:
        magic, version, size, checksum = _PREFIX.unpack_from(data)
        body = data[_PREFIX.size :]
        if (magic, version, checksum) != (_MAGIC, _VERSION, _checksum(key, body)):
            return None
        inflater = zlib.decompressobj()
        record = json.loads(inflater.decompress(body[:size], _MAX_RECORD_BYTES))
    except (struct.error, zlib.error, ValueError, RecursionError):
        return None
    return (record, body[size:]) if inflater.eof and not inflater.unused_data and size <= len(body) else None


def _checksum(key: bytes, body: bytes) -> bytes:
    # Covering the key as well rejects an entry that was copied to another's name.
    return hashlib.sha256(key + body).digest()


@functools.lru_cache(maxsize=1)
def _stores(root: str, limit: int) -> tuple[InMemoryProgramCache, _Folder | None]:
    path, disk = os.path.join(root, "programs"), None
    if private_folder(path):
        with contextlib.suppress(OSError):
            disk = _Folder(path, max_size_bytes=limit)
    return InMemoryProgramCache(max_size_bytes=min(limit, _MEMORY_BYTES)), disk


# Another thread may hold a store's lock at the moment of a fork.
os.register_at_fork(after_in_child=_stores.cache_clear)
