"""Caches that the user manages: their keys, and compiling through one."""

import functools
import os
from collections.abc import Sequence

from cuda.core._cache import default_cache
from cuda.core._cache.stores import ProgramCacheResource
from cuda.core._code import images, kernel_facts, type_record
from cuda.core._code.object_code import LOADABLE_TYPES
from cuda.core._compiler import toolkit
from cuda.core._compiler.backends.backend import Backend, Result
from cuda.core._compiler.backends.languages import backend_class, create_backend
from cuda.core._compiler.program_options import ProgramOptions
from cuda.core._driver.runtime import driver_version


def make_program_cache_key(
    *,
    code: str | bytes,
    code_type: str,
    options: ProgramOptions,
    target_type: str,
    name_expressions: Sequence[str | bytes | bytearray] = (),
    extra_digest: bytes | None = None,
) -> bytes:
    """Return 32 bytes that identify a compile: its source, options, target, name expressions and compiler.

    Args:
        code: The source, as for `Program`.
        code_type: "c++", "ptx" or "nvvm".
        options: The program's options.
        target_type: The target, as for `Program.compile`.
        name_expressions: The template instances. Their order does not matter.
        extra_digest: A digest of the files that the compiler will read, since the key does not see files.

    Raises:
        ValueError: The options write files (`create_pch`, `time`, `fdevice_time_trace`), which a hit would skip. Or
            they read files (`include_path`, `pre_include`, `pch`, `use_pch`, `pch_dir`, `use_libdevice`, or a `name`
            with a folder) and there is no `extra_digest`.

    Example:
        >>> from cuda.core.utils import InMemoryProgramCache, make_program_cache_key
        >>> source, options, cache = "__global__ void k() {}", ProgramOptions(arch="sm_90"), InMemoryProgramCache()
        >>> code = Program(source, options=options).compile("cubin", cache=cache)
        >>> key = make_program_cache_key(code=source, code_type="c++", options=options, target_type="cubin")
        >>> cache[key] == code.code
        True
    """
    if backend_class(str(code_type).lower()) is None:
        raise ValueError(f'code_type must be "c++", "ptx" or "nvvm", not {code_type!r}.')
    backend = create_backend(code, code_type, options)
    target = backend.check_target(target_type)
    names = backend.check_names(name_expressions)
    _check_options(backend, has_digest=extra_digest is not None)
    return _key(backend, target, sorted(map(repr, names)), extra_digest)


def compile_through(cache: ProgramCacheResource, backend: Backend, target: str, names: Sequence[str]) -> Result:
    """Do the work of `compile(cache=...)`. A source that includes files that cannot be tracked is not stored."""
    if not isinstance(cache, ProgramCacheResource):
        raise TypeError(f"cache must be a ProgramCacheResource, not {type(cache).__name__}. For none, set no_cache.")
    if names:
        raise ValueError(
            "cache= stores bare code and would lose the symbols of name_expressions. "
            "Leave cache= out: the default cache keeps them."
        )
    _check_options(backend, has_digest=False)
    # Even without options, a source can include a file from the working folder or by its full path.
    headers = backend.user_headers()
    if headers is None:
        return backend.compile(target, ())
    files = sorted((path, digest) for path, _, digest in headers if digest)
    key = _key(backend, target, [], default_cache.make_key(files) if files else None)
    # LTO IR has no room for its kernels' types, so they are an entry of their own.
    types_key = default_cache.make_key("types", key) if (backend.code_type, target) == ("c++", "ltoir") else None
    code = cache.get(key)
    if code is not None and backend.code_type == "c++" and _lacks_types(bytes(code), target):
        code = None
    if code is not None and types_key is None:
        return Result(code, "")
    if code is not None and types_key and (types := cache.get(types_key)) is not None:
        return Result(code, "", bytes(types).decode("latin-1"))
    result = backend.compile(target, ())
    if code is None:
        cache[key] = code = result.code
    if types_key:
        cache[types_key] = result.types.encode()
    return result._replace(code=code)


@functools.lru_cache(maxsize=16)
def _lacks_types(code: bytes, target: str) -> bool:
    """Whether this is code whose launches could not be checked. It is compiled again, and the entry replaced."""
    try:
        facts = kernel_facts.read(images.prepare(code, target)) if target in LOADABLE_TYPES else {}
    except ValueError:
        return False
    return bool(facts) and not type_record.extract(code)


def _check_options(backend: Backend, *, has_digest: bool) -> None:
    options = backend.options
    if writers := [name for name in backend.options_that_write if getattr(options, name)]:
        raise ValueError(
            f"A compile with {', '.join(writers)} has the side effect of writing a file, which a hit would skip."
        )
    readers = [name for name in backend.options_that_read if getattr(options, name)]
    if backend.code_type == "c++" and "/" in os.fsdecode(options.name or "") and not options.no_source_include:
        readers.append("a name with a directory")
    if readers and not has_digest:
        raise ValueError(
            f"With {', '.join(readers)} the compiler reads files that the key does not cover. Pass their digest to "
            "make_program_cache_key as extra_digest, or leave cache= out: the default cache tracks them."
        )


def _key(backend: Backend, target: str, names: list[str], extra_digest: bytes | None) -> bytes:
    if backend.library is None:
        compiler: object = driver_version()
    else:
        # No path or time, so that the key holds on other machines. The size tells patch releases apart.
        found = toolkit.identify(backend.library)
        compiler = found.version, found.stamp[:1]
    return default_cache.make_key(
        "user", backend.library, compiler, backend.describe(target, names, None), extra_digest
    )
