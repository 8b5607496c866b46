"""One link in progress, in nvJitLink or, where that is missing, in the driver."""

import ctypes
import functools
import warnings
from typing import Any

from cuda.core._code import images, source_text
from cuda.core._compiler import toolkit
from cuda.core._compiler.backends.backend import OwnedHandle, fetch, with_log
from cuda.core._compiler.backends.own_thread import OwnThread
from cuda.core._compiler.flags import current_arch
from cuda.core._compiler.linker_options import LinkerOptions, nvjitlink_flags
from cuda.core._driver.errors import CUDAError
from cuda.core._execution.device import Device
from cuda.core._support.values import given

_LOG_BYTES = 1 << 20
_DRIVER_OPTIONS = {
    "max_register_count": "CU_JIT_MAX_REGISTERS",
    "verbose": "CU_JIT_LOG_VERBOSE",
    "optimization_level": "CU_JIT_OPTIMIZATION_LEVEL",
    "debug": "CU_JIT_GENERATE_DEBUG_INFO",
    "lineinfo": "CU_JIT_GENERATE_LINE_INFO",
}
# These steer only link-time optimization, which the driver lost in CUDA 12.
_DRIVER_IGNORES = {"ftz", "prec_div", "prec_sqrt", "fma", "kernels_used", "variables_used", "optimize_unused_variables"}


@functools.cache
def has_nvjitlink() -> bool:
    try:
        return toolkit.identify("nvJitLink").version >= (12, 3)
    except RuntimeError:
        return False


@functools.cache
def _add_data_function(path: str) -> Any:
    return ctypes.CDLL(path).nvJitLinkAddData


def start(options: LinkerOptions) -> "NvJitLink | DriverLink":
    given(options)  # The options may have been changed since they were checked.
    return NvJitLink(options) if has_nvjitlink() else DriverLink(options)


def _major(arch: str) -> str:
    return "".join(filter(str.isdigit, arch))[:-1]


class NvJitLink:
    """A link in nvJitLink.

    Each link runs on a thread of its own, because nvJitLink leaves dangling pointers in thread-local state. On a shared
    thread it would crash after an earlier link was finished elsewhere, or on a duplicate symbol after LTO.

    That state includes 10 MB of working memory, and a new thread spends a third of a small link on faulting it in. So a
    link without LTO and without errors leaves its thread to the next one that has the same flags.
    """

    def __init__(self, options: LinkerOptions) -> None:
        flags = nvjitlink_flags(options)
        self._api = api = toolkit.bindings("nvJitLink")
        self._thread = thread = OwnThread.take("nvJitLink", flags)
        self._arch = flags[0].removeprefix("-arch=")
        self._names: list[bytes] = []
        self._is_complete = False
        self._failures: list[int] = []  # Statuses, shared with `destroy`, which must not refer to `self`.
        failures, uses_lto = self._failures, "-lto" in flags

        def destroy(handle: Any) -> None:
            is_clean = not (uses_lto or failures or api.get_error_log_size(handle) > 1)
            thread.call(api.destroy, handle)
            if is_clean:
                thread.keep_as_spare()
            else:
                thread.stop()

        try:
            handle = thread.call(api.create, len(flags), flags)
            self.handle = OwnedHandle(handle, destroy)
        except api.nvJitLinkError as error:
            thread.stop()
            raise with_log(error, f"nvJitLink refused the options {' '.join(flags)}") from None
        # Each gives a log's size with its final NUL, much more quickly than `log` finds that it is empty.
        self.log_sizes = {
            "info": functools.partial(api.get_info_log_size, handle),
            "error": functools.partial(api.get_error_log_size, handle),
        }

    def add(self, image: bytes, code_type: str, name: str) -> None:
        # nvJitLink does not recover from refusing a cubin, so the usual cause is found here.
        if images.is_cubin(image) and (arch := images.cubin_arch(image)) and _major(arch) != _major(self._arch):
            raise self.refusal(f"{name!r} is for {arch}, and cannot be linked for {self._arch}.")
        if images.is_executable(image):
            message = f"nvJitLink leaves out the finished cubin {name!r}. Compile it with relocatable_device_code=True."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        # nvJitLink reads the name again for later messages. cuda-bindings would pass it a temporary copy.
        self._names.append(source_text.encode(name))
        add_data = _add_data_function(toolkit.load("nvJitLink").path)
        handle, kind = ctypes.c_void_p(self.handle.value), int(getattr(self._api.InputType, code_type.upper()))
        if status := self._thread.call(add_data, handle, kind, image, ctypes.c_size_t(len(image)), self._names[-1]):
            self._failures.append(status)
            # nvJitLink refuses a cubin with a recursive lock held, for which any other thread would wait for ever.
            if status == self._api.Result.ERROR_INVALID_INPUT and code_type not in ("ptx", "ltoir"):
                self._thread.share_for_good()
            raise with_log(self._api.nvJitLinkError(status), self.log("error"))

    def refusal(self, reason: str) -> Exception:
        """Return the error for an input that failed our own checks, of the type that this linker raises."""
        return with_log(self._api.nvJitLinkError(self._api.Result.ERROR_INVALID_INPUT), reason)

    def finish(self, target: str) -> bytes:
        if target == "ltoir" and (
            toolkit.load("nvJitLink").version < (13, 3) or not hasattr(self._api, "get_linked_ltoir")
        ):
            raise RuntimeError('Linking to "ltoir" needs nvJitLink and cuda-bindings 13.3 or newer.')
        if not self._is_complete:
            try:
                self._thread.call(self._api.complete, self.handle.value)
            except self._api.nvJitLinkError as error:
                self._failures.append(error.status)
                raise with_log(error, self.log("error")) from None
            self._is_complete = True
        try:
            return fetch(self._api, f"linked_{target}", self.handle)
        except self._api.nvJitLinkError as error:
            advice = f'No {target}: a link yields "ptx" with link_time_optimization and ptx set, and otherwise "cubin".'
            raise with_log(error, advice) from None

    def log(self, kind: str) -> str:
        return source_text.from_c_string(fetch(self._api, f"{kind}_log", self.handle))


