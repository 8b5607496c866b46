"""`python -m cuda.core compile`: build a file and report its kernels."""

import argparse
import io
import os
import re
import sys

from cuda.core._code import images
from cuda.core._code.kernel_facts import spellings
from cuda.core._code.kernel_names import is_of_the_runtime
from cuda.core._code.mangling import demangle
from cuda.core._code.object_code import ObjectCode
from cuda.core._compiler.backends.languages import SUFFIXES
from cuda.core._compiler.command_line import compiler_options
from cuda.core._compiler.program import Program
from cuda.core._display.summaries import Rows, as_text, in_bytes

_ASSEMBLER_INFO = re.compile(r"^(?:ptxas info|.* bytes stack frame,).*\n?", re.MULTILINE)
_FIGURES = {"Static shared memory": "smem", "Stack": "stack frame", "Spilled": "spill stores"}


def run(arguments: argparse.Namespace) -> int:
    path, output = arguments.file, arguments.output
    is_virtual, is_many = (arguments.arch or "").startswith("compute_"), "," in (arguments.arch or "")
    target = os.path.splitext(output)[1][1:] if output else "fatbin" if is_many else "ptx" if is_virtual else "cubin"
    if target not in ("cubin", "fatbin", "ptx", "ltoir"):
        raise ValueError(f"The output's name must end in .cubin, .fatbin, .ptx or .ltoir, but it is {output}.")
    if is_many and target != "fatbin":
        raise ValueError(f"Several architectures need a .fatbin file, not {output}.")
    if is_virtual and target == "cubin":
        raise ValueError(f"{arguments.arch} gives no cubin: write a .ptx file, or name a real architecture (sm_...).")
    os.stat(path)  # A missing file is the first thing to report.
    if output and os.path.exists(output) and os.path.samefile(path, output):
        raise ValueError(f"The output would overwrite the source, {path}.")

    options = compiler_options(arguments, "To compile without a GPU, name the architecture: --arch sm_90.")
    if not path.lower().endswith(tuple(SUFFIXES)) and target != "fatbin":
        # The assembler's report needs no GPU. NVRTC's own cache would skip the assembler.
        options |= {"ptxas_options": "-v", "no_cache": True}
    log = io.StringIO()
    program = Program.from_file(path, options=options)
    code = program.compile(None if target == "cubin" else target, arguments.instance, log)
    if warnings := _ASSEMBLER_INFO.sub("", log.getvalue()).strip():
        print(warnings, file=sys.stderr)
    if output:
        with open(output, "wb") as file:
            file.write(code._read().rstrip(b"\0") if target == "ptx" else code._read())

    arch = ", ".join(images.architectures(code._read())) if target == "fatbin" else options["arch"]
    print(f"{output or path}: {in_bytes(len(code.code))} of {target} for {arch}")
    if target != "ltoir":  # Its kernels are known only after linking.
        signatures = _signatures(code)
        for symbol in sorted(signatures, key=signatures.__getitem__):
            print(f"\n{as_text(signatures[symbol], _resources(symbol, log.getvalue()))}")
        if not signatures:
            print("It has no kernels. A template is compiled only when an instance is named: -k 'scale<float>'.")
    return 0


def _signatures(code: ObjectCode) -> dict[str, str]:
    """Return each kernel's declaration by its symbol. `Kernel.signature` would load it, which needs a GPU."""
    symbols = [symbol for symbol in code._kernel_symbols() if not is_of_the_runtime(symbol)]
    parameters = {symbol: spellings(code._kernel_facts(), symbol) for symbol in symbols}
    return {
        symbol: demangle(symbol).full_name + ("" if types is None else f"({', '.join(types)})")
        for symbol, types in parameters.items()
    }


def _resources(symbol: str, log: str) -> Rows:
    report = re.search(rf"Function properties for {re.escape(symbol)}\n.*?Used (\d+) registers[^\n]*", log, re.DOTALL)
    if not report:
        return {}
    sizes = {label: re.search(rf"(\d+) bytes {name}", report[0]) for label, name in _FIGURES.items()}
    return {"Registers": report[1]} | {label: in_bytes(int(size[1]) if size else 0) for label, size in sizes.items()}
