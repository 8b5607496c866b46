cimport cuda_h as cu

from cuda.core._arrays.adapter cimport Adapter
from cuda.core._driver.runtime cimport check
from cuda.core._lifetime.handles cimport Submission


cdef Adapter adapter_for(obj)
cdef bint is_torch(obj) except -1
cdef list stream_libraries(unsigned bits)

cdef enum:
    ALL_LIBRARIES = 0xFF


cdef inline int order_with_library(Adapter adapter, int device, Submission* work) except -1:
    """Order `work` both ways with the library's current stream on `device`. Each library is asked only once."""
    cdef unsigned bit = adapter.bit if device == work.context.device else 0
    if work.ordered_libraries & bit:
        return 0
    cdef cu.CUstream stream = <cu.CUstream>adapter.current_stream(device)
    check(work.order_with(stream, device), "Ordering an array's stream")
    work.ordered_libraries |= bit
    if work.is_on(stream, device) and work.pending == NULL:  # Pending work is not yet in the order of that stream.
        work.libraries_on_stream |= bit
    return 0
