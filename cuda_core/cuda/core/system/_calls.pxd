cdef class NvmlObject:
    cdef readonly object _handle  # type: int
    cdef object number

    cdef void stand_for(self, object handle) noexcept
    cdef object ask(self, str function, object first=*, object second=*)


cpdef object make(object kind, object handle, object number=*)
cpdef object code_of(object kind, object value)
