from libc.stdint cimport intptr_t

from cuda.core._arrays.dlpack cimport DLManagedTensorVersioned
from cuda.core._arrays.loans cimport TrackedArray

cdef enum:
    ANY_STREAM = 0  # The consumer does not say on which stream it works.


cdef int export_for_good(TrackedArray array) except -1
cdef DLManagedTensorVersioned* to_managed(TrackedArray array, intptr_t stream) except NULL
cdef bint wants_copy(TrackedArray array, dl_device, copy) except -1
cdef object to_capsule(TrackedArray array, stream, max_version, bint is_copy)
