"""Options for streams and events."""

from dataclasses import dataclass

from cuda.core._support.construction import quickly_constructed
from cuda.core._support.lazy import publish


@quickly_constructed
@dataclass(slots=True, weakref_slot=True)
class StreamOptions:
    """How to create a stream.

    Args:
        nonblocking: Do not synchronise with the legacy default stream.
        priority: Lower numbers run first. The default is the lowest priority.
    """

    nonblocking: bool = True
    priority: int | None = None


@quickly_constructed
@dataclass(slots=True, weakref_slot=True)
class EventOptions:
    """How to create an event.

    Args:
        timing_enabled: Record a time, so that two events can be subtracted.
        blocking_sync: Sleep instead of spinning in `Event.sync`.
        ipc_enabled: Let other processes open the event. It cannot have timing too.
    """

    timing_enabled: bool | None = False
    blocking_sync: bool | None = False
    ipc_enabled: bool | None = False


publish(EventOptions, StreamOptions)
