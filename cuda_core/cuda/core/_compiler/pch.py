"""Precompile a source's leading headers once they have been compiled twice.

A precompiled header is tied to its process's heap address, so it cannot be shared or kept.
"""

import contextlib
import os
import re
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from cuda.core._compiler import default_cache, source_text
from cuda.core._compiler.nvrtc_api import Run

Attempt = Callable[[str, Sequence[str]], Run]

_WORTHWHILE_S = 0.15
_MOST_FILES = 3  # Each takes 100 to 300 MB.
_MOST_REMEMBERED = 256
_MIN_FREE_BYTES = 2 << 30
# NVRTC warns that #line rules out precompiling, even where it follows the precompiled part.
_QUIET = ("--pch-messages=false", "--diag-suppress=20283")
_DIRECTIVE = re.compile(r"\s*+#[ \t]*+(\w*+)(?:\\\n|.)*+\n")

# Only the main thread changes these two.
_is_promising: OrderedDict[bytes, bool] = OrderedDict()
_files: OrderedDict[bytes, int] = OrderedDict()
_compiling: set[int] = set()


def compile_with(context: Any, source: str, attempt: Attempt) -> Run:
    """Compile through `attempt(source, more flags)`. `context` is all else that the headers depend on, or None."""
    _compiling.add(thread := threading.get_ident())
    try:
        # NVRTC holds a process-wide lock while it works with a precompiled header, which would serialize threads.
        is_alone = len(_compiling) == 1 and thread == threading.main_thread().ident
        if context is None or not is_alone or not default_cache.is_enabled():
            return attempt(source, ())
        return _compile_alone(context, source, attempt)
    finally:
        _compiling.discard(thread)


def _compile_alone(context: Any, source: str, attempt: Attempt) -> Run:
    code = source_text.without_comments(source)
    end = _end_of_includes(code)
    if not end:
        return attempt(source, ())
    key = default_cache.make_key(context, [line.strip() for line in code[:end].splitlines() if line.strip()])
    if _is_promising.get(key):
        # Stopping here keeps the file valid when macros further down are edited.
        next_line = source.count("\n", 0, end) + 1
        marked = f"{source[:end]}#pragma nv_hdrstop\n#line {next_line}\n{source[end:]}"
        if run := (_use if key in _files else _create)(key, marked, attempt):
            return run
        _is_promising[key] = False
    start = time.perf_counter()
    run = attempt(source, ())
    if key not in _is_promising and not run.status:
        # Warnings from a header would go unreported once it is precompiled.
        headers_warn = len(set(re.findall(r"^(.*)\(\d+\): warning", run.log, re.MULTILINE))) > 1
        _is_promising[key] = time.perf_counter() - start > _WORTHWHILE_S and not headers_warn
        if len(_is_promising) > _MOST_REMEMBERED:
            _is_promising.popitem(last=False)
    return run


def _end_of_includes(code: str) -> int:
    """Return the offset after the last unconditional #include that only directives precede."""
    position = end = depth = 0
    while (directive := _DIRECTIVE.match(code, position)) and directive[1] not in ("line", ""):
        position = directive.end()
        depth += directive[1].startswith("if") - (directive[1] == "endif")
        if depth == 0 and directive[1] == "include":
            end = position
    return end


def _use(key: bytes, source: str, attempt: Attempt) -> Run | None:
    _files.move_to_end(key)
    run = attempt(source, [f"--use-pch=/proc/self/fd/{_files[key]}", *_QUIET])
    if "precompiled header" not in run.log:
        return run
    os.close(_files.pop(key))
    return None


def _create(key: bytes, source: str, attempt: Attempt) -> Run | None:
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
        if run.pch_status() == "created":
            _evict(_MOST_FILES - 1)
            # Only the descriptor is kept, so the file goes with the process, however that ends.
            _files[key] = os.open(path, os.O_RDONLY)
        elif not run.status:
            _is_promising[key] = False
        return run
    return None


def _evict(keep: int) -> None:
    while len(_files) > keep:
        key, descriptor = _files.popitem(last=False)
        os.close(descriptor)
        # Sources that take turns would otherwise each pay for a file that is dropped before its use.
        _is_promising[key] = keep == 0


os.register_at_fork(after_in_child=_compiling.clear)
