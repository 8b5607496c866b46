from cuda.core._lifetime.handles cimport Slot
from cuda.core._memory.resource cimport MemoryResource
from cuda.core._memory.resources.allocator cimport PoolBox, PoolRef


cdef class PoolResource(MemoryResource):
    cdef Slot[PoolBox] slot
    cdef public type _buffer_type
    cdef public object _granted  # Of host memory: the set of devices that have been given access.
    cdef public object _handle
    cdef public object _uuid
    cdef public bint _is_mapped
    cdef object known_attributes

    cdef PoolRef pin(self) except *


cdef class ShareablePool(PoolResource):
    pass


cdef class DeviceMemoryResource(ShareablePool):
    cdef public int _device
