"""Writes the API reference into `api/`: what the public modules export, and the classes that those return.

A name's page follows from the folder that defines it. A public name without a docstring is a warning.
"""

import ast
import collections.abc
import dataclasses
import enum
import importlib
import inspect
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from declarations import Declaration, find
from sphinx.application import Sphinx
from sphinx.ext.napoleon import GoogleDocstring, NumpyDocstring
from sphinx.util.logging import getLogger

MODULES = ["", ".ops", ".utils", ".graph", ".texture", ".checkpoint", ".typing", ".system", ".system.typing"]
PAGES = {  # File: title, the folders or modules that it covers, and its pages in the guide.
    "execution": ("Devices, streams and events", "_execution", "streams green-contexts"),
    "compiler": ("Compiling", "_compiler _code _cache", "compiling caching"),
    "launch": ("Launching and timing", "_launch utils", "launching notebooks"),
    "ops": ("Operators and tuning", "ops", "operators tuning"),
    "memory": ("Memory", "_memory", "memory sharing"),
    "arrays": ("Arrays and tensor maps", "_views _arrays", "arrays tensor-maps"),
    "graph": ("Graphs", "graph", "graphs"),
    "texture": ("Textures", "texture", "textures"),
    "system": ("Monitoring", "system", "system"),
    "checkpoint": ("Checkpoints", "checkpoint", "checkpoints"),
    "errors": ("Errors", "_driver", "streams"),
    "typing": ("Enumerations and types", "_support typing", ""),
}
RETURNED = "Returned by the above"
CONSTRUCTORS = ("__init__", "__new__")
PROTOCOLS = {
    "__enter__": "``with`` blocks",
    "__await__": "``await``",
    "__getitem__": "indexing",
    "__len__": "``len``",
    "__dlpack__": "DLPack",
    "__cuda_array_interface__": "``__cuda_array_interface__``",
    "__cuda_stream__": "``__cuda_stream__``",
}


@dataclasses.dataclass
class Entry:
    name: str
    value: Any
    module: str  # The public module that exports it, or the one whose objects return it.
    declaration: Declaration | None
    is_exported: bool = True

    @property
    def page(self) -> str:
        folder = (self.declaration.module if self.declaration else self.module).split(".")[2]
        return next(page for page, (_, folders, _) in PAGES.items() if folder in folders.split())


def exported() -> Iterator[Entry]:
    for path in MODULES:
        module = importlib.import_module("cuda.core" + path)
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                home = getattr(value, "__module__", module.__name__)
                is_foreign = inspect.isclass(value) and home.startswith("cuda.bindings")
                yield Entry(name, value, module.__name__, None if is_foreign else find(name, home))


def members(cls: type, documented: list[type]) -> Iterator[tuple[Any, Declaration]]:
    """The public members of a class, with those that it inherits from classes that have no entry."""
    seen = set()
    for base in cls.__mro__:
        if base is not cls and any(issubclass(other, base) for other in documented if other in cls.__mro__[1:]):
            continue
        declaration = find(base.__name__, base.__module__) if base.__module__.startswith("cuda.core") else None
        for name, member in declaration.members.items() if declaration else ():
            if name not in seen and (name[0] != "_" or name in CONSTRUCTORS or member.doc):
                seen.add(name)
                yield vars(base).get(name), member


def spelt_out(node: ast.AST, module: str) -> str:
    """The source of annotations, with each private alias replaced by the union that it stands for."""

    def meaning(match: re.Match[str]) -> str:
        alias = find(match[0], module)
        is_union = alias and isinstance(getattr(alias.node, "value", None), ast.BinOp)
        is_private = is_union and alias.module != "cuda.core.typing" and not match[0].isupper()
        return spelt_out(alias.node.value, alias.module) if is_private else match[0]

    return re.sub(r"\b_?[A-Z]\w+", meaning, ast.unparse(node))


def result_of(member: Declaration) -> str:
    """The type of a function's result or of an attribute. A row of a table gives it as its first argument."""
    node = member.node
    if annotation := getattr(node, "returns", None) or getattr(node, "annotation", None):
        return re.sub(r"^ClassVar\[(.*)\]$", r"\1", spelt_out(annotation, member.module))
    call = getattr(node, "value", None)
    if isinstance(call, ast.Call) and isinstance(call.func, ast.Subscript):
        return ast.unparse(call.func.slice)
    if isinstance(call, ast.Call) and call.args:
        name, _, method = ast.unparse(call.args[0]).partition(".")
        if name in ("int", "bool", "str", "float") or re.fullmatch(r"[A-Z]\w+", name):
            return {"_unpack": f"list[{name}]", "_find": f"{name} | None"}.get(method, name)
    return ""


