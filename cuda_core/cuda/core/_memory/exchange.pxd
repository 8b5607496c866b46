from cuda.core._arrays.loans cimport TrackedArray
from cuda.core._lifetime.handles cimport Submission
from cuda.core._memory.buffer cimport Buffer


cdef int read_buffer(TrackedArray array, Buffer buffer) except -1
cdef TrackedArray array_for(obj, type kind, Submission* work, bint is_written)
