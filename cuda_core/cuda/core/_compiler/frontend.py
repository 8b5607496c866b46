"""The work behind `Program`: read a file, check a request, have a backend compile it, and wrap the result."""

import dataclasses
import os
import re
import warnings
from typing import Any

from cuda.core._cache.stores import ProgramCacheResource
from cuda.core._code import object_code, source_text
from cuda.core._code.object_code import ObjectCode
from cuda.core._compiler import toolkit
from cuda.core._compiler.backends.backend import Backend, Result
from cuda.core._compiler.backends.languages import SUFFIXES, create_backend
from cuda.core._compiler.flags import DeviceArch
from cuda.core._compiler.program_options import DEFAULT_NAME, ProgramOptions, as_program_options, spelt_macros
from cuda.core._driver.errors import CUDAError, detached
from cuda.core._driver.runtime import driver_version
from cuda.core._support.lazy import LazyModule
from cuda.core._support.values import as_list, given

Request = tuple[Backend, list[str]]  # A program, and the name expressions for its cubin.

_user_cache = LazyModule("cuda.core._compiler.user_cache")
_REDEFINED = re.compile(r'redefinition of macro "(\w+)"|["\'‘](\w+)["\'’] (?:macro )?redefined')  # noqa: RUF001
_BITCODE_MARKS = (b"BC\xc0\xde", b"\xde\xc0\x17\x0b")


def read_file(
    path: str | os.PathLike[str], code_type: str | None, options: Any
) -> tuple[str | bytes, str, ProgramOptions]:
    """Return the arguments of `Program` for a file."""
    folder, name = os.path.split(os.fsdecode(path))
    # After a symbolic link, ".." does not undo the step before it, as `abspath` assumes.
    path = os.path.join(os.path.realpath(folder) if ".." in folder.split("/") else os.path.abspath(folder), name)
    with open(path, "rb") as file:
        data = file.read()
    code_type = code_type or SUFFIXES.get(os.path.splitext(path)[1].lower(), "c++")
    options = dataclasses.replace(as_program_options(options))
    if options.name == DEFAULT_NAME:
        options.name = path
    if str(code_type).lower() == "c++" and not options.no_source_include:
        options.include_path = [*as_list(options.include_path), os.path.dirname(path)]
    return data if data.startswith(_BITCODE_MARKS) else source_text.decode(data, path), code_type, options


def compile_program(
    backend: Backend,
    target_type: str | None,
    name_expressions: Any,
    logs: Any,
    cache: ProgramCacheResource | None,
) -> ObjectCode:
    is_fatbin = isinstance(backend.options.arch, list | tuple) if target_type is None else target_type == "fatbin"
    if is_fatbin and backend.code_type == "c++":
        return _fatbin(backend, name_expressions, logs, cache)
    if target_type is None and backend.code_type == "nvvm":
        return _assemble(compile_program(backend, "ptx", (), logs, cache), backend.options, logs)
    target = backend.check_target("cubin" if target_type is None else target_type)
    names = backend.check_names(name_expressions)
    request = target, sorted(set(names.values()))
    if target == "ptx" and backend.code_type == "c++" and (warning := _driver_is_older()):
        warnings.warn(warning, RuntimeWarning, stacklevel=3)

    result = backend.compile(*request) if cache is None else _user_cache.compile_through(cache, backend, *request)

    # For a GPU that is newer than the compiler, the driver has to finish the work.
    is_ptx = target == "cubin" and result.code.startswith(b"//")
    return _wrap(backend, result, "ptx" if is_ptx else target, names, logs)


def _fatbin(backend: Backend, name_expressions: Any, logs: Any, cache: ProgramCacheResource | None) -> ObjectCode:
    from cuda.core._compiler import fatbins

    if cache is not None:
        raise ValueError("cache= does not hold fatbins. Leave it out: the default cache keeps each of their parts.")
    names = backend.check_names(name_expressions)
    return _wrap(backend, fatbins.build(backend, sorted(set(names.values()))), "fatbin", names, logs)


def _wrap(backend: Backend, result: Result, target: str, names: dict[str | bytes, str], logs: Any) -> ObjectCode:
    if logs is not None and result.log.strip():
        logs.write(result.log)
    elif backend.options.define_macro and (macros := _overridden_macros(backend.options, result.log)):
        message = f"The source defines {macros} again, which overrides define_macro. Put its own inside #ifndef."
        warnings.warn(message, stacklevel=4)
    mapping = {given: source_text.encode(result.lowered[text]) for given, text in names.items()}
    return object_code.create(result.code, target, backend.options.name, mapping, result.types)


def _overridden_macros(options: ProgramOptions, log: str) -> str:
    redefined = {"".join(found) for found in _REDEFINED.findall(log)}
    names = (re.split(r"[=(]", macro)[0].strip() for macro in spelt_macros(options.define_macro))
    return ", ".join(name for name in names if name in redefined)


def code_or_error(request: Request) -> ObjectCode | Exception:
    try:
        return compile_program(request[0], None, request[1], None, None)
    except CUDAError as error:
        return detached(error)


def is_cached(request: Request) -> bool:
    return isinstance(request[0].options.arch, str) and request[0].cached("cubin", request[1]) is not None


def portable(backend: Backend) -> tuple[Any, str, dict[str, Any]]:
    """Return the arguments for the same `Program` on another machine. An `arch` that nobody chose is None."""
    options = {field.name: value for field, value in given(backend.options)}
    return (
        backend.code,
        backend.code_type,
        options | ({"arch": None} if isinstance(options["arch"], DeviceArch) else {}),
    )


def from_portable(code: Any, code_type: str, options: dict[str, Any]) -> Backend:
    """It does not start CUDA, as a worker may yet have to choose its GPU or to fork."""
    return create_backend(code, code_type, options | {"arch": options["arch"] or DeviceArch()})


def _assemble(code: ObjectCode, options: ProgramOptions, logs: Any) -> ObjectCode:
    """Turn the PTX from NVVM, which cannot make a cubin itself, into one."""
    shared = ProgramOptions(name=options.name, arch=options.arch, debug=options.debug, no_cache=options.no_cache)
    return compile_program(
        create_backend(source_text.from_c_string(code._read()), "ptx", shared), "cubin", (), logs, None
    )


def _driver_is_older() -> str | None:
    """Return a warning if the driver is too old to load the PTX that NVRTC makes."""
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
