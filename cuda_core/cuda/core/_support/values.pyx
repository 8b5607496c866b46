# cython: binding=True
"""Checks for the values in options, whose errors name the field, and the spelling of values as a compiler's flags."""

cimport cython
from cpython.dict cimport PyDict_Next
from cpython.object cimport PyObject

import operator
import os
from collections.abc import Iterable

cdef extern from "Python.h":
    ctypedef object (*vectorcallfunc)(object, PyObject**, size_t, PyObject*)
    ctypedef struct Type "PyTypeObject":
        vectorcallfunc tp_vectorcall

    Py_ssize_t PyVectorcall_NARGS(size_t)
    bytes PyUnicode_EncodeFSDefault(object)

cdef dict table_of = {}  # For each class that was passed to `tabulate`, its Table.
cdef dict members_of = {}  # For each enum, its members by their names in either case.


def as_integer(name: str, value: Any, low: int, high: int = 0xFFFFFFFF) -> int:
    """`value` as an int from `low` to `high` inclusive."""
    if type(value) is not int:
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be an int, not {type(value).__name__}")
        value = operator.index(value)
    if not low <= value <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {value}.")
    return value


def as_integers(name: str, values: Any, low: int, high: int = 0xFFFFFFFF) -> tuple[int, ...]:
    if type(values) is tuple and all([type(value) is int and low <= value <= high for value in values]):
        return values
    if not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a tuple of ints, not {type(values).__name__}")
    return tuple([as_integer(f"{name}[{index}]", value, low, high) for index, value in enumerate(values)])


def as_member(name: str, kind: Any, value: object, error: type[Exception] = ValueError) -> Any:
    """A member of the enum `kind`, given as itself or by its name in either case. Anything else raises `error`."""
    if type(value) is kind:
        return value
    if (members := members_of.get(kind)) is None:
        lower = {key.lower(): each for key, each in kind.__members__.items()}
        members = members_of[kind] = {**kind.__members__, **lower}
    if isinstance(value, str) and (member := members.get(value if value in members else value.upper())) is not None:
        return member
    choices = ", ".join([repr(member.name.lower()) for member in kind])
    raise error(f"{name} must be a member of {kind.__name__} or one of {choices}, not {value!r}.")


def rechecked(options: Any) -> Any:
    """A copy of a dataclass, in which the fields that were assigned after it was made are checked too."""
    copy = object.__new__(type(options))
    copy.__dict__.update(options.__dict__)
    copy.__post_init__()
    return copy


@cython.final
cdef class Table:
    cdef list fields
    cdef tuple names, flags
    cdef dict defaults
    cdef object initializer  # The dataclass's own `__init__`.
    cdef frozenset lists  # The names of the options that take several values.


def tabulate(cls: Any, fields: list[Any], lists: Iterable[str]) -> None:
    """Prepare a dataclass for `given`, and give it a native constructor. `flags.option` has declared all its fields."""
    cdef Table table = Table()
    table.fields, table.lists, table.initializer = fields, frozenset(lists), cls.__init__
    table.defaults = {field.name: field.default for field in fields}
    table.names, table.flags = tuple(table.defaults), tuple([field.metadata["flag"] for field in fields])
    table_of[cls] = table
    (<Type*>cls).tp_vectorcall = <vectorcallfunc><void*>construct  # A subclass does not inherit this.


cdef object construct(object cls, PyObject** values, size_t flags, PyObject* keywords):
    """Copy the defaults in one step, where the dataclass's `__init__` assigns dozens of fields one by one."""
    cdef Table table = <Table>table_of[cls]
    cdef tuple names = () if keywords == NULL else <tuple>keywords
    cdef Py_ssize_t count = PyVectorcall_NARGS(flags), index
    cdef dict state = {} if count else table.defaults.copy()
    for index in range(len(names)):
        state[names[index]] = <object>values[count + index]
    made = object.__new__(cls)
    # `__init__` places positional arguments and names unknown ones, and the program may have replaced it.
    if count or len(state) > len(table.names) or cls.__init__ is not table.initializer:
        made.__init__(*[<object>values[index] for index in range(count)], **{name: state[name] for name in names})
    else:
        made.__dict__ = state
        made.__post_init__()
    return made


