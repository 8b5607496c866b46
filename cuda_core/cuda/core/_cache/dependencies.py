"""The files that a compile relied on, and whether they are still as they were.

A path is recorded as the compiler spells it, so a check follows today's working folder and symbolic links.
"""

import hashlib
import os
import stat
import time
from collections.abc import Iterable, Sequence

MAX_FILE_BYTES = 64 << 20
# File times are coarse, so a file that changed within this time could change again and keep the same times.
_SETTLED_NS = 2_000_000_000

# A dependency has three parts:
# - The path.
# - A stamp: the file's size, times and inode. A file with the same stamp need not be read again. It is empty if the
#   file was too fresh for that to be safe.
# - What must be at the path: a file with this digest, a FOLDER, nothing (None), or the SAME_AS another path.
Dependency = tuple[str, Sequence[int], str | None]
FOLDER = "/"
SAME_AS = "="

_verified: set[tuple[str, str | None]] = set()  # The paths and digests that `toolkit_unchanged` has checked.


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
    """Whether each path still leads to what it did.

    Two paths that led to separate files must still do so, because `#pragma once` would skip the second otherwise.
    """
    files: set[tuple[int, int]] = set()
    try:
        for path, stamp, digest in dependencies:
            if digest is None:
                holds = not os.access(path, os.F_OK)
            elif digest == FOLDER:
                holds = stat.S_ISDIR(os.stat(path).st_mode)
            elif digest.startswith(SAME_AS):
                holds = os.path.samefile(path, digest.removeprefix(SAME_AS))
            else:
                status = os.stat(path)
                holds = list(stamp) == _stamp(status) or ((now := read(path)) is not None and now[0][2] == digest)
                holds &= (status.st_dev, status.st_ino) not in files
                files.add((status.st_dev, status.st_ino))
            if not holds:
                return False
    except (OSError, ValueError):
        return False
    return True


def toolkit_unchanged(dependencies: Iterable[Dependency]) -> bool:
    """Like `unchanged`, but check each header only once in a process. The toolkit has many, and they rarely change."""
    new = [dependency for dependency in dependencies if (dependency[0], dependency[2]) not in _verified]
    if not all(unchanged([dependency]) for dependency in new):
        return False
    _verified.update((path, digest) for path, _, digest in new)
    return True


def _stamp(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
