"""Precompile the toolkit's headers at the start of a source once they have been compiled twice.

A precompiled header is tied to its process's heap address, so it cannot be shared or kept.
"""

import contextlib
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence

from cuda.core._cache import default_cache
from cuda.core._compiler.backends.nvrtc_api import Run
from cuda.core._compiler.headers import pch_prefix
from cuda.core._compiler.headers.pch_prefix import Environment, Prefix

# A function that runs the compiler on a source, with some more flags.
Attempt = Callable[[str, Sequence[str]], Run]

_WORTHWHILE_S = 0.15  # A compile that is quicker than this would gain too little.
_MOST_FILES = 3  # Each takes 100 to 300 MB.
_MOST_REMEMBERED = 256
_MIN_FREE_BYTES = 2 << 30
# NVRTC warns that #line rules out precompiling, even where it follows the precompiled part.
_QUIET = ("--pch-messages=false", "--diag-suppress=20283")

# These two are keyed by `Prefix.key`, with the oldest first. Only the main thread changes them, so they need no lock.
_is_promising: OrderedDict[bytes, bool] = OrderedDict()  # Whether a prefix that has been seen is worth precompiling.
_files: OrderedDict[bytes, int] = OrderedDict()  # The descriptor of each precompiled header.

_compiling: set[int] = set()  # The threads that are inside a compile.


def compile_with(environment: Environment | None, source: str, attempt: Attempt) -> Run:
    """Compile through `attempt(source, more flags)`. Without an `environment` nothing is precompiled."""
    _compiling.add(thread := threading.get_ident())
    try:
        # NVRTC holds a process-wide lock while it works with a precompiled header, which would serialize threads.
        is_alone = len(_compiling) == 1 and thread == threading.main_thread().ident
        if environment is None or not is_alone or not default_cache.is_enabled():
            return attempt(source, ())
        return _compile_alone(environment, source, attempt)
    finally:
        _compiling.discard(thread)


def _compile_alone(environment: Environment, source: str, attempt: Attempt) -> Run:
    if not (prefix := pch_prefix.find(environment, source)):
        return attempt(source, ())
    key = prefix.key
    if _is_promising.get(key):
        # Telling NVRTC to stop precompiling here keeps the file valid when macros further down are edited.
        stop = "#include <cuda_core/end_of_headers.h>\n#pragma nv_hdrstop\n"
        marked = f"{source[: prefix.end]}{stop}#line {prefix.lines + 1}\n{source[prefix.end :]}"
        if run := _use(key, marked, attempt) if key in _files else _create(prefix, marked, attempt):
            return run
        _is_promising[key] = False
    start = time.perf_counter()
    run = attempt(source, ())
    if key not in _is_promising:
        _is_promising[key] = time.perf_counter() - start > _WORTHWHILE_S
        if len(_is_promising) > _MOST_REMEMBERED:
            _is_promising.popitem(last=False)
    return run


def _use(key: bytes, source: str, attempt: Attempt) -> Run | None:
    """Compile with a precompiled header. If NVRTC complains of it, drop it and return None."""
    _files.move_to_end(key)
    run = attempt(source, [f"--use-pch=/proc/self/fd/{_files[key]}", *_QUIET])
    if "precompiled header" not in run.log:
        return run
    os.close(_files.pop(key))
    return None


def _create(prefix: Prefix, source: str, attempt: Attempt) -> Run | None:
    """Compile, and keep a precompiled header if NVRTC makes a usable one. Return None if a plain compile is needed."""
    import shutil
    import tempfile

    with contextlib.suppress(OSError), tempfile.TemporaryDirectory(prefix="cuda-core-pch-") as folder:
        if shutil.disk_usage(folder).free < _MIN_FREE_BYTES:
            return None
        path = os.path.join(folder, "headers.pch")
        flags = [f"--create-pch={path}", *_QUIET]
        run = attempt(source, flags)
        if run.grow_pch_heap():
            _evict(0)
            run = attempt(source, flags)
        if "precompiled header" in run.log or folder in run.log:
            return None
        if run.pch_status() == "created" and not prefix.is_mentioned_in(run.log):
            _evict(_MOST_FILES - 1)
            # Only the descriptor is kept, so the file goes with the process, however that ends.
            _files[prefix.key] = os.open(path, os.O_RDONLY)
        elif not run.status:
            _is_promising[prefix.key] = False
        return run
    return None


def _evict(keep: int) -> None:
    """Close all but the `keep` most recently used precompiled headers."""
    while len(_files) > keep:
        key, descriptor = _files.popitem(last=False)
        os.close(descriptor)
        # A prefix that lost its place is not precompiled again. Otherwise sources that take turns would each pay for
        # a file that is dropped before its use. When all are dropped, because the heap grew, they may come back.
        _is_promising[key] = keep == 0


os.register_at_fork(after_in_child=_compiling.clear)
