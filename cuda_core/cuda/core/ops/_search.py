"""Finding the fastest candidate for one key, measuring only what no earlier run has."""

import hashlib
import random
import statistics
import sys
import time
import warnings
from collections.abc import Sequence
from typing import Any

from cuda.core._code.kernel import Kernel
from cuda.core._compiler.instances import compile_together
from cuda.core._driver.errors import CUDAOutOfMemoryError
from cuda.core._support.cpus import usable_cpus
from cuda.core.ops._results import Entry, Measurement, as_text
from cuda.core.ops._running import code_digest
from cuda.core.ops._trials import Choice, Outcome, Trials, difference

_FIRST_RUNS, _MORE_RUNS = 3, 17
_CLEARLY_SLOWER = 1.25  # A candidate whose quickest first run takes this many times the best time is dropped.
_QUIET_SECONDS = 2  # Only a longer search shows its progress.
_TIMED = ("ok", "slow")


class Search:
    def __init__(self, name: str, trials: Trials, candidates: Sequence[Choice], known: list[Entry], budget: float):
        self._name, self._trials, self._candidates, self._known, self._budget = name, trials, candidates, known, budget
        self._started = time.monotonic()
        self._kernels: dict[int, list[Kernel]] = {}
        self._errors: dict[int, Exception] = {}
        self._rows: dict[int, dict[str, Any]] = {}
        self._expected: tuple[int, Outcome] | None = None
        self._shows_progress = False
        self.has_measured = False

    def run(self) -> None:
        """Give every candidate a row. Raises the first error if none can run."""
        everyone = range(len(self._candidates))
        # The first is the reference. The rest are shuffled, so that a search which runs out of time is a fair sample.
        order = [0, *random.Random(0).sample(everyone[1:], len(everyone) - 1)]
        passed_over = {index for index in order if self._stored(index, f"in {self._budget} s")}
        known = [index for index in order if index not in passed_over and self._is_mentioned(index)]
        try:
            new = [index for index in order if index not in passed_over and not self._is_mentioned(index)]
            self._compile([*known, *new[: _compiled_at_once()]])
            if any(index not in self._rows and index not in self._errors for index in known):
                passed_over = set()  # The code has changed, so the search starts again.
            self._search([index for index in order if index not in self._rows and index not in passed_over])
            if self._best_time() is None:
                none_ran = f"No candidate of {self._name} ran."
                raise self._errors[min(self._errors)] if self._errors else RuntimeError(none_ran)
        finally:
            self._errors.clear()  # Their tracebacks hold this search, and the cycle would keep the caller alive.
            if self._shows_progress:
                print(file=sys.stderr)
        for index in everyone:
            self._rows.setdefault(index, _row("not tried", f"in {self._budget} s"))

    def entry(self) -> Entry:
        rows = {_identity(self._candidates[index]): row for index, row in self._rows.items()}
        return {name: row for entry in reversed(self._known) for name, row in entry.items()} | rows

    def measurements(self, key: str) -> list[Measurement]:
        found = []
        for index, row in self._rows.items():
            attributes = [kernel.attributes[self._trials.device] for kernel in self._kernels.get(index, ())]
            registers = max((each.num_regs for each in attributes), default=None)
            spills = max((each.local_size_bytes for each in attributes), default=None)
            time, status, note = row["milliseconds"], row["status"], row["note"]
            found.append(Measurement(key, self._candidates[index], time, registers, spills, status, note))
        found.sort(key=lambda row: (row.status not in _TIMED, row.milliseconds or 0))
        return [found[0]._replace(status="best"), *found[1:]]

    def _search(self, left: list[int]) -> None:
        total = len(left)
        for done in range(total):
            if not self._timed():  # The reference is the first in the user's order that runs.
                left.insert(done, left.pop(left.index(min(left[done:]))))
            index = left[done]
            if time.monotonic() - self._started > self._budget and self._best_time() is not None:
                return
            self._show_progress(done, total)
            if index not in self._kernels and index not in self._errors:
                self._compile(left[done : done + _compiled_at_once()])
            if index not in self._rows:
                self._measure(index)
        self._show_progress(total, total)

    def _compile(self, indices: Sequence[int]) -> None:
        """Find the candidates' kernels, and take the stored rows that are still about those."""
        indices = [index for index in indices if index not in self._kernels and index not in self._errors]
        calls = [lambda index=index: self._trials.kernels(self._candidates[index]) for index in indices]
        self._take(indices, compile_together(calls))
        # A verdict of wrong holds only while the candidate that it was compared with does.
        for index in self._kernels.keys() - self._rows.keys():
            rows = (self._stored(index, self._digest(index, other)) for other in [index, *self._timed()])
            if row := next(filter(None, rows), None):
                self._rows[index] = row

    def _take(self, indices: Sequence[int], results: list[list[Kernel] | Exception]) -> None:
        """This frame is in no error's traceback, so its variables may hold the errors."""
        for index, found in zip(indices, results, strict=True):
            if isinstance(found, Exception):
                self._fail(index, found)
            else:
                self._kernels[index] = found
                if (row := self._stored(index, self._digest(index))) and row["status"] in _TIMED:
                    self._rows[index] = row

    def _measure(self, index: int) -> None:
        self.has_measured = True
        try:
            if self._expected is None and (timed := self._timed()):
                with self._trials.running(self._candidates[min(timed)]) as (outcome, _):
                    self._expected = min(timed), outcome
            with self._trials.running(self._candidates[index]) as (outcome, timer):
                if self._expected and (wrong := difference(self._expected[1], outcome)):
                    note = f"beside {as_text(self._candidates[self._expected[0]])}, {wrong}"
                    self._rows[index] = _row("wrong", self._digest(index, self._expected[0]), note=note)
                else:
                    self._rows[index] = self._time(index, timer)
                    self._expected = self._expected or (index, outcome)
        except Exception as error:
            self._trials.stream.sync()  # This raises if the context has failed.
            self._fail(index, error)
        if self._rows[index]["status"] == "wrong":
            message = f"{self._name}: {as_text(self._candidates[index])} is rejected: {self._rows[index]['note']}."
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _time(self, index: int, timer: Any) -> dict[str, Any]:
        times, best = timer(_FIRST_RUNS), self._best_time()
        if best is not None and min(times) > _CLEARLY_SLOWER * best:
            return _row("slow", self._digest(index), statistics.median(times))
        return _row("ok", self._digest(index), statistics.median(times + timer(_MORE_RUNS)))

    def _fail(self, index: int, error: Exception) -> None:
        lines = str(error).splitlines() or [""]
        note = next((line for line in lines[1:] if "error" in line), lines[0])
        is_lasting = index in self._kernels and not isinstance(error, CUDAOutOfMemoryError) and self._timed()
        digest = self._digest(index, min(self._timed())) if is_lasting else ""
        self._errors[index], self._rows[index] = error, _row("failed", digest, note=f"{type(error).__name__}: {note}")

    def _timed(self) -> list[int]:
        return [index for index, row in self._rows.items() if row["status"] in _TIMED]

    def _best_time(self) -> float | None:
        return min((self._rows[index]["milliseconds"] for index in self._timed()), default=None)

    def _digest(self, *indices: int) -> str:
        names = [code_digest(kernel) for index in indices for kernel in self._kernels[index]]
        return hashlib.sha256(repr(names).encode()).hexdigest()[:32]

    def _stored(self, index: int, digest: str) -> dict[str, Any] | None:
        rows = (entry.get(_identity(self._candidates[index])) for entry in self._known)
        return next((row for row in rows if row and row["digest"] == digest), None)

    def _is_mentioned(self, index: int) -> bool:
        rows = (entry.get(_identity(self._candidates[index])) for entry in self._known)
        return any(row and row["digest"] and row["status"] != "not tried" for row in rows)

    def _show_progress(self, done: int, total: int) -> None:
        elapsed = time.monotonic() - self._started
        if total and (self._shows_progress or (elapsed > _QUIET_SECONDS and done < total)):
            self._shows_progress = True
            bar = "#" * round(20 * min(max(done / total, elapsed / self._budget), 1))
            print(f"\rTuning {self._name} [{bar:-<20}] {done}/{total}, {elapsed:.0f} s", end="", file=sys.stderr)
            sys.stderr.flush()


def _compiled_at_once() -> int:
    return max(2 * usable_cpus(), 8)


def _row(status: str, digest: str, milliseconds: float | None = None, note: str = "") -> dict[str, Any]:
    return {"status": status, "digest": digest, "milliseconds": milliseconds, "note": note}


def _identity(candidate: Choice) -> str:
    return repr(sorted(candidate.items()))
