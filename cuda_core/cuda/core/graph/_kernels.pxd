from cuda.core.graph._state cimport GraphState, NodeRecord, Operation


cdef Operation kernel_operation(GraphState state, NodeRecord record, config, kernel, tuple args)
cdef Operation kernel_update(GraphState state, NodeRecord record, config, kernel, args)
cdef Operation executable_kernel_operation(GraphState state, NodeRecord record, config, kernel, tuple args)

cdef tuple read_shape(GraphState state, NodeRecord record)
cdef object read_config(GraphState state, NodeRecord record)
cdef object read_kernel(GraphState state, NodeRecord record)
