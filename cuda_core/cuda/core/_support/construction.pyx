# cython: binding=True
"""A native constructor for the small options classes, which programs make anew for each call that takes one."""

from cpython.object cimport PyObject
from cpython.ref cimport Py_XINCREF
from cpython.tuple cimport PyTuple_GET_ITEM, PyTuple_GET_SIZE
from libcpp.atomic cimport atomic
from libcpp.vector cimport vector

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

cdef struct Field:
    PyObject* name
    PyObject* value  # The default, or NULL if there is none.
    Py_ssize_t offset

cdef enum:
    MOST_CLASSES = 16

# There are so few classes that a search is quicker than a dictionary.
cdef atomic[size_t] classes[MOST_CLASSES]
cdef vector[Field] fields_of[MOST_CLASSES]
cdef atomic[int] class_count
cdef list kept = []  # What those point to.


def quickly_constructed(cls: Any) -> Any:
    """Decorate a dataclass with slots, plain defaults and no `__post_init__`. Its `__init__` costs three times this."""
    cdef Field field
    cdef int place = class_count.fetch_add(1)
    cls.__getstate__, cls.__setstate__ = get_state, set_state
    if place >= MOST_CLASSES:  # It keeps its own `__init__`.
        return cls
    for name, declared in cls.__dataclass_fields__.items():
        slot, default = vars(cls)[name], declared.default
        kept.append((cls, name, default))
        field.name, field.offset = <PyObject*>name, (<PyMemberDescrObject*>slot).d_member.offset
        field.value = <PyObject*>NULL if default is declared.default_factory else <PyObject*>default
        fields_of[place].push_back(field)
    classes[place].store(<size_t><PyObject*>cls)
    (<Type*>cls).tp_vectorcall = <vectorcallfunc><void*>construct  # A subclass does not inherit this.
    return cls


# The state in a pickle is a dictionary of the fields, as for a class without slots.
def get_state(self: Any) -> dict[str, Any]:
    return {name: getattr(self, name) for name in self.__dataclass_fields__} | getattr(self, "__dict__", {})


def set_state(self: Any, state: dict[str, Any]) -> None:
    for name, value in state.items():
        setattr(self, name, value)


cdef object construct(object cls, PyObject** values, size_t flags, PyObject* keywords):
    cdef int place = 0
    while classes[place].load() != <size_t><PyObject*>cls:
        place += 1
    cdef vector[Field]* fields = &fields_of[place]
    cdef Py_ssize_t count = PyVectorcall_NARGS(flags), size = fields.size(), matched = 0, index, given
    cdef Py_ssize_t named = 0 if keywords == NULL else PyTuple_GET_SIZE(<object>keywords)
    cdef Field* field = fields.data()
    cdef PyObject* value
    made = (<Type*>cls).tp_alloc(<Type*>cls, 0)
    for index in range(size):
        value = values[index] if index < count else field[index].value
        for given in range(named if index >= count else 0):
            if PyTuple_GET_ITEM(<object>keywords, given) == field[index].name:
                value, matched = values[count + given], matched + 1
        if value == NULL:
            matched = -1
            break
        Py_XINCREF(value)
        (<PyObject**>(<char*><PyObject*>made + field[index].offset))[0] = value
    if matched != named or count > size:  # The dataclass's own `__init__` names the mistake, if it is one.
        initialize(made, values, count, () if keywords == NULL else <tuple>keywords)
    return made


cdef int initialize(object made, PyObject** values, Py_ssize_t count, tuple names) except -1:
    by_name = {name: <object>values[count + given] for given, name in enumerate(names)}
    made.__init__(*[<object>values[index] for index in range(count)], **by_name)
    return 0
