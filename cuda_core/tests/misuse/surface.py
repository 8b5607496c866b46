"""Everything that a user can call, found by looking at the public modules and at the samples."""

import enum
import functools
import inspect
import operator
import re
from collections.abc import Callable
from types import ClassMethodDescriptorType
from typing import NamedTuple

from cuda import core
from misuse.samples import HIDDEN, SAMPLES, World

MODULES = [core, core.checkpoint, core.graph, core.ops, core.system, core.texture, core.utils]
# Python's own machinery. `__init__` goes with the constructor, and pickles are the fuzzers' business.
INTERNAL = re.compile(
    "__(annotate|class_getitem|del|delattr|dict|getattribute|init|init_subclass|new|post_init|release_buffer|set_name"
    "|setattr|setstate|subclasshook|weakref)__"
)


class Member(NamedTuple):
    owner: type | None
    name: str
    function: Callable  # With `receivers`, it takes one of those samples first.
    parameters: list[inspect.Parameter]
    receivers: list[str] | None

    @property
    def is_assignment(self):
        return self.name.endswith("=") or self.name.startswith("del ")

    def __str__(self):
        return f"{self.owner.__name__}.{self.name}" if self.owner else self.name


def is_ours(cls):
    return cls.__module__.startswith("cuda.core") and not issubclass(cls, enum.Enum | BaseException | tuple)


@functools.cache
def attributes_of(cls):
    return [name for name in dir(cls) if name[0] != "_" and inspect.isdatadescriptor(inspect.getattr_static(cls, name))]


def sample_types():
    """The type of each sample, and of each further kind of object that their attributes lead to."""
    types, pending = {}, list(SAMPLES)
    for name in pending:
        try:
            cls = type(World()[name])
        except Exception:
            if name in SAMPLES:
                raise
            continue
        if is_ours(cls) and (name in SAMPLES or cls not in types.values()):
            types[name] = cls
            pending += [f"{name}.{attribute}" for attribute in attributes_of(cls)]
    return types


def parameters_of(function, label, skip=0):
    try:
        found = list(inspect.signature(function).parameters.values())[skip:]
    except ValueError:
        unknown = inspect.Parameter("needs_a_row_in_HIDDEN", inspect.Parameter.KEYWORD_ONLY, default=0)
        found = [] if label in HIDDEN else [unknown]
    for name in HIDDEN.get(label, "").split():
        if name.endswith("/"):  # Python 3.14 sees an operand, under another name.
            found = [inspect.Parameter(name[:-1], inspect.Parameter.POSITIONAL_ONLY)]
        elif name not in [each.name for each in found]:
            found.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=...))
    return [each for each in found if each.kind != each.VAR_KEYWORD]


def members_of(cls, name, receivers):
    """The ways to use what `cls` defines as `name`."""
    raw, label = vars(cls)[name], f"{cls.__name__}.{name}"
    if inspect.isdatadescriptor(raw):
        assigned = inspect.Parameter("assigned", inspect.Parameter.POSITIONAL_ONLY)
        yield Member(cls, name, operator.attrgetter(name), [], receivers)
        yield Member(cls, f"{name}=", lambda self, value: setattr(self, name, value), [assigned], receivers)
        yield Member(cls, f"del {name}", lambda self: delattr(self, name), [], receivers)
    elif isinstance(raw, staticmethod | classmethod | ClassMethodDescriptorType):
        yield Member(cls, name, getattr(cls, name), parameters_of(getattr(cls, name), label), None)
    elif callable(raw):
        yield Member(cls, name, raw, parameters_of(raw, label, skip=1), receivers)


def is_public(name):
    return not INTERNAL.fullmatch(name) and (name[0] != "_" or name.startswith(("__", "_repr_")))


def members(types):
    exported = [getattr(module, name) for module in MODULES for name in module.__all__]
    for function in filter(inspect.isroutine, exported):
        yield Member(None, function.__name__, function, parameters_of(function, function.__name__), None)
    classes = [cls for cls in exported if inspect.isclass(cls) and is_ours(cls)]
    for cls in classes:
        parameters = parameters_of(cls, f"{cls.__name__}.__call__")
        yield Member(cls, "__call__", cls, parameters, None)
        if samples := [name for name, kind in types.items() if kind is cls]:
            yield Member(cls, "__init__", cls.__init__, parameters, samples[:1])
    for cls in dict.fromkeys(base for each in [*classes, *types.values()] for base in each.__mro__ if is_ours(base)):
        heirs = {name: kind for name, kind in types.items() if issubclass(kind, cls)}
        for name in filter(is_public, vars(cls)):
            receivers = [each for each, kind in heirs.items() if inspect.getattr_static(kind, name) is vars(cls)[name]]
            if receivers or not heirs:  # Otherwise every heir has replaced it.
                yield from members_of(cls, name, receivers)
