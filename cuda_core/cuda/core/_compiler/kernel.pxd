from libc.stdint cimport uint8_t, uint32_t
from libcpp.atomic cimport atomic
from libcpp.vector cimport vector

cimport cuda_h as cu

from cuda.core._driver.handles cimport Resource, ResourceRef

cdef enum Kind:
    UNKNOWN
    INTEGER
    WORD  # Eight bytes that are an integer or a pointer.
    POINTER
    BOOL
    FLOAT16
    BFLOAT16
    FLOAT32
    FLOAT64
    RECORD

cdef struct Parameter:
    uint32_t offset
    uint32_t size
    Kind kind
    bint is_const
    uint8_t pointee_code  # The pointee as a DLPack type. No bits means that any array will do.
    uint8_t pointee_bits

cdef struct Accepted:  # What a device is known to accept for this kernel, so that a launch need not ask again.
    uint32_t threads
    uint32_t shared_bytes

cdef enum:
    MAX_DEVICES = 256


cdef class Kernel:
    cdef cu.CUkernel kernel
    cdef ResourceRef library
    cdef object code
    cdef str symbol
    cdef atomic[int] knowledge  # 0: nothing. 1: sizes, and the types that cost nothing. 2: all that can be known.
    cdef vector[Parameter] plan
    cdef size_t plan_bytes
    cdef object known_signature
    cdef Accepted[MAX_DEVICES] accepted
    cdef object __weakref__

    cdef int learn(self, int level) except -1
    cdef str describe(self)
    cdef str spelling(self, size_t index)


cdef Kernel wrap_kernel(cu.CUkernel handle, Resource* library, object code, str symbol)
cdef str kernel_symbol(cu.CUkernel handle)
