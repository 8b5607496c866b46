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
from cuda.core.graph.boxes cimport EdgeList

import itertools
import operator
import os

from cuda.core._driver.errors import CUDAError
from cuda.core._driver.runtime import driver_version
from cuda.core._support.options import as_options
from cuda.core.graph import _options

cdef extern from "Python.h":
    void PyObject_GC_UnTrack(void*)
    bytes PyUnicode_EncodeFSDefault(object)

cdef dict public_classes = {}  # GraphDefinition and the kinds of node, by name.
cdef object keys = itertools.count()  # The driver reuses the addresses of nodes and graphs.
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


@cython.final
@cython.freelist(8)
cdef class Tree:
    """What an outermost graph shares with its children and bodies.

    `uses` maps each node's key to what it uses. An update replaces the entry, so a copy of the map is a snapshot.
    """


@cython.no_gc
cdef class NodeRecord:
    """One node. `kind` names its public class, and `wrapper` refers weakly to the instance."""


@cython.no_gc
@cython.freelist(8)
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
@cython.freelist(8)
cdef class GraphState:
    """One graph. The driver does not synchronise graphs, so every use of one holds its tree's lock."""

    cdef bint is_valid(self) noexcept:
        return self.graph != NULL and self.tree.box.get().is_usable()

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
        cdef Locked locked
        cdef ResourceRef uses
        self.lock(locked)
        if self.is_valid() and not self.tree.is_exposed:
            uses.reset(new PythonBox(self.tree.uses))
            check(attach(self.tree.box.get().handle, uses.get(), NULL), "GraphDefinition.handle")
            self.tree.is_exposed = self.tree.may_change_unseen = True
        return binding("CUgraph", <size_t>self.graph if self.is_valid() else 0)

    def expose_node(self, NodeRecord record) -> CUgraphNode:
        self.tree.may_change_unseen = True
        return binding("CUgraphNode", <size_t>record.node)

    cdef object add(self, Operation operation, NodeRecord after, tuple others=()):
        """A new node that waits for `after`, unless that is None, and for the records in `others`."""
        cdef Locked locked
        cdef vector[cu.CUgraphNode] nodes
        self.lock(locked)
        if after is not None:
            nodes.push_back(self.node_of(after))
        for record in others:
            if record is not after:
                nodes.push_back(self.node_of(record))
        return self.wrap(self.insert(operation, nodes.data(), nodes.size()))

    cdef object wrap(self, NodeRecord record):
        """The public node. There is one at a time, so identity serves as equality. The caller holds the lock."""
        node = None if record.wrapper is None else record.wrapper()
        if node is None:
            cls = <type>public_classes[record.kind]
            node = cls.__new__(cls)
            (<Place>node).state, (<Place>node)._record = self, record
            record.wrapper = untracked(PyWeakref_NewRef(node, None))
        return node

    cdef object definition(self):
        """The public GraphDefinition. As with nodes, there is one at a time."""
        cdef Locked locked
        self.lock(locked)
        definition = None if self.wrapper is None else self.wrapper()
        if definition is None:
            cls = <type>public_classes["GraphDefinition"]
            definition = cls.__new__(cls)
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
        if self.unindexed is None:
            self.unindexed = []
        self.unindexed.append(record)
        if operation.uses is not None:
            self.tree.uses[record.key] = operation.uses
        self.adopt_bodies(record, &operation.params)
        return record

    cdef int update(self, NodeRecord record, Operation operation) except -1:
        cdef Locked locked
        cdef ContextScope scope
        cdef RelaxedCapture relaxed
        cdef cu.CUgraphNode node
        cdef const char* what = "Updating a node"
        self.lock(locked)
        node = self.node_of(record)
        check(scope.enter(operation.context), what)
        relaxed.enter()
        operation.before_update(node)
        check(driver.cuGraphNodeSetParams(node, &operation.params), what)
        self.tree.uses[record.key] = operation.uses
        forget_parameters(record)
        self.forget_bodies(record)
        self.adopt_bodies(record, &operation.params)
        return operation.configure(node)

    cdef int destroy(self, NodeRecord record) except -1:
        cdef Locked locked
        self.lock(locked)
        self.pin_finished()
        check(driver.cuGraphDestroyNode(self.node_of(record)), "GraphNode.destroy")
        del self.records()[<size_t>record.node]
        record.node = NULL
        forget_parameters(record)
        self.forget_bodies(record)
        self.tree.uses.pop(record.key, None)
        return 0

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
        if self.index is None:
            self.index = {}
        if self.unindexed:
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
        cdef Locked locked
        cdef vector[cu.CUgraphNode] nodes
        cdef size_t count = 0
        self.lock(locked)
        check(driver.cuGraphGetNodes(self.pin(), NULL, &count), "GraphDefinition.nodes")
        if count:
            nodes.resize(count)
            check(driver.cuGraphGetNodes(self.graph, nodes.data(), &count), "GraphDefinition.nodes")
        return {self.wrap(self.record_of(node)) for node in nodes}

    cdef list neighbours(self, NodeRecord record, bint is_forward):
        cdef Locked locked
        cdef EdgeList edges
        self.lock(locked)
        if record.node != NULL:
            read_edges(edges, self.node_of(record), is_forward)
        return [self.record_of(edges.nodes[index]) for index in range(edges.count)]

    cdef Py_ssize_t count_edges(self, NodeRecord record, bint is_forward) except -1:
        cdef Locked locked
        cdef size_t count = 0
        self.lock(locked)
        if record.node != NULL and is_forward:
            check(driver.cuGraphNodeGetDependentNodes(self.node_of(record), NULL, NULL, &count), "GraphNode.succ")
        elif record.node != NULL:
            check(driver.cuGraphNodeGetDependencies(self.node_of(record), NULL, NULL, &count), "GraphNode.pred")
        return count

    cdef bint has_edge(self, NodeRecord record, NodeRecord other, bint is_forward) except -1:
        cdef Locked locked
        cdef EdgeList edges
        self.lock(locked)
        if record.node != NULL and other.node != NULL and other.graph_key is self.key:
            read_edges(edges, self.node_of(other), not is_forward)
        return edges.find(record.node) < edges.count

    cdef int set_edge(self, NodeRecord record, NodeRecord other, bint is_forward, bint is_wanted) except -1:
        """Add or remove the edge from `record` to `other`, or the other way round. It may be so already."""
        cdef Locked locked
        cdef EdgeList edges
        cdef cu.CUgraphNode near, far, source, target
        self.lock(locked)
        near, far = self.node_of(record), self.node_of(other)
        source, target = (near if is_forward else far), (far if is_forward else near)
        read_edges(edges, far, not is_forward)  # `record` may have very many edges, so read `other`'s.
        cdef size_t index = edges.find(near)
        if is_wanted and index == edges.count:
            check(driver.cuGraphAddDependencies(self.graph, &source, &target, NULL, 1), "Adding an edge")
        elif not is_wanted and index < edges.count:
            check(
                driver.cuGraphRemoveDependencies(self.graph, &source, &target, &edges.data[index], 1),
                "Removing an edge",
            )
        return 0

    cdef GraphCondition create_condition(self, object default_value):
        cdef Locked locked
        cdef cu.CUgraphConditionalHandle handle
        cdef ContextRef context = self.context
        cdef unsigned flags = 0 if default_value is None else cu.CU_GRAPH_COND_ASSIGN_DEFAULT
        cdef unsigned value = 0 if default_value is None else operator.index(default_value)
        cdef RelaxedCapture relaxed
        if context.get() == NULL:
            context = any_context("create_condition")
        relaxed.enter()
        self.lock(locked)
        check(
            driver.cuGraphConditionalHandleCreate(&handle, self.pin(), context.get().handle, value, flags),
            "create_condition",
        )
        return new_condition(handle, context, self.tree)

    def print_dot(self, path: str | os.PathLike[str], options: object) -> None:
        cdef Locked locked
        cdef unsigned flags = 0
        if options is not None:
            flags = _options.dot_flags(as_options(_options.GraphDebugPrintOptions, options))
        cdef bytes name = PyUnicode_EncodeFSDefault(path) if type(path) is str else bytes(os.fsencode(path))
        if 0 in name:
            raise ValueError(f"A path cannot hold a null character: {path!r}")
        self.lock(locked)
        status = driver.cuGraphDebugDotPrint(self.pin(), name, flags)
        if status != cu.CUDA_SUCCESS:
            raise driver_error(status, f"Writing {path!a}".encode())

    def graph_id(self) -> int:
        cdef Locked locked
        cdef unsigned number
        self.lock(locked)
        self.pin()
        require_driver(13010, "GraphDefinition.id")
        check(driver.cuGraphGetId(self.graph, &number), "GraphDefinition.id")
        return number

    def local_id(self, NodeRecord record) -> int:
        cdef Locked locked
        cdef unsigned number
        self.lock(locked)
        self.node_of(record)
        require_driver(13010, "A graph node's id")
        check(driver.cuGraphNodeGetLocalId(record.node, &number), "GraphNode.local_id")
        return number

    def tools_id(self, NodeRecord record) -> int:
        cdef Locked locked
        cdef unsigned long long number
        self.lock(locked)
        self.node_of(record)
        require_driver(13010, "A graph node's id")
        check(driver.cuGraphNodeGetToolsId(record.node, &number), "GraphNode.tools_id")
        return number


