"""What we know of each graph: its nodes and edges, and the things that they use.

Nothing here holds a strong reference to a public object such as a GraphDefinition. With no reference cycles, the
buffers and kernels that a graph uses are released as soon as the graph is dropped.

We keep those things alive ourselves. The driver's user objects could, but even one doubles the cost of a launch.

What is stored for each node is hidden from the garbage collector, whose passes would slow the building of large graphs.
"""

cimport cython
from cpython.weakref cimport PyWeakref_NewRef
from libcpp.vector cimport vector

from cuda_h cimport driver

from cuda.core._driver.runtime cimport binding, check, driver_error, require_driver
from cuda.core._execution.context cimport any_context
from cuda.core._launch.arguments cimport register_packer
from cuda.core._launch.packer cimport Argument, Packer, pack_address
from cuda.core._lifetime.handles cimport ContextScope, PythonBox, RelaxedCapture, any_capture, attach, current_context

import itertools
import operator
import os
from _thread import RLock

from cuda.core._driver.errors import CUDAError
from cuda.core._driver.runtime import driver_version
from cuda.core._support.options import as_options
from cuda.core.graph import _options

cdef extern from "Python.h":
    void PyObject_GC_UnTrack(void*)

public_classes: dict[str, type] = {}  # GraphDefinition and the kinds of node add themselves here, by name.
cdef object keys = itertools.count()  # The driver reuses the addresses of nodes and graphs.
cdef Py_ssize_t remembered_count = 0
cdef object NOT_READ = object()
cdef dict KINDS = {
    cu.CU_GRAPH_NODE_TYPE_KERNEL: "KernelNode",
    cu.CU_GRAPH_NODE_TYPE_MEMCPY: "MemcpyNode",
    cu.CU_GRAPH_NODE_TYPE_MEMSET: "MemsetNode",
    cu.CU_GRAPH_NODE_TYPE_HOST: "HostCallbackNode",
    cu.CU_GRAPH_NODE_TYPE_GRAPH: "ChildGraphNode",
    cu.CU_GRAPH_NODE_TYPE_EMPTY: "EmptyNode",
    cu.CU_GRAPH_NODE_TYPE_WAIT_EVENT: "EventWaitNode",
    cu.CU_GRAPH_NODE_TYPE_EVENT_RECORD: "EventRecordNode",
    cu.CU_GRAPH_NODE_TYPE_MEM_ALLOC: "AllocNode",
    cu.CU_GRAPH_NODE_TYPE_MEM_FREE: "FreeNode",
    cu.CU_GRAPH_NODE_TYPE_CONDITIONAL: "ConditionalNode",
}


class InvalidNodeError(CUDAError, ValueError):
    """A node or an edge that the driver would refuse, or could not run safely."""

    def __init__(self, message: str) -> None:
        super().__init__(f"CUDA_ERROR_INVALID_VALUE: {message}", <int>cu.CUDA_ERROR_INVALID_VALUE)


cdef class BoxHolder:
    """Keeps a C++ box alive from inside a Python container."""


cdef BoxHolder hold_box(Resource* box):
    cdef BoxHolder holder = BoxHolder.__new__(BoxHolder)
    holder.box.reset(box)
    return holder


cdef object untracked(object container):
    PyObject_GC_UnTrack(<void*>container)
    return container


@cython.no_gc
cdef class KernelUses(BoxHolder):
    """What a kernel node uses, and the ids of the launch attributes that we gave it."""


cdef class Tree:
    """What an outermost graph shares with its children and bodies.

    `uses` maps each node's key to what it uses. An update replaces the entry, so a copy of the map is a snapshot.
    """


@cython.no_gc
cdef class NodeRecord:
    """One node. `kind` names its public class, and `wrapper` refers weakly to the instance."""

    @property
    def address(self) -> int:
        return <size_t>self.node


