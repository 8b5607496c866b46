"""Stand-ins for the standard headers, which NVRTC lacks. Most lead to their twin in libcu++."""

# ruff: noqa: SIM905
_LIBCUXX = """
    algorithm array atomic bit bitset cfloat chrono climits complex concepts cstddef cstdint functional iterator limits
    numbers numeric optional ratio span tuple type_traits utility variant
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
    "INFINITY": "__builtin_huge_valf()",
    "HUGE_VALF": "__builtin_huge_valf()",
    "HUGE_VAL": "__builtin_huge_val()",
    "NAN": '__builtin_nanf("")',
}


def _from_libcuxx(name: str) -> str:
    # libcu++'s own namespace is not yet declared if a header only defines macros.
    return (
        f"#include <cuda/std/{name}>\n"
        "namespace cuda { namespace std {} }\n"
        "namespace std { using namespace ::cuda::std; }\n"
    )


def _in_std(names: str) -> str:
    return f"namespace std {{ {' '.join(f'using ::{name};' for name in names.split())} }}\n"


_TEXTS = {
    **{name: _from_libcuxx(name) for name in _LIBCUXX},
    "cmath": _from_libcuxx("cmath") + "#include <math.h>\n",
    "math.h": "".join(f"#ifndef {name}\n#define {name} {value}\n#endif\n" for name, value in _MATH_CONSTANTS.items()),
    "stdint.h": "#include <cuda/std/cstdint>\n",
    "inttypes.h": "#include <stdint.h>\n",
    "stddef.h": "#include <cuda/std/cstddef>\n",
    "limits.h": "#include <cuda/std/climits>\n",
    "float.h": "#include <cuda/std/cfloat>\n",
    "cstdio": _in_std("printf size_t"),
    "cstdlib": _in_std("malloc free abs labs llabs size_t"),
    "cstring": _in_std("memcpy memset size_t"),
    # NVRTC predefines what device code can use from these.
    **dict.fromkeys("assert.h cassert initializer_list new stdbool.h stdio.h stdlib.h string.h".split(), ""),
}

STD_HEADERS = {name: f"#pragma once\n{text}" for name, text in _TEXTS.items()}
