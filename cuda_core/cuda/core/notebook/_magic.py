"""The `%%cuda` cell magic."""

import argparse
import keyword
import re
import shlex
import sys
from typing import Any, NoReturn

from cuda.core._compiler.command_line import add_compiler_flags, compiler_options
from cuda.core._compiler.program import Program
from cuda.core._display.summaries import kernel_title


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"%%cuda: {message}. Run %%cuda? for the options.")


class CellCompiler:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._last_cell = ""
        self._parser = _Parser(
            prog="%%cuda",
            description="Compile the cell as CUDA C++, and put its kernels into variables of the same names.",
            add_help=False,
        )
        self._parser.add_argument(
            "-k",
            "--instance",
            action="append",
            default=[],
            metavar="[NAME=]EXPR",
            help="a template: 'f32=scale<float>'",
        )
        self._parser.add_argument("--code", metavar="NAME", help="put the ObjectCode into this variable")
        add_compiler_flags(self._parser)

    def register(self) -> None:
        def cuda(line: str, cell: str) -> None:
            try:
                self._compile(line, cell)
            except Exception as error:
                # IPython shows this instead of our frames, which say nothing about the cell.
                lines = f"{type(error).__name__}: {error}".splitlines()
                error._render_traceback_ = lambda: lines  # type: ignore[attr-defined]
                raise

        cuda.__doc__ = self._parser.format_help()
        self._shell.register_magic_function(cuda, "cell")
        self._shell.events.register("pre_run_cell", self._remember)

    def _remember(self, info: Any) -> None:
        self._last_cell = info.raw_cell

    def _compile(self, line: str, cell: str) -> None:
        arguments = self._parser.parse_args(shlex.split(line))
        instances = [re.split(r"(?:^\s*(\w+)\s*=)?\s*", text, maxsplit=1)[1:] for text in arguments.instance]
        aliases = {expression: name for name, expression in instances}
        for name in filter(None, [*aliases.values(), arguments.code]):
            if not name.isidentifier() or keyword.iskeyword(name):
                raise ValueError(f"%%cuda: {name!r} cannot be the name of a Python variable.")

        # IPython has removed the magic's line, and any blank ones above it.
        above, found, _ = self._last_cell.partition("%%cuda")
        skipped = 1 + (above.count("\n") if found and not above.strip() else 0)
        options = compiler_options(arguments, "%%cuda loads its kernels, which needs a GPU.")
        program = Program("\n" * skipped + cell, options=options | {"name": "cell"})
        code = program.compile(name_expressions=list(aliases), logs=sys.stderr)

        names: dict[str, str] = {arguments.code: "--code"} if arguments.code else {}
        for kernel_name in dict.fromkeys([*aliases, *code.kernel_names]):
            name = aliases.get(kernel_name) or _as_variable(kernel_name)
            if names.setdefault(name, kernel_name) != kernel_name:
                raise ValueError(f"{names[name]} and {kernel_name} would both be {name!r}. Name one: -k 'NAME=...'.")
        kernels = {name: code.get_kernel(wanted) for name, wanted in names.items() if name != arguments.code}
        report = [f"{name} = {kernel_title(kernel)}" for name, kernel in kernels.items()]

        self._shell.push(kernels | ({arguments.code: code} if arguments.code else {}))
        print("\n".join(report) or "The cell has no kernels. Name a template's instance: %%cuda -k 'scale<float>'")


def _as_variable(kernel_name: str) -> str:
    name = kernel_name if kernel_name.isidentifier() else re.sub(r"\W+", "_", kernel_name).strip("_")
    return f"{name}_" if keyword.iskeyword(name) else name
