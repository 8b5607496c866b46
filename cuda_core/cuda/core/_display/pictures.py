"""Graphs as SVG pictures. A notebook shows one as an image, so its colours suit light and dark pages alike."""

from __future__ import annotations

import contextlib
import unicodedata
from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter
from html import escape
from typing import NamedTuple

from cuda.core import graph
from cuda.core._code.mangling import demangle
from cuda.core._display.graph_layout import lay_out
from cuda.core._display.summaries import in_bytes
from cuda.core._driver.errors import CUDAError
from cuda.core._support.lazy import bindings

MAX_NODES = 150
MAX_NESTING = 12
_MAX_CHARACTERS = 48
_CHARACTER, _LINE, _PADDING = 7.3, 16, 10  # In pixels, for a monospaced font of size 12.
_INK, _FAINT_INK, _WIRE = "#1b2430", "#48535f", "#808b98"
_KERNEL, _MEMORY, _HOST, _CONTROL, _OTHER = "#cfe4fb", "#d2efd6", "#fbe6bd", "#e6dcf7", "#e4e7eb"


class _Drawing(NamedTuple):
    width: float
    height: float
    svg: str

    def at(self, x: float, y: float) -> str:
        return f'<g transform="translate({x:.1f} {y:.1f})">{self.svg}</g>'


class _Label(NamedTuple):
    colour: str
    lines: list[str]
    bodies: Sequence[tuple[str, graph.GraphDefinition]] = ()


def graph_picture(source: graph.GraphDefinition | graph.GraphBuilder) -> str | None:
    """Return a graph as SVG. While there is no finished graph return None, so that a notebook shows the `repr`."""
    try:
        definition = source.graph_definition if isinstance(source, graph.GraphBuilder) else source
    except (RuntimeError, CUDAError):
        return None
    if not definition.is_valid:
        return None
    drawing = _Painter().graph(definition, 0)
    width, height = round(drawing.width) + 4, round(drawing.height) + 4
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'role="img" aria-label="CUDA graph" font-family="Menlo, Consolas, DejaVu Sans Mono, monospace" '
        f'font-size="12" text-anchor="middle">{drawing.at(2, 2)}</svg>'
    )


def _describe(node: graph.GraphNode) -> _Label:
    match node:
        case graph.KernelNode():
            shape = f"grid {_dimensions(node.grid)}, block {_dimensions(node.block)}"
            shared = [f"{in_bytes(node.shmem_size)} shared"] if node.shmem_size else []
            return _Label(_KERNEL, [_kernel_name(node), shape, *shared])
        case graph.MemcpyNode():
            _, copy = bindings.cuGraphMemcpyNodeGetParams(node.handle)  # `size` is only one row of a strided copy.
            return _Label(_MEMORY, ["copy", in_bytes(node.size * (copy.Height * copy.Depth if copy else 1))])
        case graph.MemsetNode():
            size = node.width * node.height * node.element_size
            return _Label(_MEMORY, ["fill", f"{in_bytes(size)} with {node.value:#x}"])
        case graph.AllocNode():
            return _Label(_MEMORY, ["allocate", in_bytes(node.bytesize)])
        case graph.FreeNode():
            return _Label(_MEMORY, ["free"])
        case graph.HostCallbackNode():
            return _Label(_HOST, [str(getattr(node.callback, "__name__", "function")), "on the host"])
        case graph.ChildGraphNode():
            return _Label(_CONTROL, ["child graph"], [("", node.child_graph)])
        case graph.ConditionalNode():
            kind = "conditional" if node.cond_type is None else node.cond_type.value
            names = ("then", "else") if kind == "if" else [f"case {index}" for index in range(len(node.branches))]
            bodies = zip([""] if kind == "while" else names, node.branches, strict=False)
            return _Label(_CONTROL, [kind], list(bodies))
        case graph.EventRecordNode() | graph.EventWaitNode():
            return _Label(_OTHER, ["record event" if isinstance(node, graph.EventRecordNode) else "wait for event"])
        case graph.EmptyNode():
            return _Label(_OTHER, ["join"])
    return _Label(_OTHER, [getattr(node.type, "name", "node").removeprefix("CU_GRAPH_NODE_TYPE_").lower()])


def _kernel_name(node: graph.KernelNode) -> str:
    try:
        return demangle(node.kernel.name).full_name
    except RuntimeError:  # Another library's function has no Kernel.
        return "kernel"


def _dimensions(sizes: tuple[int, ...]) -> str:
    return "\N{MULTIPLICATION SIGN}".join(map(str, sizes[: 3 if sizes[2] > 1 else 2 if sizes[1] > 1 else 1]))


