"""Compiled code. What it needs beyond holding bytes is imported on first use."""

import os
import sys
from _thread import allocate_lock

from cuda.core._driver.errors import CUDAError
from cuda.core._support.lazy import LazyModule

_facts = LazyModule("cuda.core._code.kernel_facts")
_loading = LazyModule("cuda.core._code.loading")
_names = LazyModule("cuda.core._code.kernel_names")
_pickles = LazyModule("cuda.core._code.pickles")

cdef enum:
    PICKLE_FORMAT = 2


cdef class CodeFields:
    """The state of an `ObjectCode`."""

    cdef int fill(self, code, code_type, name, symbol_mapping, record) except -1:
        self._code, self._code_type, self._name = code, code_type, name
        # The record holds the kernels' types for code whose bytes do not, such as LTO IR. Otherwise it is empty.
        self._symbol_mapping, self._record = symbol_mapping, record
        self._prepared = self._facts = self._library = None
        self._lock = allocate_lock()
        # Kernels hold their code, so keeping them here would leave the unloading to the collector.
        self._symbols, self._signatures = {}, {}
        return 0

    cdef CodeFields twin(self):
        """An `ObjectCode` that shares what is known of this code, but is loaded apart, with variables of its own."""
        cdef CodeFields code = CodeFields.__new__(ObjectCode)
        code._code, code._code_type, code._name = self._code, self._code_type, self._name
        code._symbol_mapping, code._record, code._lock = self._symbol_mapping, self._record, self._lock
        code._symbols, code._signatures = self._symbols, self._signatures
        return code


