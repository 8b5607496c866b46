"""The one way in which `options` parameters are read."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypeVar

    T = TypeVar("T")


def as_options(cls: type[T], value: object) -> T:
    """`value` as an instance of the dataclass `cls`, from an instance, a dict of fields, or None for the defaults."""
    if isinstance(value, cls):
        return value
    if value is None:
        return cls()
    if isinstance(value, dict):
        return cls(**value)
    raise TypeError(f"options must be a {cls.__name__}, a dict or None, not {type(value).__name__}")
