"""What a tuner has measured: shown as a table or a plot, and stored."""

from __future__ import annotations

import json
import os
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from html import escape
from typing import Any, NamedTuple, overload

from cuda.core._cache import default_cache

_FORMAT = {"format": "cuda.core tuning", "version": 1}
MAX_FILE_BYTES = 64 << 20
_COLUMNS = ("key", "candidate", "time (µs)", "registers", "spills (bytes)", "status")
_FIELDS = {"status": str, "digest": str, "milliseconds": float | None, "note": str}

# For one function, key and model of GPU: by each candidate's text, a dict with `_FIELDS`.
Entry = dict[str, dict[str, Any]]


class Measurement(NamedTuple):
    """One candidate for one key.

    `status` is "best", "ok", "slow" (it was dropped early), "wrong", "failed" or "not tried", and `note` says why.
    `registers` and `spills`, the bytes of local memory, are the most that any of its kernels takes for a thread.
    """

    key: str
    candidate: dict[str, Any]
    milliseconds: float | None
    registers: int | None
    spills: int | None
    status: str
    note: str


class Results(Sequence[Measurement]):
    """A tuned function's measurements, fastest first for each key. It prints as a table."""

    __module__ = "cuda.core.ops"

    def __init__(self) -> None:
        self._rows: dict[str, list[Measurement]] = {}
        self._entries: dict[str, Entry] = {}  # Those that this process has used or loaded, by their names.

    @overload
    def __getitem__(self, index: int) -> Measurement: ...
    @overload
    def __getitem__(self, index: slice) -> list[Measurement]: ...
    def __getitem__(self, index: int | slice) -> Measurement | list[Measurement]:
        return list(self)[index]

    def __iter__(self) -> Iterator[Measurement]:
        return iter([row for rows in list(self._rows.values()) for row in rows])

    def __len__(self) -> int:
        return sum(map(len, self._rows.values()))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the measurements to a JSON file, for `load` on another machine with the same model of GPU."""
        text = json.dumps(_FORMAT | {"entries": dict(self._entries)}, indent=1)
        with tempfile.TemporaryDirectory(dir=os.path.dirname(os.path.abspath(path))) as folder:
            with open(written := os.path.join(folder, "results"), "w", encoding="ascii") as file:
                file.write(text)
            os.replace(written, path)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Take the measurements in a file from `save`. Those for other code or another model of GPU go unused.

        A file that is damaged or of another kind gives a warning, and the function is then tuned afresh.
        """
        with open(os.fspath(path), "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if (entries := read_file(data)) is None:
            message = f"{os.fspath(path)} holds no tuning results that can be read, so they are measured anew."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        else:
            self._entries |= entries

    def plot(self, axes: Any = None) -> Any:
        """Draw a bar for each candidate that was timed, with Matplotlib, and return the axes."""
        from matplotlib import pyplot

        rows = [row for row in self if row.milliseconds is not None]
        if axes is None:
            axes = pyplot.subplots(figsize=(7, 1 + 0.3 * len(rows)), layout="constrained")[1]
        labels = [(f"{row.key}: " if len(self._rows) > 1 else "") + as_text(row.candidate) for row in rows]
        colours = ["#1a66d2" if row.status == "best" else "#9aa0a6" for row in rows]
        axes.barh(range(len(rows)), [1e3 * (row.milliseconds or 0) for row in rows], color=colours)
        axes.set_yticks(range(len(rows)), labels, parse_math=False)
        axes.set(xlabel=_COLUMNS[2], ylim=(len(rows) - 0.4, -0.6))
        return axes

    def _cells(self) -> list[list[str]]:
        def cells(row: Measurement) -> list[str]:
            time = "" if row.milliseconds is None else f"{1e3 * row.milliseconds:.2f}"
            counts = ["" if count is None else str(count) for count in (row.registers, row.spills)]
            return [row.key, as_text(row.candidate), time, *counts, row.status + (f": {row.note}" if row.note else "")]

        return [list(_COLUMNS), *map(cells, self)]

    def __repr__(self) -> str:
        rows = self._cells()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        formats = [f"{side}{width}" for side, width in zip("<<>>><", widths, strict=True)]
        return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in rows)

    def _repr_html_(self) -> str:
        rows = [
            "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"
            for number, row in enumerate(self._cells())
            for tag in ["td" if number else "th"]
        ]
        return f'<table class="tex2jax_ignore mathjax_ignore">{"".join(rows)}</table>'

    def _read(self, name: str) -> list[Entry]:
        """Return what is known under a name: loaded or measured here, and kept by the default cache."""
        stored = default_cache.get(_cache_key(name)) if default_cache.is_enabled() else None
        return [entry for entry in (self._entries.get(name), stored and stored[0]) if _is_entry(entry)]  # type: ignore[misc]

    def _write(self, name: str, entry: Entry, is_new: bool) -> None:
        self._entries[name] = entry
        if is_new and default_cache.is_enabled():
            default_cache.put(_cache_key(name), entry)


def as_text(candidate: dict[str, Any]) -> str:
    return ", ".join(f"{name}={getattr(value, '__name__', value)}" for name, value in candidate.items())


def read_file(data: bytes) -> dict[str, Entry] | None:
    try:
        content = json.loads(data) if len(data) <= MAX_FILE_BYTES else None
    except (ValueError, RecursionError):
        return None
    if not isinstance(content, dict) or not content.items() >= _FORMAT.items():
        return None
    entries = content.get("entries")
    return entries if isinstance(entries, dict) and all(map(_is_entry, entries.values())) else None


def _is_entry(entry: object) -> bool:
    def is_row(row: object) -> bool:
        if not isinstance(row, dict) or not all(isinstance(row.get(name, ()), kind) for name, kind in _FIELDS.items()):
            return False
        if row["status"] in ("ok", "slow"):
            return row["milliseconds"] is not None and 0 <= row["milliseconds"] < float("inf")
        return row["status"] in ("wrong", "failed", "not tried")

    return isinstance(entry, dict) and all(map(is_row, entry.values()))


def _cache_key(name: str) -> bytes:
    return default_cache.make_key(_FORMAT, name)
