"""Arrays that own their device memory."""

from __future__ import annotations

from cuda.core._interop.dtypes import as_dtype
from cuda.core._interop.layout import StridedLayout
from cuda.core._support.lazy import numpy
from cuda.core._views import transfer
from cuda.core._views.view import StridedMemoryView

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from cuda.core._execution.device import Device


def empty(device: Device, shape: Any, dtype: object, stream: Any) -> StridedMemoryView:
    """The body of `Device.empty`."""
    element = as_dtype(dtype)
    shape = StridedLayout(shape if numpy.iterable(shape) else (shape,), None, 1).shape
    layout = StridedLayout.dense(shape + element.shape, element.base.itemsize)
    buffer = device.allocate(layout.required_size_in_bytes(), stream=stream)
    return StridedMemoryView.from_buffer(buffer, layout.shape, layout.strides, dtype=element.base)


def to_device(device: Device, array: Any, stream: Any) -> StridedMemoryView:
    """The body of `Device.to_device`."""
    if stream is None:
        raise TypeError("to_device needs a stream. Use Device.default_stream for the default one.")
    if not (hasattr(array, "__dlpack__") or hasattr(array, "__cuda_array_interface__")):
        array = numpy.asarray(memoryview(array) if isinstance(array, bytes) else array)
    # A field of a packed record has strides that no layout can count in elements.
    if type(array).__module__ == "numpy" and any(stride % (array.itemsize or 1) for stride in array.strides):
        array = array.copy()
    return transfer.copy(device, array, stream, None, None, b"Device.to_device")
