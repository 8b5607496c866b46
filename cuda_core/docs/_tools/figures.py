"""Rewrite the measured figures in README.md and performance.md, and performance.svg.

Run it after the benchmarks have written benchmarks.json and shared_calls.json. It replaces the text between a page's
markers.
"""

import json
import math
import re
import sys
from pathlib import Path
from xml.sax.saxutils import escape

DOCS = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(DOCS.parent / "benchmarks"))

from rows import ROWS, Row  # noqa: E402
from run import verdict  # noqa: E402
from shared_calls.allowance import excess  # noqa: E402

MARKED = re.compile(r"(?<=<!-- figures -->\n).*?(?=<!-- /figures -->)", re.DOTALL)
PEERS = {"cupy": "CuPy", "torch": "torch", "triton": "Triton", "numba": "numba-cuda"}
COLUMNS = {"floor": "Driver from C", "ours": "This package", "nvidia": "NVIDIA's 1.3.1"}
COLOURS = {"floor": "#9aa0a6", "ours": "#1a66d2", "nvidia": "#e8922b"}
HEADLINES = {
    "launch, 3 Buffers and 2 scalars": "Launch a kernel with 5 arguments",
    "launch, 3 torch tensors": "The same on torch tensors (NVIDIA's: on `data_ptr()`)",
    "200 launches in a batch, until done": "200 launches until done (ours: in a batch)",
    "graph launch, one node": "Launch a graph",
    "allocate and free 1 MiB": "Allocate and free 1 MiB",
    "to_device, 256 MiB": "Copy a 256 MiB NumPy array to the GPU",
    "to_numpy, 256 MiB": "Copy it back",
    "import": "Import",
    "compile it in a new process": "Compile a source seen before, in a new process",
    "compile it after an edit": "Compile again after an edit",
}


class Run:
    """The results of one run of the benchmarks."""

    def __init__(self, text: str) -> None:
        data = json.loads(text)
        self.machine = data["machine"]
        self.results = {(result["row"], result["contender"]): result for result in data["results"]}
        names = dict.fromkeys(name for name, _ in self.results)
        if unknown := [name for name in [*names, *HEADLINES] if name not in ROWS]:
            raise SystemExit(f"benchmarks/rows.py has no row named {unknown[0]!r}.")
        self.rows = [row for row in ROWS.values() if row.name in names]

    def value(self, row: Row, who: str) -> float | None:
        """A contender's result. The floor and the empty binding are those timed beside ours."""
        contender, field = ("ours", who) if who in ("floor", "empty") else (who, "value")
        return self.results.get((row.name, contender), {}).get(field)

    def cell(self, row: Row, who: str, *, with_ratio: bool = False) -> str:
        result, value = self.results.get((row.name, who), {}), self.value(row, who)
        if value is None:
            return "failed" if "error" in result else ""
        ratio = f" ({value / result['floor']:.2f}x)" if with_ratio and "floor" in result else ""
        return (f"{value:,.0f} KiB" if row.method == "memory_gain" else duration(value)) + ratio


class Shared:
    """The results of one run of `benchmarks/shared_calls`."""

    def __init__(self, text: str) -> None:
        results = json.loads(text)
        self.times = {row: (times["ours"], times["nvidia"]) for row, times in results.items() if "error" not in times}
        self.untimed = len(results) - len(self.times)
        self.behind = [row for row, times in self.times.items() if excess(*times) > 0]

    def summary(self) -> str:
        ahead = sum(excess(theirs, ours) > 0 for ours, theirs in self.times.values())
        slightly = sum(self.gap(row) < 100 for row in self.behind)
        return (
            f"Of {len(self.times)} calls that both packages have, ours is faster in {ahead}, and NVIDIA's in "
            f"{len(self.behind)} ({slightly} of those by under 100 ns)."
        )

    def gap(self, row: str) -> float:
        ours, theirs = self.times[row]
        return float(ours - theirs)

    def details(self) -> str:
        def label(row: str) -> str:
            members, _, case = row.partition(" (")
            return f"`{members.split()[0]}`" + (f" ({case}" if case else "")

        rows = [[label(row), *map(duration, self.times[row])] for row in self.behind if self.gap(row) >= 100]
        return f"""## Every call that NVIDIA's package has too

{self.summary()}
Faster means by more than 5% and 10 ns. Another {self.untimed} could not be timed, as that machine lacks what they need.
[shared_calls.json](shared_calls.json) has every row. These are behind by 100 ns or more:

{table(["Call", COLUMNS["ours"], COLUMNS["nvidia"]], "lrr", rows)}
"""


