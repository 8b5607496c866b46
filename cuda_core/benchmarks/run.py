"""Time cuda.core against a C loop over the bare driver and against its peers, and print a Markdown table."""

import argparse
import json
import math
import os
import platform
import re
import select
import subprocess
import sys
import sysconfig
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from contenders import CONTENDERS, KERNELS, header_folders
from cuda.bindings import driver, nvrtc
from rows import ROWS

HERE = Path(__file__).resolve().parent
PASSES, REPEATED_UNDER_S = 3, 0.5  # A shared host is slow for seconds at a time, which spoils every batch of a row.
CACHES = ("CUDA_CORE_CACHE_DIR", "CUDA_CACHE_PATH", "CUPY_CACHE_DIR", "TRITON_CACHE_DIR")


def call(function, *arguments):
    status, *values = function(*arguments)
    if status:
        sys.exit(f"{function.__name__} failed with {status.name}")
    return values


def build_floor(folder):
    """Put the floor's library and kernels in `folder`, and return a description of the machine."""
    call(driver.cuInit, 0)
    attributes = driver.CUdevice_attribute
    (major,) = call(driver.cuDeviceGetAttribute, attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 0)
    (minor,) = call(driver.cuDeviceGetAttribute, attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0)
    (program,) = call(nvrtc.nvrtcCreateProgram, KERNELS.encode(), b"kernels.cu", 0, [], [])
    call(nvrtc.nvrtcCompileProgram, program, 1, [f"-arch=sm_{major}{minor}".encode()])
    cubin = bytearray(*call(nvrtc.nvrtcGetCUBINSize, program))
    call(nvrtc.nvrtcGetCUBIN, program, cubin)
    (folder / "kernels.cubin").write_bytes(cubin)
    includes = [f"-I{headers}" for headers in [*header_folders(), sysconfig.get_path("include")]]
    subprocess.run(
        ["cc", "-O2", "-shared", "-fPIC", *includes, HERE / "floor.c", "-o", folder / "floor.so"], check=True
    )

    gpu = call(driver.cuDeviceGetName, 256, 0)[0].split(b"\0")[0].decode()
    (version,) = call(driver.cuDriverGetVersion)
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{gpu}, driver for CUDA {version // 1000}.{version % 1000 // 10}, "
        f"NVRTC {'.'.join(map(str, call(nvrtc.nvrtcVersion)))}, {cpu[1] if cpu else platform.machine()}, "
        f"Python {platform.python_version()}"
    )


class Child:
    """A contender's worker process, started again after it dies or hangs."""

    def __init__(self, name, folder, options):
        self.name, self.timeout, self.process = name, options.timeout, None
        self.command = [sys.executable, "-W", "ignore", HERE / "worker.py", name, folder]
        self.environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        self.environment |= {cache: tempfile.mkdtemp(dir=folder) for cache in CACHES}
        if options.nvidia and name in ("nvidia", "numba"):  # numba-cuda is built on cuda.core.
            paths = [str(options.nvidia.resolve()), os.environ.get("PYTHONPATH")]
            self.environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))

    def ask(self, action, rows):
        return {(row.name, self.name): self.ask_one(action, row) for row in rows if self.name in row.statements}

    def ask_one(self, action, row):
        if self.process is None or self.process.poll() is not None:
            pipe = subprocess.PIPE
            self.process = subprocess.Popen(self.command, env=self.environment, stdin=pipe, stdout=pipe, text=True)
        print(json.dumps([action, row.name]), file=self.process.stdin, flush=True)
        timeout = self.timeout * (3 if action == "prepare" else 1)  # A first import of torch can be slow.
        if not select.select([self.process.stdout], [], [], timeout)[0]:
            answer = {"error": f"no result in {timeout:g} s", "restart": True}
        elif line := self.process.stdout.readline():
            answer = json.loads(line)
        else:
            answer = {"error": f"the process died with status {self.process.wait()}"}
        if answer.pop("restart", False):
            self.process.kill()
            self.process.wait()
        return answer

    def stop(self):
        if self.process:
            try:
                self.process.communicate(timeout=5)
            except subprocess.TimeoutExpired:
                self.process.kill()


