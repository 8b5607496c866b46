"""The exceptions and the warning of `cuda.core`."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypeVar

    _Error = TypeVar("_Error", bound=Exception)


class CUDAError(Exception):
    """A CUDA call failed. `code` is the library's status as an int, or None where no call was made."""

    __module__ = "cuda.core"

    def __init__(self, message: object = "", code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class CUDAOutOfMemoryError(CUDAError, MemoryError):
    """There is not enough memory for a request. The process can go on."""

    __module__ = "cuda.core"


class CUDAVersionError(CUDAError, NotImplementedError):
    """A feature needs a newer CUDA driver than the one installed."""

    __module__ = "cuda.core"


class DriverNotFoundError(CUDAError, RuntimeError):
    """No NVIDIA driver is installed."""


class NVRTCError(CUDAError):
    """NVRTC failed. The message holds its status and the compiler's log."""

    __module__ = "cuda.core"


class CUDAWarning(RuntimeWarning):
    """Releasing a resource failed where nothing could be raised, so the resource may have leaked."""

    __module__ = "cuda.core"


def detached(error: _Error) -> _Error:
    """Copy an error without its traceback, in order to keep it or to raise one that is kept.

    A variable that holds a raised error makes a cycle with its frame. That keeps every caller's variables, and so their
    GPU memory, until a collection.
    """
    import copy

    return copy.copy(error)
