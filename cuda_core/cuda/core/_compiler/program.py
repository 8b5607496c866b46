"""Source code to compile.

Nearly every program imports this module, so the compilers' modules are imported only when the first `Program` is made.
"""

from __future__ import annotations

import sys

from cuda.core._driver.errors import detached
from cuda.core._support.lazy import LazyModule

TYPE_CHECKING = False
if TYPE_CHECKING:
    import os
    from collections.abc import Iterable
    from typing import Any

    from cuda.core._cache.stores import ProgramCacheResource
    from cuda.core._code.kernel import Kernel
    from cuda.core._code.object_code import ObjectCode
    from cuda.core._compiler import frontend, instances
    from cuda.core._compiler.backends import languages
    from cuda.core._compiler.program_options import ProgramOptions
    from cuda.core._support.enums import CompilerBackendType, ObjectCodeFormatType, PCHStatusType, SourceCodeType
else:
    frontend = LazyModule("cuda.core._compiler.frontend")
    instances = LazyModule("cuda.core._compiler.instances")
    languages = LazyModule("cuda.core._compiler.backends.languages")

_PICKLE_FORMAT = 1


class Program:
    """CUDA C++, PTX or NVVM IR, ready to compile. It pickles as its source and options.

    Args:
        code: The source text. NVVM IR can also be bitcode.
        code_type: "c++", "ptx" or "nvvm".
        options: A `ProgramOptions`, or a dict of its fields. With `arch` among them no GPU is needed.

    Example:
        >>> source = "__global__ void add(float* x, float amount) { x[threadIdx.x] += amount; }"
        >>> kernel = Program(source).kernel("add")
        >>> x = device.zeros(3, "f4", stream=stream)
        >>> launch(stream, LaunchConfig(grid=1, block=3), kernel, x, 1.5)
        >>> x.to_numpy().tolist()
        [1.5, 1.5, 1.5]
    """

    __module__ = "cuda.core"  # Pickles name the class by this, so they survive a move of this file.

    _instances: instances.Instances | None = None

    def __init__(
        self,
        code: str | bytes | bytearray,
        code_type: SourceCodeType | str = "c++",
        options: ProgramOptions | dict[str, Any] | None = None,
    ) -> None:
        if hasattr(self, "_backend"):
            raise TypeError("A Program is immutable: make a new one.")
        self._backend = languages.create_backend(code, code_type, options)
        self._is_closed = False

    @classmethod
    def from_file(
        cls,
        path: str | os.PathLike[str],
        code_type: SourceCodeType | str | None = None,
        options: ProgramOptions | dict[str, Any] | None = None,
    ) -> Program:
        """Read a program from a file. Its headers are also looked for beside it.

        Args:
            path: A file in UTF-8, UTF-16, UTF-32 or Latin-1, or NVVM bitcode.
            code_type: By default ".ptx" means PTX, ".ll" and ".bc" mean NVVM IR, and any other suffix means C++.
            options: As for `Program`. The `name` is the file's path unless they give one.

        Raises:
            OSError: The file cannot be read.
            ValueError: It is not text.

        Example:
            >>> from pathlib import Path
            >>> from tempfile import TemporaryDirectory
            >>> with TemporaryDirectory() as folder:
            ...     _ = Path(folder, "clear.cu").write_text("__global__ void clear(int* x) { *x = 0; }")
            ...     code = Program.from_file(Path(folder, "clear.cu")).compile()
            >>> code.kernel_names
            ['clear']
        """
        return cls(*frontend.read_file(path, code_type, options))

    def kernel(self, name: str, *template_arguments: object) -> Kernel:
        """Return a kernel or a template's instance, compiled for the current device when it is first asked for.

        Args:
            name: The kernel's name, as `ObjectCode.get_kernel` takes it. A template needs its namespaces.
            template_arguments: Each is a dtype of NumPy, torch, JAX or ml_dtypes, an int, a bool, or C++ in a str.
                A dtype brings its header, such as <cuda_fp16.h>.

        Raises:
            NVRTCError: It did not compile. The message holds the log.
            TypeError: An argument has no meaning in C++.

        Example:
            >>> program = Program("template <class T, int N> __global__ void fill(T* x) { x[threadIdx.x] = N; }")
            >>> print(program.kernel("fill", np.float32, 7).signature)
            fill<float, 7>(float*)
        """
        if (made := self._instances) and (kernel := made.table.find(name, template_arguments)):
            return kernel
        return self.kernels(name, [template_arguments])[0]

    def kernels(self, name: str, variants: Iterable[object]) -> list[Kernel]:
        """Return several instances of a template, compiling them side by side in worker processes.

        Args:
            name: The template's name.
            variants: For each instance, a tuple of the arguments that `kernel` takes, or a single one.

        Raises:
            NVRTCError: That of the first instance which did not compile. The others are kept.

        Example:
            >>> program = Program("template <class T> __global__ void clear(T* x) { *x = 0; }")
            >>> [str(kernel.signature) for kernel in program.kernels("clear", [np.int32, np.float64])]
            ['clear<int>(int*)', 'clear<double>(double*)']
        """
        kernels = []
        for result in self._made_so_far().make(self._backend, name, variants):
            if isinstance(result, Exception):
                raise detached(result)
            kernels.append(result)
        return kernels

    def _made_so_far(self) -> instances.Instances:
        if self._is_closed:
            raise RuntimeError("This Program has been closed.")
        return self._instances or vars(self).setdefault("_instances", instances.Instances())

    def compile(
        self,
        target_type: ObjectCodeFormatType | str | None = None,
        name_expressions: tuple[str, ...] | list[str] = (),
        logs: object = None,
        *,
        cache: ProgramCacheResource | None = None,
    ) -> ObjectCode:
        """Compile the program, or take the result from the default cache.

        Args:
            target_type: "cubin" (the default), "ptx", "ltoir", or "fatbin" for each architecture in a list.
            name_expressions: The template instances to compile, such as "scale<float>".
            logs: Any object with a `write` method. It receives the warnings, if there are any.
            cache: A cache of your own to look in first, under the key of `make_program_cache_key`. It holds bare
                code, so it cannot be combined with name expressions.

        Returns:
            A new `ObjectCode`, which stays valid after this program is closed or dropped.

        Raises:
            NVRTCError: C++ did not compile. The message holds the log, as does that of `nvJitLinkError` for PTX and
                `nvvmError` for NVVM IR.

        Example:
            >>> program = Program("template <class T> __global__ void scale(T* x, T by) { *x *= by; }")
            >>> program.compile("cubin", ["scale<float>", "scale<int>"]).kernel_names
            ['scale<float>', 'scale<int>']
        """
        if self._is_closed:
            raise RuntimeError("This Program has been closed.")
        if logs is not None and not hasattr(logs, "write"):
            raise TypeError(f"logs must have a write method, as sys.stdout does, but is {type(logs).__name__}.")
        if not self._backend.options.arch:
            self._backend = self._backend.for_current_device()
        return frontend.compile_program(self._backend, target_type, name_expressions, logs, cache)

    def close(self) -> None:
        """Release the compiler's state. Code that was already compiled stays valid."""
        self._is_closed = True
        if self._instances:
            vars(self).pop("_instances", None)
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
        try:
            return self._backend.null_handle() if self._is_closed else self._backend.handle()
        except ImportError:
            if sys.is_finalizing():  # A __del__ may ask at exit, when nothing can be imported any more.
                return 0
            raise

    @property
    def pch_status(self) -> PCHStatusType | None:
        """What became of the precompiled header that `pch` or `create_pch` asked of the last compile, if any."""
        return self._backend.pch_status

    def __getstate__(self) -> tuple[Any, ...]:
        if self._is_closed:
            raise TypeError("This Program has been closed, so it cannot be pickled.")
        return _PICKLE_FORMAT, *frontend.portable(self._backend)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if state[0] != _PICKLE_FORMAT:
            raise ValueError(f"This Program was pickled in format {state[0]}, which needs a newer cuda.core.")
        self._backend, self._is_closed = frontend.from_portable(*state[1:]), False

    def __repr__(self) -> str:
        return f"<Program backend='{self._backend.kind.value}'>"
