from libc.stdint cimport uint32_t, uint64_t

cimport cuda_h as cu


cdef extern from "_launch/launch.hpp" namespace "cuda_core" nogil:
    cdef cppclass NativeConfig:
        unsigned gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes
        cu.CUstream hStream
        cu.CUlaunchAttribute* attrs
        unsigned numAttrs
        cu.CUlaunchAttributeValue* add(cu.CUlaunchAttributeID)


cdef struct Dimensions:
    uint32_t x, y, z


cdef class LaunchConfig:
    cdef Dimensions grid_size, block_size, cluster_size  # A cluster of zeros means none.
    cdef tuple grid_tuple, block_tuple  # Made when they are first read.
    cdef uint32_t shared_bytes
    cdef int launch_priority
    cdef public bint is_cooperative
    cdef public bint programmatic_stream_serialization
    cdef int policy, carveout, domain  # One more than the driver's value, so that 0 means None.
    cdef object window
    cdef object __weakref__

    cdef int fill(self, NativeConfig* native) except -1


cdef inline uint64_t threads_in(NativeConfig* native) noexcept:
    return <uint64_t>native.blockDimX * native.blockDimY * min(native.blockDimZ, 1U << 16)