cdef class Operation:
    """The checked parameters of a node, and what they use."""

    cdef int before_update(self, cu.CUgraphNode node) except -1:
        return 0

    cdef int configure(self, cu.CUgraphNode node) except -1:
        return 0


cdef class GraphCondition:
    """The value that steers a conditional node. A kernel takes it as a `cudaGraphConditionalHandle` to set it."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise RuntimeError("GraphCondition objects are not constructed directly: use create_condition().")

    @property
    def handle(self) -> int:
        """The driver's `CUgraphConditionalHandle`."""
        return self.value

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, GraphCondition):
            return NotImplemented
        return self.value == (<GraphCondition>other).value

    def __hash__(self) -> int:
        return hash(self.value)

    def __repr__(self) -> str:
        return f"<GraphCondition handle={self.value:#x}>"


cdef class ConditionPacker(Packer):
    cdef int pack(self, object value, Argument* argument) except -1:
        return pack_address(argument, (<GraphCondition>value).value, "a GraphCondition")


register_packer(GraphCondition, ConditionPacker())


@cython.final
cdef class GraphState:
    """One graph. The driver does not synchronise graphs, so every use of one holds its tree's lock."""

    @property
    def lock(self) -> Any:
        return self.tree.lock

    @property
    def is_valid(self) -> bool:
        return self.graph != NULL and self.tree.box.get().is_usable()

    @property
    def address(self) -> int:
        return <size_t>self.graph

    cdef cu.CUgraph pin(self) except NULL:
        if self.graph == NULL:
            raise RuntimeError("This graph is no longer valid: the node that held it was destroyed or updated.")
        if not self.tree.box.get().is_usable():
            raise RuntimeError("This graph is no longer valid: its capture failed or was abandoned.")
        return self.graph

    cdef cu.CUgraph pin_finished(self) except NULL:
        self.pin()
        if any_capture() and self.tree.box.get().open_captures().size():
            raise RuntimeError("Part of this graph is still being built: call end_building() on each of its builders.")
        return self.graph

    cdef cu.CUgraphNode node_of(self, NodeRecord record) except NULL:
        self.pin()
        if record.node == NULL:
            raise RuntimeError(f"This {record.kind} has been destroyed, and cannot be used any more.")
        if record.graph_key is not self.key:
            raise InvalidNodeError(f"This {record.kind} belongs to another graph.")
        return record.node

    def require(self, NodeRecord record) -> None:
        self.node_of(record)

    cdef ContextRef context_for(self, NodeRecord record) except *:
        """A node stays in its context. A new one is in the current context, unless it is part of a body."""
        cdef ContextRef context
        if record is not None:
            context = record.context
        elif self.graph == self.tree.box.get().handle:
            check(current_context(context), "Adding a node")
        if context.get() == NULL:
            context = self.context
        return any_context("Adding a node") if context.get() == NULL else context

    cdef object uses_of(self, NodeRecord record):
        return self.tree.uses.get(record.key)

    cdef int hold(self, Resource* captured) except -1:
        """Keep what a capture into this graph uses."""
        self.inherited = self.tree.uses[next(keys)] = (self.inherited, hold_box(captured))
        return 0

    cdef dict snapshot(self):
        """All that a copy of the graph, as it is now, must keep."""
        return self.tree.uses.copy()

    def expose(self) -> CUgraph:
        """Give out the handle. Others can then instantiate it, so from now on the driver keeps what the nodes use."""
        cdef ResourceRef uses
        with self.tree.lock:
            if self.is_valid and not self.tree.is_exposed:
                uses.reset(new PythonBox(self.tree.uses))
                check(attach(self.tree.box.get().handle, uses.get(), NULL), "GraphDefinition.handle")
                self.tree.is_exposed = self.tree.may_change_unseen = True
            return binding("CUgraph", self.address if self.is_valid else 0)

    def expose_node(self, NodeRecord record) -> CUgraphNode:
        self.tree.may_change_unseen = True
        return binding("CUgraphNode", <size_t>record.node)

    cpdef object add(self, Operation operation, NodeRecord after: NodeRecord | None, tuple others=()):
        """A new node that waits for `after`, unless that is None, and for the records in `others`."""
        cdef vector[cu.CUgraphNode] nodes
        with self.tree.lock:
            if after is not None:
                nodes.push_back(self.node_of(after))
            for record in others:
                if record is not after:
                    nodes.push_back(self.node_of(record))
            return self.wrap(self.insert(operation, nodes.data(), nodes.size()))

    cpdef object wrap(self, NodeRecord record):
        """The public node. There is one at a time, so identity serves as equality. The caller holds the lock."""
        node = None if record.wrapper is None else record.wrapper()
        if node is None:
            cls = <type>public_classes[record.kind]
            node = cls.__new__(cls)
            (<Place>node).state, (<Place>node).record = self, record
            record.wrapper = untracked(PyWeakref_NewRef(node, None))
        return node

    def definition(self) -> Any:
        """The public GraphDefinition. As with nodes, there is one at a time."""
        with self.tree.lock:
            definition = self.wrapper and self.wrapper()
            if definition is None:
                definition = Place.__new__(public_classes["GraphDefinition"])
                (<Place>definition).state = self
                self.wrapper = PyWeakref_NewRef(definition, None)
        return definition

    cdef NodeRecord insert(self, Operation operation, const cu.CUgraphNode* after, size_t count):
        cdef cu.CUgraphNode node
        cdef ContextScope scope
        cdef RelaxedCapture relaxed
        cdef cu.CUgraph graph = self.pin()
        check(scope.enter(operation.context), "Adding a node")
        relaxed.enter()
        cdef cu.CUresult status = driver.cuGraphAddNode(&node, graph, after, NULL, count, &operation.params)
        if status != cu.CUDA_SUCCESS:
            raise driver_error(status, f"Adding a graph's {KINDS[operation.params.type]}".encode())
        try:
            operation.configure(node)
        except CUDAError:
            if driver.cuGraphDestroyNode(node) != cu.CUDA_SUCCESS:
                self.tree.uses[next(keys)] = operation.uses
            raise
        cdef NodeRecord record = new_record(self, node, operation.params.type)
        record.context = operation.context
        self.unindexed.append(record)
        if operation.uses:
            self.tree.uses[record.key] = operation.uses
        self.adopt_bodies(record, &operation.params)
        return record

    def update(self, NodeRecord record, Operation operation) -> None:
        cdef ContextScope scope
        cdef RelaxedCapture relaxed
        cdef cu.CUgraphNode node
        cdef const char* what = "Updating a node"
        with self.tree.lock:
            node = self.node_of(record)
            check(scope.enter(operation.context), what)
            relaxed.enter()
            operation.before_update(node)
            check(driver.cuGraphNodeSetParams(node, &operation.params), what)
            self.tree.uses[record.key] = operation.uses
            forget_parameters(record)
            self.forget_bodies(record)
            self.adopt_bodies(record, &operation.params)
            operation.configure(node)

    def destroy(self, NodeRecord record) -> None:
        with self.tree.lock:
            self.pin_finished()
            check(driver.cuGraphDestroyNode(self.node_of(record)), "GraphNode.destroy")
            del self.records()[<size_t>record.node]
            record.node = NULL
            forget_parameters(record)
            self.forget_bodies(record)
            self.tree.uses.pop(record.key, None)

    cdef int adopt_bodies(self, NodeRecord record, cu.CUgraphNodeParams* params) except -1:
        cdef cu.CUgraph child
        cdef cu.CUDA_CONDITIONAL_NODE_PARAMS* branching
        cdef ContextRef context = self.context if record.context.get() == NULL else record.context
        inherited = self.inherited
        if record.type == cu.CU_GRAPH_NODE_TYPE_GRAPH:
            check(driver.cuGraphChildGraphNodeGetGraph(record.node, &child), "Reading a child graph")
            record.bodies = (new_state(self.tree, child, context, (inherited, self.uses_of(record))),)
        elif record.type == cu.CU_GRAPH_NODE_TYPE_CONDITIONAL and params != NULL:
            branching = &params.conditional
            record.condition = new_condition(branching.handle, context, self.tree)
            record.bodies = tuple(
                [new_state(self.tree, branching.phGraph_out[i], context, inherited) for i in range(branching.size)]
            )
            if branching.type == cu.CU_GRAPH_COND_TYPE_IF:
                record.kind = "IfNode" if branching.size == 1 else "IfElseNode"
            else:
                record.kind = "WhileNode" if branching.type == cu.CU_GRAPH_COND_TYPE_WHILE else "SwitchNode"
        return 0

    cdef int forget_bodies(self, NodeRecord record) except -1:
        cdef GraphState body
        cdef NodeRecord inner
        if not record.bodies:
            return 0
        pending, record.bodies = list(record.bodies), ()
        while pending:
            body = pending.pop()
            body.graph = NULL
            for inner in body.records().values():
                inner.node = NULL
                forget_parameters(inner)
                pending += inner.bodies
                self.tree.uses.pop(inner.key, None)
            body.index, body.inherited = {}, None
        return 0

    cdef dict records(self):
        """The records by address. They are indexed only on demand, as most graphs are never searched."""
        cdef NodeRecord record
        for record in self.unindexed:
            self.index[<size_t>record.node] = record
        self.unindexed.clear()
        return self.index

    cdef NodeRecord record_of(self, cu.CUgraphNode node):
        """The record of a node, which may have been captured, cloned or added by another library."""
        cdef NodeRecord record = self.records().get(<size_t>node)
        cdef cu.CUgraphNodeType type_
        cdef Operation found
        if record is None:
            check(driver.cuGraphNodeGetType(node, &type_), "Reading a node")
            record = new_record(self, node, type_)
            if type_ == cu.CU_GRAPH_NODE_TYPE_CONDITIONAL and driver_version() >= 13020:
                found = Operation()
                check(driver.cuGraphNodeGetParams(node, &found.params), "Reading a node")
                self.adopt_bodies(record, &found.params)
            else:
                self.adopt_bodies(record, NULL)
            self.index[<size_t>node] = record
        return record

    def nodes(self) -> set[Any]:
        cdef vector[cu.CUgraphNode] nodes
        cdef size_t count = 0
        with self.tree.lock:
            check(driver.cuGraphGetNodes(self.pin(), NULL, &count), "GraphDefinition.nodes")
            if count:
                nodes.resize(count)
                check(driver.cuGraphGetNodes(self.graph, nodes.data(), &count), "GraphDefinition.nodes")
            return {self.wrap(self.record_of(node)) for node in nodes}

    def neighbours(self, NodeRecord record, bint is_forward) -> list[NodeRecord]:
        cdef vector[cu.CUgraphNode] nodes
        cdef vector[cu.CUgraphEdgeData] edges
        with self.tree.lock:
            if record.node != NULL:
                read_edges(self.node_of(record), is_forward, nodes, edges)
            return [self.record_of(node) for node in nodes]

    def count_edges(self, NodeRecord record, bint is_forward) -> int:
        cdef vector[cu.CUgraphNode] nodes
        cdef vector[cu.CUgraphEdgeData] edges
        with self.tree.lock:
            if record.node != NULL:
                read_edges(self.node_of(record), is_forward, nodes, edges)
        return nodes.size()

    def has_edge(self, NodeRecord record, NodeRecord other, bint is_forward) -> bool:
        cdef vector[cu.CUgraphNode] nodes
        cdef vector[cu.CUgraphEdgeData] edges
        with self.tree.lock:
            if record.node != NULL and other.node != NULL and other.graph_key is self.key:
                read_edges(self.node_of(other), not is_forward, nodes, edges)
            return any([node == record.node for node in nodes])

    def set_edge(self, NodeRecord record, NodeRecord other, bint is_forward, bint is_wanted) -> None:
        """Add or remove the edge from `record` to `other`, or the other way round. It may be so already."""
        cdef vector[cu.CUgraphNode] nodes
        cdef vector[cu.CUgraphEdgeData] edges
        cdef cu.CUgraphNode near, far, source, target
        cdef size_t index = 0
        with self.tree.lock:
            near, far = self.node_of(record), self.node_of(other)
            source, target = (near if is_forward else far), (far if is_forward else near)
            read_edges(far, not is_forward, nodes, edges)  # `record` may have very many edges, so read `other`'s.
            while index < nodes.size() and nodes[index] != near:
                index += 1
            if is_wanted and index == nodes.size():
                check(driver.cuGraphAddDependencies(self.graph, &source, &target, NULL, 1), "Adding an edge")
            elif not is_wanted and index < nodes.size():
                check(
                    driver.cuGraphRemoveDependencies(self.graph, &source, &target, &edges[index], 1), "Removing an edge"
                )

    def create_condition(self, default_value: int | None) -> GraphCondition:
        cdef cu.CUgraphConditionalHandle handle
        cdef ContextRef context = self.context
        cdef unsigned flags = 0 if default_value is None else cu.CU_GRAPH_COND_ASSIGN_DEFAULT
        cdef unsigned value = 0 if default_value is None else operator.index(default_value)
        cdef RelaxedCapture relaxed
        if context.get() == NULL:
            context = any_context("create_condition")
        relaxed.enter()
        with self.tree.lock:
            check(
                driver.cuGraphConditionalHandleCreate(&handle, self.pin(), context.get().handle, value, flags),
                "create_condition",
            )
        return new_condition(handle, context, self.tree)

    def print_dot(self, path: str | os.PathLike[str], options: object) -> None:
        cdef unsigned flags = 0
        if options is not None:
            flags = _options.dot_flags(as_options(_options.GraphDebugPrintOptions, options))
        name = os.fsencode(path)
        if b"\0" in name:
            raise ValueError(f"A path cannot hold a null character: {path!r}")
        with self.tree.lock:
            check(driver.cuGraphDebugDotPrint(self.pin(), name, flags), b"Writing " + ascii(path).encode())

    def graph_id(self) -> int:
        cdef unsigned number
        with self.tree.lock:
            self.pin()
            require_driver(13010, "GraphDefinition.id")
            check(driver.cuGraphGetId(self.graph, &number), "GraphDefinition.id")
        return number

    def node_ids(self, NodeRecord record) -> tuple[int, int]:
        """The node's id within its graph, and for tools."""
        cdef unsigned local
        cdef unsigned long long for_tools
        with self.tree.lock:
            self.node_of(record)
            require_driver(13010, "A graph node's id")
            check(driver.cuGraphNodeGetLocalId(record.node, &local), "GraphNode.local_id")
            check(driver.cuGraphNodeGetToolsId(record.node, &for_tools), "GraphNode.tools_id")
        return local, for_tools


