"""The kinds of node. An `update` changes the definition only: `Graph.update` carries it to an executable."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, ClassVar, TypeVar

from cuda.core._support.enums import GraphConditionalType
from cuda.core.graph import _kernels, _operations
from cuda.core.graph._node_base import GraphNode, Kept
from cuda.core.graph._state import finished_state

if TYPE_CHECKING:
    from cuda.core._code.kernel import Kernel
    from cuda.core._execution.event import Event
    from cuda.core._launch.config import LaunchConfig
    from cuda.core._memory.buffer import Buffer
    from cuda.core.graph._definition import GraphDefinition
    from cuda.core.graph._state import GraphCondition, Operation

T = TypeVar("T")


class Field(Kept[T]):
    """One of the parameters that the node's `_read` gets from the driver."""

    def __init__(self, doc: str) -> None:
        super().__init__(lambda node: node._parameters()[self._name])
        self.__doc__ = doc

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name


def _update(node: GraphNode, make: Callable[..., Operation], *values: object) -> None:
    with node._state.lock:
        node._state.require(node._record)
        node._state.update(node._record, make(node._state, node._record, *values))


class EmptyNode(GraphNode):
    """A node that does nothing, for others to wait for."""


class KernelNode(GraphNode):
    """A kernel launch."""

    _read = staticmethod(_kernels.read_shape)
    grid = Field[tuple[int, int, int]]("Blocks in the grid.")
    block = Field[tuple[int, int, int]]("Threads in a block.")
    shmem_size = Field[int]("Bytes of dynamic shared memory for each block.")

    @Kept
    def kernel(self) -> Kernel:
        """The kernel that runs."""
        return _kernels.read_kernel(self._state, self._record)

    @property
    def config(self) -> LaunchConfig:
        """A new configuration with the node's grid, cluster, block, shared memory and whether it is cooperative."""
        return _kernels.read_config(self._state, self._record)

    def update(
        self, *, config: LaunchConfig | None = None, kernel: Kernel | None = None, args: Sequence[object] | None = None
    ) -> None:
        """Replace the parts that are given. A new `kernel` needs `args` too."""
        _update(self, _kernels.kernel_update, config, kernel, args)

    def _details(self) -> str:
        return f" kernel={self._parameters()['kernel']:#x}"


class MemsetNode(GraphNode):
    """A fill."""

    _read = staticmethod(_operations.read_memset)
    _shown = " dptr={0.dptr:#x} value={0.value}"
    dptr = Field[int]("The address of the first row.")
    value = Field[int]("The bits of each element.")
    element_size = Field[int]("Bytes in an element: 1, 2 or 4.")
    width = Field[int]("Elements in a row.")
    height = Field[int]("The number of rows.")
    pitch = Field[int]("Bytes from the start of one row to the next.")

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
        _update(self, _operations.memset_operation, dst, value, width, height, pitch, dst_owner)


class MemcpyNode(GraphNode):
    """A copy."""

    _read = staticmethod(_operations.read_memcpy)
    dst = Field[int]("The address that is written.")
    src = Field[int]("The address that is read.")
    size = Field[int]("Bytes copied.")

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
        _update(self, _operations.memcpy_operation, dst, src, size, dst_owner, src_owner)

    def _details(self) -> str:
        dst, src = (f"{end:#x}({'H' if _operations.is_on_host(end) else 'D'})" for end in (self.dst, self.src))
        return f" dst={dst} src={src} size={self.size}"


class AllocNode(GraphNode):
    """An allocation, at the same address on each launch."""

    _read = staticmethod(_operations.read_alloc)
    _shown = " dptr={0.dptr:#x} size={0.bytesize}"
    dptr = Field[int]("The address.")
    bytesize = Field[int]("The size in bytes.")
    device_id = Field[int]("The device that holds the memory.")
    memory_type = Field[str]('One of "device", "host" and "managed".')
    peer_access = Field[tuple[int, ...]]("The devices that were given access.")


