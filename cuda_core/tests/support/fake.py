"""The controls of the fake driver."""

import contextlib
import ctypes
import functools
import gc
import sys
from collections import Counter
from collections.abc import Iterator
from ctypes import c_bool, c_char_p, c_int, c_size_t
from typing import NamedTuple

from support.build import LIBRARY, constants

_CONTROLS = {
    "calls": (c_char_p,),
    "clear_calls": (None,),
    "clear_failures": (c_int,),
    "context_depth": (c_int,),
    "delay": (None, c_char_p, c_int),
    "fail": (None, c_char_p, c_int, c_int, c_int, c_bool),
    "forget_launch": (None,),
    "hold": (c_size_t, c_size_t),
    "is_live": (c_bool, c_size_t),
    "last_launch": (c_char_p,),
    "ledger": (c_char_p, c_size_t),
    "next_handle": (c_size_t,),
    "release": (None, c_size_t),
    "reset_attributes": (None,),
    "reset_capacities": (None,),
    "set_attribute": (None, c_int, c_int, c_int),
    "set_free_memory": (None, c_int, c_size_t),
    "take_violations": (c_char_p,),
    "wait_until_idle": (None,),
}


class Launch(NamedTuple):
    """What the driver was given for one kernel launch."""

    kernel: str
    stream: int
    context: int
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_memory: int
    attributes: dict[str, bytes]  # The whole CUlaunchAttributeValue, by name: "CLUSTER_DIMENSION".
    arguments: list[bytes]


def error_code(error: str | int) -> int:
    return error if isinstance(error, int) else constants("CUDA_ERROR_")[error.removeprefix("CUDA_ERROR_")]


def attribute_number(attribute: str | int) -> int:
    return attribute if isinstance(attribute, int) else constants("CU_DEVICE_ATTRIBUTE_")[attribute]


def _handle(thing: object) -> int:
    return int(getattr(thing, "handle", thing))


class FakeDriver:
    """The fake that this process has loaded. `library` also reaches the controls that other .cpp files export."""

    def __init__(self) -> None:
        self.library = ctypes.CDLL(LIBRARY)
        for name, (result, *arguments) in _CONTROLS.items():
            control = getattr(self.library, f"fake_{name}")
            control.restype, control.argtypes = result, arguments
        self._since = 0

    @staticmethod
    @functools.cache
    def is_loaded() -> bool:
        return hasattr(ctypes.CDLL(LIBRARY), "fake_ledger")

    def ledger(self) -> Counter[str]:
        """The live handles that were made since this test began, counted by kind."""
        return Counter(self.library.fake_ledger(self._since).decode().splitlines())

    def is_live(self, handle: object) -> bool:
        """Whether a handle is not yet destroyed, or an address not yet freed in stream order."""
        return self.library.fake_is_live(_handle(handle))

    def take_violations(self) -> list[str]:
        """The caller's mistakes so far. Those that a test takes do not fail it."""
        return self.library.fake_take_violations().decode().splitlines()

    def calls(self) -> list[str]:
        """The entry points called since this test began or `clear_calls`, by plain name; the last 20,000."""
        return self.library.fake_calls().decode().splitlines()

    def clear_calls(self) -> None:
        self.library.fake_clear_calls()

    def fail(
        self, name: str = "", error: str | int = "UNKNOWN", *, nth: int = 1, times: int = 1, late: bool = False
    ) -> None:
        """Make the `nth` call of `name` from now return `error`, `times` in a row. No name means any entry point.

        A `late` failure comes after the call has had its effect.
        """
        self.library.fake_fail(name.encode(), nth - 1, times, error_code(error), late)

    def delay(self, name: str, seconds: float) -> None:
        """Make the next call of `name` wait before it acts, as if its thread had lost the CPU."""
        self.library.fake_delay(name.encode(), int(1000 * seconds))

    def clear_failures(self) -> int:
        """Cancel the failures that are still to come, and return how many there were."""
        return self.library.fake_clear_failures()

    @property
    def last_launch(self) -> Launch | None:
        text = self.library.fake_last_launch().decode()
        if not text:
            return None
        kernel, numbers, attributes, arguments = text.split("\n")
        stream, context, *shape, shared = map(int, numbers.split())
        names = {str(number): name for name, number in constants("CU_LAUNCH_ATTRIBUTE_").items()}
        values = {names[key]: bytes.fromhex(value) for key, value in (item.split(":") for item in attributes.split())}
        passed = [bytes.fromhex(argument) for argument in arguments.split()]
        return Launch(kernel, stream, context, tuple(shape[:3]), tuple(shape[3:]), shared, values, passed)

    def hold(self, stream: object) -> int:
        """Stall a stream, as if behind an endless kernel. Returns the key for `release`."""
        key = self.library.fake_hold(_handle(stream))
        assert key, f"{stream} is not a live stream"
        return key

    def release(self, key: int = 0) -> None:
        """Let a held stream go on; by default all of them."""
        self.library.fake_release(key)

    @contextlib.contextmanager
    def held(self, stream: object) -> Iterator[None]:
        key = self.hold(stream)
        try:
            yield
        finally:
            self.release(key)

    def wait_until_idle(self) -> None:
        """Wait for every stream and callback, without a driver call."""
        self.library.fake_wait_until_idle()

    def context_depth(self) -> int:
        """The height of this thread's context stack."""
        return self.library.fake_context_depth()

    def set_free_memory(self, size: int, device: int = 0) -> None:
        self.library.fake_set_free_memory(device, size)

    def set_attribute(self, attribute: str | int, value: int, device: int = 0) -> None:
        """Change an attribute for this test. What cuda.core caches needs `run_script(attributes=...)` instead."""
        self.library.fake_set_attribute(device, attribute_number(attribute), value)

    def settle(self) -> None:
        """Let go of everything that is unreachable, deferred or cached."""
        for _ in range(4):  # Releasing one thing can queue the release of the next.
            if waiting := sys.modules.get("cuda.core._lifetime.waiting"):
                waiting.reclaim()
            self.wait_until_idle()
            if not self.ledger():
                return
            gc.collect()

    def begin_test(self) -> None:
        self._since = self.library.fake_next_handle()
        self.clear_calls()
        self.library.fake_forget_launch()

    def end_test(self) -> None:
        """Undo what the test set, and let its work finish."""
        self.clear_failures()
        self.library.fake_reset_attributes()
        self.library.fake_reset_capacities()
        self.release()
        self.wait_until_idle()
