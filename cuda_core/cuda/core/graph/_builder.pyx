"""Building a graph by capturing a stream."""

cimport cython
from libcpp.vector cimport vector

cimport cuda_h as cu
from cuda_h cimport driver

from cuda.core._driver.runtime cimport check, driver_error
from cuda.core._execution.stream cimport Stream, StreamHolder, bound_stream, new_stream
from cuda.core._lifetime.handles cimport ContextScope, EventRef, Ref, Slot, StreamRef, drain_all, may_call_driver
from cuda.core.graph._operations cimport child_operation, conditional_operation
from cuda.core.graph._state cimport MAX_BRANCHES, GraphState, NodeRecord, Operation, finished_state, root_state
from cuda.core.graph.boxes cimport Capture, CaptureState, Locked

from cuda.core._driver.errors import CUDAError
from cuda.core._execution.callbacks import host_launch
from cuda.core._support import upward
from cuda.core.graph import _definition  # no-cython-lint: it registers GraphDefinition
from cuda.core.graph._executable import instantiate

cdef dict MODES = {
    "global": cu.CU_STREAM_CAPTURE_MODE_GLOBAL,
    "thread_local": cu.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
    "relaxed": cu.CU_STREAM_CAPTURE_MODE_RELAXED,
}
cdef str UNFINISHED = (
    "GraphBuilder has not finished building: use it after `with builder.begin_building():`, or after end_building()."
)

cdef enum Role:
    PRIMARY
    BODY
    FORK


