from cuda.core.graph._state cimport Operation, Place


cdef class _NodeAdder(Place):
    cdef object add(self, Operation operation)
