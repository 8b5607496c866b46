"""Time every public call that this package shares with NVIDIA's, and list those in which ours is behind."""

import argparse
import json
import os
import re
import select
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from allowance import excess
from calls import all_calls, members, reason_to_leave_out

BATCH_NS = 300_000
ROUNDS = (8, 24, 64)  # A row that is close to its limit, or past it, gets the next number of rounds as well.
ROW_NS = 400_000_000  # What a slow row may take at each of those stages.
PATIENCE_S = 60


class Package:
    """A worker process, which is started again if it dies or hangs."""

    def __init__(self, name: str, path: Path | None, cache: str) -> None:
        self.name, self.process = name, None
        paths = os.pathsep.join(filter(None, [path and str(path.resolve()), os.environ.get("PYTHONPATH")]))
        self.environment = os.environ | {"PYTHONPATH": paths, "CUDA_CORE_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}

    def time(self, row: str, count: int) -> float:
        """Nanoseconds per call. Raises RuntimeError with the reason if the row fails."""
        if self.process is None:
            command = [sys.executable, Path(__file__).with_name("worker.py"), self.name]
            pipe = subprocess.PIPE
            self.process = subprocess.Popen(command, env=self.environment, stdin=pipe, stdout=pipe, text=True)
        print(json.dumps([row, count]), file=self.process.stdin, flush=True)
        is_ready = select.select([self.process.stdout], [], [], PATIENCE_S)[0]
        if not (line := is_ready and self.process.stdout.readline()):
            self.stop()
            raise RuntimeError(f"{self.name}: the process died or hung")
        if isinstance(answer := json.loads(line), str):
            raise RuntimeError(f"{self.name}: {' '.join(answer.split())[:200]}")
        return answer

    def stop(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()
        self.process = None


def measure(row: str, packages: list[Package]) -> dict[str, Any]:
    try:
        first = max([package.time(row, 1) for package in packages])  # This also makes the samples.
        slowest = first if first > ROW_NS / 20 else max(package.time(row, 3) for package in packages)
        count = max(1 if slowest > ROW_NS / 100 else 5, int(BATCH_NS / slowest))
        if slowest < 2000:  # A few quick calls say little about the next thousand.
            count = max(1, int(BATCH_NS / max(package.time(row, count) for package in packages)))
        rounds: list[list[float]] = []
        for more in ROUNDS:
            for _ in range(max(3, min(more, int(ROW_NS / slowest)))):
                rounds.append([package.time(row, count) for package in packages])
            ours, nvidia = map(min, zip(*rounds, strict=True))  # A busy host only ever adds time.
            if not -0.05 < excess(ours, nvidia) < 1.5:
                break
    except RuntimeError as error:
        return {"error": str(error)}
    return {"ours": round(ours, 1), "nvidia": round(nvidia, 1)}


def report(results: dict[str, dict[str, Any]], show_all: bool) -> None:
    timed = {row: (times["ours"], times["nvidia"]) for row, times in results.items() if "error" not in times}
    behind = [row for row, times in timed.items() if excess(*times) > 0]
    print("| Call | Ours, ns | NVIDIA's, ns | Ratio |\n|---|--:|--:|--:|")
    for row in timed if show_all else behind:
        ours, nvidia = timed[row]
        print(f"| {row} | {ours:,.0f} | {nvidia:,.0f} | {ours / nvidia:.2f} |")
    print()
    for row in results.keys() - timed.keys():
        print(f"- {row} was not timed. {results[row]['error']}")
    ahead = sum(excess(nvidia, ours) > 0 for ours, nvidia in timed.values())
    left_out = sum(map(bool, map(reason_to_leave_out, members())))
    print(
        f"\nOf {len(timed)} rows, ours is behind in {len(behind)} and ahead in {ahead}. "
        f"{len(results) - len(timed)} could not be timed, and {left_out} members are left out."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nvidia", type=Path, required=True, metavar="DIR", help="where NVIDIA's cuda-core is")
    parser.add_argument("--only", type=re.compile, default="", metavar="REGEX", help="run the rows that match")
    parser.add_argument("--all", action="store_true", help="print every row")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as cache:
        packages = [Package("ours", None, cache), Package("nvidia", options.nvidia, cache)]
        try:
            results = {row: measure(row, packages) for row in all_calls() if options.only.search(row)}
        finally:
            for package in packages:
                package.stop()
    report(results, options.all)
    if options.json:
        lines = ",\n".join(f"{json.dumps(row)}: {json.dumps(times)}" for row, times in results.items())
        options.json.write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
