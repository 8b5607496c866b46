from libc.stdint cimport intptr_t, uint32_t, uintptr_t

from cuda.core._interop.array cimport Array
from cuda.core._interop.dlpack cimport DLDevice, DLManagedTensorVersioned


# What a launch needs to know of a C-contiguous, writable device array.
cdef struct Glance:
    uintptr_t address
    uint32_t element
    DLDevice device


cdef class Reader:
    cdef object unordered
    cdef bint takes_stream

    cdef bint glance(self, obj, Glance* out) except -1
    cdef uintptr_t current_stream(self, DLDevice device) except? 0
    cdef uintptr_t ask_again(self, obj, DLDevice device, intptr_t stream) except? 0
    cdef uintptr_t read_dlpack(self, obj, Array out, intptr_t stream) except? 0
    cdef uintptr_t read(self, obj, Array out, intptr_t stream) except? 0


cdef Reader reader_for(obj)
cdef bint is_torch(obj) except -1
cdef bint is_array(obj) except -1
cdef uintptr_t read_cuda_interface(obj, Array out) except? 0
cdef int read_host_interface(obj, Array out) except -1
cdef int adopt(DLManagedTensorVersioned* managed, Array out) except -1
