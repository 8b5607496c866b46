"""The only imports that go up the layers: conveniences of the public API, such as `Device.allocate`.

`upward.creation.empty(...)` imports that module when it is first used. A row belongs here only if a public method of a
lower layer does no more than hand over to a higher one. Everything else imports downwards.
"""

from __future__ import annotations

from cuda.core._support.lazy import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from cuda.core._views import creation as creation

# The same modules, for run time.
_PACKAGES = {
    "creation": "_views",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _PACKAGES:
            raise AttributeError(name)
        module = globals()[name] = import_module(f"cuda.core.{_PACKAGES[name]}.{name}")
        return module
