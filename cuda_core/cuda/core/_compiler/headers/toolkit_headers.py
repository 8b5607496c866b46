"""Find the CUDA headers that belong to an NVRTC library."""

import atexit
import contextlib
import fcntl
import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from glob import escape, glob
from pathlib import Path
from typing import Any

from cuda.core._cache import default_cache
from cuda.core._support.tools import SYSTEM_TOOLKIT

# One header from each package: the runtime, CCCL, the compiler's own, and the part of the runtime that NVRTC lacks.
_SAMPLES = ("cuda_fp16.h", "cuda/std/version", "crt/mma.h", "cuda_runtime.h")
# Where headers lie above the library's folder: in a toolkit or CUDA 13 wheels, in conda, in CUDA 12 wheels, in Debian.
_LAYOUTS = ("include", "targets/*/include", "../cuda_*/include", "../curand/include", "../include")


def find(library: str, version: tuple[int, ...], api: Any) -> tuple[str, ...]:
    """Gather the header packages, from installations of NVRTC's own version before any other."""
    from cuda.pathfinder import find_nvidia_header_directory

    roots = [os.path.dirname(os.path.dirname(library))]
    with contextlib.suppress(RuntimeError):
        roots += [os.path.dirname(folder) for folder in [find_nvidia_header_directory("cudart")] if folder]
    roots += filter(None, map(os.environ.get, ("CUDA_PATH", "CUDA_HOME")))
    roots += [f"{SYSTEM_TOOLKIT}-{version[0]}.{version[1]}", SYSTEM_TOOLKIT]

    matching: list[str] = []
    others: list[str] = []
    for root in roots:
        folders = [os.path.realpath(path) for layout in _LAYOUTS for path in sorted(glob(f"{escape(root)}/{layout}"))]
        found = next(filter(None, map(_header_version, folders)), version if root is roots[0] else ())
        if found[:1] == version[:1]:
            (matching if found == version else others).extend(p for f in folders for p in (f, f"{f}/cccl"))

    chosen = _choose(matching)
    if None in chosen:
        chosen = _choose(_unpack_bundled(api, library, version) + matching + others)
    # cuRAND is optional, and has a folder of its own among CUDA 12's wheels.
    chosen += _choose(matching, ["curand_kernel.h"])
    return tuple(dict.fromkeys(filter(None, chosen)))


def _choose(folders: list[str], samples: Sequence[str] = _SAMPLES) -> list[str | None]:
    """Return, for each sample header, the first folder that has it."""
    return [next((f for f in folders if os.path.isfile(f"{f}/{name}")), None) for name in samples]


def _header_version(folder: str) -> tuple[int, ...]:
    with contextlib.suppress(OSError), open(f"{folder}/cuda_runtime_api.h", "rb") as file:
        if match := re.search(rb"define\s+CUDART_VERSION\s+(\d+)", file.read()):
            return int(match[1]) // 1000, int(match[1]) % 1000 // 10
    return ()


def _unpack_bundled(api: Any, library: str, version: tuple[int, ...]) -> list[str]:
    """Unpack the headers that NVRTC 13.3 and newer carry, unless an intact copy is in the cache folder."""
    if version < (13, 3) or not hasattr(api, "nvrtcInstallBundledHeaders"):
        return []
    name = f"{version[0]}.{version[1]}-{os.path.getsize(library)}"
    root = os.path.join(default_cache.directory(), "headers")
    with contextlib.suppress(OSError):
        if default_cache.is_enabled() and default_cache.private_folder(root):
            return _unpack(api, os.path.join(root, name))
    with contextlib.suppress(OSError):
        root, owner = tempfile.mkdtemp(prefix="cuda-core-headers-"), os.getpid()
        atexit.register(lambda: shutil.rmtree(root, ignore_errors=True) if os.getpid() == owner else None)
        return _unpack(api, os.path.join(root, name))
    return []


def _unpack(api: Any, folder: str) -> list[str]:
    """Unpack NVRTC's headers into `folder`, unless the fingerprint beside it shows that they are there unchanged."""

    def fingerprint() -> bytes:
        statuses = {str(path): path.stat() for path in Path(folder).rglob("*")}
        return default_cache.make_key({path: (each.st_size, each.st_mtime_ns) for path, each in statuses.items()})

    with open(os.open(f"{folder}.fingerprint", os.O_RDWR | os.O_CREAT, 0o600), "r+b") as record:
        fcntl.flock(record, fcntl.LOCK_EX)
        if record.read(32) != fingerprint():
            shutil.rmtree(folder, ignore_errors=True)
            if api.nvrtcInstallBundledHeaders(os.fsencode(folder), 0)[0]:
                raise OSError(f"NVRTC could not unpack its headers into {folder}")
            os.pwrite(record.fileno(), fingerprint(), 0)
    return [folder, f"{folder}/cccl"]
