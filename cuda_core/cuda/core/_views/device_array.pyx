"""DeviceArray."""

from cuda.core._arrays.layout cimport StridedLayout, c_order_layout
from cuda.core._memory.buffer cimport Buffer
from cuda.core._views.view cimport of_buffer

from cuda.core._arrays.dtypes import as_dtype
from cuda.core._support import upward


cdef class DeviceArray(StridedMemoryView):
    """An array in device memory, from `Device.to_device`, `Device.empty` or `Device.zeros`. It has no arithmetic.

    Its slices are arrays over the same memory, which is freed after the last of them and the work on them. As a kernel
    argument it is checked like any other library's array, so it must be C-contiguous to pass for a pointer.

    Example:
        >>> x = device.zeros((2, 3), "i4", stream=stream)
        >>> x[:, 1].fill(7, stream=stream)
        >>> x.T.to_numpy().tolist()
        [[0, 0], [7, 7], [0, 0]]
    """

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise RuntimeError("DeviceArray objects are not constructed directly: use Device.to_device, empty or zeros.")

    cdef StridedMemoryView blank_like(self):
        return DeviceArray.__new__(DeviceArray)

    def __getitem__(self, key: object) -> DeviceArray:
        return StridedMemoryView.__getitem__(self, key)

    def view(self, layout: StridedLayout | None = None, dtype: numpy.dtype | None = None) -> DeviceArray:
        """The same memory under another layout or dtype. A dtype of another size changes the last axis, as in NumPy."""
        if layout is None and dtype is not None and self.layout.shape:
            layout = self.layout.repacked(as_dtype(dtype).itemsize, self.address)
        return StridedMemoryView.view(self, layout, dtype)

    def reshape(self, *shape: int | tuple[int, ...]) -> DeviceArray:
        """The same memory under another shape, given as integers or as one tuple. One extent may be -1.

        Raises:
            ValueError: The size differs, or the strides cannot express the new shape. This never copies.
        """
        is_packed = len(shape) == 1 and isinstance(shape[0], (tuple, list))
        return self.view(self.layout.reshaped(tuple(shape[0]) if is_packed else shape))

    def fill(self, value: object, *, stream: IsStreamType | Batch) -> None:
        """Set every element to `value`, on `stream`. It is converted to the dtype as a kernel's argument is.

        Raises:
            TypeError: The value is of the wrong kind, such as a float for integers.
            OverflowError: The value does not fit.
        """
        upward.filling.fill(self, value, stream)

    @property
    def T(self) -> DeviceArray:
        """The same memory with its axes reversed."""
        return self.view(self.layout.permuted(tuple(reversed(range(self.ndim)))))

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.layout.shape)

    @property
    def nbytes(self) -> int:
        """The bytes in the elements, without any gaps between them."""
        return <object>self.layout.volume * self.layout.itemsize

    def __len__(self) -> int:
        if not self.layout.shape:
            raise TypeError("A DeviceArray with no axes has no len().")
        return self.layout.shape[0]

    def __bool__(self) -> bool:
        return True  # As for any view. Python would otherwise ask for the length.


cdef DeviceArray new_array(object device, object shape, size_t itemsize, object stream):
    """A C-order array in new memory, whose elements have no type yet."""
    cdef StridedLayout layout = c_order_layout(shape, itemsize)
    cdef DeviceArray array = DeviceArray.__new__(DeviceArray)
    of_buffer(array, <Buffer?>device.allocate(layout.volume * itemsize, stream=stream))
    array.set_layout(layout)
    return array
