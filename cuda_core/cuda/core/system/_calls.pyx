# cython: binding=True
"""The one way into NVML. It is compiled because most readings take NVML less time than a few steps of Python."""

cimport cython

import os
from sys import intern

from cuda.bindings import nvml

cdef object functions = nvml  # Quicker to reach than a global.
cdef bint is_started = False
cdef dict device_functions = {}  # The full name for each that `NvmlObject._call` has been given.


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


cdef object call_with(str function, tuple arguments):
    for argument in arguments:
        if isinstance(argument, float) and not argument.is_integer():  # cuda-bindings would drop the fraction.
            raise TypeError(f"NVML's {function} takes whole numbers, not {argument}.")
    try:
        if not is_started:
            start()
        return getattr(functions, function)(*arguments)
    except nvml.NvmlError as error:
        error.args = (f"{error} (in NVML's {function})",)
        raise
    except RuntimeError as error:
        if type(error).__name__ == "FunctionNotFoundError":  # cuda-bindings keeps this class private.
            error.args = (f"This driver's NVML lacks {function}. Install a newer NVIDIA driver.",)
        raise


cdef str full_name(str function):
    if (name := device_functions.get(function)) is None:
        name = device_functions[function] = intern(f"device_{function}")
    return name


def call(function: str, *arguments: object) -> Any:
    """Call a function of `cuda.bindings.nvml`. NVML's errors are a bare "Not Supported", so add what was asked."""
    return call_with(function, arguments)


cdef class NvmlObject:
    """A device or a part of one, such as a fan. `key` holds the leading arguments of every NVML call about it."""

    cdef readonly tuple _key

    def __init__(self, *key: int) -> None:
        self._key = key

    @cython.binding(False)
    def _call(self, function: str, *arguments: object) -> Any:
        return call_with(full_name(function), self._key + arguments)


def handle_of(device: object) -> int:
    if not isinstance(device, NvmlObject):
        raise TypeError(f"Expected a cuda.core.system.Device, not {device!r}. A CUDA device has to_system_device().")
    return (<NvmlObject>device)._key[0]


def pair(values: Any) -> tuple[int, int]:
    first, second = values
    return int(first), int(second)


class BaseRecord:
    """Copies the members of a structure that `_sources` names: an item of an array need not keep the array alive."""

    def __init__(self, structure: Any) -> None:
        self._members = {source: getattr(structure, source) for source in (<dict?>self._sources).values()}


cdef class BaseRow:
    """Reads `device_get_<source>` of an `NvmlObject` or, with no `arguments`, that member of a `Record`."""

    cdef readonly object _convert
    cdef readonly str _source
    cdef tuple arguments
    cdef str function

    def __init__(self, convert: Any, source: str, arguments: tuple[int, ...] | None) -> None:
        self._convert, self._source, self.arguments = convert, source, arguments
        self.function = intern(f"device_get_{source}")

    def __get__(self, instance: Any, owner: Any) -> Any:
        if instance is None:
            return self
        if self.arguments is None:
            value = (<dict?>instance._members)[self._source]
        else:
            value = call_with(self.function, (<NvmlObject?>instance)._key + self.arguments)
        return value if type(value) is self._convert else self._convert(value)
