"""Make NVRTC spell out the types of kernels whose symbols do not.

A kernel template that is declared and never defined has a mangled name, yet leaves the PTX and the cubin as they were.
"""

import re
from collections.abc import Iterable, Mapping

from cuda.core._compiler import source_text

_SCOPE = "__cuda_core_probe"
_DIRECTIVE = re.compile(r"^[ \t]*#.*", re.MULTILINE)
_PARENTHESES = r"\((?:[^()]|\((?:[^()]|\([^()]*+\))*+\))*+\)"
_ATTRIBUTE = re.compile(rf"\b__\w+__\s*{_PARENTHESES}")
_KERNEL = re.compile(r"\b__global__\b[\w\s]{0,256}?\b([A-Za-z_]\w*+)\s*+\(")


def guess_c_kernels(source: str) -> list[str]:
    """Name the kernels that look `extern "C"`. A wrong guess is harmless, and a missed one is asked for later."""
    if '"C"' not in source:
        return []
    code = _ATTRIBUTE.sub(" ", _DIRECTIVE.sub("", source_text.without_comments(source.replace("\\\n", ""))))
    names, in_block = [], False
    for statement in re.split(r"(?<=[;{}])", code):
        kernel = _KERNEL.search(statement)
        if kernel and (in_block or '"C"' in statement) and not re.search(r"\b(template|static)\b", statement):
            names.append(kernel[1])
        in_block = in_block or bool(re.search(r'"C"\s*\{', statement))
    return list(dict.fromkeys(names))


class Probe:
    """Text to append to the source, and name expressions to add, for global `names` and for other `expressions`."""

    def __init__(self, names: Iterable[str], expressions: Iterable[str] = ()) -> None:
        names = list(names)
        self._questions = {
            subject: f"{_SCOPE}::type<decltype({subject})>" for subject in [*(f"&::{n}" for n in names), *expressions]
        }
        self.expressions = [*self._questions, *self._questions.values()]
        # `::name` falls back on these decoys only if the source declares no such name, as behind a false #if.
        decoys = "".join(f"__global__ void {name}(); " for name in names)
        self.text = (
            f'\n\n#line 1 "{_SCOPE}"\n'
            f"namespace {_SCOPE} {{ template <class> __global__ void type(); namespace decoys {{ {decoys}}} }}\n"
            f"using namespace {_SCOPE}::decoys;\n"
        )

    def answers(self, lowered: Mapping[str, str]) -> dict[str, str]:
        """Map each kernel's symbol to a symbol whose template argument is the kernel's type."""
        pairs = ((lowered[subject], lowered[question]) for subject, question in self._questions.items())
        return {symbol: answer for symbol, answer in pairs if _SCOPE not in symbol}


def is_blamed(log: str) -> bool:
    return _SCOPE in log or "__nv_name_map" in log
