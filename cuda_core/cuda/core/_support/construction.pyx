# cython: binding=True
"""A native constructor for the small options classes, which programs make anew for each call that takes one."""

cimport cython
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF

cdef extern from "Python.h":
    ctypedef object (*vectorcallfunc)(object, PyObject**, size_t, PyObject*)
    ctypedef struct Type "PyTypeObject":
        vectorcallfunc tp_vectorcall
        object (*tp_alloc)(Type*, Py_ssize_t)

    Py_ssize_t PyVectorcall_NARGS(size_t)

cdef extern from "structmember.h":
    ctypedef struct PyMemberDef:
        Py_ssize_t offset

    ctypedef struct PyMemberDescrObject:
        PyMemberDef* d_member

cdef object REQUIRED = object()
cdef dict fields_of = {}  # For each class, a list of Field.


@cython.final
cdef class Field:
    cdef str name
    cdef object default
    cdef Py_ssize_t offset


def quickly_constructed(cls: Any) -> Any:
    """Decorate a dataclass with slots, plain defaults and no `__post_init__`. Its `__init__` costs three times this."""
    cdef Field field
    fields_of[cls] = []
    for name, declared in cls.__dataclass_fields__.items():
        field, slot = Field(), vars(cls)[name]
        field.name, field.offset = name, (<PyMemberDescrObject*>slot).d_member.offset
        field.default = REQUIRED if declared.default is declared.default_factory else declared.default
        fields_of[cls].append(field)
    cls.__getstate__, cls.__setstate__ = get_state, set_state
    (<Type*>cls).tp_vectorcall = <vectorcallfunc><void*>construct  # A subclass does not inherit this.
    return cls


# The state in a pickle is a dictionary of the fields, as for a class without slots.
def get_state(self: Any) -> dict[str, Any]:
    return {name: getattr(self, name) for name in self.__dataclass_fields__} | getattr(self, "__dict__", {})


def set_state(self: Any, state: dict[str, Any]) -> None:
    for name, value in state.items():
        setattr(self, name, value)


@cython.boundscheck(False)
@cython.wraparound(False)
cdef object construct(object cls, PyObject** values, size_t flags, PyObject* keywords):
    cdef list fields = <list>fields_of[cls]
    cdef tuple names = () if keywords == NULL else <tuple>keywords
    cdef Py_ssize_t count = PyVectorcall_NARGS(flags), matched = 0, index, given
    cdef Py_ssize_t named = len(names)
    cdef Field field
    made = (<Type*>cls).tp_alloc(<Type*>cls, 0)
    for index in range(len(fields)):
        field = <Field>fields[index]
        value = <object>values[index] if index < count else field.default
        for given in range(named if index >= count else 0):
            if names[given] is field.name:
                value, matched = <object>values[count + given], matched + 1
        if value is REQUIRED:
            matched = -1
            break
        Py_INCREF(value)
        (<PyObject**>(<char*><PyObject*>made + field.offset))[0] = <PyObject*>value
    if matched != named or count > len(fields):  # The dataclass's own `__init__` names the mistake, if it is one.
        initialize(made, values, count, names)
    return made


cdef int initialize(object made, PyObject** values, Py_ssize_t count, tuple names) except -1:
    by_name = {name: <object>values[count + given] for given, name in enumerate(names)}
    made.__init__(*[<object>values[index] for index in range(count)], **by_name)
    return 0
