"""The one way into NVML. It is compiled because most readings take NVML less time than a few steps of Python."""

cimport cython
from cpython.object cimport PyObject, PyTypeObject

import os
from sys import intern

from cuda.bindings import nvml

from cuda.core._support.values import as_integer

cdef extern from "Python.h":
    object PyObject_Vectorcall(object function, PyObject** arguments, size_t count, PyObject* keywords)

cdef tuple UUID_PREFIXES = ("GPU-", "MIG-", "DLA-")
cdef dict functions = vars(nvml)
cdef dict codes_of = {}  # For each `Choice`, NVML's numbers by member.
cdef object ABSENT = object()  # An argument that is left out. Passing `*arguments` on would cost two tuples a call.
cdef tuple NO_ARGUMENTS = ()
cdef bint is_started = False


def _start_again() -> None:
    """A forked child cannot use its parent's connection to the driver."""
    global is_started
    is_started = False


os.register_at_fork(after_in_child=_start_again)


cdef int start() except -1:
    global is_started
    try:
        nvml.init_v2()
    except RuntimeError as error:
        error.args = ("NVML (libnvidia-ml.so.1) was not found. Install the NVIDIA driver, which includes it.",)
        raise
    is_started = True
    return 0


cdef object call_with(str function, object first, object second, object third, object fourth):
    cdef PyObject* given[4]
    cdef size_t count = 0, index
    given[:] = [<PyObject*>first, <PyObject*>second, <PyObject*>third, <PyObject*>fourth]
    for index in range(4):
        if given[index] == <PyObject*>ABSENT:
            continue
        argument = <object>given[index]
        # cuda-bindings would drop a fraction.
        if type(argument) is not int and isinstance(argument, float) and not argument.is_integer():
            raise TypeError(f"NVML's {function} takes whole numbers, not {argument}.")
        given[count] = <PyObject*>argument
        count += 1
    try:
        if not is_started:
            start()
        if (found := functions.get(function)) is None:
            found = getattr(nvml, function)
        return PyObject_Vectorcall(found, given, count, NULL)
    except nvml.NvmlError as error:
        error.args = (f"{error} (in NVML's {function})",)
        raise
    except RuntimeError as error:
        if type(error).__name__ == "FunctionNotFoundError":  # cuda-bindings keeps this class private.
            error.args = (f"This driver's NVML lacks {function}. Install a newer NVIDIA driver.",)
        raise


def call(function: str, first: object = ABSENT, second: object = ABSENT, third: object = ABSENT, /) -> Any:
    """Call a function of `cuda.bindings.nvml`. NVML's errors are a bare "Not Supported", so add what was asked."""
    return call_with(function, first, second, third, ABSENT)


cdef class NvmlObject:
    """A device, or a part of one such as a fan. Every NVML call about it starts with the handle and any `number`."""

    def __init__(self, handle: int, number: object = ABSENT) -> None:
        self._handle, self.number = handle, number

    def _call(self, function: str, first: object = ABSENT, second: object = ABSENT, /) -> Any:
        return self.ask(function, first, second)

    cdef void stand_for(self, object handle) noexcept:
        self._handle, self.number = handle, ABSENT

    cdef object ask(self, str function, object first=ABSENT, object second=ABSENT):
        return call_with(function, self._handle, self.number, first, second)


cdef class BaseLink(NvmlObject):
    """BaseLink(device, link)\n--\n\nThe constructor of `NvlinkInfo`."""

    def __init__(self, device: object, link: int) -> None:
        self._handle = handle_of(device)
        self.number = link if type(link) is int and 0 <= link <= 0xFFFF else as_integer("link", link, 0)


cpdef object make(object kind, object handle, object number=ABSENT):
    """An `NvmlObject` of class `kind`, without a call of its `__init__`."""
    if not isinstance(kind, type):
        raise TypeError(f"Expected a class, not {kind!r}.")
    cdef NvmlObject made = (<PyTypeObject*>kind).tp_new(kind, <PyObject*>NO_ARGUMENTS, NULL)
    made._handle, made.number = handle, number
    return made


