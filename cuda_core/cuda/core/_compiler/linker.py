"""Join compiled code into something that loads."""

import threading
from typing import Any, NoReturn

from cuda.core._code import images, kernel_facts
from cuda.core._code.object_code import LOADABLE_TYPES, ObjectCode
from cuda.core._code.type_record import Facts, for_linking
from cuda.core._compiler import toolkit
from cuda.core._compiler.backends import link_backends
from cuda.core._compiler.linker_options import LinkerOptions
from cuda.core._support.enums import CompilerBackendType, ObjectCodeFormatType
from cuda.core._support.options import as_options


class Linker:
    """Links one or more `ObjectCode`s with nvJitLink, or with the driver where nvJitLink is missing.

    Args:
        object_codes: The inputs. Those that call one another must be relocatable or LTO code. The device runtime is
            added for kernels that launch kernels.
        options: A `LinkerOptions`, or a dict of its fields. With `arch` among them nvJitLink needs no GPU.

    Raises:
        nvJitLinkError: An input or an option was refused. The message holds the log. The driver's linker raises
            `CUDAError` instead.

    Example:
        >>> sources = [
        ...     "__device__ int twice(int x) { return 2 * x; }",
        ...     "__device__ int twice(int); __global__ void apply(int* x) { *x = twice(*x); }",
        ... ]
        >>> parts = [Program(source, options={"relocatable_device_code": True}).compile() for source in sources]
        >>> Linker(*parts).link("cubin").kernel_names
        ['apply']
    """

    def __init__(self, *object_codes: ObjectCode, options: LinkerOptions | dict[str, Any] | None = None) -> None:
        if not object_codes:
            raise ValueError("A Linker needs at least one ObjectCode.")
        for code in object_codes:
            if not isinstance(code, ObjectCode):
                raise TypeError(f"A Linker's inputs must be ObjectCode, not {type(code).__name__}.")
        self._inputs, self._options = object_codes, as_options(LinkerOptions, options)
        self._lock = threading.Lock()
        self._final_logs: dict[str, str] = {}
        link = link_backends.start(self._options)
        self._link: link_backends.NvJitLink | link_backends.DriverLink | None = link
        self._facts: list[Facts] = []
        needs_runtime = False
        for index, code in enumerate(object_codes):
            try:
                image = images.prepare(code._read(), code.code_type)
                # nvJitLink leaves out a finished cubin, whose types must not be taken for those of other kernels that
                # have the same names.
                if not (images.is_executable(image) and isinstance(link, link_backends.NvJitLink)):
                    self._facts.append(
                        kernel_facts.read(image if code.code_type in LOADABLE_TYPES else b"", code._record)
                    )
            except (OSError, ValueError) as error:
                raise link.refusal(f"Cannot link {code._label()}: {error}") from None
            link.add(for_linking(image), code.code_type, code.name or f"input {index}")
            needs_runtime |= b"__cudaCDP2" in image
        if needs_runtime and not any(code.code_type == "library" for code in object_codes):
            with open(toolkit.device_runtime(), "rb") as file:
                link.add(file.read(), "library", "libcudadevrt.a")

    def link(self, target_type: ObjectCodeFormatType | str) -> ObjectCode:
        """Link the inputs.

        Args:
            target_type: "cubin", "ptx" or "ltoir". "ptx" needs the options `link_time_optimization` and `ptx`.
                "ltoir" needs `link_time_optimization` and nvJitLink 13.3.

        Returns:
            Code that keeps the inputs' name expressions and kernel types.

        Raises:
            nvJitLinkError: The link failed, as when a symbol is undefined. The message holds the log.
        """
        target = str(target_type).lower()
        with self._lock:
            link = self._open()
            self._check_target(target)
            code = link.finish(target)
            self._final_logs = {kind: link.log(kind) for kind in ("info", "error")}
        code, record = kernel_facts.attach(code, target, kernel_facts.merge(self._facts))
        mapping = {name: symbol for each in self._inputs for name, symbol in each.symbol_mapping.items()}
        return ObjectCode._create(code, target, self._options.name, mapping, record)

    def get_error_log(self) -> str:
        """Return the errors so far. The log of a finished link outlives `close`."""
        return self._log("error")

    def get_info_log(self) -> str:
        """Return the other messages so far, such as those of `verbose` and `time`."""
        return self._log("info")

    def close(self) -> None:
        """Release the linker's state. Code that was already linked stays valid."""
        self._link = None

    @property
    def is_closed(self) -> bool:
        """Whether `close` was called."""
        return self._link is None

    @property
    def handle(self) -> object:
        """The `nvJitLinkHandle` as an int, or the driver's `CUlinkState`; 0 once closed."""
        link = self._link
        return link.handle.value if link else 0

    @classmethod
    def which_backend(cls) -> CompilerBackendType:
        """Return NVJITLINK if nvJitLink 12.3 or newer is installed, and otherwise DRIVER."""
        return CompilerBackendType.NVJITLINK if link_backends.has_nvjitlink() else CompilerBackendType.DRIVER

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Linker cannot be pickled. Pickle the ObjectCode that it links.")

    def _open(self) -> link_backends.NvJitLink | link_backends.DriverLink:
        if (link := self._link) is None:
            raise RuntimeError("This Linker has been closed.")
        return link

    def _log(self, kind: str) -> str:
        if self._final_logs:
            return self._final_logs[kind]
        with self._lock:
            return self._open().log(kind)

    def _check_target(self, target: str) -> None:
        if target not in ("cubin", "ptx", "ltoir"):
            raise ValueError(f'Unsupported target_type {target!r}: a link yields "cubin", "ptx" or "ltoir".')
        if target == "ptx" and self._options.incremental:
            raise ValueError('An incremental link cannot yield "ptx".')
        if target == "ltoir" and not self._options.link_time_optimization:
            raise ValueError('Linking to "ltoir" needs link_time_optimization=True.')
        if target == "ltoir" and any(code.code_type in ("ptx", "cubin") for code in self._inputs):
            raise ValueError('Linking to "ltoir" would lose the "ptx" and "cubin" inputs, which hold no LTO code.')
