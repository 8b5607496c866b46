"""The only imports that go up the layers: conveniences of the public API, such as `Device.allocate`.

`upward.creation.empty(...)` imports that module when it is first used. A row belongs here only if a public method of a
lower layer does no more than hand over to a higher one. Everything else imports downwards.
"""

from __future__ import annotations

from cuda.core._support.lazy import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from cuda.core._compiler.probing import old_pickles as old_pickles
    from cuda.core._display import pictures as pictures
    from cuda.core._display import tables as tables
    from cuda.core._execution import device as device
    from cuda.core._execution import green as green
    from cuda.core._launch import limits as limits
    from cuda.core._memory import exchange as exchange
    from cuda.core._memory.ipc import registry as registry
    from cuda.core._memory.resources import pool as pool
    from cuda.core._views import arguments as arguments
    from cuda.core._views import creation as creation
    from cuda.core._views import filling as filling
    from cuda.core._views import pinning as pinning
    from cuda.core._views import tensor_map as tensor_map
    from cuda.core._views import transfer as transfer
    from cuda.core.graph import _builder as _builder
    from cuda.core.system import _device as _device
    from cuda.core.texture import _array as _array
    from cuda.core.texture import _objects as _objects

# The same modules, for run time.
_PACKAGES = {
    "_array": "texture",
    "_builder": "graph",
    "_device": "system",
    "_objects": "texture",
    "arguments": "_views",
    "creation": "_views",
    "device": "_execution",
    "exchange": "_memory",
    "filling": "_views",
    "green": "_execution",
    "limits": "_launch",
    "old_pickles": "_compiler.probing",
    "pictures": "_display",
    "pinning": "_views",
    "pool": "_memory.resources",
    "registry": "_memory.ipc",
    "tables": "_display",
    "tensor_map": "_views",
    "transfer": "_views",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _PACKAGES:
            raise AttributeError(name)
        module = globals()[name] = import_module(f"cuda.core.{_PACKAGES[name]}.{name}")
        return module
