cimport cython
from libc.stdint cimport intptr_t, uintptr_t

from cuda.core._arrays.adapter cimport Adapter
from cuda.core._arrays.array cimport Array, Bytes
from cuda.core._arrays.dlpack cimport DLDevice
from cuda.core._lifetime.handles cimport StreamRef, Submission, TrackedRef


@cython.final
cdef class Loan:
    cdef Adapter adapter
    cdef object array, storage
    cdef DLDevice device
    cdef Bytes used
    cdef TrackedRef tracker

    cdef int join(self, Submission* work, bint is_ordered, bint is_written) except -1
    cdef int order_before(self, uintptr_t stream) except -1


cdef class TrackedArray(Array):
    cdef TrackedRef memory  # If the memory is ours. Otherwise the other fields say whose it is.
    cdef Adapter adapter
    cdef object foreign  # The library's own array.
    cdef bint is_ordered  # Whether its uses are ordered with that library's.
    cdef Loan loan  # None until it is first needed. Use get_loan().

    cdef int read_foreign(self, obj, intptr_t stream, bint only_dlpack) except -1
    cdef int follow(self, obj, uintptr_t named, intptr_t stream) except -1
    cdef int share_memory(self, TrackedArray other) except -1
    cdef Loan get_loan(self)
    cdef TrackedRef pin(self) except *
    cdef int join(self, Submission* work, bint is_written) except -1
    cdef int borrow(self, obj, Submission* work, bint is_written) except -1
    cdef int order_before(self, uintptr_t stream) except -1
    cdef str write_advice(self, str otherwise)


cdef int keep_storage(Adapter adapter, storage, Bytes used, Submission* work) except -1
cdef StreamRef stream_on(uintptr_t handle, DLDevice device) except *
