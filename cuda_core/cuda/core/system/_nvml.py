"""The descriptors that make each of NVML's readings a table row."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import StrEnum
from functools import cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Never, Self, TypeVar, overload

from cuda.core.system._calls import BaseRecord, BaseRow, NvmlObject

T = TypeVar("T")


def check_index(kind: str, index: int, count: int) -> None:
    if not 0 <= operator.index(index) < count:
        raise ValueError(f"There is no {kind} {index}: the device has {count}, numbered from 0.")


def as_number(name: str, value: Any) -> Any:
    """Check a value for a GPU's setting. A string such as "off" would count as true, and turn the setting on."""
    if not hasattr(value, "__int__") or value % 1:
        raise TypeError(f"{name} takes a whole number or a bool, not {value!r}.")
    return value


def set_bits(words: Iterable[int]) -> list[int]:
    """The positions of the ones in a bit mask made of 64-bit words."""
    return [64 * index + bit for index, word in enumerate(words) for bit in range(64) if word >> bit & 1]


class Choice(StrEnum):
    """An enum of strings whose members carry their number in nvml.h, since cuda-bindings' names differ by release."""

    _code: int

    def __new__(cls, value: str, code: int = 0) -> Self:
        member = str.__new__(cls, value)
        member._value_, member._code = value, code
        return member

    @classmethod
    def _missing_(cls, value: object) -> Never:
        raise ValueError(f"{value!r} is not a valid {cls.__name__}. Use one of: {', '.join(cls)}.")

    @classmethod
    @cache
    def _codes(cls) -> dict[Any, int]:
        return {member: member._code for member in cls}

    @classmethod
    @cache
    def _find(cls, code: int) -> Self | None:
        return next((member for member in cls if member._code == code), None)

    @classmethod
    @cache
    def _decode(cls, code: int) -> Self:
        """Return the member for one of NVML's numbers, or UNKNOWN if the enum has that."""
        member = cls._find(code) or cls.__members__.get("UNKNOWN")
        if member is None:
            raise RuntimeError(f"NVML reported {cls.__name__} {code}, which this release does not know.")
        return member

    @classmethod
    def _unpack(cls, mask: int) -> list[Self]:
        """Return the members whose bits are set in `mask`."""
        return [member for member, code in cls._codes().items() if code & mask]


class Row(BaseRow, Generic[T]):
    """A read-only attribute that is declared in one line. Its value and type come from `convert`."""

    def __init__(self, convert: Callable[[Any], T], doc: str, function: str, member: str, *arguments: int) -> None:
        super().__init__(convert, function, member, *arguments)
        self.__doc__ = doc

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = f"{owner.__name__}.{name}"

    if TYPE_CHECKING:

        @overload
        def __get__(self, instance: None, owner: type | None = None) -> Self: ...
        @overload
        def __get__(self, instance: object, owner: type | None = None) -> T: ...
        def __get__(self, instance: object, owner: type | None = None) -> Self | T: ...

    def __set__(self, instance: Any, value: Never) -> None:
        raise AttributeError(f"{self._name} is read-only.")


class Reading(Row[T]):
    """An attribute of a `NvmlObject` that calls NVML's `device_get_<source>` each time it is read.

    A source such as "is_on" calls `device_is_on`, and one such as "mode.value" takes that member of the result.
    """

    def __init__(self, convert: Callable[[Any], T], source: str, doc: str, *arguments: int) -> None:
        self._source, _, member = source.partition(".")
        prefix = "device_" if source.startswith("is_") else "device_get_"
        super().__init__(convert, doc, prefix + self._source, member, *arguments)


class Setting(Reading[T]):
    """A `Reading` that is assigned through `device_set_<source>`."""

    def __set__(self, instance: NvmlObject, value: T) -> None:
        instance._call(f"device_set_{self._source}", self._convert(as_number(self._name, value)))


class Part(Row[T]):
    """An attribute of a device that is another `NvmlObject`, of class `kind`, with the same handle."""

    def __init__(self, kind: type[T], doc: str) -> None:
        super().__init__(kind, doc, "", "")


class Field(Row[T]):
    """An attribute of a `Record`: that `member` of its NVML structure."""

    def __init__(self, convert: Callable[[Any], T], member: str, doc: str) -> None:
        super().__init__(convert, doc, "", member)


class Record(BaseRecord):
    """Values that NVML reported at one moment."""

    _structure: Any
    _sources: ClassVar[dict[str, str]] = {}  # The member that each `Field` reads.

    def __init_subclass__(cls) -> None:
        if own := {name: row._member for name, row in vars(cls).items() if isinstance(row, Field)}:
            cls._sources = own

    @classmethod
    def _copy(cls, structure: Any) -> dict[str, Any]:
        return {member: getattr(structure, member) for member in cls._sources.values()}

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self, NvmlObject):  # Its handle is an address in this process only.
            raise TypeError(f"cannot pickle {type(self).__name__!r} object")
        state = vars(self) | {"_members": self._copy(self._structure)}
        del state["_structure"]
        return object.__new__, (type(self),), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        BaseRecord.__init__(self, SimpleNamespace(**vars(self).pop("_members")))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in self._sources)})"


class Item(Record):
    """A record from an array. It copies its members, as an item of an array need not keep the array alive."""

    def __init__(self, structure: Any) -> None:
        super().__init__(SimpleNamespace(**self._copy(structure)))


class Records(BaseRecord, Sequence[T]):
    """A fixed sequence of records. Unpacking them can take longer than NVML took, so it waits for the first use."""

    _structure: Any
    _records: tuple[T, ...]  # A default here, or a cached property, would slow each read.

    def _unpack(self, structure: Any) -> Iterable[T]:
        return list(structure)

    def _unpacked(self) -> tuple[T, ...]:
        if not hasattr(self, "_records"):
            self._records = tuple(self._unpack(self._structure))
        return self._records

    def __len__(self) -> int:
        try:
            return len(self._records)
        except AttributeError:
            return len(self._unpacked())

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[T]: ...
    def __getitem__(self, index: int | slice) -> T | Sequence[T]:
        try:
            return self._records[index]
        except AttributeError:
            return self._unpacked()[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ((),), {"_records": self._unpacked()}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self)})"


def items(array: Any) -> Iterator[Any]:
    """The structures of a cuda-bindings array."""
    return (array[index] for index in range(len(array)))


def embedded_items(structure: Any, member: str, count: int, itemsize: int) -> Iterator[Any]:
    """The items of an array inside a structure, of which cuda-bindings 13.3 shows only the first."""
    first = getattr(structure, member)
    for index in range(count):
        yield type(first).from_ptr(first.ptr + index * itemsize)
