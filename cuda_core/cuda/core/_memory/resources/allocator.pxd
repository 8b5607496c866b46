# The boxes of allocator.hpp, which documents them.

from libcpp cimport bool
from libcpp.atomic cimport atomic

cimport cuda_h as cu

from cuda.core._lifetime.handles cimport MemoryRef, Ref, StreamBox, StreamRef, Tracked


cdef extern from "_memory/resources/allocator.hpp" namespace "cuda_core" nogil:
    cdef cppclass PoolBox(Tracked):
        PoolBox(cu.CUmemoryPool, int device, bool is_owned)
        cu.CUresult free(StreamBox&, cu.CUdeviceptr)
        cu.CUresult settle()
        cu.CUmemoryPool handle
        int device
        bool is_owned
        bool caches_blocks
        atomic[bool] is_host_accessible

    ctypedef Ref[PoolBox] PoolRef

    void free_cached_blocks()
    cu.CUresult allocate(PoolRef&, size_t, StreamRef&, MemoryRef&)
