from cuda.core._launch.packer cimport Argument, Packer


cdef int pack_int(object value, Argument* argument) except -1
cdef int pack_float(double value, Argument* argument) except -1
cdef Packer value_packer(type cls)
