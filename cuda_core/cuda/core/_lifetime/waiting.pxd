from cuda.core._lifetime.handles cimport ContextBox, EventBox, StreamBox

ctypedef fused Waitable:
    StreamBox
    EventBox
    ContextBox


cdef int wait_for(Waitable* target, const char* operation) except -1
cdef int limit_backlog() except -1
