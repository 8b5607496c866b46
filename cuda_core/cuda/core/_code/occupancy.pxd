from cuda.core._code.plan cimport Plan


cdef object occupancy_of(Plan plan)
