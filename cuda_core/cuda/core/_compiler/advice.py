"""What to add to NVRTC's log, where the log alone does not lead to the cause."""

import os
import re
import unicodedata
from collections.abc import Container, Iterator, Sequence

from cuda.core._compiler import source_text

# Names that nvcc knows unasked, or whose absence is reported as something else.
_NAMES_BY_HEADER = {
    "cuda_fp16.h": r"(?:__)?half2?|__(?:float2half|half2float)\w*",
    "cuda_bf16.h": r"(?:__)?nv_bfloat162?",
    "cuda_fp8.h": r"__nv_fp8\w+",
    "cuda.h": "CUtensorMap",
    "math.h": "INFINITY|NAN|M_PI|M_E",
    "float.h": "(?:FLT|DBL)_(?:MAX|MIN|EPSILON)",
    "limits.h": "U?(?:INT|LONG|LLONG)_(?:MAX|MIN)",
    "stdint.h": r"u?int(?:\d+|ptr)_t",
    "limits": "numeric_limits",
    "cmath": "std::(?:exp|log|sqrt|pow|tanh|fabs|fmax|fmin|isnan|isinf)f?",
    "cooperative_groups.h": "cooperative_groups",
}
_HOST_HEADER = re.compile(r'source file "((?:torch|ATen|c10|pybind11)/.*|[ifs]o?stream|vector|string|Python\.h)"')
# An unknown first parameter makes a kernel read as a variable, and then only the quoted line has the name.
_SUSPECTS = re.compile(
    r'"(\w+)" is undefined|(?:does not apply here|incomplete type|or namespace name|"std" has no member).*\n(.*)'
)


def hints(log: str, source: str, included: Container[str], folders: Sequence[str], major: int) -> Iterator[str]:
    """`included` holds the names of the headers that the source reaches, and `folders` is where they are looked for."""
    if "invalid value for --gpu-architecture" in log:
        yield f'arch is written like "sm_90" or "compute_90", and must be one that NVRTC {major} knows.'
    if found := _HOST_HEADER.search(log):
        yield f"<{found[1]}> is for host code. Give only the kernels here, and launch them from Python."
    elif "open source file" in log:
        yield f"Headers were looked for in {', '.join(folders) or 'no folder'}. Add yours with include_path or headers."
        yield f"CUDA's come with this package's cu{major} extra."
    if re.fullmatch(r".*\.(cuh?|cpp|ptx)", source) or os.path.isfile(source):
        yield "The source is the name of a file: use Program.from_file."
    if "unrecognized token" in log:
        yield from _stray_character(source)
    suspects = " ".join(name or line for name, line in _SUSPECTS.findall(log))
    for header, names in _NAMES_BY_HEADER.items():
        if header not in included and (found := re.search(rf"\b(?:{names})\b", suspects)):
            yield f"{found[0]} needs #include <{header}>."


def _stray_character(source: str) -> Iterator[str]:
    """Point out the first character that cannot be seen, or told from another, as in code pasted from a web page."""
    code = source_text.COMMENT_OR_LITERAL.sub(lambda match: "\n" * match[0].count("\n") + '""', source)
    if found := re.search(r"[^\w\t-\r -~]|\\[ \t]+$", code, re.MULTILINE):
        line = code.count("\n", 0, found.start()) + 1
        what = "a space after its final backslash" if found[0][1:] else unicodedata.name(found[0], "a control code")
        yield f"Line {line} has {found[0]!a}: {what.lower()}."
