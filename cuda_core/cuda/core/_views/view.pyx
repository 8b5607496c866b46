"""StridedMemoryView."""

from cython.operator cimport dereference
from libc.stdint cimport intptr_t

from cuda.core._arrays.array cimport LEGACY_STREAM, UNORDERED, checked_dtype
from cuda.core._arrays.dlpack cimport DEVICE_CPU, DEVICE_CUDA_HOST, DEVICE_CUDA_MANAGED, DLDevice
from cuda.core._arrays.exports cimport export_for_good, to_capsule, wants_copy
from cuda.core._arrays.layout cimport checked_layout, make_layout
from cuda.core._arrays.libraries cimport is_torch
from cuda.core._arrays.loans cimport stream_on
from cuda.core._arrays.readers cimport read_cuda_interface, read_host_interface
from cuda.core._driver.runtime cimport as_address
from cuda.core._execution.stream cimport is_stream, shared_handle
from cuda.core._lifetime.handles cimport any_capture
from cuda.core._lifetime.waiting cimport wait_for
from cuda.core._memory.exchange cimport read_buffer

import warnings

from cuda.core._support import upward
from cuda.core._support.lazy import numpy
from cuda.core._views.exchange_api import CAPSULE, set_view_type

cdef extern from *:
    ctypedef long long Wide "__int128"  # It holds any sum of an address and an offset.

cdef tuple SHARED_WITH_HOST = (DEVICE_CUDA_HOST, DEVICE_CUDA_MANAGED)


