from cuda.core._driver.handles cimport PoolBox, PoolRef, Slot
from cuda.core._memory.resource cimport MemoryResource


cdef class PoolResource(MemoryResource):
    cdef Slot[PoolBox] slot

    cdef PoolRef pin(self) except *


cdef class DeviceMemoryResource(PoolResource):
    cdef int device
