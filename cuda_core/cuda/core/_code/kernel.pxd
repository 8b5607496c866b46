from cuda.core._code.plan cimport Plan


cdef class Kernel:
    cdef Plan plan
    cdef object code
    cdef object known_attributes, known_occupancy
    cdef object __weakref__

    cdef Plan made_plan(self)
    cdef str describe(self)
    cdef str spelling(self, size_t index)


cdef Kernel wrap_kernel(Plan plan, object code)