cdef class StridedMemoryView(TrackedArray):
    """An array in host or device memory: an address, a shape, strides and a dtype.

    Get one from a `from_*` method; a `DeviceArray` is one too. It keeps its memory alive, slices with `[]`,
    can be a kernel argument, and is accepted by libraries that read DLPack or `__cuda_array_interface__`.

    `stream_ptr` is the stream on which you will use the view, as an address or a stream. It is made to wait for the
    work that the array's library has queued, and each later use of the view is ordered with that library as a use of
    the array would be. Pass -1 for no ordering at all. For pinned or managed memory that comes through DLPack it may
    be left out, which means the legacy default stream.
    """

    __dlpack_c_exchange_api__ = CAPSULE
    __c_dlpack_exchange_api__ = CAPSULE  # The name in drafts of DLPack 1.2, which some consumers still look for.

    def __cinit__(self):
        self.layout, self.device = EMPTY, DLDevice(DEVICE_CPU, 0)

    def __init__(self, obj: object | None = None, stream_ptr: int | None = None) -> None:
        if self.layout is not EMPTY:
            raise TypeError("A StridedMemoryView is immutable: make a new one.")
        if obj is not None:
            self.read_any(obj, consumer_of(stream_ptr, obj), False)
        warnings.warn(
            "Calling StridedMemoryView is deprecated: use from_any_interface or another from_* method.",
            DeprecationWarning,
        )

    @classmethod
    def from_any_interface(cls, obj: object, stream_ptr: int | None = None) -> StridedMemoryView:
        """A view through DLPack if possible, else `__cuda_array_interface__`, else `__array_interface__`.

        Args:
            obj: A Buffer, a view, or another library's array. Nothing is copied.
            stream_ptr: The stream on which you will use the view, or -1 for no ordering.

        Raises:
            BufferError: `obj` has none of these interfaces, or `stream_ptr` is needed and missing.

        Example:
            >>> from cuda.core.utils import StridedMemoryView
            >>> view = StridedMemoryView.from_any_interface(np.zeros((2, 3), np.float32).T, -1)
            >>> view.shape, view.strides, view.is_device_accessible
            ((3, 2), (1, 3), False)
        """
        cdef StridedMemoryView view = blank(cls)
        view.read_any(obj, consumer_of(stream_ptr, obj), False)
        return view

    @classmethod
    def from_dlpack(cls, obj: object, stream_ptr: int | None = None) -> StridedMemoryView:
        """A view of an array that supports DLPack."""
        cdef StridedMemoryView view = blank(cls)
        view.read_any(obj, consumer_of(stream_ptr, obj), True)
        return view

    @classmethod
    def from_cuda_array_interface(cls, obj: object, stream_ptr: int | None = None) -> StridedMemoryView:
        """A view of an array that has `__cuda_array_interface__`, version 3, or of a torch tensor."""
        cdef StridedMemoryView view = blank(cls)
        cdef intptr_t stream = consumer_of(stream_ptr)
        # A tensor's own interface is of version 2, which names no stream.
        if is_torch(obj) or (isinstance(obj, StridedMemoryView) and obj.is_device_accessible):
            view.read_any(obj, stream, True)
        else:
            view.exporting_obj = obj
            view.follow(obj, read_cuda_interface(obj, view), stream)
        return view

    @classmethod
    def from_array_interface(cls, obj: object) -> StridedMemoryView:
        """A view of a host array that has `__array_interface__`, version 3, or of a torch tensor."""
        cdef StridedMemoryView view = blank(cls)
        if is_torch(obj):
            view.read_any(obj, UNORDERED, True)
        else:
            view.exporting_obj = obj
            view.follow(obj, read_host_interface(obj, view), UNORDERED)
        return view

    @classmethod
    def from_buffer(
        cls,
        Buffer buffer not None,
        shape: tuple[int, ...],
        strides: tuple[int, ...] | None = None,
        *,
        itemsize: int | None = None,
        dtype: numpy.dtype | None = None,
        is_readonly: bool = False,
    ) -> Self:
        """A view of a buffer's memory, which then outlives `buffer.close()`. No streams are ordered.

        `strides` counts elements. Give `dtype`, or `itemsize` for elements without a type.

        Raises:
            ValueError: The shape and strides reach outside the buffer, or the size of an element is not known.
        """
        if dtype is None and itemsize is None:
            raise ValueError("from_buffer needs dtype or itemsize, to know how large an element is.")
        dtype = None if dtype is None else checked_dtype(dtype)
        cdef StridedMemoryView view = of_buffer(blank(cls), buffer)
        view.set_dtype(dtype)
        view.read_only = is_readonly
        view.set_layout(checked_layout(shape, strides, dtype.itemsize if itemsize is None else itemsize))
        return check_itemsize(view, None if dtype is None else dtype.itemsize)

    cdef int read_any(self, obj, intptr_t stream, bint only_dlpack) except -1:
        if not isinstance(obj, (StridedMemoryView, Buffer)):
            self.exporting_obj = obj
            return self.read_foreign(obj, stream, only_dlpack)
        if isinstance(obj, Buffer):
            of_buffer(self, obj)
        else:
            self.share(obj)
        self.buffer_device, self.has_bounds = None, False
        self.layout = make_layout(self.layout.shape, self.layout.steps(), self.layout.itemsize, False)
        self.exporting_obj = obj
        if stream == UNORDERED:
            self.is_ordered = False
        elif self.device.kind != DEVICE_CPU and self.layout.volume:
            self.order_before(stream)
            # The caller may well queue work there on the bare address.
            self.pin().get().keep_for(dereference(stream_on(stream, self.device).get()))
        return 0

    cdef StridedMemoryView blank_like(self):
        """The object that a view derived from this one starts as."""
        return blank(StridedMemoryView)

    cdef int share(self, StridedMemoryView other) except -1:
        self.address, self.layout, self.device = other.address, other.layout, other.device
        self.element, self.numpy_dtype, self.read_only = other.element, other.numpy_dtype, other.read_only
        self.bounds, self.has_bounds = other.bounds if other.has_bounds else other.covered(), True
        self.buffer_device = other.buffer_device
        self.exporting_obj = other.exporting_obj
        return self.share_memory(other)

    cdef int set_layout(self, StridedLayout layout) except -1:
        """Put another layout over the same memory, on a view that nobody has seen yet."""
        cdef Wide base = <Wide>self.address - <Wide>self.layout.slice_offset * self.layout.itemsize
        cdef Wide low = <Wide>layout.min_offset * layout.itemsize
        cdef Wide high = (<Wide>layout.max_offset + 1) * layout.itemsize
        cdef Wide first = <Wide>self.bounds.address - base, last = first + <Wide>self.bounds.size
        if layout.volume and (low < first or high > last):
            raise ValueError(
                f"{layout!r} covers bytes {low} to {high}, but the memory has only bytes {first} to {last}.")
        self.address, self.layout = <size_t>(base + <Wide>layout.slice_offset * layout.itemsize), layout
        return 0

    def view(self, StridedLayout layout = None, dtype: numpy.dtype | None = None) -> StridedMemoryView:
        """The same memory under another layout, another dtype or both. Their itemsizes must agree."""
        if layout is None and dtype is None:
            return self
        cdef StridedMemoryView view = self.blank_like()
        view.share(self)
        if layout is not None:
            view.set_layout(layout)
        if dtype is not None:
            view.set_dtype(checked_dtype(dtype))
            return check_itemsize(view, view.numpy_dtype.itemsize)
        return check_itemsize(view, self.layout.itemsize if self.element or self.numpy_dtype is not None else None)

    def __getitem__(self, key: object) -> StridedMemoryView:
        cdef StridedMemoryView view = self.view(self.layout.sliced(key))
        # A layout that is later put over a slice starts at the slice, and must stay inside it.
        view.layout = make_layout(view.layout.shape, view.layout.strides, view.layout.itemsize, False)
        view.has_bounds = False
        return view

    def _like(self, memory: Buffer | StridedMemoryView, StridedLayout layout not None, cls: Any = None) -> Any:
        """A view of other memory with this one's element type, which NumPy may have no name for."""
        cdef StridedMemoryView view = blank(cls or StridedMemoryView)
        if isinstance(memory, Buffer):
            of_buffer(view, memory)
        else:
            view.share(memory)
        view.element, view.numpy_dtype = self.element, self.numpy_dtype
        view.set_layout(layout)
        return view

    def copy_from(
        self,
        other: object,
        stream: IsStreamType | Batch | None,
        allocator: MemoryResource | None = None,
        blocking: bool | None = None,
    ) -> None:
        """Copy a view or any array of the same dtype into this one, broadcasting it as NumPy does.

        The two may have any strides, may be on the host or a device, and may overlap.

        Args:
            other: The source.
            stream: With None, the copy runs on the arrays' device, after all the work that we have queued on them.
            allocator: Where to get device memory if the copy needs a temporary.
            blocking: Whether to wait for the copy. By default it waits if one side is host memory, or with no stream.

        Raises:
            TypeError: The dtypes differ.
            ValueError: The shapes do not broadcast, or this view is read-only or has elements that overlap.
        """
        upward.transfer.copy(self, other, stream, allocator, blocking, b"StridedMemoryView.copy_from")

    def copy_to(
        self,
        other: object,
        stream: IsStreamType | Batch | None = None,
        allocator: MemoryResource | None = None,
        blocking: bool | None = None,
    ) -> None:
        """Copy this view into another view or any array. See `copy_from`."""
        upward.transfer.copy(other, self, stream, allocator, blocking, b"StridedMemoryView.copy_to")

    def to_numpy(self, *, stream: IsStreamType | None = None) -> numpy.ndarray:
        """Wait for a C-order NumPy copy, made on `stream`, or by default after all our work on this memory."""
        if self.get_dtype() is None:
            raise TypeError("This view has no dtype. Give it one with view(dtype=...).")
        result = numpy.empty(self.layout.shape, self.get_dtype())
        upward.transfer.download(result, self, stream)
        return result

    def as_tensor_map(
        self,
        box_dim: tuple[int, ...] | None = None,
        *,
        options: TensorMapDescriptorOptions | None = None,
        element_strides: tuple[int, ...] | None = None,
        data_type: object = None,
        interleave: object = None,
        swizzle: object = None,
        l2_promotion: object = None,
        oob_fill: object = None,
    ) -> TensorMapDescriptor:
        """A descriptor for tiled TMA copies of this array. Give `options`, or `box_dim` and the other keywords."""
        return upward.tensor_map.TensorMapDescriptor.from_tiled(
            self, box_dim, options=options, element_strides=element_strides, data_type=data_type,
            interleave=interleave, swizzle=swizzle, l2_promotion=l2_promotion, oob_fill=oob_fill)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """Share the memory, or a copy. Unless it is -1, `stream` waits for the work on it; None is the legacy one.

        With no stream, pinned or managed memory is taken to be for the CPU, so the call itself waits for that work.
        """
        if wants_copy(self, dl_device, copy):
            return to_capsule(upward.creation.copy_to_export(self, dl_device), stream, max_version, True)
        capsule = to_capsule(self, stream, max_version, False)
        if stream is None and self.device.kind in SHARED_WITH_HOST and not any_capture():
            wait_for(stream_on(LEGACY_STREAM, self.device).get(), "StridedMemoryView.__dlpack__")
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        """DLPack's number for the kind of memory, and the device's."""
        return self.device.kind, self.device.id

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        """The array as version 3 describes it. Work queued on the view is made visible on the stream that it names."""
        if self.device.kind == DEVICE_CPU:
            raise AttributeError("A view of host memory has no __cuda_array_interface__.")
        interface = describe(self)
        export_for_good(self)
        # During a capture a consumer would synchronise with the stream, and so end the capture.
        return interface | {"stream": None if any_capture() else LEGACY_STREAM}

    @property
    def __array_interface__(self) -> dict[str, object]:
        """Ordinary host memory, as `numpy.asarray` reads it."""
        if self.device.kind != DEVICE_CPU:
            raise AttributeError("A view of memory that a device can use has no __array_interface__.")
        return describe(self)

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        # Without an interface NumPy would wrap the view in an array of one Python object.
        raise TypeError("NumPy cannot read memory that a GPU may be working on: use its to_numpy().")

    @property
    def ptr(self) -> int:
        """The address of the element at index 0 on every axis."""
        return self.address

    @property
    def shape(self) -> tuple[int, ...]:
        """The extent of each axis."""
        return self.layout.shape

    @property
    def strides(self) -> tuple[int, ...] | None:
        """The step along each axis in elements, not bytes. It may be None for C order."""
        return self.layout.strides

    @property
    def size(self) -> int:
        """The number of elements."""
        return self.layout.volume

    @property
    def dtype(self) -> numpy.dtype | None:
        """The elements' type, if they have one. bfloat16 and float8 raise NotImplementedError without ml_dtypes."""
        return self.get_dtype()

    @property
    def device_id(self) -> int:
        """The device that holds the memory, or -1 for none."""
        if self.buffer_device is not None:
            return self.buffer_device
        return -1 if self.device.kind == DEVICE_CPU else self.device.id

    @property
    def is_device_accessible(self) -> bool:
        """Whether kernels can use the memory."""
        return self.device.kind != DEVICE_CPU

    @property
    def readonly(self) -> bool:
        """Whether the memory must not be written."""
        return self.read_only

    @property
    def _layout(self) -> StridedLayout:
        """The layout, to derive others from for `view`. numba-cuda reads it on every launch."""
        return self.layout

    def _repr_html_(self) -> str:
        return upward.tables.view_table(self)

    def __repr__(self) -> str:
        try:
            dtype = type_name(self.get_dtype())
        except NotImplementedError:
            dtype = self.type_name()
        fields = {
            "ptr": self.ptr, "shape": self.shape, "strides": self.strides, "itemsize": self.layout.itemsize,
            "dtype": dtype, "device_id": self.device_id, "is_device_accessible": self.is_device_accessible,
            "readonly": self.readonly, "exporting_obj": type_name(self.exporting_obj),
        }
        start = f"{type(self).__name__}("
        return start + f",\n{' ' * len(start)}".join([f"{name}={value}" for name, value in fields.items()]) + ")"


