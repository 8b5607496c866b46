from libc.stdint cimport uintptr_t

from cuda.core._arrays.array cimport Array
from cuda.core._arrays.dlpack cimport DLManagedTensorVersioned, DLTensor


cdef bint is_array(obj) except -1
cdef int read_capsule(capsule, Array out) except -1
cdef int read_managed(DLManagedTensorVersioned* managed, Array out) except -1
cdef int read_tensor(const DLTensor* tensor, Array out) except -1
cdef int check_address(Array array) except -1
cdef uintptr_t read_cuda_interface(obj, Array out) except? 0
cdef int read_host_interface(obj, Array out) except -1
