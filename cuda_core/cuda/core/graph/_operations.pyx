"""The parameters of every node but kernels: each kind has a function that checks them and one that reads them back.

A `record` is the node that is being updated, or None for a new one.
"""

from libcpp.vector cimport vector

cimport cuda_h as cu
from cuda_h cimport driver

from cuda.core._driver.runtime cimport as_address, check, require_driver
from cuda.core._execution.callbacks cimport make_callback
from cuda.core._execution.event cimport Event, wrap_event
from cuda.core._lifetime.handles cimport CallbackBox, EventBox, EventRef, Placement, Ref, locate, run_callback
from cuda.core._memory.buffer cimport Buffer, as_size
from cuda.core._memory.fill_pattern cimport read_pattern
from cuda.core.graph._state cimport MAX_BRANCHES, GraphCondition, GraphState, NodeRecord, Operation, hold_box

import operator
import weakref

from cuda.core._execution.device import Device
from cuda.core._support.enums import GraphMemoryType
from cuda.core.graph._state import InvalidNodeError

cdef object events = weakref.WeakValueDictionary()  # Those in our nodes, by handle, to find them again in clones.


cdef Operation begin(GraphState state, NodeRecord record, cu.CUgraphNodeType type_):
    cdef Operation operation = Operation.__new__(Operation)
    operation.params.type, operation.context, operation.uses = type_, state.context_for(record), {}
    return operation


def empty_operation(GraphState state) -> Operation:
    return begin(state, None, cu.CU_GRAPH_NODE_TYPE_EMPTY)


cdef size_t operand(Operation operation, str role, object memory, object owner, dict old, size_t address) except? 1:
    """Return the address of `memory`, and record its owner and size in `operation.uses[role]`.

    In an update, `memory` may be None, which keeps the node's present `address` and its entry in `old`.
    """
    if owner is not None and (memory is None or isinstance(memory, Buffer)):
        raise ValueError(f"{role}_owner goes with a raw address as {role}: a Buffer is its own owner.")
    if memory is None and old is not None:
        operation.uses[role] = old.get(role, (None, None))
        return address
    if isinstance(memory, Buffer):
        operation.uses[role] = hold_box((<Buffer>memory).pin().get()), memory.size
        return (<Buffer>memory).address
    # The list hides a caller's own tuple or dictionary from the walk over what a graph uses.
    operation.uses[role] = hold_box((<Buffer>owner).pin().get()) if isinstance(owner, Buffer) else [owner], None
    return as_address(memory, f"{role}, if not a Buffer,")


cdef int require_room(Operation operation, str role, object needed) except -1:
    room = operation.uses[role][1]
    if room is not None and needed > room:
        raise InvalidNodeError(f"The node needs {needed} bytes, but {role} has only {room}.")
    return 0


def memset_operation(
    GraphState state,
    NodeRecord record: NodeRecord | None,
    dst: Any,
    value: Any,
    width: Any,
    height: Any,
    pitch: Any,
    owner: object = None,
) -> Operation:
    cdef Operation operation = begin(state, record, cu.CU_GRAPH_NODE_TYPE_MEMSET)
    cdef cu.CUDA_MEMSET_NODE_PARAMS_v2* params = &operation.params.memset
    old = None if record is None else state.uses_of(record) or {}
    is_whole = not any([part is None for part in (dst, value, width, height, pitch)])
    now = {} if record is None or is_whole else read_memset(state, record)
    params.ctx = operation.context.get().handle
    params.dst = operand(operation, "dst", dst, owner, old, now.get("dptr", 0))
    params.width = as_size(now.get("width") if width is None else width)
    params.height = as_size(now.get("height") if height is None else height)
    params.pitch = as_size(now.get("pitch") if pitch is None else pitch)
    if value is None and now:
        params.value, params.elementSize = now["value"], now["element_size"]
    else:
        params.elementSize = read_pattern(value, &params.value)
    last_row = (<object>params.height - 1) * params.pitch  # Python's integers cannot overflow.
    require_room(operation, "dst", last_row + <object>params.width * params.elementSize)
    return operation


def read_memset(GraphState state, NodeRecord record) -> dict[str, int]:
    cdef cu.CUDA_MEMSET_NODE_PARAMS_v1 params
    with state.tree.lock:
        check(driver.cuGraphMemsetNodeGetParams(state.node_of(record), &params), "Reading a memset node")
    shape = {"width": params.width, "height": params.height, "pitch": params.pitch}
    return {"dptr": params.dst, "value": params.value, "element_size": params.elementSize, **shape}


cdef cu.CUmemorytype memory_type(size_t address, cu.CUmemorytype before) except *:
    """An executable refuses a change of type, so a node that names its types must go on naming them."""
    cdef Placement placement
    if before != cu.CU_MEMORYTYPE_UNIFIED:
        check(locate(address, placement), "Locating a copy's memory")
        if placement.is_known and not placement.is_managed:
            return cu.CU_MEMORYTYPE_HOST if placement.is_host else cu.CU_MEMORYTYPE_DEVICE
    return before


