"""Other libraries' stream objects that lack `__cuda_stream__`: torch's generic `Stream`, and older releases' own."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def _of_torch(stream: Any) -> int | None:
    if hasattr(stream, "cuda_stream"):
        return int(stream.cuda_stream)
    if stream.device.type != "cuda":
        return None
    fields = {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}
    return int(sys.modules["torch"].cuda.Stream(**fields).cuda_stream)


_READERS: dict[tuple[str, str], Callable[[Any], int | None]] = {
    ("torch", "Stream"): _of_torch,
    ("cupy.cuda", "Stream"): lambda stream: int(stream.ptr),
    ("cupy.cuda", "ExternalStream"): lambda stream: int(stream.ptr),
}


def address_of(stream: object) -> int | None:
    """The stream's handle, or None if this is not a CUDA stream of a library that we know."""
    for (module, name), read in _READERS.items():
        if isinstance(stream, getattr(sys.modules.get(module), name, ())):
            return read(stream)
    return None
