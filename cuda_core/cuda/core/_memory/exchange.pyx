"""Our memory in other libraries' hands, and theirs in our work: what stays alive, and what waits for what."""

cimport cython
from cython.operator cimport dereference
from libc.stdint cimport intptr_t, uintptr_t

cimport cuda_h as cu

from cuda.core._driver.handles cimport (
    ON_HOST, ContextRef, MemoryBox, PythonBox, bind, borrow_stream, default_stream, device_context, drain,
)
from cuda.core._driver.runtime cimport check
from cuda.core._interop.array cimport PER_THREAD_STREAM, UNORDERED
from cuda.core._interop.dlpack cimport DEVICE_CPU, DEVICE_CUDA, DEVICE_CUDA_HOST, DEVICE_CUDA_MANAGED
from cuda.core._interop.layout cimport make_layout
from cuda.core._interop.readers cimport Reader, is_array, reader_for
from cuda.core._memory.buffer cimport Span, SpanReader

from cuda.core._interop.dtypes import ELEMENTS


@cython.final
cdef class Anchor:
    """The box of some memory, shared by all the arrays over it, and the object that owns that memory."""

    def __del__(self) -> None:
        # The collector cannot see into a box. Had it held the owner all along, an object with a view of itself
        # would never be freed.
        if self.owner is not None:
            self.box.get().owner.reset(new PythonBox(self.owner))
            self.box.reset()


cdef class MemoryArray(Array):
    """An array whose memory knows the streams that we have given it to, and outlives the work on them."""

    cdef Anchor anchored(self):
        cdef Anchor anchor = self.anchor
        cdef StreamRef no_home
        if anchor is None or anchor.box.get() == NULL:
            drain()  # Earlier arrays may be waiting to be let go, in a loop that never synchronises.
            anchor = Anchor.__new__(Anchor)
            anchor.box.reset(new MemoryBox(self.address, 0, ON_HOST, no_home))
            anchor.owner = self.owner
            with cython.critical_section(self):
                if self.anchor is None or self.anchor.box.get() == NULL:
                    self.anchor = anchor
        return self.anchor

    cdef MemoryRef pin(self) except *:
        return self.anchored().box

    cdef int read_buffer(self, Buffer buffer) except -1:
        """Stand for the bytes of `buffer`, even after it is closed."""
        self.anchor = Anchor.__new__(Anchor)
        self.anchor.box = buffer.pin()
        self.address, self.device, self.element = buffer.address, device_of(buffer), ELEMENTS["int8"]
        self.layout = make_layout((buffer.nbytes,), (1,), 1, False)
        return 0

    cdef int publish(self, uintptr_t stream) except -1:
        cdef StreamRef consumer
        if self.device.kind != DEVICE_CPU and self.layout.volume:
            consumer = stream_on(stream, self.device)
            check(self.pin().get().lend(dereference(consumer.get())), "Exporting an array")
        return 0


cdef DLDevice device_of(Buffer buffer) except *:
    buffer.pin()
    if not buffer.is_device_accessible:
        return DLDevice(DEVICE_CPU, 0)
    if buffer.is_managed:
        return DLDevice(DEVICE_CUDA_MANAGED, 0)
    if buffer.is_host_accessible:
        return DLDevice(DEVICE_CUDA_HOST, 0)
    return DLDevice(DEVICE_CUDA, max(buffer.device_id, 0))


cdef StreamRef stream_on(uintptr_t handle, DLDevice device) except *:
    """Another library's stream. A default stream is that of the array's device, whichever is current."""
    cdef StreamRef stream
    cdef ContextRef context
    if handle <= PER_THREAD_STREAM and device.kind == DEVICE_CUDA:
        check(device_context(device.id, context), "Ordering an array's stream")
        return default_stream(<cu.CUstream>handle, context)
    check(borrow_stream(<cu.CUstream>handle, NULL, stream), "Ordering an array's stream")
    check(bind(stream), "Ordering an array's stream")
    return stream


cdef MemoryArray borrow(obj, type kind, Submission* work):
    """`obj` as a `kind` of MemoryArray, alive for `work`. Another library's array is ordered with its stream."""
    cdef MemoryArray array = obj if isinstance(obj, kind) else kind.__new__(kind)
    if array is obj or isinstance(obj, Buffer):
        if array is not obj:
            array.read_buffer(obj)
        work.use(array.pin())
        return array
    if not is_array(obj):
        raise TypeError(f"Expected a Buffer or an array, not {type(obj).__name__}")
    cdef Reader reader = reader_for(obj)
    # A producer would make a capturing stream wait for work outside the capture, which ends it.
    cdef uintptr_t producer = reader.read(obj, array, UNORDERED if work.is_capturing else <intptr_t>work.handle)
    cdef int device = array.device.id if array.device.kind == DEVICE_CUDA else work.context.device
    if work.is_capturing and not producer:
        producer = reader.current_stream(array.device)
    if producer and array.layout.volume:
        check(work.order_with(<cu.CUstream>producer, device), "Ordering an array's stream")
    work.keep(new PythonBox(array.owner))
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
    cdef MemoryArray array = MemoryArray.__new__(MemoryArray)
    array.read_buffer(buffer)
    return array.to_capsule(stream, max_version, dl_device, copy)


cdef class ArraySpans(SpanReader):
    """An array that does not offer the buffer protocol, as one end of a Buffer's copy."""

    cdef Span read(self, object obj, Submission* work, bint is_written) except *:
        cdef MemoryArray array = borrow(obj, MemoryArray, work)
        name = type(obj).__name__
        if not array.layout.is_contiguous_c:
            raise ValueError(f"This {name} is not C-contiguous: make it so, or copy with a StridedMemoryView.")
        if is_written and array.read_only:
            raise ValueError(f"This {name} is read-only, so nothing can be copied into it.")
        return Span(array.address, array.layout.volume * array.layout.itemsize, array.device.kind == DEVICE_CPU)


ARRAY_SPANS: object = ArraySpans()
