"""The parameters of kernel nodes."""

cimport cython
from cpython.sequence cimport PySequence_Fast_ITEMS
from libc.string cimport memset
from libcpp.vector cimport vector

cimport cuda_h as cu
from cuda_h cimport driver

from cuda.core._code.kernel cimport Kernel, wrap_kernel
from cuda.core._code.plan cimport Plan, kernel_symbol, new_plan
from cuda.core._driver.runtime cimport check, skip_driver_log
from cuda.core._launch.arguments cimport ArgumentBuffer, register_packer
from cuda.core._launch.config cimport LaunchConfig, NativeConfig
from cuda.core._launch.launch cimport prepare
from cuda.core._launch.packer cimport Argument, Packer, pack_bytes
from cuda.core._lifetime.handles cimport PythonBox, ResourceRef, Submission
from cuda.core.graph._operations cimport empty_operation
from cuda.core.graph._state cimport GraphState, KernelUses, NodeRecord, Operation, untracked
from cuda.core.graph.boxes cimport Locked


@cython.no_gc
cdef class KernelOperation(Operation):
    cdef vector[char] arguments
    cdef vector[void*] pointers
    cdef vector[cu.CUlaunchAttribute] attributes
    cdef tuple stale  # The ids of attributes that an update starts by clearing.

    cdef int before_update(self, cu.CUgraphNode node) except -1:
        cdef cu.CUlaunchAttributeValue value
        cdef cu.CUlaunchAttributeID name
        for name in self.stale:
            memset(&value, 0, sizeof(value))
            if name == cu.CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT:
                value.sharedMemCarveout = <unsigned>cu.CU_SHAREDMEM_CARVEOUT_DEFAULT
            if driver.cuGraphKernelNodeSetAttribute(node, name, &value) != cu.CUDA_SUCCESS:
                skip_driver_log()  # The kernel itself fixes the value.
        return 0

    cdef int configure(self, cu.CUgraphNode node) except -1:
        for attribute in self.attributes:
            check(driver.cuGraphKernelNodeSetAttribute(node, attribute.id, &attribute.value), "Configuring a kernel")
        return 0


class PackedArgument(bytes):
    """An argument that a node has already, and so needs no checks."""


cdef class Repacker(Packer):
    cdef int pack(self, object value, Argument* argument) except -1:
        return pack_bytes(argument, <const char*>value, len(value), "an argument")


register_packer(PackedArgument, Repacker())


cdef Operation kernel_operation(GraphState state, NodeRecord record, config, kernel, tuple args):
    """A launch for a new node, or for `record`, checked as `launch` checks it."""
    cdef KernelOperation operation = KernelOperation.__new__(KernelOperation)
    cdef KernelUses uses = KernelUses.__new__(KernelUses)
    cdef Submission work
    cdef NativeConfig native
    cdef ArgumentBuffer packed
    operation.context = state.context_for(record)
    check(work.begin_node(operation.context), "Adding a kernel node")
    prepare(&work, config, kernel, PySequence_Fast_ITEMS(args), len(args), &native, &packed)
    if not native.gridDimX:
        if record is not None:
            raise ValueError("A kernel node cannot have an empty grid. To skip it, use graph[node].disable().")
        return empty_operation(state)
    operation.arguments.assign(packed.bytes, packed.bytes + (<Kernel>kernel).plan.size)
    operation.pointers.reserve(len(args))
    for parameter in (<Kernel>kernel).plan.parameters:
        operation.pointers.push_back(operation.arguments.data() + parameter.offset)
    for index in range(native.numAttrs):
        # This one only loosens the order in a stream. In a graph the edges give the order.
        if native.attrs[index].id != cu.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION:
            operation.attributes.push_back(native.attrs[index])

    cdef cu.CUDA_KERNEL_NODE_PARAMS_v3* params = &operation.params.kernel
    operation.params.type = cu.CU_GRAPH_NODE_TYPE_KERNEL
    params.kern, params.ctx = (<Kernel>kernel).plan.kernel, operation.context.get().handle
    params.gridDimX, params.gridDimY, params.gridDimZ = native.gridDimX, native.gridDimY, native.gridDimZ
    params.blockDimX, params.blockDimY, params.blockDimZ = native.blockDimX, native.blockDimY, native.blockDimZ
    params.sharedMemBytes, params.kernelParams = native.sharedMemBytes, operation.pointers.data()
    uses.box.reset(work.take().get())
    uses.kernel, uses.arguments, uses.cluster, uses.attributes = kernel, untracked(args), (1, 1, 1), ()
    if native.numAttrs:
        uses.cluster = config.cluster or (1, 1, 1)
        uses.attributes = tuple([attribute.id for attribute in operation.attributes])
    operation.uses, operation.stale = uses, ()
    return operation


