"""Comparing a NumPy record or a ctypes structure with the struct that a kernel takes."""

import ctypes
from typing import Any

import numpy as np

from cuda.core._code.signature import Parameter

# What a record may use for a member that NumPy or ctypes cannot spell. The sign of an integer never counts.
_STAND_INS = {("int16", "float16"), ("int16", "bfloat16"), ("int8", "bool"), ("bool", "int8")}
_MOST_LANES = 256


def difference(record: Any, parameter: Parameter) -> str | None:
    """Say how a dtype or a ctypes type of the right size differs from the parameter, if it is known to."""
    dtype = record if isinstance(record, np.dtype) else _dtype_of_ctype(record)
    if not _is_native(dtype):
        return "Its bytes are in the wrong order for a GPU."
    members = parameter.members
    if parameter.scalar:
        step = dtype.itemsize // parameter.lanes if parameter.lanes else dtype.itemsize
        members = tuple((lane * step, parameter.scalar) for lane in range(min(parameter.lanes or 1, _MOST_LANES)))
    for offset, wanted in members:
        given = _number_at(dtype, offset % dtype.itemsize)
        pair = (given.removeprefix("u"), wanted.removeprefix("u"))
        is_unspellable = "int" in given and wanted.startswith(("float8", "int128", "uint128"))
        if given != "bytes" and pair[0] != pair[1] and pair not in _STAND_INS and not is_unspellable:
            return f"At byte {offset} it has {given}, where the kernel has {wanted}."
    return None


def could_hold(name: str, itemsize: int, parameter: Parameter) -> bool:
    """Whether plain numbers of the dtype `name` could be the members of the struct that is pointed to."""
    if parameter.members:
        scalars = {wanted.removeprefix("u") for _, wanted in parameter.members}
        return parameter.members[0][0] == 0 and scalars == {name.removeprefix("u")}
    alignment = parameter.pointee_alignment
    # A struct is aligned as its widest member, unless it is a vector. A 16-bit float is an integer inside.
    is_vector = alignment > itemsize and (alignment > 8 or alignment == parameter.pointee_size)
    return (itemsize == alignment or is_vector) and (itemsize < 4 or parameter.is_integral in (None, "int" in name))


def _is_native(dtype: np.dtype[Any]) -> bool:
    return all(_is_native(dtype[name].base) for name in dtype.names) if dtype.names else dtype.base.isnative


def _number_at(dtype: np.dtype[Any], offset: int) -> str:
    """The name of the number that starts at `offset`, or of what is there instead."""
    dtype = dtype.base
    offset %= dtype.itemsize
    if dtype.fields is not None:
        fields = [(field, offset - start) for field, start, *_ in dtype.fields.values()]
        return next((_number_at(field, at) for field, at in fields if 0 <= at < field.itemsize), "no field")
    if dtype.kind in "SU" or dtype.type is np.void:
        return "bytes"
    if dtype.kind == "c":
        return _number_at(np.dtype(f"f{dtype.itemsize // 2}"), offset)
    return "the middle of a field" if offset else "int64" if dtype.kind in "mM" else dtype.name


def _dtype_of_ctype(cls: Any) -> Any:
    """NumPy's own conversion refuses pointers and bit-fields. What is no plain number counts as bytes here."""
    if issubclass(cls, ctypes.Array):
        return np.dtype((_dtype_of_ctype(cls._type_), cls._length_))
    if issubclass(cls, ctypes.Structure):
        rows = [row for base in cls.__mro__ for row in vars(base).get("_fields_", ())]
        if rows and all(len(row) == 2 for row in rows) and len(dict(rows)) == len(rows):
            fields = {name: (_dtype_of_ctype(kind), getattr(cls, name).offset) for name, kind in rows}
            formats, offsets = zip(*fields.values(), strict=True)
            return np.dtype(
                {"names": [*fields], "formats": formats, "offsets": offsets, "itemsize": ctypes.sizeof(cls)}
            )
    elif isinstance(code := getattr(cls, "_type_", None), type) or code in ("P", "z", "Z"):
        return np.dtype(np.uintp)
    elif code is not None and code in "?bBhHiIlLqQfd":
        return np.dtype(cls)
    return np.dtype(f"V{ctypes.sizeof(cls)}")
