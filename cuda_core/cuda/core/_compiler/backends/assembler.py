"""Compile PTX, which is a link with one input."""

import warnings
from collections.abc import Sequence
from typing import Any

from cuda.core._code import ptx
from cuda.core._code.object_code import ObjectCode
from cuda.core._compiler import toolkit
from cuda.core._compiler.backends.backend import Backend, OwnedHandle, Result
from cuda.core._compiler.flags import table
from cuda.core._compiler.linker import Linker
from cuda.core._compiler.linker_options import LinkerOptions
from cuda.core._compiler.program_options import ProgramOptions, one_arch
from cuda.core._support.enums import CompilerBackendType
from cuda.core._support.values import given

_SHARED_OPTIONS = {field.name for field in table(LinkerOptions)} - {"numba_debug"}


class PtxBackend(Backend):
    code_type = "ptx"
    targets = ("cubin", "ptx")

    def __init__(self, code: str, options: ProgramOptions) -> None:
        super().__init__(code, options)
        one_arch(options)
        self.kind = Linker.which_backend()
        self.library = "nvJitLink" if self.kind is CompilerBackendType.NVJITLINK else None
        self._users_linker: Linker | None = None  # The linker whose handle the user has read.
        if ignored := [field.name for field, value in given(options) if value and field.name not in _SHARED_OPTIONS]:
            warnings.warn(
                f"{', '.join(ignored)} is ignored: PTX is past the stage it affects.", UserWarning, stacklevel=4
            )

    def describe(self, target: str, names: Sequence[str], compiler: toolkit.Compiler | None) -> Any:
        if compiler and self.options.time:
            return None
        return self.code, target, repr(self._linker_options())

    def close(self) -> None:
        super().close()
        self._users_linker = None

    def _linker_options(self) -> LinkerOptions:
        return LinkerOptions(
            **{field.name: value for field, value in given(self.options) if field.name in _SHARED_OPTIONS}
        )

    def _linker(self) -> Linker:
        code = ObjectCode.from_ptx(ptx.to_image(self.code), name=str(self.options.name))
        return Linker(code, options=self._linker_options())

    def _create(self) -> OwnedHandle:
        self._users_linker = linker = self._linker()
        handle: OwnedHandle = linker._open().handle
        return handle

    def _build(self, target: str, names: Sequence[str], handle: OwnedHandle | None) -> Result:
        linker = self._users_linker or self._linker()
        code = linker.link(target)
        return Result(code._read(), linker.get_error_log() + linker.get_info_log())
