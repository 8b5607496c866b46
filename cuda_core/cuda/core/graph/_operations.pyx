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
from cuda.core.graph._state cimport MAX_BRANCHES, BoxHolder, GraphCondition, GraphState, NodeRecord, Operation, hold_box
from cuda.core.graph.boxes cimport Locked

import operator
import weakref

from cuda.core._execution.device import Device
from cuda.core._support.enums import GraphMemoryType
from cuda.core.graph._state import InvalidNodeError

cdef object events = weakref.WeakValueDictionary()  # Those in our nodes, by handle, to find them again in clones.


cdef Operation begin(GraphState state, NodeRecord record, cu.CUgraphNodeType type_):
    cdef Operation operation = Operation.__new__(Operation)
    operation.params.type, operation.context = type_, state.context_for(record)
    return operation


cdef Operation empty_operation(GraphState state):
    return begin(state, None, cu.CU_GRAPH_NODE_TYPE_EMPTY)


cdef class Operand(BoxHolder):
    """The memory at one end of a fill or a copy. `room` is its size, if `is_sized`."""

    cdef object owner
    cdef size_t room
    cdef bint is_sized


cdef Operand operand(str role, object memory, object owner, Operand old, cu.CUdeviceptr* address):
    """Set `address` to that of `memory`, and return what keeps it alive.

    In an update, `memory` may be None, which keeps the node's present `address` and its `old` operand.
    """
    if owner is not None and (memory is None or isinstance(memory, Buffer)):
        raise ValueError(f"{role}_owner goes with a raw address as {role}: a Buffer is its own owner.")
    if memory is None and old is not None:
        return old
    cdef Operand made = Operand.__new__(Operand)
    if isinstance(memory, Buffer):
        made.box.reset((<Buffer>memory).pin().get())
        address[0], made.room, made.is_sized = (<Buffer>memory).address, (<Buffer>memory).nbytes, True
        return made
    if isinstance(owner, Buffer):
        made.box.reset((<Buffer>owner).pin().get())
    else:
        made.owner = owner
    address[0] = as_address(memory, f"{role}, if not a Buffer,")
    return made


cdef Operand UNKNOWN = Operand()  # Of a node that was captured, cloned or added by another library.


cdef int require_room(Operand memory, str role, object needed) except -1:
    if memory.is_sized and needed > memory.room:
        raise InvalidNodeError(f"The node needs {needed} bytes, but {role} has only {memory.room}.")
    return 0


cdef Operation memset_operation(GraphState state, NodeRecord record, dst, value, width, height, pitch, owner):
    cdef Operation operation = begin(state, record, cu.CU_GRAPH_NODE_TYPE_MEMSET)
    cdef cu.CUDA_MEMSET_NODE_PARAMS_v2* params = &operation.params.memset
    cdef bint is_new = record is None
    old = None if is_new else state.uses_of(record) or UNKNOWN
    if not is_new and (dst is None or value is None or width is None or height is None or pitch is None):
        params.dst, params.value, params.elementSize, params.width, params.height, params.pitch = read_memset(
            state, record
        )
    params.ctx = operation.context.get().handle
    operation.uses = operand("dst", dst, owner, old, &params.dst)
    if is_new or width is not None:
        params.width = as_size(width)
    if is_new or height is not None:
        params.height = as_size(height)
    if is_new or pitch is not None:
        params.pitch = as_size(pitch)
    if is_new or value is not None:
        params.value = 0
        params.elementSize = read_pattern(value, &params.value)
    last_row = (<object>params.height - 1) * params.pitch  # Python's integers cannot overflow.
    require_room(operation.uses, "dst", last_row + <object>params.width * params.elementSize)
    return operation


cdef tuple read_memset(GraphState state, NodeRecord record):
    cdef Locked locked
    cdef cu.CUDA_MEMSET_NODE_PARAMS_v1 params
    state.lock(locked)
    check(driver.cuGraphMemsetNodeGetParams(state.node_of(record), &params), "Reading a memset node")
    return params.dst, params.value, params.elementSize, params.width, params.height, params.pitch


