cdef extern from *:
    const size_t LARGEST_SIZE "(size_t(1) << 57)"  # No address space is larger.


cdef class MemoryResource:
    cdef object __weakref__
