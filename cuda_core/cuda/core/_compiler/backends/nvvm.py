"""Compile NVVM IR, as text or bitcode."""

import os
from collections.abc import Sequence
from typing import Any

from cuda.core._code import source_text
from cuda.core._compiler import toolkit
from cuda.core._compiler.backends.backend import Backend, OwnedHandle, Result, fetch, with_log
from cuda.core._compiler.program_options import nvvm_flags
from cuda.core._support.enums import CompilerBackendType


class NvvmBackend(Backend):
    code_type = "nvvm"
    targets = ("ptx", "ltoir")
    options_that_read = ("use_libdevice",)
    kind = CompilerBackendType.NVVM
    library = "nvvm"

    def describe(self, target: str, names: Sequence[str], compiler: toolkit.Compiler | None) -> Any:
        libdevice = self.options.use_libdevice and (_read_libdevice(compiler) if compiler else True)
        return self._modules(), nvvm_flags(self.options, target), libdevice or None

    def _modules(self) -> list[tuple[str, bytes]]:
        modules = [(str(self.options.name), self.code), *(self.options.extra_sources or ())]
        return [(name, source_text.encode(code) if isinstance(code, str) else bytes(code)) for name, code in modules]

    def _create(self) -> OwnedHandle:
        api = toolkit.bindings("nvvm")
        program = OwnedHandle(api.create_program(), api.destroy_program)
        for name, module in self._modules():
            if not module:
                raise with_log(api.nvvmError(api.Result.ERROR_INVALID_INPUT), f"NVVM refused {name!r}, which is empty.")
            try:
                api.add_module_to_program(program.value, module, len(module), name)
            except api.nvvmError as error:
                raise with_log(error, f"NVVM refused {name!r}.") from None
        if self.options.use_libdevice:
            libdevice = _read_libdevice(toolkit.load("nvvm"))
            api.lazy_add_module_to_program(program.value, libdevice, len(libdevice), "libdevice")
        return program

    def _build(self, target: str, names: Sequence[str], handle: OwnedHandle | None) -> Result:
        api, flags = toolkit.bindings("nvvm"), nvvm_flags(self.options, target)
        program = handle or self._create()
        try:
            # The compiler proper assumes valid IR, and can crash on anything else.
            api.verify_program(program.value, len(flags), flags)
            api.compile_program(program.value, len(flags), flags)
        except api.nvvmError as error:
            raise with_log(error, source_text.from_c_string(fetch(api, "program_log", program))) from None
        code, log = fetch(api, "compiled_result", program), fetch(api, "program_log", program)
        return Result(code, source_text.from_c_string(log))


def _read_libdevice(compiler: toolkit.Compiler) -> bytes:
    root = os.path.dirname(os.path.dirname(compiler.path))
    beside = [f"{root}/{folder}/libdevice.10.bc" for folder in ("libdevice", "nvvm/libdevice")]
    path = next(filter(os.path.isfile, beside), None)
    if path is None:
        from cuda.pathfinder import find_bitcode_lib

        path = find_bitcode_lib("device")
    with open(path, "rb") as file:
        return file.read()