def take_turn(row, child, results):
    """Measure a row, and keep the result if it is the best so far. Returns whether it is quick enough to repeat."""
    start = time.monotonic()
    result, key = child.ask_one("measure", row), (row.name, child.name)
    if result.get("value", 0) < results[key].get("value", math.inf):  # A failure is always kept.
        results[key] = result
    return "value" in result and row.is_warmed and time.monotonic() - start < REPEATED_UNDER_S


def measure(rows, folder, options):
    def run_lane(lane, name):
        child = Child(name, folder, options)
        try:
            return child.ask("measure", [row for row in rows if row.lane == lane])
        finally:
            child.stop()

    results = {}
    quick = [row for row in rows if row.lane is None]
    children = [Child(name, folder, options) for name in options.contenders]
    with ThreadPoolExecutor(max(1, os.cpu_count() // 2)) as pool:
        for prepared in pool.map(lambda child: child.ask("prepare", quick), children):
            results |= prepared
        turns = [(row, child) for row in quick for child in children if results.get((row.name, child.name)) == {}]
        for _ in range(PASSES):
            turns = [(row, child) for row, child in turns if take_turn(row, child, results)]
        list(pool.map(Child.stop, children))
        lanes = dict.fromkeys(row.lane for row in rows if row.lane)
        for job in [pool.submit(run_lane, lane, name) for lane in lanes for name in options.contenders]:
            results |= job.result()
    return results


def verdict(row, results, limit, reference):
    ours = results.get((row.name, "ours"), {})
    if reference is None:
        base, target = 1, f"≤ {limit:,}"
    elif reference == "floor":
        base, target = ours.get("floor"), f"≤ {limit}x floor"
    elif reference in ROWS:
        base, target = results.get((reference, "ours"), {}).get("value"), f"≤ {limit}x the row above"
    else:
        base, target = results.get((row.name, reference), {}).get("value"), f"≤ {limit}x {reference}"
    if base is None or "value" not in ours:
        return f"{target}: not measured"
    ratio = ours["value"] / base
    return f"{target}: {ratio:.3g} {'met' if ratio <= limit else '**missed**'}"


def cell(result):
    if "value" not in result:
        return "failed" if result else ""
    return f"{result['value']:,.0f}" + (f" ({result['value'] / result['floor']:.2f}x)" if "floor" in result else "")


def report(rows, names, results):
    print("| Operation | floor | empty binding |", " | ".join(names), "| Target for ours |")
    print("|---" + "|--:" * (len(names) + 2) + "|---|")
    for row in rows:
        found = [results.get((row.name, name), {}) for name in names]
        floors = [next((f"{result[key]:,.0f}" for result in found if key in result), "") for key in ("floor", "empty")]
        verdicts = "; ".join(verdict(row, results, *target) for target in row.targets)
        print("|", " | ".join([row.name, *floors, *map(cell, found), verdicts]), "|")
    print("\nNanoseconds per operation; in brackets, the ratio to the floor as timed in that contender's process.\n")
    failures = {}
    for (row, name), result in results.items():
        if "error" in result:
            failures.setdefault((name, " ".join(result["error"].split())[:300]), []).append(row)
    for (name, error), failed in failures.items():
        print(f"- {name} failed ({failed[0] if len(failed) == 1 else f'{len(failed)} rows'}): {error}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", type=re.compile, default="", metavar="REGEX", help="run the rows that match")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument(
        "--nvidia", type=Path, metavar="DIR", help="where `pip install --target` put NVIDIA's cuda-core"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results and tracebacks here")
    parser.add_argument("--timeout", type=float, default=20, help="seconds allowed for one contender's row")
    options = parser.parse_args()
    rows = [row for row in ROWS.values() if options.only.search(row.name)]
    if not rows:
        parser.error(f"--only matches none of: {'; '.join(ROWS)}")

    start = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="cuda-core-benchmarks-") as folder:
        machine = build_floor(Path(folder))
        results = measure(rows, Path(folder), options)
    report(rows, options.contenders, results)
    print(f"\n{machine}. The run took {time.monotonic() - start:.0f} s.")
    if options.json:
        records = [{"row": row, "contender": name, **result} for (row, name), result in results.items()]
        options.json.write_text(json.dumps({"machine": machine, "results": records}, indent=1))


if __name__ == "__main__":
    main()
