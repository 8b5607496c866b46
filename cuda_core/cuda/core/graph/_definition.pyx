"""Building a graph node by node."""

from cpython.weakref cimport PyWeakref_NewRef

cimport cuda_h as cu
from cuda_h cimport driver

from cuda.core._driver.runtime cimport check
from cuda.core._lifetime.handles cimport ContextRef
from cuda.core.graph._nodes cimport _NodeAdder
from cuda.core.graph._operations cimport empty_operation
from cuda.core.graph._state cimport register_class, root_state
from cuda.core.graph.boxes cimport GraphBox, Locked

from cuda.core._support import upward
from cuda.core.graph._executable import instantiate


cdef class GraphDefinition(_NodeAdder):
    """GraphDefinition()\n--\n\nA graph that is built node by node, and then instantiated.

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

    def __init__(self) -> None:
        cdef cu.CUgraph graph
        cdef ContextRef no_context
        if self.state is not None:
            raise TypeError("This GraphDefinition has been initialised before: make a new one.")
        check(driver.cuGraphCreate(&graph, 0), "GraphDefinition")
        self.state = root_state(new GraphBox(graph), no_context)
        self.state.wrapper = PyWeakref_NewRef(self, None)

    def empty(self) -> EmptyNode:
        """Add a node that does nothing, for others to wait for."""
        return self.add(empty_operation(self.held_state()))

    def create_condition(self, default_value: int | None = None) -> GraphCondition:
        """A condition for one conditional node. With `default_value`, each launch starts by setting it to that."""
        return self.held_state().create_condition(default_value)

    def instantiate(self, options: GraphCompleteOptions | None = None) -> Graph:
        """Make an executable graph, which later changes to this definition do not affect."""
        return instantiate(self.held_state(), options)

    def nodes(self) -> set[GraphNode]:
        """The nodes, without those inside children and bodies."""
        return self.held_state().nodes()

    def edges(self) -> set[tuple[GraphNode, GraphNode]]:
        """Each pair of a node and one that waits for it."""
        cdef Locked locked
        self.held_state().lock(locked)
        return {(node, follower) for node in self.nodes() for follower in node.succ}

    def debug_dot_print(self, path: str, options: GraphDebugPrintOptions | None = None) -> None:
        """Write the graph to a Graphviz file."""
        self.held_state().print_dot(path, options)

    @property
    def handle(self) -> CUgraph:
        """The driver's handle, which is null once the definition is no longer valid."""
        return self.held_state().expose()

    @property
    def id(self) -> int:
        """The number by which tools and dot files know the graph. It needs CUDA 13.1."""
        return self.held_state().graph_id()

    def _repr_svg_(self) -> str | None:
        return upward.pictures.graph_picture(self)

    def __repr__(self) -> str:
        return f"<GraphDefinition handle={<size_t>self.held_state().graph:#x}>"


register_class(GraphDefinition)
