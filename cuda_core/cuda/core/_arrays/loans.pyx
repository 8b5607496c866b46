"""Arrays in our work: what stays alive, and what waits for what. Every path that takes an array comes through here."""

cimport cython
from cpython.object cimport PyObject
from cython.operator cimport dereference

cimport cuda_h as cu

from cuda.core._arrays.array cimport PER_THREAD_STREAM, UNORDERED, CapturedArray
from cuda.core._arrays.dlpack cimport DEVICE_CPU, DEVICE_CUDA
from cuda.core._arrays.libraries cimport adapter_for, order_with_library, stream_libraries
from cuda.core._driver.runtime cimport check
from cuda.core._lifetime.handles cimport (
    AFTER_WORK, Consumers, ContextRef, MemoryBox, PythonBox, bind, borrow_stream, current_context, default_stream,
    device_context, drain,
)
from cuda.core._lifetime.waiting cimport limit_backlog

cdef const char* ORDERING = "Ordering an array's stream"
cdef Adapter NO_LIBRARY = Adapter()


@cython.final
cdef class Loan:
    """Memory that we use but another library owns. All the views that derive from one array share its loan."""

    def __del__(self) -> None:
        # Queued work may still use the memory, so the tracker takes over the storage. It cannot do so any earlier: the
        # garbage collector cannot see into C++, so an object that holds a view of itself would never be freed.
        if self.tracker.get() != NULL:
            self.tracker.get().owner.reset(new PythonBox(self.storage))
            self.tracker.reset()

    cdef int join(self, Submission* work, bint is_ordered, bint is_written) except -1:
        """Do all that the library needs for one more operation, except keep its memory."""
        self.adapter.check_storage(self.storage, self.used)
        if is_ordered and self.used.size and work.stream.get() != NULL:
            if not order_with_current_stream(self.adapter, self.array, self.device, work):
                order_with_named_stream(self.adapter.ask_again(self.array, consumer_in(work)), self.device, work)
        if is_written and self.adapter.note_written is not None:
            work.note_written(<PyObject*>self.array, <PyObject*>self.adapter.note_written)
        if work.is_capturing:
            work.hold(new PythonBox(captured(self, is_ordered, is_written)))
        return 0

    cdef int order_before(self, uintptr_t stream) except -1:
        """Make `stream` wait for the library's work on the array."""
        if not wait_for_current_stream(self.adapter, self.array, self.device, stream):
            wait_for_stream(self.adapter.ask_again(self.array, stream), stream, self.device)
        return 0


@cython.final
cdef class CapturedLoan(CapturedArray):
    cdef Loan loan
    cdef bint is_ordered, is_written

    cdef object key(self):
        return id(self.loan.array), self.loan.used.address, self.loan.used.size, self.is_ordered, self.is_written

    cdef int join(self, Submission* work) except -1:
        return self.loan.join(work, self.is_ordered, self.is_written)


cdef CapturedLoan captured(Loan loan, bint is_ordered, bint is_written):
    cdef CapturedLoan use = CapturedLoan.__new__(CapturedLoan)
    use.loan, use.is_ordered, use.is_written = loan, is_ordered, is_written
    return use


