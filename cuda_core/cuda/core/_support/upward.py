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
    from cuda.core._launch import limits as limits
    from cuda.core._views import creation as creation

# The same modules, for run time.
_PACKAGES = {
    "creation": "_views",
    "limits": "_launch",
    "old_pickles": "_compiler.probing",
    "pictures": "_display",
    "tables": "_display",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _PACKAGES:
            raise AttributeError(name)
        module = globals()[name] = import_module(f"cuda.core.{_PACKAGES[name]}.{name}")
        return module
