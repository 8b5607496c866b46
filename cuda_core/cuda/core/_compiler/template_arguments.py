"""Python values as C++ template arguments."""

import operator
import re
import sys
from collections.abc import Sequence

from cuda.core._support.lazy import numpy

INT64 = "long long /* int64_t */"  # It must be the compiler's own int64_t, so for nvcc this text becomes "long".
_FP8 = {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2", "float8_e8m0fnu": "e8m0"}
# The C++ type for each dtype, and the header that declares it.
CPP_TYPES: dict[str, tuple[str, str | None]] = {
    "bool": ("bool", None),
    "int8": ("signed char", None),
    "uint8": ("unsigned char", None),
    **{f"int{bits}": (name, None) for bits, name in {16: "short", 32: "int", 64: INT64}.items()},
    **{f"uint{bits}": (f"unsigned {name}", None) for bits, name in {16: "short", 32: "int", 64: INT64}.items()},
    "float16": ("__half", "cuda_fp16.h"),
    "bfloat16": ("__nv_bfloat16", "cuda_bf16.h"),
    "float32": ("float", None),
    "float64": ("double", None),
    "complex64": ("cuda::std::complex<float>", "cuda/std/complex"),
    "complex128": ("cuda::std::complex<double>", "cuda/std/complex"),
    **{dtype: (f"__nv_fp8_{name}", "cuda_fp8.h") for dtype, name in _FP8.items()},
}
_HEADERS = {cpp.partition("<")[0]: header for cpp, header in CPP_TYPES.values() if header}


def expression(name: str, arguments: Sequence[object]) -> str:
    """Return the C++ that names an instance, such as "scale<float, 256>"."""
    return f"{name}<{', '.join(map(_spell, arguments))}>" if arguments else name


def headers_for(instance: str, source: str) -> list[str]:
    """Return the headers of CUDA's types that `instance` names, except those that the source includes itself."""
    wanted = dict.fromkeys(header for cpp, header in _HEADERS.items() if cpp in instance)
    return [name for name in wanted if not re.search(rf'^\s*#\s*include\s*[<"]{re.escape(name)}', source, re.MULTILINE)]


def dtype_name(value: object) -> str | None:
    """Return NumPy's name for a dtype of NumPy, ml_dtypes, JAX or torch. None if `value` is no dtype."""
    if isinstance(value, getattr(sys.modules.get("torch"), "dtype", ())):
        return str(value).removeprefix("torch.")
    if not isinstance(value, type | numpy.dtype):
        return None
    dtype = numpy.dtype(value)
    return str(dtype.name if dtype.isnative else dtype)


def _spell(value: object) -> str:
    if isinstance(value, str):
        if value in CPP_TYPES and value != "bool":
            return CPP_TYPES[value][0]  # No C++ type is called "float32".
        return value
    if isinstance(value, bool) or (type(value).__module__ == "numpy" and isinstance(value, numpy.bool_)):
        return "true" if value else "false"
    if not isinstance(value, type) and hasattr(value, "__index__"):
        number = operator.index(value)
        if not -(1 << 63) <= number < 1 << 64:
            raise OverflowError(f"A template argument must fit 64 bits, but one has {number.bit_length()}.")
        return "(-9223372036854775807LL - 1)" if number == -(1 << 63) else f"{number}{'ULL' * (number >> 63 == 1)}"
    if (name := dtype_name(value)) is None:
        raise TypeError(f"A template argument is a dtype, an int, a bool or C++ in a str, not {type(value).__name__}.")
    if name not in CPP_TYPES:
        raise TypeError(f"The dtype {value} has no type in CUDA C++. Give the name of your own type as a str.")
    return CPP_TYPES[name][0]
