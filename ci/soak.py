#!/usr/bin/env python3
"""Compile, launch, capture and close on many threads; check every result, and that memory and descriptors stay flat."""

import argparse
import ctypes
import faulthandler
import gc
import os
import random
import sys
import threading
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

from cuda.core import (
    CUDAWarning,
    Device,
    DeviceMemoryResource,
    Kernel,
    LaunchConfig,
    LegacyPinnedMemoryResource,
    Program,
    Stream,
    host_launch,
    launch,
    ops,
)

MIB = 1 << 20
SOURCE = """
__global__ void add(unsigned* total, const unsigned* amounts, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) total[i] += amounts[i] * %du;
}"""
SHAPED = """
#include <cuda_core/array>
template <class T> __global__ void copy(cuda_core::Array<const T, 1> x, cuda_core::Array<T, 1> y, int n) {
    if (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n) y(i) = x(i);
}"""
LENGTHS = (1, 100, 4096, 16384, 100_000)  # On both sides of the largest block that is cached.
CACHED_FACTORS = 8
PHASES, WARM_UP_PHASES = 8, 2
STUCK_SECONDS = 120
# By how much each figure may end above the highest that it was during the warm-up.
ALLOWANCES = {
    "resident bytes": 32 * MIB,
    "pool bytes in use": 0,
    "pool bytes reserved": 0,
    "device bytes of this process": 32 * MIB,  # Each new stream adds a graph to the cache of batches, until it is full.
    "descriptors": 0,
}


