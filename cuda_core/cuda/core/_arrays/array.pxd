from libc.stdint cimport uint32_t, uintptr_t

from cuda.core._arrays.dlpack cimport DLDevice, DLTensor
from cuda.core._arrays.layout cimport StridedLayout
from cuda.core._lifetime.handles cimport Submission

# Streams as DLPack and the CUDA array interface number them. The first two are also the driver's handles.
cdef enum:
    LEGACY_STREAM = 1
    PER_THREAD_STREAM = 2
    UNORDERED = -1


cdef struct Bytes:  # A range of memory.
    uintptr_t address
    size_t size


cdef class Array:
    cdef uintptr_t address  # Of the element at index (0, ..., 0), so the layout's slice offset is already in it.
    cdef StridedLayout layout
    cdef uint32_t element  # See dlpack.pxd. Zero if DLPack has no such type, or the array has none.
    cdef object numpy_dtype  # None until it is asked for. Use get_dtype().
    cdef DLDevice device
    cdef bint read_only
    cdef object storage  # Keeps another library's memory alive.
    cdef bytes dimensions  # The shape and strides as C arrays, made at the first export.

    cdef object get_dtype(self)
    cdef int set_dtype(self, dtype) except -1
    cdef str type_name(self)
    cdef str phrase(self, str noun)
    cdef Bytes covered(self) noexcept
    cdef int describe(self, DLTensor* tensor) except -1


cdef object checked_dtype(value)


cdef class CapturedArray:
    cdef object key(self)
    cdef int join(self, Submission* work) except -1
