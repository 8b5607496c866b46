"""The namespace of cuda.core before 1.0. It is deprecated: import the same objects from `cuda.core`.

Taking a name from here also gives the classes their old spellings, each of which warns and names the new one.
"""

import warnings as _warnings

from cuda.core._support.lazy import import_module as _import_module
from cuda.core._support.lazy import lazy_exports as _lazy_exports

_warnings.warn(
    "cuda.core.experimental is deprecated: import from cuda.core, and graph classes from cuda.core.graph.",
    DeprecationWarning,
    stacklevel=2,
)

_export, __dir__, __all__ = _lazy_exports(
    globals(),
    {
        "_execution.device": "Device",
        "_execution.event": "Event",
        "_execution.options": "EventOptions StreamOptions",
        "_execution.stream": "Stream",
        "_memory.buffer": "Buffer",
        "_memory.resources.host_pools": "ManagedMemoryResource PinnedMemoryResource",
        "_memory.options": "DeviceMemoryResourceOptions ManagedMemoryResourceOptions PinnedMemoryResourceOptions "
        "VirtualMemoryResourceOptions",
        "_memory.resources.pool": "DeviceMemoryResource",
        "_memory.resource": "MemoryResource",
        "_memory.resources.synchronous": "LegacyPinnedMemoryResource",
        "_memory.resources.virtual": "VirtualMemoryResource",
        "_compiler.linker": "Linker",
        "_compiler.linker_options": "LinkerOptions",
        "_code.kernel": "Kernel",
        "_code.object_code": "ObjectCode",
        "_compiler.program": "Program",
        "_compiler.program_options": "ProgramOptions",
        "_launch.config": "LaunchConfig",
        "_launch.launch": "launch",
        "graph": "Graph GraphBuilder GraphCompleteOptions GraphDebugPrintOptions",
        "graph._memory": "GraphMemoryResource",
        "experimental": "system utils",
    },
)


def __getattr__(name: str) -> object:
    if name in ("system", "utils"):
        return _import_module(f"{__name__}.{name}")
    if name in __all__:  # Not at import, which a tool that only walks the package does too.
        _import_module(f"{__name__}._spellings")
    return _export(name)
