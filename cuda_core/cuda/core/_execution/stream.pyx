"""Streams."""

from cpython.object cimport PyObject
from libc.stdlib cimport getenv

cimport cuda_h as cu
from cuda_h cimport driver

from cuda.core._driver.runtime cimport as_address, binding, check
from cuda.core._execution.batch cimport new_batch
from cuda.core._execution.context cimport Context, checked_priority, wrap_context
from cuda.core._execution.event cimport Event, new_event
from cuda.core._lifetime.handles cimport (
    ContextScope, EventRef, OpenStream, PythonBox, RelaxedCapture, any_capture, bind, borrow_stream, create_stream,
    current_context, default_stream, drain, drain_all, follow_faults, open_pending_work, primary_context, send_pending,
    unbound_stream,
)
from cuda.core._lifetime.waiting cimport wait_for

from cuda.core._driver.errors import CUDAError
from cuda.core._support import upward
from cuda.core._support.lazy import LazyModule
from cuda.core._support.options import as_options

_foreign_streams = LazyModule("cuda.core._execution.foreign_streams")
_options = LazyModule("cuda.core._execution.options")

cdef enum:
    LEGACY = 1
    PER_THREAD = 2


cdef class Stream(Handle):
    """A queue of GPU work that runs in order. Its methods work on any thread, whichever context is current."""

    _made_by = "Device.create_stream() or Stream.from_handle()"

    cdef StreamRef pin(self) except *:
        cdef StreamRef box = self.slot.pin()
        if box.get() == NULL:
            raise self.closed_error()
        return box

    def close(self) -> None:
        """Let go of the stream. Queued work still runs. Closing a default stream does nothing."""
        if self.address > PER_THREAD:
            self.closed = True
            self.slot.reset()
            self.held_while_open.reset()  # This comes last, as other threads run while it frees cached memory.
        drain()

    def sync(self) -> None:
        """Block until the queued work is done. Ctrl-C interrupts the wait.

        Raises:
            CUDAError: The stream is capturing a graph, or earlier work has failed.
        """
        sync_stream(self, "Stream.sync")

    @property
    def is_done(self) -> bool:
        """Whether all queued work is done."""
        cdef Submission work
        cdef RelaxedCapture relaxed
        begin_outside_capture(work, self, "Stream.is_done")
        relaxed.enter()
        cdef cu.CUresult status = driver.cuStreamQuery(work.handle)
        if status == cu.CUDA_ERROR_NOT_READY:
            return False
        check(status, "Stream.is_done")
        drain_all()
        return True

    def __await__(self) -> Generator[Any, None, None]:
        cdef Submission work
        begin_outside_capture(work, self, "await")
        return self.record().__await__()

    def record(self, event: Event | None = None, options: EventOptions | dict[str, Any] | None = None) -> Event:
        """Mark the work queued so far with an event.

        Args:
            event: An event to record again. By default a new one is created.
            options: For the new event. They are ignored if `event` is given.

        Returns:
            The event, which is done once that work is.

        Example:
            >>> event = stream.record()
            >>> event.sync()
            >>> event.is_done
            True
        """
        cdef StreamRef stream = self.pin()
        cdef ContextScope scope
        check(bind(stream), "Stream.record")
        check(send_pending(stream.get()[0]), "Sending a batch")
        if event is None:
            event = new_event(stream.get().context, options)
        elif not isinstance(event, Event):
            raise TypeError(f"event must be an Event or None, not {type(event).__name__}")
        cdef EventRef box = (<Event>event).pin()
        if stream.get().is_default():  # The driver knows the context of any other stream.
            check(scope.enter(stream.get().context), "Stream.record")
        check(stream.get().record(box.get()[0]), "Stream.record")
        box.get().queue = stream.get().queue()
        (<Event>event).is_captured = any_capture() and stream.get().is_capturing()
        if (<Event>event).is_captured:
            box.get().is_shared.store(True)
        elif not box.get().needs_sync.load() and (stream.get().needs_sync.load() or stream.get().is_shared.load()):
            box.get().needs_sync.store(True)
        return event

    def wait(self, event_or_stream: Event | Stream | IsStreamType) -> None:
        """Make later work on this stream wait for an event, or for another stream's work so far. The host goes on."""
        cdef StreamRef stream = bound_stream(self, "Stream.wait"), other
        cdef EventRef event
        if isinstance(event_or_stream, Event):
            event = (<Event>event_or_stream).pin()
        elif is_stream(event_or_stream):
            other = bound_stream(event_or_stream, "Stream.wait")
            check(other.get().record(event), "Stream.wait")
            event.get().needs_sync.store(other.get().needs_sync.load() or other.get().is_shared.load())
        else:
            raise ValueError(f"Stream.wait takes an Event or a stream, not {type(event_or_stream).__name__}")
        check(stream.get().wait(event.get()[0]), "Stream.wait")
        follow_faults(stream.get()[0], event.get().queue)
        if event.get().needs_sync.load() or event.get().is_shared.load():
            stream.get().note_printing()

    def batch(self) -> Batch:
        """Gather launches, device copies and fills, so that a sequence which repeats runs at the speed of a graph.

        Inside the `with` block, pass the batch in place of the stream. Each operation is checked at once, and all are
        queued in order by the end of the block, also after an exception. Any other use of the stream through
        `cuda.core` first sends what is pending. Other libraries cannot see that, so use their results after the block.

        Example:
            >>> x = device.empty(4, "i4", stream=stream)
            >>> with stream.batch() as batch:
            ...     x.fill(1, stream=batch)
            ...     x[2:].fill(2, stream=batch)
            >>> x.to_numpy().tolist()
            [1, 1, 2, 2]
        """
        return new_batch(self, bound_stream(self, "Stream.batch"))

    def create_graph_builder(self) -> GraphBuilder:
        """A builder that captures this stream's work as a graph."""
        self.pin()
        return upward._builder.builder_on(self)

    def __cuda_stream__(self) -> tuple[int, int]:
        share(self.pin())
        return 0, self.address

    @staticmethod
    def from_handle(handle: int | CUstream) -> Stream:
        """Wrap a stream's handle.

        If `cuda.core` made the stream, the wrapper keeps it alive. Another library's must stay alive for as long as
        the wrapper, or a buffer allocated on it, is in use.
        """
        cdef StreamRef box
        cdef size_t address = as_address(handle, "A stream handle")
        check(borrow_stream(<cu.CUstream>address, NULL, box), "Stream.from_handle")
        cdef Stream stream = wrap_stream(box)
        stream.address = address  # 0 runs as the legacy stream, but numba-cuda must read back what it gave.
        return stream

    @property
    def handle(self) -> CUstream:
        """The driver's handle, which is null once closed."""
        share(self.slot.pin())
        return binding("CUstream", 0 if self.closed else self.address)

    @property
    def context(self) -> Context:
        """The stream's context. For a default stream, that is the current one."""
        return wrap_context(bound_stream(self, "Stream.context").get().context)

    @property
    def device(self) -> Device:
        """The stream's device. For a default stream, that is the current one."""
        return upward.device.Device(bound_stream(self, "Stream.device").get().context.get().device)

    @property
    def resources(self) -> DeviceResources:
        """The multiprocessors and work queues that the stream's work may use."""
        return self.context.resources

    @property
    def is_nonblocking(self) -> bool:
        """Whether the stream runs independently of the legacy default stream."""
        if not self.is_described or self.closed:
            self.describe("Stream.is_nonblocking")
        return self.flags & cu.CU_STREAM_NON_BLOCKING != 0

    @property
    def priority(self) -> int:
        """The stream's priority. Lower numbers run first."""
        if not self.is_described or self.closed:
            self.describe("Stream.priority")
        return self.known_priority

    cdef int describe(self, const char* operation) except -1:
        cdef Submission work
        check(work.begin(self.pin()), operation)
        check(driver.cuStreamGetFlags(work.handle, &self.flags), operation)
        check(driver.cuStreamGetPriority(work.handle, &self.known_priority), operation)
        self.is_described = True
        return 0

    def __repr__(self) -> str:
        cdef StreamRef box = self.slot.pin()
        cdef cu.CUcontext context = NULL
        if box.get() != NULL and box.get().context.get() != NULL:
            context = box.get().context.get().handle
        elif box.get() != NULL:
            driver.cuCtxGetCurrent(&context)  # It stays null without a driver.
        return f"<Stream handle={0 if self.closed else self.address:#x} context={<size_t>context:#x}>"