cdef class TrackedArray(Array):
    """An array whose memory knows the streams that we have given it to, and outlives the work on them."""

    cdef int read_foreign(self, obj, intptr_t stream, bint only_dlpack) except -1:
        """Stand for another library's array from now on. `stream` waits for that library, unless it is UNORDERED."""
        self.adapter = adapter_for(obj)
        return self.follow(obj, self.adapter.read(obj, self, stream, only_dlpack), stream)

    cdef int follow(self, obj, uintptr_t named, intptr_t stream) except -1:
        """The rest of `read_foreign`, for an array that has been read and has `named` a stream or 0."""
        if self.adapter is None:
            self.adapter = adapter_for(obj)
        self.foreign, self.is_ordered = obj, stream != UNORDERED
        if not self.is_ordered or not self.layout.volume:
            return 0
        if named or not wait_for_current_stream(self.adapter, obj, self.device, stream):
            wait_for_stream(named, stream, self.device)
        return 0

    cdef int share_memory(self, TrackedArray other) except -1:
        self.memory, self.storage, self.is_ordered = other.memory, other.storage, other.is_ordered
        if other.memory.get() == NULL:
            self.adapter, self.foreign, self.loan = other.adapter, other.foreign, other.get_loan()
        return 0

    cdef Loan get_loan(self):
        cdef Loan loan
        if self.loan is None:
            loan = Loan.__new__(Loan)
            loan.adapter = NO_LIBRARY if self.adapter is None else self.adapter
            loan.array, loan.storage, loan.device, loan.used = self.foreign, self.storage, self.device, self.covered()
            with cython.critical_section(self):
                if self.loan is None:
                    self.loan = loan
        return self.loan

    cdef TrackedRef pin(self) except *:
        if self.memory.get() != NULL:
            return self.memory
        cdef Loan loan = self.get_loan()
        cdef TrackedRef tracker
        with cython.critical_section(loan):
            tracker = loan.tracker
        if tracker.get() == NULL:
            drain()  # Earlier arrays may be waiting to be let go, in a loop that never synchronises.
            limit_backlog()
            with cython.critical_section(loan):
                if loan.tracker.get() == NULL:
                    loan.tracker.reset(new MemoryBox(loan.used.address, loan.used.size, AFTER_WORK))
                tracker = loan.tracker
        return tracker

    cdef int join(self, Submission* work, bint is_written) except -1:
        """Make `work` safe with this array: ordered with whoever else works on it, and with its memory kept."""
        if self.memory.get() == NULL:
            self.get_loan().join(work, self.is_ordered, is_written)
        return work.use_tracked(self.pin())

    cdef int borrow(self, obj, Submission* work, bint is_written) except -1:
        """Read another library's array and join it to `work`, for that one operation."""
        self.adapter, self.foreign = adapter_for(obj), obj
        cdef uintptr_t named = self.adapter.read(obj, self, consumer_in(work), False)
        if self.layout.volume and work.stream.get() != NULL:
            if named or not order_with_current_stream(self.adapter, obj, self.device, work):
                order_with_named_stream(named, self.device, work)
        if is_written and self.adapter.note_written is not None:
            work.note_written(<PyObject*>obj, <PyObject*>self.adapter.note_written)
        if work.is_capturing:
            self.adapter.check_storage(self.storage, self.covered())
            if not work.is_in_libraries_graph:
                work.hold(new PythonBox(captured(self.get_loan(), True, is_written)))
        elif self.device.kind != DEVICE_CUDA or self.device.id != work.context.device or not (
            work.libraries_on_stream & self.adapter.bit
        ):
            keep_storage(self.adapter, self.storage, self.covered(), work)
        return 0

    cdef int order_before(self, uintptr_t stream) except -1:
        """Make `stream` wait for all the work on the array: ours, its library's, and that of those who took it."""
        cdef TrackedRef tracker = self.pin()
        cdef Consumers consumers = tracker.get().consumers()
        cdef DLDevice device = DLDevice(DEVICE_CUDA, consumers.device)
        if self.is_ordered:
            self.get_loan().order_before(stream)
        if consumers.libraries:
            for adapter in stream_libraries(consumers.libraries):
                wait_for_stream((<Adapter>adapter).current_stream(device.id), stream, device)
        return check(tracker.get().order_before(dereference(stream_on(stream, self.device).get())), ORDERING)

    cdef str write_advice(self, str otherwise):
        return otherwise if self.adapter is None or self.adapter.write_advice is None else self.adapter.write_advice


cdef int keep_storage(Adapter adapter, storage, Bytes used, Submission* work) except -1:
    """Off its current stream, a library would reuse a dropped array's memory without regard to our work."""
    cdef Bytes kept = adapter.check_storage(storage, used)
    limit_backlog()
    work.keep(new PythonBox(storage), kept.address, kept.size)
    return 0


cdef inline intptr_t consumer_in(Submission* work) noexcept:
    """A producer would make a capturing stream wait for work outside the capture, which ends it."""
    return UNORDERED if work.is_capturing else <intptr_t>work.handle


cdef bint order_with_current_stream(Adapter adapter, obj, DLDevice device, Submission* work) except -1:
    """Returns whether the library has a current stream for this array."""
    cdef int where = adapter.stream_device(obj, device, work.context.device)
    if where >= 0:
        order_with_library(adapter, where, work)
    return where >= 0 or device.kind == DEVICE_CPU


cdef int order_with_named_stream(uintptr_t named, DLDevice device, Submission* work) except -1:
    cdef int where = device.id if device.kind == DEVICE_CUDA else work.context.device
    return check(work.order_with(<cu.CUstream>named, where), ORDERING) if named else 0


cdef bint wait_for_current_stream(Adapter adapter, obj, DLDevice device, uintptr_t stream) except -1:
    """As `order_with_current_stream`, but one way."""
    cdef ContextRef context
    cdef int where = adapter.stream_device(obj, device, device.id)
    if where >= 0 and device.kind != DEVICE_CUDA:
        check(current_context(context), ORDERING)
        where = where if context.get() == NULL else context.get().device
    if where >= 0:
        wait_for_stream(adapter.current_stream(where), stream, DLDevice(DEVICE_CUDA, where))
    return where >= 0 or device.kind == DEVICE_CPU


cdef int wait_for_stream(uintptr_t producer, uintptr_t stream, DLDevice device) except -1:
    if not producer or producer == stream:
        return 0
    cdef StreamRef first = stream_on(producer, device), then = stream_on(stream, device)
    if then.get().is_capturing() != first.get().is_capturing() and (
        then.get().is_default() or not first.get().is_capturing()
    ):
        return 0  # A capture cannot depend on work outside it, and a default stream cannot join one.
    return check(then.get().wait_again(dereference(first.get())), ORDERING)


cdef StreamRef stream_on(uintptr_t handle, DLDevice device) except *:
    """Another library's stream. A default stream is that of the array's device, whichever is current."""
    cdef StreamRef stream
    cdef ContextRef context
    if handle <= PER_THREAD_STREAM and device.kind == DEVICE_CUDA:
        check(device_context(device.id, context), ORDERING)
        return default_stream(<cu.CUstream>handle, context)
    check(borrow_stream(<cu.CUstream>handle, NULL, stream), ORDERING)
    check(bind(stream), ORDERING)
    return stream
