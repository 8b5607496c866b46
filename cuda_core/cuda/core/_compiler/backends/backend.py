"""What the three compilers have in common: the default cache around them, and their native handles."""

import abc
import contextlib
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from cuda.core._cache import default_cache, dependencies
from cuda.core._compiler import toolkit
from cuda.core._compiler.program_options import ProgramOptions
from cuda.core._support.enums import CompilerBackendType, PCHStatusType


class Result(NamedTuple):
    """A compile's outcome. All but `code` is a cache entry's record."""

    code: bytes
    log: str
    types: str = ""  # The record of the kernels' types, if `code` cannot hold it.
    lowered: dict[str, str] = {}  # noqa: RUF012
    headers: Sequence[dependencies.Dependency] | None = ()  # None if they cannot be tracked.
    toolkit_headers: Sequence[dependencies.Dependency] = ()


class Native:
    """A library's handle, destroyed once the last user lets go, so that closing never pulls it from under a thread."""

    def __init__(self, value: Any, destroy: Callable[[Any], object]) -> None:
        self.value = value
        weakref.finalize(self, destroy, value).atexit = False


def fetch(api: Any, what: str, native: Native) -> bytes:
    """Read an output or a log from nvJitLink or NVVM."""
    data = bytearray(getattr(api, f"get_{what}_size")(native.value))
    if data:
        getattr(api, f"get_{what}")(native.value, data)
    return bytes(data)


def with_log(error: Exception, log: str) -> Exception:
    """Add a log to one of cuda-bindings' errors, which are built from a status alone."""
    error.args = (f"{error.args[0]}\n{log}".rstrip(),)
    return error


def cached(library: str, describe: Callable[[toolkit.Compiler], Any], build: Callable[[], Result]) -> Result:
    """Return the default cache's result for a compile, or build and store it."""
    if not default_cache.is_enabled():
        return build()

    def key(compiler: toolkit.Compiler) -> bytes:
        return default_cache.make_key("result", compiler.path, compiler.stamp, compiler.version, describe(compiler))

    if entry := default_cache.get(key(toolkit.identify(library))):
        result = Result(entry[1], **entry[0])
        if dependencies.unchanged(result.headers or ()) and dependencies.toolkit_unchanged(result.toolkit_headers):
            return result
    # Loading may turn up another compiler than the one remembered.
    built_key = key(toolkit.load(library))
    result = build()
    # A header that changed during the compile may have been read in either state.
    if result.headers is None or not dependencies.unchanged(result.headers):
        return result._replace(headers=None)
    record = result._asdict()
    default_cache.put(built_key, record, record.pop("code"))
    return result


class Backend(abc.ABC):
    """One program and its compiler.

    A compile normally uses a handle of its own, if it runs at all. Once the user has asked for the handle it must show
    the compile, so compiles use that one, one at a time and uncached.
    """

    code_type: ClassVar[str]
    targets: ClassVar[tuple[str, ...]]

    def __init__(self, code: Any, options: ProgramOptions) -> None:
        self.code, self.options = code, options
        self.pch_status: PCHStatusType | None = None
        self._exposed: Native | None = None
        self._last_request: tuple[str, Sequence[str]] | None = None
        self._lock = threading.RLock()

    @property
    @abc.abstractmethod
    def kind(self) -> CompilerBackendType: ...

    @abc.abstractmethod
    def describe(self, target: str, names: Sequence[str], compiler: toolkit.Compiler | None) -> Any:
        """Return all that the result depends on, bar header files, as JSON values and bytes.

        Without a `compiler`, leave out whatever is particular to this machine.
        """

    @abc.abstractmethod
    def _create(self) -> Native: ...

    @abc.abstractmethod
    def _build(self, target: str, names: Sequence[str], native: Native | None) -> Result: ...

    @property
    def library(self) -> str | None:
        """The name of the compiler's library; None for the driver."""
        return {"NVRTC": "nvrtc", "NVVM": "nvvm", "nvJitLink": "nvJitLink"}.get(self.kind.value)

    def check_target(self, target_type: object) -> str:
        if (target := str(target_type).lower()) not in self.targets:
            raise ValueError(f"Unsupported target_type {target!r}: {self.code_type} compiles to {self.targets}.")
        return target

    def is_cacheable(self) -> bool:
        return not self.options.no_cache

    def is_repeatable(self) -> bool:
        """Whether the result depends on nothing but the arguments and the headers."""
        return False

    def compile(self, target: str, names: Sequence[str]) -> Result:
        self._last_request = target, names
        if native := self._exposed:
            with self._lock:
                return self._build(target, names, native)
        if self.library is None or not self.is_cacheable():
            return self._build(target, names, None)
        return cached(self.library, lambda c: self.describe(target, names, c), lambda: self._build(target, names, None))

    def handle(self, recalled: tuple[str, Sequence[str]] | None) -> Any:
        """Return the handle. `recalled` is the last request, if it never came here."""
        with self._lock:
            native = self._exposed
            if native is None:
                native = self._exposed = self._create()
                if request := recalled or self._last_request:
                    # A failure was reported when it first happened. Now the handle holds its log.
                    with contextlib.suppress(Exception):
                        self._build(*request, native)
            return native.value

    def null_handle(self) -> Any:
        return 0

    def close(self) -> None:
        self._exposed = None
