"""The cache that every compile uses by default. It has a level in memory and a level on disk.

An entry is a record of JSON values and a payload of bytes. A damaged entry or an unusable folder counts as a miss, and
never as an error. docs/caching.md describes the format on disk.
"""

import contextlib
import functools
import hashlib
import json
import os
import struct
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from cuda.core._cache.stores import FileStreamProgramCache, Key, RecentlyUsed, user_cache_folder, walk

Entry = tuple[Any, bytes]

_MAGIC = b"CUCACHE\0"
_VERSION = 2
# Users' own caches are keyed by `make_key` too, so their entries are lost if this changes.
_KEY_VERSION = 1
_KEY_ENCODER = json.JSONEncoder(
    sort_keys=True, check_circular=False, default=lambda data: [hashlib.sha256(data).hexdigest()]
)
_PREFIX = struct.Struct("<8sII32s")
_MEMORY_BYTES = 64 << 20
_DISK_BYTES = 512 << 20
_MAX_RECORD_BYTES = 64 << 20
_TALLY_UNIT = 1024
_SAMPLE_FILES = 512


class _Folder(FileStreamProgramCache):
    """The level on disk."""

    def __getitem__(self, key: Key) -> bytes:
        if os.path.getsize(self._path(key)) > self._limit:  # The cache never writes a file this large.
            raise KeyError(key)
        return super().__getitem__(key)

    def _make_durable(self, descriptor: int) -> None:
        """Do not wait for the disk: the checksum catches an entry that a power cut tore."""

    def _evict(self, written: int, replaced: int = 0) -> None:
        """Listing a full folder takes a second, so the processes share a tally, and list only when that is too high."""
        try:
            self._evict_by_tally(written)
        except OSError:
            super()._evict(written, replaced)

    def _evict_by_tally(self, written: int) -> None:
        with open(self._tally, "ab", buffering=0) as tally:
            used = written + (0 if tally.tell() else self._estimate_size())
            tally.write(bytes(-(-used // _TALLY_UNIT)))
            if tally.tell() * _TALLY_UNIT <= self._limit:
                return
            counted = tally.tell()
            files = sorted(self._files(), key=lambda file: file[1].st_atime_ns, reverse=True)
            size = sum(status.st_size for _, status in files)
            # Leaving an eighth free lets one listing serve many writes.
            while size * 8 > self._limit * 7 and len(files) > 1:
                path, status = files.pop()
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(path)
                size -= status.st_size
            written_meanwhile = max(os.fstat(tally.fileno()).st_size - counted, 0)
            tally.truncate(size // _TALLY_UNIT + 1 + written_meanwhile)

    def _estimate_size(self) -> int:
        """For a folder with no tally. Entries are spread evenly over its parts, so a few of those tell enough."""
        parts, sizes = os.listdir(self._entries), []
        for count, part in enumerate(parts, 1):
            sizes += [status.st_size for _, status in walk(os.path.join(self._entries, part))]
            if len(sizes) >= _SAMPLE_FILES and count < len(parts):
                return sum(sizes) * len(parts) // count * 9 // 8
        return sum(sizes)

    @property
    def _tally(self) -> str:
        """A file whose length is at least the entries' size, in `_TALLY_UNIT`. Appending to it needs no lock."""
        return os.path.join(os.path.dirname(self._entries), "tally-1")


class _Levels(NamedTuple):
    memory: RecentlyUsed[Entry]
    disk: _Folder | None  # None if the folder cannot be used or trusted.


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
    disk = _levels().disk
    sizes = [] if disk is None else [status.st_size for _, status in disk._files()]
    return len(sizes), sum(sizes)


def clear() -> None:
    for level in _levels():
        if level is not None:
            level.clear()


def private_folder(path: str) -> bool:
    """Create a folder, and say whether it is safe to load code from: only this user may be able to write to it."""
    try:
        os.makedirs(path, mode=0o700, exist_ok=True)
        status = os.stat(path)
    except OSError:
        return False
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def make_key(*parts: Any) -> bytes:
    """Return a digest of `parts`, which are JSON values and bytes."""
    return hashlib.sha256(_KEY_ENCODER.encode([_KEY_VERSION, *parts]).encode()).digest()


def get(key: bytes, is_valid: Callable[[Any], bool] = lambda record: True) -> Entry | None:
    """Return an entry's record and payload, which the caller must not change.

    `is_valid` judges a record that is read from disk, so it suits a check that is needed only once in a process.
    """
    memory, disk = _levels()
    if entry := memory.get(key):
        return entry
    with contextlib.suppress(OSError):
        if disk is not None and (data := disk.get(key)) and (entry := decode(key, data)) and is_valid(entry[0]):
            memory.put(key, entry, _size_in_memory(entry))
            return entry
    return None


def put(key: bytes, record: Any, payload: bytes = b"") -> None:
    memory, disk = _levels()
    memory.put(key, (record, payload), _size_in_memory((record, payload)))
    with contextlib.suppress(OSError):
        if disk is not None:
            disk[key] = encode(key, record, payload)


def keep_file(data: bytes) -> str | None:
    """Store bytes as a plain file among the entries, for another program to read, and return its path."""
    disk = _levels().disk if is_enabled() else None
    with contextlib.suppress(OSError):
        if disk is not None:
            disk[key := make_key("file", data)] = data
            return disk._path(key)
    return None


def encode(key: bytes, record: Any, payload: bytes) -> bytes:
    """Return an entry as it is stored on disk."""
    packed = zlib.compress(json.dumps(record).encode(), 1)
    return _PREFIX.pack(_MAGIC, _VERSION, len(packed), _checksum(key, packed + payload)) + packed + payload


def decode(key: bytes, data: bytes) -> Entry | None:
    """Read what `encode` wrote for this key. Return None if it is damaged or of another format."""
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


def _size_in_memory(entry: Entry) -> int:
    # Python's objects take about four times the room of the text that describes them.
    return len(entry[1]) + 4 * len(repr(entry[0]))


def _levels() -> _Levels:
    """Return the levels for the present settings, which a program may change at any time."""
    return _open_levels(directory(), max_size())


@functools.lru_cache(maxsize=1)
def _open_levels(root: str, limit: int) -> _Levels:
    path, disk = os.path.join(root, "programs"), None
    if private_folder(path):
        with contextlib.suppress(OSError):
            disk = _Folder(path, max_size_bytes=limit)
    return _Levels(RecentlyUsed(min(limit, _MEMORY_BYTES)), disk)


# Another thread may hold a level's lock at the moment of a fork, and the child would wait for it for ever.
os.register_at_fork(after_in_child=_open_levels.cache_clear)
