"""Setting attributes on extension types, which Python refuses."""

cdef extern from "Python.h":
    const unsigned long Py_TPFLAGS_IMMUTABLETYPE

    ctypedef struct Type "PyTypeObject":
        unsigned long tp_flags
        void* tp_vectorcall


def amend(cls: type, name: str, value: object) -> None:
    """`setattr(cls, name, value)`, for any of our classes."""
    cdef type checked = cls
    cdef Type* native = <Type*><void*>checked
    cdef unsigned long immutable = native.tp_flags & Py_TPFLAGS_IMMUTABLETYPE
    native.tp_flags &= ~immutable
    try:
        setattr(cls, name, value)
    finally:
        native.tp_flags |= immutable
    if name == "__init__":
        native.tp_vectorcall = NULL  # This short cut would go on calling the compiled __init__.
