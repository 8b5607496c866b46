"""What to add to NVRTC's log, where the log alone does not lead to the cause."""

import os
import re
import unicodedata
from collections.abc import Container, Iterator, Sequence
from glob import glob

from cuda.core._code import source_text

# Names that are often used without their header, whose absence may be reported as something else.
_NAMES_BY_HEADER = {
    "cuda_fp16.h": r"(?:__)?half2?|__(?:float2half|half2float)\w*",
    "cuda_bf16.h": r"(?:__)?nv_bfloat162?",
    "cuda_fp8.h": r"__nv_fp8\w+",
    "cuda.h": "CUtensorMap",
    "float.h": "(?:FLT|DBL)_(?:MAX|MIN|EPSILON)",
    "stdint.h": r"uint\d+_t|u?intptr_t|U?INT\d+_(?:MAX|MIN)|SIZE_MAX",
    "limits": "numeric_limits",
    "type_traits": r"std::(?:is_same|enable_if|conditional)\w*",
    "utility": "std::(?:pair|swap)",
    "algorithm": "std::(?:min|max)",
    "cooperative_groups.h": "cooperative_groups",
    "cuda_core/array": "cuda_core",
}
_MISSING = re.compile(r'open source file "(.*?)"')
_HOST_HEADER = re.compile(
    r"(?:torch|ATen|c10|pybind11|numpy|sys|linux|arpa|netinet|bits|nvtx3)/.*"
    r"|(?:Python|unistd|pthread|fcntl|dlfcn|dirent|signal|errno|ctype|locale|malloc|memory|strings|sched|semaphore"
    r"|setjmp|stdarg|fenv|wchar|getopt|poll|omp|mpi|windows|[a-z0-9]+intrin|cuda_profiler_api|nvml|nvToolsExt)\.h"
    r"|[io]?[fs]?stream|iostream|iomanip|ios|iosfwd|vector|string|string_view|(?:unordered_)?(?:map|set)|(?:forward_)?list"
    r"|deque|queue|stack|bitset|valarray|any|memory|random|regex|thread|(?:shared_)?mutex|future|condition_variable"
    r"|filesystem|format|locale|exception|stdexcept|system_error|typeinfo|c(?:ctype|errno|signal|stdarg|fenv|wchar)"
)
# The libraries, as cuda-toolkit's extras name them, whose headers declare only functions for the host.
_HOST_LIBRARY = re.compile(r"(cublas|cufft|cusparse|cusolver|cufile|nvjpeg|npp|curand(?=\.h))\w*\.h")
_TOOLKIT_HEADER = re.compile(
    r"(?:cuda|cub|thrust|nv|crt|cooperative_groups)/.*"
    r"|(?:cuda_(?:fp\d+|bf16|runtime\w*|pipeline\w*|awbarrier\w*)|cooperative_groups|mma|cuComplex|vector_\w+)\.h"
)
_HOST_CODE = re.compile(
    r"(?:functions are|function is) not allowed in JIT mode|not supported when compiling with NVRTC"
    r'|/(?:thrust|cub)/\S+\(\d+\): (?:catastrophic )?error: (?:namespace "std"|identifier|cannot open)'
)
_FIRST_COMPLAINT = re.compile(r"\): error.*|does not apply here")
# A variable of a type that only the host's headers declare, such as FILE, gets two errors on its line.
_HOST_VARIABLE = re.compile(
    r"^(.*\(\d+\)): error.*(?:is undefined|has no member.*|or namespace name)\n(?:.*\n){1,3}"
    r"\1: error.*host variables are not allowed",
    re.MULTILINE,
)
# In a name expression, the < after a function that is no template is read as a comparison.
_NOT_A_TEMPLATE = re.compile(
    r"^(?:__nv_name_map|name expressions)\(\d+\): error.*(?:types are incompatible|type name is not allowed).*\n"
    r"(?P<before>.*?(?:nv_mangled_name |void\*\)\()&?(?P<name>[\w:]+)<).*\n(?P<indent> *)\^",
    re.MULTILINE,
)
_POINTER_FOR_ARRAY = re.compile(
    r'no suitable constructor exists to convert from "[^"]*(?:\*|\]|nullptr_t)" to "cuda_core::Array<'
    r"|argument types are: \(.*\*.*\n(?:.*\n){2}.*failed deduction\n.*\bArray<"
)
# This finds the names that may lack a header. If the type of a kernel's first parameter is unknown, NVRTC reads the
# kernel as a variable, and the type's name is then only in the line of source that the log quotes.
_SUSPECTS = re.compile(
    r'"(\w+)" is undefined|(?:does not apply here|incomplete type|or namespace name|"std" has no member).*\n(.*)'
)


def needs_host_compiler(log: str) -> bool:
    """Whether NVRTC refused a source for its host code or its host headers, and not for a mistake."""
    if "unrecognized token" in log:
        return False
    if found := _MISSING.search(log):
        name = found[1]
        is_system_header = any(
            os.path.isfile(f"{folder}/{name}") for folder in ("/usr/include", *glob("/usr/include/c++/*"))
        )
        if is_system_header or _HOST_HEADER.fullmatch(name) or _HOST_LIBRARY.fullmatch(name):
            return True
    # After a mistake, NVRTC often reads the rest as the declaration of a host variable.
    first = _FIRST_COMPLAINT.search(log)
    if _HOST_CODE.search(log) or (first and "host variables are not allowed" in first[0]):
        return True
    variable = _HOST_VARIABLE.search(log)
    return bool(first and variable and variable.start() < first.end() and "does not apply here" not in log)