cdef int share(StreamRef stream) except -1:
    """The handle of a stream, which may be closed or unbound, is about to leave our hands."""
    if stream.get() != NULL:
        stream.get().share()
        if open_pending_work.load():
            check(bind(stream), "Sending a batch")
            check(send_pending(stream.get()[0]), "Sending a batch")
    return 0


cdef size_t shared_handle(object stream) except? 1:
    cdef StreamRef box = as_stream(stream)
    share(box)
    return <size_t>box.get().handle


cdef class StreamHolder:
    """An object of a higher layer, such as a graph builder, that stands for one of our streams."""

    cdef Stream held_stream(self):
        raise NotImplementedError


cdef int begin_outside_capture(Submission& work, object stream, const char* operation) except -1:
    """Begin work that cannot be captured. The driver's own refusal would invalidate the capture, or even crash."""
    begin_on(work, stream, operation)
    if work.is_capturing:
        raise capture_error(operation)
    return 0


cdef object capture_error(const char* operation):
    return CUDAError(
        f"{operation.decode()}: the stream is capturing a graph, which cannot hold this "
        "(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED). End the capture first, or use another stream.",
        <int>cu.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
    )


cdef int sync_stream(object stream, const char* operation) except -1:
    cdef Submission work
    begin_bare_on(work, stream, operation)  # The wait enters the context.
    if work.is_capturing:
        raise capture_error(operation)
    return wait_for(work.stream.get(), operation)


