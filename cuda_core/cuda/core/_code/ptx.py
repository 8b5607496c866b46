"""Read kernels and their parameters from PTX text."""

import re

from cuda.core._code import source_text

MAX_PARAMETER_LIST = 1 << 22

_NOT_CODE = re.compile(r'//[^\n]*|/\*.*?(?:\*/|\Z)|"[^"\n]*"?', re.DOTALL)
_ENTRY = re.compile(rf"(\.extern\s++)?\.entry\s++([\w$%]++)\s*+(?:\(([^()]{{0,{MAX_PARAMETER_LIST}}}+)\)|(?!\())")
_SCALAR = re.compile(r"\.([busf])(8|16|32|64)\b")


def to_image(text: str) -> bytes:
    """Return PTX as the assembler takes it: ASCII (anything else can only be in comments) with a final NUL."""
    return text.encode("ascii", "replace") + b"\0"


def parameter_kinds(image: bytes) -> dict[str, list[str]]:
    """Map each kernel to the kinds of its parameters."""
    text = image.decode("latin-1")
    # Other compilers declare float parameters as unsigned integers too, so only NVIDIA's integers can be believed.
    trust_integers = "NVIDIA NVVM Compiler" in text[:256]
    return {
        symbol: [_kind(parameter, trust_integers) for parameter in parameters.split(",") if parameter.strip()]
        for is_extern, symbol, parameters in _ENTRY.findall(_NOT_CODE.sub(" ", text))
        if not is_extern
    }


def version(image: bytes) -> str | None:
    found = re.search(rb"^[ \t]*\.version\s+(\d+\.\d+)", image, re.MULTILINE)
    return source_text.from_c_string(found[1]) if found else None


def _kind(parameter: str, trust_integers: bool) -> str:
    if "[" in parameter:
        return "record"
    scalar = _SCALAR.search(parameter)
    if ".ptr" in parameter:
        return "pointer"
    if scalar and scalar[0] in (".f32", ".f64"):
        return f"float{scalar[2]}"
    if scalar and scalar[1] in "us" and trust_integers:
        return "word" if scalar[2] == "64" else "integer"
    return "unknown"
