from cuda.core._execution.handle cimport Handle
from cuda.core._lifetime.handles cimport ContextBox, ContextRef, Slot


cdef class Context(Handle):
    cdef Slot[ContextBox] slot
    cdef readonly int device_id
    """The ordinal of the context's device."""

    cdef ContextRef pin(self) except *


cdef Context wrap_context(ContextRef box)
cdef ContextRef context_on(int device, const char* operation) except *
cdef ContextRef any_context(const char* operation) except *
cdef int current_device() except -1
cdef int checked_priority(ContextRef context, object priority) except? 1
