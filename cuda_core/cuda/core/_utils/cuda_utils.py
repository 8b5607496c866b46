"""What numba-cuda and cuda-cccl import from here. New code finds the exceptions in `cuda.core`."""

from typing import Any

from cuda.core._driver.errors import CUDAError, CUDAOutOfMemoryError, NVRTCError

__all__ = ["CUDAError", "CUDAOutOfMemoryError", "NVRTCError", "handle_return"]

_ERRORS = {"CUresult": CUDAError, "cudaError_t": CUDAError, "nvrtcResult": NVRTCError}
_OUT_OF_MEMORY = ("CUDA_ERROR_OUT_OF_MEMORY", "cudaErrorMemoryAllocation")


def handle_return(result: tuple[Any, ...], handle: object = None) -> Any:
    """Check what a cuda-bindings driver, runtime or NVRTC call returned, and give None, the one value or a tuple.

    `handle` is the NVRTC program whose log an `NVRTCError` should hold.
    """
    status, values = result[0], result[1:]
    error = _ERRORS.get(type(status).__name__)
    if error is None:
        raise RuntimeError(f"Expected a status of the CUDA driver, the runtime or NVRTC first, not {status!r}.")
    if status:
        log = _nvrtc_log(handle) if error is NVRTCError and handle is not None else ""
        kind = CUDAOutOfMemoryError if status.name in _OUT_OF_MEMORY else error
        raise kind(f"{status.name}: a call through cuda-bindings failed.\n{log}".rstrip(), int(status))
    return values[0] if len(values) == 1 else values or None


def _nvrtc_log(program: object) -> str:
    from cuda.bindings import nvrtc

    log = bytearray(handle_return(nvrtc.nvrtcGetProgramLogSize(program)))
    handle_return(nvrtc.nvrtcGetProgramLog(program, log))
    return log.rstrip(b"\0").decode(errors="replace")
