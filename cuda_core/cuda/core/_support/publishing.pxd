from cpython.object cimport PyTypeObject


cdef inline void publish_type(type cls, const char* public_name) noexcept:
    """`lazy.publish` for an extension type, whose `__module__` is read-only and comes from its name in C."""
    (<PyTypeObject*>cls).tp_name = public_name
