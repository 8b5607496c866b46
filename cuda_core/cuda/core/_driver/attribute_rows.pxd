ctypedef object (*Read)(AttributeOwner owner, int code)
ctypedef int (*Write)(AttributeOwner owner, int code, object value) except -1


cdef class AttributeOwner:
    cdef Read read
    cdef Write write
    cdef object subject  # This and `device` say what is read, to those two functions.
    cdef int device
    cdef object __weakref__


cdef AttributeOwner attribute_owner(object cls, Read read, Write write, object subject, int device)