cdef class Place:
    """The base of a definition, whose `_record` is None, and of a node."""

    cdef bint exists(self) noexcept:
        return (
            self.state is not None and self.state.graph != NULL and self.state.tree.box.get().is_usable()
            and (self.record is None or self.record.node != NULL)
        )

    @property
    def _state(self) -> GraphState:
        if self.state is None:
            raise RuntimeError(f"This {type(self).__name__} was never initialised.")
        return self.state

    @property
    def _record(self) -> Any:
        return self.record

    def _start_empty(self) -> None:
        cdef cu.CUgraph graph
        cdef ContextRef no_context
        if self.state is not None:
            raise TypeError("This GraphDefinition has been initialised before: make a new one.")
        check(driver.cuGraphCreate(&graph, 0), "GraphDefinition")
        self.state = root_state(new GraphBox(graph), no_context)
        self.state.wrapper = PyWeakref_NewRef(self, None)

    @property
    def is_valid(self) -> bool:
        """False once this, or the node that held its graph, is destroyed or replaced, or its capture has failed."""
        return self.exists()


cdef class Remembered:
    """A read-only property of a node, which is worked out again only if the node may have changed."""

    cdef object read
    cdef Py_ssize_t index

    def __init__(self, read: Callable[[Any], Any]) -> None:
        global remembered_count
        self.read, self.index = read, remembered_count
        remembered_count += 1

    def __get__(self, instance: Any, owner: Any) -> Any:
        if instance is None:
            return self
        cdef Place place = <Place?>instance
        if not place.exists() or place.state.tree.may_change_unseen:
            return self.read(place)
        with cython.critical_section(place):
            if place.known is None:
                place.known = [NOT_READ] * remembered_count
            known = place.known
        if (value := known[self.index]) is NOT_READ:
            value = known[self.index] = self.read(place)  # If an update has come between, this list is no longer used.
        return value

    def __set__(self, instance: Any, value: Any) -> None:
        raise AttributeError("A node's parameters are changed by its update method.")