class _Painter:
    """Draws the earliest nodes of a graph and its bodies, and says how many more there are."""

    def __init__(self) -> None:
        self._budget = MAX_NODES

    def graph(self, definition: graph.GraphDefinition, nesting: int) -> _Drawing:
        nodes, edges = definition.nodes(), definition.edges()
        index: dict[graph.GraphNode, int] = {}
        drawings: list[_Drawing] = []
        for node in _in_order(nodes, edges):
            if self._budget <= 0 or nesting > MAX_NESTING:
                break
            self._budget -= 1
            index[node] = len(drawings)
            drawings.append(self._node(_describe(node), nesting))
        hidden = len(nodes) - len(drawings)
        if hidden or not nodes:
            drawings.append(_box(_OTHER, [f"{hidden:,} more node{'s' * (hidden > 1)}" if hidden else "empty"]))
        links = {(index[source], index.get(target, len(index))) for source, target in edges if source in index}

        layout = lay_out([drawing[:2] for drawing in drawings], sorted(links))
        parts = []
        for (x0, y0), (_, y1), (x2, y2), (_, y3), is_arrow in layout.wires:
            middle = (y1 + y2) / 2
            path = f"M{x0:.1f} {y0:g}V{y1:g}C{x0:.1f} {middle:g} {x2:.1f} {middle:g} {x2:.1f} {y2:g}V{y3 - is_arrow:g}"
            parts.append(f'<path d="{path}" fill="none" stroke="{_WIRE}" stroke-width="1.4"/>')
            if is_arrow:
                parts.append(f'<path class="arrow" d="M{x2:.1f} {y3:g}l-4 -7h8z" fill="{_WIRE}"/>')
        parts += [drawing.at(*corner) for drawing, corner in zip(drawings, layout.corners, strict=True)]
        return _Drawing(*layout.size, "".join(parts))

    def _node(self, label: _Label, nesting: int) -> _Drawing:
        panels: list[_Drawing] = []
        for name, body in label.bodies:
            if self._budget <= 0 and panels:
                panels.append(_box(_OTHER, [f"{len(label.bodies) - len(panels):,} more"]))
                break
            self._budget -= not body.nodes()  # A switch can have thousands of empty cases.
            panels.append(_box("#fbfbfd", [name] if name else [], [self.graph(body, nesting + 1)]))
        return _box(label.colour, label.lines, panels)


def _in_order(
    nodes: set[graph.GraphNode], edges: set[tuple[graph.GraphNode, graph.GraphNode]]
) -> list[graph.GraphNode]:
    """Every node after those that it depends on. A definition may hold a cycle, whose nodes are left out."""
    sorter = TopologicalSorter(dict.fromkeys(nodes, ()))
    for source, target in edges:
        sorter.add(target, source)
    with contextlib.suppress(CycleError):
        sorter.prepare()
    order: list[graph.GraphNode] = []
    while ready := sorter.get_ready():
        order += sorted(ready, key=lambda node: int(node.handle or 0))
        sorter.done(*ready)
    return order


def _box(colour: str, lines: list[str], contents: Sequence[_Drawing] = ()) -> _Drawing:
    """A rounded box with lines of text, the first in bold, and below them any drawings side by side."""
    lines = ["".join(c if c.isprintable() else "\N{REPLACEMENT CHARACTER}" for c in line) for line in lines]
    shown = [line if len(line) <= _MAX_CHARACTERS else f"{line[: _MAX_CHARACTERS - 1]}…" for line in lines]
    columns = [sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in line) for line in shown]
    inner = sum(each.width + _PADDING for each in contents) - _PADDING
    width = max([inner, *(_CHARACTER * count for count in columns)]) + 2 * _PADDING
    top = _PADDING + _LINE * len(lines)
    height = top + max((each.height + _PADDING for each in contents), default=0)

    parts = [f'<rect width="{width:.1f}" height="{height:g}" rx="6" fill="{colour}" stroke="{_WIRE}"/>']
    for row, text in enumerate(shown):
        style = f'fill="{_FAINT_INK}"' if row else f'fill="{_INK}" font-weight="bold"'
        parts.append(f'<text x="{width / 2:.1f}" y="{_LINE * (row + 1) + 1}" {style}>{escape(text)}</text>')
    x = (width - inner) / 2
    for each in contents:
        parts.append(each.at(x, top))
        x += each.width + _PADDING
    return _Drawing(width, height, "".join(parts))
