"""Checks for the numbers and choices in options, whose errors name the field."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from enum import Enum
from typing import Any, TypeVar

E = TypeVar("E", bound=Enum)


def as_integer(name: str, value: Any, low: int, high: int = 2**32 - 1) -> int:
    """`value` as an int from `low` to `high` inclusive."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    if not low <= (number := operator.index(value)) <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {number}.")
    return number


def as_integers(name: str, values: Any, low: int, high: int = 2**32 - 1) -> tuple[int, ...]:
    if not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a tuple of ints, not {type(values).__name__}")
    return tuple(as_integer(f"{name}[{index}]", value, low, high) for index, value in enumerate(values))


def as_member(name: str, kind: type[E], value: object, error: type[Exception] = ValueError) -> E:
    """A member of `kind`, given as itself or by its name in either case. Anything else raises `error`."""
    if isinstance(value, kind):
        return value
    if isinstance(value, str) and value.upper() in kind.__members__:
        return kind[value.upper()]
    choices = ", ".join(repr(member.name.lower()) for member in kind)
    raise error(f"{name} must be a member of {kind.__name__} or one of {choices}, not {value!r}.")
