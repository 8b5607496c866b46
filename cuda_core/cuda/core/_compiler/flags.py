"""Dataclass fields that carry their compiler flag and their line of documentation."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar, get_args, get_origin

from cuda.core._driver.errors import CUDAError
from cuda.core._execution.device import Device
from cuda.core._support.values import present

_Options = TypeVar("_Options")


def option(flag: str | None, doc: str, *, default: str | None = None, **other_backends: Any) -> Any:
    """Declare an option.

    A flag is a format string. With no field it is a switch. `{bool}` (true, false), `{bit}` (1, 0) and `{level}`
    (3, 0) spell out both settings. `{value}` repeats the flag for each item of a list, which an option takes only if
    its annotation says so.

    `other_backends` gives the flag for another compiler, such as `nvvm="-g"`. None there means that the compiler
    accepts the option but needs no flag for it, and no entry means that it refuses the option.
    """
    return dataclasses.field(default=default, metadata={"flag": flag, "doc": doc, **other_backends})


def documented(cls: type[_Options]) -> type[_Options]:
    """Append every option's description to the class's docstring."""
    kind: type = cls
    rows = (f"    {field.name}\n        {field.metadata['doc']}\n" for field in table(kind))
    cls.__doc__ = f"{(cls.__doc__ or '').rstrip()}\n\n    Attributes\n    ----------\n{''.join(rows)}"
    return cls


@functools.lru_cache(maxsize=16)
def table(cls: type) -> list[dataclasses.Field[Any]]:
    """Return the declared options of a class, without the fields that a subclass adds."""
    return [field for field in dataclasses.fields(cls) if "flag" in field.metadata]


@functools.lru_cache(maxsize=16)
def _columns(cls: type) -> tuple[list[dataclasses.Field[Any]], tuple[str, ...]]:
    return table(cls), tuple(field.name for field in table(cls))


def given(options: Any) -> list[tuple[dataclasses.Field[Any], Any]]:
    """Return the options that ask for something: not None, and not False where False is merely the default.

    An option that takes one value and has several raises `TypeError`, as a compiler would silently use the last.
    """
    kind: type = type(options)
    chosen = []
    fields, names = _columns(kind)
    for index, value in present(options, names):
        field = fields[index]
        if not isinstance(value, (str, bytes, int)) and _is_many(value) and not _takes_many(field):
            raise TypeError(
                f"Option {field.name} takes one value, not {value!r}. Build once for each value that you need."
            )
        if value is not False or (field.metadata["flag"] or "").endswith(("{bool}", "{bit}")):
            chosen.append((field, value))
    return chosen


def _is_many(value: object) -> bool:
    return isinstance(value, Iterable) and getattr(value, "ndim", None) != 0


@functools.cache
def _takes_many(field: dataclasses.Field[Any]) -> bool:
    return any(get_origin(choice) in (Sequence, Mapping) for choice in get_args(field.type))


def as_list(value: Any) -> list[Any]:
    """Read an option that holds nothing, one item or several."""
    if value is None or value is False:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def render(name: str, flag: str | None, value: Any) -> list[str]:
    """Return the compiler flags for one option, from the format that `option` describes."""
    if flag is None or value is None:
        return []
    if "{value}" not in flag:
        if "{" not in flag and not value:
            return []
        return [flag.format(bool=str(bool(value)).lower(), bit=int(bool(value)), level=3 * bool(value))]
    if isinstance(value, str) and "\0" not in value:
        return [flag.replace("{value}", value)]
    items = [os.fsdecode(item) if isinstance(item, bytes | os.PathLike) else item for item in as_list(value)]
    for item in items:
        if not (isinstance(item, str) or hasattr(item, "__index__")) or "\0" in str(item):
            raise TypeError(f"Option {name} takes text without NUL or an integer, not {item!r}.")
    return [flag.format(value=item) for item in items]


class DeviceArch(str):
    """An architecture that nobody chose, so it may follow the current device. It is empty until a GPU is asked."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def current_arch() -> DeviceArch:
    """Return the current device's architecture, such as "sm_90"."""
    try:
        return DeviceArch(f"sm_{Device().arch}")
    except CUDAError as error:
        raise CUDAError(
            f'{error}\nTo compile or link without a GPU, name the architecture in the options: arch="sm_90".',
            error.code,
        ) from None
