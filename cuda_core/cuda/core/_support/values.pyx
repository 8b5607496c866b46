# cython: binding=True
"""Checks for the numbers and choices in options, whose errors name the field."""

import operator
from collections.abc import Iterable

cdef dict members_of = {}  # For each enum, its members by their names in either case.


def as_integer(name: str, value: Any, low: int, high: int = 0xFFFFFFFF) -> int:
    """`value` as an int from `low` to `high` inclusive."""
    if type(value) is not int:
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be an int, not {type(value).__name__}")
        value = operator.index(value)
    if not low <= value <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {value}.")
    return value


def as_integers(name: str, values: Any, low: int, high: int = 0xFFFFFFFF) -> tuple[int, ...]:
    if type(values) is tuple and all([type(value) is int and low <= value <= high for value in values]):
        return values
    if not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a tuple of ints, not {type(values).__name__}")
    return tuple([as_integer(f"{name}[{index}]", value, low, high) for index, value in enumerate(values)])


def as_member(name: str, kind: Any, value: object, error: type[Exception] = ValueError) -> Any:
    """A member of the enum `kind`, given as itself or by its name in either case. Anything else raises `error`."""
    if type(value) is kind:
        return value
    if (members := members_of.get(kind)) is None:
        lower = {key.lower(): each for key, each in kind.__members__.items()}
        members = members_of[kind] = {**kind.__members__, **lower}
    if isinstance(value, str) and (member := members.get(value if value in members else value.upper())) is not None:
        return member
    choices = ", ".join([repr(member.name.lower()) for member in kind])
    raise error(f"{name} must be a member of {kind.__name__} or one of {choices}, not {value!r}.")


def rechecked(options: Any) -> Any:
    """A copy of a dataclass, in which the fields that were assigned after it was made are checked too."""
    copy = object.__new__(type(options))
    copy.__dict__.update(options.__dict__)
    copy.__post_init__()
    return copy


def present(options: Any, names: tuple[str, ...]) -> list[tuple[int, Any]]:
    """The position and the value of each of these attributes that is not None."""
    cdef Py_ssize_t index
    return [
        (index, value) for index in range(len(<tuple?>names)) if (value := getattr(options, names[index])) is not None
    ]
