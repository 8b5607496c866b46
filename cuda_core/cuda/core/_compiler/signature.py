"""What is known of a kernel's parameters."""

from collections.abc import Sequence
from typing import NamedTuple

from cuda.core._compiler.mangling import Type

# C++ name: kind as a parameter, size, and dtype as an array's element.
_SCALARS = {
    "bool": ("bool", 1, "bool"),
    "char": ("integer", 1, None),
    "signed char": ("integer", 1, "int8"),
    "unsigned char": ("integer", 1, "uint8"),
    "short": ("integer", 2, "int16"),
    "unsigned short": ("integer", 2, "uint16"),
    "int": ("integer", 4, "int32"),
    "unsigned int": ("integer", 4, "uint32"),
    "long": ("integer", 8, "int64"),
    "unsigned long": ("integer", 8, "uint64"),
    "long long": ("integer", 8, "int64"),
    "unsigned long long": ("integer", 8, "uint64"),
    "float": ("float32", 4, "float32"),
    "double": ("float64", 8, "float64"),
    "__half": ("float16", 2, "float16"),
    "__nv_bfloat16": ("bfloat16", 2, "bfloat16"),
    "__nv_fp8_e4m3": ("record", 1, "float8_e4m3fn"),
    "__nv_fp8_e5m2": ("record", 1, "float8_e5m2"),
    "__nv_fp8_e8m0": ("record", 1, "float8_e8m0fnu"),
    **{
        f"{scope}::complex<{part}>": ("record", size, f"complex{8 * size}")
        for scope in ("cuda::std", "std", "thrust")
        for part, size in (("float", 8), ("double", 16))
    },
}
# The C++ kinds that each kind of PTX parameter can stand for.
_AGREES = {
    "float32": {"float32"},
    "float64": {"float64"},
    "integer": {"integer", "bool"},
    "word": {"integer", "pointer"},
    "pointer": {"pointer"},
    "record": {"record", "float16", "bfloat16"},
}
_PTX_SPELLINGS = {
    "float32": "float",
    "float64": "double",
    "pointer": "<pointer>",
    "word": "<8-byte integer or pointer>",
}


class Parameter(NamedTuple):
    """One parameter of a kernel.

    `kind` is "integer" (enums too), "word" (an 8-byte integer or pointer), "bool", "float16", "bfloat16", "float32",
    "float64", "pointer", "record" or "unknown". `pointee` is the dtype that a pointer asks of an array, or None if any
    will do. `is_const` is False only where the kernel is known to be allowed to write through the pointer.

    The other fields describe the value or, for a pointer, what it points to. It consists of `lanes` numbers of the
    dtype `scalar`: one "uint64" for `size_t`, three "float32" for `float3`, and two for `complex<float>`, which also
    `is_complex`. `scalar` is None for anything else, such as `char`, `void` or a struct of mixed types.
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
    """Combine the driver's sizes, PTX's kinds and the C++ types. A source that disagrees is dropped whole."""
    if kinds is not None and not _kinds_fit(kinds, sizes):
        kinds = None
    known = kinds if kinds is not None else ["unknown"] * len(sizes)
    if types is not None and len(types) == len(sizes):
        parameters = tuple(filter(None, map(_from_type, types, sizes, known)))
        if len(parameters) == len(sizes):
            return Signature(name, parameters, any((each.target or each).is_opaque for each in types))
    if kinds is None:
        return None
    return Signature(name, tuple(map(_from_kind, kinds, sizes)), bool(sizes))


def _kinds_fit(kinds: Sequence[str], sizes: Sequence[int]) -> bool:
    fixed = {"float32": 4, "float64": 8, "word": 8, "pointer": 8}
    return len(kinds) == len(sizes) and all(fixed.get(kind, n) == n for kind, n in zip(kinds, sizes, strict=True))


def _from_kind(kind: str, size: int) -> Parameter:
    return Parameter(_PTX_SPELLINGS.get(kind) or f"<{size}-byte {'value' if kind == 'unknown' else kind}>", kind)


def _from_type(cpp: Type, size: int, ptx_kind: str) -> Parameter | None:
    if cpp.target:
        dtype = _SCALARS[cpp.target.bare][2] if cpp.target.bare in _SCALARS else None
        is_const = cpp.target.is_const or cpp.target.is_opaque
        parameter, expected = Parameter(cpp.spelling, "pointer", dtype, is_const), 8
    elif cpp.bare in _SCALARS:
        kind, expected, _ = _SCALARS[cpp.bare]
        parameter = Parameter(cpp.spelling, kind)
    else:
        # The mangling does not tell a struct from an enum or an alias.
        return Parameter(cpp.spelling, ptx_kind)
    return parameter if size == expected and parameter.kind in _AGREES.get(ptx_kind, {parameter.kind}) else None