cdef class Place:
    """The base of a definition, whose `_record` is None, and of a node."""

    cdef GraphState held_state(self):
        if self.state is None:
            raise RuntimeError(f"This {type(self).__name__} was never initialised.")
        return self.state

    cdef bint exists(self) noexcept:
        return self.state is not None and self.state.is_valid() and (self._record is None or self._record.node != NULL)

    @property
    def is_valid(self) -> bool:
        """False once this, or the node that held its graph, is destroyed or replaced, or its capture has failed."""
        return self.exists()


cdef int register_class(type cls) except -1:
    public_classes[cls.__name__] = cls
    return 0


cdef int forget_parameters(NodeRecord record) except -1:
    cdef Place place = None if record.wrapper is None else record.wrapper()
    if place is not None:
        with cython.critical_section(place):
            place.known_parameters = place.known_target = None
    return 0


cdef int read_edges(EdgeList& edges, cu.CUgraphNode node, bint is_forward) except -1:
    if is_forward:
        return check(edges.read(node, True), "GraphNode.succ")
    return check(edges.read(node, False), "GraphNode.pred")


cdef NodeRecord new_record(GraphState state, cu.CUgraphNode node, cu.CUgraphNodeType type_):
    cdef NodeRecord record = NodeRecord.__new__(NodeRecord)
    record.node, record.key, record.type, record.bodies = node, next(keys), type_, ()
    record.graph_key, record.kind = state.key, KINDS.get(type_, "GraphNode")
    return record