cdef int forget_parameters(NodeRecord record) except -1:
    if record.wrapper is not None and (place := record.wrapper()) is not None:
        with cython.critical_section(place):
            (<Place>place).known = None
    return 0


cdef int read_edges(
    cu.CUgraphNode node, bint is_forward, vector[cu.CUgraphNode]& nodes, vector[cu.CUgraphEdgeData]& edges
) except -1:
    cdef size_t count = 0
    for _ in range(2):  # The first pass only counts.
        nodes.resize(count)
        edges.resize(count)
        if is_forward:
            check(driver.cuGraphNodeGetDependentNodes(node, nodes.data(), edges.data(), &count), "GraphNode.succ")
        else:
            check(driver.cuGraphNodeGetDependencies(node, nodes.data(), edges.data(), &count), "GraphNode.pred")
        if not count:
            break
    return 0


cdef NodeRecord new_record(GraphState state, cu.CUgraphNode node, cu.CUgraphNodeType type_):
    cdef NodeRecord record = NodeRecord.__new__(NodeRecord)
    record.node, record.key, record.type, record.bodies = node, next(keys), type_, ()
    record.graph_key, record.kind = state.key, KINDS.get(type_, "GraphNode")
    return record


cdef GraphCondition new_condition(cu.CUgraphConditionalHandle value, ContextRef context, Tree tree):
    cdef GraphCondition condition = GraphCondition.__new__(GraphCondition)
    # The lock identifies the tree. The tree itself would make a cycle, since kernel nodes keep their arguments.
    condition.value, condition.context, condition.tree_lock = value, context, tree.lock
    return condition


cdef GraphState new_state(Tree tree, cu.CUgraph graph, ContextRef context, object inherited):
    """`inherited` keeps alive what cloned and captured nodes use, as those have no entries of their own."""
    cdef GraphState state = GraphState.__new__(GraphState)
    state.tree, state.graph, state.context, state.inherited = tree, graph, context, inherited
    state.key, state.index, state.unindexed = next(keys), {}, []
    return state


cdef GraphState root_state(GraphBox* box, ContextRef context):
    cdef Tree tree = Tree.__new__(Tree)
    tree.box.reset(box)
    tree.lock, tree.uses = RLock(), {}
    return new_state(tree, box.handle, context, None)


def finished_state(source: GraphBuilder | GraphDefinition, role: str) -> GraphState:
    if not hasattr(source, "_finished_state"):
        raise TypeError(f"{role} must be a GraphBuilder or a GraphDefinition, not {type(source).__name__}")
    return source._finished_state()
