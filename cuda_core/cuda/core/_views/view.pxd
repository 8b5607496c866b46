from libc.stdint cimport intptr_t, uintptr_t

from cuda.core._interop.layout cimport StridedLayout
from cuda.core._memory.exchange cimport MemoryArray


# From Array (_interop/array.pxd): `address`, `layout`, `element`, `get_dtype()`, `device` and `read_only`.
# From MemoryArray: `pin()`, the box that keeps the memory alive, for `Submission.use`.
cdef class StridedMemoryView(MemoryArray):
    cdef readonly object exporting_obj
    """The array or Buffer that this is a view of."""
    cdef tuple bounds  # The addresses that derived views must stay between. None for those of this view's elements.
    cdef object buffer_device  # A Buffer's device_id, which is -1 for pinned and managed memory. None otherwise.
    cdef bint is_ordered  # Whether it follows its producer's stream, and so should the consumers that it is passed to.
    cdef object __weakref__

    cdef int read_any(self, obj, intptr_t stream, bint only_dlpack) except -1
    cdef int follow(self, obj, uintptr_t producer, intptr_t stream) except -1
    cdef int share(self, StridedMemoryView other) except -1
    cdef tuple span(self)
    cdef int relay(self, StridedLayout layout) except -1
