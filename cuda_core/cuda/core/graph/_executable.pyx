"""Executable graphs."""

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
from cuda.core._lifetime.waiting cimport check_for_fault
from cuda.core.graph._state cimport BoxHolder, GraphState, KernelUses, NodeRecord, Operation, Place
from cuda.core.graph.boxes cimport ExecBox

import weakref
from _thread import RLock

from cuda.core._driver.errors import CUDAError
from cuda.core._support.options import as_options
from cuda.core.graph._options import GraphCompleteOptions
from cuda.core.graph._state import finished_state

NODE_CLASSES: dict[str, type] = {}  # `_executable_nodes` fills this in, by the kind of the definition's node.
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
    cdef object lock
    cdef dict arrays  # For each key of `uses` that has any, other libraries' arrays.
    cdef tuple distinct_arrays  # None if `arrays` has changed.
    cdef object replaced  # A weak reference to the latest Replaced.
    cdef bint is_launched  # Whether it has been launched since the last update.
    cdef bint is_exposed  # Whether it can be launched without our knowing.

    cdef Ref[ExecBox] pin(self) except *:
        cdef Ref[ExecBox] box = self.slot.pin()
        if box.get() == NULL:
            raise self.closed_error()
        return box

    def launch(self, stream: IsStreamType) -> None:
        """Queue the graph on `stream`. It also runs after any earlier launch of itself.

        It is ordered with the libraries whose arrays it was given, as `launch` is.
        """
        cdef Ref[ExecBox] box = self.pin()
        cdef Submission work
        begin_on(work, stream, "Graph.launch")
        check_for_fault(work, "Graph.launch")
        if self.arrays and not work.is_capturing:
            for array in self.distinct_arrays or self.gather_arrays():
                (<CapturedArray>array).join(&work)
        self.use_in(box.get(), work, "Graph.launch")
        check(driver.cuGraphLaunch(box.get().handle, work.handle), "Graph.launch")
        work.stream.get().note_printing()  # It may hold any kernel.
        check(work.finish(), "Graph.launch")

    def upload(self, stream: IsStreamType) -> None:
        """Send the graph to the device without running it. A launch from the device needs this first."""
        cdef Ref[ExecBox] box = self.pin()
        cdef Submission work
        begin_on(work, stream, "Graph.upload")
        self.use_in(box.get(), work, "Graph.upload")
        check(driver.cuGraphUpload(box.get().handle, work.handle), "Graph.upload")
        check(work.finish(), "Graph.upload")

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
        cdef GraphState state = finished_state(source, "source")
        memset(&info, 0, sizeof(info))
        check(scope.enter(box.get().context), "Graph.update")
        relaxed.enter()
        with self.lock, state.tree.lock:
            self.pin()  # A graph that was closed meanwhile must not keep the new values.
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
            self.arrays = {}
            self.register_uses(box.get(), uses)
            self.keep_replaced(box.get(), old)

    def __getitem__(self, node: GraphNode) -> ExecutableGraphNode:
        """This graph's own copy of `node`, which is from the definition that it was first made from."""
        self.pin()
        if not isinstance(node, Place) or (<Place>node).record is None:
            raise TypeError(f"Expected a GraphNode, not {type(node).__name__}")
        cdef NodeRecord record = (<Place>node).record
        (<Place>node).state.node_of(record)
        if (cls := NODE_CLASSES.get(record.kind)) is None:
            raise TypeError(f"An executable graph cannot change its {record.kind}.")
        cdef ExecutableGraphNode view = cls.__new__(cls)
        view.graph, view.state, view.record = self, (<Place>node).state, record
        return view

    def close(self) -> None:
        """Let go of the graph. Queued launches still run, and what they use is released after them."""
        with self.lock:
            self.closed = True
            self.slot.reset()
            self.uses, self.arrays, self.distinct_arrays = {}, {}, None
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
        cdef Ref[ExecBox] box
        cdef ContextScope scope
        cdef RelaxedCapture relaxed
        cdef const char* what = "Updating an executable's node"
        check(scope.enter(operation.context), what)
        relaxed.enter()
        with self.lock, state.tree.lock:
            box = self.pin()
            check(driver.cuGraphExecNodeSetParams(box.get().handle, state.node_of(record), &operation.params), what)
            old, self.uses[record.key] = self.uses.get(record.key), operation.uses
            self.register_uses(box.get(), {record.key: operation.uses})
            return self.keep_replaced(box.get(), old)

    cdef int expose(self, ExecBox* box) except -1:
        self.is_exposed = True
        box.launches.get().keep_for(box.context)
        return 0

    cdef int register_uses(self, ExecBox* box, dict uses) except -1:
        """Tell our memory in `uses` that this graph works on it, and note the other libraries' arrays there."""
        cdef list found = []
        for key, used in uses.items():
            find_held_objects(used, box, found)
            if found and (arrays := [item for item in found if isinstance(item, CapturedArray)]):
                self.arrays[key] = arrays
            elif self.arrays:
                self.arrays.pop(key, None)
            found.clear()
        self.distinct_arrays = None
        return 0

    cdef tuple gather_arrays(self):
        with self.lock:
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

    cdef Graph graph
    cdef GraphState state
    cdef NodeRecord record
    cdef object __weakref__

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise RuntimeError(f"{type(self).__name__} objects are not constructed directly: use graph[node].")

    cdef Graph owner(self):
        if self.graph is None:
            self.__init__()
        return self.graph

    def _update(self, make: Callable[..., Any], *values: object) -> None:
        self.owner().update_node(self.state, self.record, make(self.state, self.record, *values))

    def __repr__(self) -> str:
        address = 0 if self.owner().closed else self.graph.address
        return f"<{type(self).__name__} graph={address:#x} node={self.record.address:#x}>"


