"""Device code that the driver has loaded."""

from libc.string cimport strlen
from libcpp cimport bool
from libcpp.atomic cimport atomic
from libcpp.vector cimport vector

cimport cuda_h as cu
from cuda_h cimport driver

from cuda.core._code.kernel cimport wrap_kernel
from cuda.core._code.plan cimport Plan, kernel_symbol, new_plan
from cuda.core._lifetime.handles cimport (
    AFTER_WORK, ContextRef, ContextScope, MemoryBox, MemoryRef, Ref, RelaxedCapture,
    Resource,  # no-cython-lint
)
from cuda.core._driver.runtime cimport binding, check, driver_error, skip_driver_log
from cuda.core._execution.context cimport any_context
from cuda.core._memory.buffer cimport Buffer, wrap_buffer

from cuda.core._code import elf


cdef extern from "_code/library.hpp" namespace "cuda_core" nogil:
    cdef cppclass LibraryBox(Resource):
        LibraryBox(bool wants_log)
        cu.CUresult load(const void* image, size_t size)
        const char* log()
        cu.CUlibrary handle
        atomic[bool] is_exposed


cdef extern from "<string.h>":
    const void* memmem(const void* text, size_t size, const void* word, size_t word_size)


cdef bint mentions(bytes image, const char* word) except -1:
    """Like `word in image`, which takes several times as long."""
    return memmem(<const char*>image, len(image), word, strlen(word)) != NULL


cdef bint may_print(bytes image) except -1:
    if image.startswith(b"\x7fELF"):
        if (symbols := elf.symbols(image)) is not None:
            image = symbols[1]  # Only the names need be searched, as a cubin calls these functions by symbol.
    elif b".version" not in image[:4096]:  # A fatbin may be compressed.
        return True
    return mentions(image, "vprintf") or mentions(image, "__assertfail")


cdef class Library:
    """A cubin, fatbin or PTX image, loaded for every context. Its bounds must have been checked."""

    cdef Ref[LibraryBox] box
    cdef bint may_print
    cdef dict plans  # By the names that have found them, and by their handles.

    def __cinit__(self, bytes image not None):
        self.plans, self.may_print = {}, may_print(image)
        self.box.reset(new LibraryBox(not image.startswith(b"\x7fELF")))
        self.found(self.box.get().load(<const char*>image, len(image)), "Loading device code")

    cdef bint found(self, cu.CUresult status, const char* operation) except -1:
        """Whether a look-up succeeded. Loading is lazy, so any call may be the one that meets the JIT's errors."""
        if status == cu.CUDA_ERROR_NOT_FOUND:
            skip_driver_log()
        elif status != cu.CUDA_SUCCESS:
            error = driver_error(status, operation)
            error.args = (f"{error}\n{self.box.get().log().decode(errors='replace')}".strip(),)
            raise error
        return status == cu.CUDA_SUCCESS

    @property
    def handle(self) -> CUlibrary:
        self.box.get().is_exposed.store(True)
        return binding("CUlibrary", <size_t>self.box.get().handle)

    @property
    def address(self) -> int:
        """The handle's value, for display. Unlike `handle`, it leaves the library ours to unload."""
        return <size_t>self.box.get().handle

    def get_module(self) -> CUmodule:
        cdef ContextRef context = any_context("ObjectCode.get_module")
        cdef ContextScope scope
        cdef RelaxedCapture relaxed
        cdef cu.CUmodule module = NULL
        check(scope.enter(context), "ObjectCode.get_module")
        relaxed.enter()
        self.found(driver.cuLibraryGetModule(&module, self.box.get().handle), "ObjectCode.get_module")
        return binding("CUmodule", <size_t>module)

    def kernel_symbols(self) -> list[str]:
        cdef RelaxedCapture relaxed
        cdef unsigned count = 0
        cdef vector[cu.CUkernel] kernels
        relaxed.enter()
        self.found(driver.cuLibraryGetKernelCount(&count, self.box.get().handle), "Listing kernels")
        kernels.resize(count)
        if count:
            self.found(
                driver.cuLibraryEnumerateKernels(kernels.data(), count, self.box.get().handle), "Listing kernels"
            )
        return [kernel_symbol(kernel) for kernel in kernels]

    def find_kernel(self, symbol: str, alias: str, code: ObjectCode) -> Kernel | None:
        """The kernel with that symbol, which from now on is also known as `alias`."""
        cdef RelaxedCapture relaxed
        cdef cu.CUkernel kernel
        cdef bytes name = symbol.encode(errors="surrogateescape")
        relaxed.enter()
        if not self.found(driver.cuLibraryGetKernel(&kernel, self.box.get().handle, name), "get_kernel"):
            return None
        cdef Plan plan = new_plan(kernel, self.box.get(), symbol)
        plan.may_print, plan.is_ours = self.may_print, True
        plan = self.plans[alias] = self.plans.setdefault(<size_t>kernel, plan)
        return wrap_kernel(plan, code)

    def known_kernel(self, key: object, code: ObjectCode) -> Kernel | None:
        """The kernel that was found before under this name, or that has this address."""
        plan = self.plans.get(key)
        return None if plan is None else wrap_kernel(<Plan>plan, code)

    def find_global(self, symbol: str) -> Buffer | None:
        """The variable's memory in the current context."""
        cdef ContextRef context = any_context("get_global")
        cdef ContextScope scope
        cdef RelaxedCapture relaxed
        cdef cu.CUdeviceptr address
        cdef size_t size
        cdef bytes name = symbol.encode(errors="surrogateescape")
        cdef MemoryRef memory
        check(scope.enter(context), "get_global")
        relaxed.enter()
        if not self.found(driver.cuLibraryGetGlobal(&address, &size, self.box.get().handle, name), "get_global"):
            return None
        memory.reset(new MemoryBox(address, size, AFTER_WORK))
        memory.get().owner.reset(self.box.get())
        memory.get().reachable_from.store(context.get().device)
        return wrap_buffer(Buffer, memory.get(), None)
