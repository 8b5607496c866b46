"""The nodes of a definition: the methods that add them, their edges, and each kind.

An `update` changes the definition only: `Graph.update` carries it to an executable.
"""

cimport cython
from cpython.object cimport PyObject_GenericSetAttr

from cuda.core._execution.event cimport Event, wrap_event
from cuda.core.graph._kernels cimport kernel_operation, kernel_update, read_config, read_kernel, read_shape
from cuda.core.graph._operations cimport (
    alloc_operation, callback_operation, child_operation, conditional_operation, empty_operation, event_operation,
    free_operation, is_on_host, memcpy_operation, memset_operation, read_alloc, read_callback, read_event, read_free,
    read_memcpy, read_memset,
)
from cuda.core.graph._state cimport GraphState, NodeRecord, Operation, Place, finished_state, is_watched, register_class
from cuda.core.graph.boxes cimport Locked

from collections.abc import MutableSet

from cuda.core._support.enums import GraphConditionalType
from cuda.core._support.lazy import bindings


cdef class _NodeAdder(Place):
    """Where a new node can start: in a definition, with nothing before it, or after a node."""

    cdef object add(self, Operation operation):
        return self.state.add(operation, self._record)

    def launch(self, config: LaunchConfig, kernel: Kernel, *args: object) -> KernelNode:
        """Add a kernel, with the arguments and checks of `cuda.core.launch`. For no elements, the node is empty."""
        return self.add(kernel_operation(self.held_state(), None, config, kernel, args))

    def join(self, *nodes: GraphNode) -> EmptyNode:
        """Add an empty node that also waits for all of `nodes`."""
        others = tuple({record_of(node): None for node in nodes})
        return self.held_state().add(empty_operation(self.held_state()), self._record, others)

    def memset(
        self, dst: Buffer | int, value: object, width: int, height: int = 1, pitch: int = 0, *, dst_owner: object = None
    ) -> MemsetNode:
        """Add a fill of `height` rows of `width` elements, whose starts are `pitch` bytes apart.

        `value` is a byte as an int, or an element of 1, 2 or 4 bytes such as `np.float32(1)`. The graph keeps a
        Buffer, and for a raw address it keeps `dst_owner`.
        """
        return self.add(memset_operation(self.held_state(), None, dst, value, width, height, pitch, dst_owner))

    def memcpy(
        self, dst: Buffer | int, src: Buffer | int, size: int, *, dst_owner: object = None, src_owner: object = None
    ) -> MemcpyNode:
        """Add a copy of `size` bytes. The graph keeps a Buffer, and for a raw address it keeps the owner given."""
        return self.add(memcpy_operation(self.held_state(), None, dst, src, size, dst_owner, src_owner))

    def allocate(
        self,
        size: int,
        *,
        device: Device | int | None = None,
        memory_type: GraphMemoryType | str = "device",
        peer_access: list[Device | int] | None = None,
    ) -> AllocNode:
        """Add an allocation of `size` bytes on `device`, or the current one. Later nodes use its `dptr`.

        The devices in `peer_access` can read and write it too. A graph that allocates cannot lose nodes or edges, be
        embedded, or have two executables at once.
        """
        return self.add(alloc_operation(self.held_state(), size, device, memory_type, peer_access))

    def deallocate(self, dptr: int) -> FreeNode:
        """Add the free of what an allocation node made."""
        return self.add(free_operation(self.held_state(), dptr))

    def embed(self, child: GraphDefinition) -> ChildGraphNode:
        """Add a copy of `child` as one node. It cannot hold allocations, frees or conditionals."""
        cdef Locked locked
        source = finished_state(child, "child")
        source.lock(locked)
        return self.add(child_operation(self.held_state(), None, source))

    def record(self, event: Event) -> EventRecordNode:
        """Add the recording of `event`."""
        return self.add(event_operation(self.held_state(), None, event, False))

    def wait(self, event: Event) -> EventWaitNode:
        """Add a wait for `event`."""
        return self.add(event_operation(self.held_state(), None, event, True))

    def callback(self, fn: Callable[..., object], *, user_data: object = None) -> HostCallbackNode:
        """Add a host function, as `host_launch` takes it."""
        return self.add(callback_operation(self.held_state(), None, fn, user_data))

    def if_then(self, condition: GraphCondition) -> IfNode:
        """Add a node whose `then` graph runs if the condition is not zero."""
        return self.add(conditional_operation(self.held_state(), condition, "if", 1))

    def if_else(self, condition: GraphCondition) -> IfElseNode:
        """Add a node that runs `then` if the condition is not zero, and otherwise `else_`. It needs CUDA 12.8."""
        return self.add(conditional_operation(self.held_state(), condition, "if", 2))

    def while_loop(self, condition: GraphCondition) -> WhileNode:
        """Add a node whose `body` repeats for as long as the condition is not zero."""
        return self.add(conditional_operation(self.held_state(), condition, "while", 1))

    def switch(self, condition: GraphCondition, count: int) -> SwitchNode:
        """Add a node that runs the one of its `count` branches that the condition indexes. It needs CUDA 12.8."""
        return self.add(conditional_operation(self.held_state(), condition, "switch", count))

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"A {type(self).__name__} belongs to its process, and cannot be pickled or copied.")


