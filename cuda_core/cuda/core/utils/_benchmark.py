"""Time GPU work with events."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cuda.core._compiler.program import Program
from cuda.core._execution.device import Device
from cuda.core._execution.stream import Stream
from cuda.core._launch.config import LaunchConfig
from cuda.core._launch.launch import launch
from cuda.core._support.values import as_integer

if TYPE_CHECKING:
    from cuda.core._support.protocols import IsStreamType

_DELAY = """
extern "C" __global__ void delay(unsigned long long nanoseconds) {
    unsigned long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do {
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    } while (now - start < nanoseconds);
}"""
_SHORTEST_DELAY_NS, _LONGEST_DELAY_NS = 50_000, 5_000_000


@dataclass(frozen=True, repr=False)
class Timing:
    """The GPU time of each call in `times`, and statistics of them. All are in milliseconds, as between events."""

    __module__ = "cuda.core.utils"  # Pickles name the class by this, so they survive a move of this file.

    times: tuple[float, ...]

    @property
    def median(self) -> float:
        """The typical time, which a few disturbed calls do not move."""
        return statistics.median(self.times)

    @property
    def min(self) -> float:
        """The shortest time."""
        return min(self.times)

    @property
    def max(self) -> float:
        """The longest time."""
        return max(self.times)

    def __repr__(self) -> str:
        scale, unit = (1e3, "us") if self.median < 1 else (1, "ms")
        median, low, high = (f"{value * scale:.2f}" for value in (self.median, self.min, self.max))
        return f"<Timing {median} {unit} (median of {len(self.times)}, from {low} to {high})>"


def benchmark(
    fn: Callable[[], object], *, stream: IsStreamType, warmup: int = 3, repeat: int = 30, cold_l2: bool = False
) -> Timing:
    """Time the GPU work that `fn()` queues on `stream`, and wait for it. Work on other streams is not seen.

    The stream is kept busy while each call queues its work, so up to 5 ms of host time in `fn` is not counted.

    Args:
        fn: Queues the work. It is called `warmup + repeat` times.
        stream: The stream that `fn` uses.
        warmup: Calls that are not timed, to compile, load and fill caches.
        repeat: Calls that are timed, one by one.
        cold_l2: Evict the L2 cache before each call, by writing to a scratch buffer of twice its size.

    Returns:
        The GPU time of each timed call, in milliseconds.

    Example:
        >>> from cuda.core.utils import benchmark
        >>> buffer = device.allocate(1 << 20, stream=stream)
        >>> timing = benchmark(lambda: buffer.fill(0, stream=stream), stream=stream, repeat=10)
        >>> len(timing.times), timing.min <= timing.median <= timing.max
        (10, True)
    """
    if not callable(fn):
        raise TypeError(f"fn must be a callable, such as lambda: launch(...), not {type(fn).__name__}")
    warmup, repeat = as_integer("warmup", warmup, 0), as_integer("repeat", repeat, 1)
    if not hasattr(stream, "__cuda_stream__"):
        raise TypeError(f"stream must be the stream that fn uses, not {type(stream).__name__}")
    queue = stream if isinstance(stream, Stream) else Device().create_stream(stream)
    return time_calls(fn, queue, warmup, repeat, cold_l2)


def time_calls(
    fn: Callable[[], object],
    queue: Stream,
    warmup: int,
    repeat: int,
    cold_l2: bool,
    reset: Callable[[], object] = lambda: None,
) -> Timing:
    """The body of `benchmark`. `reset` queues work before each call, which is not timed."""
    queue.sync()  # This also refuses a capturing stream, before anything is added to its graph.
    device = queue.device
    delay = Program(_DELAY, options={"arch": f"sm_{device.arch}"}).compile().get_kernel("delay")
    one_thread = LaunchConfig(grid=1, block=1)
    scratch = device.allocate(2 * device.properties.l2_cache_size, stream=queue) if cold_l2 else None
    pairs = []
    host_ns = 0
    for _ in range(warmup + repeat):
        # Events of the stream's own context, created outside the timed span.
        start, end = (queue.record(options={"timing_enabled": True}) for _ in range(2))
        reset()
        if scratch is not None:
            scratch.fill(0, stream=queue)
        launch(queue, one_thread, delay, min(_SHORTEST_DELAY_NS + 2 * host_ns, _LONGEST_DELAY_NS))
        began = time.perf_counter_ns()
        queue.record(start)
        fn()
        queue.record(end)
        host_ns = time.perf_counter_ns() - began
        pairs.append((start, end))
    queue.sync()
    return Timing(tuple(end - start for start, end in pairs[warmup:]))