cpdef object handle_of(object device):
    if not isinstance(device, NvmlObject) or (<NvmlObject>device)._handle is None:
        raise TypeError(f"Expected a cuda.core.system.Device, not {device!r}. A CUDA device has to_system_device().")
    return (<NvmlObject>device)._handle


cpdef object code_of(object kind, object value):
    """NVML's number for a member of the `Choice` class `kind`, or for its string."""
    if (codes := codes_of.get(kind)) is None:
        codes = codes_of[kind] = {member.value: member._code for member in kind}
    if isinstance(value, str) and (code := (<dict>codes).get(value)) is not None:
        return code
    return kind(value)._code


def pair(values: Any, /) -> tuple[int, int]:
    first, second = values
    return values if type(values) is tuple and type(first) is type(second) is int else (int(first), int(second))


def without_prefix(uuid: str, /) -> str:
    cdef str text = uuid
    return text[4:] if text.startswith(UUID_PREFIXES) else text


def find_by_uuid(uuid: str, /) -> int:
    # CUDA's UUIDs lack the prefix that NVML's have.
    for prefix in () if uuid.startswith(UUID_PREFIXES) else UUID_PREFIXES:
        try:
            return call_with("device_get_handle_by_uuid", prefix + str(uuid), ABSENT, ABSENT, ABSENT)
        except (nvml.NotFoundError, nvml.InvalidArgumentError):
            continue
    return find_device("device_get_handle_by_uuid", uuid)


def find_device(function: str, key: int | str | None, /) -> int:
    """The handle that one of NVML's `device_get_handle_by_` functions gives."""
    try:
        return call_with(function, key, ABSENT, ABSENT, ABSENT)
    except (nvml.NotFoundError, nvml.InvalidArgumentError) as error:
        error.args = (f"NVML has no device {key!r}: {error}",)
        raise


def as_requests(field_ids: Iterable[int | tuple[int, int]], /) -> list[tuple[int, int]]:
    """Make each request a pair, because cuda-bindings 13.3 leaves the scope of a bare id uninitialised."""
    requests = []
    for entry in field_ids:
        if type(entry) is int and 0 <= entry <= 0xFFFF:
            requests.append((entry, 0))
            continue
        field, scope = entry if isinstance(entry, tuple) and len(entry) == 2 else (entry, 0)
        if not (isinstance(field, int) and isinstance(scope, int) and 0 <= field < 2**32 and 0 <= scope < 2**32):
            raise ValueError(f"{entry!r} is neither a FieldId nor a (FieldId, scope) pair.")
        requests.append((field, scope))
    return requests


class BaseRecord:
    """Holds a structure that NVML has filled. As an extension type, it could not load pickles of protocols 0 and 1."""

    @cython.binding(True)
    def __init__(self, structure: Any) -> None:
        self._structure = structure


cdef class BaseRow:
    """Gives `convert` of what an NVML `function` returns, or of a `member` of that.

    With no function, the member is that of a record's structure. With neither, `convert` is a part of the device.
    """

    cdef readonly object _convert
    cdef readonly str _member
    cdef str function
    cdef object argument

    def __init__(self, convert: Any, function: str, member: str, argument: object = ABSENT) -> None:
        self._convert, self.function, self._member, self.argument = convert, intern(function), intern(member), argument

    def __get__(self, instance: Any, owner: Any) -> Any:
        if instance is None:
            return self
        if self.function:
            value = (<NvmlObject?>instance).ask(self.function, self.argument)
        elif self._member:
            value = instance._structure
        else:
            return make(self._convert, (<NvmlObject?>instance)._handle)
        if self._member:
            value = getattr(value, self._member)
        return value if type(value) is self._convert else self._convert(value)
