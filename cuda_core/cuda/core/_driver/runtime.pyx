"""The extension that owns all native state. It turns the driver's statuses into exceptions."""

from libcpp.string cimport string

cimport cuda_h as cu
from cuda_h cimport driver

import atexit

from cuda.core._driver.errors import CUDAError, CUDAOutOfMemoryError, CUDAVersionError, CUDAWarning, DriverNotFoundError
from cuda.core._support.lazy import bindings


cdef extern from "_driver/driver.hpp" namespace "cuda_core" nogil:
    cdef enum Reason "cuda_core::Refusal::Reason":
        NO_DRIVER "cuda_core::Refusal::no_driver"
        OLD_DRIVER "cuda_core::Refusal::old_driver"
        INIT_FAILED "cuda_core::Refusal::init_failed"
        MISSING_ENTRY "cuda_core::Refusal::missing_entry"
        AFTER_FORK "cuda_core::Refusal::after_fork"
        FROM_CALLBACK "cuda_core::Refusal::from_callback"
        CAPTURE_BUSY "cuda_core::Refusal::capture_busy"

    cdef cppclass Refusal:
        Reason reason
        string detail
        int version

    cu.CUresult load_driver()
    int loaded_version "cuda_core::driver_version"()
    Refusal take_refusal(cu.CUresult)
    string status_name(cu.CUresult)
    string status_text(cu.CUresult)
    bint is_sticky(cu.CUresult)


cdef extern from "_driver/python.hpp" namespace "cuda_core" nogil:
    void set_warning_category(object)
    void begin_exit()
    bint is_exiting()


set_warning_category(CUDAWarning)


@atexit.register
def _stop_releasing() -> None:
    begin_exit()


cdef str dotted(int version):
    return f"{version // 1000}.{version % 1000 // 10}"


cdef object version_error(int version, str feature):
    return CUDAVersionError(
        f"{feature} needs a driver for CUDA {dotted(version)} or later, but this one is for CUDA "
        f"{dotted(loaded_version())}. Install a newer NVIDIA driver.",
        <int>cu.CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER,
    )


cpdef int require_driver(int version, str feature) except -1:
    """Raise CUDAVersionError unless the driver is for CUDA `version` (such as 13010) or later."""
    if driver_version() < version:
        raise version_error(version, feature)
    return 0


def driver_version() -> int:
    """The CUDA version that the driver supports, such as 13000 for 13.0."""
    check(load_driver(), "Loading the driver")
    return loaded_version()


cdef cu.CUlogIterator log_position = 0


cdef void skip_driver_log() noexcept:
    """Keep what the driver has logged so far, about a failure that we expected, out of later errors."""
    if loaded_version() >= 12090:
        driver.cuLogsCurrent(&log_position, 0)


cdef str driver_log(int code):
    """What the driver logged about the call that has just failed with `code`. It often names the bad argument."""
    cdef char[25600] text  # The most that the driver keeps.
    cdef size_t size = sizeof(text)
    if loaded_version() < 12090 or driver.cuLogsDumpToMemory(&log_position, text, &size, 0) != cu.CUDA_SUCCESS:
        return ""
    lines = text[:min(size, sizeof(text))].decode(errors="replace").strip("\0\n").splitlines()
    # Other libraries' failures are in the same log. The lines of each end with one that gives its status.
    if not lines or f"] Returning {code} " not in lines.pop():
        return ""
    reasons = ""
    while lines and "] Returning " not in lines[-1]:
        reasons = f"\n  driver: {lines.pop().rpartition('] ')[2]}{reasons}"
    return reasons


cdef object driver_error(cu.CUresult status, const char* operation):
    """The exception for a failed call, for callers that add to it or raise it themselves."""
    cdef Refusal refusal = take_refusal(status)
    cdef int code = status
    what, name, detail = operation.decode(), status_name(status).decode(), refusal.detail.decode(errors="replace")
    if refusal.reason == NO_DRIVER:
        return DriverNotFoundError(f"No NVIDIA driver was found ({detail}): install one for CUDA 12.4 or later.", code)
    if refusal.reason == OLD_DRIVER:
        return version_error(refusal.version, "cuda.core")
    if refusal.reason == MISSING_ENTRY:
        return version_error(refusal.version, f"{what} ({detail})")
    if refusal.reason == AFTER_FORK:
        return CUDAError(
            f"{what}: CUDA cannot be used in a process made by fork after its parent used CUDA ({name}). "
            "Start the process with the 'spawn' method.", code)
    if refusal.reason == FROM_CALLBACK:
        return CUDAError(f"{what}: a host callback must not call CUDA, which could deadlock ({name}).", code)
    if refusal.reason == CAPTURE_BUSY:
        return CUDAError(
            f"{what}: another call into cuda.core that this would disturb has not returned for 5 seconds ({name}). It "
            "may be running your code, such as a deallocate or a __dlpack__. Nothing has changed: try again later.",
            code)
    if status == cu.CUDA_ERROR_NO_DEVICE:
        return CUDAError(
            f"The NVIDIA driver found no GPU ({name}): install one, or check CUDA_VISIBLE_DEVICES and that this "
            "container is given the GPU.", code)
    message = f"{name}: {status_text(status).decode()}"
    if refusal.reason == INIT_FAILED:
        forked = " A process made by fork cannot use CUDA once its parent has: start it with 'spawn'."
        hint = forked if status == cu.CUDA_ERROR_NOT_INITIALIZED else ""
        return CUDAError(f"The NVIDIA driver did not start ({message}): check it with nvidia-smi.{hint}", code)
    message = f"{what} failed with {message}."
    if is_sticky(status):
        message += " The fault may come from earlier work on the GPU, and the process must restart to use CUDA again."
    kind = CUDAOutOfMemoryError if status == cu.CUDA_ERROR_OUT_OF_MEMORY else CUDAError
    return kind(message + driver_log(code), code)


cdef size_t as_address(object value, str what) except? 1:
    """The address in an int, a cuda-bindings handle or a `ctypes.c_void_p`."""
    if not isinstance(value, int):
        if type(value).__name__ == "c_void_p":
            return value.value or 0
        if not hasattr(value, "__index__") and not hasattr(value, "getPtr"):
            raise TypeError(f"{what} must be an int or a cuda.bindings handle, not {type(value).__name__}")
        value = int(value)
    try:
        return value
    except OverflowError:
        raise OverflowError(f"{what} must be an address from 0 to 2**64 - 1, not {value}") from None


cdef object binding(str name, size_t address):
    """`address` as the cuda-bindings handle type `name`."""
    try:
        return getattr(bindings, name)(address)
    except ImportError:
        if is_exiting():  # Nothing can be imported any more, and a __del__ may still ask.
            return address
        raise
