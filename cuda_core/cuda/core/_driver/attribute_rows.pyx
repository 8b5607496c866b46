"""The native half of `attributes`, through which a read takes no step in Python."""

from cuda.core._driver.runtime cimport require_driver


cdef class AttributeOwner:
    """The base of a class whose body is a table of rows."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise RuntimeError(f"{type(self).__name__} objects are not constructed directly: use {self._made_by}.")

    def _write(self, int code, value: int) -> None:
        require_made(self).write(self, code, value)

    def _on(self, int device) -> Self:
        return attribute_owner(type(self), self.read, self.write, self.subject, device)


cdef AttributeOwner attribute_owner(object cls, Read read, Write write, object subject, int device):
    cdef AttributeOwner owner = AttributeOwner.__new__(cls)
    owner.read, owner.write, owner.subject, owner.device = read, write, subject, device
    return owner


cdef inline AttributeOwner require_made(AttributeOwner owner):
    if owner.read == NULL:
        owner.__init__()
    return owner


cdef class Row:
    cdef readonly int code
    cdef readonly str name
    cdef bint is_flag
    cdef int since

    def __init__(self, int code, bint is_flag, int since) -> None:
        self.code, self.is_flag, self.since = code, is_flag, since

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: Any, owner: Any) -> Any:
        if instance is None:
            return self
        if self.since:
            require_driver(self.since, self.name)
        value = require_made(instance).read(instance, self.code)
        return bool(value) if self.is_flag else value