cdef Operation kernel_update(GraphState state, NodeRecord record, config, kernel, args):
    """The node's launch with some parts replaced."""
    cdef KernelUses uses, old = state.uses_of(record) or KernelUses()
    if kernel is not None and args is None:
        raise ValueError("A new kernel needs its arguments: pass args, or args=() if it has none.")
    if kernel is None:
        kernel = read_kernel(state, record)
    # A node that we gave no attributes has none to clear.
    is_plain = config is not None and old.attributes == () and not state.tree.may_change_unseen
    current = None if is_plain else read_config(state, record)
    values = read_arguments(state, record, kernel) if args is None else tuple(args)
    wanted = current if config is None else config
    cdef KernelOperation operation = kernel_operation(state, record, wanted, kernel, values)
    uses = operation.uses
    if args is None:
        uses.box, uses.arguments = old.box, old.arguments
    if config is None:
        uses.attributes = old.attributes
    elif not is_plain:
        operation.stale = old.attributes or ()
        operation.stale += (cu.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,) * (current.cluster is not None)
        operation.stale += (cu.CU_LAUNCH_ATTRIBUTE_COOPERATIVE,) * current.is_cooperative
    return operation


cdef cu.CUDA_KERNEL_NODE_PARAMS_v2 read_params(GraphState state, NodeRecord record) except *:
    cdef cu.CUDA_KERNEL_NODE_PARAMS_v2 params
    memset(&params, 0, sizeof(params))
    check(driver.cuGraphKernelNodeGetParams(state.node_of(record), &params), "Reading a kernel node")
    return params


cdef tuple read_shape(GraphState state, NodeRecord record):
    """The grid, the block, the bytes of shared memory and the kernel's handle."""
    cdef Locked locked
    state.lock(locked)
    params = read_params(state, record)
    grid = params.gridDimX, params.gridDimY, params.gridDimZ
    block = params.blockDimX, params.blockDimY, params.blockDimZ
    return grid, block, params.sharedMemBytes, <size_t>params.kern or <size_t>params.func


cdef object read_config(GraphState state, NodeRecord record):
    cdef Locked locked
    cdef cu.CUlaunchAttributeValue value
    cdef const char* what = "Reading a kernel node"
    state.lock(locked)
    grid, block, shmem_size, _ = read_shape(state, record)
    check(driver.cuGraphKernelNodeGetAttribute(record.node, cu.CU_LAUNCH_ATTRIBUTE_COOPERATIVE, &value), what)
    is_cooperative, cluster = value.cooperative != 0, None
    memset(&value, 0, sizeof(value))
    check(driver.cuGraphKernelNodeGetAttribute(record.node, cu.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, &value), what)
    if value.clusterDim.x * value.clusterDim.y * value.clusterDim.z > 1:
        cluster = (value.clusterDim.x, value.clusterDim.y, value.clusterDim.z)
        grid = tuple([blocks // size for blocks, size in zip(grid, cluster)])
    return LaunchConfig(grid, cluster, block, shmem_size, is_cooperative)


cdef Operation executable_kernel_operation(GraphState state, NodeRecord record, config, kernel, tuple args):
    """A launch for an executable's node, which must keep its cluster and whether it is cooperative."""
    operation = kernel_operation(state, record, config, kernel, args)
    cdef KernelUses uses = state.uses_of(record)
    if uses is not None and uses.attributes == () and not state.tree.may_change_unseen:
        if not (<LaunchConfig>config).cluster_size.x and not (<LaunchConfig>config).is_cooperative:
            return operation
    fixed = read_config(state, record)
    if ((config.cluster or (1, 1, 1)), config.is_cooperative) != (fixed.cluster or (1, 1, 1), fixed.is_cooperative):
        raise NotImplementedError(
            f"An executable node keeps cluster={fixed.cluster} and is_cooperative={fixed.is_cooperative}. "
            "To change them, update the definition's node and instantiate it again."
        )
    return operation


cdef object read_kernel(GraphState state, NodeRecord record):
    cdef Locked locked
    cdef ResourceRef library
    state.lock(locked)
    params = read_params(state, record)
    if (uses := state.uses_of(record)) is not None:
        return (<KernelUses>uses).kernel
    if params.kern == NULL:
        raise RuntimeError("This node runs another library's function, for which there is no Kernel.")
    library.reset(new PythonBox(state.inherited))
    return wrap_kernel(new_plan(params.kern, library.get(), kernel_symbol(params.kern)), None)


cdef tuple read_arguments(GraphState state, NodeRecord record, Kernel kernel):
    params = read_params(state, record)
    cdef Plan plan = kernel.made_plan()
    if params.kernelParams == NULL and plan.parameters.size():
        raise ValueError("Another library packed this node's arguments, so they cannot be reused: pass args.")
    values = [(<char*>params.kernelParams[i])[:plan.parameters[i].size] for i in range(plan.parameters.size())]
    return tuple(map(PackedArgument, values))
