from cuda.core._launch.packer cimport Argument


cdef int pack_int(object value, Argument* argument) except -1
cdef int pack_float(double value, Argument* argument) except -1
cdef int pack_number(object value, Argument* argument) except -1
cdef int pack_parts(object values, str what, Argument* argument) except -1