def memcpy_operation(
    GraphState state,
    NodeRecord record: NodeRecord | None,
    dst: Any,
    src: Any,
    size: Any,
    dst_owner: object = None,
    src_owner: object = None,
) -> Operation:
    cdef Operation operation = begin(state, record, cu.CU_GRAPH_NODE_TYPE_MEMCPY)
    cdef cu.CUDA_MEMCPY3D_v2* copy = &operation.params.memcpy.copyParams
    cdef cu.CUDA_MEMCPY3D_v2 before
    before.dstMemoryType = before.srcMemoryType = cu.CU_MEMORYTYPE_UNIFIED
    old, now = None, {}
    if record is not None:
        old, now = state.uses_of(record) or {}, read_copy(state, record, &before)
        if (
            before.Height * before.Depth > 1
            or cu.CU_MEMORYTYPE_ARRAY in (before.dstMemoryType, before.srcMemoryType)
            or before.dstXInBytes or before.dstY or before.dstZ or before.srcXInBytes or before.srcY or before.srcZ
        ):
            raise NotImplementedError("Only a node that copies one plain range of bytes can be updated.")
    operation.params.memcpy.copyCtx = operation.context.get().handle
    copy.dstDevice = operand(operation, "dst", dst, dst_owner, old, now.get("dst", 0))
    copy.srcDevice = operand(operation, "src", src, src_owner, old, now.get("src", 0))
    copy.dstMemoryType = memory_type(copy.dstDevice, before.dstMemoryType)
    copy.srcMemoryType = memory_type(copy.srcDevice, before.srcMemoryType)
    if copy.dstMemoryType == cu.CU_MEMORYTYPE_HOST:
        copy.dstHost = <void*>copy.dstDevice
    if copy.srcMemoryType == cu.CU_MEMORYTYPE_HOST:
        copy.srcHost = <void*>copy.srcDevice
    copy.WidthInBytes, copy.Height, copy.Depth = as_size(now.get("size") if size is None else size), 1, 1
    require_room(operation, "dst", copy.WidthInBytes)
    require_room(operation, "src", copy.WidthInBytes)
    return operation


cdef dict read_copy(GraphState state, NodeRecord record, cu.CUDA_MEMCPY3D_v2* copy):
    with state.tree.lock:
        check(driver.cuGraphMemcpyNodeGetParams(state.node_of(record), copy), "Reading a memcpy node")
    return {
        "dst": <size_t>copy.dstHost if copy.dstMemoryType == cu.CU_MEMORYTYPE_HOST else copy.dstDevice,
        "src": <size_t>copy.srcHost if copy.srcMemoryType == cu.CU_MEMORYTYPE_HOST else copy.srcDevice,
        "size": copy.WidthInBytes,
    }


def read_memcpy(GraphState state, NodeRecord record) -> dict[str, int]:
    cdef cu.CUDA_MEMCPY3D_v2 copy
    return read_copy(state, record, &copy)


def is_on_host(size_t address) -> bool:
    cdef Placement placement
    check(locate(address, placement), "Locating a copy's memory")
    return placement.is_host


def callback_operation(
    GraphState state, NodeRecord record: NodeRecord | None, fn: Callable[..., object], user_data: object
) -> Operation:
    cdef Operation operation = begin(state, record, cu.CU_GRAPH_NODE_TYPE_HOST)
    cdef Ref[CallbackBox] box = make_callback(fn, user_data)
    operation.params.host.fn, operation.params.host.userData = run_callback, box.get()
    operation.uses["callback"] = hold_box(box.get())
    return operation


def read_callback(GraphState state, NodeRecord record) -> Callable[[], object] | int:
    """The Python callable, or the address of the C function."""
    cdef cu.CUDA_HOST_NODE_PARAMS_v1 params
    with state.tree.lock:
        check(driver.cuGraphHostNodeGetParams(state.node_of(record), &params), "Reading a callback node")
        if <void*>params.fn != <void*>run_callback:
            return <size_t>params.fn
        box = <CallbackBox*>params.userData
        return <size_t>box.function or <object>box.object


def event_operation(GraphState state, NodeRecord record: NodeRecord | None, event: Event, bint is_wait) -> Operation:
    if not isinstance(event, Event):
        raise TypeError(f"event must be an Event, not {type(event).__name__}")
    cdef EventRef box = (<Event>event).pin()
    cdef Operation operation
    box.get().is_shared.store(True)
    if is_wait:
        operation = begin(state, record, cu.CU_GRAPH_NODE_TYPE_WAIT_EVENT)
        operation.params.eventWait.event = box.get().handle
    else:
        operation = begin(state, record, cu.CU_GRAPH_NODE_TYPE_EVENT_RECORD)
        operation.params.eventRecord.event = box.get().handle
    known = events.get(<size_t>box.get().handle)
    operation.uses["event"] = known or events.setdefault(<size_t>box.get().handle, wrap_event(box.get()))
    return operation


