"""Which backend compiles which language. A new compiler is a subclass of `Backend` that is listed here."""

import functools
from typing import Any

from cuda.core._code import source_text
from cuda.core._compiler.backends.backend import Backend
from cuda.core._compiler.program_options import ProgramOptions, as_program_options

SUFFIXES = {".ptx": "ptx", ".ll": "nvvm", ".bc": "nvvm"}  # A file with any other suffix holds C++.


@functools.cache
def backend_class(code_type: str) -> type[Backend] | None:
    """Return the backend for a `code_type`. Each is imported on first use, so a program pays only for its own."""
    match code_type:
        case "c++":
            from cuda.core._compiler.backends.cpp import CppBackend

            return CppBackend
        case "ptx":
            from cuda.core._compiler.backends.assembler import PtxBackend

            return PtxBackend
        case "nvvm":
            from cuda.core._compiler.backends.nvvm import NvvmBackend

            return NvvmBackend
    return None


def create_backend(code: Any, code_type: str, options: Any) -> Backend:
    """Check the arguments of `Program`, and give them to the backend for their language."""
    if not isinstance(code_type, str):
        raise TypeError(f"code_type must be a str, not {type(code_type).__name__}. Pass options as options=...")
    code_type = code_type.lower()
    if (cls := backend_class(code_type)) is None:
        raise RuntimeError(f'Unsupported code_type {code_type!r}: use "c++", "ptx" or "nvvm".')
    if not isinstance(options, ProgramOptions):
        options = as_program_options(options)
    if options.extra_sources is not None and code_type != "nvvm":
        raise ValueError(f"extra_sources is for NVVM IR, not {code_type}. Use Linker to join several programs.")
    if isinstance(code, str):
        code = source_text.clean(code, str(options.name))
    elif code_type != "nvvm" or not isinstance(code, bytes | bytearray):
        expected = "str or bytes" if code_type == "nvvm" else "str"
        raise TypeError(
            f"{code_type} code must be {expected}, not {type(code).__name__}. For a file use Program.from_file."
        )
    return cls(code, options)