cdef StridedLayout EMPTY = StridedLayout((0,), None, 1)
set_view_type(StridedMemoryView)


cdef class ViewableArgument:
    """Stands for the array `obj` until the function knows on which stream it will use it."""

    cdef readonly object obj
    cdef readonly bint has_dlpack

    def __init__(self, obj: object) -> None:
        self.obj = obj
        self.has_dlpack = hasattr(obj, "__dlpack__") and hasattr(obj, "__dlpack_device__")
        if not (self.has_dlpack or hasattr(obj, "__cuda_array_interface__") or hasattr(obj, "__array_interface__")):
            raise BufferError(
                f"{type(obj).__name__} is not an array: it supports neither DLPack nor an array interface."
            )

    def view(self, stream_ptr: int | None = None) -> StridedMemoryView:
        """The array, as `StridedMemoryView.from_any_interface` gives it."""
        cdef StridedMemoryView view = blank(StridedMemoryView)
        view.read_any(self.obj, consumer_of(stream_ptr, self.obj), False)
        return view

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.obj,)


def with_stand_ins(tuple args not None, indices: Iterable[int]) -> tuple[Any, ...]:
    """What `args_viewable_as_strided_memory` passes on for `args`."""
    replaced = list(args)
    for index in indices:
        if not -len(args) <= index < len(args):
            raise IndexError(f"Argument {index} must be passed by position, but only {len(args)} were.")
        replaced[index] = ViewableArgument(args[index])
    return tuple(replaced)


