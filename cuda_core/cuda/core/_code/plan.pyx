"""All that is learnt about a loaded kernel, once for every `Kernel` that stands for it."""

cimport cython
from libc.string cimport memset

from cuda_h cimport driver

from cuda.core._driver.runtime cimport check, skip_driver_log
from cuda.core._execution.context cimport any_context
from cuda.core._lifetime.handles cimport (
    ContextRef, ContextScope, RelaxedCapture, fault_label, open_pending_work, primary_context, send_pending,
)

from cuda.core._arrays.dtypes import ELEMENTS


cdef extern from "_driver/driver.hpp":
    int loaded_version "cuda_core::driver_version"()

cdef extern from "_execution/batch_graphs.hpp" namespace "cuda_core":
    void forget_batch_graphs(const Resource* library)


cdef dict KINDS = {
    "unknown": UNKNOWN,
    "integer": INTEGER,
    "word": WORD,
    "pointer": POINTER,
    "bool": BOOL,
    "float16": FLOAT16,
    "bfloat16": BFLOAT16,
    "float32": FLOAT32,
    "float64": FLOAT64,
    "record": RECORD,
    "array": ARRAY,
}
cdef dict LAYOUTS = {"any": ANY_STRIDES, "span": SPAN, "right": RIGHT, "left": LEFT, "stride": STRIDE}


@cython.final
cdef class Plan:
    """A kernel's handle, the layout and types of its arguments, and the launches that devices accept for it."""

    cdef int make(self, object code) except -1:
        """Work out the offset, size and type of each parameter, with the types from an `ObjectCode` if there is one.

        This is put off until the kernel's first use, because asking the driver loads the kernel into a context.
        """
        cdef vector[Parameter] parameters = read_layout(self.kernel)
        cdef vector[Shape] shapes
        signature = None
        if code is not None:
            sizes = tuple([parameters[index].size for index in range(parameters.size())])
            signature = code._signature(self.symbol, sizes)
        for index, known in enumerate(() if signature is None else signature.parameters):
            add_type(&parameters[index], known, signature.is_partial)
            if parameters[index].kind == ARRAY:
                shapes.reserve(parameters.size())  # So that the pointers into it stay valid.
                shapes.push_back(shape_of(known.shape, f"{signature}: argument {index + 1}"))
                parameters[index].shape = &shapes.back()
        with cython.critical_section(self):
            if not self.is_made.load():
                self.shapes.swap(shapes)
                self.parameters, self.signature, self.fitting_records = parameters, signature, set()
                self.size = parameters.back().offset + parameters.back().size if parameters.size() else 0
                self.is_made.store(True)
        return 0

    cdef cu.CUfunction function(self) except NULL:
        """What the occupancy calls take for the kernel in the current context. It is not kept, as that can be reset."""
        cdef cu.CUfunction function = <cu.CUfunction>self.kernel
        if loaded_version() < 12090:
            check(driver.cuKernelGetFunction(&function, self.kernel), "Occupancy")
        return function

    cdef int attribute(self, int attribute, int device) except? -2:
        cdef RelaxedCapture relaxed
        cdef int value
        relaxed.enter()
        check(
            driver.cuKernelGetAttribute(&value, <cu.CUfunction_attribute>attribute, self.kernel, device),
            "Reading a kernel attribute",
        )
        return value

    cdef int set_attribute(self, int attribute, int device, int value) except -1:
        cdef RelaxedCapture relaxed
        cdef ContextRef context
        if open_pending_work.load():  # A batch has checked its launches against the old value.
            check(primary_context(device, context), "Setting a kernel attribute")
            check(send_pending(context.get()[0]), "Sending a batch")
        forget_batch_graphs(self.library.get())
        relaxed.enter()
        check(
            driver.cuKernelSetAttribute(<cu.CUfunction_attribute>attribute, value, self.kernel, device),
            "Setting a kernel attribute",
        )
        self.accepted[device].shared_bytes = 0  # The limits may have changed, so the next launch checks them again.
        memset(self.proven_blocks, 0, sizeof(self.proven_blocks))
        return 0

    cdef long allow_shared_memory(self, int device, size_t size) except? -2:
        """Let the kernel use `size` bytes of dynamic shared memory if the device has them, and return its limit."""
        cdef int allowed = self.attribute(cu.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, device)
        if size > <size_t>allowed:
            # Allow all there is, so that two threads which ask for different sizes cannot lower each other's limit.
            check(
                driver.cuDeviceGetAttribute(&allowed, cu.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, device),
                "Reading a device property",
            )
            allowed -= self.attribute(cu.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, device)
            if size <= <size_t>allowed:
                self.set_attribute(cu.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, device, allowed)
        return allowed