cdef Stream wrap_stream(StreamRef box):
    cdef Stream stream = Stream.__new__(Stream)
    stream.slot.reset(box.get())
    stream.address = <size_t>box.get().handle
    return stream


cdef Stream new_stream(ContextRef context, object options):
    cdef bint is_nonblocking = True
    cdef int priority = 0
    cdef StreamRef box
    if options is not None:
        options = as_options(_options.StreamOptions, options)
        is_nonblocking = options.nonblocking
        if options.priority is not None:
            priority = checked_priority(context, options.priority)
    if context.get().green != NULL and not is_nonblocking:
        raise ValueError("A green context has only non-blocking streams: leave nonblocking=True.")
    check(create_stream(context, cu.CU_STREAM_NON_BLOCKING if is_nonblocking else 0, priority, box), "create_stream")
    cdef Stream stream = wrap_stream(box)
    stream.held_while_open.reset(new OpenStream(box))
    return stream


cdef StreamRef as_stream(object stream) except *:
    """Pin any stream argument. A default stream stays unbound, which `Submission.begin` accepts."""
    cdef StreamRef box
    if isinstance(stream, Stream):
        return (<Stream>stream).pin()
    if isinstance(stream, StreamHolder):
        return (<StreamHolder>stream).held_stream().pin()
    check(borrow_stream(<cu.CUstream>protocol_address(stream), <PyObject*>stream, box), "Wrapping a stream")
    if box.get().context.get() == NULL and type(device := getattr(stream, "device_index", None)) is int:
        return default_stream_on(box.get().handle, device)  # torch gives every device's default stream the handle 0.
    return box


cdef StreamRef default_stream_on(cu.CUstream handle, int device) except *:
    """A default stream of the current context if that is on `device`, and otherwise of the device's primary one."""
    cdef ContextRef context
    check(current_context(context), "Finding a default stream")
    if context.get() == NULL or context.get().device != device:
        check(primary_context(device, context), "Finding a default stream")
    return default_stream(handle, context)


cdef bint is_stream(object value) except -1:
    return hasattr(value, "__cuda_stream__") or _foreign_streams.address_of(value) is not None


cdef size_t protocol_address(object stream) except? 1:
    protocol = getattr(stream, "__cuda_stream__", None)
    if protocol is None:
        if type(stream) is Batch:
            raise TypeError("A batch is not a stream: it takes launches, device copies and fills. Pass its stream.")
        if (address := _foreign_streams.address_of(stream)) is not None:
            return address
        raise TypeError(
            f"stream must be a Stream, a GraphBuilder, a torch or CuPy stream or have __cuda_stream__, not "
            f"{type(stream).__name__}. Use Device.default_stream for the default stream, and Stream.from_handle() for "
            "an address."
        )
    answer = protocol() if callable(protocol) else protocol
    if not isinstance(answer, (tuple, list)) or len(answer) != 2 or answer[0] != 0:
        raise RuntimeError(f"{type(stream).__name__}.__cuda_stream__() must return (0, address), not {answer!r}")
    return as_address(answer[1], "The address from __cuda_stream__()")


cdef Stream adopt_stream(object stream):
    """A `Stream` for any stream argument."""
    cdef Stream wrapper = wrap_stream(as_stream(stream))
    if wrapper.address == LEGACY:  # It may have been given as 0, and torch takes the legacy stream only so.
        wrapper.address = protocol_address(stream)
    if not isinstance(stream, (Stream, StreamHolder)):
        wrapper.held_while_open.reset(new PythonBox(stream))
    return wrapper


cdef object stream_for_steps(Submission& work, object stream):
    """`stream`, on which `work` has begun, for the calls within it. A default one no longer follows the context."""
    if type(stream) is Batch or not work.stream.get().is_default():
        return stream
    cdef Stream bound = adopt_stream(stream)
    bound.slot.reset(work.stream.get())
    return bound


cdef StreamRef bound_stream(object stream, const char* operation) except *:
    """Pin any stream argument, and give a default stream the current context."""
    cdef StreamRef box = as_stream(stream)
    check(bind(box), operation)
    check(send_pending(box.get()[0]), "Sending a batch")
    return box


LEGACY_DEFAULT_STREAM: Stream = wrap_stream(unbound_stream(<cu.CUstream>LEGACY, 0))
PER_THREAD_DEFAULT_STREAM: Stream = wrap_stream(unbound_stream(<cu.CUstream>PER_THREAD, 0))


cdef Stream default_stream_of(int device):
    """The default stream that the environment selects. Where no context is current, it runs on `device`."""
    cdef Stream stream = LEGACY_DEFAULT_STREAM
    cdef const char* choice = getenv("CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM")
    if choice != NULL and choice.strip() not in (b"", b"0"):
        stream = PER_THREAD_DEFAULT_STREAM
    return wrap_stream(unbound_stream(<cu.CUstream>stream.address, device)) if device else stream
