"""Lay out a directed acyclic graph in rows, with every edge pointing down."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

GAP_X, GAP_Y = 20.0, 30.0

Point = tuple[float, float]
Slot = tuple[int, int]  # A node and a row: its own, or a later one that its edges pass through.


class Layout(NamedTuple):
    size: Point
    corners: list[Point]  # The top left of each node.
    # Each goes straight down from its first point to its second, curves to the third, and goes straight to the fourth.
    # The flag says that it ends at a node.
    wires: list[tuple[Point, Point, Point, Point, bool]]


def lay_out(sizes: Sequence[Point], edges: Sequence[tuple[int, int]]) -> Layout:
    """Place nodes of these widths and heights. There must be at least one, and edges lead to higher indices."""
    depth = [0] * len(sizes)
    for source, target in sorted(edges):
        depth[target] = max(depth[target], depth[source] + 1)

    # Edges from one node that skip rows run down one shared lane, so there are at most nodes times rows slots.
    above: dict[Slot, dict[Slot, None]] = {(node, row): {} for node, row in enumerate(depth)}
    for source, target in edges:
        for row in range(depth[source] + 1, depth[target] + 1):
            above.setdefault((target if row == depth[target] else source, row), {})[source, row - 1] = None
    below: dict[Slot, dict[Slot, None]] = defaultdict(dict)
    rows: list[list[Slot]] = [[] for _ in range(max(depth) + 1)]
    for slot, parents in above.items():
        rows[slot[1]].append(slot)
        for parent in parents:
            below[parent][slot] = None

    size = {(node, row): sizes[node] if row == depth[node] else (0.0, 0.0) for node, row in above}
    x = dict.fromkeys(above, 0.0)
    # Sweep down and up a few times, moving each slot towards the mean of its neighbours in the row before.
    for sweep, neighbours in [(rows, above), (rows[::-1], below)] * 2 + [(rows, above)]:
        for slots in sweep:
            wanted = {slot: fmean([x[other] for other in neighbours[slot]] or [x[slot]]) for slot in slots}
            slots.sort(key=wanted.__getitem__)
            x.update(zip(slots, _spread([wanted[s] for s in slots], [size[s][0] for s in slots]), strict=True))
    left = min(x[slot] - size[slot][0] / 2 for slot in x)
    x = {slot: centre - left for slot, centre in x.items()}

    tops = [0.0]
    for slots in rows:
        tops.append(tops[-1] + max(size[slot][1] for slot in slots) + GAP_Y)

    def wire(start: Slot, end: Slot) -> tuple[Point, Point, Point, Point, bool]:
        row, is_node = end[1], end[1] == depth[end[0]]
        # Edges arrive side by side, each from its own side.
        order = sorted(above[end], key=x.__getitem__)
        arrival = x[end] + (order.index(start) - (len(order) - 1) / 2) * min(14, size[end][0] / len(order))
        exit_ = x[start], tops[row - 1] + size[start][1]
        return exit_, (x[start], tops[row] - GAP_Y), (arrival, tops[row] - 6), (arrival, tops[row]), is_node

    return Layout(
        (max(x[slot] + size[slot][0] / 2 for slot in x), tops[-1] - GAP_Y),
        [(x[node, row] - sizes[node][0] / 2, tops[row]) for node, row in enumerate(depth)],
        [wire(start, end) for end in above for start in above[end]],
    )


def _spread(wanted: list[float], widths: list[float]) -> list[float]:
    """Centres in this order that do not overlap and lie nearest those wanted: neighbours that collide move as one."""
    packed: list[float] = []
    groups: list[list[float]] = []
    edge = 0.0
    for centre, width in zip(wanted, widths, strict=True):
        packed.append(edge + width / 2)
        edge += width + GAP_X
        groups.append([centre - packed[-1]])
        while len(groups) > 1 and fmean(groups[-2]) > fmean(groups[-1]):
            groups[-2:] = [groups[-2] + groups[-1]]
    shifts = [shift for group in groups for shift in [fmean(group)] * len(group)]
    return [centre + shift for centre, shift in zip(packed, shifts, strict=True)]
