# The binary interface of DLPack 1.3. Cython emits these structs, so no header is needed.

from cpython.object cimport PyObject
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

cdef enum:
    DLPACK_MAJOR = 1
    DLPACK_MINOR = 3
    FLAG_READ_ONLY = 1
    FLAG_IS_COPY = 2

cdef enum:
    DEVICE_CPU = 1
    DEVICE_CUDA = 2
    DEVICE_CUDA_HOST = 3
    DEVICE_CUDA_MANAGED = 13

cdef enum:
    CODE_UINT = 1
    CODE_FLOAT = 2
    CODE_BFLOAT = 4
    CODE_COMPLEX = 5
    CODE_BOOL = 6  # The codes after this are 8-bit floats.

cdef struct DLPackVersion:
    uint32_t major
    uint32_t minor

cdef struct DLDevice:
    int32_t kind
    int32_t id

cdef struct DLDataType:
    uint8_t code
    uint8_t bits
    uint16_t lanes

cdef struct DLTensor:
    void* data
    DLDevice device
    int32_t ndim
    DLDataType dtype
    int64_t* shape
    int64_t* strides
    uint64_t byte_offset

cdef struct DLManagedTensor:
    DLTensor tensor
    void* manager
    void (*deleter)(DLManagedTensor*) noexcept nogil

cdef struct DLManagedTensorVersioned:
    DLPackVersion version
    void* manager
    void (*deleter)(DLManagedTensorVersioned*) noexcept nogil
    uint64_t flags
    DLTensor tensor

ctypedef void (*DLSetError)(void* context, const char* kind, const char* message) noexcept nogil

# A type offers this table in a capsule, as `__dlpack_c_exchange_api__`. None of its functions orders streams.
cdef struct DLPackExchangeAPI:
    DLPackVersion version
    DLPackExchangeAPI* older
    int (*allocate)(DLTensor* prototype, DLManagedTensorVersioned** out, void* context, DLSetError) noexcept nogil
    int (*to_managed)(PyObject* array, DLManagedTensorVersioned** out) except -1
    int (*from_managed)(DLManagedTensorVersioned* managed, PyObject** out) except -1
    int (*describe)(PyObject* array, DLTensor* out) except -1  # May be null.
    int (*current_stream)(int32_t device_kind, int32_t device_id, void** out) except -1


# An element type is a DLDataType packed into an integer, so that it compares in one step. Zero means none.
cdef inline uint32_t pack_element(DLDataType dtype) noexcept nogil:
    return dtype.code | dtype.bits << 8 | <uint32_t>dtype.lanes << 16


cdef inline DLDataType unpack_element(uint32_t element) noexcept nogil:
    return DLDataType(element & 0xFF, element >> 8 & 0xFF, element >> 16)


cdef inline bint same_but_for_sign(uint32_t first, uint32_t second) noexcept nogil:
    return first == second or (first >> 8 == second >> 8 and (first | second) & 0xFF == CODE_UINT)