def collect() -> list[Entry]:
    entries = list(exported())
    known = {entry.declaration for entry in entries}
    for entry in entries:  # It grows as returned classes are found.
        if not entry.declaration:
            continue
        parts = [member for _, member in members(entry.value, [])] if inspect.isclass(entry.value) else []
        for part in [entry.declaration, *parts]:
            bases = " ".join(map(ast.unparse, getattr(part.node, "bases", [])))
            for name in re.findall(r"\b[A-Z]\w+", result_of(part) + " " + bases.partition("[")[2]):
                found = None if name in collections.abc.__all__ else find(name, part.module)
                if found and found not in known and isinstance(found.node, ast.ClassDef):
                    known.add(found)
                    value = getattr(importlib.import_module(found.module), name)
                    entries.append(Entry(name, value, entry.module, found, is_exported=False))
    return entries


def prose(doc: str, owner: str) -> list[str]:
    """A docstring as reStructuredText. Ours mark code with single backquotes, and have no other markup."""
    if not doc:
        getLogger(__name__).warning("%s has no docstring", owner)
    doc = re.sub(r"^Attributes(?=:?$)", "Parameters", inspect.cleandoc(doc), flags=re.MULTILINE)
    # The examples, which end a docstring, are literal text and must not be escaped.
    doc, prompt, example = doc.partition(">>> ")
    parts = re.split(r"`+([^`]+)`+", doc)
    parts[0::2] = [re.sub(r"([*|\\]|_\b(?!:))", r"\\\1", text) for text in parts[0::2]]
    parts[1::2] = [f"``{code}``\\ " for code in parts[1::2]]
    text = re.sub(r"``\\ (?=[\s.,;:)]|$)", "``", "".join(parts))
    # Napoleon leaves line breaks inside the lines of a Raises section, which would then miss their indentation.
    return str(NumpyDocstring(GoogleDocstring(text + prompt + example).lines())).split("\n")


def directive(kind: str, head: str, options: dict[str, str | bool], body: list[str]) -> list[str]:
    options = options | {"no-contents-entry": kind in ("attribute", "method")}
    flags = [f":{name}: {'' if value is True else value}" for name, value in options.items() if value]
    return [f".. py:{kind}:: {head}", *(f"   {line}" for line in [*flags, "", *body]), ""]


def parameters(function: Declaration) -> str:
    return "(" + re.sub(r"^(self|cls)\b(, /)?(, )?", "", spelt_out(function.node.args, function.module)) + ")"


def describe_member(owner: str, value: Any, member: Declaration) -> list[str]:
    node, kind = member.node, result_of(member)
    marks = {ast.unparse(mark).rpartition(".")[2] for mark in getattr(node, "decorator_list", [])}
    doc = (
        member.doc or (inspect.isdatadescriptor(value) and value.__doc__) or ""
    )  # Table rows and C fields have theirs.
    is_row = hasattr(value, "__set_name__")
    is_field = isinstance(node, ast.AnnAssign) and not member.doc and not is_row  # Its class describes it.
    body = [] if is_field else prose(doc, f"{owner}.{member.name}")
    if not isinstance(node, ast.FunctionDef) or marks & {"property", "cached_property"}:
        return directive("attribute", member.name, {"type": kind}, body)
    options = {mark: mark in marks for mark in ("classmethod", "staticmethod", "abstractmethod")}
    return directive("method", member.name + parameters(member) + f" -> {kind}" * bool(kind), options, body)


def constructor_of(entry: Entry, declared: list[Declaration]) -> str:
    """The parameters of a class that programs call. A record's types are left to the list of its fields."""
    if dataclasses.is_dataclass(entry.value):
        untyped = [item.replace(annotation=item.empty) for item in inspect.signature(entry.value).parameters.values()]
        return re.sub(r"<\w+\.\w+: (.*?)>", r"\1", str(inspect.Signature(untyped))).replace("<factory>", "...")
    found = [parameters(member) for member in declared if member.name in CONSTRUCTORS]
    return found[0] if found and entry.is_exported and "*args" not in found[0] else ""


