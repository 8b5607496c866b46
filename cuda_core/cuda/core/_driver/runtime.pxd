cimport cuda_h as cu


cdef object driver_error(cu.CUresult status, const char* operation)
cdef void skip_driver_log() noexcept
cpdef int require_driver(int version, str feature) except -1
cdef size_t as_address(object value, str what) except? 1
cdef object binding(str name, size_t address)


cdef inline int check(cu.CUresult status, const char* operation) except -1:
    """Raise if the driver failed. `operation` is the public call that the user made."""
    if status != cu.CUDA_SUCCESS:
        raise driver_error(status, operation)
    return 0
