# cython: binding=True
"""Host functions in stream order."""

cimport cuda_h as cu
from cuda_h cimport driver

from cuda.core._driver.runtime cimport as_address, check
from cuda.core._execution.stream cimport StreamHolder, begin_on
from cuda.core._lifetime.handles cimport Submission, drain, run_callback

import sys


cdef Ref[CallbackBox] make_callback(object fn, object user_data) except *:
    """A box for `run_callback`. Its `object` is the callable, or for a C function the pair (function, data)."""
    cdef Ref[CallbackBox] box
    cdef size_t function, data
    ctypes = sys.modules.get("ctypes")
    if ctypes is None or not isinstance(fn, ctypes._CFuncPtr):
        if not callable(fn):
            raise TypeError(f"fn must be a callable or a ctypes function pointer, not {type(fn).__name__}")
        if user_data is not None:
            raise ValueError("user_data is for ctypes function pointers: give a Python callable a closure instead.")
        box.reset(new CallbackBox(fn, NULL, NULL))
        return box

    if fn.restype is not None or tuple(fn.argtypes or ()) != (ctypes.c_void_p,):
        raise TypeError("A C host function must be declared as ctypes.CFUNCTYPE(None, ctypes.c_void_p).")
    function = ctypes.cast(fn, ctypes.c_void_p).value or 0
    if not function:
        raise ValueError("fn is a null function pointer.")
    if user_data is None or isinstance(user_data, int):
        data = as_address(user_data or 0, "user_data")
    else:
        user_data = bytearray(memoryview(user_data))  # The function may write to it.
        data = <size_t><char*>user_data if user_data else 0
    # A function that reads a fixed record says so, as a short one would be read past its end.
    size = getattr(fn, "user_data_size", None)
    if size is not None and (not data or isinstance(user_data, bytearray) and len(user_data) != size):
        raise ValueError(f"This host function needs a record of {size} bytes as its user_data.")
    box.reset(new CallbackBox((fn, user_data), <cu.CUhostFn>function, <void*>data))
    return box


def host_launch(
    stream: IsStreamType,
    fn: Callable[..., object],
    *,
    user_data: int | BufferLike | None = None,
) -> None:
    """Queue a host function, which runs on a driver thread after the work before it and before the work after it.

    It must not use CUDA: such a call through `cuda.core` raises. An exception goes to `sys.unraisablehook`, and the
    stream goes on. Functions still queued at interpreter exit are skipped.

    Args:
        stream: Where to queue it. A capturing stream records it in its graph.
        fn: A callable without arguments, or a `ctypes.CFUNCTYPE(None, ctypes.c_void_p)`, which runs without the GIL.
        user_data: The C function's argument: an address, or bytes that are copied and kept for it.

    Example:
        >>> calls = []
        >>> host_launch(stream, lambda: calls.append("ran"))
        >>> stream.sync()
        >>> calls
        ['ran']
    """
    if isinstance(stream, StreamHolder):
        stream.callback(fn, user_data=user_data)
        return
    cdef Submission work
    cdef Ref[CallbackBox] box = make_callback(fn, user_data)
    drain()  # Earlier callbacks, in a loop that never synchronises.
    begin_on(work, stream, "host_launch")
    if work.is_capturing:
        work.hold(box.get())
        check(driver.cuLaunchHostFunc(work.handle, run_callback, box.get()), "host_launch")
    else:
        check(box.get().queue(work.handle), "host_launch")
    check(work.finish(), "host_launch")
