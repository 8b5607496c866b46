from cuda.core._driver.runtime cimport check
from cuda.core._lifetime.handles cimport ContextBox, EventBox, StreamBox, Submission, has_fault

ctypedef fused Waitable:
    StreamBox
    EventBox
    ContextBox
    Submission


cdef int wait_for(Waitable* target, const char* operation) except -1
cdef int wait_quietly(Waitable* target, const char* operation) except -1
cdef int wait_for_turn(Submission& work, const char* operation) except -1
cdef int limit_backlog() except -1


cdef inline int check_for_fault(Submission& work, const char* operation) except -1:
    """Raise if an earlier kernel on the stream has gone out of bounds. The wait lets one error stand for them all."""
    if has_fault(work.stream.get()[0]) and not work.is_capturing:
        check(work.stop_pending(), operation)
        wait_for_turn(work, operation)
    return 0