class Soak:
    def __init__(self, kernels_run: bool) -> None:
        self.device = Device()
        self.kernels_run = kernels_run
        self.pools = [self.device.memory_resource, DeviceMemoryResource(self.device, {})]
        self.shared = self.compile(1, no_cache=False)
        self.shaped = Program(SHAPED)
        self.copy = ops.operator(self.copy_of)
        self.tallies: list[Counter[str]] = []
        self.failures: list[str] = []

    def compile(self, factor: int, no_cache: bool) -> tuple[Kernel, int]:
        return Program(SOURCE % factor, options={"no_cache": no_cache}).compile().get_kernel("add"), factor

    def copy_of(self, op: ops.Op, x: ops.Operand, beyond: int) -> ops.Operand:
        y = op.zeros(x.shape, x.dtype)
        op.launch(self.shaped.kernel("copy", x.dtype), x, y, x.size + beyond, grid=x.size // 256 + 1, block=256)
        return y

    def shaped_round(self, rng: random.Random, stream: Stream) -> None:
        """An operator, a batch, and now and then a bounds error, which must come to this thread."""
        values = np.arange(rng.choice(LENGTHS), dtype="u4")
        x, beyond = self.device.to_device(values, stream=stream), int(self.kernels_run and rng.random() < 0.1)
        try:
            y = self.copy(x[::-1], beyond)
            stream.sync()
        except IndexError:
            if beyond:
                return
            raise
        if beyond:
            raise AssertionError("A bounds error was not raised.")
        config, kernel = LaunchConfig.for_elements(x.size), self.shaped.kernel("copy", x.dtype)
        with stream.batch() as batch:
            x.fill(0, stream=batch)
            launch(batch, config, kernel, y[::-1], x, x.size)
        np.testing.assert_array_equal(x.to_numpy(), values * self.kernels_run)

    def work(self, seed: int, deadline: float) -> None:
        rng, tally = random.Random(seed), Counter[str]()
        self.tallies.append(tally)
        try:
            with self.device.create_stream() as stream:
                while time.monotonic() < deadline and not self.failures:
                    if tally["rounds"] % 25 == 0:
                        is_new = rng.random() < 0.5
                        own = self.compile(rng.randrange(1, 2**31 if is_new else CACHED_FACTORS), no_cache=is_new)
                        tally["compiles" if is_new else "cached compiles"] += 1
                    self.one_round(rng, stream, *rng.choice([own, self.shared]))
                    self.shaped_round(rng, stream)
                    self.shared = own  # Another thread is then the last to drop it.
                    tally["rounds"] += 1
        except Exception:
            self.failures.append(traceback.format_exc())

    def one_round(self, rng: random.Random, stream: Stream, kernel: Kernel, factor: int) -> None:
        """Add one array to another four times, giving up each input as early as the promises allow."""
        n, pool, calls = rng.choice(LENGTHS), rng.choice(self.pools), []
        config = LaunchConfig(grid=-(-n // 256), block=256)
        start, amounts = np.random.default_rng(rng.getrandbits(32)).integers(2**32, size=(2, n), dtype="u4")
        total = self.device.to_device(start, stream=stream)
        direct, captured = (pool.allocate(4 * n, stream=stream) for _ in range(2))
        direct.copy_from(amounts, stream=stream)
        captured.copy_from(direct, stream=stream)

        with stream.create_graph_builder().begin_building(rng.choice(["relaxed", "thread_local"])) as builder:
            launch(builder, config, kernel, total, captured, n)
            if has_callback := rng.random() < 0.2:
                builder.callback(lambda: calls.append("graph"))
        with builder, builder.complete() as graph, self.device.create_stream() as other:
            other.wait(stream)
            launch(other, config, kernel, total, direct, n)
            direct.close()
            captured.close()
            # If either had been freed too early, these would overwrite it.
            for scribble in [pool.allocate(4 * n, stream=stream) for _ in range(2)]:
                scribble.fill(0xFF, stream=stream)
            stream.wait(other.record())
            for _ in range(3):
                graph.launch(stream)
            if has_callback:
                host_launch(stream, lambda: calls.append("stream"))

        if rng.random() < 0.02:
            pinned = LegacyPinnedMemoryResource().allocate(4 * n)
            pinned.copy_from(total, stream=stream, blocking=True)
            found = np.frombuffer(pinned, "u4")
        else:
            found = total.to_numpy(stream=stream)
        np.testing.assert_array_equal(found, start + amounts * np.uint32(4 * factor % 2**32 * self.kernels_run))
        stream.sync()
        if calls != (["graph"] * 3 + ["stream"]) * has_callback:
            raise AssertionError(f"The host functions ran as {calls}.")

    def usage(self) -> dict[str, int]:
        gc.collect()
        for _ in range(2):  # A trim queues the frees of cached blocks, which the next one then gives back.
            self.device.sync()
            for pool in self.pools:
                pool.trim()
        ctypes.CDLL(None).malloc_trim(0)
        return {
            "resident bytes": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"),
            "pool bytes in use": sum(pool.attributes.used_mem_current for pool in self.pools),
            "pool bytes reserved": sum(pool.attributes.reserved_mem_current for pool in self.pools),
            **self.nvml_usage(),
            "descriptors": len(os.listdir("/proc/self/fd")),
        }

    def nvml_usage(self) -> dict[str, int]:
        """Nothing without NVML, or in a container where it knows this process by another number."""
        try:
            processes = self.device.to_system_device().compute_running_processes
        except Exception:
            return {}
        ours = [process.used_gpu_memory for process in processes if process.pid == os.getpid()]
        return {"device bytes of this process": ours[0]} if ours else {}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", type=float)
    parser.add_argument("--threads", type=int, default=16)
    parser.add_argument("--no-kernels", action="store_true", help="for the fake driver, which runs only copies")
    arguments = parser.parse_args()
    faulthandler.enable()
    soak = Soak(kernels_run=not arguments.no_kernels)
    warnings.simplefilter("error", CUDAWarning)
    sys.unraisablehook = lambda problem: soak.failures.append(f"{problem.exc_value!r} in {problem.object!r}")

    history, length = [], arguments.seconds / PHASES
    while len(history) < PHASES and not soak.failures:
        faulthandler.dump_traceback_later(length + STUCK_SECONDS, exit=True)
        seeds = range(len(history) * arguments.threads, (len(history) + 1) * arguments.threads)
        threads = [threading.Thread(target=soak.work, args=(seed, time.monotonic() + length)) for seed in seeds]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        if not soak.failures:
            history.append(soak.usage())
    faulthandler.cancel_dump_traceback_later()

    done = sum(soak.tallies, Counter[str]())
    print(f"{soak.device.name}, {arguments.threads} threads:", ", ".join(f"{n} {name}" for name, n in done.items()))
    if not done["rounds"]:
        soak.failures.append("No round finished.")
    for name, allowance in ALLOWANCES.items():
        figures = [usage[name] for usage in history if name in usage]
        shown = [f"{figure / MIB:.1f}" if "bytes" in name else str(figure) for figure in figures]
        print(f"{name.replace('bytes', 'MiB')} after each phase:", " ".join(shown) or "not measured")
        if len(figures) == PHASES and (growth := figures[-1] - max(figures[:WARM_UP_PHASES])) > allowance:
            soak.failures.append(f"{name} grew by {growth} after the warm-up, where {allowance} is allowed.")
    for failure in soak.failures[:3]:
        print(failure)
    if arguments.no_kernels:
        print("No kernel's result was checked.")
    print(f"FAILED: {len(soak.failures)} problem(s)" if soak.failures else "passed")
    return 1 if soak.failures else 0


if __name__ == "__main__":
    sys.exit(main())
