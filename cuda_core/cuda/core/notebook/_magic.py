"""The `%%cuda` cell magic."""

import argparse
import keyword
import re
import shlex
import sys
from typing import Any, NoReturn

from cuda.core._code.kernel import Kernel
from cuda.core._compiler.command_line import add_compiler_flags, compiler_options
from cuda.core._compiler.probing.kernel_scan import guess_kernels
from cuda.core._compiler.program import Program
from cuda.core._display.summaries import kernel_title


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"%%cuda: {message}. Run %%cuda? for the options.")


class Template:
    """A kernel template of a cell. Calling it with template arguments gives that instance, as `Program.kernel` does."""

    def __init__(self, program: Program, name: str) -> None:
        self.program, self.name = program, name

    def __call__(self, *template_arguments: object) -> Kernel:
        return self.program.kernel(self.name if template_arguments else f"{self.name}<>", *template_arguments)

    def __repr__(self) -> str:
        return f"template {self.name}<...>: call it with its arguments for a kernel"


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
        self._parser.add_argument("--program", metavar="NAME", help="put the Program into this variable")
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
        for name in filter(None, [*aliases.values(), arguments.code, arguments.program]):
            if not name.isidentifier() or keyword.iskeyword(name):
                raise ValueError(f"%%cuda: {name!r} cannot be the name of a Python variable.")

        # IPython has removed the magic's line, and any blank ones above it.
        above, found, _ = self._last_cell.partition("%%cuda")
        skipped = 1 + (above.count("\n") if found and not above.strip() else 0)
        options = compiler_options(arguments, "%%cuda loads its kernels, which needs a GPU.")
        program = Program("\n" * skipped + cell, options=options | {"name": "cell"})
        code = program.compile(name_expressions=list(aliases), logs=sys.stderr)

        values: dict[str, object] = {arguments.code: code, arguments.program: program}
        names = {
            name: flag for name, flag in {arguments.code: "--code", arguments.program: "--program"}.items() if name
        }
        report = []
        for kernel_name in dict.fromkeys([*aliases, *code.kernel_names]):
            name = aliases.get(kernel_name) or _as_variable(kernel_name)
            if names.setdefault(name, kernel_name) != kernel_name:
                raise ValueError(f"{names[name]} and {kernel_name} would both be {name!r}. Name one: -k 'NAME=...'.")
            values[name] = kernel = code.get_kernel(kernel_name)
            report.append(f"{name} = {kernel_title(kernel)}")
        # A template gives way to a kernel of its name, such as its only instance.
        for guess in guess_kernels(cell).templates:
            template = Template(program, guess.expression.removeprefix("&::"))
            if (name := _as_variable(template.name)) not in names:
                names[name], values[name] = template.name, template
                report.append(f"{name} = {template}")

        self._shell.push({name: values[name] for name in names})
        print("\n".join(report) or "The cell has no kernels.")


def _as_variable(kernel_name: str) -> str:
    name = kernel_name if kernel_name.isidentifier() else re.sub(r"\W+", "_", kernel_name).strip("_")
    return f"{name}_" if keyword.iskeyword(name) else name
