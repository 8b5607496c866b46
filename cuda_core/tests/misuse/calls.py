"""A right call of each member, and the ways to spoil it: an argument, an item or a field of one, or an object."""

import contextlib
import copy
import dataclasses
import functools

import numpy as np

from misuse import surface
from misuse.samples import ARGUMENTS, Sample, World

NUMBERS = [-1, 0, 2**31 - 1, 2**31, 2**32, 2**63 - 1, -(2**63), 2**64 - 1, 2**64, 1.5, float("nan"), True]
OTHERS = [None, "nonsense", "", "a\0\udc80", b"bytes", (), [None], {"nonsense": 1}, object(), int, np.zeros(2)]
# Of these parameters, the type decides what is done. They are given every sample, in every state.
OPEN_TO_ALL = {
    "launch": "kernel_args stream",
    "Buffer.copy_from": "src",
    "StridedMemoryView.from_any_interface": "obj",
    "StridedMemoryView.copy_from": "other",
    "TensorMapDescriptor.from_tiled": "array",
    "Graph.update": "source",
    "Graph.__getitem__": "node",
    "Stream.wait": "event_or_stream",
    "pack_host_copy_args": "dst",
}


def blank(sample):
    """An object of the same class that nothing has initialised."""
    return type(sample).__new__(type(sample))


def is_closable(thing):
    return surface.is_ours(type(thing)) and (hasattr(thing, "close") or hasattr(thing, "destroy"))


def closed(thing):
    (getattr(thing, "close", None) or thing.destroy)()
    return thing


def good_value(member, parameter, world, receiver):
    name, method = parameter.name, "__call__" if member.name == "__init__" else member.name
    if name == "assigned":
        with contextlib.suppress(Exception):
            return getattr(receiver, method[:-1])
        return None
    cls = member.owner if receiver is None else type(receiver)
    classes = [base.__name__ for base in cls.__mro__] if cls else []
    keys = [f"{scope}:{name}" for scope in [*(f"{each}.{method}" for each in classes), method, *classes]]
    is_needed = parameter.default is parameter.empty or name == "options"
    for key in keys + [name] * is_needed:
        if key in ARGUMENTS:
            value = ARGUMENTS[key]
            return (
                world[value.name] if isinstance(value, Sample) else value(world, receiver) if callable(value) else value
            )
    return world[name] if is_needed else parameter.default


class Call:
    """One right call of a member, with objects of its own."""

    def __init__(self, member, sample):
        self.member, self.world = member, World()
        self.receiver = self.world[sample] if sample else None
        self.values = {each.name: good_value(member, each, self.world, self.receiver) for each in member.parameters}

    def __call__(self):
        positional, keywords = [self.receiver] if self.member.receivers else [], {}
        for each in self.member.parameters:
            value = self.values[each.name]
            if each.kind == each.VAR_POSITIONAL:
                positional += value if isinstance(value, list) else [value]
            elif each.kind != each.KEYWORD_ONLY:
                positional.append(value)
            elif value is not ...:
                keywords[each.name] = value
        return self.member.function(*positional, **keywords)


def bad_values(good, samples=()):
    """Pairs of a description and a function that makes the value from the world and the good value."""
    for value in NUMBERS + OTHERS:
        yield ascii(value), lambda w, _, value=value: copy.copy(value)
    for name in dict.fromkeys(["event", "pinned", *samples]):
        yield name, lambda w, _, name=name: w[name]
    for name in samples:
        yield f"blank {name}", lambda w, _, name=name: blank(w[name])
        yield f"closed {name}", lambda w, _, name=name: closed(w[name])
    if surface.is_ours(type(good)):
        yield "blank", lambda w, good: blank(good)
    if isinstance(good, list | tuple) and good:
        for text, make in bad_values(good[0], samples):
            yield f"[{text}, ...]", lambda w, good, make=make: type(good)([make(w, good[0]), *good[1:]])
        yield "too long", lambda w, good: good * 100
    for field in dataclasses.fields(good) if dataclasses.is_dataclass(good) else ():
        for text, make in bad_values(getattr(good, field.name)):
            yield f"{field.name}={text}", functools.partial(with_field, field.name, make)


def with_field(name, make, world, options):
    object.__setattr__(options, name, make(world, getattr(options, name)))
    return options


def spoilt_arguments(right, samples):
    for name, good in right.values.items():
        is_open = name in OPEN_TO_ALL.get(str(right.member), "").split()
        for text, make in bad_values(good, samples if is_open else ()):

            def spoil(call, name=name, make=make):
                call.values[name] = make(call.world, call.values[name])

            yield f"{name}={text}", spoil


def spoilt_states(right):
    for name, thing in right.world.items():
        if is_closable(thing):
            yield f"with {name} closed", lambda call, name=name: closed(call.world[name])
    if right.member.receivers:
        yield "on a blank object", lambda call: setattr(call, "receiver", blank(call.receiver))
        yield "on a stranger", lambda call: setattr(call, "receiver", b"stranger")
