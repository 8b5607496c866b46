from cuda.core._execution.handle cimport Handle
from cuda.core._lifetime.handles cimport MemoryBox, MemoryRef, Slot, Submission
from cuda.core._memory.host_span cimport Span


cdef class Buffer(Handle):
    cdef Slot[MemoryBox] slot  # A slice shares its parent's box, so `address` and `nbytes` are the buffer's own.
    cdef size_t nbytes
    cdef object resource, owner_object  # close() clears these, so read them through their properties.
    cdef int plain_device  # One more than the device, if this is known to be plain memory of that device. Otherwise 0.
    cdef object descriptor

    cdef MemoryRef pin(self) except *


cdef Buffer wrap_buffer(type cls, MemoryBox* box, object resource)
cpdef size_t as_size(object size) except? 1
cdef str why_unreachable(Buffer buffer, MemoryBox* box, int device, bint is_capturing)


cdef class SpanReader:
    cdef Span read(self, object array, Submission* work, bint is_written) except *


cdef int read_span(object end, Submission& work, bint is_written, Span* span) except -1
