"""Events."""

cimport cython
from libc.string cimport memcpy

cimport cuda_h as cu
from cuda_h cimport driver

from cuda.core._driver.runtime cimport binding, check
from cuda.core._execution.context cimport any_context, wrap_context
from cuda.core._lifetime.handles cimport (
    ContextScope, RelaxedScope, any_capture, create_event, drain, drain_all, raise_fault,
)
from cuda.core._lifetime.waiting cimport wait_for
from cuda.core._support.publishing cimport publish_type

from cuda.core._driver.errors import CUDAError
from cuda.core._support import upward
from cuda.core._support.lazy import LazyModule
from cuda.core._support.options import as_options

_awaiting = LazyModule("cuda.core._execution.awaiting")
_options = LazyModule("cuda.core._execution.options")


cdef class Event(Handle):
    """A point in a stream's work, which the host and other streams can wait for.

    `end - start` is the time in milliseconds between two finished events that were created with timing.
    """

    _made_by = "Stream.record() or Device.create_event()"

    cdef EventRef pin(self) except *:
        cdef EventRef box = self.slot.pin()
        if box.get() == NULL:
            raise self.closed_error()
        return box

    cdef EventRef pin_to_query(self, str operation) except *:
        """`pin`, but refusing a captured event: a query would invalidate the capture, and can leak its graph."""
        if self.is_captured and not self.closed and any_capture():
            raise CUDAError(
                f"{operation}: the event was recorded in a capture, where nothing runs (CUDA_ERROR_CAPTURED_EVENT). "
                "Record it after the graph's launch instead.",
                <int>cu.CUDA_ERROR_CAPTURED_EVENT,
            )
        return self.pin()

    def close(self) -> None:
        """Destroy the event. Waits that are already queued still hold."""
        self.closed = True
        self.slot.reset()
        drain()

    def sync(self) -> None:
        """Block until the work before the event is done. Ctrl-C interrupts the wait."""
        cdef EventRef event = self.pin_to_query("Event.sync")
        wait_for(event.get(), "Event.sync")

    @property
    def is_done(self) -> bool:
        """Whether the work before the event is done. It is True for an event that was never recorded."""
        cdef EventRef event = self.pin_to_query("Event.is_done")
        cdef RelaxedScope scope
        check(scope.enter(event.get().context), "Event.is_done")
        cdef cu.CUresult status = driver.cuEventQuery(event.get().handle)
        if status == cu.CUDA_ERROR_NOT_READY:
            return False
        raise_fault(event.get()[0])
        check(status, "Event.is_done")
        drain_all()
        return True

    def __await__(self) -> Generator[Any, None, None]:
        return _awaiting.until_done(self).__await__()

    def __sub__(self, other: Event) -> float:
        if not isinstance(other, Event):
            return NotImplemented
        cdef EventRef end = self.pin_to_query("Subtracting events")
        cdef EventRef start = (<Event>other).pin_to_query("Subtracting events")
        cdef ContextScope scope
        cdef float milliseconds
        if (end.get().flags | start.get().flags) & cu.CU_EVENT_DISABLE_TIMING:
            raise RuntimeError("Both events need timing to be subtracted: create them with timing_enabled=True.")
        check(scope.enter(end.get().context), "Subtracting events")
        cdef cu.CUresult status = driver.cuEventElapsedTime(&milliseconds, start.get().handle, end.get().handle)
        if status == cu.CUDA_ERROR_NOT_READY:
            raise RuntimeError("An event has not finished yet: call sync() on both before subtracting them.")
        is_on_one_device = start.get().context.get().device == end.get().context.get().device
        if status == cu.CUDA_ERROR_INVALID_HANDLE and not is_on_one_device:
            raise RuntimeError("The events are on different devices, whose clocks cannot be compared.")
        if status == cu.CUDA_ERROR_INVALID_HANDLE:
            raise RuntimeError("An event has never been recorded: pass both to Stream.record() before subtracting.")
        check(status, "Subtracting events")
        return milliseconds

    @property
    def handle(self) -> CUevent:
        """The driver's handle, which is null once closed."""
        cdef EventRef event = self.slot.pin()
        if event.get() != NULL:
            event.get().is_shared.store(True)
        return binding("CUevent", 0 if self.closed else self.address)

    @property
    def context(self) -> Context | None:
        """The context in which the event was created, or None if that is another process's."""
        cdef EventRef event = self.pin()
        return None if self.is_imported else wrap_context(event.get().context)

    @property
    def device(self) -> Device | None:
        """The device on which the event was created, or None if another process created it."""
        cdef EventRef event = self.pin()
        return None if self.is_imported else upward.device.Device(event.get().context.get().device)

    @property
    def is_timing_enabled(self) -> bool:
        """Whether the event records a time."""
        return not self.pin().get().flags & cu.CU_EVENT_DISABLE_TIMING

    @property
    def is_blocking_sync(self) -> bool:
        """Whether `sync` sleeps instead of spinning."""
        return self.pin().get().flags & cu.CU_EVENT_BLOCKING_SYNC != 0

    @property
    def is_ipc_enabled(self) -> bool:
        """Whether other processes can open the event."""
        return self.pin().get().flags & cu.CU_EVENT_INTERPROCESS != 0

    @property
    def ipc_descriptor(self) -> IPCEventDescriptor:
        """A picklable name for the event, for `Event.from_ipc_descriptor` in another process."""
        cdef EventRef event = self.pin()
        cdef ContextScope scope
        cdef cu.CUipcEventHandle name
        with cython.critical_section(self):
            if self.descriptor is not None:
                return self.descriptor
        if not self.is_ipc_enabled:
            raise RuntimeError("This event cannot be shared: create it with ipc_enabled=True.")
        check(scope.enter(event.get().context), "Event.ipc_descriptor")
        check(driver.cuIpcGetEventHandle(&name, event.get().handle), "Event.ipc_descriptor")
        descriptor = Event._describe((<char*>&name)[:sizeof(name)], self.is_blocking_sync)
        with cython.critical_section(self):
            self.descriptor = descriptor
        return descriptor

    @classmethod
    def from_ipc_descriptor(cls, ipc_descriptor: IPCEventDescriptor) -> Event:
        """Open, in the current context, the event whose `ipc_descriptor` another process has sent."""
        if not isinstance(ipc_descriptor, IPCEventDescriptor):
            raise TypeError(f"Expected an IPCEventDescriptor, not {type(ipc_descriptor).__name__}")
        cdef IPCEventDescriptor descriptor = ipc_descriptor
        cdef ContextRef context = any_context("Event.from_ipc_descriptor")
        cdef ContextScope scope
        cdef cu.CUevent handle
        cdef unsigned flags = cu.CU_EVENT_INTERPROCESS | cu.CU_EVENT_DISABLE_TIMING
        check(scope.enter(context), "Event.from_ipc_descriptor")
        check(driver.cuIpcOpenEventHandle(&handle, descriptor.name), "Event.from_ipc_descriptor")
        if descriptor.is_blocking_sync:
            flags |= cu.CU_EVENT_BLOCKING_SYNC
        cdef Event event = wrap_event(new EventBox(handle, context, flags))
        event.is_imported, event.descriptor = True, descriptor  # The driver names only events of this process.
        return event

    @classmethod
    def _describe(cls, bytes name not None, bint is_blocking_sync) -> IPCEventDescriptor:
        cdef IPCEventDescriptor descriptor = IPCEventDescriptor.__new__(IPCEventDescriptor)
        cdef size_t size = sizeof(descriptor.name)
        if len(name) != size:
            raise ValueError(f"An event's IPC descriptor has {size} bytes, but this has {len(name)}.")
        memcpy(&descriptor.name, <const char*>name, size)
        descriptor.is_blocking_sync = is_blocking_sync
        return descriptor

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.is_ipc_enabled:
            raise TypeError("Only an event created with ipc_enabled=True can be sent to another process.")
        return Event.from_ipc_descriptor, (self.ipc_descriptor,)


