from libc.stdint cimport intptr_t

from cuda.core._arrays.array cimport Bytes
from cuda.core._arrays.layout cimport StridedLayout
from cuda.core._arrays.loans cimport TrackedArray
from cuda.core._memory.buffer cimport Buffer


# From Array (_arrays/array.pxd): `address`, `layout`, `element`, `get_dtype()`, `device` and `read_only`.
# From TrackedArray (_arrays/loans.pxd): `join()`, which makes an operation safe with the view.
cdef class StridedMemoryView(TrackedArray):
    cdef readonly object exporting_obj
    """The array or Buffer that this is a view of."""
    cdef bint has_bounds  # If not, derived views must stay within this view's elements.
    cdef Bytes bounds
    cdef object buffer_device  # A Buffer's device_id, which is -1 for pinned and managed memory. None otherwise.
    cdef object __weakref__

    cdef int read_any(self, obj, intptr_t stream, bint only_dlpack) except -1
    cdef StridedMemoryView blank_like(self)
    cdef int share(self, StridedMemoryView other) except -1
    cdef int set_layout(self, StridedLayout layout) except -1


cdef StridedMemoryView of_buffer(StridedMemoryView view, Buffer buffer)