cdef class GraphNode(_NodeAdder):
    """One node of a definition. Its methods add nodes that wait for it."""

    cdef tuple last_parameters  # Once it is destroyed, as they were at that time.
    cdef object definition  # Once `graph` has been read.

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise RuntimeError(f"{type(self).__name__} objects are not constructed directly: add one to a GraphDefinition.")

    def __setattr__(self, name: str, value: object, /) -> None:
        if name not in ("pred", "succ") and hasattr(type(self), name):
            raise AttributeError("A node's parameters are changed by its update method.")
        PyObject_GenericSetAttr(self, name, value)

    def destroy(self) -> None:
        """Remove the node and its edges from the graph. Doing so again does nothing."""
        cdef Locked locked
        self.held_state().lock(locked)
        if self.exists():
            parameters = self.read_parameters()
            self.state.destroy(self._record)
            self.last_parameters = parameters

    cdef tuple read_parameters(self):
        """The numbers that describe this kind of node, from the driver."""
        return ()

    cdef object read_target(self):
        """The object that this kind of node refers to, such as its kernel or its bodies."""
        raise NotImplementedError

    # The next three take no reference but the one that they return: each costs a fifth of a property's time.
    @cython.final
    cdef object parameter(self, Py_ssize_t index):
        """An item of `read_parameters`, which is called again only if the node may have changed."""
        if is_watched(self):
            with cython.critical_section(self):
                if self.known_parameters is not None:
                    return self.known_parameters[index]
        return self.learn_parameters()[index]

    @cython.final
    cdef object target(self):
        """Likewise for `read_target`."""
        if is_watched(self):
            with cython.critical_section(self):
                if self.known_target is not None:
                    return self.known_target
        return self.learn_target()

    @cython.final
    cdef object branch(self, Py_ssize_t index):
        """Likewise for an item of a conditional node's target."""
        if is_watched(self):
            with cython.critical_section(self):
                if self.known_target is not None:
                    return (<tuple>self.known_target)[index]
        return self.learn_target()[index]

    cdef tuple learn_parameters(self):
        cdef Locked locked
        self.held_state().lock(locked)  # No update can come between the reading and the keeping.
        known = self.last_parameters or self.read_parameters()
        with cython.critical_section(self):
            self.known_parameters = known
        return known

    cdef object learn_target(self):
        cdef Locked locked
        self.held_state().lock(locked)
        known = self.read_target()
        with cython.critical_section(self):
            self.known_target = known
        return known

    cdef int begin_update(self, Locked& locked) except -1:
        self.held_state().lock(locked)
        self.state.node_of(self._record)
        return 0

    @property
    def pred(self) -> AdjacencySet:
        """The nodes that this one waits for, as a set that can be edited or assigned to."""
        return AdjacencySet(self, False)

    @pred.setter
    def pred(self, nodes: Iterable[GraphNode] | GraphNode) -> None:
        Edges(self, False).assign(nodes)

    @property
    def succ(self) -> AdjacencySet:
        """The nodes that wait for this one, as a set that can be edited or assigned to."""
        return AdjacencySet(self, True)

    @succ.setter
    def succ(self, nodes: Iterable[GraphNode] | GraphNode) -> None:
        Edges(self, True).assign(nodes)

    @property
    def graph(self) -> GraphDefinition:
        """The definition that holds the node."""
        with cython.critical_section(self):
            definition = self.definition
        if definition is None:
            definition = self.held_state().definition()
            with cython.critical_section(self):
                self.definition = definition
        return definition

    @property
    def type(self) -> CUgraphNodeType | None:
        """The driver's name for this kind of node, or None once it is destroyed."""
        return bindings.CUgraphNodeType(<int>self._record.type) if self.exists() else None

    @property
    def handle(self) -> CUgraphNode | None:
        """The driver's handle, or None once the node is destroyed."""
        return self.state.expose_node(self._record) if self.exists() else None

    @property
    def local_id(self) -> int:
        """The node's number within its graph. It needs CUDA 13.1."""
        return self.held_state().local_id(self._record)

    @property
    def tools_id(self) -> int:
        """The number by which profilers know the node. It needs CUDA 13.1."""
        return self.held_state().tools_id(self._record)

    cdef str details(self):
        """What `repr` shows beside the handle."""
        return ""

    def __repr__(self) -> str:
        self.held_state()
        details = self.details() if self.last_parameters or self.exists() else ""
        return f"<{type(self).__name__} handle={<size_t>self._record.node:#x}{details}>"


