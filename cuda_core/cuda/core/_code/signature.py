"""What is known of a kernel's parameters."""

from collections.abc import Sequence
from typing import NamedTuple

from cuda.core._code import shapes
from cuda.core._code.elements import Element, element_of
from cuda.core._code.mangling import Type

# The C++ kinds that each kind of PTX parameter can stand for.
_AGREES = {
    "float32": {"float32"},
    "float64": {"float64"},
    "integer": {"integer", "bool"},
    "word": {"integer", "pointer"},
    "pointer": {"pointer"},
    "record": {"record", "array", "float16", "bfloat16"},
}
KINDS = frozenset({"unknown", "word"}.union(*_AGREES.values()))
_PTX_SPELLINGS = {
    "float32": "float",
    "float64": "double",
    "pointer": "<pointer>",
    "word": "<8-byte integer or pointer>",
}


class Parameter(NamedTuple):
    """One parameter of a kernel.

    `kind` is "integer" (enums too), "word" (an 8-byte integer or pointer), "bool", "float16", "bfloat16", "float32",
    "float64", "pointer", "array", "record" or "unknown". An "array" is an `Array`, an `mdspan` or a `span`: it has a
    `shape`, and is otherwise described as a pointer to its elements.

    `pointee` is the dtype that a pointer asks of an array, or None if any
    will do. `is_const` is False only where the kernel is known to be allowed to write through the pointer.

    The other fields describe the value or, for a pointer, what it points to. It consists of `lanes` numbers of the
    dtype `scalar`: one "uint64" for `size_t`, three "float32" for `float3`, and two for `complex<float>`, which also
    `is_complex`. `scalar` is None for anything else, such as `char`, `void` or a mixed struct. Then `members` has
    the offset and dtype of each number that is known to be in it, and `is_integral` says whether it is only integers,
    without gaps, or is None if that is not known. A pointer counts as one "uint64".
    `pointee_size` and `pointee_alignment` are in bytes, and 0 where they are not known.
    """

    spelling: str
    kind: str
    pointee: str | None = None
    is_const: bool = True
    scalar: str | None = None
    lanes: int = 0
    is_complex: bool = False
    pointee_size: int = 0
    pointee_alignment: int = 0
    members: tuple[tuple[int, str], ...] = ()
    is_integral: bool | None = None
    shape: shapes.Shape | None = None


class Signature(NamedTuple):
    """A kernel's name and parameters. `is_partial` says that the C++ type of some is not known."""

    name: str
    parameters: tuple[Parameter, ...]
    is_partial: bool

    def __str__(self) -> str:
        return f"{self.name}({', '.join(parameter.spelling for parameter in self.parameters)})"


def describe(
    name: str, sizes: Sequence[int], kinds: Sequence[str] | None, types: Sequence[Type] | None
) -> Signature | None:
    """Combine the driver's sizes, the kinds from PTX and the C++ types from a mangled name.

    The sizes are always right. If the kinds or the types disagree with them anywhere, they are dropped altogether:
    some compilers give kernels mangled names that do not describe their parameters.
    """
    if kinds is not None and not _kinds_fit(kinds, sizes):
        kinds = None
    known = kinds if kinds is not None else ["unknown"] * len(sizes)
    if types is not None and len(types) == len(sizes):
        parameters = tuple(filter(None, map(_checked, types, sizes, known)))
        if len(parameters) == len(sizes):
            return Signature(name, parameters, any((each.target or each).is_opaque for each in types))
    if kinds is None:
        return None
    return Signature(name, tuple(map(from_kind, kinds, sizes)), bool(sizes))


def _kinds_fit(kinds: Sequence[str], sizes: Sequence[int]) -> bool:
    fixed = {"float32": 4, "float64": 8, "word": 8, "pointer": 8}
    return len(kinds) == len(sizes) and all(fixed.get(kind, n) == n for kind, n in zip(kinds, sizes, strict=True))


def from_kind(kind: str, size: int) -> Parameter:
    """Describe a parameter whose C++ type is not known."""
    return Parameter(_PTX_SPELLINGS.get(kind) or f"<{size}-byte {'value' if kind == 'unknown' else kind}>", kind)


def from_type(cpp: Type, element: Element | None, kind: str) -> Parameter:
    """Describe a parameter from its C++ type.

    `element` describes the value, or what a pointer points to. Without one, a value is of the given `kind`.
    """
    if target := cpp.target:
        is_const = target.is_const or target.is_opaque or target.parameters is not None
        if target.target:
            return Parameter(cpp.spelling, "pointer", None, is_const, "uint64", 1, False, 8, 8)
        if element is None:
            return Parameter(cpp.spelling, "pointer", None, is_const)
        numbers = element.scalar, element.lanes * (target.repeats or 1), element.is_complex
        layout = element.size * target.repeats, element.alignment
        return Parameter(cpp.spelling, "pointer", element.dtype, is_const, *numbers, *layout)
    if element is None:
        return Parameter(cpp.spelling, kind)
    return Parameter(cpp.spelling, element.kind, None, True, element.scalar, element.lanes, element.is_complex)


def from_shaped(shaped: shapes.Shaped, pointer: Parameter) -> Parameter:
    """Describe a parameter that takes an array with its shape, from the description of a pointer to its elements."""
    return pointer._replace(spelling=shaped.spelling, kind="array", shape=shaped.shape)


def _checked(cpp: Type, size: int, ptx_kind: str) -> Parameter | None:
    """Describe a parameter from its C++ type, or return None if that type contradicts its size or its kind in PTX."""
    if (shaped := shapes.read(cpp, size)) and ptx_kind in ("record", "unknown"):
        return from_shaped(shaped, from_type(Type("", target=shaped.element), element_of(shaped.element), "pointer"))
    element = element_of(cpp.target or cpp)
    # The mangling does not tell a struct from an enum or an alias, so for those the kind comes from PTX.
    parameter = from_type(cpp, element, ptx_kind)
    expected = 8 if cpp.target else element.size if element else size
    agrees = parameter.kind == ptx_kind or parameter.kind in _AGREES.get(ptx_kind, {parameter.kind})
    is_wide_integer = (parameter.kind, size, ptx_kind) == ("integer", 16, "record")  # PTX passes __int128 as bytes.
    return parameter if size == expected and (agrees or is_wide_integer) else None
