"""Dataclass fields that carry their compiler flag and their line of documentation."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, get_args, get_origin

from cuda.core._driver.errors import CUDAError
from cuda.core._execution.device import Device
from cuda.core._support.values import tabulate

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


def tabulated(cls: type[_Options]) -> type[_Options]:
    """Decorate a dataclass of options: add their descriptions to its docstring, and prepare it for `values.given`."""
    fields = table(cls)
    rows = (f"    {field.name}\n        {field.metadata['doc']}\n" for field in fields)
    cls.__doc__ = f"{(cls.__doc__ or '').rstrip()}\n\n    Attributes\n    ----------\n{''.join(rows)}"
    tabulate(cls, fields, [field.name for field in fields if _takes_many(field)])
    return cls


def table(cls: type) -> list[dataclasses.Field[Any]]:
    return list(dataclasses.fields(cls))


def _takes_many(field: dataclasses.Field[Any]) -> bool:
    return any(get_origin(choice) in (Sequence, Mapping) for choice in get_args(field.type))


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
