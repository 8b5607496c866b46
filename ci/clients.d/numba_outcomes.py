"""Keeps the outcome of each of numba-cuda's tests, and compares two implementations' outcomes.

As a pytest plugin it appends a line to --outcomes as each test ends, so a run that is cut short loses nothing.
As a script it takes our file and NVIDIA's, and fails if a test passes on NVIDIA's and not on ours.
"""

import json
import sys
from collections import Counter, defaultdict
from pathlib import Path

import pytest

UNFINISHED = ("unfinished", "not reached in the time limit")
SEVERITY = ["passed", "xfailed", "skipped", "failed"]
LISTED_PER_REASON = 8


def load(path: Path) -> dict[str, tuple[str, str]]:
    """Each test's latest outcome and reason. A killed run may have left half a line."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {test: (outcome, why) for test, outcome, why in (json.loads(line) for line in lines if line.endswith("]"))}


def tests_with(path: Path, *outcomes: str) -> set[str]:
    return {test for test, (outcome, _) in load(path).items() if outcome in outcomes}


def file_of(test: str) -> str:
    return test.partition("::")[0]


def pytest_addoption(parser):
    parser.addoption("--outcomes", type=Path, required=True, help="this implementation's outcomes so far")
    parser.addoption("--other-outcomes", type=Path, required=True, help="the other implementation's")
    parser.addoption("--pick", choices=["new", "doubts", "differences"], default="new")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Recorder(config.option.outcomes))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Pick the tests with no outcome, those of them that the other did not pass, or those that only it passed."""
    mine, other = config.option.outcomes, config.option.other_outcomes
    new = {item.nodeid for item in items} - tests_with(mine, *SEVERITY)
    doubts = tests_with(other, *SEVERITY[1:])  # Whole files too, where they could not be imported.
    picked = {
        "new": new,
        "doubts": {test for test in new if test in doubts or file_of(test) in doubts},
        "differences": tests_with(other, "passed") - tests_with(mine, "passed"),
    }
    items[:] = [item for item in items if item.nodeid in picked[config.option.pick]]


class Recorder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.known = set(load(path))
        self.results = defaultdict(list)

    def write(self, test: str, outcome: str, why: str) -> None:
        self.known.add(test)
        with self.path.open("a") as file:
            file.write("\n" + json.dumps([test, outcome, why]))

    def pytest_xdist_node_collection_finished(self, ids):
        for test in sorted(set(ids) - self.known):
            self.write(test, *UNFINISHED)

    def pytest_collectreport(self, report):
        if not report.passed:
            self.write(report.nodeid, report.outcome, reason(report))

    def pytest_runtest_logreport(self, report):
        # Set-up, the call, each subtest and tear-down report separately, and the worst counts.
        results = self.results[report.nodeid]
        results.append(("xfailed" if hasattr(report, "wasxfail") else report.outcome, reason(report)))
        if report.when not in ("setup", "call"):  # Tear-down, or the crash of a worker.
            self.write(report.nodeid, *max(results, key=lambda result: SEVERITY.index(result[0])))


def reason(report) -> str:
    """The start of the error, and the line that raised it."""
    if report.passed:
        return ""
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2]
    if crash := getattr(report.longrepr, "reprcrash", None):
        return f"{' '.join(crash.message.split())[:240]} ({Path(crash.path).name}:{crash.lineno})"
    return " ".join(str(report.longrepr).split())[-240:]


def compare(ours_path: Path, nvidia_path: Path) -> int:
    ours, nvidia = load(ours_path), load(nvidia_path)
    worse = defaultdict(list)
    for test in sorted(tests_with(nvidia_path, "passed") - tests_with(ours_path, "passed")):
        worse[ours.get(test) or ours.get(file_of(test)) or ("not run", "")].append(test)
    for (outcome, why), tests in worse.items():
        print(f"{len(tests)} {outcome} on ours: {why}", *tests[:LISTED_PER_REASON], sep="\n    ")

    # A test that ours did not pass is settled only by its outcome on NVIDIA's.
    judged = tests_with(nvidia_path, *SEVERITY) | tests_with(ours_path, "passed")
    unsettled = (ours.keys() | nvidia.keys()) - judged - set(map(file_of, judged))
    for name, outcomes in ("ours", ours), ("NVIDIA's", nvidia):
        counts = Counter(outcome for outcome, _ in outcomes.values())
        print(f"{name}: {', '.join(f'{count} {outcome}' for outcome, count in counts.most_common()) or 'nothing ran'}")
    print(f"{sum(map(len, worse.values()))} pass only on NVIDIA's; {len(unsettled)} are unsettled")
    return int(bool(worse or unsettled or not tests_with(ours_path, "passed")))


if __name__ == "__main__":
    sys.exit(compare(*map(Path, sys.argv[1:])))
