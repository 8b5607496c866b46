"""Executable graphs."""

cimport cython
from cpython.dict cimport PyDict_Values
from cpython.object cimport PyObject
from libc.string cimport memset

cimport cuda_h as cu
from cuda_h cimport driver

from cuda.core._arrays.array cimport CapturedArray
from cuda.core._driver.runtime cimport binding, check, driver_error, require_driver
from cuda.core._execution.context cimport any_context
from cuda.core._execution.handle cimport Handle
from cuda.core._execution.stream cimport begin_on
from cuda.core._launch.arguments cimport register_packer
from cuda.core._launch.packer cimport Argument, Packer, pack_address
from cuda.core._lifetime.handles cimport (
    ContextRef, ContextScope, PythonBox, Ref, RelaxedCapture, Slot, Submission, drain, drain_all, join_graph,
)
from cuda.core._lifetime.queueing cimport handle_of
from cuda.core._lifetime.waiting cimport check_for_fault
from cuda.core.graph._kernels cimport executable_kernel_operation
from cuda.core.graph._operations cimport (
    callback_operation, child_operation, executable_event_operation, memcpy_operation, memset_operation,
)
from cuda.core.graph._state cimport BoxHolder, GraphState, KernelUses, NodeRecord, Operation, Place, finished_state
from cuda.core.graph.boxes cimport ExecBox, Locked, have_same_items

import weakref

from cuda.core._driver.errors import CUDAError
from cuda.core._support.options import as_options
from cuda.core.graph._options import GraphCompleteOptions

cdef dict WHY_NOT_INSTANTIATED = {
    cu.CUDA_GRAPH_INSTANTIATE_INVALID_STRUCTURE: "Its edges form a cycle, or a node is where it is not allowed.",
    cu.CUDA_GRAPH_INSTANTIATE_NODE_OPERATION_NOT_SUPPORTED: (
        "A conditional's body, or a graph for device launch, may only run kernels, copies and memsets."
    ),
    cu.CUDA_GRAPH_INSTANTIATE_MULTIPLE_CTXS_NOT_SUPPORTED: "Its nodes must all be in one context.",
    cu.CUDA_GRAPH_INSTANTIATE_CONDITIONAL_HANDLE_UNUSED: "A condition was created but steers no conditional node.",
}
cdef dict WHY_NOT_UPDATED = {
    cu.CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED: "TOPOLOGY_CHANGED: the nodes and edges differ",
    cu.CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED: "NODE_TYPE_CHANGED: a node is of another kind",
    cu.CU_GRAPH_EXEC_UPDATE_ERROR_FUNCTION_CHANGED: "FUNCTION_CHANGED: a kernel differs",
    cu.CU_GRAPH_EXEC_UPDATE_ERROR_PARAMETERS_CHANGED: "PARAMETERS_CHANGED: a fixed parameter differs",
    cu.CU_GRAPH_EXEC_UPDATE_ERROR_NOT_SUPPORTED: "NOT_SUPPORTED: a node cannot be updated",
    cu.CU_GRAPH_EXEC_UPDATE_ERROR_UNSUPPORTED_FUNCTION_CHANGE: "UNSUPPORTED_FUNCTION_CHANGE: a kernel differs too much",
    cu.CU_GRAPH_EXEC_UPDATE_ERROR_ATTRIBUTES_CHANGED: "ATTRIBUTES_CHANGED: a kernel's launch attributes differ",
}


class InstantiationError(CUDAError, RuntimeError):
    """The driver found that a graph cannot be made executable."""


class Replaced(list[object]):
    """What updates have taken out of a graph, kept for the launches that were queued before them."""


