cdef class Handle:
    cdef size_t address  # The driver's handle, which is the object's identity.
    cdef bint closed
    cdef object __weakref__

    cdef object closed_error(self)