def nvcc_hints(log: str) -> Iterator[str]:
    yield from _not_a_template(log)
    if re.search(r'"cuda_core" is undefined|or namespace name\n.*\bcuda_core::', log):
        yield "cuda_core needs #include <cuda_core/array>."
    if _POINTER_FOR_ARRAY.search(log):
        yield (
            "A pointer does not convert to a cuda_core::Array, and host code must compile although it never runs. "
            "Delete this kernel's <<<...>>> launches, and launch it from Python with an array."
        )
    if "when compiling for multiple GPU" in log:
        yield 'Leave -gencode out, and name the architectures in arch, as in arch=["sm_80", "sm_90"].'
    if found := re.search(r"fatal error: (.*?): No such file", log):
        library = _HOST_LIBRARY.fullmatch(found[1])
        wheel = f'It comes with pip install "cuda-toolkit[{library[1]}]". ' if library else ""
        yield f"{wheel}Add a header's folder with include_path, or remove the #include if only host code needs it."


def hints(log: str, source: str, included: Container[str], folders: Sequence[str], major: int) -> Iterator[str]:
    """Yield advice for a failed compile.

    `included` holds the names of the headers that the source reaches, `folders` is where they are looked for, and
    `major` is NVRTC's major version.
    """
    if "invalid value for --gpu-architecture" in log:
        yield f'arch is written like "sm_90" or "compute_90", and must be one that NVRTC {major} knows.'
    if found := re.search(r"unrecognized option (\S+)", log):
        instead = "name the architectures in arch" if "-gencode" in found[1] else 'add the option compiler="nvcc"'
        yield f"NVRTC has no flag {found[1]}. If it is one of nvcc's, leave it out or {instead}."
    yield from _not_a_template(log)
    if found := _MISSING.search(log):
        yield from _missing_header(found[1], folders, major)
    if re.fullmatch(r".*\.(cuh?|cpp|ptx)", source) or os.path.isfile(source):
        yield "The source is the name of a file: use Program.from_file."
    if "unrecognized token" in log:
        yield from _stray_character(source)
        if "\n  \ufeff" in log:
            yield "That header has a byte-order mark. Remove it, or name the header in a plain #include."
    suspects = " ".join(name or line for name, line in _SUSPECTS.findall(log))
    for header, names in _NAMES_BY_HEADER.items():
        if header not in included and (found := re.search(rf"\b(?:{names})\b", suspects)):
            yield f"{found[0]} needs #include <{header}>."


def _not_a_template(log: str) -> Iterator[str]:
    found = _NOT_A_TEMPLATE.search(log)
    # An error further to the right is about an argument of a real template, and an earlier one about an unknown name.
    if found and "): error" not in log[: found.start()] and len(found["indent"]) <= len(found["before"]):
        yield f"{found['name']} is not a template, so ask for it without template arguments."


def _missing_header(name: str, folders: Sequence[str], major: int) -> Iterator[str]:
    host_only = "is for host code, which only nvcc compiles."
    if name.startswith("curand_"):
        yield f'<{name}> comes with cuRAND: pip install "cuda-toolkit[curand]=={major}.*", and start Python again.'
    elif library := _HOST_LIBRARY.fullmatch(name):
        yield f"<{name}>, of the cuda-toolkit[{library[1]}] wheel, {host_only}"
    elif _HOST_HEADER.fullmatch(name) or re.fullmatch(r"(?:cudnn|nccl)\w*\.h", name):
        yield f"<{name}> {host_only}"
    elif name.isidentifier() and any(os.path.isfile(f"{folder}/cuda/std/{name}") for folder in folders):
        yield f"<{name}> is for host code. Kernels have <cuda/std/{name}>, whose names are in cuda::std."
    else:
        yield f"Headers were looked for in {', '.join(folders) or 'no folder'}. Add yours with include_path or headers."
        if _TOOLKIT_HEADER.fullmatch(name):
            yield f"CUDA's come with this package's cu{major} extra."


def _stray_character(source: str) -> Iterator[str]:
    """Point out the first character that cannot be seen, or told from another, as in code pasted from a web page."""
    code = source_text.COMMENT_OR_LITERAL.sub(lambda match: "\n" * match[0].count("\n") + '""', source)
    if found := re.search(r"[^\w\t-\r -~]|\\[ \t]+$", code, re.MULTILINE):
        line = code.count("\n", 0, found.start()) + 1
        if "\udc80" <= found[0] <= "\udcff":
            yield f"Line {line} has the byte {source_text.encode(found[0])!r} outside a literal. Save it as UTF-8."
            return
        what = "a space after its final backslash" if found[0][1:] else unicodedata.name(found[0], "a control code")
        yield f"Line {line} has {found[0]!a}: {what.lower()}."
