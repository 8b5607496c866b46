cimport cython
from libc.stdint cimport int8_t, int64_t, uint32_t, uint64_t
from libcpp.atomic cimport atomic
from libcpp.vector cimport vector

cimport cuda_h as cu

from cuda.core._lifetime.handles cimport Resource, ResourceRef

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
    UNKNOWN_RECORD  # A struct that may stand for a number, as only PTX has told of it.
    ARRAY  # It takes an array with its shape.

cdef enum Layout:  # In the order of `shapes.LAYOUTS`.
    ANY_STRIDES
    SPAN
    RIGHT
    LEFT
    STRIDE

cdef enum:
    DYNAMIC = -1

cdef struct Shape:  # What an ARRAY asks for.
    Layout layout
    int rank
    uint32_t index_size
    bint is_signed
    int64_t index_limit
    uint64_t label  # Names the argument in a bounds error.
    int64_t[64] extents

cdef struct Parameter:
    uint32_t offset
    uint32_t size
    Kind kind
    bint is_const
    # The rest describes the value or, for a pointer, what it points to. Zero always means that it is not known.
    uint32_t scalar  # The element type (see dlpack.pxd) of the numbers that it consists of.
    uint32_t lanes  # How many of those there are.
    uint32_t pointee_size
    uint32_t alignment_mask  # The bits that must be zero in a pointer.
    int8_t sign  # Of an integer: -1 if it can be negative, and 1 if it cannot.
    bint is_complex
    bint is_number  # One real or complex number, and not a vector or a struct of them.
    const Shape* shape

cdef struct Accepted:  # What a device is known to accept for this kernel, so that a launch need not ask again.
    uint32_t threads
    uint32_t shared_bytes

cdef enum:
    MAX_DEVICES = 256
    MAX_PROVEN_BLOCKS = 8


@cython.final
cdef class Plan:
    cdef cu.CUkernel kernel
    cdef ResourceRef library
    cdef str symbol
    cdef bint may_print
    cdef bint is_ours  # We loaded its library, and so we know when that is unloaded.

    cdef atomic[int] is_made
    cdef vector[Parameter] parameters
    cdef vector[Shape] shapes
    cdef size_t size  # Of all the arguments, in bytes.
    cdef object signature
    cdef set fitting_records  # A parameter's index with a type of record that has been found to match it.

    cdef Accepted[MAX_DEVICES] accepted
    # Shapes of block with which a batch's launch has succeeded, so that a later one is sure to. See `launch`.
    cdef uint32_t[MAX_PROVEN_BLOCKS] proven_blocks
    cdef unsigned proven_count

    cdef int make(self, object code) except -1
    cdef cu.CUfunction function(self) except NULL
    cdef int attribute(self, int attribute, int device) except? -2
    cdef int set_attribute(self, int attribute, int device, int value) except -1
    cdef long allow_shared_memory(self, int device, size_t size) except? -2


cdef Plan new_plan(cu.CUkernel kernel, Resource* library, str symbol)
cdef str kernel_symbol(cu.CUkernel handle)