cdef class Graph(Handle):
    """A graph that is ready to launch. It keeps whatever its nodes use for as long as it can still run.

    As a kernel argument it is a `cudaGraphExec_t`, for launching it from the device.
    """

    _made_by = "GraphBuilder.complete() or GraphDefinition.instantiate()"

    cdef Slot[ExecBox] slot
    cdef dict uses
    cdef dict arrays  # For each key of `uses` that has any, other libraries' arrays.
    cdef tuple distinct_arrays  # None if `arrays` has changed.
    cdef object replaced  # A weak reference to the latest Replaced.
    cdef bint is_launched  # Whether it has been launched since the last update.
    cdef bint is_exposed  # Whether it can be launched without our knowing.

    @cython.final
    cdef inline Ref[ExecBox] pin(self) except *:
        cdef Ref[ExecBox] box = self.slot.pin()
        if box.get() == NULL:
            raise self.closed_error()
        return box

    @cython.final
    cdef inline ExecBox* lock(self, Locked& locked) except NULL:
        """The box, which `locked` keeps. Nothing can close the graph until that lets go."""
        cdef Ref[ExecBox] box = self.pin()
        locked.lock(box.get())
        if self.closed:
            raise self.closed_error()
        return box.get()

    def launch(self, stream: IsStreamType) -> None:
        """Queue the graph on `stream`. It also runs after any earlier launch of itself.

        It is ordered with the libraries whose arrays it was given, as `launch` is.
        """
        cdef Ref[ExecBox] box = self.pin()
        cdef Submission work
        begin_on(work, stream, "Graph.launch")
        check_for_fault(work, "Graph.launch")
        if self.arrays and not work.is_capturing:
            for array in self.distinct_arrays or self.gather_arrays(box.get()):
                (<CapturedArray>array).join(&work)
        self.use_in(box.get(), work, "Graph.launch")
        check(driver.cuGraphLaunch(box.get().handle, handle_of(work)), "Graph.launch")
        work.stream.get().note_printing()  # It may hold any kernel.
        check(work.finish(), "Graph.launch")

    def upload(self, stream: IsStreamType) -> None:
        """Send the graph to the device without running it. A launch from the device needs this first."""
        cdef Ref[ExecBox] box = self.pin()
        cdef Submission work
        begin_on(work, stream, "Graph.upload")
        self.use_in(box.get(), work, "Graph.upload")
        check(driver.cuGraphUpload(box.get().handle, handle_of(work)), "Graph.upload")
        check(work.finish(), "Graph.upload")

    @cython.final
    cdef inline int use_in(self, ExecBox* box, Submission& work, const char* operation) except -1:
        if not work.is_capturing:
            self.is_launched = True
            box.use_in(work)
        if work.is_capturing:  # The driver's own refusal would invalidate the capture.
            raise CUDAError(
                f"{operation.decode()} cannot be captured (CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED): "
                "use GraphBuilder.embed to put one graph inside another.",
                <int>cu.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
            )
        return 0

    def update(self, source: GraphBuilder | GraphDefinition) -> None:
        """Take every node's parameters from `source`, which must have the same nodes and edges.

        Queued launches keep the old values. If the update fails, the graph is unchanged.

        Raises:
            CUDAError: The nodes or edges differ, or a parameter that cannot change does. The message says which.
        """
        cdef Ref[ExecBox] box = self.pin()
        cdef cu.CUgraphExecUpdateResultInfo info
        cdef ContextScope scope
        cdef RelaxedCapture relaxed
        cdef Locked own_lock, source_lock
        cdef GraphState state = finished_state(source, "source")
        memset(&info, 0, sizeof(info))
        check(scope.enter(box.get().context), "Graph.update")
        relaxed.enter()
        self.lock(own_lock)
        state.lock(source_lock)
        uses = state.snapshot()
        for key, new in uses.items():  # The driver would accept a new cluster size, and ignore it.
            if type(new) is KernelUses and cluster_of(self.uses.get(key, new)) != cluster_of(new):
                raise CUDAError("Graph.update cannot change a kernel's cluster size: make a new Graph instead.")
        status = driver.cuGraphExecUpdate(box.get().handle, state.pin_finished(), &info)
        if status == cu.CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE and info.result in WHY_NOT_UPDATED:
            why = f"CU_GRAPH_EXEC_UPDATE_ERROR_{WHY_NOT_UPDATED[info.result]}"
            raise explained(CUDAError, status, "Graph.update", f"The reason is {why}. Make a new Graph instead.")
        check(status, "Graph.update")
        old = self.uses.copy()
        self.uses.clear()
        self.uses.update(uses)
        if self.arrays:
            self.arrays = {key: arrays for key, arrays in self.arrays.items() if key in uses}
            self.distinct_arrays = None
        for key, new in uses.items():
            if new is not old.get(key):
                self.register_use(box.get(), key, new)
        self.keep_replaced(box.get(), old)

    def __getitem__(self, node: GraphNode) -> ExecutableGraphNode:
        """This graph's own copy of `node`, which is from the definition that it was first made from."""
        self.pin()
        if not isinstance(node, Place) or (<Place>node)._record is None:
            raise TypeError(f"Expected a GraphNode, not {type(node).__name__}")
        cdef NodeRecord record = (<Place>node)._record
        (<Place>node).state.node_of(record)
        cdef type cls = NODE_CLASSES.get(record.kind)
        if cls is None:
            raise TypeError(f"An executable graph cannot change its {record.kind}.")
        cdef ExecutableGraphNode view = cls.__new__(cls)
        view.graph, view.state, view.record = self, (<Place>node).state, record
        return view

    def close(self) -> None:
        """Let go of the graph. Queued launches still run, and what they use is released after them."""
        cdef Ref[ExecBox] box = self.slot.pin()
        cdef Locked locked
        if box.get() != NULL:
            locked.lock(box.get())
            self.closed = True
            self.slot.reset()
            self.uses, self.arrays, self.distinct_arrays = {}, {}, None
            locked.unlock()
            box.reset(NULL)
        self.closed = True
        drain_all()

    @property
    def handle(self) -> CUgraphExec:
        """The driver's handle, which is null once closed."""
        cdef Ref[ExecBox] box = self.slot.pin()
        if box.get() != NULL:
            self.expose(box.get())
        return binding("CUgraphExec", 0 if self.closed else self.address)

    @property
    def id(self) -> int:
        """The number by which tools and dot files know the graph. It needs CUDA 13.1."""
        cdef Ref[ExecBox] box = self.pin()
        cdef unsigned number
        require_driver(13010, "Graph.id")
        check(driver.cuGraphExecGetId(box.get().handle, &number), "Graph.id")
        return number

    cdef int update_node(self, GraphState state, NodeRecord record, Operation operation) except -1:
        cdef ContextScope scope
        cdef RelaxedCapture relaxed
        cdef Locked own_lock, source_lock
        cdef const char* what = "Updating an executable's node"
        check(scope.enter(operation.context), what)
        relaxed.enter()
        cdef ExecBox* box = self.lock(own_lock)
        state.lock(source_lock)
        check(driver.cuGraphExecNodeSetParams(box.handle, state.node_of(record), &operation.params), what)
        old, self.uses[record.key] = self.uses.get(record.key), operation.uses
        if operation.params.type not in (
            cu.CU_GRAPH_NODE_TYPE_HOST, cu.CU_GRAPH_NODE_TYPE_EVENT_RECORD, cu.CU_GRAPH_NODE_TYPE_WAIT_EVENT,
        ) and not has_same_boxes(operation.uses, old):
            self.register_use(box, record.key, operation.uses)
        return self.keep_replaced(box, old)

    cdef int expose(self, ExecBox* box) except -1:
        self.is_exposed = True
        box.launches.get().keep_for(box.context)
        return 0

    cdef int register_use(self, ExecBox* box, object key, object used) except -1:
        """Tell our memory in `used` that this graph works on it, and note the other libraries' arrays there."""
        cdef list found = find_held_objects(used, box)
        if found and (arrays := [item for item in found if isinstance(item, CapturedArray)]):
            self.arrays[key] = arrays
        elif self.arrays:
            self.arrays.pop(key, None)
        self.distinct_arrays = None
        return 0

    cdef tuple gather_arrays(self, ExecBox* box):
        cdef Locked locked
        locked.lock(box)
        distinct = {(<CapturedArray>array).key(): array for arrays in self.arrays.values() for array in arrays}
        self.distinct_arrays = gathered = tuple(distinct.values())
        return gathered

    cdef int keep_replaced(self, ExecBox* box, object old) except -1:
        """Keep `old`, which an update has replaced, until the launches queued so far are done.

        If nothing was launched since the previous update, `old` joins what that update replaced.
        """
        if self.is_launched or self.is_exposed:
            self.is_launched = False
            replaced = Replaced([old])
            self.replaced = weakref.ref(replaced)
            box.launches.get().keep_for_work(new PythonBox(replaced))
        elif self.replaced is not None and (replaced := self.replaced()) is not None:
            replaced.append(old)
        drain()
        return 0