def given(options: Any) -> list[tuple[Any, Any]]:
    """Return the field and the value of each option that asks for something.

    That leaves out None, and False where it is merely the default. An option that takes one value and has several
    raises `TypeError`, as a compiler would silently use the last.
    """
    cdef Table table = table_for(options)
    return [(table.fields[index], value) for index, value in chosen_in(options, table)]


def flags_of(options: Any, arch: Any, dict converters=None) -> list[str]:
    """Return the flags for `arch` and for the `given` options. `converters` has a function for some options' values."""
    cdef Table table = table_for(options)
    cdef list chosen = chosen_in(options, table)
    cdef list flags = ["-arch=" + <str>arch] if is_plain_text(arch) else render("arch", "-arch={value}", arch)
    cdef Py_ssize_t index
    for index, value in chosen:
        if (flag := table.flags[index]) is not None:
            name = table.names[index]
            flags += render(name, flag, converters[name](value) if converters and name in converters else value)
    return flags


cdef Table table_for(options):
    if (table := table_of.get(type(options))) is None:
        table = [table_of[base] for base in type(options).__mro__ if base in table_of][0]
    return <Table>table


@cython.boundscheck(False)
@cython.wraparound(False)
cdef list chosen_in(options, Table table):
    """The position and the value of each `given` option."""
    cdef list chosen = []
    cdef Py_ssize_t done = 0, position = 0, count = len(table.names), index
    cdef PyObject* name
    cdef PyObject* item
    # The instance's dictionary has the fields in order, unless one was deleted or is newer than its pickle. A subclass
    # may keep them in slots or behind properties.
    if type(options) in table_of:
        state = options.__dict__
        with cython.critical_section(state):
            while done < count and PyDict_Next(state, &position, &name, &item) and name == <PyObject*>table.names[done]:
                if item != <PyObject*>None:
                    value = <object>item
                    choose(chosen, table, done, value)
                done += 1
    for index in range(done, count):
        if (value := getattr(options, table.names[index])) is not None:
            choose(chosen, table, index, value)
    return chosen


cdef int choose(list chosen, Table table, Py_ssize_t index, object value) except -1:
    if not isinstance(value, (str, bytes, int)) and (name := table.names[index]) not in table.lists:
        if isinstance(value, Iterable) and getattr(value, "ndim", None) != 0:
            raise TypeError(f"Option {name} takes one value, not {value!r}. Build once for each value that you need.")
    if value is not False or (table.flags[index] or "").endswith(("{bool}", "{bit}")):
        chosen.append((index, value))
    return 0


cpdef list render(name, flag, value):
    """Return the compiler flags for one option, from the format that `flags.option` describes."""
    if flag is None or value is None:
        return []
    if "{value}" not in <str?>flag:
        if "{" not in <str>flag:
            return [flag] if value else []
        return [flag.format(bool="true" if value else "false", bit=1 if value else 0, level=3 if value else 0)]
    if is_plain_text(value):
        return [(<str>flag).replace("{value}", value)]
    flags = []
    for item in as_list(value):
        if type(item) is not int and isinstance(item, (bytes, os.PathLike)):
            item = os.fsdecode(item)
        if not (isinstance(item, str) or hasattr(item, "__index__")) or "\0" in str(item):
            raise TypeError(f"Option {name} takes text without NUL or an integer, not {item!r}.")
        flags.append(flag.format(value=item))
    return flags


cdef inline bint is_plain_text(value) except -1:
    return isinstance(value, str) and "\0" not in <str>value


cpdef list as_list(value):
    """Read an option that holds nothing, one item or several."""
    if value is None or value is False:
        return []
    return list(value) if isinstance(value, (list, tuple)) else [value]


def encoded(list flags not None) -> list[bytes]:
    """Apply `os.fsencode` to each."""
    return [PyUnicode_EncodeFSDefault(flag) for flag in flags]
