# cython: binding=True
"""`launch`: the tuned path."""

from cpython.sequence cimport PySequence_Fast_ITEMS
from libc.stdint cimport INT32_MAX, UINT16_MAX, uint32_t

cimport cuda_h as cu
from cuda_h cimport driver

from cuda.core._code.kernel cimport Kernel
from cuda.core._code.plan cimport ANY_STRIDES, ARRAY, MAX_PROVEN_BLOCKS, Accepted, Plan
from cuda.core._driver.runtime cimport check, driver_error
from cuda.core._execution.batch cimport Batch, BatchBox
from cuda.core._execution.stream cimport Stream, begin_bare_on
from cuda.core._launch.arguments cimport pack_arguments
from cuda.core._launch.config cimport LaunchConfig, threads_in
from cuda.core._lifetime.handles cimport any_capture
from cuda.core._lifetime.queueing cimport handle_of
from cuda.core._lifetime.waiting cimport check_for_fault

from cuda.core._support.lazy import LazyModule

_limits = LazyModule("cuda.core._launch.limits")


cdef extern from "Python.h":
    ctypedef object (*PyCFunction)(object, object)
    ctypedef struct PyMethodDef:
        const char* ml_name
        PyCFunction ml_meth
        int ml_flags
        const char* ml_doc

    enum:
        METH_FASTCALL
        METH_KEYWORDS

    object PyCFunction_NewEx(PyMethodDef*, PyObject* self, object module)
    object PyObject_Vectorcall(object, PyObject** arguments, size_t count, PyObject* names)


cdef enum:
    MAX_BLOCK_DEPTH = 64


cdef class Observer:
    """Stands in for a stream, and has its method `_launch(config, kernel, arguments)` called for each launch."""


cdef int prepare(
    Submission* work,
    object config,
    object kernel,
    PyObject** values,
    size_t count,
    NativeConfig* native,
    ArgumentBuffer* packed,
) except -1:
    """Check a launch or a kernel node, and fill in its configuration and arguments. `work` has begun."""
    if not isinstance(config, LaunchConfig):
        raise TypeError(f"config must be a LaunchConfig, not {type(config).__name__}")
    if not isinstance(kernel, Kernel):
        raise TypeError(f"kernel must be a Kernel, from Program.kernel(), not {type(kernel).__name__}")
    (<LaunchConfig>config).fill(native)
    pack_arguments(<Kernel>kernel, values, count, work, packed)
    if (<Kernel>kernel).plan.shapes.size():
        mark_arrays((<Kernel>kernel).plan, packed.bytes, (<LaunchConfig>config).is_cooperative)
    cdef Accepted* accepted = &(<Kernel>kernel).plan.accepted[work.context.device]
    if not (
        0 < threads_in(native) <= accepted.threads
        and native.sharedMemBytes <= accepted.shared_bytes
        and native.blockDimZ <= MAX_BLOCK_DEPTH
        and native.gridDimX <= INT32_MAX
        and max(native.gridDimY, native.gridDimZ) <= UINT16_MAX
    ):
        check(work.enter(), "launch")
        _limits.check_shape(kernel, config, work.context.device)
    if work.is_capturing:
        work.hold((<Kernel>kernel).plan.library.get())
        if native.numAttrs:  # A refusal by the driver would end the capture.
            _limits.check_attributes(kernel, config, work.context.device)
    native.hStream = handle_of(work[0])
    return 0


cdef void mark_arrays(Plan plan, char* arguments, bint is_cooperative) noexcept:
    """Tell each `cuda_core::Array`, in the top bit of its label, whether a thread that ends can stall the grid."""
    cdef size_t index
    for index in range(plan.parameters.size()):
        parameter = &plan.parameters[index]
        if parameter.kind == ARRAY and parameter.shape.layout == ANY_STRIDES:
            arguments[parameter.offset + parameter.size - 1] = <char>(128 if is_cooperative else 0)