def listed(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def kinship(cls: type, documented: list[type]) -> list[str]:
    bases = [base for base in cls.__mro__[1:] if base in documented or issubclass(base, Exception)]
    nearest = [f"``{base.__name__}``" for base in bases if not any(base in other.__mro__[1:] for other in bases)]
    protocols = [text for name, text in PROTOCOLS.items() if hasattr(cls, name) and not issubclass(cls, tuple)]
    sentences = {f"Derives from {listed(nearest)}.": nearest, f"Supports {listed(protocols)}.": protocols}
    return ["", *(sentence for sentence, items in sentences.items() if items), ""]


def describe_class(entry: Entry, documented: list[type]) -> list[str]:
    cls, body = entry.value, prose(entry.value.__doc__ or "", entry.name)
    if issubclass(cls, enum.Enum):
        items = [f"- ``{name} = {item.value!r}``" for name, item in cls.__members__.items()]
        return directive(
            "class", entry.name, {"module": entry.module}, [*body, "", ".. rst-class:: members", "", *items]
        )

    found, is_record, details = list(members(cls, documented)), dataclasses.is_dataclass(cls), []
    for value, member in found:
        as_parameter = next((line for line in body if line.startswith(f":param {member.name}:")), None)
        if as_parameter and is_record:
            body.insert(body.index(as_parameter), f":type {member.name}: {result_of(member)}")
        elif member.name not in CONSTRUCTORS and (member.doc or not as_parameter):
            details += describe_member(entry.name, value, member)
    return directive(
        "exception" if issubclass(cls, BaseException) else "class",
        entry.name + constructor_of(entry, [member for _, member in found]),
        {"module": entry.module, "single-line-parameter-list": is_record},
        body + kinship(cls, documented) + details,
    )


def describe(entry: Entry, documented: list[type]) -> list[str]:
    declaration, options = entry.declaration, {"module": entry.module}
    if declaration is None:
        kind = "exception" if issubclass(entry.value, Exception) else "class"
        return directive(kind, entry.name, options, [f"``{entry.value.__module__}.{entry.value.__name__}``"])
    if isinstance(declaration.node, ast.ClassDef):
        return describe_class(entry, documented)
    if isinstance(declaration.node, ast.FunctionDef):
        head = f"{entry.name}{parameters(declaration)} -> {result_of(declaration)}"
        return directive("function", head, options, prose(declaration.doc, entry.name))
    body = prose(declaration.doc, entry.name) if declaration.doc else []
    if result_of(declaration) == "TypeAlias":
        return directive("data", entry.name, options | {"value": ast.unparse(declaration.node.value)}, body)
    return directive("data", entry.name, options | {"type": result_of(declaration)}, body)


def page_of(title: str, guides: str, entries: list[Entry], documented: list[type]) -> str:
    lines = [title, "=" * len(title), ""]
    lines += [f"In the guide: {', '.join(f':doc:`/{guide}`' for guide in guides.split())}." * bool(guides), ""]
    sections: dict[str, list[Entry]] = {}
    for entry in entries:
        sections.setdefault(f"In ``{entry.module}``" if entry.is_exported else RETURNED, []).append(entry)
    for heading in sorted(sections, key=lambda heading: (heading == RETURNED, -len(sections[heading]), len(heading))):
        lines += [heading, "-" * len(heading), ""]
        lines += [line for entry in sections[heading] for line in describe(entry, documented)]
    return "\n".join(lines)


def write(app: Sphinx) -> None:
    entries = sorted(collect(), key=lambda entry: (entry.declaration is None, entry.name.lower()))
    documented = [entry.value for entry in entries if inspect.isclass(entry.value)]
    folder = Path(app.srcdir, "api")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    index = ["API reference", "=============", ""]
    for page, (title, _, guides) in PAGES.items():
        chosen = [entry for entry in entries if entry.page == page]
        (folder / f"{page}.rst").write_text(page_of(title, guides, chosen, documented))
        names = [f":py:obj:`~{item.module}.{item.name}`" for item in chosen if item.is_exported and item.declaration]
        index += [f":doc:`{page}`", f"   {' '.join(names)}", ""]
    index += [".. toctree::", "   :hidden:", "", *(f"   {page}" for page in PAGES)]
    (folder / "index.rst").write_text("\n".join(index))


def setup(app: Sphinx) -> None:
    app.connect("builder-inited", write)
