cimport cython
from libc.stdint cimport uintptr_t

from cuda.core._driver.handles cimport MemoryRef, StreamRef, Submission
from cuda.core._interop.array cimport Array
from cuda.core._interop.dlpack cimport DLDevice
from cuda.core._memory.buffer cimport Buffer


@cython.final
cdef class Anchor:
    cdef MemoryRef box
    cdef object owner


cdef class MemoryArray(Array):
    cdef Anchor anchor  # For another library's memory, None until it is first needed. Use anchored() or pin().

    cdef Anchor anchored(self)
    cdef MemoryRef pin(self) except *
    cdef int read_buffer(self, Buffer buffer) except -1


cdef StreamRef stream_on(uintptr_t handle, DLDevice device) except *
cdef MemoryArray borrow(obj, type kind, Submission* work)