cdef NodeRecord record_of(object node):
    if not isinstance(node, GraphNode):
        raise TypeError(f"Expected a GraphNode, not {type(node).__name__}")
    (<GraphNode>node).held_state()
    return (<GraphNode>node)._record


cdef class Edges:
    """The methods of AdjacencySet. An extension type cannot itself inherit from MutableSet."""

    cdef GraphState state
    cdef NodeRecord record
    cdef bint is_forward

    def __cinit__(self, node: GraphNode, bint is_forward) -> None:
        self.record = record_of(node)
        self.state, self.is_forward = (<GraphNode>node).state, is_forward

    @classmethod
    def _from_iterable(cls, nodes: Iterable[Any]) -> set[Any]:
        return set(nodes)

    def __contains__(self, x: object) -> bool:
        return isinstance(x, GraphNode) and self.state.has_edge(self.record, record_of(x), self.is_forward)

    def __iter__(self) -> Iterator[GraphNode]:
        cdef Locked locked
        self.state.lock(locked)
        return iter([self.state.wrap(record) for record in self.state.neighbours(self.record, self.is_forward)])

    def __len__(self) -> int:
        return self.state.count_edges(self.record, self.is_forward)

    def add(self, value: GraphNode) -> None:
        """Add an edge to or from `value`, unless there is one."""
        self.state.set_edge(self.record, record_of(value), self.is_forward, True)

    def discard(self, value: object) -> None:
        """Remove the edge to or from `value`, if there is one."""
        cdef GraphNode node = value if isinstance(value, GraphNode) else None
        if node is not None and node.held_state() is self.state and node.exists():
            self.state.set_edge(self.record, node._record, self.is_forward, False)

    def update(self, *others: Iterable[GraphNode] | GraphNode) -> None:
        """Add an edge for each node in each of `others`."""
        for record in self.checked(others):
            self.state.set_edge(self.record, record, self.is_forward, True)

    def clear(self) -> None:
        """Remove all the edges."""
        self.assign(())

    cdef dict checked(self, tuple groups):
        """The records of the nodes, as keys. All are checked before any edge changes."""
        unique = {record_of(n): None for group in groups for n in ([group] if isinstance(group, GraphNode) else group)}
        for record in unique:
            self.state.node_of(record)
        return unique

    cdef int assign(self, object nodes) except -1:
        cdef Locked locked
        self.state.lock(locked)
        wanted = self.checked((nodes,))
        present = self.state.neighbours(self.record, self.is_forward)
        for record in present:
            if record not in wanted:
                self.state.set_edge(self.record, record, self.is_forward, False)
        for record in present:
            wanted.pop(record, None)
        for record in wanted:
            self.state.set_edge(self.record, record, self.is_forward, True)
        return 0

    def __copy__(self) -> Self:
        return self  # It holds nothing of its own.

    def __repr__(self) -> str:
        return "{" + ", ".join(map(repr, self)) + "}"


class AdjacencySet(Edges, MutableSet[GraphNode]):
    """The live edges on one side of a node. Changing the set changes the graph."""

    __slots__ = ()


cdef class EmptyNode(GraphNode):
    """A node that does nothing, for others to wait for."""


