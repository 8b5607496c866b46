"""The figures in the README and the manual are those of docs/benchmarks.json."""

import json
import runpy
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

DOCS = Path(__file__).parents[2] / "docs"
LAUNCH = "launch, 3 Buffers and 2 scalars"

pytestmark = pytest.mark.extension


@pytest.fixture
def figures(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    return runpy.run_path(str(DOCS / "_tools/figures.py"))


def run_of(figures, row, **results):
    records = [{"row": row, "contender": name, **result} for name, result in results.items()]
    return figures["Run"](json.dumps({"machine": "a machine", "results": records}))


def test_the_pages_show_the_recorded_run(figures):
    assert [path.name for path, content in figures["current_files"]().items() if path.read_text() != content] == []


def test_durations_have_three_digits(figures):
    shown = [figures["duration"](value) for value in (45.67, 999.4, 999.6, 12_345, 6.2e8, 1.5e12)]
    assert shown == ["45.7 ns", "999 ns", "1.00 µs", "12.3 µs", "620 ms", "1500 s"]


def test_table_shows_misses_and_failures(figures):
    run = run_of(figures, LAUNCH, ours={"value": 4000, "floor": 2000}, nvidia={"error": "no"})
    (line,) = (line for line in figures["details"](run).splitlines() if line.startswith(f"| {LAUNCH}"))
    assert "| 2.00 µs | 4.00 µs (2.00x) | failed |" in line
    assert "missed" in line


def test_the_summary_counts_where_nvidia_is_faster(figures):
    times = {"even": (1040, 1000), "close": (29, 20), "slightly": (40, 20), "slow": (1200, 1000), "fast": (10, 30)}
    results = {row: {"ours": ours, "nvidia": theirs} for row, (ours, theirs) in times.items()}
    shared = figures["Shared"](json.dumps(results | {"failed": {"error": "no"}}))
    assert "Of 5 calls that both packages have, ours is faster in 1, and NVIDIA's in 2 (1 of" in shared.summary()
    assert [row for row in times if f"| `{row}` |" in shared.details()] == ["slow"]


def test_bars_are_to_scale(figures):
    run = run_of(figures, LAUNCH, ours={"value": 200, "floor": 100}, nvidia={"value": 500, "floor": 110})
    bars = [float(box.get("width")) for box in ElementTree.fromstring(figures["chart"](run)).findall("{*}rect")[-3:]]
    assert [bar / bars[0] for bar in bars] == pytest.approx([1, 2, 5])


def test_a_row_that_is_no_longer_measured_is_named(figures):
    with pytest.raises(SystemExit, match="no row named 'gone'"):
        run_of(figures, "gone", ours={"value": 1})
