"""The ends of a copy, and host memory reached through the buffer protocol."""

from cpython.buffer cimport (
    PyBUF_STRIDES, PyBuffer_IsContiguous, PyBuffer_Release, PyObject_CheckBuffer, PyObject_GetBuffer
)


cdef class HintedCopier:
    """Queues a copy that has options. `copies` implements it, and is imported only for such a copy."""

    cdef bint copy(self, Submission& work, Span* target, Span* source, object options, const char* operation) except -1:
        """Returns whether the caller must wait for the stream."""
        raise NotImplementedError


cdef class HostSpan:
    """An object's contiguous bytes. While this lives, they are neither freed nor resized."""

    def __dealloc__(self):
        PyBuffer_Release(&self.view)


cdef HostSpan host_span(object array, bint is_written):
    """The bytes of `array`, or None if it is not in host memory."""
    # CuPy and JAX arrays offer the buffer protocol, and then refuse it.
    if not PyObject_CheckBuffer(array) or hasattr(array, "__cuda_array_interface__"):
        return None
    cdef HostSpan span = HostSpan.__new__(HostSpan)
    name = type(array).__name__
    if getattr(getattr(array, "dtype", None), "hasobject", False):
        raise TypeError(f"This {name} holds Python objects, whose bytes cannot be copied.")
    PyObject_GetBuffer(array, &span.view, PyBUF_STRIDES)  # Without a format, which NumPy lacks for some dtypes.
    if not PyBuffer_IsContiguous(&span.view, b"C"):
        raise ValueError(f"This {name} is not C-contiguous: use np.ascontiguousarray, or copy with a view.")
    if is_written and span.view.readonly:
        raise ValueError(f"This {name} is read-only, so nothing can be copied into it.")
    return span
