"""Kernels, and the plan by which `launch` lays out their arguments."""

cimport cython
from libc.string cimport memset

from cuda_h cimport driver

from cuda.core._lifetime.handles cimport ContextRef, ContextScope, PythonBox, RelaxedCapture
from cuda.core._driver.runtime cimport as_address, binding, check, skip_driver_log
from cuda.core._execution.context cimport any_context

from _weakref import ref

from cuda.core._arrays.dtypes import ELEMENTS
from cuda.core._support import upward
from cuda.core._support.lazy import LazyModule

_attributes = LazyModule("cuda.core._code.attributes")
_occupancy = LazyModule("cuda.core._code.occupancy")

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
}
# Maps the handle and symbol of each kernel whose `handle` was read to a weak reference to its `ObjectCode`. With it,
# `Kernel.from_handle` finds the parameter types again.
cdef dict code_by_handle = {}


cdef class Kernel:
    """A `__global__` function, ready to launch on any device. It pickles as its code and name."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise RuntimeError("Kernel objects are not constructed directly: use ObjectCode.get_kernel().")

    cdef int make_plan(self) except -1:
        """Work out the offset, size and type of each parameter, once.

        This is put off until the kernel's first use, because asking the driver loads the kernel into a context.
        """
        if self.has_plan.load():
            return 0
        cdef vector[Parameter] plan = read_layout(self.kernel)
        signature = None
        if self.code is not None:
            sizes = tuple([plan[index].size for index in range(plan.size())])
            signature = self.code._signature(self.symbol, sizes)
        for index, known in enumerate(() if signature is None else signature.parameters):
            add_type(&plan[index], known, signature.is_partial)
        with cython.critical_section(self):
            if not self.has_plan.load():
                self.plan, self.known_signature, self.fitting_records = plan, signature, set()
                self.plan_bytes = plan.back().offset + plan.back().size if plan.size() else 0
                self.has_plan.store(True)
        return 0

    cdef str describe(self):
        """Return the text that names the kernel in an error message."""
        return self.symbol if self.known_signature is None else str(self.known_signature)

    cdef str spelling(self, size_t index):
        """Return the text that names a parameter's type in an error message."""
        if self.plan[index].kind == UNKNOWN:
            return f"{self.plan[index].size} bytes of unknown type"
        return self.known_signature.parameters[index].spelling

    @staticmethod
    def from_handle(handle: int | CUkernel, mod: ObjectCode | None = None) -> Kernel:
        """Wrap a `CUkernel` that the driver has already loaded.

        Args:
            handle: The kernel. If it is the `handle` of a `Kernel`, that kernel's code is found and stays loaded.
            mod: The code that holds the kernel, which then stays loaded. Without it, the caller must keep the
                kernel's library loaded, and the types of its parameters are not known.
        """
        cdef cu.CUkernel kernel = <cu.CUkernel>as_address(handle, "A kernel handle")
        cdef ResourceRef keeper
        if mod is not None and not hasattr(mod, "_signature"):
            raise TypeError(f"mod must be an ObjectCode or None, not {type(mod).__name__}")
        symbol = kernel_symbol(kernel)
        if (known := code_by_handle.get((<size_t>kernel, symbol))) is not None:
            mod = known() or mod
        keeper.reset(new PythonBox(mod))
        return wrap_kernel(kernel, keeper.get(), mod, symbol)

    @property
    def handle(self) -> CUkernel:
        """The driver's handle."""
        if self.code is not None:
            remember_code((<size_t>self.kernel, self.symbol), self.code)
        return binding("CUkernel", <size_t>self.kernel)

    @property
    def name(self) -> str:
        """The kernel's symbol, which is mangled unless it was declared `extern "C"`."""
        return self.symbol

    @property
    def signature(self) -> Signature | None:
        """The parameters' types, as far as they are known, or None if only their sizes are known."""
        self.make_plan()
        return self.known_signature

    @property
    def num_arguments(self) -> int:
        """How many arguments the kernel takes."""
        self.make_plan()
        return self.plan.size()

    @property
    def arguments_info(self) -> list[ParamInfo]:
        """The offset and size in bytes of each parameter."""
        self.make_plan()
        return [_attributes.ParamInfo(parameter.offset, parameter.size) for parameter in self.plan]

    @property
    def attributes(self) -> KernelAttributes:
        """Registers, shared memory and the like, on the current device. Index it with a device for another."""
        return _attributes.KernelAttributes(self)

    @property
    def occupancy(self) -> KernelOccupancy:
        """Calculators for how many blocks and clusters fit on the current device."""
        return _occupancy.occupancy_of(self, <size_t>self.kernel)

    def _get_attribute(self, int attribute, int device) -> int:
        cdef RelaxedCapture relaxed
        cdef int value
        relaxed.enter()
        check(
            driver.cuKernelGetAttribute(&value, <cu.CUfunction_attribute>attribute, self.kernel, device),
            "Reading a kernel attribute",
        )
        return value

    def _set_attribute(self, int attribute, int device, int value) -> None:
        cdef RelaxedCapture relaxed
        relaxed.enter()
        check(
            driver.cuKernelSetAttribute(<cu.CUfunction_attribute>attribute, value, self.kernel, device),
            "Setting a kernel attribute",
        )
        self.accepted[device].shared_bytes = 0  # The limit may have changed, so the next launch checks it again.

    def __eq__(self, other: object) -> bool:
        return self.kernel == (<Kernel>other).kernel if isinstance(other, Kernel) else NotImplemented

    def __hash__(self) -> int:
        return hash(<size_t>self.kernel)

    def _repr_html_(self) -> str:
        return upward.tables.kernel_table(self)

    def __repr__(self) -> str:
        return f"<Kernel handle={<size_t>self.kernel:#x}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if self.code is None:
            raise TypeError("This Kernel came from a bare handle, so it has no code to pickle.")
        return self.code.get_kernel, (self.symbol,)


cdef Kernel wrap_kernel(cu.CUkernel handle, Resource* library, object code, str symbol):
    cdef Kernel kernel = Kernel.__new__(Kernel)
    kernel.kernel, kernel.code, kernel.symbol = handle, code, symbol
    kernel.library.reset(library)
    return kernel


cdef int remember_code(tuple key, object code) except -1:
    if (known := code_by_handle.get(key)) is None or known() is not code:
        code_by_handle[key] = ref(code, lambda gone: code_by_handle.get(key) is gone and code_by_handle.pop(key, None))
    return 0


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
