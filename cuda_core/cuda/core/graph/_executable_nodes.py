"""The nodes of an executable graph. An `update` replaces all of a node's parameters, for later launches only."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from cuda.core.graph import _kernels, _operations
from cuda.core.graph._state import finished_state

if TYPE_CHECKING:
    from cuda.core._code.kernel import Kernel
    from cuda.core._execution.event import Event
    from cuda.core._launch.config import LaunchConfig
    from cuda.core._memory.buffer import Buffer
    from cuda.core.graph._definition import GraphDefinition
    from cuda.core.graph._executable import Graph
    from cuda.core.graph._state import GraphState, NodeRecord, Operation


class ExecutableGraphNode:
    """An executable graph's own copy of a node, from `graph[node]`."""

    __slots__ = ("__weakref__", "_graph", "_record", "_state")
    _graph: Graph
    _state: GraphState
    _record: NodeRecord

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise RuntimeError(f"{type(self).__name__} objects are not constructed directly: use graph[node].")

    def _update(self, make: Callable[..., Operation], *values: object) -> None:
        self._graph._update_node(self._state, self._record, make(self._state, self._record, *values))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} graph={self._graph._address():#x} node={self._record.address:#x}>"


class _Switchable(ExecutableGraphNode):
    def enable(self) -> None:
        """Let the node run again."""
        self._graph._enable_node(self._state, self._record, True)

    def disable(self) -> None:
        """Make later launches skip the node. Its edges still order the others."""
        self._graph._enable_node(self._state, self._record, False)

    @property
    def is_enabled(self) -> bool:
        """Whether launches run the node."""
        return self._graph._node_is_enabled(self._state, self._record)


class ExecutableKernelNode(_Switchable):
    """A kernel launch in an executable graph."""

    def update(self, *, config: LaunchConfig, kernel: Kernel, args: Sequence[object]) -> None:
        """Replace the launch. Its cluster size, and whether it is cooperative, must stay as they are."""
        operation = _kernels.kernel_operation(self._state, self._record, config, kernel, tuple(args))
        _kernels.check_same_attributes(self._state, self._record, config)
        self._graph._update_node(self._state, self._record, operation)


class ExecutableMemsetNode(_Switchable):
    """A fill in an executable graph."""

    def update(self, *, dst: Buffer | int, value: object, width: int, height: int = 1, pitch: int = 0) -> None:
        """Replace the fill. If it has several rows, only `dst` and `value` may change."""
        self._update(_operations.memset_operation, dst, value, width, height, pitch)


class ExecutableMemcpyNode(_Switchable):
    """A copy in an executable graph."""

    def update(self, *, dst: Buffer | int, src: Buffer | int, size: int) -> None:
        """Replace the copy. Each end must stay on its device, or on the host."""
        self._update(_operations.memcpy_operation, dst, src, size)


class ExecutableHostCallbackNode(ExecutableGraphNode):
    """A host function in an executable graph."""

    def update(self, fn: Callable[..., object], *, user_data: object = None) -> None:
        """Call another function."""
        self._update(_operations.callback_operation, fn, user_data)


class ExecutableEventRecordNode(ExecutableGraphNode):
    """The recording of an event in an executable graph."""

    def update(self, event: Event) -> None:
        """Record another event."""
        self._update(_operations.event_operation, event, False)


class ExecutableEventWaitNode(ExecutableGraphNode):
    """A wait for an event in an executable graph."""

    def update(self, event: Event) -> None:
        """Wait for another event."""
        self._update(_operations.event_operation, event, True)


class ExecutableChildGraphNode(ExecutableGraphNode):
    """A child graph in an executable graph."""

    def update(self, child: GraphDefinition) -> None:
        """Take the parameters of `child`, which must have the same nodes and edges."""
        source = finished_state(child, "child")
        with source.lock:
            self._update(_operations.child_operation, source)


# By the kind of the definition's node.
CLASSES = {
    cls.__name__.removeprefix("Executable"): cls
    for cls in (*ExecutableGraphNode.__subclasses__(), *_Switchable.__subclasses__())
}