cdef class ExecutableGraphNode:
    """An executable graph's own copy of a node, from `graph[node]`."""

    # An `update` replaces all of a node's parameters, for later launches only.
    cdef Graph graph
    cdef GraphState state
    cdef NodeRecord record
    cdef object __weakref__

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise RuntimeError(f"{type(self).__name__} objects are not constructed directly: use graph[node].")

    @cython.final
    cdef inline int check_made(self) except -1:
        if self.graph is None:
            self.__init__()
        return 0

    @cython.final
    cdef inline GraphState held_state(self):
        self.check_made()
        return self.state

    @cython.final
    cdef inline int apply(self, Operation operation) except -1:
        return self.graph.update_node(self.state, self.record, operation)

    def __repr__(self) -> str:
        self.check_made()
        address = 0 if self.graph.closed else self.graph.address
        return f"<{type(self).__name__} graph={address:#x} node={<size_t>self.record.node:#x}>"


cdef class SwitchableNode(ExecutableGraphNode):
    def enable(self) -> None:
        """Let the node run again."""
        self.set_enabled(True)

    def disable(self) -> None:
        """Make later launches skip the node. Its edges still order the others."""
        self.set_enabled(False)

    cdef int set_enabled(self, bint is_enabled) except -1:
        cdef Locked own_lock, source_lock
        self.check_made()
        cdef ExecBox* box = self.graph.lock(own_lock)
        self.state.lock(source_lock)
        node = self.state.node_of(self.record)
        return check(driver.cuGraphNodeSetEnabled(box.handle, node, is_enabled), "Switching a node")

    @property
    def is_enabled(self) -> bool:
        """Whether launches run the node."""
        cdef Locked own_lock, source_lock
        cdef unsigned is_enabled
        self.check_made()
        cdef ExecBox* box = self.graph.lock(own_lock)
        self.state.lock(source_lock)
        check(driver.cuGraphNodeGetEnabled(box.handle, self.state.node_of(self.record), &is_enabled), "is_enabled")
        return is_enabled != 0


