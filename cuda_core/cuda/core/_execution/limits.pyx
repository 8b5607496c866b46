"""The sizes that a context sets aside for its kernels."""

cimport cuda_h as cu
from cuda_h cimport driver

from cuda.core._driver.runtime cimport check, driver_error
from cuda.core._execution.context cimport context_on
from cuda.core._lifetime.handles cimport ContextRef, RelaxedScope, any_capture, send_pending

from cuda.core._support.values import as_integer

# Each limit, and what fixes it once it has happened.
cdef dict LIMITS = {
    "stack_size": (cu.CU_LIMIT_STACK_SIZE, None),
    "printf_fifo_size": (cu.CU_LIMIT_PRINTF_FIFO_SIZE, "printf"),
    "malloc_heap_size": (cu.CU_LIMIT_MALLOC_HEAP_SIZE, "malloc"),
    "pending_launch_count": (cu.CU_LIMIT_DEV_RUNTIME_PENDING_LAUNCH_COUNT, None),
    "l2_fetch_granularity": (cu.CU_LIMIT_MAX_L2_FETCH_GRANULARITY, None),
    "persisting_l2_cache_size": (cu.CU_LIMIT_PERSISTING_L2_CACHE_SIZE, None),
}


cdef class DeviceLimits:
    """What a device sets aside for kernels, from `Device.limits`. The driver may round a value, so read it back."""

    cdef int device

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise RuntimeError("DeviceLimits objects are not constructed directly: use Device.limits.")

    cdef size_t read(self, str name) except? 0:
        cdef RelaxedScope scope
        cdef size_t value
        check(scope.enter(context_on(self.device, "Device.limits")), "Device.limits")
        check(driver.cuCtxGetLimit(&value, LIMITS[name][0]), "Device.limits")
        return value

    cdef int write(self, str name, object wanted) except -1:
        cdef ContextRef context = context_on(self.device, "Device.limits")
        cdef RelaxedScope scope
        cdef size_t value = as_integer(name, wanted, 0, 2**63)
        limit, function = LIMITS[name]
        if any_capture(self.device):
            raise RuntimeError(f"{name} cannot change while a stream of this device is capturing a graph.")
        check(scope.enter(context), "Device.limits")
        check(send_pending(context.get()[0]), "Sending a batch")
        cdef cu.CUresult status = driver.cuCtxSetLimit(limit, value)
        if status == cu.CUDA_SUCCESS or (status == cu.CUDA_ERROR_INVALID_VALUE and value == self.read(name)):
            return 0
        error = driver_error(status, f"Setting {name} to {value}".encode())
        if status == cu.CUDA_ERROR_INVALID_VALUE:
            why = f"It is fixed once a kernel that calls {function} has run, so set it first. Otherwise that"
            error.args = (f"{error}\n{why if function else 'That'} value is out of the device's range.",)
        raise error

    @property
    def stack_size(self) -> int:
        """Bytes of stack for each thread."""
        return self.read("stack_size")

    @stack_size.setter
    def stack_size(self, value: int) -> None:
        self.write("stack_size", value)

    @property
    def printf_fifo_size(self) -> int:
        """Bytes that hold the output of `printf` until a wait. What does not fit overwrites the oldest."""
        return self.read("printf_fifo_size")

    @printf_fifo_size.setter
    def printf_fifo_size(self, value: int) -> None:
        self.write("printf_fifo_size", value)

    @property
    def malloc_heap_size(self) -> int:
        """Bytes for `malloc` and `new` in kernels."""
        return self.read("malloc_heap_size")

    @malloc_heap_size.setter
    def malloc_heap_size(self, value: int) -> None:
        self.write("malloc_heap_size", value)

    @property
    def pending_launch_count(self) -> int:
        """How many launches by kernels may be waiting to run."""
        return self.read("pending_launch_count")

    @pending_launch_count.setter
    def pending_launch_count(self, value: int) -> None:
        self.write("pending_launch_count", value)

    @property
    def l2_fetch_granularity(self) -> int:
        """A hint for the bytes that the L2 cache fetches at once, from 0 to 128."""
        return self.read("l2_fetch_granularity")

    @l2_fetch_granularity.setter
    def l2_fetch_granularity(self, value: int) -> None:
        self.write("l2_fetch_granularity", value)

    @property
    def persisting_l2_cache_size(self) -> int:
        """Bytes of the L2 cache for the data of `LaunchConfig.l2_window`."""
        return self.read("persisting_l2_cache_size")

    @persisting_l2_cache_size.setter
    def persisting_l2_cache_size(self, value: int) -> None:
        self.write("persisting_l2_cache_size", value)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("DeviceLimits cannot be pickled or copied. Pickle its Device.")

    def __repr__(self) -> str:
        return f"DeviceLimits({', '.join([f'{name}={self.read(name)}' for name in LIMITS])})"


def limits_of(int device) -> DeviceLimits:
    cdef DeviceLimits limits = DeviceLimits.__new__(DeviceLimits)
    limits.device = device
    return limits
