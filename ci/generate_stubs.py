"""Write a `.pyi` for every extension and every lazily loaded package: `generate_stubs.py FOLDER`.

The build runs this, so stubs are never stale. Annotations in a `.pyx` name types without importing them; here each name
is looked up among the package's own classes and in `FOREIGN`. A `# type:` comment gives a `cdef readonly` attribute a
closer type than its C type.
"""

import ast
import builtins
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from Cython.Compiler import ExprNodes, Nodes
from Cython.Compiler.AutoDocTransforms import AnnotationWriter
from Cython.Compiler.TreeFragment import parse_from_strings

SOURCE = Path(__file__).resolve().parent.parent / "cuda_core"
FOREIGN = {
    "contextlib": "AbstractContextManager",
    "collections.abc": "Callable Generator Iterable Iterator Mapping MutableSet Sequence",
    "typing": "Any ClassVar Literal NamedTuple NoReturn Self final overload",
    "numpy.typing": "DTypeLike NDArray",
    "os": "PathLike",
    "types": "EllipsisType TracebackType",
    "uuid": "UUID",
    "cuda.core.typing": "DevicePointerType",
}
IMPORTS = {name: f"from {module} import {name}" for module, names in FOREIGN.items() for name in names.split()} | {
    "BufferLike": "from typing_extensions import Buffer as BufferLike",
    "SystemDevice": "from cuda.core.system import Device as SystemDevice",
    "numpy": "import numpy",
    "os": "import os",
    "uuid": "import uuid",
}
C_TYPES = {"bint": "bool", "double": "float", "float": "float", "char": "bytes", "object": "Any", "Kind": "int"}
C_TYPES |= {"tuple": "tuple[Any, ...]", "list": "list[Any]", "dict": "dict[Any, Any]"}
BUFFER_PROTOCOL = ["def __buffer__(self, flags: int, /) -> memoryview: ..."]
BUFFER_PROTOCOL += ["def __release_buffer__(self, buffer: memoryview, /) -> None: ..."]
OPERATORS = {"__eq__", "__sub__", "__getitem__", "__contains__"}  # As C slots, they take no keywords.
SLOTS = {"__getbuffer__": BUFFER_PROTOCOL, "__releasebuffer__": [], "__dealloc__": [], "__richcmp__": []}
SLOTS |= {"__get__": [], "__set__": []}  # The Python subclass of each descriptor declares their types.
TEXT_SIGNATURE = re.compile(r"\A\w+\(.*?\)\n--\n\s*", re.DOTALL)  # Python takes it off a compiled docstring.


def module_name(path: Path) -> str:
    return ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__")


def statements(node: Any) -> Iterator[Any]:
    if isinstance(node, Nodes.StatListNode):
        for child in node.stats:
            yield from statements(child)
    elif node is not None:
        yield node


def parse(path: Path) -> list[Any]:
    """The file's statements. Cython drops comments, so each `# type:` goes through it as the attribute's C name."""
    if not path.exists():
        return []
    level = "module_pxd" if path.suffix == ".pxd" else None
    source = re.sub(r"(cdef readonly .*)  # type: (.*)", lambda found: f"{found[1]} {found[2]!r}", path.read_text())
    return list(statements(parse_from_strings(path.stem, source, level=level).body))


def text(expression: Any) -> str:
    return AnnotationWriter().write(getattr(expression, "expr", expression))


def python_type(c_type: Any) -> str:
    name = getattr(c_type, "name", None) or "object"
    return C_TYPES.get(name, "int" if c_type.is_basic_c_type or name.endswith("_t") else name)


def block(head: str, doc: str | None, members: list[str]) -> list[str]:
    doc = doc and TEXT_SIGNATURE.sub("", doc)
    body = [f'r"""{doc}"""'] * bool(doc) + members or ["..."]
    return [head + ":", *(f"    {line}" for line in body)]


def parameter(node: Any) -> str:
    declarator = getattr(node.declarator, "base", node.declarator)
    name = declarator.name or node.base_type.name
    annotation = text(node.annotation) if node.annotation else python_type(node.base_type) if declarator.name else "Any"
    if isinstance(node.default, ExprNodes.NoneNode) and not node.annotation and annotation != "Any":
        annotation += " | None"
    is_plain = node.default is not None and (node.default.is_literal or text(node.default) == "()")
    default = "" if node.default is None else " = " + (text(node.default) if is_plain else "...")
    return name if name in ("self", "cls") and not node.annotation else f"{name}: {annotation}{default}"


def function(node: Any, in_extension_type: bool) -> list[str]:
    def starred(stars: str, star: Any) -> list[str]:
        return [f"{stars}{star.name}: {text(star.annotation) if star.annotation else 'Any'}"] if star else []

    if node.name in SLOTS:
        return SLOTS[node.name]
    keywords = [parameter(argument) for argument in node.args if argument.kw_only]
    parameters = [parameter(argument) for argument in node.args if not argument.kw_only]
    is_operator = in_extension_type and node.name in OPERATORS
    if count := sum(argument.pos_only or is_operator for argument in node.args):
        parameters.insert(count, "/")
    parameters += (starred("*", node.star_arg) or ["*"] * bool(keywords)) + keywords + starred("**", node.starstar_arg)
    name, result = node.name, text(node.return_type_annotation) if node.return_type_annotation else "Any"
    if name == "__cinit__":
        name, parameters[0], result = "__new__", "cls", "Self"
    elif name == "__init__":
        result = "None"
    decorators = [text(decorator.decorator) for decorator in node.decorators or []]
    kept = [f"@{name}" for name in decorators if re.fullmatch(r"property|\w+method|\w+\.setter", name)]
    return kept + block(f"def {name}({', '.join(parameters)}) -> {result}", node.doc, [])