class FreeNode(GraphNode):
    """The free of an allocation node's memory."""

    _read = staticmethod(_operations.read_free)
    _shown = " dptr={0.dptr:#x}"
    dptr = Field[int]("The address that is freed.")


class _EventNode(GraphNode):
    @property
    def event(self) -> Event:
        """The event."""
        return _operations.read_event(self._state, self._record)

    def update(self, event: Event) -> None:
        """Use another event."""
        _update(self, _operations.event_operation, event, isinstance(self, EventWaitNode))

    def _details(self) -> str:
        return f" event={int(self.event.handle):#x}"


class EventRecordNode(_EventNode):
    """The recording of an event."""


class EventWaitNode(_EventNode):
    """A wait for an event."""


class HostCallbackNode(GraphNode):
    """A host function."""

    @Kept
    def callback(self) -> Callable[[], object] | None:  # type: ignore[override]
        """The Python callable, or None for a C function. To add a callback after this one, use `join().callback`."""
        target = _operations.read_callback(self._state, self._record)
        return None if isinstance(target, int) else target

    def update(self, fn: Callable[..., object], *, user_data: object = None) -> None:
        """Call another function."""
        _update(self, _operations.callback_operation, fn, user_data)

    def _details(self) -> str:
        target = _operations.read_callback(self._state, self._record)
        return f" cfunc={target:#x}" if isinstance(target, int) else f" callback={getattr(target, '__name__', '?')}"


class ChildGraphNode(GraphNode):
    """A whole graph as one node."""

    @Kept
    def child_graph(self) -> GraphDefinition:
        """The node's own copy of the graph, which can be edited."""
        self._state.require(self._record)
        child: GraphDefinition = self._record.bodies[0].definition()
        return child

    def update(self, child: GraphDefinition) -> None:
        """Hold a copy of `child` instead. The former `child_graph` and its nodes are then no longer valid."""
        source = finished_state(child, "child")
        if source.lock is self._state.lock:
            raise ValueError("child is part of the same graph as this node: pass a separate definition.")
        with source.lock:
            _update(self, _operations.child_operation, source)

    def _details(self) -> str:
        return f" child={self._record.bodies[0].address:#x}"


class ConditionalNode(GraphNode):
    """A node whose bodies run according to a condition.

    Before CUDA 13.2, one that another library added is of this class itself, and its details are unknown.
    """

    _type: ClassVar[GraphConditionalType | None] = None

    @property
    def cond_type(self) -> GraphConditionalType | None:
        """Whether it is an if, a while or a switch."""
        return self._type

    @Kept
    def condition(self) -> GraphCondition | None:
        """The condition that steers it."""
        condition: GraphCondition | None = self._record.condition
        return condition

    @Kept
    def branches(self) -> tuple[GraphDefinition, ...]:
        """The bodies. They may hold kernels, copies, memsets, children and conditionals."""
        self._state.require(self._record)
        return tuple(body.definition() for body in self._record.bodies)

    def _details(self) -> str:
        return "" if self.condition is None else f" condition={self.condition.handle:#x}"


class IfNode(ConditionalNode):
    """Runs its body if the condition is not zero."""

    _type = GraphConditionalType.IF

    @Kept
    def then(self) -> GraphDefinition:
        """The body."""
        return self.branches[0]


class IfElseNode(ConditionalNode):
    """Runs one of two bodies."""

    _type = GraphConditionalType.IF

    @Kept
    def then(self) -> GraphDefinition:
        """What runs if the condition is not zero."""
        return self.branches[0]

    @Kept
    def else_(self) -> GraphDefinition:
        """What runs if the condition is zero."""
        return self.branches[1]


class WhileNode(ConditionalNode):
    """Repeats its body for as long as the condition is not zero."""

    _type = GraphConditionalType.WHILE

    @Kept
    def body(self) -> GraphDefinition:
        """What repeats. One of its kernels must in the end clear the condition."""
        return self.branches[0]


class SwitchNode(ConditionalNode):
    """Runs the branch that the condition indexes, if there is one."""

    _type = GraphConditionalType.SWITCH
