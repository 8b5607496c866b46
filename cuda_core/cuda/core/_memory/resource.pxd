cdef extern from *:
    const size_t LARGEST_SIZE "(size_t(1) << 57)"  # No address space is larger.


cdef class MemoryResource:
    cdef bint is_plain  # It is known to give memory of `plain_device`, of this process, which the host cannot access.
    cdef int plain_device
    cdef object __weakref__
