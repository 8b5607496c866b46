"""Descriptors that make a family of driver attributes into a table, in the body of an `AttributeOwner`."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, overload

from cuda.core._driver.attribute_rows import Row

T = TypeVar("T", bound=int)


class Attribute(Row, Generic[T]):
    """One row: the driver's attribute `code`, as a `kind`. It needs a driver for CUDA `since` or later."""

    def __init__(self, kind: Callable[[int], T], code: int, doc: str, since: int = 0) -> None:
        super().__init__(code, kind is bool, since)
        self.kind, self.__doc__ = kind, doc

    if TYPE_CHECKING:

        @overload
        def __get__(self, instance: None, owner: type | None = None) -> Self: ...
        @overload
        def __get__(self, instance: object, owner: type | None = None) -> T: ...
        def __get__(self, instance: Any, owner: type | None = None) -> Self | T: ...

    def __set__(self, instance: Any, value: Any) -> None:
        raise AttributeError(f"{self.name} is read-only")


class WritableAttribute(Attribute[T]):
    """A row that can be set."""

    def __set__(self, instance: Any, value: T) -> None:
        try:
            instance._write(self.code, self.kind(operator.index(value)))
        except OverflowError:
            raise OverflowError(f"{self.name} cannot be set to {value}, which is out of its range.") from None
