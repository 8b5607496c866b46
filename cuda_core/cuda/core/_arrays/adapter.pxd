from libc.stdint cimport int64_t, intptr_t, uint32_t, uintptr_t

from cuda.core._arrays.array cimport Array, Bytes
from cuda.core._arrays.dlpack cimport DLDevice, DLPackExchangeAPI, DLTensor
from cuda.core._arrays.layout cimport MAX_NDIM


# What a launch needs to know of a C-contiguous, writable device array.
cdef struct Glance:
    uintptr_t address
    size_t size  # In bytes. It may be left for storage_of() to fill in.
    uint32_t element
    DLDevice device


# The same for any strides.
cdef struct Description:
    DLTensor tensor
    int64_t[MAX_NDIM] shape, strides  # Used only where the library does not lend its own.


cdef class Adapter:
    cdef unsigned bit  # The library's place in a set of libraries. Zero unless it frees memory in stream order.
    cdef object note_written  # Tells the library that we have written a list of its arrays. It may be None.
    cdef str write_advice  # The way out when one of its arrays is refused as read-only. It may be None.

    cdef uintptr_t read(self, obj, Array out, intptr_t stream, bint only_dlpack) except? 0
    cdef object stream_argument(self, intptr_t stream)
    cdef uintptr_t ask_again(self, obj, intptr_t stream) except? 0
    cdef bint glance(self, obj, Glance* out) except -1
    cdef bint outline(self, obj, Description* out) except -1
    cdef object storage_of(self, obj, Glance* seen)
    cdef Bytes check_storage(self, storage, Bytes used) except *
    cdef int stream_device(self, obj, DLDevice device, int near) except -2
    cdef uintptr_t current_stream(self, int device) except? 0
    cdef bint has_started(self) except -1
    cdef list streams_in_use(self, int device)


cdef class ExchangeAdapter(Adapter):
    cdef DLPackExchangeAPI* api


cdef DLPackExchangeAPI* exchange_api_of(object kind) except? NULL