cdef inline StridedMemoryView blank(cls):
    return StridedMemoryView.__new__(StridedMemoryView) if cls is StridedMemoryView else cls.__new__(cls)


cdef StridedMemoryView of_buffer(StridedMemoryView view, Buffer buffer):
    read_buffer(view, buffer)
    view.exporting_obj, view.buffer_device = buffer, buffer.device_id
    view.bounds, view.has_bounds = Bytes(buffer.address, buffer.nbytes), True
    return view


cdef dict describe(StridedMemoryView view):
    """What the two array interfaces have in common."""
    dtype = view.get_dtype()
    if dtype is None:
        dtype = numpy.dtype(f"V{view.layout.itemsize}")
    return {
        "version": 3,
        "shape": view.layout.shape,
        "strides": None if view.layout.is_contiguous_c else view.layout.strides_in_bytes,
        "typestr": dtype.str,
        "descr": dtype.descr,
        "data": (view.address if view.layout.volume else 0, view.read_only),
    }


cdef StridedMemoryView check_itemsize(StridedMemoryView view, itemsize):
    if itemsize is not None and itemsize != view.layout.itemsize:
        raise ValueError(
            f"A {view.type_name()} element has {itemsize} bytes, but the layout's have {view.layout.itemsize}. "
            "StridedLayout.repacked changes a layout's itemsize.")
    return view


cdef intptr_t consumer_of(stream_ptr, obj=None) except 0:
    if type(stream_ptr) is not int:
        if stream_ptr is None:
            if hasattr(obj, "__dlpack_device__") and obj.__dlpack_device__()[0] in SHARED_WITH_HOST:
                return LEGACY_STREAM
            raise BufferError("stream_ptr is needed: pass the stream that will use the array, or -1 for no ordering.")
        if is_stream(stream_ptr):
            return <intptr_t>shared_handle(stream_ptr)
        stream_ptr = int(stream_ptr) if hasattr(stream_ptr, "__index__") else as_address(stream_ptr, "stream_ptr")
    cdef intptr_t stream = stream_ptr
    if stream < UNORDERED:
        raise ValueError(f"stream_ptr must be a stream's address, or -1 for no ordering, not {stream}.")
    return stream or LEGACY_STREAM


cdef str type_name(obj):
    return f"{type(obj).__module__}.{type(obj).__name__}".removeprefix("builtins.")