cdef class KernelNode(GraphNode):
    """A kernel launch."""

    cdef tuple read_parameters(self):
        return read_shape(self.state, self._record)

    cdef object read_target(self):
        return read_kernel(self.state, self._record)

    @property
    def grid(self) -> tuple[int, int, int]:
        """Blocks in the grid."""
        return self.parameter(0)

    @property
    def block(self) -> tuple[int, int, int]:
        """Threads in a block."""
        return self.parameter(1)

    @property
    def shmem_size(self) -> int:
        """Bytes of dynamic shared memory for each block."""
        return self.parameter(2)

    @property
    def kernel(self) -> Kernel:
        """The kernel that runs."""
        return self.target()

    @property
    def config(self) -> LaunchConfig:
        """A new configuration with the node's grid, cluster, block, shared memory and whether it is cooperative."""
        return read_config(self.held_state(), self._record)

    def update(
        self, *, config: LaunchConfig | None = None, kernel: Kernel | None = None, args: Sequence[object] | None = None
    ) -> None:
        """Replace the parts that are given. A new `kernel` needs `args` too."""
        cdef Locked locked
        self.begin_update(locked)
        self.state.update(self._record, kernel_update(self.state, self._record, config, kernel, args))

    cdef str details(self):
        return f" kernel={self.parameter(3):#x}"


cdef class MemsetNode(GraphNode):
    """A fill."""

    cdef tuple read_parameters(self):
        return read_memset(self.state, self._record)

    cdef str details(self):
        return f" dptr={self.dptr:#x} value={self.value}"

    @property
    def dptr(self) -> int:
        """The address of the first row."""
        return self.parameter(0)

    @property
    def value(self) -> int:
        """The bits of each element."""
        return self.parameter(1)

    @property
    def element_size(self) -> int:
        """Bytes in an element: 1, 2 or 4."""
        return self.parameter(2)

    @property
    def width(self) -> int:
        """Elements in a row."""
        return self.parameter(3)

    @property
    def height(self) -> int:
        """The number of rows."""
        return self.parameter(4)

    @property
    def pitch(self) -> int:
        """Bytes from the start of one row to the next."""
        return self.parameter(5)

    def update(
        self,
        *,
        dst: Buffer | int | None = None,
        value: object = None,
        width: int | None = None,
        height: int | None = None,
        pitch: int | None = None,
        dst_owner: object = None,
    ) -> None:
        """Replace the parts that are given."""
        cdef Locked locked
        self.begin_update(locked)
        operation = memset_operation(self.state, self._record, dst, value, width, height, pitch, dst_owner)
        self.state.update(self._record, operation)


cdef class MemcpyNode(GraphNode):
    """A copy."""

    cdef tuple read_parameters(self):
        return read_memcpy(self.state, self._record)

    @property
    def dst(self) -> int:
        """The address that is written."""
        return self.parameter(0)

    @property
    def src(self) -> int:
        """The address that is read."""
        return self.parameter(1)

    @property
    def size(self) -> int:
        """Bytes copied."""
        return self.parameter(2)

    def update(
        self,
        *,
        dst: Buffer | int | None = None,
        src: Buffer | int | None = None,
        size: int | None = None,
        dst_owner: object = None,
        src_owner: object = None,
    ) -> None:
        """Replace the parts that are given."""
        cdef Locked locked
        self.begin_update(locked)
        operation = memcpy_operation(self.state, self._record, dst, src, size, dst_owner, src_owner)
        self.state.update(self._record, operation)

    cdef str details(self):
        dst, src = [f"{end:#x}({'H' if is_on_host(end) else 'D'})" for end in (self.dst, self.src)]
        return f" dst={dst} src={src} size={self.size}"


cdef class AllocNode(GraphNode):
    """An allocation, at the same address on each launch."""

    cdef tuple read_parameters(self):
        return read_alloc(self.state, self._record)

    cdef str details(self):
        return f" dptr={self.dptr:#x} size={self.bytesize}"

    @property
    def dptr(self) -> int:
        """The address."""
        return self.parameter(0)

    @property
    def bytesize(self) -> int:
        """The size in bytes."""
        return self.parameter(1)

    @property
    def device_id(self) -> int:
        """The device that holds the memory."""
        return self.parameter(2)

    @property
    def memory_type(self) -> str:
        """One of "device", "host" and "managed"."""
        return self.parameter(3)

    @property
    def peer_access(self) -> tuple[int, ...]:
        """The devices that were given access."""
        return self.parameter(4)


cdef class FreeNode(GraphNode):
    """The free of an allocation node's memory."""

    cdef tuple read_parameters(self):
        return read_free(self.state, self._record)

    cdef str details(self):
        return f" dptr={self.dptr:#x}"

    @property
    def dptr(self) -> int:
        """The address that is freed."""
        return self.parameter(0)