cdef class SwitchableNode(ExecutableGraphNode):
    def enable(self) -> None:
        """Let the node run again."""
        self.set_enabled(True)

    def disable(self) -> None:
        """Make later launches skip the node. Its edges still order the others."""
        self.set_enabled(False)

    cdef int set_enabled(self, bint is_enabled) except -1:
        cdef Ref[ExecBox] box = self.owner().pin()
        with self.graph.lock, self.state.tree.lock:
            node = self.state.node_of(self.record)
            return check(driver.cuGraphNodeSetEnabled(box.get().handle, node, is_enabled), "Switching a node")

    @property
    def is_enabled(self) -> bool:
        """Whether launches run the node."""
        cdef Ref[ExecBox] box = self.owner().pin()
        cdef unsigned is_enabled
        with self.graph.lock, self.state.tree.lock:
            node = self.state.node_of(self.record)
            check(driver.cuGraphNodeGetEnabled(box.get().handle, node, &is_enabled), "is_enabled")
        return is_enabled != 0


cdef int find_held_objects(object used, ExecBox* box, list found) except -1:
    """Walk a value of `Tree.uses`, which nests boxes in tuples and dictionaries."""
    cdef list left = [used]
    while left:
        item = left.pop()
        if isinstance(item, BoxHolder) and (<BoxHolder>item).box.get() != NULL:
            join_graph((<BoxHolder>item).box.get(), box.launches, box.faults.get()[0], <PyObject*>found)
        elif type(item) is tuple or type(item) is dict:
            left += item.values() if type(item) is dict else item
    return 0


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
    with state.tree.lock:
        status = driver.cuGraphInstantiateWithParams(&handle, state.pin_finished(), &params)
        if status not in (cu.CUDA_SUCCESS, cu.CUDA_ERROR_OUT_OF_MEMORY) and params.result_out:
            why = WHY_NOT_INSTANTIATED.get(params.result_out, "")
            raise explained(InstantiationError, status, "Instantiating a graph", why)
        check(status, "Instantiating a graph")
        graph.address, graph.uses, graph.arrays, graph.lock = <size_t>handle, state.snapshot(), {}, RLock()
        graph.slot.reset(new ExecBox(handle, context, <PyObject*>graph.uses))
        graph.register_uses(graph.pin().get(), graph.uses)
    if options is not None and options.upload_stream is not None:
        graph.upload(options.upload_stream)
    return graph
