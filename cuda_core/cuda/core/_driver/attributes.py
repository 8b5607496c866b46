"""Descriptors that make a family of driver attributes into a table."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar, overload

from cuda.core._driver.runtime import require_driver

T = TypeVar("T", bound=int)


class Attribute(Generic[T]):
    """One row: its owner's `_read(code)`, as a `kind`. It needs a driver for CUDA `since` or later."""

    def __init__(self, kind: Callable[[int], T], code: int, doc: str, since: int = 0) -> None:
        self.kind, self.code, self.since, self.__doc__ = kind, code, since, doc

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> T: ...
    def __get__(self, instance: Any, owner: type | None = None) -> Self | T:
        if instance is None:
            return self
        if self.since:
            require_driver(self.since, self.name)
        return self.kind(instance._read(self.code))

    def __set__(self, instance: Any, value: Any) -> None:
        raise AttributeError(f"{self.name} is read-only")


class WritableAttribute(Attribute[T]):
    """A row that is set through its owner's `_write(code, value)`."""

    def __set__(self, instance: Any, value: T) -> None:
        try:
            instance._write(self.code, self.kind(operator.index(value)))
        except OverflowError:
            raise OverflowError(f"{self.name} cannot be set to {value}, which is out of its range.") from None
