"""Buffers as arrays, and arrays as the ends of a buffer's copy."""

from cuda.core._arrays.dlpack cimport DEVICE_CPU, DEVICE_CUDA, DEVICE_CUDA_HOST, DEVICE_CUDA_MANAGED, DLDevice
from cuda.core._arrays.exports cimport to_capsule, wants_copy
from cuda.core._arrays.layout cimport make_layout
from cuda.core._arrays.readers cimport is_array
from cuda.core._memory.buffer cimport SpanReader
from cuda.core._memory.host_span cimport Span

from cuda.core._arrays.dtypes import ELEMENTS
from cuda.core._support import upward

cdef unsigned INT8 = ELEMENTS["int8"]


cdef int read_buffer(TrackedArray array, Buffer buffer) except -1:
    """Make `array` stand for the bytes of `buffer`, even after that is closed."""
    array.memory.reset(buffer.pin().get())
    array.address, array.device, array.element = buffer.address, device_of(buffer), INT8
    array.layout = make_layout((buffer.nbytes,), (1,), 1, False)
    return 0


cdef DLDevice device_of(Buffer buffer) except *:
    buffer.pin()
    if buffer.plain_device:
        return DLDevice(DEVICE_CUDA, buffer.plain_device - 1)
    if not buffer.is_device_accessible:
        if not buffer.is_host_accessible:
            raise BufferError("Neither the host nor a device can access this buffer, so DLPack cannot describe it.")
        return DLDevice(DEVICE_CPU, 0)
    if buffer.is_managed:
        return DLDevice(DEVICE_CUDA_MANAGED, 0)
    if buffer.is_host_accessible:
        return DLDevice(DEVICE_CUDA_HOST, 0)
    return DLDevice(DEVICE_CUDA, max(buffer.device_id, 0))


cdef TrackedArray array_for(obj, type kind, Submission* work, bint is_written):
    """A Buffer or any array as a `kind` of TrackedArray, which `work` can safely read or write."""
    cdef TrackedArray array = obj if isinstance(obj, kind) else kind.__new__(kind)
    if isinstance(obj, Buffer):
        read_buffer(array, obj)
    elif array is not obj:
        if not is_array(obj):
            raise TypeError(f"Expected a Buffer or an array, not {type(obj).__name__}")
        array.borrow(obj, work, is_written)
        return array
    array.join(work, is_written)
    return array


def dlpack_device(Buffer buffer not None) -> tuple[int, int]:
    """The body of `Buffer.__dlpack_device__`."""
    cdef DLDevice device = device_of(buffer)
    return device.kind, device.id


def dlpack(
    Buffer buffer not None,
    stream: int | None,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    copy: bool | None,
) -> object:
    """The body of `Buffer.__dlpack__`."""
    cdef TrackedArray array = TrackedArray.__new__(TrackedArray)
    read_buffer(array, buffer)
    if wants_copy(array, dl_device, copy):
        return to_capsule(upward.creation.copy_to_export(buffer, dl_device), stream, max_version, True)
    return to_capsule(array, stream, max_version, False)


cdef class ArraySpans(SpanReader):
    """An array that does not offer the buffer protocol, as one end of a Buffer's copy."""

    cdef Span read(self, object obj, Submission* work, bint is_written) except *:
        cdef TrackedArray array = array_for(obj, TrackedArray, work, is_written)
        name = type(obj).__name__
        if not array.layout.is_contiguous_c:
            raise ValueError(f"This {name} is not C-contiguous: make it so, or copy with a StridedMemoryView.")
        if is_written and array.read_only:
            advice = array.write_advice("")
            raise ValueError(f"This {name} is read-only, so nothing can be copied into it. {advice}".strip())
        return Span(array.address, array.layout.volume * array.layout.itemsize, array.device.kind == DEVICE_CPU)


ARRAY_SPANS: object = ArraySpans()