def duration(nanoseconds: float) -> str:
    """Three significant digits, in the unit that suits."""
    rounded = float(f"{nanoseconds:.3g}")
    power = min(3, int(math.log10(max(rounded, 1))) // 3)
    number = rounded / 1000**power
    return f"{number:.{(number < 10) + (number < 100)}f} {['ns', 'µs', 'ms', 's'][power]}"


def table(head: list[str], alignment: str, rows: list[list[str]]) -> str:
    rule = [{"l": "---", "r": "--:"}[side] for side in alignment]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [head, rule, *rows])


def headlines(run: Run, shared: Shared) -> str:
    measured = {name: label for name, label in HEADLINES.items() if ROWS[name] in run.rows}
    rows = [[label, *(run.cell(ROWS[name], who) for who in [*COLUMNS, "cupy"])] for name, label in measured.items()]
    return f"""
{table(["Time", *COLUMNS.values(), "CuPy"], "lrrrr", rows)}
Measured on {run.machine}.
These are a selection. {shared.summary()}
[Performance](cuda_core/docs/performance.md) lists those, every other place where a peer is ahead,
and each target that is missed.

"""


def details(run: Run) -> str:
    main, peers, shares = [], [], []
    for row in run.rows:
        targets = "; ".join(verdict(row, run.results, *target) for target in row.targets)
        main.append([row.name, *(run.cell(row, who, with_ratio=True) for who in COLUMNS), targets])
        if any(cells := [run.cell(row, who) for who in PEERS]):
            peers.append([row.name, run.cell(row, "ours"), *cells])
        floor, empty, ours = (run.value(row, who) for who in ("floor", "empty", "ours"))
        if floor and empty and ours and ours > empty:
            shares.append([row.name, *map(duration, (floor, empty - floor, ours - empty)), f"{empty / floor:.2f}x"])
    return f"""
![Host time of each call, beside the bare driver's and NVIDIA's package's](performance.svg)

Measured on {run.machine}. In brackets is the ratio to the floor, which is the bare driver as timed in the same process.

{table(["Operation", *COLUMNS.values(), "Target"], "lrrrl", main)}
Other libraries, in the same run:

{table(["Operation", COLUMNS["ours"], *PEERS.values()], "lr" + "r" * len(PEERS), peers)}
## Where the time goes

An empty binding is a C function that takes no argument, releases the GIL and makes the floor's call.
What it adds is Python's share.

{table(["Operation", "Driver", "Python and the GIL", "This package", "Empty binding to floor"], "lrrrr", shares)}
"""


def chart(run: Run) -> str:
    """Bars on one linear scale, for the operations that are a single call and have a floor."""
    rows = [row for row in run.rows if row.method == "host_time" and row.calls > 1 and run.value(row, "floor")]
    left, span, top, bar, step = 290, 450, 62, 12, 48
    scale = span / max((run.value(row, who) or 0 for row in rows for who in COLUMNS), default=1)
    width, height = left + span + 70, top + step * len(rows)

    def text(x: float, y: float, words: str, style: str = "") -> str:
        return f'<text x="{x:.0f}" y="{y:.0f}"{style}>{escape(words)}</text>'

    def box(x: float, y: float, length: float, who: str) -> str:
        return f'<rect x="{x}" y="{y}" width="{length:.1f}" height="{bar - 1}" fill="{COLOURS[who]}"/>'

    shapes = [text(left, 22, "Host time per call (shorter is better)", ' font-weight="bold"')]
    for index, (who, label) in enumerate(COLUMNS.items()):
        shapes += [box(left + 165 * index, 34, bar - 1, who), text(left + 165 * index + 16, 44, label)]
    for index, row in enumerate(rows):
        y = top + step * index
        shapes.append(text(left - 10, y + 22, row.name, ' text-anchor="end"'))
        for place, who in enumerate(COLUMNS):
            length = (run.value(row, who) or 0) * scale
            label = text(left + length + 5, y + bar * place + 10, run.cell(row, who), ' font-size="11"')
            shapes += [box(left, y + bar * place, length, who), label]
    size = f'width="{width}" height="{height}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {width} {height}" font-family="sans-serif"'
            ' font-size="13" fill="#202124">',
            f'<rect {size} rx="6" fill="white"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def with_figures(page: Path, figures: str) -> str:
    text, count = MARKED.subn(lambda _: figures, page.read_text())
    if count != 1:
        raise SystemExit(f"{page.name} needs one pair of lines: <!-- figures --> and <!-- /figures -->.")
    return text


def current_files() -> dict[Path, str]:
    """What each file should hold."""
    run = Run((DOCS / "benchmarks.json").read_text())
    shared = Shared((DOCS / "shared_calls.json").read_text())
    pages = {DOCS.parents[1] / "README.md": headlines(run, shared), DOCS / "performance.md": details(run)}
    pages[DOCS / "performance.md"] += shared.details()
    return {page: with_figures(page, text) for page, text in pages.items()} | {DOCS / "performance.svg": chart(run)}


if __name__ == "__main__":
    for path, content in current_files().items():
        path.write_text(content)
