cdef class MemoryResource:
    cdef object __weakref__
