"""What all nodes share: their edges, and the methods that add a node after them."""

# The driver picks each node's class, so GraphState cannot annotate it.
# mypy: warn-return-any=False
from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, MutableSet
from typing import TYPE_CHECKING, Any, Generic, Never, TypeVar

from cuda.core._support.enums import GraphMemoryType
from cuda.core._support.lazy import bindings
from cuda.core.graph import _kernels, _operations
from cuda.core.graph._state import Place, Remembered, finished_state, public_classes

if TYPE_CHECKING:
    from cuda.bindings.driver import CUgraphNode, CUgraphNodeType

    from cuda.core._code.kernel import Kernel
    from cuda.core._execution.device import Device
    from cuda.core._execution.event import Event
    from cuda.core._launch.config import LaunchConfig
    from cuda.core._memory.buffer import Buffer
    from cuda.core.graph import _nodes
    from cuda.core.graph._definition import GraphDefinition
    from cuda.core.graph._state import GraphCondition, GraphState, NodeRecord, Operation

T = TypeVar("T")


class Kept(Remembered, Generic[T]):
    """`Remembered` as a decorator, with the function's docstring and type."""

    def __init__(self, read: Callable[[Any], T]) -> None:
        super().__init__(read)
        self.__doc__, self.fget = read.__doc__, read

    if TYPE_CHECKING:

        def __get__(self, instance: object, owner: type | None = None) -> T: ...


class _NodeAdder(Place):
    """Where a new node can start: in a definition, with nothing before it, or after a node."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        public_classes.setdefault(cls.__name__, cls)

    def _add(self, operation: Operation) -> Any:
        return self._state.add(operation, self._record)

    def launch(self, config: LaunchConfig, kernel: Kernel, *args: object) -> _nodes.KernelNode:
        """Add a kernel, with the arguments and checks of `cuda.core.launch`. For no elements, the node is empty."""
        return self._state.add(_kernels.kernel_operation(self._state, None, config, kernel, args), self._record)

    def join(self, *nodes: GraphNode) -> _nodes.EmptyNode:
        """Add an empty node that also waits for all of `nodes`."""
        others = tuple(dict.fromkeys(map(record_of, nodes)))
        return self._state.add(_operations.empty_operation(self._state), self._record, others)

    def memset(
        self, dst: Buffer | int, value: object, width: int, height: int = 1, pitch: int = 0, *, dst_owner: object = None
    ) -> _nodes.MemsetNode:
        """Add a fill of `height` rows of `width` elements, whose starts are `pitch` bytes apart.

        `value` is a byte as an int, or an element of 1, 2 or 4 bytes such as `np.float32(1)`. The graph keeps a
        Buffer, and for a raw address it keeps `dst_owner`.
        """
        return self._add(_operations.memset_operation(self._state, None, dst, value, width, height, pitch, dst_owner))

    def memcpy(
        self, dst: Buffer | int, src: Buffer | int, size: int, *, dst_owner: object = None, src_owner: object = None
    ) -> _nodes.MemcpyNode:
        """Add a copy of `size` bytes. The graph keeps a Buffer, and for a raw address it keeps the owner given."""
        return self._add(_operations.memcpy_operation(self._state, None, dst, src, size, dst_owner, src_owner))

    def allocate(
        self,
        size: int,
        *,
        device: Device | int | None = None,
        memory_type: GraphMemoryType = GraphMemoryType.DEVICE,
        peer_access: list[Device | int] | None = None,
    ) -> _nodes.AllocNode:
        """Add an allocation of `size` bytes on `device`, or the current one. Later nodes use its `dptr`.

        The devices in `peer_access` can read and write it too. A graph that allocates cannot lose nodes or edges, be
        embedded, or have two executables at once.
        """
        return self._add(_operations.alloc_operation(self._state, size, device, memory_type, peer_access))

    def deallocate(self, dptr: int) -> _nodes.FreeNode:
        """Add the free of what an allocation node made."""
        return self._add(_operations.free_operation(self._state, dptr))

    def embed(self, child: GraphDefinition) -> _nodes.ChildGraphNode:
        """Add a copy of `child` as one node. It cannot hold allocations, frees or conditionals."""
        source = finished_state(child, "child")
        with source.lock:
            return self._add(_operations.child_operation(self._state, None, source))

    def record(self, event: Event) -> _nodes.EventRecordNode:
        """Add the recording of `event`."""
        return self._add(_operations.event_operation(self._state, None, event, False))

    def wait(self, event: Event) -> _nodes.EventWaitNode:
        """Add a wait for `event`."""
        return self._add(_operations.event_operation(self._state, None, event, True))

    def callback(self, fn: Callable[..., object], *, user_data: object = None) -> _nodes.HostCallbackNode:
        """Add a host function, as `host_launch` takes it."""
        return self._add(_operations.callback_operation(self._state, None, fn, user_data))

    def if_then(self, condition: GraphCondition) -> _nodes.IfNode:
        """Add a node whose `then` graph runs if the condition is not zero."""
        return self._add(_operations.conditional_operation(self._state, condition, "if", 1))

    def if_else(self, condition: GraphCondition) -> _nodes.IfElseNode:
        """Add a node that runs `then` if the condition is not zero, and otherwise `else_`. It needs CUDA 12.8."""
        return self._add(_operations.conditional_operation(self._state, condition, "if", 2))

    def while_loop(self, condition: GraphCondition) -> _nodes.WhileNode:
        """Add a node whose `body` repeats for as long as the condition is not zero."""
        return self._add(_operations.conditional_operation(self._state, condition, "while", 1))

    def switch(self, condition: GraphCondition, count: int) -> _nodes.SwitchNode:
        """Add a node that runs the one of its `count` branches that the condition indexes. It needs CUDA 12.8."""
        return self._add(_operations.conditional_operation(self._state, condition, "switch", count))

    def __reduce__(self) -> Never:
        raise TypeError(f"A {type(self).__name__} belongs to its process, and cannot be pickled or copied.")


class GraphNode(_NodeAdder):
    """One node of a definition. Its methods add nodes that wait for it."""

    _shown = ""  # The template for what `repr` shows beside the handle.
    _last_parameters: dict[str, Any] | None = None

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise RuntimeError(f"{type(self).__name__} objects are not constructed directly: add one to a GraphDefinition.")

    def destroy(self) -> None:
        """Remove the node and its edges from the graph. Doing so again does nothing."""
        with self._state.lock:
            if self.is_valid:
                parameters = self._parameters()
                self._state.destroy(self._record)
                self._last_parameters = parameters

    @staticmethod
    def _read(state: GraphState, record: NodeRecord) -> dict[str, Any]:
        return {}

    def _parameters(self) -> dict[str, Any]:
        """The node's parameters from the driver or, once it is destroyed, as they were at that time."""
        return self._last_parameters or self._read(self._state, self._record)

    @property
    def pred(self) -> AdjacencySet:
        """The nodes that this one waits for, as a set that can be edited or assigned to."""
        return AdjacencySet(self, False)

    @pred.setter
    def pred(self, nodes: Iterable[GraphNode] | GraphNode) -> None:
        self.pred._assign(nodes)

    @property
    def succ(self) -> AdjacencySet:
        """The nodes that wait for this one, as a set that can be edited or assigned to."""
        return AdjacencySet(self, True)

    @succ.setter
    def succ(self, nodes: Iterable[GraphNode] | GraphNode) -> None:
        self.succ._assign(nodes)

    @Kept
    def graph(self) -> GraphDefinition:
        """The definition that holds the node."""
        return self._state.definition()

    @property
    def type(self) -> CUgraphNodeType | None:
        """The driver's name for this kind of node, or None once it is destroyed."""
        return bindings.CUgraphNodeType(self._record.type) if self.is_valid else None

    @property
    def handle(self) -> CUgraphNode | None:
        """The driver's handle, or None once the node is destroyed."""
        return self._state.expose_node(self._record) if self.is_valid else None

    @property
    def local_id(self) -> int:
        """The node's number within its graph. It needs CUDA 13.1."""
        return self._state.node_ids(self._record)[0]

    @property
    def tools_id(self) -> int:
        """The number by which profilers know the node. It needs CUDA 13.1."""
        return self._state.node_ids(self._record)[1]

    def _details(self) -> str:
        return self._shown.format(self)

    def __repr__(self) -> str:
        details = self._details() if self._last_parameters or self.is_valid else ""
        return f"<{type(self).__name__} handle={self._record.address:#x}{details}>"


