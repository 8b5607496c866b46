"""Find and identify the compiler libraries."""

import contextlib
import functools
import importlib
import os
import sys
from typing import Any, NamedTuple

from cuda.core._cache import default_cache

_SEARCH_VARIABLES = ("CONDA_PREFIX", "LD_LIBRARY_PATH", "CUDA_PATH", "CUDA_HOME")


class Compiler(NamedTuple):
    """All that tells one compiler library from another."""

    path: str
    stamp: tuple[int, ...]  # The file's size and modification time.
    version: tuple[int, ...]
    include_dirs: tuple[str, ...]


_known: dict[str, Compiler] = {}  # By library name, the compilers that this process has identified or loaded.


def bindings(library: str) -> Any:
    """Return the cuda-bindings module of "nvrtc", "nvJitLink" or "nvvm", with the library loaded."""
    load(library)
    return importlib.import_module(f"cuda.bindings.{library.lower()}")


def identify(library: str) -> Compiler:
    """Say which library `load` would find.

    Loading a compiler is slow and a hit in the cache does not need it, so this trusts what an earlier process found
    in the same environment, as long as the library's file is unchanged.
    """
    if library in _known:
        return _known[library]
    if default_cache.is_enabled() and (entry := default_cache.get(_search_key(library))):
        path, *rest = entry[0]
        remembered = Compiler(path, *map(tuple, rest))
        if _stamp(path) == remembered.stamp and all(map(os.path.isdir, remembered.include_dirs)):
            _known.setdefault(library, remembered)
    return _known.get(library) or load(library)


def load(library: str) -> Compiler:
    """Load a compiler's library, or raise `RuntimeError` with what to install."""
    # Headers may have been unpacked into the cache folder, which the user is free to delete.
    if not all(map(os.path.isdir, _load(library).include_dirs)):
        _load.cache_clear()
    return _load(library)


@functools.cache
def _load(library: str) -> Compiler:
    from cuda.core._compiler.headers import toolkit_headers

    key = _search_key(library)
    try:
        path = os.path.realpath(_open(library))
        api = importlib.import_module(f"cuda.bindings.{library.lower()}")
        version = tuple(api.nvrtcVersion()[1:] if library == "nvrtc" else api.version())
    except (ImportError, RuntimeError) as error:
        raise _not_available(library) from error
    include_dirs = toolkit_headers.find(path, version, api) if library == "nvrtc" else ()
    compiler = _known[library] = Compiler(path, _stamp(path), version, include_dirs)
    if default_cache.is_enabled():
        default_cache.put(key, compiler)
    return compiler


def open_library(library: str) -> Any:
    """Return a library through ctypes, for one that not every version of cuda-bindings covers."""
    import ctypes

    try:
        return ctypes.CDLL(_open(library))
    except (OSError, RuntimeError) as error:
        raise _not_available(library) from error


def device_runtime() -> str:
    """Return the path of the static library that kernels need in order to launch kernels."""
    roots = [os.path.dirname(folder) for folder in identify("nvrtc").include_dirs]
    paths = (f"{root}/{folder}/libcudadevrt.a" for root in roots for folder in ("lib", "lib64", "lib/x86_64-linux-gnu"))
    if (path := next(filter(os.path.isfile, paths), None)) is None:
        raise RuntimeError(
            "libcudadevrt.a was not found: upgrade the nvidia-cuda-runtime wheel, or use a CUDA toolkit."
        )
    return path


def _not_available(library: str) -> RuntimeError:
    return RuntimeError(
        f"lib{library} is not available: install this package's cu13 extra (cu12 for a CUDA 12 driver), "
        "or a CUDA toolkit with CUDA_HOME pointing to it."
    )


def _open(library: str) -> str:
    import ctypes

    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    from cuda.core._support.tools import SYSTEM_TOOLKIT

    try:
        return str(load_nvidia_dynamic_lib(library).abs_path)
    except DynamicLibNotFoundError:
        # cuda-pathfinder passes over a toolkit that no variable or loader path names, but accepts what is loaded.
        for folder in ("lib64", "nvvm/lib64"):
            with contextlib.suppress(OSError):
                ctypes.CDLL(f"{SYSTEM_TOOLKIT}/{folder}/lib{library}.so")
        return str(load_nvidia_dynamic_lib(library).abs_path)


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
