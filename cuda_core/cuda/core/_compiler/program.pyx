"""Source code to compile. The compilers are imported when the first program is made."""

import os


class Program:
    """CUDA C++, PTX or NVVM IR, ready to compile.

    `code` is text; NVVM IR can also be bitcode. `code_type` is "c++", "ptx" or "nvvm". `options` is a `ProgramOptions`
    or a dict. With `arch` among the options no GPU is needed.
    """

    __slots__ = ("_backend", "_is_closed", "__weakref__")

    def __init__(
        self,
        code: str | bytes | bytearray,
        code_type: SourceCodeType | str = "c++",
        options: ProgramOptions | dict[str, Any] | None = None,
    ) -> None:
        from cuda.core._compiler import frontend

        self._backend = frontend.create_backend(code, code_type, options)
        self._is_closed = False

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
        from cuda.core._compiler import frontend

        return cls(*frontend.read_file(path, code_type, options))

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
        from cuda.core._compiler import frontend

        if self._is_closed:
            raise RuntimeError("This Program has been closed.")
        return frontend.compile_program(self._backend, target_type, name_expressions, logs, cache)

    def close(self) -> None:
        """Release the compiler's state. Code that was already compiled stays valid."""
        self._is_closed = True
        self._backend.close()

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
        return self._backend.null_handle() if self._is_closed else self._backend.handle()

    @property
    def pch_status(self) -> PCHStatusType | None:
        """What became of the precompiled header that `pch` or `create_pch` asked of the last compile, if any."""
        return self._backend.pch_status

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Program cannot be pickled. Pickle the ObjectCode that it compiles to.")

    def __repr__(self) -> str:
        return f"<Program backend='{self._backend.kind.value}'>"
