"""Join compiled code into something that loads."""

cimport cython

import threading

from cuda.core._code import images, kernel_facts, object_code
from cuda.core._code.object_code import ObjectCode
from cuda.core._code.type_record import for_linking
from cuda.core._compiler import toolkit
from cuda.core._compiler.backends import link_backends
from cuda.core._compiler.linker_options import LinkerOptions
from cuda.core._support.enums import CompilerBackendType
from cuda.core._support.options import as_options

cdef object NVJITLINK = CompilerBackendType.NVJITLINK, DRIVER = CompilerBackendType.DRIVER


cdef class Linker:
    """Linker(*object_codes, options=None)\n--\n
    Links one or more `ObjectCode`s with nvJitLink, or with the driver where nvJitLink is missing.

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

    cdef object state  # A link of `link_backends`, or None once closed.
    cdef object raw_handle, error_log_size, info_log_size  # The link's, which are at hand here.
    cdef object lock  # It is held while the link is finished or its logs are read.
    cdef object options
    cdef tuple inputs
    cdef list facts
    cdef dict final_logs
    cdef dict __dict__
    cdef object __weakref__

    def __cinit__(self):
        self.lock, self.final_logs = threading.Lock(), {}

    def __init__(self, *object_codes: ObjectCode, options: LinkerOptions | dict[str, Any] | None = None) -> None:
        if self.inputs is not None:
            raise TypeError("A Linker's inputs are immutable: make a new one.")
        if not object_codes:
            raise ValueError("A Linker needs at least one ObjectCode.")
        for code in object_codes:
            if not isinstance(code, ObjectCode):
                raise TypeError(f"A Linker's inputs must be ObjectCode, not {type(code).__name__}.")
        self.facts, self.options = [], as_options(LinkerOptions, options)
        link = link_backends.start(self.options)
        needs_runtime = False
        for index, code in enumerate(object_codes):
            try:
                image = images.prepare(code._read(), code.code_type)
                # nvJitLink leaves out a finished cubin, whose types must not be taken for those of other kernels that
                # have the same names.
                if not (images.is_executable(image) and isinstance(link, link_backends.NvJitLink)):
                    loadable = image if code.code_type in object_code.LOADABLE_TYPES else b""
                    self.facts.append(kernel_facts.read(loadable, code._record))
            except (OSError, ValueError) as error:
                raise link.refusal(f"Cannot link {code._label()}: {error}") from None
            link.add(for_linking(image), code.code_type, code.name or f"input {index}")
            needs_runtime |= b"__cudaCDP2" in image
        if needs_runtime and all([code.code_type != "library" for code in object_codes]):
            with open(toolkit.device_runtime(), "rb") as file:
                link.add(file.read(), "library", "libcudadevrt.a")
        self.error_log_size, self.info_log_size = link.log_sizes["error"], link.log_sizes["info"]
        self.inputs, self.raw_handle, self.state = object_codes, link.handle.value, link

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
        with self.lock:
            link = self.opened()
            self.check_target(target)
            code = link.finish(target)
            self.final_logs.update({kind: link.log(kind) for kind in ("info", "error")})
        code, record = kernel_facts.attach(code, target, kernel_facts.merge(self.facts))
        mapping = {name: symbol for each in self.inputs for name, symbol in each.symbol_mapping.items()}
        return object_code.create(code, target, self.options.name, mapping, record)

    def get_error_log(self) -> str:
        """Return the errors so far. The log of a finished link outlives `close`."""
        return self.log("error", self.error_log_size)

    def get_info_log(self) -> str:
        """Return the other messages so far, such as those of `verbose` and `time`."""
        return self.log("info", self.info_log_size)

    def close(self) -> None:
        """Release the linker's state. Code that was already linked stays valid."""
        with cython.critical_section(self):
            link, self.state = self.state, None
        del link

    @property
    def is_closed(self) -> bool:
        """Whether `close` was called."""
        return self.state is None

    @property
    def handle(self) -> object:
        """The `nvJitLinkHandle` as an int, or the driver's `CUlinkState`; 0 once closed."""
        return 0 if self.state is None else self.raw_handle

    @classmethod
    def which_backend(cls) -> CompilerBackendType:
        """Return NVJITLINK if nvJitLink 12.3 or newer is installed, and otherwise DRIVER."""
        return NVJITLINK if link_backends.has_nvjitlink() else DRIVER

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Linker cannot be pickled. Pickle the ObjectCode that it links.")

    def _open(self) -> Any:
        return self.opened()

    cdef object opened(self):
        with cython.critical_section(self):
            link = self.state
        if link is None:
            raise RuntimeError("This Linker has been closed.")
        return link

    cdef str log(self, str kind, object size):
        if self.final_logs and kind in self.final_logs:
            return self.final_logs[kind]
        self.lock.acquire()
        try:
            link = self.opened()
            return link.log(kind) if <size_t>size() > 1 else ""
        finally:
            self.lock.release()

    cdef int check_target(self, str target) except -1:
        if target not in ("cubin", "ptx", "ltoir"):
            raise ValueError(f'Unsupported target_type {target!r}: a link yields "cubin", "ptx" or "ltoir".')
        if target == "ptx" and self.options.incremental:
            raise ValueError('An incremental link cannot yield "ptx".')
        if target == "ltoir" and not self.options.link_time_optimization:
            raise ValueError('Linking to "ltoir" needs link_time_optimization=True.')
        if target == "ltoir" and {code.code_type for code in self.inputs} & {"ptx", "cubin"}:
            raise ValueError('Linking to "ltoir" would lose the "ptx" and "cubin" inputs, which hold no LTO code.')
        return 0
