cimport cuda_h as cu

from cuda.core._lifetime.handles cimport Bundle, ContextRef

ctypedef cu.CUresult (*ReleaseCall)(unsigned long long handle, size_t size) noexcept nogil


cdef extern from "_memory/resources/release.hpp" namespace "cuda_core" nogil:
    cdef cppclass Release(Bundle):
        Release(ContextRef, ReleaseCall, unsigned long long handle, size_t size, bint waits_for_device)