class DriverLink:
    """A link in the driver, which needs a GPU and has no link-time optimization."""

    def __init__(self, options: LinkerOptions) -> None:
        from cuda.bindings import driver

        self._api: Any = driver
        self._logs = logs = {kind: ctypes.create_string_buffer(_LOG_BYTES) for kind in ("info", "error")}
        self.log_sizes = {kind: lambda log=log: len(log.value) + 1 for kind, log in logs.items()}
        settings = self._settings(options)
        self._device, self._cubin = Device(), b""
        # The driver writes to the logs and to the option values until the link is destroyed. cuda-bindings would
        # pass it a temporary copy of the values.
        keys = (ctypes.c_int * len(settings))(*(int(getattr(driver.CUjit_option, name)) for name in settings))
        values, state = (ctypes.c_void_p * len(settings))(*settings.values()), ctypes.c_void_p()
        with self._device:
            status = ctypes.CDLL("libcuda.so.1").cuLinkCreate_v2(len(settings), keys, values, ctypes.byref(state))
        self._check(driver.CUresult(status))
        buffers = logs, keys, values
        self.handle = OwnedHandle(driver.CUlinkState(state.value), lambda link: (driver.cuLinkDestroy(link), buffers))

    def _settings(self, options: LinkerOptions) -> dict[str, int]:
        arch = options.arch or current_arch()
        target = getattr(self._api.CUjit_target, f"CU_TARGET_COMPUTE_{arch.partition('_')[2].upper()}", None)
        if target is None:
            raise ValueError(f"The driver's linker does not know the architecture {arch!r}.")
        settings = {"CU_JIT_TARGET": int(target)}
        for kind, log in self._logs.items():
            settings[f"CU_JIT_{kind.upper()}_LOG_BUFFER"] = ctypes.addressof(log)
            settings[f"CU_JIT_{kind.upper()}_LOG_BUFFER_SIZE_BYTES"] = len(log)
        for field, value in given(options):
            if field.name in _DRIVER_OPTIONS:
                settings[_DRIVER_OPTIONS[field.name]] = int(value)
            elif field.name in _DRIVER_IGNORES:
                warnings.warn(f"The driver's linker ignores {field.name}.", DeprecationWarning, stacklevel=4)
            elif field.name not in ("name", "arch", "no_cache", "numba_debug"):
                raise ValueError(f"{field.name} needs nvJitLink, which this package's cu12 or cu13 extra installs.")
        return settings

    def add(self, image: bytes, code_type: str, name: str) -> None:
        if code_type == "ltoir":
            raise ValueError('Linking "ltoir" needs nvJitLink, which this package\'s cu12 or cu13 extra installs.')
        kind = getattr(self._api.CUjitInputType, f"CU_JIT_INPUT_{code_type.replace('fatbin', 'fatbinary').upper()}")
        self._call("cuLinkAddData", self.handle.value, kind, image, len(image), source_text.encode(name), 0, None, None)

    def refusal(self, reason: str) -> Exception:
        return CUDAError(f"CUDA_ERROR_INVALID_IMAGE: {reason}", int(self._api.CUresult.CUDA_ERROR_INVALID_IMAGE))

    def finish(self, target: str) -> bytes:
        if target != "cubin":
            raise ValueError(f'The driver\'s linker makes only "cubin": {target!r} needs nvJitLink.')
        if not self._cubin:
            address, size = self._call("cuLinkComplete", self.handle.value)
            self._cubin = ctypes.string_at(int(address), size)
        return self._cubin

    def log(self, kind: str) -> str:
        return source_text.from_c_string(self._logs[kind].value)

    def _call(self, function: str, *arguments: Any) -> list[Any]:
        with self._device:
            status, *values = getattr(self._api, function)(*arguments)
        self._check(status)
        return list(values)

    def _check(self, status: Any) -> None:
        if status:
            raise CUDAError(f"{status.name}: the driver could not link.\n{self.log('error')}".rstrip(), int(status))
