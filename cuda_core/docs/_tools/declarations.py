"""The package's declarations as syntax trees: from its Python source, and from the stubs of its Cython source.

A compiled class does not tell its constructor's signature or its properties' types, and these do.
"""

import ast
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]


@dataclass(frozen=True)
class Declaration:
    module: str
    name: str
    node: ast.stmt
    doc: str

    @property
    def members(self) -> dict[str, "Declaration"]:
        return dict(declared_in(self.module, self.node.body)) if isinstance(self.node, ast.ClassDef) else {}


NOT_THE_DEFINITION = (".setter", ".deleter", "overload")


def declared_in(module: str, body: list[ast.stmt]) -> Iterator[tuple[str, Declaration]]:
    for node, following in zip(body, [*body[1:], None], strict=False):
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            if not any(ast.unparse(mark).endswith(NOT_THE_DEFINITION) for mark in node.decorator_list):
                yield node.name, Declaration(module, node.name, node, ast.get_docstring(node) or "")
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            name = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
            has_doc = isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant)
            yield name, Declaration(module, name, node, str(following.value.value) if has_doc else "")


@cache
def everything() -> dict[str, list[Declaration]]:
    """Each top-level name, with the modules' declarations of it."""
    found: dict[str, list[Declaration]] = {}
    with tempfile.TemporaryDirectory() as stubs:
        subprocess.run([sys.executable, ROOT / "ci/generate_stubs.py", stubs], check=True)
        for folder, pattern in (ROOT / "cuda_core", "*.py"), (Path(stubs), "*.pyi"):
            for path in sorted((folder / "cuda").rglob(pattern)):
                module = ".".join(path.relative_to(folder).with_suffix("").parts).removesuffix(".__init__")
                for name, declaration in declared_in(module, ast.parse(path.read_text()).body):
                    found.setdefault(name, []).append(declaration)
    return found


def find(name: str, near: str) -> Declaration | None:
    """The declaration that `name` means in the module `near`. Only `system` reuses the others' names."""

    def distance(declaration: Declaration) -> tuple[bool, bool]:
        return declaration.module != near, (".system" in declaration.module) != (".system" in near)

    return min(everything().get(name, []), key=distance, default=None)
