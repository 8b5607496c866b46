"""The nodes of an executable graph. An `update` replaces all of a node's parameters, for later launches only."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from cuda.core.graph import _kernels, _operations
from cuda.core.graph._executable import NODE_CLASSES, ExecutableGraphNode, SwitchableNode
from cuda.core.graph._state import finished_state

if TYPE_CHECKING:
    from cuda.core._code.kernel import Kernel
    from cuda.core._execution.event import Event
    from cuda.core._launch.config import LaunchConfig
    from cuda.core._memory.buffer import Buffer
    from cuda.core.graph._definition import GraphDefinition


class ExecutableKernelNode(SwitchableNode):
    """A kernel launch in an executable graph."""

    def update(self, *, config: LaunchConfig, kernel: Kernel, args: Sequence[object]) -> None:
        """Replace the launch. Its cluster size, and whether it is cooperative, must stay as they are."""
        self._update(_kernels.executable_kernel_operation, config, kernel, tuple(args))


class ExecutableMemsetNode(SwitchableNode):
    """A fill in an executable graph."""

    def update(self, *, dst: Buffer | int, value: object, width: int, height: int = 1, pitch: int = 0) -> None:
        """Replace the fill. If it has several rows, only `dst` and `value` may change."""
        self._update(_operations.memset_operation, dst, value, width, height, pitch)


class ExecutableMemcpyNode(SwitchableNode):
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


NODE_CLASSES.update(
    KernelNode=ExecutableKernelNode,
    MemsetNode=ExecutableMemsetNode,
    MemcpyNode=ExecutableMemcpyNode,
    HostCallbackNode=ExecutableHostCallbackNode,
    EventRecordNode=ExecutableEventRecordNode,
    EventWaitNode=ExecutableEventWaitNode,
    ChildGraphNode=ExecutableChildGraphNode,
)
