"""One contender's process: `worker.py CONTENDER FOLDER` reads `[action, row]` lines and answers each with JSON."""

import ctypes
import gc
import json
import mmap
import os
import subprocess
import sys
import timeit
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import count
from pathlib import Path
from statistics import median
from threading import Barrier, Event, Thread
from time import perf_counter

from contenders import CONTENDERS, EDITED_SOURCE
from rows import ROWS


def check(status, function, _):
    if status:
        raise RuntimeError(f"the floor's {function.__name__} failed with driver status {status}")


def seconds(function, *arguments):
    start = perf_counter()
    function(*arguments)
    return perf_counter() - start


def seconds_in_new_process(set_up, statement):
    script = f"import time\n{set_up}\nstart = time.perf_counter()\n{statement}\nprint(time.perf_counter() - start)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}")
    return float(done.stdout.split()[-1])


def nanoseconds(samples):
    return {"value": median(samples) * 1e9}


class Worker:
    def __init__(self, name, folder):
        self.name, self.folder = name, folder
        self.kept = []  # What a statement puts here is dropped off the clock.
        self.edits = count(2)

    @cached_property
    def contender(self):
        return CONTENDERS[self.name]()

    @cached_property
    def floor(self):
        ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
        floor = ctypes.CDLL(str(self.folder / "floor.so"))
        for name in {"set_up", "drain"} | {row.floor for row in ROWS.values() if row.floor}:
            getattr(floor, name).errcheck = check
        floor.set_up((self.folder / "kernels.cubin").read_bytes())
        return floor

    def drain(self):
        self.kept.clear()
        self.floor.drain()

    def is_usable(self):
        """False after a failure that would spoil later rows too: a sticky error, or a capture left open."""
        try:
            self.drain()
        except RuntimeError:
            return False
        return True

    def loop(self, row, **own):
        """The row's statement, pasted into the same `for` loop whatever the contender."""
        statement = row.statements[self.name]
        self.drain()
        known = set(dir(self.contender))
        names = {
            name: getattr(self.contender, name) for name in compile(statement, "", "exec").co_names if name in known
        }
        return timeit.Timer(statement, gc.enable, globals=names | own | {"kept": self.kept}).timeit

    def prepare(self, row):
        """Import, compile and allocate, so that contenders can do this side by side before any is timed."""
        if row.method != "import_time" and row.is_warmed:
            self.loop(row)(1)
            self.drain()
        return {}

    def measure(self, row):
        return getattr(self, row.method)(row)

    def host_time(self, row, *, until_done=False):
        def batch(loop):
            start = perf_counter()
            loop(row.calls)
            if until_done:
                self.drain()
            elapsed = perf_counter() - start
            self.drain()
            return elapsed / row.calls

        loops = {"floor": getattr(self.floor, row.floor)} if row.floor else {}
        if row.floor and row.calls > 1 and not until_done:
            loops["empty"] = self.empty_binding(loops["floor"])
        loops["value"] = self.loop(row)
        rounds = [{name: batch(loop) for name, loop in loops.items()} for _ in range(row.batches)]
        return {name: median(times[name] for times in rounds) * 1e9 for name in loops}

    def empty_binding(self, floor):
        """A Python loop around the least that a binding could do for the floor's call."""
        make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(("empty_binding", self.floor))
        return timeit.Timer(
            "call()", gc.enable, globals={"call": make(ctypes.cast(floor, ctypes.c_void_p).value)}
        ).timeit

    def device_time(self, row):
        return self.host_time(row, until_done=True)

    def threaded_time(self, row):
        """Wall time per launch, when each thread launches on a stream of its own."""

        def batch():
            elapsed = seconds(lambda: list(pool.map(lambda loop: (together.wait(), loop(row.calls)), loops)))
            self.drain()
            return elapsed / (row.calls * row.threads)

        loops = [self.loop(row, stream=self.contender.new_stream()) for _ in range(row.threads)]
        together = Barrier(row.threads)
        with ThreadPoolExecutor(row.threads, initializer=self.contender.enter_thread) as pool:
            return nanoseconds([batch() for _ in range(row.batches)])

    def memory_gain(self, row):
        def resident_after(batches):
            for _ in range(batches):
                loop(row.calls)
                self.drain()
            return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1024

        loop = self.loop(row)
        before = resident_after(2)
        return {"value": resident_after(row.batches) - before}

    def import_time(self, row):
        _ = self.contender  # Checks which cuda.core this environment imports.
        return nanoseconds([seconds_in_new_process("", row.statements[self.name]) for _ in range(row.batches)])

    @cached_property
    def compile(self):
        """The contender's compiler, having compiled the source once."""
        self.contender.compile(self.contender.source)
        return self.contender.compile

    def compile_again(self, row):
        """A contender that does compile again has no time for batches."""
        loop = self.loop(row)
        batches, calls = (3, 1) if loop(1) > 0.1 else (row.batches, row.calls)
        return nanoseconds([loop(calls) / calls for _ in range(batches)])

    def compile_in_new_process(self, row):
        _ = self.compile
        set_up = f"""
import sys
sys.path.append({str(Path(__file__).parent)!r})
from contenders import CONTENDERS
compile, source = CONTENDERS[{self.name!r}]().compile, {self.contender.source!r}"""
        return nanoseconds([seconds_in_new_process(set_up, row.statements[self.name]) for _ in range(row.batches)])

    def first_miss(self, row):
        """In a new process, of a kernel with no headers."""
        entries = Path(os.environ["CUDA_CORE_CACHE_DIR"], "programs/entries")
        for number in range(100_000):
            (entries / f"{number % 256:02x}").mkdir(0o700, parents=True, exist_ok=True)
            (entries / f"{number % 256:02x}/{number:062x}").write_bytes(bytes(100))
        set_up = "from cuda.core import Device, Program\nDevice().set_current()"
        statements = [f"Program('__global__ void k{number}() {{}}').compile()" for number in range(row.batches)]
        return nanoseconds([seconds_in_new_process(set_up, statement) for statement in statements])

    def compile_edited(self, row):
        return nanoseconds([seconds(self.compile, EDITED_SOURCE % next(self.edits)) for _ in range(row.batches)])


def main():
    worker = Worker(sys.argv[1], Path(sys.argv[2]))
    Thread(target=Event().wait, daemon=True).start()  # As in any notebook or server.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints must not be taken for an answer.
    for line in sys.stdin:
        action, name = json.loads(line)
        try:
            answer = getattr(worker, action)(ROWS[name])
        except Exception as error:
            answer = {"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}
            answer["restart"] = not worker.is_usable()
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
