"""Imports that wait for their first use, to keep `import cuda.core` fast, and the public names that they give."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any


def import_module(name: str) -> ModuleType:
    __import__(name)
    return sys.modules[name]


class LazyModule:
    """Stands for a module, which is imported when one of its attributes is first read."""

    def __init__(self, name: str) -> None:
        self.__name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):  # Introspection must not import anything.
            raise AttributeError(attribute)
        value = getattr(sys.modules.get(self.__name), attribute, self)
        if value is self:
            value = getattr(import_module(self.__name), attribute)
        setattr(self, attribute, value)
        return value


def publish(*classes: type, package: str = "cuda.core") -> None:
    """Make pickles name these classes by the public package that exports them, so that their modules can move."""
    for cls in classes:
        cls.__module__ = package


def lazy_exports(
    namespace: dict[str, Any], table: dict[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]], list[str]]:
    """A package's `__getattr__`, `__dir__` and `__all__`, from a table of each module and the names that it gives."""
    module_of = {name: module for module, names in table.items() for name in names.split()}

    def get(name: str) -> Any:
        if name not in module_of:
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        module = import_module(f"cuda.core.{module_of[name]}")
        namespace[name] = module if module_of[name] == name else getattr(module, name)
        return namespace[name]

    return get, lambda: sorted({*namespace, *module_of}), sorted(module_of)


numpy = LazyModule("numpy")
bindings = LazyModule("cuda.bindings.driver")
