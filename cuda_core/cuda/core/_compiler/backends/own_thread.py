"""A thread for one object of a library that keeps that object's state in thread-local storage."""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any


class OwnThread:
    """Runs calls in turn. Unlike an executor, it also works in finalizers, after a fork and at exit."""

    def __init__(self, name: str) -> None:
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[..., Any], tuple[Any, ...]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        with contextlib.suppress(RuntimeError):  # The interpreter is shutting down, so calls stay on their own thread.
            self._thread.start()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if not self._thread.is_alive() or self._thread is threading.current_thread():
            return function(*arguments)
        outcome: Future[Any] = Future()
        self._jobs.put((outcome, function, arguments))
        try:
            return outcome.result()
        finally:
            del outcome  # An error's traceback holds this frame, and the cycle would keep the caller alive.

    def stop(self) -> None:
        self._jobs.put(None)

    def _serve(self) -> None:
        for outcome, function, arguments in iter(self._jobs.get, None):
            try:
                outcome.set_result(function(*arguments))
            except Exception as error:
                outcome.set_exception(error)
            del outcome, function, arguments
