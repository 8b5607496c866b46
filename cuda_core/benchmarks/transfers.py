"""Time copies between NumPy and the GPU over a range of sizes, against another build of cuda.core."""

import argparse
import gc
import multiprocessing
import sys
import timeit
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from statistics import median
from threading import Event, Thread

import numpy

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
# Those around 8 MiB lie on both sides of the least size that goes through the pinned ring.
SIZES = (4 * KIB, 4 * KIB + 3, 64 * KIB + 1, MIB, 4 * MIB + 5, 8 * MIB - 1, 8 * MIB, 8 * MIB + 1, 11 * MIB + 9,
         16 * MIB, 33 * MIB + 3, 64 * MIB, 256 * MIB + 1, GIB, 2 * GIB + 7)  # fmt: skip
ROW_BYTES = 1000  # An array with gaps has as many whole rows as its size holds, and as wide a gap after each.
FIRST_SIZES = (8 * MIB, 128 * MIB)
STATEMENTS = {
    "to_device": "kept.append(device.to_device(array, stream=stream)); stream.sync()",
    "to_numpy": "kept.append(view.to_numpy(stream=stream))",
    "Buffer.copy_from": "buffer.copy_from(array, stream=stream)",
    "Buffer.copy_to": "buffer.copy_to(array, stream=stream)",
    "to_device, with gaps": "kept.append(device.to_device(host_rows, stream=stream)); stream.sync()",
    "to_numpy, with gaps": "kept.append(device_rows.to_numpy(stream=stream))",
}
names = {"kept": []}  # What the statements use, in a worker. What they keep is dropped off the clock.


def set_up(folder):
    sys.path.insert(0, str(folder))
    import cuda.core

    if not Path(cuda.core.__file__).is_relative_to(folder):
        raise ImportError(f"{folder} has no cuda.core")
    Thread(target=Event().wait, daemon=True).start()  # As in any notebook or server.
    device = cuda.core.Device()
    device.set_current()
    stream = device.create_stream()
    device.to_device(numpy.ones(1), stream=stream).to_numpy(stream=stream)
    names.update(device=device, stream=stream)


@cache
def loop_of(operation):
    return timeit.Timer(STATEMENTS[operation], gc.enable, globals=names).timeit


def time_batch(operation, size, calls):
    device, stream = names["device"], names["stream"]
    if len(names.get("array", ())) != size:
        names["array"] = numpy.ones(size, numpy.uint8)
        names["view"] = device.empty(size, numpy.uint8, stream=stream)
        names["buffer"] = device.allocate(size, stream=stream)
        roomy = (max(1, size // ROW_BYTES), 2 * ROW_BYTES)
        names["host_rows"] = numpy.ones(roomy, numpy.uint8)[:, :ROW_BYTES]
        names["device_rows"] = device.empty(roomy, numpy.uint8, stream=stream)[:, :ROW_BYTES]
    stream.sync()
    elapsed = loop_of(operation)(calls)
    names["kept"].clear()
    stream.sync()
    return elapsed / calls


def worker(folder):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), set_up, (folder,))


def compare(timers, turns, *batch):
    """A cell with the median of each build's times, and their ratio. The two take turns to go first."""
    times = [], []
    for turn in range(turns):
        for side in (turn % 2, 1 - turn % 2):
            times[side].append(timers[side](*batch))
    ours, baseline = (median(each) * 1e6 for each in times)
    return f"{ours:,.1f} / {baseline:,.1f} = {ours / baseline:.2f}"


def in_process(process, *batch):
    return process.submit(time_batch, *batch).result()


def in_new_process(folder, *batch):
    with worker(folder) as process:
        return in_process(process, *batch)


def repeated_copies(folders, sizes):
    with worker(folders[0]) as ours, worker(folders[1]) as baseline:
        timers = [partial(in_process, process) for process in (ours, baseline)]
        compare(timers, 1, "to_device", 256 * MIB, 1)  # Makes the ring.
        for size in sizes:
            calls, turns = max(1, min(50, MIB // size)), max(6, min(200, 2 * GIB // size))
            yield size, [compare(timers, turns, operation, size, calls) for operation in STATEMENTS]


def first_copies(folders, sizes):
    timers = [partial(in_new_process, folder) for folder in folders]
    for size in sizes:
        yield size, [compare(timers, 8, operation, size, 1) for operation in STATEMENTS]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ours", type=Path, help="where `pip install --target` put the build to measure")
    parser.add_argument("baseline", type=Path, help="the same for the build to compare it with")
    parser.add_argument("--sizes", type=int, nargs="+", metavar="BYTES")
    parser.add_argument("--first", action="store_true", help="time the first large copy of a new process")
    options = parser.parse_args()
    if options.sizes and min(options.sizes) < 1:
        parser.error("each size must be at least one byte")
    folders = [options.ours.resolve(), options.baseline.resolve()]
    measure, sizes = (first_copies, FIRST_SIZES) if options.first else (repeated_copies, SIZES)
    print("| Bytes |", " | ".join(STATEMENTS), "|\n|--:" + "|--:" * len(STATEMENTS) + "|")
    for size, cells in measure(folders, options.sizes or sizes):
        print(f"| {size:,} |", " | ".join(cells), "|", flush=True)
    print("\nMicroseconds per copy: ours / the baseline's = their ratio.")


if __name__ == "__main__":
    main()