cdef int submit(
    object stream, object config, object kernel, PyObject** values, size_t count, bint has_graph_pools
) except -1:
    """`has_graph_pools` says that the stream's library looks after the arrays in its own captures, as torch does."""
    cdef Submission work
    cdef NativeConfig native
    cdef ArgumentBuffer packed
    cdef cu.CUlaunchConfig* shape = <cu.CUlaunchConfig*>&native
    cdef cu.CUresult status
    if type(stream) is Batch:
        (<Batch>stream).begin(work, "launch")
    elif type(stream) is not Stream and isinstance(stream, Observer):
        return observe(stream, config, kernel, values, count)
    else:
        begin_bare_on(work, stream, "launch")
    if work.is_capturing and has_graph_pools:
        work.is_in_libraries_graph = not any_capture()
    check_for_fault(work, "launch")
    prepare(&work, config, kernel, values, count, &native, &packed)
    if not native.gridDimX:
        return check(work.finish(), "launch")
    cdef Plan plan = (<Kernel>kernel).plan
    if work.pending != NULL and not is_proven(plan, &native):
        check(work.stop_pending(), "Sending a batch")
    if plan.may_print:
        work.stream.get().note_printing()
    if work.pending != NULL:
        if plan.may_print:
            (<BatchBox*>work.pending).may_print.store(True)
        status = (<BatchBox*>work.pending).add_launch(
            work, shape[0], plan.kernel, plan.library.get(), packed.bytes, plan.size, packed.pointers, count)
        return check(status, "Sending a batch")
    status = driver.cuLaunchKernelEx(shape, <cu.CUfunction>plan.kernel, packed.pointers, NULL)
    if status != cu.CUDA_SUCCESS:
        error = driver_error(status, f"Launching {(<Kernel>kernel).describe()}".encode())
        if native.numAttrs and work.enter() == cu.CUDA_SUCCESS:
            _limits.check_attributes(kernel, config, work.context.device)
        raise error
    if plan.may_print:  # Again, as another thread may have synchronised just before the launch.
        work.stream.get().note_printing()
    if type(stream) is Batch and not native.numAttrs:
        prove(plan, &native, work.context.device)
    return check(work.finish(), "launch")


cdef int observe(object observer, object config, object kernel, PyObject** values, size_t count) except -1:
    observer._launch(config, kernel, tuple([<object>values[index] for index in range(count)]))
    return 0


# A batch must refuse a launch at its line, and only the driver knows all that a kernel demands. So a launch may wait in
# a batch only if it has no attributes, and the driver has accepted the kernel with a block of that shape before.
cdef inline uint32_t shape_of_block(NativeConfig* native) noexcept:
    return native.blockDimX | native.blockDimY << 11 | native.blockDimZ << 22


cdef inline bint is_proven(Plan plan, NativeConfig* native) noexcept:
    cdef int index
    for index in range(0 if native.numAttrs else <int>MAX_PROVEN_BLOCKS):
        if plan.proven_blocks[index] == shape_of_block(native):
            return True
    return False


cdef int prove(Plan plan, NativeConfig* native, int device) except -1:
    # A kernel with a fixed size of cluster also depends on its grid.
    if plan.is_ours and not is_proven(plan, native):
        if not plan.attribute(cu.CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH, device):
            plan.proven_blocks[plan.proven_count % MAX_PROVEN_BLOCKS] = shape_of_block(native)
            plan.proven_count += 1
    return 0


def launch(stream: IsStreamType | Batch, config: LaunchConfig, kernel: Kernel, *kernel_args: object) -> None:
    """Queue `kernel` on a stream or in a batch, and return without waiting for it.

    The arguments are checked against the kernel's parameters. Numbers, and tuples of them for vector types, are
    converted by value. Buffers and arrays of any library pass their address, and an array also gives its shape and
    strides to an `Array`, `mdspan` or `span`. They are ordered with that library's work, and may be dropped as soon as
    the call returns. Structures and bytes pass by value.

    Raises:
        TypeError: The count is wrong, or an argument cannot be its parameter.
        OverflowError: A number does not fit its parameter.
        ValueError: An array is not contiguous, not aligned, or out of the device's reach.
        CUDAError: The launch exceeds a limit of the device or of the kernel, which the message names.
        IndexError: An earlier kernel on the stream has indexed an `Array` out of bounds. This one is not queued.

    Example:
        >>> source = 'extern "C" __global__ void scale(float* x, float by) { x[threadIdx.x] *= by; }'
        >>> kernel = Program(source, "c++").compile("cubin").get_kernel("scale")
        >>> x = device.to_device(np.ones(32, np.float32), stream=stream)
        >>> launch(stream, LaunchConfig(grid=1, block=32), kernel, x, 2.0)
        >>> stream.sync()
    """
    submit(stream, config, kernel, PySequence_Fast_ITEMS(kernel_args), len(kernel_args), False)


# A Cython `def` with *args builds two tuples on each call. The public `launch` is therefore the C function below, which
# reads its arguments in place. It hands calls with keywords or too few arguments to the `def` above.
cdef object plain_launch = launch


cdef object fast_launch(PyObject* module, PyObject** arguments, Py_ssize_t count, PyObject* names):
    if names != NULL or count < 3:
        return PyObject_Vectorcall(plain_launch, arguments, count, names)
    submit(<object>arguments[0], <object>arguments[1], <object>arguments[2], arguments + 3, count - 3, False)


cdef bytes documentation = f"launch(stream, config, kernel, *kernel_args)\n--\n\n{launch.__doc__}".encode()
cdef PyMethodDef definition = PyMethodDef(
    "launch", <PyCFunction><void*>fast_launch, METH_FASTCALL | METH_KEYWORDS, <const char*>documentation
)
globals()["launch"] = PyCFunction_NewEx(&definition, NULL, __name__)
