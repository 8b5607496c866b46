from cuda.core._code.kernel cimport Parameter
from cuda.core._launch.packer cimport Packer


cdef Packer value_packer(type cls)
cdef bint has_other_numbers(object dtype, Parameter* parameter) except -1
