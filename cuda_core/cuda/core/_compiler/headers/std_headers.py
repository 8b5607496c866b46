"""What NVRTC lacks of the standard library: its headers, and the names that nvcc knows with no #include."""

import functools
import os
import re
from collections.abc import Collection

# The stand-ins are real files, so that NVRTC's own search decides between them and a project's headers.
FOLDER = os.path.join(os.path.dirname(os.path.realpath(__file__)), "include")

# Declarations arrive as the value of a macro, because a program's headers are fixed before its first compile.
PRELUDE = {"__cuda_core_prelude.h": "__CUDA_CORE_DECLARATIONS\n"}

_UNDEFINED = re.compile(r'identifier "(\w+)" is undefined|global scope has no "(\w+)"|"(std)" has no member "(\w+)"')
_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long long"}
_TYPES = {
    **{f"int{bits}_t": f"signed {name}" for bits, name in _INTEGERS.items()},
    **{f"u_int{bits}_t": f"unsigned {name}" for bits, name in _INTEGERS.items()},
    **{f"u_{name}": f"unsigned {name}" for name in ("char", "short", "int", "long")},
    **{f"u{name}": f"unsigned {name}" for name in ("short", "int", "long")},
    "ssize_t": "long",
    "off_t": "long",
    "time_t": "long",
    "float_t": "float",
    "double_t": "double",
}
_LIMITS = {
    "SCHAR": ("127", "255"),
    "SHRT": ("32767", "65535"),
    "INT": ("2147483647", "4294967295U"),
    "LONG": ("9223372036854775807L", "18446744073709551615UL"),
    "LLONG": ("9223372036854775807LL", "18446744073709551615ULL"),
}
_MACROS = {
    **{f"{name}_MAX": signed for name, (signed, _) in _LIMITS.items()},
    **{f"{name}_MIN": f"(-{signed} - 1)" for name, (signed, _) in _LIMITS.items()},
    **{f"U{name.replace('SCHAR', 'CHAR')}_MAX": unsigned for name, (_, unsigned) in _LIMITS.items()},
    "CHAR_MAX": "((char)-1 < 0 ? 127 : 255)",
    "CHAR_MIN": "((char)-1 < 0 ? -128 : 0)",
    "CHAR_BIT": "8",
    "SSIZE_MAX": "9223372036854775807L",
    "MAXFLOAT": "3.40282347e+38f",
    "RAND_MAX": "2147483647",
    "EXIT_SUCCESS": "0",
    "EXIT_FAILURE": "1",
    "EOF": "(-1)",
}


def missed_names(log: str) -> set[str]:
    """Return the names that a failed compile lacked, of those that nvcc would have known.

    Only these are defined for the next attempt, so ours never meet a source's own definitions.
    """
    names = {"::".join(filter(None, groups)) for groups in _UNDEFINED.findall(log)}
    return {name for name in names if name in _macros() or name in _declarations()}


def flags_for(names: Collection[str]) -> list[str]:
    """Return the flags that define some of `missed_names`."""
    flags = [f"-D{_macros()[name]}" for name in sorted(names) if name in _macros()]
    if text := " ".join(_declarations()[name] for name in sorted(names) if name in _declarations()):
        flags += [f"-D__CUDA_CORE_DECLARATIONS={text}", *(f"--pre-include={name}" for name in PRELUDE)]
    return flags


@functools.cache
def _macros() -> dict[str, str]:
    defined = re.findall(r"#define ((\w+)(?:\(.*?\))?) (.*)", _read("cuda_core/math_constants.h", "stddef.h"))
    return {name: f"{name}={value}" for name, value in _MACROS.items()} | {
        name: f"{head.replace(' ', '')}={value}" for head, name, value in defined
    }


@functools.cache
def _declarations() -> dict[str, str]:
    in_std = re.findall(r"using ::(\w+);", _read("cmath", "cstddef", "cstdlib"))
    return {
        **{name: f"typedef {meaning} {name};" for name, meaning in _TYPES.items()},
        **{f"std::{name}": f"namespace std {{ using ::{name}; }}" for name in in_std},
        "std::nullptr_t": "namespace std { typedef decltype(nullptr) nullptr_t; }",
    }


def _read(*names: str) -> str:
    text = ""
    for name in names:
        with open(os.path.join(FOLDER, name), encoding="ascii") as file:
            text += file.read()
    return text