cdef class ExecutableKernelNode(SwitchableNode):
    """A kernel launch in an executable graph."""

    def update(self, *, config: LaunchConfig, kernel: Kernel, args: Sequence[object]) -> None:
        """Replace the launch. Its cluster size, and whether it is cooperative, must stay as they are."""
        self.apply(executable_kernel_operation(self.held_state(), self.record, config, kernel, tuple(args)))


cdef class ExecutableMemsetNode(SwitchableNode):
    """A fill in an executable graph."""

    def update(self, *, dst: Buffer | int, value: object, width: int, height: int = 1, pitch: int = 0) -> None:
        """Replace the fill. If it has several rows, only `dst` and `value` may change."""
        self.apply(memset_operation(self.held_state(), self.record, dst, value, width, height, pitch, None))


cdef class ExecutableMemcpyNode(SwitchableNode):
    """A copy in an executable graph."""

    def update(self, *, dst: Buffer | int, src: Buffer | int, size: int) -> None:
        """Replace the copy. Each end must stay on its device, or on the host."""
        self.apply(memcpy_operation(self.held_state(), self.record, dst, src, size, None, None))


cdef class ExecutableHostCallbackNode(ExecutableGraphNode):
    """A host function in an executable graph."""

    def update(self, fn: Callable[..., object], *, user_data: object = None) -> None:
        """Call another function."""
        self.apply(callback_operation(self.held_state(), self.record, fn, user_data))


cdef class ExecutableEventRecordNode(ExecutableGraphNode):
    """The recording of an event in an executable graph."""

    def update(self, event: Event) -> None:
        """Record another event."""
        self.apply(executable_event_operation(self.held_state(), self.record, event, False))


cdef class ExecutableEventWaitNode(ExecutableGraphNode):
    """A wait for an event in an executable graph."""

    def update(self, event: Event) -> None:
        """Wait for another event."""
        self.apply(executable_event_operation(self.held_state(), self.record, event, True))


cdef class ExecutableChildGraphNode(ExecutableGraphNode):
    """A child graph in an executable graph."""

    def update(self, child: GraphDefinition) -> None:
        """Take the parameters of `child`, which must have the same nodes and edges."""
        cdef Locked locked
        source = finished_state(child, "child")
        source.lock(locked)
        self.apply(child_operation(self.held_state(), self.record, source))


