"""Arrays that own their device memory."""

from cuda.core._arrays.array cimport checked_dtype
from cuda.core._arrays.layout cimport checked_layout
from cuda.core._views.device_array cimport DeviceArray, new_array

from cuda.core._execution.device import Device
from cuda.core._memory.resources.host_pools import ManagedMemoryResource
from cuda.core._memory.resources.synchronous import LegacyPinnedMemoryResource
from cuda.core._support.lazy import numpy
from cuda.core._views import driver_copies, transfer
from cuda.core._views.view import StridedMemoryView

_DLPACK_CPU, _DLPACK_CUDA = 1, 2
_HOST_RESOURCES = {3: LegacyPinnedMemoryResource, 13: ManagedMemoryResource}


def empty(device: Device, shape: Any, dtype: object, stream: Any) -> DeviceArray:
    """The body of `Device.empty`."""
    dtype = checked_dtype(dtype)
    if type(shape) is int or (type(shape) is not tuple and not numpy.iterable(shape)):
        shape = (shape,)
    if dtype.subdtype is not None:
        dtype, shape = dtype.base, checked_layout(shape, None, 1).shape + dtype.shape
    cdef DeviceArray array = new_array(device, shape, dtype.itemsize, stream)
    array.set_dtype(dtype)
    return array


def zeros(device: Device, shape: Any, dtype: object, stream: Any) -> DeviceArray:
    """The body of `Device.zeros`."""
    array = empty(device, shape, dtype, stream)
    driver_copies.memset(array, b"\0", stream)
    return array


def to_device(device: Device, array: Any, stream: Any) -> DeviceArray:
    """The body of `Device.to_device`."""
    if stream is None:
        raise TypeError("to_device needs a stream. Use Device.default_stream for the default one.")
    if not (hasattr(array, "__dlpack__") or hasattr(array, "__cuda_array_interface__")):
        array = numpy.asarray(memoryview(array) if isinstance(array, bytes) else array)
    # A field of a packed record has strides that no layout can count in elements.
    if type(array).__module__ == "numpy" and any([stride % (array.itemsize or 1) for stride in array.strides]):
        array = array.copy()
    return transfer.copy(device, array, stream, None, None, b"Device.to_device")


def copy_to_export(array: Any, dl_device: tuple[int, int] | None) -> StridedMemoryView:
    """A finished C-order copy of a Buffer or a view, on a device as DLPack names it. None means the array's own."""
    kind, device_id = dl_device or array.__dlpack_device__()
    source = array if isinstance(array, StridedMemoryView) else StridedMemoryView.from_any_interface(array, -1)
    layout = source._layout.to_dense("C")
    size = layout.required_size_in_bytes()
    if kind == _DLPACK_CPU:
        memory = StridedMemoryView.from_array_interface(numpy.empty(layout.volume, f"V{layout.itemsize}"))
        target = source._like(memory, layout)
    elif kind == _DLPACK_CUDA or kind in _HOST_RESOURCES:
        device = Device(device_id if kind == _DLPACK_CUDA else None)
        resource = device if kind == _DLPACK_CUDA else _HOST_RESOURCES[kind]()
        with device:
            target = source._like(resource.allocate(size, stream=device.default_stream), layout)
    else:
        raise BufferError(f"An array cannot be copied to a device of DLPack type {kind}, neither the host nor CUDA.")
    return transfer.copy(target, source, None, None, True, b"__dlpack__")