cdef GraphCondition new_condition(cu.CUgraphConditionalHandle value, ContextRef context, Tree tree):
    cdef GraphCondition condition = GraphCondition.__new__(GraphCondition)
    # The tree itself would make a cycle, since kernel nodes keep their arguments.
    condition.value, condition.context, condition.tree_key = value, context, tree.key
    return condition


cdef GraphState new_state(Tree tree, cu.CUgraph graph, ContextRef context, object inherited):
    """`inherited` keeps alive what cloned and captured nodes use, as those have no entries of their own."""
    cdef GraphState state = GraphState.__new__(GraphState)
    state.tree, state.graph, state.context, state.inherited = tree, graph, context, inherited
    state.key = tree.key if graph == tree.box.get().handle else next(keys)
    return state


cdef GraphState root_state(GraphBox* box, ContextRef context):
    cdef Tree tree = Tree.__new__(Tree)
    tree.box.reset(box)
    tree.key, tree.uses = next(keys), {}
    return new_state(tree, box.handle, context, None)


cdef GraphState finished_state(object source, str role):
    if isinstance(source, Place) and (<Place>source)._record is None:
        return (<Place>source).held_state()
    if not hasattr(source, "_finished_state"):
        raise TypeError(f"{role} must be a GraphBuilder or a GraphDefinition, not {type(source).__name__}")
    return source._finished_state()
