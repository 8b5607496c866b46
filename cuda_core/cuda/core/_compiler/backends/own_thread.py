"""A thread for one object of a library that keeps that object's state in thread-local storage."""

import contextlib
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, ClassVar

Outcome = SimpleQueue[tuple[Any, Exception | None]]  # Takes one call's result, or its error.


class OwnThread:
    """Runs calls in turn. Unlike an executor, it also works in finalizers, after a fork and at exit."""

    _shared: ClassVar["OwnThread | None"] = None

    def __init__(self, name: str, purpose: object) -> None:
        self._purpose = purpose
        self._jobs: SimpleQueue[tuple[Outcome, Callable[..., Any], tuple[Any, ...]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        with contextlib.suppress(RuntimeError):  # The interpreter is shutting down, so calls stay on their own thread.
            self._thread.start()

    @staticmethod
    def take(name: str, purpose: object) -> "OwnThread":
        """Return the shared thread, or the spare one if it has served an equal `purpose`, or else a new one."""
        if OwnThread._shared:
            return OwnThread._shared
        if spare := _take_spare():
            if spare._purpose == purpose and spare._thread.is_alive():
                return spare
            spare.stop()
        return OwnThread(name, purpose)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if not self._thread.is_alive() or self._thread is threading.current_thread():
            return function(*arguments)
        outcome: Outcome = SimpleQueue()
        self._jobs.put((outcome, function, arguments))
        result, error = outcome.get()
        if error is None:
            return result
        try:
            raise error
        finally:
            del error  # Its traceback holds this frame, and the cycle would keep the caller alive.

    def stop(self) -> None:
        if self is not OwnThread._shared:
            self._jobs.put(None)

    def share_for_good(self) -> None:
        """Make every later `take` return this thread."""
        OwnThread._shared = self

    def keep_as_spare(self) -> None:
        """Leave the thread for the next `take`, in place of the one that was left before."""
        if older := _take_spare():
            older.stop()
        _spares.append(self)

    def _serve(self) -> None:
        for outcome, function, arguments in iter(self._jobs.get, None):
            try:
                outcome.put((function(*arguments), None))
            except Exception as error:
                outcome.put((None, error))
            del outcome, function, arguments


_spares: list[OwnThread] = []  # One, unless several were left at the same moment. A finalizer could not take a lock.


def _take_spare() -> OwnThread | None:
    try:
        return _spares.pop()
    except IndexError:
        return None
