"""Importing this gives the classes the spellings that 1.0 renamed. Calls in the new spelling behave as before."""

import functools
import inspect
import warnings
from collections.abc import Callable
from types import ClassMethodDescriptorType
from typing import Any

from cuda import core
from cuda.core import Buffer, Device, Event, EventOptions, LaunchConfig, Linker
from cuda.core._code.occupancy import KernelOccupancy
from cuda.core.experimental._amend import amend
from cuda.core.graph import Graph, GraphBuilder

SHAREABLE = (core.DeviceMemoryResource, core.PinnedMemoryResource)
RESOURCES = (core.GraphMemoryResource, core.LegacyPinnedMemoryResource, core.VirtualMemoryResource, *SHAREABLE)


def warn(old: str, new: str) -> None:
    warnings.warn(f"{old} is deprecated: use {new}.", DeprecationWarning, stacklevel=3)


def old_attribute(cls: type, old: str, new: str, convert: Callable[[Any], Any] | None = None) -> None:
    """An attribute that reads `new`, and also sets it unless the value needs converting."""

    def get(self: object) -> Any:
        warn(f"{cls.__name__}.{old}", new)
        return convert(getattr(self, new)) if convert else getattr(self, new)

    def set(self: object, value: object) -> None:
        warn(f"{cls.__name__}.{old}", new)
        setattr(self, new, value)

    amend(cls, old, property(get, None if convert else set, doc=f"Deprecated: use `{new}`."))


def old_getter(cls: type, new: str) -> None:
    """The method `get_<new>`, which became a property."""

    def method(self: object) -> Any:
        warn(f"{cls.__name__}.get_{new}()", new)
        return getattr(self, new)

    method.__doc__ = f"Deprecated: use `{new}`."
    amend(cls, f"get_{new}", method)


def old_call(cls: type, new: str, old: str | None = None, /, **keywords: str) -> None:
    """The method `new` under its `old` name, if it had another, taking the old names of its parameters too."""
    function = getattr(cls, new)
    label = cls.__name__ if new == "__init__" else f"{cls.__name__}.{old or new}"

    @functools.wraps(function)
    def method(*args: Any, **kwargs: Any) -> Any:
        if old:
            warn(label, new)
        for keyword in kwargs.keys() & keywords:
            if keywords[keyword] in kwargs:
                raise TypeError(f"{label} got both {keywords[keyword]} and its old name, {keyword}.")
            if not old:
                warn(f"{label}({keyword}=...)", keywords[keyword])
            kwargs[keywords[keyword]] = kwargs.pop(keyword)
        return function(*args, **kwargs)

    del method.__wrapped__  # Its signature has only the new names.
    amend(cls, old or new, method)


def old_stream(cls: type, name: str) -> None:
    """Let a method's `stream` be its last positional argument, or be left out for the default stream."""
    function = vars(cls)[name]
    signature = inspect.signature(function)
    *others, stream = signature.parameters.values()
    is_required, label = stream.default is stream.empty, f"Calling {name}"

    @functools.wraps(function)
    def method(*args: Any, **kwargs: Any) -> Any:
        if len(args) == len(others) + 1 and "stream" not in kwargs:
            warn(f"{label} with a positional stream", "stream=...")
            args, kwargs["stream"] = args[:-1], args[-1]
        elif is_required and kwargs.get("stream") is None:
            warn(f"{label} without a stream", "stream=device.default_stream")
        if is_required and kwargs.get("stream") is None:
            kwargs["stream"] = (args[0] if isinstance(args[0], Device) else Device()).default_stream
        return function(*args, **kwargs)

    stream = stream.replace(kind=stream.POSITIONAL_OR_KEYWORD, default=None)
    vars(method)["__signature__"] = signature.replace(parameters=[*others, stream])
    amend(cls, name, classmethod(method) if isinstance(function, ClassMethodDescriptorType) else method)


old_attribute(Event, "is_sync_busy_waited", "is_blocking_sync", bool)
old_attribute(Event, "is_timing_disabled", "is_timing_enabled", lambda enabled: not enabled)
old_attribute(Linker, "backend", "which_backend", lambda method: method())
for options, renamed in (
    (EventOptions, {"enable_timing": "timing_enabled", "busy_waited_sync": "blocking_sync"}),
    (LaunchConfig, {"cooperative_launch": "is_cooperative"}),
):
    old_call(options, "__init__", None, **renamed)
    for names in renamed.items():
        old_attribute(options, *names)

old_getter(Buffer, "ipc_descriptor")
old_getter(Event, "ipc_descriptor")
for pool in SHAREABLE:
    old_getter(pool, "allocation_handle")

old_call(Graph, "update", builder="source")
old_call(GraphBuilder, "embed", "add_child", child_graph="child")
old_call(GraphBuilder, "create_condition", "create_conditional_handle")
old_call(GraphBuilder, "if_then", "if_cond", handle="condition")
for conditional in ("if_else", "switch", "while_loop"):
    old_call(GraphBuilder, conditional, handle="condition")

old_stream(Device, "allocate")
old_stream(Buffer, "from_ipc_descriptor")
old_stream(KernelOccupancy, "max_active_clusters")
old_stream(KernelOccupancy, "max_potential_cluster_size")
for base in {base for resource in RESOURCES for base in resource.__mro__}:
    for operation in vars(base).keys() & {"allocate", "deallocate"}:
        old_stream(base, operation)
