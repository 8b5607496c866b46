from cuda.core._arrays.adapter cimport Adapter
from cuda.core._arrays.loans cimport TrackedArray
from cuda.core._launch.packer cimport Argument


cdef bint pack_shaped_quickly(Adapter adapter, object value, Argument* argument) except -1
cdef int pack_shaped(TrackedArray array, str noun, Argument* argument) except -1