cdef cu.CUmemorytype memory_type(size_t address, cu.CUmemorytype before) except *:
    """An executable refuses a change of type, so a node that names its types must go on naming them."""
    cdef Placement placement
    if before != cu.CU_MEMORYTYPE_UNIFIED:
        check(locate(address, placement), "Locating a copy's memory")
        if placement.is_known and not placement.is_managed:
            return cu.CU_MEMORYTYPE_HOST if placement.is_host else cu.CU_MEMORYTYPE_DEVICE
    return before


cdef Operation memcpy_operation(GraphState state, NodeRecord record, dst, src, size, dst_owner, src_owner):
    cdef Operation operation = begin(state, record, cu.CU_GRAPH_NODE_TYPE_MEMCPY)
    cdef cu.CUDA_MEMCPY3D_v2* copy = &operation.params.memcpy.copyParams
    cdef cu.CUDA_MEMCPY3D_v2 before
    before.dstMemoryType = before.srcMemoryType = cu.CU_MEMORYTYPE_UNIFIED
    old_dst = old_src = None
    if record is not None:
        old_dst, old_src = state.uses_of(record) or (UNKNOWN, UNKNOWN)
        read_copy(state, record, &before)
        copy.dstDevice, copy.srcDevice, copy.WidthInBytes = before.dstDevice, before.srcDevice, before.WidthInBytes
        if (
            before.Height * before.Depth > 1
            or cu.CU_MEMORYTYPE_ARRAY in (before.dstMemoryType, before.srcMemoryType)
            or before.dstXInBytes or before.dstY or before.dstZ or before.srcXInBytes or before.srcY or before.srcZ
        ):
            raise NotImplementedError("Only a node that copies one plain range of bytes can be updated.")
    operation.params.memcpy.copyCtx = operation.context.get().handle
    new_dst = operand("dst", dst, dst_owner, old_dst, &copy.dstDevice)
    new_src = operand("src", src, src_owner, old_src, &copy.srcDevice)
    copy.dstMemoryType = memory_type(copy.dstDevice, before.dstMemoryType)
    copy.srcMemoryType = memory_type(copy.srcDevice, before.srcMemoryType)
    if copy.dstMemoryType == cu.CU_MEMORYTYPE_HOST:
        copy.dstHost = <void*>copy.dstDevice
    if copy.srcMemoryType == cu.CU_MEMORYTYPE_HOST:
        copy.srcHost = <void*>copy.srcDevice
    if record is None or size is not None:
        copy.WidthInBytes = as_size(size)
    copy.Height = copy.Depth = 1
    require_room(new_dst, "dst", copy.WidthInBytes)
    require_room(new_src, "src", copy.WidthInBytes)
    operation.uses = new_dst, new_src
    return operation


cdef int read_copy(GraphState state, NodeRecord record, cu.CUDA_MEMCPY3D_v2* copy) except -1:
    """This puts host addresses too in `dstDevice` and `srcDevice`."""
    cdef Locked locked
    state.lock(locked)
    check(driver.cuGraphMemcpyNodeGetParams(state.node_of(record), copy), "Reading a memcpy node")
    if copy.dstMemoryType == cu.CU_MEMORYTYPE_HOST:
        copy.dstDevice = <size_t>copy.dstHost
    if copy.srcMemoryType == cu.CU_MEMORYTYPE_HOST:
        copy.srcDevice = <size_t>copy.srcHost
    return 0


cdef tuple read_memcpy(GraphState state, NodeRecord record):
    cdef cu.CUDA_MEMCPY3D_v2 copy
    read_copy(state, record, &copy)
    return copy.dstDevice, copy.srcDevice, copy.WidthInBytes


cdef bint is_on_host(size_t address) except -1:
    cdef Placement placement
    check(locate(address, placement), "Locating a copy's memory")
    return placement.is_host


cdef Operation callback_operation(GraphState state, NodeRecord record, fn, user_data):
    cdef Operation operation = begin(state, record, cu.CU_GRAPH_NODE_TYPE_HOST)
    cdef Ref[CallbackBox] box = make_callback(fn, user_data)
    operation.params.host.fn, operation.params.host.userData = run_callback, box.get()
    operation.uses = hold_box(box.get())
    return operation


