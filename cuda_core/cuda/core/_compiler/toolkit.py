"""Find the compiler libraries, and the headers that belong to NVRTC."""

import atexit
import contextlib
import functools
import importlib
import os
import re
import sys
from typing import Any, NamedTuple

from cuda.core._compiler import default_cache

_VERSION_QUERIES = {
    "nvrtc": lambda api: api.nvrtcVersion()[1:],
    "nvJitLink": lambda api: api.version(),
    "nvvm": lambda api: api.version(),
}
_SEARCH_VARIABLES = ("CONDA_PREFIX", "LD_LIBRARY_PATH", "CUDA_PATH", "CUDA_HOME")

# One header from each package: the runtime, CCCL and the compiler's own.
_RUNTIME, _CCCL, _CRT = "cuda_runtime_api.h", "cuda/std/version", "crt/mma.h"
# Where headers lie above the library's folder: in a toolkit or CUDA 13 wheels, in conda, in CUDA 12 wheels, in Debian.
_LAYOUTS = ("include", "targets/*/include", "../cuda_*/include", "../include")


class Compiler(NamedTuple):
    """All that tells one compiler library from another."""

    path: str
    stamp: tuple[int, ...]
    version: tuple[int, ...]
    include_dirs: tuple[str, ...]


_known: dict[str, Compiler] = {}


def bindings(library: str) -> Any:
    """Return the cuda-bindings module of "nvrtc", "nvJitLink" or "nvvm", with the library loaded."""
    load(library)
    return importlib.import_module(f"cuda.bindings.{library.lower()}")


def identify(library: str) -> Compiler:
    """Say which library `load` would find, without the time that loading it takes if an earlier process knew."""
    if library not in _known and default_cache.is_enabled() and (entry := default_cache.get(_search_key(library))):
        path, *rest = entry[0]
        remembered = Compiler(path, *map(tuple, rest))
        if _stamp(path) == remembered.stamp and all(map(os.path.isdir, remembered.include_dirs)):
            _known.setdefault(library, remembered)
    return _known.get(library) or load(library)


@functools.cache
def load(library: str) -> Compiler:
    key = _search_key(library)
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        path = os.path.realpath(load_nvidia_dynamic_lib(library).abs_path or "")
        api = importlib.import_module(f"cuda.bindings.{library.lower()}")
        version = tuple(_VERSION_QUERIES[library](api))  # type: ignore[no-untyped-call]
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(
            f"lib{library} is not available: install this package's cu13 extra (cu12 for a CUDA 12 driver), "
            "or a CUDA toolkit with CUDA_HOME pointing to it."
        ) from error
    include_dirs = _find_headers(path, version, api) if library == "nvrtc" else ()
    compiler = _known[library] = Compiler(path, _stamp(path), version, include_dirs)
    if default_cache.is_enabled():
        default_cache.put(key, compiler)
    return compiler


def _stamp(path: str) -> tuple[int, ...]:
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_size, status.st_mtime_ns


def _search_key(library: str) -> bytes:
    """Digest whatever steers cuda-pathfinder's search. Installing a package touches its site folder."""
    places = [path for path in sys.path if path.endswith("-packages")] + ["/etc/ld.so.cache", "/usr/local"]
    variables = [os.environ.get(name, "") for name in _SEARCH_VARIABLES]
    places += [folder for value in variables for root in value.split(":") if root for folder in (root, f"{root}/lib")]
    loaded = []
    with contextlib.suppress(OSError), open("/proc/self/maps", errors="replace") as maps:
        loaded = sorted({line[line.index("/") :] for line in maps if f"/lib{library}.so" in line})
    return default_cache.make_key("search", library, sys.prefix, variables, loaded, {p: _stamp(p) for p in places})


def _find_headers(library: str, version: tuple[int, ...], api: Any) -> tuple[str, ...]:
    """Gather the three header packages, from installations of NVRTC's own version before any other."""
    from glob import escape, glob

    from cuda.pathfinder import find_nvidia_header_directory

    roots = [os.path.dirname(os.path.dirname(library))]
    with contextlib.suppress(RuntimeError):
        roots += [os.path.dirname(folder) for folder in [find_nvidia_header_directory("cudart")] if folder]
    roots += filter(None, map(os.environ.get, ("CUDA_PATH", "CUDA_HOME")))
    roots += [f"/usr/local/cuda-{version[0]}.{version[1]}", "/usr/local/cuda"]

    matching: list[str] = []
    others: list[str] = []
    for root in roots:
        folders = [os.path.realpath(path) for layout in _LAYOUTS for path in sorted(glob(f"{escape(root)}/{layout}"))]
        found = next(filter(None, map(_header_version, folders)), version if root is roots[0] else ())
        if found[:1] == version[:1]:
            (matching if found == version else others).extend(p for f in folders for p in (f, f"{f}/cccl"))

    chosen = _choose(matching)
    if None in chosen:
        chosen = _choose(_unpack_bundled_headers(api, library, version) + matching + others)
    return tuple(dict.fromkeys(filter(None, chosen)))


def _choose(folders: list[str]) -> list[str | None]:
    return [next((f for f in folders if os.path.isfile(f"{f}/{name}")), None) for name in (_RUNTIME, _CCCL, _CRT)]


def _header_version(folder: str) -> tuple[int, ...]:
    with contextlib.suppress(OSError), open(f"{folder}/{_RUNTIME}", "rb") as file:
        if match := re.search(rb"define\s+CUDART_VERSION\s+(\d+)", file.read()):
            return int(match[1]) // 1000, int(match[1]) % 1000 // 10
    return ()


def _unpack_bundled_headers(api: Any, library: str, version: tuple[int, ...]) -> list[str]:
    if version < (13, 3) or not hasattr(api, "nvrtcInstallBundledHeaders"):
        return []
    root = os.path.join(default_cache.directory(), "headers")
    if not (default_cache.is_enabled() and default_cache.private_folder(root) and os.access(root, os.W_OK)):
        import shutil
        import tempfile

        root, owner = tempfile.mkdtemp(prefix="cuda-core-headers-"), os.getpid()
        atexit.register(lambda: os.getpid() == owner and shutil.rmtree(root, ignore_errors=True))
    folder = os.path.join(root, f"{version[0]}.{version[1]}-{os.path.getsize(library)}")
    failed = api.nvrtcInstallBundledHeaders(os.fsencode(folder), 0)[0]
    return [] if failed else [folder, f"{folder}/cccl"]
