from cpython.object cimport PyObject

from cuda.core._code.kernel cimport Kernel
from cuda.core._launch.packer cimport Packer
from cuda.core._lifetime.handles cimport Submission


cdef extern from "_launch/launch.hpp" namespace "cuda_core" nogil:
    cdef cppclass ArgumentBuffer:
        char* bytes
        void** pointers
        void reserve(size_t count, size_t size)


cdef int register_packer(type cls, Packer packer) except -1
cdef int pack_arguments(
    Kernel kernel, PyObject** values, size_t count, Submission* work, ArgumentBuffer* packed
) except -1
