"""Element types: DLPack's (code, bits, lanes) packed into an integer, to and from NumPy's dtypes."""

from __future__ import annotations

from cuda.core._support.lazy import import_module, numpy

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from numpy import dtype as DType

NO_ELEMENT = 0
MAX_FIELDS = 16_384
MAX_NESTING = 32

_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_ROWS = [
    *((f"int{bits}", 0, bits) for bits in (8, 16, 32, 64)),
    *((f"uint{bits}", 1, bits) for bits in (8, 16, 32, 64)),
    *((f"float{bits}", 2, bits) for bits in (16, 32, 64)),
    ("bfloat16", 4, 16),
    *((f"complex{bits}", 5, bits) for bits in (64, 128)),
    ("bool", 6, 8),
    *((f"float8_{name}", code, 8) for code, name in enumerate(_FLOAT8, start=7)),
]
ELEMENTS = {name: code | bits << 8 | 1 << 16 for name, code, bits in _ROWS}
_NAMES = {element: name for name, element in ELEMENTS.items()}

# Filled as types are met, because naming a dtype is slow. Both hold at most one entry for each row.
KNOWN_ELEMENTS: dict[DType[Any], int] = {}
_known_dtypes: dict[int, DType[Any]] = {}


def element_of(dtype: DType[Any]) -> int:
    """The element type of `dtype`, or NO_ELEMENT for one that DLPack lacks: records, dates, foreign byte orders."""
    element = KNOWN_ELEMENTS.get(dtype)
    if element is None:
        element = ELEMENTS.get(dtype.name, NO_ELEMENT) if dtype.isnative else NO_ELEMENT
        if element:
            KNOWN_ELEMENTS[dtype] = element
    return element


def element_name(element: int) -> str:
    """The NumPy name of an element type, or else its DLPack fields."""
    return (
        _NAMES.get(element) or f"DLPack type (code {element & 255}, {element >> 8 & 255} bits, {element >> 16} lanes)"
    )


def dtype_of(element: int) -> DType[Any]:
    """The NumPy dtype of an element type. Raises NotImplementedError if there is none."""
    if element not in _known_dtypes:
        name = element_name(element)
        if element not in _NAMES:
            raise NotImplementedError(f"NumPy has no dtype for {name}. Use view(dtype=...) to choose one of its size.")
        try:
            scalar = getattr(import_module("ml_dtypes"), name) if name.startswith(("bfloat", "float8")) else name
        except (ImportError, AttributeError):
            raise NotImplementedError(f"The dtype {name} needs a recent ml_dtypes: pip install -U ml_dtypes") from None
        _known_dtypes[element] = numpy.dtype(scalar)
    return _known_dtypes[element]


def as_dtype(value: object) -> DType[Any]:
    """`value` as a dtype whose elements can be copied as bytes. The names of the ml_dtypes types work too."""
    if isinstance(value, str) and value in ELEMENTS:
        return dtype_of(ELEMENTS[value])
    dtype: DType[Any] = numpy.dtype(value)
    if dtype.hasobject:
        raise TypeError(f"The dtype {dtype} holds references to Python objects, which mean nothing to a GPU.")
    return dtype


def interface_dtype(interface: dict[str, Any]) -> DType[Any]:
    """The dtype in an array interface. Its `descr` gives the fields of a record, with unnamed ones for padding."""
    typestr, descr = interface["typestr"], interface.get("descr")
    _check_typestr(typestr)
    dtype = as_dtype(typestr)
    if dtype.kind != "V" or not descr or (_count_fields(descr, MAX_NESTING) == 1 and descr[0] == ("", typestr)):
        return dtype
    record = as_dtype(numpy.lib.format.descr_to_dtype(descr))
    if record.itemsize != dtype.itemsize:
        raise ValueError(f"The array interface's descr has {record.itemsize} bytes, but its typestr is {typestr!r}.")
    return record


def _check_typestr(typestr: object) -> None:
    """NumPy would also read a count or a list of types here, of any length."""
    if not isinstance(typestr, str) or len(typestr) > 64 or "," in typestr or typestr.lstrip("<>|=") < "?":
        raise TypeError('A type in an array interface must be a short str such as "<f4".')


def _count_fields(descr: object, levels: int) -> int:
    """Check a `descr` for NumPy, which would unfold lists that hold one another without limit."""
    if not isinstance(descr, list):
        raise TypeError(f"The array interface's descr must be a list of fields, not {type(descr).__name__}.")
    count = 0
    for field in descr:
        if not isinstance(field, list | tuple) or len(field) not in (2, 3):
            raise TypeError("Each field in the array interface's descr must be (name, type) or (name, type, shape).")
        count += 1
        if isinstance(field[1], str):
            _check_typestr(field[1])
        elif levels:
            count += _count_fields(field[1], levels - 1)
        if count > MAX_FIELDS or not levels:
            raise ValueError(f"A record can have up to {MAX_FIELDS} fields, nested up to {MAX_NESTING} deep.")
    return count