cdef Plan new_plan(cu.CUkernel kernel, Resource* library, str symbol):
    cdef Plan plan = Plan.__new__(Plan)
    plan.kernel, plan.symbol, plan.may_print = kernel, symbol, True
    plan.library.reset(library)
    return plan


cdef int add_type(Parameter* parameter, known, bint is_partial) except -1:
    """Copy `known`, a `signature.Parameter`, into the C struct that the launch path reads."""
    scalar = known.scalar or ""
    parameter.kind, parameter.is_const = KINDS[known.kind], known.is_const
    if parameter.kind == RECORD and is_partial and not scalar:
        parameter.kind = UNKNOWN_RECORD
    parameter.scalar, parameter.lanes, parameter.is_complex = ELEMENTS.get(scalar, 0), known.lanes, known.is_complex
    parameter.pointee_size = min(known.pointee_size, 0xFFFFFFFF)
    parameter.alignment_mask = max(known.pointee_alignment, 1) - 1
    parameter.is_number = known.pointee is not None and (known.lanes == 1 or known.is_complex)
    if parameter.kind == POINTER:
        parameter.sign = 1
    else:
        parameter.sign = -1 if scalar.startswith("int") else 1 if scalar.startswith("uint") else 0
    return 0


cdef Shape shape_of(known, str role) except *:
    """Copy `known`, a `shapes.Shape`, into the C struct that the launch path reads."""
    cdef Shape shape
    bits = int(known.index_type.lstrip("uint"))
    shape.layout, shape.rank = LAYOUTS[known.layout], len(known.extents)
    shape.index_size, shape.is_signed = bits // 8, known.index_type.startswith("int")
    shape.index_limit = (1 << min(bits - shape.is_signed, 63)) - 1
    shape.label = fault_label(role.encode(errors="replace")) if shape.layout == ANY_STRIDES else 0
    for axis, extent in enumerate(known.extents):
        shape.extents[axis] = extent
    return shape


cdef str kernel_symbol(cu.CUkernel handle):
    cdef const char* name
    check(driver.cuKernelGetName(&name, handle), "Reading a kernel's name")
    return name.decode(errors="replace")


cdef vector[Parameter] read_layout(cu.CUkernel kernel) except *:
    cdef ContextRef context = any_context("Reading a kernel's parameters")
    cdef ContextScope scope
    cdef RelaxedCapture relaxed
    cdef vector[Parameter] plan
    cdef size_t offset, size
    cdef cu.CUresult status
    cdef Parameter parameter
    memset(&parameter, 0, sizeof(parameter))
    parameter.is_const = True
    check(scope.enter(context), "Reading a kernel's parameters")
    relaxed.enter()
    # The driver tells the count only by refusing the index after the last.
    while (status := driver.cuKernelGetParamInfo(kernel, plan.size(), &offset, &size)) != cu.CUDA_ERROR_INVALID_VALUE:
        check(status, "Reading a kernel's parameters")
        parameter.offset, parameter.size = offset, size
        plan.push_back(parameter)
    skip_driver_log()
    return plan
