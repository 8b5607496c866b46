"""The driver through cuda-bindings: a second opinion that does not go through the code under test."""

import contextlib
import ctypes

from cuda.bindings import driver


def call(function, *arguments):
    """Call a cuda-bindings driver function, check its status, and return the rest of its results."""
    status, *results = function(*arguments)
    assert status == driver.CUresult.CUDA_SUCCESS, f"{function.__name__} returned {status!r}"
    return results[0] if len(results) == 1 else tuple(results)


@contextlib.contextmanager
def foreign_stream():
    """A Stream over a handle that cuda.core did not make. The handle of one of its own would find the original."""
    from cuda.core import Stream

    handle = call(driver.cuStreamCreate, 1)
    try:
        yield Stream.from_handle(int(handle))
    finally:
        call(driver.cuStreamDestroy, handle)


def current_context() -> int:
    return int(call(driver.cuCtxGetCurrent))


def read(buffer, stream) -> bytes:
    """The contents of a Buffer, after the work on `stream`."""
    host = ctypes.create_string_buffer(buffer.size)
    call(driver.cuMemcpyAsync, ctypes.addressof(host), int(buffer.handle), buffer.size, int(stream.handle))
    call(driver.cuStreamSynchronize, int(stream.handle))
    return host.raw


def write(buffer, data, stream) -> None:
    """Put bytes, or an array's bytes, at the start of a Buffer, and wait."""
    data = bytes(data)
    assert len(data) <= buffer.size
    host = ctypes.create_string_buffer(data, len(data))
    call(driver.cuMemcpyAsync, int(buffer.handle), ctypes.addressof(host), len(data), int(stream.handle))
    call(driver.cuStreamSynchronize, int(stream.handle))