cdef class IPCEventDescriptor:
    """Names an event to another process. It can be pickled."""

    cdef cu.CUipcEventHandle name
    cdef bint is_blocking_sync

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise RuntimeError("IPCEventDescriptor objects are not constructed directly: use Event.ipc_descriptor.")

    def __reduce__(self) -> tuple[Any, ...]:
        return Event._describe, ((<char*>&self.name)[:sizeof(self.name)], self.is_blocking_sync)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IPCEventDescriptor) and self.__reduce__() == other.__reduce__()

    def __hash__(self) -> int:
        return hash(self.__reduce__()[1])


cdef Event wrap_event(EventBox* box):
    cdef Event event = Event.__new__(Event)
    event.slot.reset(box)
    event.address = <size_t>box.handle
    return event


cdef unsigned event_flags(object options) except? 0:
    if type(options) is not _options.EventOptions:
        options = as_options(_options.EventOptions, options)
    if options.timing_enabled and options.ipc_enabled:
        raise TypeError("An event cannot have both timing_enabled and ipc_enabled.")
    return (
        (0 if options.timing_enabled else <int>cu.CU_EVENT_DISABLE_TIMING)
        | (<int>cu.CU_EVENT_BLOCKING_SYNC if options.blocking_sync else 0)
        | (<int>cu.CU_EVENT_INTERPROCESS if options.ipc_enabled else 0)
    )


cdef Event new_event(const ContextRef& context, object options):
    cdef EventRef box
    cdef unsigned flags = <unsigned>cu.CU_EVENT_DISABLE_TIMING if options is None else event_flags(options)
    check(create_event(context, flags, box), "Creating an event")
    return wrap_event(box.get())


publish_type(Event, "cuda.core.Event")
