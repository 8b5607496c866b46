"""One file with code for several architectures."""

import contextlib
import ctypes
import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from cuda.core._compiler import toolkit
from cuda.core._compiler.backends.backend import Backend, Result
from cuda.core._compiler.flags import as_list

_ARCH = re.compile(r"(sm|compute)_(\d+)([af]?)")


def build(backend: Backend, names: Sequence[str]) -> Result:
    """A cubin for each "sm_" in `arch` and PTX for each "compute_". If none is PTX, the newest also gives that."""
    arches = list(dict.fromkeys(as_list(backend.options.arch)))
    parsed = [_ARCH.fullmatch(arch) if isinstance(arch, str) else None for arch in arches]
    if not arches or not all(parsed):
        raise ValueError(f'A fatbin needs a list of architectures such as ["sm_80", "sm_90"], not {arches!r}.')
    # Instructions that are one GPU's own cannot run on a later one.
    if portable := [int(found[2]) for found in parsed if found and not found[3]]:
        arches += [f"compute_{max(portable)}"] * all(arch.startswith("sm_") for arch in arches)
    parts = {}
    for arch in arches:
        one = type(backend)(backend.code, dataclasses.replace(backend.options, arch=arch))
        parts[arch] = one.compile("cubin" if arch.startswith("sm_") else "ptx", names)
    first = parts[arches[0]]
    if differing := [name for name in names for part in parts.values() if part.lowered[name] != first.lowered[name]]:
        raise ValueError(f"{differing[0]} has another symbol for each architecture. Give it external linkage.")
    log = "".join(dict.fromkeys(part.log for part in parts.values()))
    return Result(_pack({arch: part.code for arch, part in parts.items()}), log, lowered=first.lowered)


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
