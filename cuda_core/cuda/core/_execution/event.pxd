from cuda.core._execution.handle cimport Handle
from cuda.core._lifetime.handles cimport ContextRef, EventBox, EventRef, Slot


cdef class Event(Handle):
    cdef Slot[EventBox] slot
    cdef bint is_imported
    cdef bint is_captured  # It was last recorded in a capture.
    cdef object descriptor

    cdef EventRef pin(self) except *
    cdef EventRef pin_to_query(self, str operation) except *


cdef Event wrap_event(EventBox* box)
cdef Event new_event(const ContextRef& context, object options)
