"""What the compilers have in common: the default cache around them, and their libraries' handles."""

import abc
import contextlib
import dataclasses
import weakref
from _thread import RLock
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from cuda.core._cache import default_cache, dependencies
from cuda.core._compiler import toolkit
from cuda.core._compiler.flags import DeviceArch, current_arch
from cuda.core._compiler.program_options import ProgramOptions
from cuda.core._support.enums import CompilerBackendType, PCHStatusType


class Result(NamedTuple):
    """A compile's outcome. All but `code` is a cache entry's record."""

    code: bytes
    log: str
    types: str = ""  # The record of the kernels' types, if `code` cannot hold it.
    lowered: dict[str, str] = {}  # The symbol of each name expression.  # noqa: RUF012
    headers: Sequence[dependencies.Dependency] | None = ()  # None if they cannot be tracked.
    toolkit_headers: Sequence[dependencies.Dependency] = ()
    made_by: str = ""  # The identity of a compiler that the key does not name.


class OwnedHandle:
    """A library's handle. It is destroyed with its last reference, so `close` is safe while another thread uses it."""

    def __init__(self, value: Any, destroy: Callable[[Any], object]) -> None:
        self.value = value
        weakref.finalize(self, destroy, value).atexit = False


def fetch(api: Any, what: str, handle: OwnedHandle) -> bytes:
    """Read an output or a log from nvJitLink or NVVM."""
    data = bytearray(getattr(api, f"get_{what}_size")(handle.value))
    if data:
        getattr(api, f"get_{what}")(handle.value, data)
    return bytes(data)


def with_log(error: Exception, log: str) -> Exception:
    """Add a log to one of cuda-bindings' errors, which are built from a status alone."""
    error.args = (f"{error.args[0]}\n{log}".rstrip(),)
    return error


class Backend(abc.ABC):
    """One program and its compiler. A subclass says how to compile, and this class adds the cache and the handle.

    A compile normally makes a handle of its own and drops it, or is served by the cache with no handle at all. Once the
    user has read `Program.handle`, that handle must show each compile, so compiles use it one at a time, uncached.
    """

    code_type: ClassVar[str]
    targets: ClassVar[tuple[str, ...]]
    # The options that make this compiler read or write files, which a cache of the user's cannot track.
    options_that_read: ClassVar[tuple[str, ...]] = ()
    options_that_write: ClassVar[tuple[str, ...]] = ()

    kind: CompilerBackendType
    library: str | None  # The compiler's name for `toolkit`, or None if the driver compiles.
    _users_handle: OwnedHandle | None = None
    _last_request: tuple[str, Sequence[str]] | None = None

    def __init__(self, code: Any, options: ProgramOptions) -> None:
        self.code, self.options = code, options
        self.pch_status: PCHStatusType | None = None
        self._lock = RLock()  # It is held while the user's handle is made or used.

    @abc.abstractmethod
    def describe(self, target: str, names: Sequence[str], compiler: toolkit.Compiler | None) -> Any:
        """Return all that the result depends on, except header files, as JSON values and bytes. Keys are made of it.

        With a `compiler` it is for the default cache, and None means that this compile must always run. Without one
        it is for a cache of the user's, and leaves out whatever is particular to this machine.
        """

    @abc.abstractmethod
    def _create(self) -> OwnedHandle:
        """Give the source to the compiler's library, without compiling it."""

    @abc.abstractmethod
    def _build(self, target: str, names: Sequence[str], handle: OwnedHandle | None) -> Result:
        """Run the compiler on `handle`, which `_create` gave, or on a new handle. `names` are name expressions."""

    def check_target(self, target_type: object) -> str:
        if (target := str(target_type).lower()) not in self.targets:
            raise ValueError(f"Unsupported target_type {target!r}: {self.code_type} compiles to {self.targets}.")
        return target

    def check_names(self, name_expressions: Any) -> dict[str | bytes, str]:
        """Map each name expression, as it was given, to its text. A language without templates ignores them."""
        return {}

    def user_headers(self) -> list[dependencies.Dependency] | None:
        """Return the user's files that a compile can read, or None if they cannot be tracked."""
        return []

    def for_current_device(self) -> "Backend":
        """Return this program with the current device's architecture, unless its options have chosen one."""
        if not isinstance(self.options.arch, DeviceArch) or (arch := current_arch()) == self.options.arch:
            return self
        return type(self)(self.code, dataclasses.replace(self.options, arch=arch))

    def compile(self, target: str, names: Sequence[str]) -> Result:
        self._last_request = target, names
        if handle := self._users_handle:
            with self._lock:
                return self._build(target, names, handle)
        return self.cached(target, names) or self._build_and_store(target, names)

    def cached(self, target: str, names: Sequence[str]) -> Result | None:
        """Return the result if the default cache has it."""
        if not (compiler := self._caching_compiler()) or (request := self.describe(target, names, compiler)) is None:
            return None
        # The toolkit's many headers are checked once in a process, and the user's at every hit.
        if entry := default_cache.get(_key(compiler, request), _toolkit_is_unchanged):
            result = Result(entry[1], **entry[0])
            if dependencies.unchanged(result.headers or ()):
                return result
        return None

    def _caching_compiler(self) -> toolkit.Compiler | None:
        is_cached = not self.options.no_cache and default_cache.is_enabled()
        return toolkit.identify(self.library) if self.library and is_cached else None

    def _build_and_store(self, target: str, names: Sequence[str]) -> Result:
        compiler = self._caching_compiler()
        if not self.library or not compiler or self.describe(target, names, compiler) is None:
            return self._build(target, names, None)
        # Loading the library may turn up another compiler than the one that `identify` remembered.
        compiler = toolkit.load(self.library)
        key = _key(compiler, self.describe(target, names, compiler))
        result = self._build(target, names, None)
        # A header that changed during the compile may have been read in either state.
        if result.headers is not None and dependencies.unchanged(result.headers):
            record = result._asdict()
            default_cache.put(key, record, record.pop("code"))
        return result

    def handle(self) -> Any:
        """Return the handle for the user, on which the last compile has been run."""
        with self._lock:
            handle = self._users_handle
            if handle is None:
                handle = self._users_handle = self._create()
                if self._last_request:
                    # A failure was reported when it first happened. Now the handle holds its log.
                    with contextlib.suppress(Exception):
                        self._build(*self._last_request, handle)
            return handle.value

    def null_handle(self) -> Any:
        return 0

    def close(self) -> None:
        self._users_handle = None


def _key(compiler: toolkit.Compiler, request: Any) -> bytes:
    return default_cache.make_key("result", compiler.path, compiler.stamp, compiler.version, request)


def _toolkit_is_unchanged(record: dict[str, Any]) -> bool:
    return dependencies.toolkit_unchanged(record["toolkit_headers"])
