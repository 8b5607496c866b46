"""CUDA C++ as people really write it. NVRTC goes first, and a refusal with a known remedy leads to another attempt."""

import contextlib
import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from cuda.core._cache import dependencies
from cuda.core._compiler import toolkit
from cuda.core._compiler.backends.backend import OwnedHandle, Result
from cuda.core._compiler.backends.nvrtc import NvrtcBackend
from cuda.core._compiler.flags import DeviceArch
from cuda.core._driver.errors import NVRTCError, detached
from cuda.core._support.enums import CompilerBackendType
from cuda.core._support.lazy import LazyModule

_advice = LazyModule("cuda.core._compiler.backends.advice")
_build = LazyModule("cuda.core._compiler.nvcc.build")
_installation = LazyModule("cuda.core._compiler.nvcc.installation")
_search_path = LazyModule("cuda.core._compiler.nvcc.search_path")
_session = LazyModule("cuda.core._compiler.backends.nvrtc_session")

_LAUNCHES_KERNELS = re.compile(
    r"device-side kernel launch could not be processed|requires separate compilation mode"
    r"|Unresolved extern function '(__cudaCDP2|cuda[A-Z])"
)
_NEEDS_OWN_INSTRUCTIONS = re.compile(
    r"not supported on \.target|is_not_supported_before_SM_\d+[af]|_is_only_supported_on_SM"
)
# Code that tests these macros compiles without them too, but to something slower, or to nothing.
_ASKS_FOR_OWN_INSTRUCTIONS = re.compile(r"__CUDA_ARCH_(FEAT_|SPECIFIC__|FAMILY_SPECIFIC__)")
_HEADER_IN_MACRO = re.compile(r'(?:define\b|^-D).*?("[^"\n]+"|<[^<>\n]+>)')
_FIRST_WITH_OWN_INSTRUCTIONS = 90


class CppBackend(NvrtcBackend):
    @property
    def kind(self) -> CompilerBackendType:  # type: ignore[override]
        return CompilerBackendType.NVCC if self.options.compiler == "nvcc" else CompilerBackendType.NVRTC

    def describe(self, target: str, names: Sequence[str], compiler: toolkit.Compiler | None) -> Any:
        request = super().describe(target, names, compiler)
        if request is None or (compiler is None and self.options.compiler is None):
            return request
        if compiler is None:
            return request, self.options.compiler
        return request, self.options.compiler, self._may_choose_arch()

    def cached(self, target: str, names: Sequence[str]) -> Result | None:
        result = super().cached(target, names)
        with contextlib.suppress(RuntimeError):  # With no nvcc any more, what it has made is still right.
            if result and result.made_by and result.made_by != _installation.identity():
                return None
        return result

    def _may_choose_arch(self) -> bool:
        return isinstance(self.options.arch, DeviceArch) and self.options.arch[-1:].isdigit()

    def _build(self, target: str, names: Sequence[str], handle: OwnedHandle | None) -> Result:
        if (arch := self._own_arch()) and self._asks_for_own_instructions():
            return self._again(target, names, handle, arch=arch)
        try:
            if self.options.compiler == "nvcc":
                self._check_is_real(target)
                return _build.build(self._job(target), target, names)  # type: ignore[no-any-return]
            return super()._build(target, names, handle)
        except NVRTCError as error:
            refusal = detached(error)
        return self._remedy(refusal, target, names, handle)

    def _asks_for_own_instructions(self) -> bool:
        """Whether any text of the user's tests for them. The toolkit's headers always do."""
        job = self._job()
        given = texts = [job.source, *job.flags, *job.headers.values()]
        named: set[str] | None = None
        # The scan does not follow an #include that names its header by a macro, so it is given each such name.
        while named != (named := {name for text in texts for name in _HEADER_IN_MACRO.findall(text)}):
            wider = job._replace(source=job.source + "".join(f"\n#include {name}" for name in sorted(named)))
            scan = _search_path.scan(wider) if self.options.compiler == "nvcc" else _session.scan_headers(wider, ())
            files = (dependencies.read(path) for path in scan.first_route if not scan.is_toolkit(path))
            texts = [*given, *(file[1].replace(b"\0", b"").decode("latin-1") for file in files if file)]
            if scan.is_trackable:
                break
        return any(map(_ASKS_FOR_OWN_INSTRUCTIONS.search, texts))

    def _check_is_real(self, target: str) -> None:
        if target == "cubin" and str(arch := self.options.arch).startswith("compute_"):
            raise ValueError(f'arch="{arch}" gives no cubin: use compile("ptx"), or arch="sm_{str(arch)[8:]}".')

    def _remedy(self, error: NVRTCError, target: str, names: Sequence[str], handle: OwnedHandle | None) -> Result:
        log = str(error)
        if self.options.compiler != "nvcc" and _advice.needs_host_compiler(log):
            if self.options.compiler is None:
                return self._with_nvcc(error, target, names)
        elif _LAUNCHES_KERNELS.search(log) and self.options.relocatable_device_code is None:
            self._check_is_real(target)
            result = self._again(target, names, handle, relocatable_device_code=True)
            return self._linked(result) if target == "cubin" else result
        elif _NEEDS_OWN_INSTRUCTIONS.search(log) and (arch := self._own_arch()):
            return self._again(target, names, handle, arch=arch)
        elif "invalid value for --gpu-architecture" in log and (arch := self._older_arch()):
            return self._again("ptx" if "compute" in arch and target == "cubin" else target, names, handle, arch=arch)
        raise detached(error)

    def _with_nvcc(self, error: NVRTCError, target: str, names: Sequence[str]) -> Result:
        try:
            _installation.identity()
        except RuntimeError as lack:
            raise NVRTCError(f"{error}\nHost code and host headers need nvcc. {lack}", error.code) from None
        return self._again(target, names, None, compiler="nvcc")

    def _again(self, target: str, names: Sequence[str], handle: OwnedHandle | None, **changes: Any) -> Result:
        """Compile with other options."""
        other = CppBackend(self.code, dataclasses.replace(self.options, **changes))
        other._handle_has_compiled = self._handle_has_compiled
        try:
            return other._build(target, names, handle)
        finally:
            self._handle_has_compiled, self.pch_status = other._handle_has_compiled, other.pch_status

    def _own_arch(self) -> str | None:
        """The architecture with the instructions that only this GPU has, unless the user has chosen one."""
        arch = str(self.options.arch)
        return f"{arch}a" if self._may_choose_arch() and int(arch[3:]) >= _FIRST_WITH_OWN_INSTRUCTIONS else None

    def _older_arch(self) -> str | None:
        """For a GPU newer than NVRTC. A cubin runs on later GPUs of its major version, and PTX on any."""
        if not self._may_choose_arch():
            return None
        wanted = int(str(self.options.arch)[3:])
        newest = max((n for n in toolkit.bindings("nvrtc").nvrtcGetSupportedArchs()[1] if n < wanted), default=None)
        return newest and f"{'sm' if newest // 10 == wanted // 10 else 'compute'}_{newest}"

    def _linked(self, result: Result) -> Result:
        """The `Linker` adds the device runtime."""
        from cuda.core._code import images
        from cuda.core._code.object_code import ObjectCode
        from cuda.core._compiler.linker import Linker

        code = ObjectCode.from_cubin(result.code, name=str(self.options.name))
        options = {"debug": self.options.debug, "lineinfo": self.options.lineinfo}
        arch = (self._own_arch() if images.has_own_instructions(result.code) else None) or self.options.arch
        return result._replace(code=Linker(code, options=options | {"arch": arch}).link("cubin")._read())
