from cuda.core._execution.event cimport Event
from cuda.core.graph._state cimport GraphState, NodeRecord, Operation


cdef Operation empty_operation(GraphState state)
cdef Operation memset_operation(GraphState state, NodeRecord record, dst, value, width, height, pitch, owner)
cdef Operation memcpy_operation(GraphState state, NodeRecord record, dst, src, size, dst_owner, src_owner)
cdef Operation callback_operation(GraphState state, NodeRecord record, fn, user_data)
cdef Operation event_operation(GraphState state, NodeRecord record, event, bint is_wait)
cdef Operation executable_event_operation(GraphState state, NodeRecord record, event, bint is_wait)
cdef Operation child_operation(GraphState state, NodeRecord record, GraphState child)
cdef Operation conditional_operation(GraphState state, condition, str kind, count)
cdef Operation alloc_operation(GraphState state, size, device, memory_type, peer_access)
cdef Operation free_operation(GraphState state, dptr)

cdef tuple read_memset(GraphState state, NodeRecord record)
cdef tuple read_memcpy(GraphState state, NodeRecord record)
cdef object read_callback(GraphState state, NodeRecord record)
cdef Event read_event(GraphState state, NodeRecord record)
cdef tuple read_alloc(GraphState state, NodeRecord record)
cdef tuple read_free(GraphState state, NodeRecord record)
cdef bint is_on_host(size_t address) except -1
