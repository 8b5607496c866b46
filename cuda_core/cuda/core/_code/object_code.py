"""Compiled code, and the way from it to kernels and variables.

The modules that load and parse code are imported where they are first needed, because a program that only compiles,
or takes its code from the cache and passes it on, would otherwise pay for them.
"""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any, TypeAlias

from cuda.core._code import images, load_errors
from cuda.core._driver.errors import CUDAError
from cuda.core._support import upward
from cuda.core._support.lazy import LazyModule

if TYPE_CHECKING:
    from cuda.core._code.kernel import Kernel
    from cuda.core._code.kernel_names import Names
    from cuda.core._code.library import Library
    from cuda.core._code.signature import Signature
    from cuda.core._code.type_record import Facts
    from cuda.core._memory.buffer import Buffer

Module: TypeAlias = bytes | str | os.PathLike[str]  # Code, or the path of its file.

LOADABLE_TYPES = ("cubin", "ptx", "fatbin")  # The other types of code must be linked first.
_PICKLE_FORMAT = 2
_NO_MAPPING: dict[Any, Any] = {}  # Shared, as no mapping is ever changed.
_new = object.__new__
_loading = LazyModule("cuda.core._code.library")


class ObjectCode:
    """Compiled device code, from `Program.compile`, `Linker.link` or a `from_*` method.

    The driver loads it when a kernel, a variable or the handle is first needed, so that is when a missing file or
    damaged code raises `CUDAError`. It pickles, with its kernels' types.

    Each `from_*` method takes the code as bytes or as a file's path, a `name` for error messages, and a
    `symbol_mapping` from the names that `get_kernel` should accept to the symbols in the code.
    """

    __module__ = "cuda.core"  # Pickles name the class by this, so they survive a move of this file.
    __slots__ = ("__dict__", "__weakref__", "_code", "_code_type", "_name", "_record", "_symbol_mapping")

    # These are filled in on first use. None is a `Kernel`, which refers to its code: the cycle would delay the
    # unloading until a garbage collection.
    _checked_image: bytes | None = None
    _library: Library | None = None
    _facts: Facts | None = None
    _names: Names | None = None
    _mapping_as_text: dict[str, str] | None = None

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise RuntimeError("An ObjectCode comes from Program.compile, Linker.link or an ObjectCode.from_* method.")

    def __getstate__(self) -> tuple[Any, ...]:
        return _PICKLE_FORMAT, self._code, self._code_type, self._name, self._symbol_mapping, self._record

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if state[0] != _PICKLE_FORMAT:
            state = upward.old_pickles.upgrade(state)
        self._code: bytes | str = state[1]
        self._code_type: str = state[2]
        self._name: str = state[3]
        self._symbol_mapping: dict[Any, Any] = state[4]
        # This holds the kernels' types for code whose bytes cannot, such as LTO IR. Otherwise it is empty.
        self._record: str = state[5]

    @staticmethod
    def from_cubin(module: Module, *, name: str = "", symbol_mapping: dict[str, str] | None = None) -> ObjectCode:
        """Wrap a cubin given as bytes or a file's path."""
        return create(module, "cubin", name, symbol_mapping, "")

    @staticmethod
    def from_ptx(module: Module, *, name: str = "", symbol_mapping: dict[str, str] | None = None) -> ObjectCode:
        """Wrap PTX given as bytes, as text of several lines, or as a file's path."""
        if type(module) is not bytes and isinstance(module, str) and "\n" in module and ".version" in module:
            module = module.encode("utf-8", "surrogateescape")
        return create(module, "ptx", name, symbol_mapping, "")

    @staticmethod
    def from_ltoir(module: Module, *, name: str = "", symbol_mapping: dict[str, str] | None = None) -> ObjectCode:
        """Wrap LTO IR, for `Linker`, given as bytes or a file's path."""
        return create(module, "ltoir", name, symbol_mapping, "")

    @staticmethod
    def from_fatbin(module: Module, *, name: str = "", symbol_mapping: dict[str, str] | None = None) -> ObjectCode:
        """Wrap a fatbin given as bytes or a file's path."""
        return create(module, "fatbin", name, symbol_mapping, "")

    @staticmethod
    def from_object(module: Module, *, name: str = "", symbol_mapping: dict[str, str] | None = None) -> ObjectCode:
        """Wrap a host object file with device code, for `Linker`, given as bytes or a file's path."""
        return create(module, "object", name, symbol_mapping, "")

    @staticmethod
    def from_library(module: Module, *, name: str = "", symbol_mapping: dict[str, str] | None = None) -> ObjectCode:
        """Wrap a static library with device code, for `Linker`, given as bytes or a file's path."""
        return create(module, "library", name, symbol_mapping, "")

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
        return self._symbol_mapping.copy() if self._symbol_mapping else {}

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
        """A name for each kernel that `get_kernel` accepts, sorted. Only compressed code needs a GPU for this."""
        from cuda.core._code import kernel_names

        return kernel_names.readable(self._kernel_symbols(), self._lowered())

    def get_kernel(self, name: str | bytes) -> Kernel:
        """Return one of the kernels, loading the code if this is its first use.

        Args:
            name: The kernel's symbol, a name expression that was compiled, or its C++ name if only one kernel has it.

        Returns:
            A kernel for `launch`, which keeps this code loaded.

        Raises:
            CUDAError: No single kernel has that name, and the message lists the nearest. Or the code cannot be
                loaded: "ltoir", "object" and "library" code must be linked first.

        Example:
            >>> code = Program("namespace image { __global__ void blur(float* pixels, int size) {} }").compile()
            >>> print(code.get_kernel("blur").signature)
            image::blur(float*, int)
        """
        if type(name) is str and self._library and (kernel := self._library.known_kernel(name, self)):
            return kernel
        name = _as_text(name)
        symbol = self._lowered().get(name, name) if self._symbol_mapping else name
        if self._names:  # This spares the driver a search that fails.
            symbol = self._names.symbol_for(name, symbol)
        if (kernel := self._find_kernel(symbol, name)) is None:
            from cuda.core._code import kernel_names

            self._names = self._names or kernel_names.Names(self._kernel_symbols(), self._lowered())
            if (kernel := self._find_kernel(self._names.resolve(name), name)) is None:
                raise load_errors.not_found(f"the driver does not offer the kernel {name!r}.")
        return kernel

    def get_global(self, name: str | bytes) -> Buffer:
        """Return a `__device__`, `__constant__` or `__managed__` variable on the current device.

        Args:
            name: A symbol, a name expression, or a C++ name with all its namespaces.

        Returns:
            The variable's memory. The buffer keeps this code loaded.

        Raises:
            CUDAError: There is no such variable.

        Example:
            >>> Program("__device__ float weights[16];").compile().get_global("weights").size
            64
        """
        from cuda.core._code import kernel_names

        name, lowered = _as_text(name), self._lowered()
        symbol = lowered.get(name) or lowered.get(f"&{name}") or kernel_names.variable_symbol(name)
        if (buffer := self._load().find_global(symbol)) is None:
            raise load_errors.not_found(
                f"there is no device variable named {name!r}. Give its namespaces too, "
                f"or compile with name_expressions=['&{name}']."
            )
        return buffer

    def disassemble(self) -> str:
        """Return the machine code (SASS) of a cubin, or of each cubin in a fatbin. It needs nvdisasm, but no GPU.

        With `lineinfo` among the options, the listing names the lines of the source.
        """
        from cuda.core._code.disassembly import disassemble

        return disassemble(self._image(), self._label())

    def __repr__(self) -> str:
        handle = 0 if self._library is None else self._library.address
        return f"<ObjectCode handle={handle:#x} code_type={self._code_type!r}>"

    def _label(self) -> str:
        """Return the words that name this code in an error message."""
        name = self._name or (self._code if isinstance(self._code, str) else "")
        return f"the {self._code_type} {name!r}" if name else f"this {self._code_type}"

    def _read(self) -> bytes:
        if isinstance(self._code, bytes):
            return self._code
        with open(self._code, "rb") as file:
            return file.read()

    def _image(self) -> bytes:
        """Return the code's bytes, checked so that the driver can safely be given them."""
        if self._checked_image is None:
            if self._code_type not in LOADABLE_TYPES:
                raise load_errors.NeedsLinkingError(
                    f'"{self._code_type}" code must be linked first: Linker(code, ...).link("cubin").'
                )
            try:
                self._checked_image = images.prepare(self._read(), self._code_type)
            except (OSError, ValueError) as error:
                raise load_errors.unreadable(error, self._label()) from None
        return self._checked_image

    def _load(self) -> Library:
        if self._library is None:
            image = self._image()
            try:
                # If two threads get here, both use the library that was stored first.
                return vars(self).setdefault("_library", _loading.Library(image))  # type: ignore[no-any-return]
            except CUDAError as error:
                raise load_errors.with_advice(error, self._label(), image) from None
        return self._library

    def _holds(self, symbol: str) -> bool:
        """Whether the kernel with that symbol could be from this code, or from another copy of it."""
        return self._code_type in LOADABLE_TYPES and symbol in self._kernel_symbols()

    def _find_kernel(self, symbol: str, alias: str) -> Kernel | None:
        library = self._load()
        try:
            return library.find_kernel(symbol, alias, self)
        except CUDAError as error:  # The driver may put off loading until a kernel is asked for.
            raise load_errors.with_advice(error, self._label(), self._image()) from None

    def _kernel_symbols(self) -> list[str]:
        image = self._image()
        try:
            symbols = images.kernel_symbols(image)
        except ValueError as error:
            raise load_errors.unreadable(error, self._label()) from None
        return self._load().kernel_symbols() if symbols is None else symbols

    def _lowered(self) -> dict[str, str]:
        """Return `symbol_mapping` with every name expression and symbol as text."""
        if self._mapping_as_text is None:
            self._mapping_as_text = {_as_text(name): _as_text(symbol) for name, symbol in self._symbol_mapping.items()}
        return self._mapping_as_text

    def _kernel_facts(self) -> Facts:
        if self._facts is None:
            from cuda.core._code import kernel_facts

            self._facts = kernel_facts.read(self._image() if self._code_type in LOADABLE_TYPES else b"", self._record)
        return self._facts

    def _signature(self, symbol: str, sizes: tuple[int, ...]) -> Signature | None:
        """Describe a kernel whose parameters, according to the driver, have these sizes."""
        from cuda.core._code import kernel_facts

        return kernel_facts.signature(self._kernel_facts(), symbol, sizes)


def create(
    code: Module, code_type: str, name: str | None, symbol_mapping: dict[Any, Any] | None, record: str
) -> ObjectCode:
    self = _new(ObjectCode)
    self._code = code if type(code) is bytes else _as_bytes_or_path(code)
    self._code_type, self._name, self._record = code_type, name or "", record
    self._symbol_mapping = dict(symbol_mapping) if symbol_mapping else _NO_MAPPING
    return self


def _as_bytes_or_path(code: Any) -> bytes | str:
    if isinstance(code, str | os.PathLike):
        return os.fsdecode(code)
    try:
        return bytes(memoryview(code))
    except TypeError:
        raise TypeError(f"module must be bytes or a file's path, not {type(code).__name__}.") from None


def _as_text(name: object) -> str:
    if type(name) is str:
        text = name
    elif isinstance(name, (str, bytes)):
        text = os.fsdecode(name) if isinstance(name, bytes) else str.__str__(name)
    else:
        raise TypeError(f"A name must be str or bytes, not {type(name).__name__}.")
    if "\0" in text:
        raise ValueError(f"The name {text!r} has a NUL character.")
    return text
