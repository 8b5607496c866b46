"""The libraries whose arrays an operator takes. To add one, subclass `Library` and list it in `_operator.py`."""

import abc
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from cuda.core._arrays.dtypes import as_dtype
from cuda.core._execution.device import Device
from cuda.core._views import driver_copies, transfer
from cuda.core._views.view import StridedMemoryView
from cuda.core.ops import _running

if TYPE_CHECKING:
    from cuda.core.ops._operator import Operator

OPERATORS: "weakref.WeakValueDictionary[str, Operator]" = weakref.WeakValueDictionary()  # By their keys.


class Conversions(dict[Any, Any]):
    """A table that fills itself."""

    def __init__(self, convert: Callable[[Any], Any]) -> None:
        self._convert = convert

    def __missing__(self, key: Any) -> Any:
        return self.setdefault(key, self._convert(key))


class Library(abc.ABC):
    name: str
    dtypes = Conversions(as_dtype)  # From the library's dtype to NumPy's.

    @abc.abstractmethod
    def call(self, operator: "Operator", values: list[Any], positions: list[int], stream: Any) -> Any:
        """Call an operator. `positions` says which of `values` are arrays, and `stream` is the caller's or None."""

    def refuse_stream(self, operator: "Operator") -> TypeError:
        return TypeError(f"{operator.__name__} runs on {self.name}'s own stream, so leave out stream=.")


class EagerLibrary(Library):
    """One whose arrays have memory that we can launch on at once."""

    is_dense: Callable[[Any], bool]
    address_of: Callable[[Any], int]
    empty_like: Callable[[Any], Any]  # For a contiguous array, which `Function.run_plainly` has outlined.
    has_graph_pools = False  # Whether it looks after the memory of its arrays in its own captures.

    @abc.abstractmethod
    def allocate(self, like: Any, shape: tuple[int, ...], dtype: Any, is_zeroed: bool, stream: Any) -> Any:
        """Return a C-order array on the device of `like`."""

    def copy(self, target: Any, source: Any, stream: Any) -> None:
        transfer.copy(target, source, stream, None, False, b"An operator")

    def run(self, operator: "Operator", values: Any, positions: list[int], stream: Any, device: int) -> Any:
        if _running.is_current(device):
            return operator._function.run(self, values, positions, stream)
        with Device(device):  # `Program.kernel` compiles for the current one.
            return operator._function.run(self, values, positions, stream)


def one_device(operator: "Operator", devices: list[Any], positions: list[int]) -> Any:
    for device, position in zip(devices, positions, strict=True):
        if device != devices[0]:
            names = operator._function.names
            raise ValueError(
                f"{operator.__name__}: {names[positions[0]]} is on device {devices[0]}, but {names[position]} is on "
                f"device {device}. Move them to one GPU."
            )
    return devices[0]


class CuPy(EagerLibrary):
    name = "CuPy"
    is_dense = staticmethod(lambda array: array.flags.c_contiguous)
    address_of = staticmethod(lambda array: array.data.ptr)
    empty_like = staticmethod(lambda array: sys.modules["cupy"].empty(array.shape, array.dtype))

    def call(self, operator: "Operator", values: list[Any], positions: list[int], stream: Any) -> Any:
        if stream is None and (result := operator._function.run_plainly(self, values, positions)) is not NotImplemented:
            return result
        device = one_device(operator, [values[index].data.device_id for index in positions], positions)
        stream = _running.current_stream(values[positions[0]], device) if stream is None else stream
        return self.run(operator, values, positions, stream, device)

    def allocate(self, like: Any, shape: tuple[int, ...], dtype: Any, is_zeroed: bool, stream: Any) -> Any:
        array = sys.modules["cupy"].empty(shape, dtype)
        if is_zeroed and array.size:  # On `stream`, which may be a capture that CuPy knows nothing of.
            driver_copies.memset(StridedMemoryView.from_any_interface(array, stream), b"\0", stream)
        return array


class Ours(EagerLibrary):
    name = "cuda.core"
    is_dense = staticmethod(lambda array: array._layout.is_contiguous_c)
    address_of = staticmethod(lambda array: array.ptr)

    def call(self, operator: "Operator", values: list[Any], positions: list[int], stream: Any) -> Any:
        arrays = [values[index] for index in positions]
        if stream is not None:
            device = Device().create_stream(stream).device.device_id
            if arrays and (found := one_device(operator, [array.device_id for array in arrays], positions)) != device:
                raise ValueError(f"{operator.__name__}: the arrays are on device {found}, but the stream on {device}.")
            return self.run(operator, values, positions, stream, device)
        homes = [home for array in arrays if (home := _running.home_stream(array))]
        if not homes:
            raise TypeError(f"{operator.__name__} has no array that belongs to a stream, so pass stream=.")
        stream = next(filter(_running.is_capturing, homes), homes[0])
        return _running.in_order(arrays, stream, lambda: self.call(operator, values, positions, stream))

    def allocate(self, like: Any, shape: tuple[int, ...], dtype: Any, is_zeroed: bool, stream: Any) -> Any:
        device = Device()
        if _running.is_capturing(stream):  # The memory is made now, and the graph keeps it.
            beside = device.create_stream()
            array = _running.beside_any_capture(lambda: device.empty(shape, dtype, stream=beside))
            _running.beside_any_capture(beside.sync)
            array.exporting_obj.set_deallocation_stream(stream)
        else:
            array = device.empty(shape, dtype, stream=stream)
        if is_zeroed:
            driver_copies.memset(array, b"\0", stream)
        return array