class ObjectCode(CodeFields):
    """Compiled device code, from `Program.compile`, `Linker.link` or a `from_*` method.

    The driver loads it when a kernel, a variable or the handle is first needed. It pickles, with its kernels' types.
    """

    __slots__ = ()
    # Pickles name the class by this, so that they survive any move of this file.
    __module__ = "cuda.core"

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise RuntimeError("An ObjectCode comes from Program.compile, Linker.link or an ObjectCode.from_* method.")

    @staticmethod
    def _create(
        code: Module,
        code_type: str,
        name: str | None = "",
        symbol_mapping: dict[Any, Any] | None = None,
        record: str = "",
    ) -> ObjectCode:
        if isinstance(code, (str, os.PathLike)):
            code = os.fsdecode(code)
        elif not isinstance(code, bytes):
            try:
                code = bytes(memoryview(code))
            except TypeError:
                raise TypeError(f"module must be bytes or a file's path, not {type(code).__name__}.") from None
        self = ObjectCode.__new__(ObjectCode)
        (<CodeFields>self).fill(code, code_type, name or "", dict(symbol_mapping or {}), record)
        return self

    def __getstate__(self) -> tuple[Any, ...]:
        return PICKLE_FORMAT, self._code, self._code_type, self._name, self._symbol_mapping, self._record

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if state[0] != PICKLE_FORMAT:
            state = _pickles.upgrade(state)
        _, code, code_type, name, symbol_mapping, record = state
        (<CodeFields?>self).fill(code, code_type, name, symbol_mapping, record)

    @staticmethod
    def from_cubin(module: Module, *, name: str = "", symbol_mapping: dict[str, str] | None = None) -> ObjectCode:
        """Wrap a cubin given as bytes or a file's path. `symbol_mapping` maps kernel names to symbols."""
        return ObjectCode._create(module, "cubin", name, symbol_mapping)

    @staticmethod
    def from_ptx(module: Module, *, name: str = "", symbol_mapping: dict[str, str] | None = None) -> ObjectCode:
        """Wrap PTX given as bytes, as text of several lines, or as a file's path."""
        if isinstance(module, str) and "\n" in module and ".version" in module:
            module = module.encode("utf-8", "surrogateescape")
        return ObjectCode._create(module, "ptx", name, symbol_mapping)

    @staticmethod
    def from_ltoir(module: Module, *, name: str = "", symbol_mapping: dict[str, str] | None = None) -> ObjectCode:
        """Wrap LTO IR, for `Linker`, given as bytes or a file's path."""
        return ObjectCode._create(module, "ltoir", name, symbol_mapping)

    @staticmethod
    def from_fatbin(module: Module, *, name: str = "", symbol_mapping: dict[str, str] | None = None) -> ObjectCode:
        """Wrap a fatbin given as bytes or a file's path."""
        return ObjectCode._create(module, "fatbin", name, symbol_mapping)

    @staticmethod
    def from_object(module: Module, *, name: str = "", symbol_mapping: dict[str, str] | None = None) -> ObjectCode:
        """Wrap a host object file with device code, for `Linker`, given as bytes or a file's path."""
        return ObjectCode._create(module, "object", name, symbol_mapping)

    @staticmethod
    def from_library(module: Module, *, name: str = "", symbol_mapping: dict[str, str] | None = None) -> ObjectCode:
        """Wrap a static library with device code, for `Linker`, given as bytes or a file's path."""
        return ObjectCode._create(module, "library", name, symbol_mapping)

    @property
    def code(self) -> bytes | str:
        """The code's bytes, or the path that it was given as."""
        return self._code

    @property
    def code_type(self) -> str:
        """One of "cubin", "ptx", "ltoir", "fatbin", "object" and "library"."""
        return self._code_type

    @property
    def name(self) -> str:
        """The name given to the program, the linker or the `from_*` method."""
        return self._name

    @property
    def symbol_mapping(self) -> dict[str, str]:
        """A copy of the map from name expressions to symbols."""
        return dict(self._symbol_mapping)

    @property
    def handle(self) -> object:
        """The `CUlibrary`. Reading it loads the code."""
        try:
            return self._load().handle
        except ImportError:
            if sys.is_finalizing():  # Nothing can be imported any more, and a __del__ may still ask.
                return 0
            raise

    def get_module(self) -> object:
        """Return the `CUmodule` of this code in the current context, for driver calls that take no `CUlibrary`."""
        return self._load().get_module()

    @property
    def kernel_names(self) -> list[str]:
        """A name for each kernel that `get_kernel` accepts, sorted. A cubin or PTX needs no GPU for this."""
        return _names.readable(self._kernel_symbols(), self._lowered())

    def get_kernel(self, name: str | bytes) -> Kernel:
        """Return a kernel by its symbol, its name expression, or its C++ name if only one kernel has that.

        Otherwise raise `CUDAError` with the candidates. "ltoir", "object" and "library" code must be linked first.
        """
        name = _as_text(name)
        if name not in self._symbols:
            lowered = self._lowered()
            symbol = lowered.get(name, name)
            if (kernel := self._find_kernel(symbol)) is not None:
                self._symbols[name] = symbol
                return kernel
            self._symbols[name] = _names.resolve(name, self._kernel_symbols(), lowered)
        if (kernel := self._find_kernel(self._symbols[name])) is None:
            raise _names.not_found(f"the driver does not offer the kernel {name!r}.")
        return kernel

    def get_global(self, name: str | bytes) -> Buffer:
        """Return a `__device__`, `__constant__` or `__managed__` variable on the current device as a `Buffer`.

        `name` is a symbol, a name expression or a qualified C++ name. The buffer keeps the code loaded.
        """
        name, lowered = _as_text(name), self._lowered()
        symbol = lowered.get(name) or lowered.get(f"&{name}") or _names.variable_symbol(name)
        if (buffer := self._load().find_global(symbol)) is None:
            raise _names.not_found(
                f"there is no device variable named {name!r}. Give its namespaces too, "
                f"or compile with name_expressions=['&{name}']."
            )
        return buffer

    def __repr__(self) -> str:
        handle = 0 if self._library is None else self._library.address
        return f"<ObjectCode handle={handle:#x} code_type={self._code_type!r}>"

    def _read(self) -> bytes:
        if isinstance(self._code, bytes):
            return self._code
        with open(self._code, "rb") as file:
            return file.read()

    def _image(self) -> bytes:
        if self._prepared is None:
            self._prepared = _loading.read_image(self)
        return self._prepared

    def _load(self) -> Library:
        if self._library is None:
            with self._lock:
                if self._library is None:
                    self._library = _loading.load(self)
        return self._library

    def _find_kernel(self, symbol: str) -> Kernel | None:
        library = self._load()
        try:
            return library.find_kernel(symbol, self)
        except CUDAError as error:
            raise _loading.explained(error, self) from None

    def _kernel_symbols(self) -> list[str]:
        symbols = _loading.kernel_symbols(self)
        return self._load().kernel_symbols() if symbols is None else symbols

    def _lowered(self) -> dict[str, str]:
        return {_as_text(name): _as_text(symbol) for name, symbol in self._symbol_mapping.items()}

    def _kernel_facts(self) -> Facts:
        if self._facts is None:
            image = self._image() if self._code_type in ("cubin", "ptx", "fatbin") else b""
            self._facts = _facts.read(image, self._record)
        return self._facts

    def _signature(self, symbol: str, sizes: tuple[int, ...]) -> Signature | None:
        if (key := (symbol, sizes)) not in self._signatures:
            self._signatures[key] = _facts.signature(self._kernel_facts(), symbol, sizes)
        return self._signatures[key]


cdef str _as_text(name):
    if not isinstance(name, (str, bytes)):
        raise TypeError(f"A name must be str or bytes, not {type(name).__name__}.")
    text = os.fsdecode(name) if isinstance(name, bytes) else str.__str__(name)
    if "\0" in text:
        raise ValueError(f"The name {text!r} has a NUL character.")
    return text
