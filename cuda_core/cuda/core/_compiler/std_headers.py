"""Stand-ins for the standard headers, which NVRTC lacks. They lead to libcu++ or to NVRTC's predefined names."""

# ruff: noqa: SIM905
_LIBCUXX = "array bit functional iterator limits numeric optional span tuple type_traits utility".split()
_INTEGERS = [f"{u}int{kind}{bits}_t" for u in ("", "u") for kind in ("", "_least", "_fast") for bits in (8, 16, 32, 64)]
_MATH_FUNCTIONS = """
    acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp2 expm1 fabs fdim floor fma fmax
    fmin fmod frexp hypot ilogb ldexp lgamma llrint llround log log10 log1p log2 logb lrint lround modf nearbyint
    nextafter pow remainder remquo rint round scalbn sin sinh sqrt tan tanh tgamma trunc
""".split()
_MATH_CONSTANTS = {
    "M_E": "2.7182818284590452354",
    "M_LOG2E": "1.4426950408889634074",
    "M_LOG10E": "0.43429448190325182765",
    "M_LN2": "0.69314718055994530942",
    "M_LN10": "2.30258509299404568402",
    "M_PI": "3.14159265358979323846",
    "M_PI_2": "1.57079632679489661923",
    "M_PI_4": "0.78539816339744830962",
    "M_1_PI": "0.31830988618379067154",
    "M_2_PI": "0.63661977236758134308",
    "M_2_SQRTPI": "1.12837916709551257390",
    "M_SQRT2": "1.41421356237309504880",
    "M_SQRT1_2": "0.70710678118654752440",
    "INFINITY": "(1.0f / 0.0f)",
    "HUGE_VALF": "(1.0f / 0.0f)",
    "HUGE_VAL": "(1.0 / 0.0)",
    "NAN": "__builtin_bit_cast(float, 0x7fc00000)",
}
_FLOAT_LIMITS = {
    "FLT_MAX": "3.40282347e+38f",
    "FLT_MIN": "1.17549435e-38f",
    "FLT_EPSILON": "1.19209290e-7f",
    "FLT_MANT_DIG": "24",
    "DBL_MAX": "1.7976931348623157e+308",
    "DBL_MIN": "2.2250738585072014e-308",
    "DBL_EPSILON": "2.2204460492503131e-16",
    "DBL_MANT_DIG": "53",
}
_LIBCUXX_AS_STD = "namespace std { using namespace ::cuda::std; }\n"


def _in_std(names: list[str]) -> str:
    # Unlike a using-directive, this leaves `sqrt` and its kin unambiguous after `using namespace std`.
    return f"namespace std {{ {' '.join(f'using ::{name};' for name in names)} }}\n"


def _defaults(macros: dict[str, str]) -> str:
    return "".join(f"#ifndef {name}\n#define {name} {value}\n#endif\n" for name, value in macros.items())


_TEXTS = {
    **{name: f"#include <cuda/std/{name}>\n{_LIBCUXX_AS_STD}" for name in _LIBCUXX},
    "algorithm": (
        "#if __has_include(<cuda/std/algorithm>)\n#include <cuda/std/algorithm>\n"
        f"#else\n#include <cuda/std/__algorithm_>\n#endif\n{_LIBCUXX_AS_STD}"
    ),
    "math.h": _defaults(_MATH_CONSTANTS),
    "stddef.h": "#undef offsetof\n#define offsetof(type, member) ((size_t)__INTADDR__(&((type*)0)->member))\n",
    **dict.fromkeys(["stdint.h", "inttypes.h"], "#include <cuda/std/cstdint>\n"),
    # The real one declares the driver's host functions, which NVRTC rejects.
    "cuda.h": _defaults({"CUDA_VERSION": "(__CUDACC_VER_MAJOR__ * 1000 + __CUDACC_VER_MINOR__ * 10)"})
    + "typedef unsigned long long CUdeviceptr;\n"
    + "typedef struct __align__(128) CUtensorMap_st { unsigned long long opaque[16]; } CUtensorMap;\n",
    **dict.fromkeys(["limits.h", "climits"], "#include <cuda/std/climits>\n"),
    **dict.fromkeys(["float.h", "cfloat"], "#include <cuda/std/cfloat>\n" + _defaults(_FLOAT_LIMITS)),
    "cmath": "#include <math.h>\n"
    + _in_std([*_MATH_FUNCTIONS, *(f"{name}f" for name in _MATH_FUNCTIONS)])
    + _in_std("abs isfinite isinf isnan signbit".split()),
    "cstddef": "#include <stddef.h>\nnamespace std { typedef decltype(nullptr) nullptr_t; }\n"
    + _in_std(["size_t", "ptrdiff_t"]),
    "cstdint": "#include <stdint.h>\n" + _in_std([*_INTEGERS, *"intptr_t uintptr_t intmax_t uintmax_t size_t".split()]),
    "cinttypes": "#include <cstdint>\n",
    "ctime": _in_std(["clock", "clock_t"]),
    "cstdio": _in_std(["printf", "size_t"]),
    "cstdlib": _in_std("malloc free abs labs llabs size_t".split()),
    "cstring": _in_std("memcpy memset size_t".split()),
    # NVRTC predefines what device code can use from these.
    **dict.fromkeys("assert.h cassert initializer_list new stdbool.h stdio.h stdlib.h string.h time.h".split(), ""),
}

STD_HEADERS = {name: f"#pragma once\n{text}" for name, text in _TEXTS.items()}
