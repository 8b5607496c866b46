"""This process's finished C++ compiles, under the very arguments that asked for them.

It spares a repeated compile the default cache's work: spelling out flags, digesting them, and unpacking an entry.
"""

cimport cython

from cuda.core._code.object_code cimport CodeFields

import os

from cuda.core._support.lazy import LazyModule

_dependencies = LazyModule("cuda.core._cache.dependencies")
_options = LazyModule("cuda.core._compiler.program_options")

cdef enum:
    MAX_BYTES = 32 << 20
    ENTRY_BYTES = 4096  # Allowed for the rest of an entry.

cdef dict memos = {}
cdef size_t total_bytes = 0


@cython.final
cdef class Memo:
    """A finished compile."""


cdef tuple key_of(str source, options, target_type, name_expressions):
    """None if an argument is of a type whose equal values might not compile alike. A str stands for an `arch` alone."""
    # A compile is recalled only under the cache's settings that it was made with.
    setting = os.environ.get
    cdef list key = [
        source, setting("CUDA_CORE_CACHE"), setting("CUDA_CORE_CACHE_DIR"), setting("CUDA_CORE_CACHE_MAX_BYTES")
    ]
    if type(options) is str:
        options = {"arch": options}
    elif type(options) is not dict:
        if type(options) is not _options.ProgramOptions:  # A subclass may keep its values elsewhere.
            return None
        options = options.__dict__
    for name, value in (<dict>options).items():
        if value is not None and not (spell(name, key) and spell(value, key)):
            return None
    return tuple(key) if spell(target_type, key) and spell(name_expressions, key) else None


cdef bint spell(value, list key, int levels=3) except -1:
    """Append a snapshot of `value`, with types, because 1 equals True."""
    kind = type(value)
    if kind is str or value is None:
        key.append(value)
    elif kind is list or kind is tuple or kind is dict:
        key += (kind, len(value))
        for item in value.items() if kind is dict else value:
            if not levels or not spell(item, key, levels - 1):
                return False
    elif isinstance(value, (str, bytes, int)):
        key += (kind, value)
    elif isinstance(value, os.PathLike):
        key += (kind, os.fspath(value))
    else:
        return False
    return True


cdef Memo recall(tuple key):
    """None unless the user's headers are as they were, and no new file shadows any header."""
    cdef Memo memo = memos.get(key)
    return memo if memo is not None and (not memo.headers or _dependencies.unchanged(memo.headers)) else None


def remember(key: tuple[Any, ...], code: ObjectCode, result: Result, request: tuple[str, list[str]]) -> None:
    """Keep a compile's outcome under what `key_of` gave before it began."""
    global total_bytes
    cdef Memo memo = Memo.__new__(Memo)
    memo.code = (<CodeFields?>code).twin()
    memo.headers, memo.log, memo.request = result.headers, result.log, request
    size = ENTRY_BYTES + len(result.code) + len(result.log) + sum([len(part) for part in key if type(part) is str])
    size += 512 * len(result.headers)
    if total_bytes + size > MAX_BYTES:
        clear()
    if size <= MAX_BYTES:
        memos[key] = memo
        total_bytes += size


def clear() -> None:
    """Forget all compiles."""
    global total_bytes
    memos.clear()
    total_bytes = 0
