"""Building a graph node by node."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cuda.core._support import upward
from cuda.core.graph import _executable_nodes  # noqa: F401  (`graph[node]` needs its classes.)
from cuda.core.graph._executable import Graph, instantiate
from cuda.core.graph._node_base import GraphNode, _NodeAdder
from cuda.core.graph._nodes import EmptyNode
from cuda.core.graph._options import GraphCompleteOptions, GraphDebugPrintOptions
from cuda.core.graph._state import GraphCondition, GraphState

if TYPE_CHECKING:
    from cuda.bindings.driver import CUgraph


class GraphDefinition(_NodeAdder):
    """A graph that is built node by node, and then instantiated.

    Its methods add nodes that wait for nothing. The same methods of a node add nodes that wait for that one.

    Example:
        >>> from cuda.core.graph import GraphDefinition
        >>> buffer = device.allocate(4, stream=stream)
        >>> definition = GraphDefinition()
        >>> last = definition.memset(buffer, 1, 4).memset(buffer, 2, 2)
        >>> definition.instantiate().launch(stream)
        >>> list(buffer.copy_to(bytearray(4), stream=stream))
        [2, 2, 1, 1]
    """

    __slots__ = ()

    def __init__(self) -> None:
        self._start_empty()

    def _finished_state(self) -> GraphState:
        return self._state

    def empty(self) -> EmptyNode:
        """Add a node that does nothing, for others to wait for."""
        return self.join()

    def create_condition(self, default_value: int | None = None) -> GraphCondition:
        """A condition for one conditional node. With `default_value`, each launch starts by setting it to that."""
        return self._state.create_condition(default_value)

    def instantiate(self, options: GraphCompleteOptions | None = None) -> Graph:
        """Make an executable graph, which later changes to this definition do not affect."""
        return instantiate(self._state, options)

    def nodes(self) -> set[GraphNode]:
        """The nodes, without those inside children and bodies."""
        return self._state.nodes()

    def edges(self) -> set[tuple[GraphNode, GraphNode]]:
        """Each pair of a node and one that waits for it."""
        with self._state.lock:
            return {(node, follower) for node in self.nodes() for follower in node.succ}

    def debug_dot_print(self, path: str, options: GraphDebugPrintOptions | None = None) -> None:
        """Write the graph to a Graphviz file."""
        self._state.print_dot(path, options)

    @property
    def handle(self) -> CUgraph:
        """The driver's handle, which is null once the definition is no longer valid."""
        return self._state.expose()

    @property
    def id(self) -> int:
        """The number by which tools and dot files know the graph. It needs CUDA 13.1."""
        return self._state.graph_id()

    def _repr_svg_(self) -> str | None:
        return upward.pictures.graph_picture(self)

    def __repr__(self) -> str:
        return f"<GraphDefinition handle={self._state.address:#x}>"