class AdjacencySet(MutableSet[GraphNode]):
    """The live edges on one side of a node. Changing the set changes the graph."""

    __slots__ = ("_is_forward", "_record", "_state")

    def __init__(self, node: GraphNode, is_forward: bool) -> None:
        self._state, self._record, self._is_forward = node._state, node._record, is_forward

    @classmethod
    def _from_iterable(cls, nodes: Iterable[Any]) -> set[Any]:
        return set(nodes)

    def _records(self) -> list[NodeRecord]:
        return self._state.neighbours(self._record, self._is_forward)

    def __contains__(self, x: object) -> bool:
        return isinstance(x, GraphNode) and self._state.has_edge(self._record, record_of(x), self._is_forward)

    def __iter__(self) -> Iterator[GraphNode]:
        with self._state.lock:
            return iter([self._state.wrap(record) for record in self._records()])

    def __len__(self) -> int:
        return self._state.count_edges(self._record, self._is_forward)

    def add(self, value: GraphNode) -> None:
        """Add an edge to or from `value`, unless there is one."""
        self._state.set_edge(self._record, record_of(value), self._is_forward, True)

    def discard(self, value: object) -> None:
        """Remove the edge to or from `value`, if there is one."""
        if isinstance(value, GraphNode) and value._state is self._state and value.is_valid:
            self._state.set_edge(self._record, value._record, self._is_forward, False)

    def update(self, *others: Iterable[GraphNode] | GraphNode) -> None:
        """Add an edge for each node in each of `others`."""
        for record in self._checked(*others):
            self._state.set_edge(self._record, record, self._is_forward, True)

    def clear(self) -> None:
        """Remove all the edges."""
        self._assign(())

    def _checked(self, *groups: Iterable[GraphNode] | GraphNode) -> dict[NodeRecord, None]:
        # All the nodes are checked before any edge changes.
        unique = {record_of(n): None for group in groups for n in ([group] if isinstance(group, GraphNode) else group)}
        for record in unique:
            self._state.require(record)
        return unique

    def _assign(self, nodes: Iterable[GraphNode] | GraphNode) -> None:
        with self._state.lock:
            wanted = self._checked(nodes)
            for record in self._records():
                if record not in wanted:
                    self._state.set_edge(self._record, record, self._is_forward, False)
            for record in wanted:
                self._state.set_edge(self._record, record, self._is_forward, True)

    def __repr__(self) -> str:
        return "{" + ", ".join(map(repr, self)) + "}"


def record_of(node: object) -> NodeRecord:
    if not isinstance(node, GraphNode):
        raise TypeError(f"Expected a GraphNode, not {type(node).__name__}")
    record: NodeRecord = node._state and node._record  # Reading the state refuses a node that was never initialised.
    return record