def declarations(nodes: list[Any], declared: dict[str, Any], in_extension_type: bool = False) -> list[str]:
    """The stub of a module's or a class's statements. `declared` holds the classes of the module's `.pxd`."""
    lines: list[str] = []
    has_init = any(getattr(node, "name", "") == "__init__" for node in nodes)
    for node in nodes:
        if isinstance(node, Nodes.DefNode) and not (has_init and node.name == "__cinit__"):
            lines += function(node, in_extension_type)
        elif isinstance(node, Nodes.CFuncDefNode) and node.overridable:
            parameters = ", ".join(map(parameter, node.declarator.args))
            lines += block(
                f"def {node.declarator.base.name}({parameters}) -> {python_type(node.base_type)}", node.doc, []
            )
        elif isinstance(node, Nodes.CClassDefNode | Nodes.PyClassDefNode) and node.body is not None:
            name = getattr(node, "class_name", None) or node.name
            members = [*statements(declared[name].body)] if name in declared else []
            members = [member for member in members if isinstance(member, Nodes.CVarDefNode)] + [*statements(node.body)]
            bases = ", ".join(text(base) for base in getattr(node.bases, "args", []))
            lines += ["@final"] * any(text(each.decorator) == "cython.final" for each in node.decorators or [])
            body = declarations(members, {}, isinstance(node, Nodes.CClassDefNode))
            lines += block(f"class {name}({bases})".removesuffix("()"), node.doc, body)
        elif isinstance(node, Nodes.CVarDefNode) and node.visibility in ("public", "readonly"):
            for declarator in node.declarators:
                name = declarator.name
                kind = declarator.cname or python_type(node.base_type)
                readonly = ["@property", f"def {name}(self) -> {kind}: ..."]
                lines += readonly if node.visibility == "readonly" else [f"{name}: {kind}"]
        elif isinstance(node, Nodes.SingleAssignmentNode) and isinstance(node.lhs, ExprNodes.NameNode):
            is_import = isinstance(node.rhs, ExprNodes.ImportNode)
            if getattr(getattr(node.rhs, "function", None), "name", "") == "namedtuple":  # Ours hold only counts.
                lines += block(
                    f"class {node.lhs.name}(NamedTuple)",
                    None,
                    [f"{field.value}: int" for field in node.rhs.args[1].args],
                )
            elif node.lhs.name == "__all__":
                lines.append(f"__all__ = {[str(item.value) for item in node.rhs.args]}")
            elif node.lhs.annotation or not (is_import or node.lhs.name.startswith("_")):
                lines.append(f"{node.lhs.name}: {text(node.lhs.annotation) if node.lhs.annotation else 'Any'}")
    return lines


def extension_stub(path: Path, homes: dict[str, list[str]]) -> str:
    module = module_name(path)
    classes = {node.class_name: node for node in parse(path.with_suffix(".pxd")) if hasattr(node, "class_name")}
    tree = ast.parse("\n".join(declarations(parse(path), classes)))
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    used -= {getattr(node, "name", None) for node in ast.walk(tree) if isinstance(node, ast.ClassDef)}
    used -= {node.value.id for node in ast.walk(tree) if getattr(node, "attr", "") == "setter"}  # type: ignore[attr-defined]
    imports = []
    for name in sorted(used - set(dir(builtins))):
        if name in homes and name not in IMPORTS:
            imports.append(f"from {min(homes[name], key=lambda home: '.system' in home)} import {name}")
        elif name in IMPORTS or re.match("CU[a-z]", name):
            imports.append(IMPORTS.get(name, f"from cuda.bindings.driver import {name}"))
        else:
            sys.exit(f"{module}: an annotation names {name}, which is neither one of our classes nor in FOREIGN")
    return "\n".join([*imports, "", ast.unparse(tree), ""])


def package_stub(path: Path) -> str | None:
    """The imports that a `lazy_exports` table stands for, beside the package's constants."""
    tree = ast.parse(path.read_text())
    tables = [
        node.args[1]
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and "lazy_exports" in ast.unparse(node.func)
    ]
    if not tables:
        return None
    lines, exported = [f'"""{ast.get_docstring(tree)}"""'], []
    for module, names in ast.literal_eval(tables[0]).items():
        exported += names.split()
        lines += [f"from cuda.core{'' if name == module else '.' + module} import {name}" for name in names.split()]
    for node in tree.body:
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant):
            lines.append(f"{ast.unparse(node.targets[0])}: {type(node.value.value).__name__}")
    return "\n".join([*lines, f"__all__ = {sorted(exported)}", ""])


def main(folder: Path) -> None:
    sources = sorted(path for path in (SOURCE / "cuda").rglob("*") if path.suffix in (".py", ".pyx"))
    for old in list(folder.glob("cuda/**/*.pyi")):
        old.unlink()
    homes: dict[str, list[str]] = {}
    for path in sources:
        for name in re.findall(
            r"^(?:(?:cdef )?class (\w+)|(\w+)(?:: TypeAlias =| = namedtuple))", path.read_text(), re.M
        ):
            homes.setdefault("".join(name), []).append(module_name(path))
    for path in sources:
        stub = extension_stub(path, homes) if path.suffix == ".pyx" else path.stem == "__init__" and package_stub(path)
        if stub:
            output = folder / path.relative_to(SOURCE).with_suffix(".pyi")
            output.parent.mkdir(parents=True, exist_ok=True)
            output.write_text(f"# Generated from {path.name}.\n{stub}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