cdef dict NODE_CLASSES = dict(  # By the kind of the definition's node.
    KernelNode=ExecutableKernelNode,
    MemsetNode=ExecutableMemsetNode,
    MemcpyNode=ExecutableMemcpyNode,
    HostCallbackNode=ExecutableHostCallbackNode,
    EventRecordNode=ExecutableEventRecordNode,
    EventWaitNode=ExecutableEventWaitNode,
    ChildGraphNode=ExecutableChildGraphNode,
)


cdef bint has_same_boxes(object new, object old) except -1:
    """Whether what a node now uses needs no registering, because what it used before had the same boxes."""
    if type(new) is not type(old):
        return False
    if type(new) is KernelUses:
        return have_same_items((<KernelUses>new).box.get(), (<KernelUses>old).box.get())
    if type(new) is tuple:  # The two ends of a copy.
        return has_same_boxes((<tuple>new)[0], (<tuple>old)[0]) and has_same_boxes((<tuple>new)[1], (<tuple>old)[1])
    if type(new) is dict:  # A child's snapshot.
        for key, used in (<dict>new).items():
            if used is not (<dict>old).get(key):
                return False
        return len(<dict>new) == len(<dict>old)
    return (<BoxHolder?>new).box.get() == (<BoxHolder>old).box.get()


cdef list find_held_objects(object used, ExecBox* box):
    """Walk a value of `Tree.uses`, which nests boxes in tuples and dictionaries."""
    cdef list found = [], items = [used]
    for item in items:  # The list grows meanwhile.
        if type(item) is tuple:
            items.extend(item)
        elif type(item) is dict:
            items.extend(PyDict_Values(item))
        elif isinstance(item, BoxHolder) and (<BoxHolder>item).box.get() != NULL:
            join_graph((<BoxHolder>item).box.get(), box.launches, box.faults.get()[0], <PyObject*>found)
    return found


cdef class GraphPacker(Packer):
    cdef int pack(self, object value, Argument* argument) except -1:
        cdef Ref[ExecBox] box = (<Graph>value).pin()
        pack_address(argument, <size_t>box.get().handle, "a Graph")
        (<Graph>value).expose(box.get())
        argument.work.keep(box.get())
        return 0


register_packer(Graph, GraphPacker())


cdef object cluster_of(KernelUses uses):
    return uses.cluster


cdef object explained(type cls, cu.CUresult status, const char* operation, str why):
    return cls(f"{driver_error(status, operation)}\n{why}".strip(), <int>status)


def instantiate(GraphState state, options: GraphCompleteOptions | dict[str, Any] | None) -> Graph:
    cdef Locked locked
    cdef cu.CUDA_GRAPH_INSTANTIATE_PARAMS params
    cdef cu.CUgraphExec handle
    cdef ContextScope scope
    cdef RelaxedCapture relaxed
    cdef ContextRef context = any_context("Instantiating a graph") if state.context.get() == NULL else state.context
    cdef Graph graph = Graph.__new__(Graph)
    memset(&params, 0, sizeof(params))
    if options is not None:
        options = as_options(GraphCompleteOptions, options)
        params.flags = (
            (<int>cu.CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH if options.auto_free_on_launch else 0)
            | (<int>cu.CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH if options.device_launch else 0)
            | (<int>cu.CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY if options.use_node_priority else 0)
        )
    drain()  # A graph with allocations can have only one executable, and the last may be waiting for its release.
    check(scope.enter(context), "Instantiating a graph")
    relaxed.enter()
    state.lock(locked)
    status = driver.cuGraphInstantiateWithParams(&handle, state.pin_finished(), &params)
    if status not in (cu.CUDA_SUCCESS, cu.CUDA_ERROR_OUT_OF_MEMORY) and params.result_out:
        why = WHY_NOT_INSTANTIATED.get(params.result_out, "")
        raise explained(InstantiationError, status, "Instantiating a graph", why)
    check(status, "Instantiating a graph")
    graph.address, graph.uses, graph.arrays = <size_t>handle, state.snapshot(), {}
    graph.slot.reset(new ExecBox(handle, context, <PyObject*>graph.uses))
    for key, used in graph.uses.items():
        graph.register_use(graph.pin().get(), key, used)
    locked.unlock()
    if options is not None and options.upload_stream is not None:
        graph.upload(options.upload_stream)
    return graph