cdef class GraphBuilder(StreamHolder):
    """Records the work given to its stream as a graph, instead of running it. It can be passed as a stream.

    The graph keeps the buffers, arrays, kernels and callbacks that `cuda.core` calls give it.

    `with builder.begin_building():` ends the capture after the block, and abandons it on an exception. A `with` block
    that starts while the builder is not building closes it afterwards.

    Example:
        >>> buffer = device.allocate(2, stream=stream)
        >>> with device.create_graph_builder().begin_building() as builder:
        ...     buffer.fill(7, stream=builder)
        >>> builder.complete().launch(stream)
        >>> list(buffer.copy_to(bytearray(2), stream=stream))
        [7, 7]
    """

    cdef Stream own_stream  # None once closed.
    cdef Role role
    cdef Slot[Capture] capture  # A fork shares its origin's.
    cdef GraphState state
    cdef object definition  # Once `graph_definition` has been read.
    cdef list blocks  # For each open `with` block, whether it ends the capture.
    cdef object __weakref__

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise NotImplementedError(
            "GraphBuilder objects are not constructed directly: use create_graph_builder() of a Device or a Stream."
        )

    @cython.final
    cdef Stream held_stream(self):
        with cython.critical_section(self):
            if self.own_stream is not None:
                return self.own_stream
        raise RuntimeError(
            "This GraphBuilder has been closed, and cannot be used any more. `with builder:` closes it; "
            "to capture, write `with builder.begin_building():`."
        )

    cdef GraphState held_state(self):
        """None until a capture begins. Keep the result, as another thread may close the builder."""
        with cython.critical_section(self):
            state = self.state
        self.held_stream()
        return state

    cdef Ref[Capture] building(self, str method) except *:
        self.held_stream()
        cdef Ref[Capture] capture = self.capture.pin()
        if capture.get() == NULL or not capture.get().is_open.load():
            why = "has not begun: call begin_building() first" if capture.get() == NULL else "has ended"
            raise RuntimeError(f"GraphBuilder.{method} works only while building, which {why}.")
        return capture

    cdef bint is_open(self) except -1:
        self.held_stream()
        cdef Ref[Capture] capture = self.capture.pin()
        return capture.get() != NULL and capture.get().is_open.load()

    cdef GraphState built(self):
        state = self.held_state()
        cdef Ref[Capture] capture = self.capture.pin()
        if self.role == FORK:
            raise RuntimeError("A builder from split() has no graph of its own: use the builder that it came from.")
        if state is None or (capture.get() != NULL and capture.get().is_open.load()):
            raise RuntimeError(f"This {UNFINISHED}")
        state.pin()
        return state

    def _finished_state(self) -> GraphState:
        if self.held_state() is None or self.is_open():
            raise ValueError(f"That {UNFINISHED}")
        return self.built()

    def begin_building(self, mode: str = "relaxed") -> GraphBuilder:
        """Start to capture, and return this builder.

        Args:
            mode: Which threads may not make calls that are unsafe during a capture, such as `cudaMalloc`: all of them
                ("global"), this one ("thread_local") or none ("relaxed"). The first two must end on this thread.
        """
        cdef StreamRef stream = bound_stream(self.held_stream(), "begin_building")
        cdef Ref[Capture] capture
        cdef Locked locked
        state = self.held_state()
        if not self.capture.empty():
            raise RuntimeError("This GraphBuilder has begun before. A builder captures once: create another.")
        if mode not in MODES:
            raise ValueError(f"mode must be 'global', 'thread_local' or 'relaxed', not {mode!r}")
        if stream.get().is_capturing():
            raise RuntimeError("This builder's stream is capturing another graph: end that first.")
        capture.reset(new Capture(stream, MODES[mode]))
        if self.role == BODY:
            state.lock(locked)
            check(capture.get().begin(state.tree.box.get(), state.pin()), "begin_building")
            locked.unlock()
        else:
            check(capture.get().begin(NULL, NULL), "begin_building")
            state = root_state(capture.get().graph.get(), stream.get().context)
        state.hold(capture.get().uses.get())
        with cython.critical_section(self):
            self.held_stream()
            self.state = state
            self.capture.reset(capture.get())
        return self

    def end_building(self) -> GraphBuilder:
        """End the capture, and return this builder.

        Raises:
            CUDAError: The capture was invalidated, or a split was not joined. There is then no graph.
        """
        self.building("end_building")
        if self.role == FORK:
            raise RuntimeError("A builder from split() does not end: pass it to GraphBuilder.join().")
        self.end(False, True)
        return self

    cdef int end(self, bint abandon, bint is_checked) except -1:
        cdef Locked locked
        cdef Ref[Capture] capture = self.capture.pin()
        with cython.critical_section(self):
            state = self.state
        if capture.get() == NULL or state is None or self.role == FORK or not capture.get().is_open.load():
            return 0
        if not capture.get().can_end_here():
            raise CUDAError(
                "Only the thread that began this capture can end it (CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD).",
                <int>cu.CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD,
            )
        state.lock(locked)
        status = capture.get().end(abandon)
        locked.unlock()
        drain_all()
        if status == cu.CUDA_SUCCESS or not is_checked:
            return 0
        error = driver_error(status, "Ending the capture")
        if status == cu.CUDA_ERROR_STREAM_CAPTURE_UNJOINED:
            error.add_note("Work on a builder from split() was not joined: call GraphBuilder.join() before ending.")
        elif capture.get().graph.get().has_lost_streams.load():
            error.add_note(
                "The capture of a conditional's body failed too. Ending every capture would crash the driver, so one "
                "stays open, and the device can no longer be synchronised as a whole."
            )
        raise error

    def complete(self, options: GraphCompleteOptions | None = None) -> Graph:
        """Make an executable graph of what was captured.

        Raises:
            RuntimeError: The capture has not ended, or the driver finds that the graph cannot be run.
        """
        return instantiate(self.built(), options)

    def close(self) -> None:
        """Let go of the builder, ending any capture. Graphs and definitions that came from it stay usable."""
        try:
            if may_call_driver():
                self.end(False, True)
        finally:
            with cython.critical_section(self):
                self.own_stream = self.state = self.definition = None
            self.capture.reset()

    def __enter__(self) -> Self:
        self.blocks.append(self.is_open() and self.role != FORK)
        return self

    def __exit__(self, exc_type: object, exc_val: object, exc_tb: object) -> None:
        ends_capture = self.blocks.pop()
        if (ends_capture or exc_type is not None) and may_call_driver():
            self.end(exc_type is not None, exc_type is None)
        if not ends_capture:
            self.close()

    def split(self, count: int) -> tuple[GraphBuilder, ...]:
        """This builder and `count - 1` new ones, whose work may run side by side after the work so far."""
        cdef GraphBuilder fork
        cdef EventRef event
        if not 2 <= count <= MAX_BRANCHES:
            raise ValueError(f"A split makes from 2 to {MAX_BRANCHES} builders, not {count}.")
        cdef Ref[Capture] capture = self.building("split")
        cdef StreamRef origin = bound_stream(self, "split")
        builders = [self]
        check(origin.get().record(event), "split")
        for _ in range(count - 1):
            fork = new_builder(new_stream(origin.get().context, None), FORK, self.held_state())
            check(fork.own_stream.pin().get().wait(event.get()[0]), "split")
            fork.capture.reset(capture.get())
            capture.get().add_fork(fork.own_stream.pin())
            builders.append(fork)
        return tuple(builders)

    @staticmethod
    def join(*graph_builders: GraphBuilder) -> GraphBuilder:
        """One builder whose work comes after that of all these. The others are closed.

        It is the builder that began the capture if that is among them, and otherwise the first.
        """
        cdef GraphBuilder builder, target
        cdef StreamRef joined, other
        if not all([isinstance(given, GraphBuilder) for given in graph_builders]):
            raise TypeError("GraphBuilder.join takes only GraphBuilder objects.")
        if len(graph_builders) < 2:
            raise ValueError(f"GraphBuilder.join takes at least 2 builders, not {len(graph_builders)}.")
        target = min(graph_builders, key=lambda given: given.is_join_required)
        cdef Ref[Capture] capture = target.building("join")
        for builder in graph_builders:
            if builder.building("join").get() != capture.get():
                raise ValueError("Only builders that were split from the same builder can be joined.")
        joined = bound_stream(target, "join")
        for builder in dict.fromkeys(graph_builders):
            if builder is not target:
                other = bound_stream(builder, "join")
                check(joined.get().wait(other.get()[0]), "join")
                capture.get().remove_fork(other)
                builder.close()
        return target

    def create_condition(self, default_value: int | None = None) -> GraphCondition:
        """A condition for one conditional node. With `default_value`, each launch starts by setting it to that."""
        self.building("create_condition")
        return self.held_state().create_condition(default_value)

    def if_then(self, condition: GraphCondition) -> GraphBuilder:
        """A builder for work that runs if the condition is not zero."""
        return self.branch("if_then", condition, "if", 1)[0]

    def if_else(self, condition: GraphCondition) -> tuple[GraphBuilder, GraphBuilder]:
        """Builders for work that runs if the condition is not zero, and if it is. It needs CUDA 12.8."""
        return self.branch("if_else", condition, "if", 2)

    def switch(self, condition: GraphCondition, count: int) -> tuple[GraphBuilder, ...]:
        """`count` builders. The one that the condition indexes runs, if there is one. It needs CUDA 12.8."""
        return self.branch("switch", condition, "switch", count)

    def while_loop(self, condition: GraphCondition) -> GraphBuilder:
        """A builder for work that repeats for as long as the condition is not zero."""
        return self.branch("while_loop", condition, "while", 1)[0]

    cdef tuple branch(self, str method, object condition, str kind, object count):
        self.building(method)
        record = self.append(conditional_operation(self.held_state(), condition, kind, count))
        return tuple([new_builder(new_stream(record.context, None), BODY, body) for body in record.bodies])

    def embed(self, child: GraphBuilder | GraphDefinition) -> None:
        """Add a copy of a finished graph as one step of this one."""
        cdef Locked locked
        cdef GraphState source = finished_state(child, "child")
        if not self.is_open():
            raise ValueError("GraphBuilder.embed works only while building: call begin_building() first.")
        source.lock(locked)
        self.append(child_operation(self.held_state(), None, source))

    cdef NodeRecord append(self, Operation operation):
        """Add a node as if it had been captured."""
        cdef Locked locked
        cdef StreamRef stream = bound_stream(self, "Adding a node")
        cdef CaptureState capture
        cdef ContextScope scope
        cdef vector[cu.CUgraphNode] after
        cdef unsigned flags = cu.CU_STREAM_SET_CAPTURE_DEPENDENCIES
        state = self.held_state()
        check(scope.enter(stream.get().context), "Adding a node")
        state.lock(locked)
        check(capture.read(stream.get()[0]), "Adding a node")
        after.assign(capture.tips, capture.tips + capture.count)
        record = state.insert(operation, after.data(), after.size())
        check(
            driver.cuStreamUpdateCaptureDependencies(stream.get().handle, &record.node, NULL, 1, flags),
            "Adding a node",
        )
        return record

    def callback(self, fn: Callable[..., object], *, user_data: int | BufferLike | None = None) -> None:
        """Add a host function, as `host_launch` takes it, to run at this point of each launch."""
        self.building("callback")
        state = self.held_state()
        if state.graph != state.tree.box.get().handle:  # The driver's refusal could invalidate the capture.
            raise RuntimeError("The body of a conditional runs on the device, so it cannot hold a host callback.")
        host_launch(self.held_stream(), fn, user_data=user_data)

    def debug_dot_print(self, path: str, options: GraphDebugPrintOptions | None = None) -> None:
        """Write the finished graph to a Graphviz file."""
        self.built().print_dot(path, options)

    def _repr_svg_(self) -> str | None:
        return upward.pictures.graph_picture(self)

    def __cuda_stream__(self) -> tuple[int, int]:
        return self.held_stream().__cuda_stream__()

    @property
    def stream(self) -> Stream:
        """The stream that is captured. Other libraries' work on it is captured too."""
        return self.held_stream()

    @property
    def graph_definition(self) -> GraphDefinition:
        """The graph itself, to inspect or extend. A conditional's body has one before it begins, too."""
        state = self.built()
        with cython.critical_section(self):
            if self.definition is not None:
                return self.definition
        definition = state.definition()
        with cython.critical_section(self):
            self.held_stream()
            self.definition = definition
        return definition

    @property
    def is_building(self) -> bool:
        """Whether the capture has begun and not ended."""
        return self.is_open()

    @property
    def is_join_required(self) -> bool:
        """Whether this builder came from `split`, and so must be joined."""
        return self.role == FORK

    @property
    def is_closed(self) -> bool:
        """Whether the builder has been closed or joined into another."""
        return self.own_stream is None


cdef GraphBuilder new_builder(Stream stream, Role role, GraphState state):
    cdef GraphBuilder builder = GraphBuilder.__new__(GraphBuilder)
    builder.own_stream, builder.role, builder.state = stream, role, state
    builder.blocks = []
    return builder


def builder_on(Stream stream) -> GraphBuilder:
    return new_builder(stream, PRIMARY, None)
