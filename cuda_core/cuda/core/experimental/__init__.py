"""The namespace of cuda.core before 1.0. It is deprecated: import the same objects from `cuda.core`."""

import sys as _sys
import warnings as _warnings

from cuda.core import (
    Buffer,
    Device,
    DeviceMemoryResource,
    DeviceMemoryResourceOptions,
    Event,
    EventOptions,
    GraphMemoryResource,
    Kernel,
    LaunchConfig,
    LegacyPinnedMemoryResource,
    Linker,
    LinkerOptions,
    ManagedMemoryResource,
    ManagedMemoryResourceOptions,
    MemoryResource,
    ObjectCode,
    PinnedMemoryResource,
    PinnedMemoryResourceOptions,
    Program,
    ProgramOptions,
    Stream,
    StreamOptions,
    VirtualMemoryResource,
    VirtualMemoryResourceOptions,
    launch,
    utils,
)
from cuda.core.graph import Graph, GraphBuilder, GraphCompleteOptions, GraphDebugPrintOptions

_warnings.warn(
    "cuda.core.experimental is deprecated: import from cuda.core, and graph classes from cuda.core.graph.",
    DeprecationWarning,
    stacklevel=2,
)

# With these entries, `import cuda.core.experimental.utils` gives the real module too.
_sys.modules[f"{__name__}.utils"] = utils
try:
    from cuda.core import system

    _sys.modules[f"{__name__}.system"] = system
except ImportError:  # It alone needs a newer cuda-bindings, so only a program that uses it is told so.

    def __getattr__(name: str) -> object:
        if name == "system":
            __import__("cuda.core.system")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "Buffer",
    "Device",
    "DeviceMemoryResource",
    "DeviceMemoryResourceOptions",
    "Event",
    "EventOptions",
    "Graph",
    "GraphBuilder",
    "GraphCompleteOptions",
    "GraphDebugPrintOptions",
    "GraphMemoryResource",
    "Kernel",
    "LaunchConfig",
    "LegacyPinnedMemoryResource",
    "Linker",
    "LinkerOptions",
    "ManagedMemoryResource",
    "ManagedMemoryResourceOptions",
    "MemoryResource",
    "ObjectCode",
    "PinnedMemoryResource",
    "PinnedMemoryResourceOptions",
    "Program",
    "ProgramOptions",
    "Stream",
    "StreamOptions",
    "VirtualMemoryResource",
    "VirtualMemoryResourceOptions",
    "launch",
    "system",
    "utils",
]
