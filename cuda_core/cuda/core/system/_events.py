"""Waiting for what happens to a device."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from cuda.bindings import nvml

from cuda.core.system._calls import call, code_of
from cuda.core.system._nvml import Choice, Field, Record
from cuda.core.system.typing import EventType

if TYPE_CHECKING:
    from cuda.core.system._device import Device

WAIT_SLICE_MS = 100  # Python sees Ctrl-C only between calls.


def event_mask(kind: type[Choice], events: str | Iterable[str]) -> int:
    if not isinstance(events, Iterable):
        raise TypeError(f"events must be one {kind.__name__}, its string or a list of those, not {events!r}.")
    return sum({code_of(kind, event) for event in ([events] if isinstance(events, str) else events)})


def free(function: str, handle: int, owner_pid: int) -> None:
    if os.getpid() == owner_pid:
        with suppress(nvml.NvmlError):  # The GPU is gone, and the set with it.
            call(function, handle)


class EventSet:
    """Owns an NVML event set, whose functions start with `prefix`."""

    def __init__(self, prefix: str) -> None:
        self._handle = call(f"{prefix}_create")
        weakref.finalize(self, free, f"{prefix}_free", self._handle, os.getpid()).atexit = False

    def _wait(self, function: str, timeout_ms: int, *arguments: int) -> Any:
        if not timeout_ms >= 0:
            raise ValueError(f"timeout_ms must be 0 or more, not {timeout_ms}.")
        while timeout_ms > WAIT_SLICE_MS:
            with suppress(nvml.TimeoutError):
                return call(function, self._handle, WAIT_SLICE_MS, *arguments)
            timeout_ms -= WAIT_SLICE_MS
        return call(function, self._handle, int(timeout_ms), *arguments)


class EventData(Record):
    """One event of a device."""

    event_type = Field(EventType._decode, "event_type", "What happened.")

    def __init__(self, structure: Any, device: Device) -> None:
        super().__init__(structure)
        self._device = device
        self._details = {
            name: int(getattr(structure, name)) for name in ("event_data", "gpu_instance_id", "compute_instance_id")
        }

    @property
    def device(self) -> Device:
        """The device that it happened to."""
        return self._device

    @property
    def event_data(self) -> int:
        """The number of an Xid error. Other events raise `ValueError`."""
        return self._xid_detail("event_data")

    @property
    def gpu_instance_id(self) -> int:
        """The MIG GPU instance of an Xid error, or 0xFFFFFFFF. Other events raise `ValueError`."""
        return self._xid_detail("gpu_instance_id")

    @property
    def compute_instance_id(self) -> int:
        """The MIG compute instance of an Xid error, or 0xFFFFFFFF. Other events raise `ValueError`."""
        return self._xid_detail("compute_instance_id")

    def _xid_detail(self, name: str) -> int:
        if self.event_type is not EventType.XID_CRITICAL_ERROR:
            raise ValueError(f"Only an xid_critical_error event has {name}, and this is a {self.event_type} event.")
        return self._details[name]


class DeviceEvents(EventSet):
    """The events of one device since `Device.register_events`. Recording stops when this is dropped."""

    def __init__(self, device: Device, mask: int) -> None:
        super().__init__("event_set")
        self._device = device
        device._call("device_register_events", mask, self._handle)

    def wait(self, timeout_ms: int = 0) -> EventData:
        """Take the next event, or raise `NvmlTimeoutError` if none comes within `timeout_ms`."""
        return EventData(self._wait("event_set_wait_v2", timeout_ms), self._device)
