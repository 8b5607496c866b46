"""Kernels."""

cimport cython

cimport cuda_h as cu

from cuda.core._code.occupancy cimport occupancy_of
from cuda.core._code.plan cimport UNKNOWN, kernel_symbol, new_plan
from cuda.core._driver.attribute_rows cimport AttributeOwner, attribute_owner
from cuda.core._driver.runtime cimport as_address, binding
from cuda.core._execution.context cimport current_device
from cuda.core._lifetime.handles cimport PythonBox, ResourceRef

from _weakref import ref

from cuda.core._support import upward
from cuda.core._support.lazy import LazyModule

_attributes = LazyModule("cuda.core._code.attributes")

# Maps the handle and symbol of each kernel whose `handle` was read to a weak reference to its `ObjectCode`. With it,
# `Kernel.from_handle` finds the parameter types again.
cdef dict code_by_handle = {}
cdef Plan NO_PLAN = new_plan(NULL, NULL, "")


cdef class Kernel:
    """A `__global__` function, ready to launch on any device. It pickles as its code and name."""

    def __cinit__(self):
        self.plan = NO_PLAN

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise RuntimeError("Kernel objects are not constructed directly: use ObjectCode.get_kernel().")

    cdef Plan made_plan(self):
        if not self.plan.is_made.load():
            self.plan.make(self.code)
        return self.plan

    cdef str describe(self):
        """Return the text that names the kernel in an error message."""
        return self.plan.symbol if self.plan.signature is None else str(self.plan.signature)

    cdef str spelling(self, size_t index):
        """Return the text that names a parameter's type in an error message."""
        if self.plan.parameters[index].kind == UNKNOWN:
            return f"{self.plan.parameters[index].size} bytes of unknown type"
        return self.plan.signature.parameters[index].spelling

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
        if (loaded := loaded_kernel(mod, kernel)) is not None:
            return loaded
        symbol = kernel_symbol(kernel)
        if mod is not None and not mod._holds(symbol):
            import warnings

            warnings.warn(f"mod does not hold the kernel {symbol}, so it cannot keep that loaded.", stacklevel=1)
            mod = None
        if (known := code_by_handle.get((<size_t>kernel, symbol))) is not None:
            mod = known() or mod
            if (loaded := loaded_kernel(mod, kernel)) is not None:
                return loaded
        keeper.reset(new PythonBox(mod))
        return wrap_kernel(new_plan(kernel, keeper.get(), symbol), mod)

    @property
    def handle(self) -> CUkernel:
        """The driver's handle."""
        if self.code is not None:
            remember_code((<size_t>self.plan.kernel, self.plan.symbol), self.code)
        return binding("CUkernel", <size_t>self.plan.kernel)

    @property
    def name(self) -> str:
        """The kernel's symbol, which is mangled unless it was declared `extern "C"`."""
        return self.plan.symbol

    @property
    def object_code(self) -> ObjectCode | None:
        """The code that holds the kernel, and so the variables that it sees. It is None for a bare handle."""
        return self.code

    @property
    def signature(self) -> Signature | None:
        """The parameters' types, as far as they are known, or None if only their sizes are known."""
        return self.made_plan().signature

    @property
    def num_arguments(self) -> int:
        """How many arguments the kernel takes."""
        return self.made_plan().parameters.size()

    @property
    def arguments_info(self) -> list[ParamInfo]:
        """The offset and size in bytes of each parameter."""
        cdef Plan plan = self.made_plan()
        return [_attributes.ParamInfo(parameter.offset, parameter.size) for parameter in plan.parameters]

    @property
    def attributes(self) -> KernelAttributes:
        """Registers, shared memory and the like, on the current device. Index it with a device for another."""
        if self.known_attributes is None:
            made = attribute_owner(_attributes.KernelAttributes, read_attribute, write_attribute, self.plan, -1)
            with cython.critical_section(self):
                self.known_attributes = self.known_attributes or made
        return self.known_attributes

    @property
    def occupancy(self) -> KernelOccupancy:
        """Calculators for how many blocks and clusters fit on the current device."""
        with cython.critical_section(self):
            if self.known_occupancy is None:
                self.known_occupancy = occupancy_of(self.plan)
            return self.known_occupancy

    def __eq__(self, other: object) -> bool:
        return self.plan.kernel == (<Kernel>other).plan.kernel if isinstance(other, Kernel) else NotImplemented

    def __hash__(self) -> int:
        return hash(<size_t>self.plan.kernel)

    def _repr_html_(self) -> str:
        return upward.tables.kernel_table(self)

    def __repr__(self) -> str:
        return f"<Kernel handle={<size_t>self.plan.kernel:#x}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if self.code is None:
            raise TypeError("This Kernel came from a bare handle, so it has no code to pickle.")
        return self.code.get_kernel, (self.plan.symbol,)


cdef Kernel wrap_kernel(Plan plan, object code):
    cdef Kernel kernel = Kernel.__new__(Kernel)
    kernel.plan, kernel.code = plan, code
    return kernel


cdef object loaded_kernel(object code, cu.CUkernel kernel):
    """The kernel with that handle if `code.get_kernel` has given it out, and otherwise None."""
    if code is None:
        return None
    try:
        library = code._library
    except AttributeError:
        raise TypeError(f"mod must be an ObjectCode or None, not {type(code).__name__}") from None
    return None if library is None else library.known_kernel(<size_t>kernel, code)


cdef int remember_code(tuple key, object code) except -1:
    if (known := code_by_handle.get(key)) is None or known() is not code:
        code_by_handle[key] = ref(code, lambda gone: code_by_handle.get(key) is gone and code_by_handle.pop(key, None))
    return 0


cdef object read_attribute(AttributeOwner owner, int code):
    return (<Plan>owner.subject).attribute(code, current_device() if owner.device < 0 else owner.device)


cdef int write_attribute(AttributeOwner owner, int code, object value) except -1:
    return (<Plan>owner.subject).set_attribute(code, current_device() if owner.device < 0 else owner.device, value)
