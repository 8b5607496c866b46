"""The C++ types whose name says what they hold: the built-in ones, and CUDA's floats, vectors and complex numbers."""

import os
import re
from typing import NamedTuple

from cuda.core._code.mangling import Type


class Element(NamedTuple):
    """A type that consists of `lanes` numbers of the dtype `scalar`.

    `kind` is its kind as a parameter. An array that is passed for a pointer to it must have `dtype`.
    """

    kind: str
    size: int
    alignment: int
    scalar: str | None = None
    lanes: int = 0
    dtype: str | None = None
    is_complex: bool = False


def _number(kind: str, size: int, scalar: str) -> Element:
    return Element(kind, size, size, scalar, 1, None if scalar.endswith("int128") else scalar)


def _integer(size: int, is_signed: bool) -> Element:
    return _number("integer", size, f"{'' if is_signed else 'u'}int{8 * size}")


def _vector(item: str, lanes: int, alignment: int = 0) -> Element:
    one = ELEMENTS[item]
    alignment = alignment or (one.size if lanes == 3 else min(one.size * lanes, 16))
    return one._replace(kind="record", size=one.size * lanes, alignment=alignment, lanes=lanes)


_POINTER = Element("pointer", 8, 8)
ELEMENTS = {
    "bool": _number("bool", 1, "bool"),
    "char": Element("integer", 1, 1),
    "std::byte": Element("integer", 1, 1),
    "cuda::std::byte": Element("integer", 1, 1),
    "signed char": _integer(1, True),
    "char8_t": _integer(1, False),
    "char16_t": _integer(2, False),
    "char32_t": _integer(4, False),
    "wchar_t": _integer(4, os.uname().machine != "aarch64"),
    "float": _number("float32", 4, "float32"),
    "double": _number("float64", 8, "float64"),
    "__half": _number("float16", 2, "float16"),
    "__nv_bfloat16": _number("bfloat16", 2, "bfloat16"),
}
for _name, _size in {"char": 1, "short": 2, "int": 4, "long": 8, "long long": 8, "__int128": 16}.items():
    ELEMENTS.setdefault(_name, _integer(_size, True))
    ELEMENTS[f"unsigned {_name}"] = _integer(_size, False)

for _name, _scalar in {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2", "e8m0": "float8_e8m0fnu"}.items():
    ELEMENTS[f"__nv_fp8_{_name}"] = _number("record", 1, _scalar)
    ELEMENTS |= {f"__nv_fp8x{lanes}_{_name}": _vector(f"__nv_fp8_{_name}", lanes) for lanes in (2, 4)}

for _name in ("__half", "__nv_bfloat16"):
    ELEMENTS |= {f"{_name}{end}": _vector(_name, lanes) for end, lanes in {"_raw": 1, "2": 2, "2_raw": 2}.items()}

_VECTORS = {"char": "signed char", "float": "float", "double": "double"}
for _name in ("char", "short", "int", "long", "long long"):
    _VECTORS = {_name.replace(" ", ""): _name, f"u{_name.replace(' ', '')}": f"unsigned {_name}"} | _VECTORS
for _name, _item in _VECTORS.items():
    ELEMENTS |= {f"{_name}{lanes}": _vector(_item, lanes) for lanes in (1, 2, 3, 4)}
    if ELEMENTS[_item].size == 8:
        ELEMENTS |= {f"{_name}4_{alignment}a": _vector(_item, 4, alignment) for alignment in (16, 32)}
ELEMENTS["dim3"] = ELEMENTS["uint3"]

for _item, _dtype in {"float": "complex64", "double": "complex128", "__half": None, "__nv_bfloat16": None}.items():
    _pair = _vector(_item, 2)._replace(dtype=_dtype or ELEMENTS[_item].dtype, is_complex=True)
    ELEMENTS |= {f"{scope}::complex<{_item}>": _pair for scope in ("cuda", "cuda::std", "thrust")}
    ELEMENTS[f"std::complex<{_item}>"] = _pair._replace(alignment=ELEMENTS[_item].size)


def element_of(cpp: Type) -> Element | None:
    """Describe a type, or an array's items, if the name is enough."""
    if cpp.target or (cpp.bare.endswith("*") and not cpp.bare.endswith("::*")):
        return _POINTER
    atomic = re.match(r"cuda::(?:std::)?atomic<([\w ]+)[,>]", cpp.bare)
    return None if cpp.is_local or cpp.is_opaque else ELEMENTS.get(atomic[1] if atomic else cpp.bare)
