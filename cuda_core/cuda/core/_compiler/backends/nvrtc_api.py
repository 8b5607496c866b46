"""The calls into NVRTC."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cuda.core._code import source_text
from cuda.core._compiler import toolkit
from cuda.core._compiler.backends.backend import OwnedHandle
from cuda.core._driver.errors import NVRTCError
from cuda.core._support.enums import PCHStatusType

# Some releases of NVRTC remark on each call of a __noinline__ function, of which <cuda_core/array> has one.
_OUR_REMARK = re.compile(r"^remark: .*cuda_core6detail4fail.*\n+", re.MULTILINE)
_PCH_STATUS = {"NVRTC_SUCCESS": "created", "NVRTC_ERROR_NO_PCH_CREATE_ATTEMPTED": "not_attempted"}


def create(name: str, source: str, headers: Mapping[str, str]) -> OwnedHandle:
    api = toolkit.bindings("nvrtc")
    texts, names = list(map(source_text.encode_cpp, headers.values())), list(map(os.fsencode, headers))
    handle = _check(api.nvrtcCreateProgram(source_text.encode_cpp(source), os.fsencode(name), len(names), texts, names))
    return OwnedHandle(handle, api.nvrtcDestroyProgram)


class Run:
    """One finished call of the compiler, successful or not. The call releases the GIL."""

    def __init__(self, program: OwnedHandle, flags: Sequence[str], expressions: Sequence[str]) -> None:
        self._api, self._program = toolkit.bindings("nvrtc"), program
        for expression in expressions:
            _check(self._api.nvrtcAddNameExpression(program.value, source_text.encode(expression)))
        with _locale_kept() if toolkit.load("nvrtc").version < (12, 6) else contextlib.nullcontext():
            (self.status,) = self._api.nvrtcCompileProgram(program.value, len(flags), list(map(os.fsencode, flags)))
        self.log = _OUR_REMARK.sub("", source_text.from_c_string(self.output("ProgramLog")))

    def output(self, kind: str) -> bytes:
        """Fetch "PTX", "CUBIN", "LTOIR" or "ProgramLog"."""
        data = bytearray(_check(getattr(self._api, f"nvrtcGet{kind}Size")(self._program.value)))
        if data:
            _check(getattr(self._api, f"nvrtcGet{kind}")(self._program.value, data))
        return bytes(data)

    def lowered(self, expression: str) -> str:
        """Return the symbol of a name expression."""
        return os.fsdecode(_check(self._api.nvrtcGetLoweredName(self._program.value, source_text.encode(expression))))

    def pch_status(self) -> PCHStatusType:
        return PCHStatusType(_PCH_STATUS.get(self._api.nvrtcGetPCHCreateStatus(self._program.value)[0].name, "failed"))

    def grow_pch_heap(self) -> bool:
        """Make room if a precompiled header did not fit, and say so. Existing ones may become unusable."""
        if self._api.nvrtcGetPCHCreateStatus(self._program.value)[0].name != "NVRTC_ERROR_PCH_CREATE_HEAP_EXHAUSTED":
            return False
        needed = _check(self._api.nvrtcGetPCHHeapSizeRequired(self._program.value))
        return not self._api.nvrtcSetPCHHeapSize(needed + needed // 2)[0]


@contextlib.contextmanager
def _locale_kept() -> Iterator[None]:
    """NVRTC before 12.6 leaves the thread in the C locale, in which Python's `open` reads ASCII only."""
    import ctypes

    use_locale = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(("uselocale", ctypes.CDLL(None)))
    before = use_locale(None)
    try:
        yield
    finally:
        use_locale(before)


def error(status: Any, details: str) -> NVRTCError:
    return NVRTCError(f"{status.name}: {details}", int(status))


def _check(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise error(result[0], "NVRTC refused a call.")
    return result[-1]
