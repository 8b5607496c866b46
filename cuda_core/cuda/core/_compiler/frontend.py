"""The work behind `Program`: choose a backend, check the request, and wrap the result."""

import dataclasses
import importlib
import os
import warnings
from collections.abc import Iterable
from typing import Any

from cuda.core._cache import default_cache, memo
from cuda.core._cache.stores import ProgramCacheResource
from cuda.core._code import source_text
from cuda.core._code.object_code import ObjectCode
from cuda.core._compiler import toolkit
from cuda.core._compiler.backends.backend import Backend
from cuda.core._compiler.flags import as_list
from cuda.core._compiler.program_options import DEFAULT_NAME, ProgramOptions
from cuda.core._driver.errors import CUDAError
from cuda.core._driver.runtime import driver_version
from cuda.core._support.options import as_options

BACKENDS = {"c++": ("nvrtc", "NvrtcBackend"), "ptx": ("assembler", "PtxBackend"), "nvvm": ("nvvm", "NvvmBackend")}
_SUFFIXES = {".ptx": "ptx", ".ll": "nvvm", ".bc": "nvvm"}
_BITCODE_MARKS = (b"BC\xc0\xde", b"\xde\xc0\x17\x0b")


def create_backend(code: Any, code_type: str, options: Any) -> Backend:
    if not isinstance(code_type, str):
        raise TypeError(f"code_type must be a str, not {type(code_type).__name__}. Pass options as options=...")
    code_type = code_type.lower()
    if code_type not in BACKENDS:
        raise RuntimeError(f'Unsupported code_type {code_type!r}: use "c++", "ptx" or "nvvm".')
    options = checked_options(options, code_type)
    if isinstance(code, str):
        code = source_text.clean(code, str(options.name))
    elif code_type != "nvvm" or not isinstance(code, bytes | bytearray):
        expected = "str or bytes" if code_type == "nvvm" else "str"
        raise TypeError(
            f"{code_type} code must be {expected}, not {type(code).__name__}. For a file use Program.from_file."
        )
    module, name = BACKENDS[code_type]
    backend: Backend = getattr(importlib.import_module(f"cuda.core._compiler.backends.{module}"), name)(code, options)
    return backend


def checked_options(given: Any, code_type: str = "c++") -> ProgramOptions:
    options = as_options(ProgramOptions, given)
    if options.extra_sources is not None and code_type != "nvvm":
        raise ValueError(f"extra_sources is for NVVM IR, not {code_type}. Use Linker to join several programs.")
    return options


def read_file(
    path: str | os.PathLike[str], code_type: str | None, options: Any
) -> tuple[str | bytes, str, ProgramOptions]:
    folder, name = os.path.split(os.fsdecode(path))
    # After a symbolic link, ".." does not undo the step before it, as `abspath` assumes.
    path = os.path.join(os.path.realpath(folder) if ".." in folder.split("/") else os.path.abspath(folder), name)
    with open(path, "rb") as file:
        data = file.read()
    code_type = code_type or _SUFFIXES.get(os.path.splitext(path)[1].lower(), "c++")
    options = dataclasses.replace(as_options(ProgramOptions, options))
    if options.name == DEFAULT_NAME:
        options.name = path
    if str(code_type).lower() == "c++" and not options.no_source_include:
        options.include_path = [*as_list(options.include_path), os.path.dirname(path)]
    return data if data.startswith(_BITCODE_MARKS) else source_text.decode(data, path), code_type, options


def as_names(name_expressions: Iterable[str | bytes] | None) -> dict[str | bytes, str]:
    """Map each name expression, as it was given, to its text."""
    items = [name_expressions] if isinstance(name_expressions, str | bytes) else list(name_expressions or ())
    for item in items:
        if not isinstance(item, str | bytes):
            raise TypeError(f"A name expression must be str or bytes, not {type(item).__name__}.")
        if "\0" in os.fsdecode(item):
            raise ValueError(f"The name expression {item!r} has a NUL character.")
    return {item: os.fsdecode(item) for item in items}


def compile_program(
    backend: Backend,
    target_type: str | None,
    name_expressions: Any,
    logs: Any,
    cache: ProgramCacheResource | None,
    memo_key: tuple[Any, ...] | None = None,
) -> ObjectCode:
    if target_type is None and backend.code_type == "nvvm":
        return _assemble(compile_program(backend, "ptx", (), logs, cache), backend.options, logs)
    target = backend.check_target("cubin" if target_type is None else target_type)
    names = as_names(name_expressions) if backend.code_type == "c++" else {}
    request = target, sorted(set(names.values()))
    if target == "ptx" and backend.code_type == "c++" and (warning := _driver_is_older()):
        warnings.warn(warning, RuntimeWarning, stacklevel=2)
        memo_key = None

    if cache is None:
        result = backend.compile(*request)
    else:
        from cuda.core._compiler.user_cache import compile_through

        result = compile_through(cache, backend, *request)

    if logs is not None and result.log.strip():
        logs.write(result.log)
    mapping = {given: source_text.encode(result.lowered[text]) for given, text in names.items()}
    made = ObjectCode._create(result.code, target, backend.options.name, mapping, result.types)
    if memo_key and result.headers is not None and default_cache.is_enabled() and backend.is_repeatable():
        memo.remember(memo_key, made, result, request)
    return made


def _assemble(code: ObjectCode, options: ProgramOptions, logs: Any) -> ObjectCode:
    shared = ProgramOptions(name=options.name, arch=options.arch, debug=options.debug, no_cache=options.no_cache)
    return compile_program(
        create_backend(source_text.from_c_string(code._read()), "ptx", shared), "cubin", (), logs, None
    )


def _driver_is_older() -> str | None:
    try:
        driver = divmod(driver_version() // 10, 100)
    except CUDAError:
        return None
    if driver >= (compiler := toolkit.identify("nvrtc").version):
        return None
    return (
        f"PTX from NVRTC {compiler[0]}.{compiler[1]} will not load in this driver (CUDA {driver[0]}.{driver[1]}). "
        'Link it, or compile to "cubin".'
    )
