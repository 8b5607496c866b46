"""Source code to compile. The compilers are imported when the first program is made."""

cimport cython

from cuda.core._cache.memo cimport Memo, key_of, recall
from cuda.core._lifetime.handles cimport ContextRef, current_context

import os
import sys

from cuda.core._support.lazy import LazyModule

_frontend = LazyModule("cuda.core._compiler.frontend")
cdef dict arches = {}


cdef class Program:
    """Program(code, code_type="c++", options=None)\n--\n
    CUDA C++, PTX or NVVM IR, ready to compile.

    `code` is text; NVVM IR can also be bitcode. `code_type` is "c++", "ptx" or "nvvm". `options` is a `ProgramOptions`
    or a dict. With `arch` among the options no GPU is needed.
    """

    cdef object code
    cdef object options  # Only the architecture, as a str, if none were given.
    cdef object made  # The backend, once one is needed.
    cdef tuple recalled  # The request of the last compile, if the backend did not see it.
    cdef bint may_recall, closed
    cdef object __weakref__

    def __init__(
        self,
        code: str | bytes | bytearray,
        code_type: SourceCodeType | str = "c++",
        options: ProgramOptions | dict[str, Any] | None = None,
    ) -> None:
        if self.code is not None or self.made is not None:
            raise TypeError("A Program is immutable: make a new one.")
        if type(code) is str and code_type == "c++" and "\0" not in <str>code:
            # Nothing else can be wrong with it, and a recalled compile needs no backend.
            self.options = default_arch() if options is None else _frontend.checked_options(options)
            self.code, self.may_recall = code, True
        else:
            self.made = _frontend.create_backend(code, code_type, options)

    cdef object get_backend(self):
        if self.made is None:
            options = {"arch": self.options} if type(self.options) is str else self.options
            backend = _frontend.create_backend(self.code, "c++", options)
            with cython.critical_section(self):
                if self.made is None:
                    self.made = backend
        return self.made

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
        if self.closed:
            raise RuntimeError("This Program has been closed.")
        if logs is not None and not hasattr(logs, "write"):
            raise TypeError(f"logs must have a write method, as sys.stdout does, but is {type(logs).__name__}.")
        if self.may_recall and cache is None:
            key = key_of(self.code, self.options, target_type, name_expressions)
        memo = recall(key)
        with cython.critical_section(self):
            self.recalled = None if memo is None else memo.request
        if memo is None:
            return _frontend.compile_program(self.get_backend(), target_type, name_expressions, logs, cache, key)
        if logs is not None and memo.log.strip():
            logs.write(memo.log)
        return memo.code.twin()

    def close(self) -> None:
        """Release the compiler's state. Code that was already compiled stays valid."""
        self.closed = True
        if self.made is not None:
            self.made.close()

    @property
    def is_closed(self) -> bool:
        """Whether `close` was called."""
        return self.closed

    @property
    def backend(self) -> CompilerBackendType:
        """The library that compiles this program."""
        return self.get_backend().kind

    @property
    def handle(self) -> object:
        """The backend's own handle, null once closed. Reading it makes this program bypass the default cache."""
        self.may_recall = False
        with cython.critical_section(self):
            recalled = self.recalled
        try:
            return self.get_backend().null_handle() if self.closed else self.get_backend().handle(recalled)
        except ImportError:
            if sys.is_finalizing():  # Nothing can be imported any more, and a __del__ may still ask.
                return 0
            raise

    @property
    def pch_status(self) -> PCHStatusType | None:
        """What became of the precompiled header that `pch` or `create_pch` asked of the last compile, if any."""
        return self.get_backend().pch_status

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Program cannot be pickled. Pickle the ObjectCode that it compiles to.")

    def __repr__(self) -> str:
        return f"<Program backend='{self.get_backend().kind.value}'>"


cdef str default_arch():
    """The current device's architecture."""
    cdef ContextRef context
    if current_context(context):
        _frontend.checked_options(None)  # Which says what is wrong.
    device = 0 if context.get() == NULL else context.get().device
    return arches.get(device) or arches.setdefault(device, _frontend.checked_options(None).arch)