cdef class _EventNode(GraphNode):
    cdef object read_target(self):
        return read_event(self.state, self._record)

    @property
    def event(self) -> Event:
        """The event."""
        return wrap_event((<Event>self.target()).pin().get())

    def update(self, event: Event) -> None:
        """Use another event."""
        cdef Locked locked
        self.begin_update(locked)
        operation = event_operation(self.state, self._record, event, isinstance(self, EventWaitNode))
        self.state.update(self._record, operation)

    cdef str details(self):
        return f" event={int(self.event.handle):#x}"


cdef class EventRecordNode(_EventNode):
    """The recording of an event."""


cdef class EventWaitNode(_EventNode):
    """A wait for an event."""


cdef class HostCallbackNode(GraphNode):
    """A host function."""

    cdef object read_target(self):
        return read_callback(self.state, self._record)

    @property
    def callback(self) -> Any:  # It hides the method of this name, so a type checker refuses any closer type.
        """The Python callable, or None for a C function. To add a callback after this one, use `join().callback`."""
        target = self.target()
        return None if isinstance(target, int) else target

    def update(self, fn: Callable[..., object], *, user_data: object = None) -> None:
        """Call another function."""
        cdef Locked locked
        self.begin_update(locked)
        self.state.update(self._record, callback_operation(self.state, self._record, fn, user_data))

    cdef str details(self):
        target = self.target()
        return f" cfunc={target:#x}" if isinstance(target, int) else f" callback={getattr(target, '__name__', '?')}"


cdef class ChildGraphNode(GraphNode):
    """A whole graph as one node."""

    cdef object read_target(self):
        self.state.node_of(self._record)
        return (<GraphState>self._record.bodies[0]).definition()

    @property
    def child_graph(self) -> GraphDefinition:
        """The node's own copy of the graph, which can be edited."""
        return self.target()

    def update(self, child: GraphDefinition) -> None:
        """Hold a copy of `child` instead. The former `child_graph` and its nodes are then no longer valid."""
        cdef Locked source_lock, locked
        source = finished_state(child, "child")
        if source.tree is self.held_state().tree:
            raise ValueError("child is part of the same graph as this node: pass a separate definition.")
        source.lock(source_lock)
        self.begin_update(locked)
        self.state.update(self._record, child_operation(self.state, self._record, source))

    cdef str details(self):
        return f" child={<size_t>(<Place>self.target()).state.graph:#x}"


cdef class ConditionalNode(GraphNode):
    """A node whose bodies run according to a condition.

    Before CUDA 13.2, one that another library added is of this class itself, and its details are unknown.
    """

    _type = None

    cdef object read_target(self):
        self.state.node_of(self._record)
        return tuple([(<GraphState>body).definition() for body in self._record.bodies])

    @property
    def cond_type(self) -> GraphConditionalType | None:
        """Whether it is an if, a while or a switch."""
        return self._type

    @property
    def condition(self) -> GraphCondition | None:
        """The condition that steers it."""
        self.held_state()
        return self._record.condition

    @property
    def branches(self) -> tuple[GraphDefinition, ...]:
        """The bodies. They may hold kernels, copies, memsets, children and conditionals."""
        return self.target()

    cdef str details(self):
        return "" if self.condition is None else f" condition={self.condition.handle:#x}"


cdef class IfNode(ConditionalNode):
    """Runs its body if the condition is not zero."""

    _type = GraphConditionalType("if")

    @property
    def then(self) -> GraphDefinition:
        """The body."""
        return self.branch(0)


cdef class IfElseNode(ConditionalNode):
    """Runs one of two bodies."""

    _type = GraphConditionalType("if")

    @property
    def then(self) -> GraphDefinition:
        """What runs if the condition is not zero."""
        return self.branch(0)

    @property
    def else_(self) -> GraphDefinition:
        """What runs if the condition is zero."""
        return self.branch(1)


cdef class WhileNode(ConditionalNode):
    """Repeats its body for as long as the condition is not zero."""

    _type = GraphConditionalType("while")

    @property
    def body(self) -> GraphDefinition:
        """What repeats. One of its kernels must in the end clear the condition."""
        return self.branch(0)


cdef class SwitchNode(ConditionalNode):
    """Runs the branch that the condition indexes, if there is one."""

    _type = GraphConditionalType("switch")


cdef type node_class
for node_class in (
    AllocNode, ChildGraphNode, ConditionalNode, EmptyNode, EventRecordNode, EventWaitNode, FreeNode, GraphNode,
    HostCallbackNode, IfElseNode, IfNode, KernelNode, MemcpyNode, MemsetNode, SwitchNode, WhileNode,
):
    register_class(node_class)
