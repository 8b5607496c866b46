"""Source code to compile. The compilers are imported when the first program is made."""

from cuda.core._compiler.memo cimport Memo, key_of, recall
from cuda.core._driver.handles cimport ContextRef, current_context

import os

from cuda.core._support.lazy import LazyModule

_frontend = LazyModule("cuda.core._compiler.frontend")
cdef dict defaults = {}


class Program:
    """CUDA C++, PTX or NVVM IR, ready to compile.

    `code` is text; NVVM IR can also be bitcode. `code_type` is "c++", "ptx" or "nvvm". `options` is a `ProgramOptions`
    or a dict. With `arch` among the options no GPU is needed.
    """

    __slots__ = ("_code", "_options", "_made", "_may_recall", "_recalled", "_is_closed", "__weakref__")

    def __init__(
        self,
        code: str | bytes | bytearray,
        code_type: SourceCodeType | str = "c++",
        options: ProgramOptions | dict[str, Any] | None = None,
    ) -> None:
        self._made, self._recalled, self._is_closed = [], None, False
        self._may_recall = type(code) is str and code_type == "c++" and "\0" not in <str>code
        if self._may_recall:  # Nothing else can be wrong with it, and a recalled compile needs no backend.
            self._code = code
            self._options = default_options() if options is None else _frontend.checked_options(options)
        else:
            self._made.append(_frontend.create_backend(code, code_type, options))

    @property
    def _backend(self) -> Backend:
        if not self._made:
            self._made.append(_frontend.create_backend(self._code, "c++", self._options))
        return self._made[0]  # The first, where threads raced.

    @classmethod
    def from_file(
        cls,
        path: str | os.PathLike[str],
        code_type: SourceCodeType | str | None = None,
        options: ProgramOptions | dict[str, Any] | None = None,
    ) -> Program:
        """Read a program in any common encoding. Headers are also looked for beside it.

        By default ".ptx" means PTX, ".ll" and ".bc" mean NVVM IR, and any other suffix means C++.
        """
        return cls(*_frontend.read_file(path, code_type, options))

    def compile(
        self,
        target_type: ObjectCodeFormatType | str | None = None,
        name_expressions: tuple[str, ...] | list[str] = (),
        logs: object = None,
        *,
        cache: ProgramCacheResource | None = None,
    ) -> ObjectCode:
        """Compile to "cubin" (the default), "ptx" or "ltoir", or take the result from the default cache.

        `name_expressions` names template instances to compile, such as "scale<float>". `logs` is any object with
        `write`, and receives the warnings, if there are any. `cache` is looked in first, under the key of
        `make_program_cache_key`; it holds bare code, so it cannot be combined with name expressions.

        A failure raises `NVRTCError`, `nvJitLinkError` or `nvvmError`, with the log.
        """
        cdef tuple key = None
        cdef Memo memo
        if self._is_closed:
            raise RuntimeError("This Program has been closed.")
        if logs is not None and not hasattr(logs, "write"):
            raise TypeError(f"logs must have a write method, as sys.stdout does, but is {type(logs).__name__}.")
        if self._may_recall and cache is None:
            key = key_of(self._code, self._options, target_type, name_expressions)
        if (memo := recall(key)) is None:
            self._recalled = None
            return _frontend.compile_program(self._backend, target_type, name_expressions, logs, cache, key)
        self._recalled = memo.request
        if logs is not None and memo.log.strip():
            logs.write(memo.log)
        return memo.new_code()

    def close(self) -> None:
        """Release the compiler's state. Code that was already compiled stays valid."""
        self._is_closed = True
        for backend in self._made:
            backend.close()

    @property
    def is_closed(self) -> bool:
        """Whether `close` was called."""
        return self._is_closed

    @property
    def backend(self) -> CompilerBackendType:
        """The library that compiles this program."""
        return self._backend.kind

    @property
    def handle(self) -> object:
        """The backend's own handle, null once closed. Reading it makes this program bypass the default cache."""
        self._may_recall = False
        return self._backend.null_handle() if self._is_closed else self._backend.handle(self._recalled)

    @property
    def pch_status(self) -> PCHStatusType | None:
        """What became of the precompiled header that `pch` or `create_pch` asked of the last compile, if any."""
        return self._backend.pch_status

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Program cannot be pickled. Pickle the ObjectCode that it compiles to.")

    def __repr__(self) -> str:
        return f"<Program backend='{self._backend.kind.value}'>"


cdef dict default_options():
    """The options for the current device. No user sees them, so all programs can share them."""
    cdef ContextRef context
    if current_context(context):
        _frontend.checked_options(None)  # Which says what is wrong.
    device = 0 if context.get() == NULL else context.get().device
    return defaults.get(device) or defaults.setdefault(device, {"arch": _frontend.checked_options(None).arch})
