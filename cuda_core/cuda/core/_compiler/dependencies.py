"""The files that a compile relied on, and whether they are still as they were."""

import hashlib
import os
import time
from collections.abc import Iterable, Sequence

MAX_FILE_BYTES = 64 << 20
# A file this fresh can change again without its timestamps moving.
_SETTLED_NS = 2_000_000_000

# A path, its size, times and inode (empty if they prove nothing), and its digest (None if nothing may be there).
Dependency = tuple[str, Sequence[int], str | None]

_verified: set[tuple[str, str | None]] = set()


def read(path: str) -> tuple[Dependency, bytes] | None:
    """Return a file's record and content, or None unless it is a plain, readable file within the limit."""
    try:
        if not os.path.isfile(path) or os.path.getsize(path) > MAX_FILE_BYTES:
            return None
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            stamp = _stamp(status) if time.time_ns() - status.st_ctime_ns > _SETTLED_NS else []
            data = file.read()
    except OSError:
        return None
    return (path, stamp, hashlib.sha256(data).hexdigest()[:32]), data


def unchanged(dependencies: Iterable[Dependency]) -> bool:
    return all(_is_unchanged(*dependency) for dependency in dependencies)


def toolkit_unchanged(dependencies: Iterable[Dependency]) -> bool:
    """Like `unchanged`, but look at each of the toolkit's many headers once in a process."""
    new = [dependency for dependency in dependencies if (dependency[0], dependency[2]) not in _verified]
    if not unchanged(new):
        return False
    _verified.update((path, digest) for path, _, digest in new)
    return True


def _is_unchanged(path: str, stamp: Sequence[int], digest: str | None) -> bool:
    try:
        if digest is None:
            return not os.access(path, os.F_OK)
        return list(stamp) == _stamp(os.stat(path)) or ((now := read(path)) is not None and now[0][2] == digest)
    except (OSError, ValueError):
        return False


def _stamp(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
