"""Write `cuda_h.pxd`: Cython declarations for the types and constants of cuda.h and for the entry-point table.

Run by the build as `declare_driver.py CUDA_INCLUDE OUTPUT`, so that no driver signature is ever written by hand.
"""

import keyword
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from pycparser import CParser, c_ast

DRIVER = Path(__file__).resolve().parent.parent / "cuda_core/cuda/core/_driver"
STANDARD_TYPES = ["size_t", "uint8_t", "uint16_t", "uint32_t", "uint64_t", "int32_t", "int64_t"]
Record = c_ast.Struct | c_ast.Union


def preprocess(cuda_include: str) -> str:
    """The headers as plain C with their macro definitions, with stand-ins for the system's headers."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "stdlib.h").write_text("".join(f"typedef int {name};" for name in STANDARD_TYPES))
        Path(folder, "stdint.h").touch()
        flags = ["-x", "c", "-E", "-P", "-dD", "-nostdinc", "-D__attribute__(x)=", "-I", folder, "-I", cuda_include]
        command = [*shlex.split(os.environ.get("CXX", "c++")), *flags, str(DRIVER / "cuda_api.h")]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


class Declarations:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.tags: dict[str, str] = {}  # A struct's tag, and the name under which it is declared.

    def block(self, head: str, members: list[str]) -> None:
        self.lines += [f"{head}:", *(f"    {member}" for member in members or ["pass"])]

    def declarator(self, node: c_ast.Node, name: str = "", owner: str = "") -> str:
        """`name` declared with the type `node`. A nameless record is declared first, named after `owner`."""
        match node:
            case c_ast.PtrDecl(type=c_ast.FuncDecl() as function):
                return self.declarator(function, f"(*{name})") + " noexcept"
            case c_ast.PtrDecl():
                return self.declarator(node.type, f"*{name}", owner)
            case c_ast.ArrayDecl():
                return self.declarator(node.type, f"{name}[{getattr(node.dim, 'value', 1)}]", owner)
            case c_ast.FuncDecl():
                parameters = [self.declarator(parameter.type) for parameter in node.args.params]
                return self.declarator(node.type, f"{name}({', '.join(p for p in parameters if p != 'void')})")
        const = "const " if "const" in node.quals else ""
        if isinstance(node.type, c_ast.IdentifierType):
            return f"{const}{' '.join(node.type.names)} {name}".strip()
        return f"{const}{self.record(node.type, node.type.name or owner)} {name}".strip()

    def record(self, node: Record, name: str) -> str:
        if node.decls is None and node.name in self.tags:
            return self.tags[node.name]
        self.tags[node.name] = name
        self.block(f"{'cdef' if name == node.name else 'ctypedef'} struct {name}", self.fields(node, name))
        return name

    def fields(self, node: Record, owner: str) -> list[str]:
        fields = []
        for field in node.decls or []:
            if field.name is None:  # The members of an anonymous union belong to its parent.
                fields += self.fields(field.type, owner) if isinstance(field.type, Record) else []
            else:
                name = f'{field.name}_ "{field.name}"' if keyword.iskeyword(field.name) else field.name
                fields.append(self.declarator(field.type, name, f"{owner}_{field.name}"))
        return fields

    def typedef(self, node: c_ast.Typedef) -> None:
        target = node.type.type
        if isinstance(node.type, c_ast.TypeDecl) and isinstance(target, c_ast.Enum):
            self.block(f"ctypedef enum {node.name}", [value.name for value in target.values.enumerators])
        elif isinstance(node.type, c_ast.TypeDecl) and isinstance(target, Record) and target.name not in self.tags:
            self.record(target, node.name)
        else:
            self.lines.append(f"ctypedef {self.declarator(node.type, node.name)}")


def declare(cuda_include: str) -> str:
    text = preprocess(cuda_include)
    tree = CParser().parse(re.sub(r"^#.*$", "", text, flags=re.M))
    typedefs = {node.name: node for node in tree.ext if isinstance(node, c_ast.Typedef)}
    types = Declarations()
    types.block("enum", re.findall(r"^#define (CU\w+) (?:0x[\da-fA-F]+|\d+)$", text, flags=re.M))
    for name, node in typedefs.items():
        if not name.startswith("PFN_") and name not in STANDARD_TYPES:
            types.typedef(node)
    rows = re.findall(r"^ENTRY\((\w+), (\d+),", (DRIVER / "entry_points.def").read_text(), flags=re.M)
    calls = [types.declarator(typedefs[f"PFN_{name}_v{version}"].type.type, name) for name, version in rows]
    types.block('cppclass Driver "cuda_core::Driver"', calls)
    types.lines.append('Driver driver "cuda_core::driver"')
    head = f"from libc.stdint cimport {', '.join(STANDARD_TYPES[1:])}\n\n"
    return head + 'cdef extern from "_driver/driver.hpp" nogil:\n' + "".join(f"    {line}\n" for line in types.lines)


if __name__ == "__main__":
    declarations, output = declare(sys.argv[1]), Path(sys.argv[2])
    if not output.exists() or output.read_text() != declarations:
        output.write_text(declarations)
