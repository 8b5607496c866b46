from libcpp.utility cimport move

cimport cuda_h as cu

from cuda.core._driver.runtime cimport check
from cuda.core._execution.batch cimport Batch
from cuda.core._execution.handle cimport Handle
from cuda.core._lifetime.handles cimport ContextRef, Resource, Slot, StreamBox, StreamRef, Submission


cdef class Stream(Handle):
    cdef Slot[StreamBox] slot
    cdef Slot[Resource] held_while_open  # Our stream's cache of free memory, or another library's stream object.
    cdef bint is_described  # The next two have been read.
    cdef unsigned flags
    cdef int known_priority

    cdef int describe(self, const char* operation) except -1
    cdef StreamRef pin(self) except *


cdef class StreamHolder:
    cdef Stream held_stream(self)


cdef Stream wrap_stream(StreamRef box)
cdef Stream adopt_stream(object stream)
cdef object stream_for_steps(Submission& work, object stream)
cdef Stream new_stream(ContextRef context, object options)
cdef Stream default_stream_of(int device)
cdef StreamRef default_stream_on(cu.CUstream handle, int device) except *
cdef size_t shared_handle(object stream) except? 1
cdef bint is_stream(object value) except -1
cdef StreamRef as_stream(object stream) except *
cdef StreamRef bound_stream(object stream, const char* operation) except *
cdef int begin_outside_capture(Submission& work, object stream, const char* operation) except -1
cdef int sync_stream(object stream, const char* operation) except -1


cdef inline int begin_bare_on(Submission& work, object stream, const char* operation) except -1:
    """`Submission.begin_bare`, on any stream argument."""
    cdef StreamRef box
    if type(stream) is Stream:
        box = (<Stream>stream).slot.pin()
    if box.get() == NULL:
        box = as_stream(stream)
    return check(work.begin_bare(move(box)), operation)


cdef inline int begin_on(Submission& work, object stream, const char* operation) except -1:
    """`Submission.begin`, on any stream argument."""
    begin_bare_on(work, stream, operation)
    return check(work.enter(), operation)


cdef inline int begin_on_either(Submission& work, object stream, const char* operation) except -1:
    """`begin_on`, for an operation that a batch takes too."""
    if type(stream) is not Batch:
        return begin_on(work, stream, operation)
    (<Batch>stream).begin(work, operation)
    return check(work.enter(), operation)
