from cuda.core._arrays.loans cimport TrackedArray
from cuda.core._launch.packer cimport Argument


cdef int pack_array(TrackedArray array, str noun, Argument* argument) except -1