def read_event(GraphState state, NodeRecord record) -> Event:
    cdef cu.CUevent handle
    cdef EventBox* foreign
    with state.tree.lock:
        if record.type == cu.CU_GRAPH_NODE_TYPE_WAIT_EVENT:
            check(driver.cuGraphEventWaitNodeGetEvent(state.node_of(record), &handle), "Reading an event node")
        else:
            check(driver.cuGraphEventRecordNodeGetEvent(state.node_of(record), &handle), "Reading an event node")
        if (known := events.get(<size_t>handle)) is not None:
            return wrap_event((<Event>known).pin().get())
        foreign = new EventBox(handle, state.context_for(record), cu.CU_EVENT_DISABLE_TIMING)
    foreign.make_immortal()  # It is not ours to destroy.
    return wrap_event(foreign)


def child_operation(GraphState state, NodeRecord record: NodeRecord | None, GraphState child) -> Operation:
    """The caller holds the child's lock until the operation has been used."""
    cdef Operation operation = begin(state, record, cu.CU_GRAPH_NODE_TYPE_GRAPH)
    operation.params.graph.graph = child.pin_finished()
    operation.uses["child"] = child.snapshot()
    return operation


def conditional_operation(GraphState state, condition: GraphCondition, str kind, count: int) -> Operation:
    """`kind` is "if", "while" or "switch", and `count` is the number of bodies."""
    if not isinstance(condition, GraphCondition):
        raise TypeError(f"condition must be a GraphCondition, from create_condition(), not {type(condition).__name__}")
    if (<GraphCondition>condition).tree_lock is not state.tree.lock:
        raise InvalidNodeError("This condition was created for another graph.")
    cdef Operation operation = begin(state, None, cu.CU_GRAPH_NODE_TYPE_CONDITIONAL)
    cdef cu.CUDA_CONDITIONAL_NODE_PARAMS* params = &operation.params.conditional
    operation.context = (<GraphCondition>condition).context
    if not 1 <= operator.index(count) <= MAX_BRANCHES:
        raise InvalidNodeError(f"A switch has from 1 to {MAX_BRANCHES} branches, not {count}.")
    params.handle, params.size, params.ctx = (<GraphCondition>condition).value, count, operation.context.get().handle
    params.type = <cu.CUgraphConditionalNodeType><int>("if", "while", "switch").index(kind)
    if kind == "switch" or count > 1:
        require_driver(12080, "A switch node" if kind == "switch" else "An if-else node")
    return operation


cdef class AllocOperation(Operation):
    cdef vector[cu.CUmemAccessDesc] access


def alloc_operation(GraphState state, size: int, device: Any, memory_type: Any, peer_access: Any) -> Operation:
    cdef AllocOperation operation = AllocOperation()
    cdef cu.CUDA_MEM_ALLOC_NODE_PARAMS_v2* params = &operation.params.alloc
    cdef cu.CUmemAccessDesc access
    kind = GraphMemoryType(memory_type or "device")
    operation.params.type, operation.context = cu.CU_GRAPH_NODE_TYPE_MEM_ALLOC, state.context_for(None)
    params.bytesize = as_size(size)
    params.poolProps.allocType = cu.CU_MEM_ALLOCATION_TYPE_PINNED
    if kind == "managed":
        require_driver(13000, "A managed allocation node")
        params.poolProps.allocType = cu.CU_MEM_ALLOCATION_TYPE_MANAGED
    if kind == "host":
        params.poolProps.location.type = cu.CU_MEM_LOCATION_TYPE_HOST
    else:
        params.poolProps.location.type = cu.CU_MEM_LOCATION_TYPE_DEVICE
        params.poolProps.location.id = operation.context.get().device if device is None else Device(device).device_id
    access.location.type, access.flags = cu.CU_MEM_LOCATION_TYPE_DEVICE, cu.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    for peer in peer_access or ():
        access.location.id = Device(peer).device_id
        operation.access.push_back(access)
    params.accessDescs, params.accessDescCount = operation.access.data(), operation.access.size()
    return operation


def read_alloc(GraphState state, NodeRecord record) -> dict[str, Any]:
    cdef cu.CUDA_MEM_ALLOC_NODE_PARAMS params
    with state.tree.lock:
        check(driver.cuGraphMemAllocNodeGetParams(state.node_of(record), &params), "Reading an allocation node")
        peers = tuple([params.accessDescs[i].location.id for i in range(params.accessDescCount)])
    kind = "device" if params.poolProps.location.type == cu.CU_MEM_LOCATION_TYPE_DEVICE else "host"
    return {
        "dptr": params.dptr,
        "bytesize": params.bytesize,
        "device_id": params.poolProps.location.id,
        "memory_type": "managed" if params.poolProps.allocType == cu.CU_MEM_ALLOCATION_TYPE_MANAGED else kind,
        "peer_access": peers,
    }


def free_operation(GraphState state, dptr: int) -> Operation:
    cdef Operation operation = begin(state, None, cu.CU_GRAPH_NODE_TYPE_MEM_FREE)
    operation.params.free.dptr = as_address(dptr, "dptr")
    return operation


def read_free(GraphState state, NodeRecord record) -> dict[str, int]:
    cdef cu.CUdeviceptr address
    with state.tree.lock:
        check(driver.cuGraphMemFreeNodeGetParams(state.node_of(record), &address), "Reading a free node")
    return {"dptr": address}
