"""One file with code for several architectures."""

import contextlib
import ctypes
import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from cuda.core._code import images
from cuda.core._compiler import toolkit
from cuda.core._compiler.backends.backend import Backend, Result
from cuda.core._compiler.flags import DeviceArch
from cuda.core._support.values import as_list

_ARCH = re.compile(r"(sm|compute)_(\d+)([af]?)")
_PTX_ARCH = re.compile(rb"^\.target sm_(\d+[af]?)", re.MULTILINE)
_NEEDS_RUNTIME = re.compile(rb"^\.extern \.func\s+(?:\([^()]*\)\s*)?(?:__cudaCDP|cuda[A-Z])", re.MULTILINE)


def build(backend: Backend, names: Sequence[str]) -> Result:
    """A cubin for each "sm_" in `arch` and PTX for each "compute_". If none is PTX, the newest also gives that."""
    options = backend.options
    arches = list(dict.fromkeys(as_list(options.arch)))
    if not arches or not all(isinstance(arch, str) and _ARCH.fullmatch(arch) for arch in arches):
        raise ValueError(f'A fatbin needs a list of architectures such as ["sm_80", "sm_90"], not {arches!r}.')
    if options.link_time_optimization:
        raise ValueError('A fatbin holds finished code: leave out link_time_optimization, or compile to "ltoir".')
    parts: dict[str, Result] = {}
    for arch in arches:
        part = _compile(backend, arch, names)
        if _lacks_runtime(backend, arch, part):
            raise ValueError(f"The driver cannot load PTX whose kernels launch kernels: replace {arch} with an sm_.")
        # Where nobody chose the architecture, the compiler may have taken another.
        parts[_arch_of(part.code, arch) if isinstance(arch, DeviceArch) else arch] = part
    # Instructions that are one GPU's own cannot run on a later one.
    if all(arch.startswith("sm_") for arch in parts) and (portable := [int(a[3:]) for a in parts if a[3:].isdigit()]):
        arch = f"compute_{max(portable)}"
        if not _lacks_runtime(backend, arch, part := _compile(backend, arch, names)):
            parts[arch] = part
    first = next(iter(parts.values()))
    if differing := [name for name in names for part in parts.values() if part.lowered[name] != first.lowered[name]]:
        raise ValueError(f"{differing[0]} has another symbol for each architecture. Give it external linkage.")
    log = "".join(dict.fromkeys(part.log for part in parts.values()))
    return Result(_pack({arch: part.code for arch, part in parts.items()}), log, lowered=first.lowered)


def _compile(backend: Backend, arch: str, names: Sequence[str]) -> Result:
    one = type(backend)(backend.code, dataclasses.replace(backend.options, arch=arch))
    return one.compile("cubin" if arch.startswith("sm_") else "ptx", names)


def _lacks_runtime(backend: Backend, arch: str, part: Result) -> bool:
    """Whether a part is PTX that calls the device runtime, and that the user is not going to link."""
    is_ptx = arch.startswith("compute_")
    return is_ptx and not backend.options.relocatable_device_code and bool(_NEEDS_RUNTIME.search(part.code))


def _arch_of(code: bytes, asked: str) -> str:
    if images.is_cubin(code):
        return images.cubin_arch(code) or asked
    return f"compute_{found[1].decode()}" if (found := _PTX_ARCH.search(code)) else asked


def _pack(codes: dict[str, bytes]) -> bytes:
    """It is not compressed, so that the kernels' types can be read from it."""
    library, handle, size = toolkit.open_library("nvfatbin"), ctypes.c_void_p(), ctypes.c_size_t()
    library.nvFatbinGetErrorString.restype = ctypes.c_char_p

    def call(name: str, *arguments: Any) -> None:
        if status := getattr(library, f"nvFatbin{name}")(*arguments):
            raise RuntimeError(f"nvFatbin{name} failed: {library.nvFatbinGetErrorString(status).decode()}")

    with contextlib.ExitStack() as stack:
        call("Create", ctypes.byref(handle), (ctypes.c_char_p * 1)(b"-compress=false"), ctypes.c_size_t(1))
        stack.callback(library.nvFatbinDestroy, ctypes.byref(handle))
        for arch, code in codes.items():
            kind, _, number = arch.partition("_")
            arguments = handle, code, ctypes.c_size_t(len(code)), number.encode(), b"code"
            call("AddCubin", *arguments) if kind == "sm" else call("AddPTX", *arguments, b"")
        call("Size", handle, ctypes.byref(size))
        call("Get", handle, packed := ctypes.create_string_buffer(size.value))
    return packed.raw