cdef object read_callback(GraphState state, NodeRecord record):
    """The Python callable, or the address of the C function."""
    cdef Locked locked
    cdef cu.CUDA_HOST_NODE_PARAMS_v1 params
    state.lock(locked)
    check(driver.cuGraphHostNodeGetParams(state.node_of(record), &params), "Reading a callback node")
    if <void*>params.fn != <void*>run_callback:
        return <size_t>params.fn
    box = <CallbackBox*>params.userData
    return <size_t>box.function or <object>box.object


cdef Operation event_operation(GraphState state, NodeRecord record, event, bint is_wait):
    operation = executable_event_operation(state, record, event, is_wait)
    box = <EventBox*>(<BoxHolder>operation.uses).box.get()
    operation.uses = events.get(<size_t>box.handle) or events.setdefault(<size_t>box.handle, wrap_event(box))
    return operation


cdef Operation executable_event_operation(GraphState state, NodeRecord record, event, bint is_wait):
    """An executable's node is never read back, so its event need not be in `events`."""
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
    operation.uses = hold_box(box.get())
    return operation


cdef Event read_event(GraphState state, NodeRecord record):
    """The result is shared, so give out only copies, which can be closed."""
    cdef Locked locked
    cdef cu.CUevent handle
    cdef EventBox* foreign
    state.lock(locked)
    if record.type == cu.CU_GRAPH_NODE_TYPE_WAIT_EVENT:
        check(driver.cuGraphEventWaitNodeGetEvent(state.node_of(record), &handle), "Reading an event node")
    else:
        check(driver.cuGraphEventRecordNodeGetEvent(state.node_of(record), &handle), "Reading an event node")
    if (known := events.get(<size_t>handle)) is not None:
        return known
    foreign = new EventBox(handle, state.context_for(record), cu.CU_EVENT_DISABLE_TIMING)
    foreign.make_immortal()  # It is not ours to destroy.
    return wrap_event(foreign)


cdef Operation child_operation(GraphState state, NodeRecord record, GraphState child):
    """The caller holds the child's lock until the operation has been used."""
    cdef Operation operation = begin(state, record, cu.CU_GRAPH_NODE_TYPE_GRAPH)
    operation.params.graph.graph = child.pin_finished()
    operation.uses = child.snapshot()
    return operation


cdef Operation conditional_operation(GraphState state, condition, str kind, count):
    """`kind` is "if", "while" or "switch", and `count` is the number of bodies."""
    if not isinstance(condition, GraphCondition):
        raise TypeError(f"condition must be a GraphCondition, from create_condition(), not {type(condition).__name__}")
    if (<GraphCondition>condition).tree_key is not state.tree.key:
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


cdef Operation alloc_operation(GraphState state, size, device, memory_type, peer_access):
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


cdef tuple read_alloc(GraphState state, NodeRecord record):
    cdef Locked locked
    cdef cu.CUDA_MEM_ALLOC_NODE_PARAMS params
    state.lock(locked)
    check(driver.cuGraphMemAllocNodeGetParams(state.node_of(record), &params), "Reading an allocation node")
    peers = tuple([params.accessDescs[i].location.id for i in range(params.accessDescCount)])
    kind = "device" if params.poolProps.location.type == cu.CU_MEM_LOCATION_TYPE_DEVICE else "host"
    if params.poolProps.allocType == cu.CU_MEM_ALLOCATION_TYPE_MANAGED:
        kind = "managed"
    return params.dptr, params.bytesize, params.poolProps.location.id, kind, peers


cdef Operation free_operation(GraphState state, dptr):
    cdef Operation operation = begin(state, None, cu.CU_GRAPH_NODE_TYPE_MEM_FREE)
    operation.params.free.dptr = as_address(dptr, "dptr")
    return operation


cdef tuple read_free(GraphState state, NodeRecord record):
    cdef Locked locked
    cdef cu.CUdeviceptr address
    state.lock(locked)
    check(driver.cuGraphMemFreeNodeGetParams(state.node_of(record), &address), "Reading a free node")
    return (address,)
