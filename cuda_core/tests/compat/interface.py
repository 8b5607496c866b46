"""Reads the interface lists in this folder, and says where the package falls short of a line.

A line is `path[(parameters)] [-> result] [kind...]`. `~Name` is a class that users get back but never import.
"""

import ast
import dataclasses
import functools
import importlib
import inspect
import pkgutil
import re
from collections.abc import Iterator
from enum import Enum
from pathlib import Path

import cuda.core


def shortfalls(list_name: str) -> list[str]:
    lines = Path(__file__).with_name(list_name).read_text().splitlines()
    assert len(lines) > 200
    return [f"{line[:70]}: {fault}" for line in lines for fault in faults(line)]


@functools.cache
def unexported_classes() -> dict[str, type]:
    classes = {}
    for module in pkgutil.walk_packages(cuda.core.__path__, "cuda.core."):
        if not re.search(r"experimental|notebook|__main__|\.ops\.", module.name):
            prefix = "system." if ".system." in module.name else ""
            for name, value in vars(importlib.import_module(module.name)).items():
                if isinstance(value, type) and value.__module__.startswith("cuda.core"):
                    classes[prefix + name] = value
    return classes


def locate(path: str) -> tuple[object, str]:
    """The object that holds the path's last name, and that name."""
    if path.startswith("~"):
        name, member = re.fullmatch(r"~((?:system\.)?\w+)\.?(.*)", path).groups()
        return (
            (unexported_classes()[name], member) if member else (type("", (), {"it": unexported_classes()[name]}), "it")
        )
    holder, _, name = path.rpartition(".")
    return pkgutil.resolve_name(holder), name


def split(line: str) -> tuple[str, ast.arguments | None, str]:
    path, rest = re.fullmatch(r"([~\w.]+)(.*)", line).groups()
    if rest.startswith("(...)") or not rest.startswith("("):
        return path, None, rest
    depth = 0
    for end, character in enumerate(rest, 1):
        depth += (character == "(") - (character == ")")
        if not depth:
            return path, ast.parse(f"def f{rest[:end]}: ...").body[0].args, rest[end:]
    raise ValueError(f"Unbalanced parentheses in {line}")


def faults(line: str) -> Iterator[str]:
    path, parameters, kind = split(line)
    try:
        holder, name = locate(path)
        if name == "__buffer__" and not hasattr(bytes, name):  # Python names this slot from 3.12 on.
            return
        value = getattr(holder, name)
    except (AttributeError, ImportError, KeyError):
        yield "missing"
        return
    if kind.startswith(" enum"):
        members = {f"{key}={member.value!r}".replace(" ", "") for key, member in value.__members__.items()}
        yield from (f"lacks {member}" for member in kind.split()[1:] if member not in members)
    if kind.startswith(" class") and not isinstance(value, type):
        yield "is no class"
    if kind.endswith(" dataclass") and not dataclasses.is_dataclass(value):
        yield "is no dataclass"
    for base in kind.partition(" class of ")[2].replace(",", " ").split():
        if base not in [each.__name__ for each in value.__mro__]:
            yield f"is no {base}"
    if kind.endswith(" settable") and (not hasattr(value, "__set__") or getattr(value, "fset", True) is None):
        yield "cannot be set"
    if parameters and not name.startswith("__"):
        yield from call_faults(value, parameters)


def call_faults(value: object, listed: ast.arguments) -> Iterator[str]:
    """Bind the shortest call, the longest by position and the longest by keyword, and compare the defaults."""
    try:
        signature = inspect.signature(value)
    except ValueError:  # The constructor of an extension type has none.
        return
    signature = signature.replace(parameters=[each for each in signature.parameters.values() if each.name != "self"])
    ordered = [each.arg for each in listed.posonlyargs + listed.args]
    by_name = [each.arg for each in listed.kwonlyargs]
    defaults = dict(zip(reversed(ordered), reversed(listed.defaults), strict=False))
    defaults |= {name: node for name, node in zip(by_name, listed.kw_defaults, strict=True) if node}
    fixed = len(listed.posonlyargs)
    calls = [
        ([name for name in ordered if name not in defaults], [name for name in by_name if name not in defaults]),
        (ordered + ["*"] * bool(listed.vararg), by_name),
        (ordered[:fixed], ordered[fixed:] + by_name),
    ]
    for positional, keywords in calls:
        try:
            bound = signature.bind(*positional, **{name: name for name in keywords}).arguments
        except TypeError as error:
            yield str(error)
            continue
        yield from (
            f"takes {name} in {given}'s place" for name, given in bound.items() if name in ordered and name != given
        )
    for name, node in defaults.items():
        default = getattr(signature.parameters.get(name), "default", None)
        default = default.value if isinstance(default, Enum) else default
        if name in signature.parameters and isinstance(node, ast.Constant) and node.value not in (..., default):
            yield f"{name} defaults to {default!r}"
