from libc.stdint cimport uint32_t, uintptr_t

from cuda.core._interop.dlpack cimport DLDevice, DLManagedTensorVersioned, DLTensor
from cuda.core._interop.layout cimport StridedLayout

# Streams as DLPack and the CUDA array interface number them. The first two are also the driver's handles.
cdef enum:
    LEGACY_STREAM = 1
    PER_THREAD_STREAM = 2
    UNORDERED = -1


cdef class Array:
    cdef uintptr_t address  # Of the element at index (0, ..., 0), so the layout's slice offset is already in it.
    cdef StridedLayout layout
    cdef uint32_t element  # See dlpack.pxd. Zero if DLPack has no such type, or the array has none.
    cdef object numpy_dtype  # None until it is asked for. Use get_dtype().
    cdef DLDevice device
    cdef bint read_only
    cdef object owner  # Keeps another library's memory alive.
    cdef bytes dimensions  # The shape and strides as C arrays, made at the first export.

    cdef object get_dtype(self)
    cdef int set_dtype(self, dtype) except -1
    cdef str type_name(self)
    cdef int publish(self, uintptr_t stream) except -1
    cdef int describe(self, DLTensor* tensor) except -1
    cdef DLManagedTensorVersioned* lend(self) except NULL
    cdef object to_capsule(self, stream, max_version, dl_device, copy)
