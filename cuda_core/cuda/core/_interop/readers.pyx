"""Reading other libraries' arrays, by the fastest route that each type offers.

No reader calls the driver to order streams. Each returns the stream on which the array's library is working, for the
caller to order with, or 0 if there is none: the producer has then ordered the `stream` that it was given.
"""

cimport cython
from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_SetName
from libc.stdint cimport int64_t, intptr_t, uint32_t, uintptr_t

cimport cuda_h as cu
from cuda_h cimport driver

from cuda.core._driver.handles cimport Placement, locate
from cuda.core._driver.runtime cimport check
from cuda.core._interop.array cimport LEGACY_STREAM, UNORDERED, Array
from cuda.core._interop.dlpack cimport (
    CODE_COMPLEX, CODE_FLOAT, DEVICE_CPU, DEVICE_CUDA, DEVICE_CUDA_HOST, DEVICE_CUDA_MANAGED, DLPACK_MAJOR,
    DLPACK_MINOR, FLAG_READ_ONLY, DLDevice, DLManagedTensor, DLManagedTensorVersioned, DLPackExchangeAPI, DLTensor,
    pack_element, unpack_element,
)
from cuda.core._interop.layout cimport MAX_NDIM, StridedLayout, in_c_order, layout_from_c, make_layout

import sys
from operator import index

from cuda.core._driver.errors import CUDAError
from cuda.core._interop import dtypes
from cuda.core._support.lazy import numpy


cdef extern from *:
    "#define call_descriptor(descriptor, obj) Py_TYPE(descriptor)->tp_descr_get(descriptor, obj, NULL)"
    object get "call_descriptor"(object descriptor, object obj)

cdef dict readers = {}
cdef tuple NEWEST = (DLPACK_MAJOR, DLPACK_MINOR)


cdef Reader reader_for(obj):
    reader = readers.get(type(obj))
    if reader is None:
        if len(readers) >= 256:  # A program that makes classes in a loop must not have them all kept.
            readers.clear()
        reader = readers[type(obj)] = choose_reader(type(obj))
    return <Reader>reader


cdef Reader choose_reader(type kind):
    cdef DLPackExchangeAPI* api = NULL
    capsule = getattr(kind, "__dlpack_c_exchange_api__", None)
    if PyCapsule_IsValid(capsule, "dlpack_exchange_api"):
        api = <DLPackExchangeAPI*>PyCapsule_GetPointer(capsule, "dlpack_exchange_api")
        while api and api.version.major != DLPACK_MAJOR:
            api = api.older
    cdef ExchangeReader exchange
    if api:
        exchange = TorchReader() if api.describe and belongs(kind, "torch", "Tensor") else ExchangeReader()
        exchange.api = api
        return exchange
    if belongs(kind, "cupy", "ndarray") and int(sys.modules["cupy"].__version__.split(".")[0]) >= 13:
        try:
            return CuPyReader(sys.modules["cupy"])
        except AttributeError:  # The protocols below work with any release.
            pass
    cdef Reader reader = Reader()
    reader.takes_stream = not belongs(kind, "numpy", "ndarray")
    # JAX would use -1 as a stream's address. Given None, it waits on the host for the array.
    reader.unordered = None if kind.__module__.startswith(("jax.", "jaxlib.")) else UNORDERED
    return reader


cdef bint belongs(type kind, str module, str name) except -1:
    return issubclass(kind, getattr(sys.modules.get(module), name, ()))


cdef bint is_torch(obj) except -1:
    return type(reader_for(obj)) is TorchReader


cdef bint is_array(obj) except -1:
    return (
        hasattr(obj, "__dlpack__") or hasattr(obj, "__cuda_array_interface__") or hasattr(obj, "__array_interface__")
        or hasattr(type(obj), "__dlpack_c_exchange_api__")
    )


cdef class Reader:
    """The route through the Python protocols, which suits any type."""

    cdef bint glance(self, obj, Glance* out) except -1:
        """Describe an ordinary device array without allocating. False means that it takes `read` to tell."""
        return False

    cdef uintptr_t current_stream(self, DLDevice device) except? 0:
        return 0

    cdef uintptr_t ask_again(self, obj, DLDevice device, intptr_t stream) except? 0:
        """What `read` would now return for an array that was read before, whose stream then may since have gone."""
        try:
            return self.current_stream(device) or self.read(obj, Array.__new__(Array), stream)
        except BufferError:  # A wrapper around one capsule can be read once, and has no work of its own.
            return 0

    cdef uintptr_t read_dlpack(self, obj, Array out, intptr_t stream) except? 0:
        kind = obj.__dlpack_device__()[0]
        consumer = None
        if self.takes_stream and (kind == DEVICE_CUDA or kind == DEVICE_CUDA_MANAGED):
            consumer = self.unordered if stream == UNORDERED else stream
        try:
            capsule = obj.__dlpack__(stream=consumer, max_version=NEWEST)
        except TypeError:  # Producers from before DLPack 1.0 do not know max_version.
            capsule = obj.__dlpack__(stream=consumer)
        consume(capsule, out)
        return 0

    cdef uintptr_t read(self, obj, Array out, intptr_t stream) except? 0:
        """Read through DLPack, or through an array interface for what DLPack cannot describe, such as records."""
        refusal = None
        if hasattr(obj, "__dlpack__") and hasattr(obj, "__dlpack_device__"):
            try:
                return self.read_dlpack(obj, out, stream)
            except BufferError as error:
                refusal = str(error)
        if hasattr(obj, "__cuda_array_interface__"):
            return read_cuda_interface(obj, out)
        if hasattr(obj, "__array_interface__"):
            return read_host_interface(obj, out)
        raise BufferError(refusal or (
            f"{type(obj).__name__} is not an array: it has no __dlpack__, __cuda_array_interface__ or "
            "__array_interface__."))


cdef class ExchangeReader(Reader):
    """The route through DLPack's C exchange API."""

    cdef DLPackExchangeAPI* api

    cdef uintptr_t current_stream(self, DLDevice device) except? 0:
        cdef void* stream = NULL
        if device.kind != DEVICE_CUDA and device.kind != DEVICE_CUDA_MANAGED:
            return 0
        self.api.current_stream(device.kind, device.id, &stream)
        return <uintptr_t>stream or LEGACY_STREAM

    cdef uintptr_t read_dlpack(self, obj, Array out, intptr_t stream) except? 0:
        cdef DLManagedTensorVersioned* managed = NULL
        self.api.to_managed(<PyObject*>obj, &managed)
        adopt(managed, out)
        return 0 if stream == UNORDERED else self.current_stream(out.device)

    cdef uintptr_t read(self, obj, Array out, intptr_t stream) except? 0:
        return self.read_dlpack(obj, out, stream)


@cython.final
cdef class TorchReader(ExchangeReader):
    """A tensor is never read-only and itself keeps its memory, so the call that allocates nothing is enough."""

    cdef bint glance(self, obj, Glance* out) except -1:
        cdef DLTensor tensor
        self.api.describe(<PyObject*>obj, &tensor)
        if not tensor.data or not in_c_order(tensor.ndim, tensor.shape, tensor.strides):
            return False
        out[0] = Glance(<uintptr_t>tensor.data + tensor.byte_offset, pack_element(tensor.dtype), tensor.device)
        refuse_lazy_values(obj, &tensor)
        return tensor.device.kind == DEVICE_CUDA

    cdef uintptr_t read_dlpack(self, obj, Array out, intptr_t stream) except? 0:
        cdef DLTensor tensor
        self.api.describe(<PyObject*>obj, &tensor)
        read_tensor(&tensor, out)
        refuse_lazy_values(obj, &tensor)
        out.owner = obj
        return 0 if stream == UNORDERED else self.current_stream(out.device)


cdef int refuse_lazy_values(obj, const DLTensor* tensor) except -1:
    """torch conjugates and negates by setting a flag, which its C exchange API does not report."""
    cdef int axis
    if tensor.dtype.code == CODE_COMPLEX and obj.is_conj():
        raise BufferError("The tensor is conjugated by a flag, not in its memory. Call resolve_conj() on it.")
    if tensor.dtype.code != CODE_FLOAT:
        return 0
    # Negation comes from `conj().imag`, whose elements are never adjacent. That spares most tensors the call.
    for axis in range(tensor.ndim):
        if tensor.shape[axis] > 1 and tensor.strides and tensor.strides[axis] == 1:
            return 0
    if obj.is_neg():
        raise BufferError("The tensor is negated by a flag, not in its memory. Call resolve_neg() on it.")
    return 0


@cython.final
cdef class CuPyReader(Reader):
    """CuPy's attributes are several times faster than its protocols, and their descriptors are faster still."""

    cdef object data, dtype, c_contiguous, shape, strides, ptr, device_id, get_current_stream
    cdef list seen_types  # (dtype, element) pairs, placed by the dtype's address, as hashing one is slow.

    def __init__(self, cupy: Any) -> None:
        array, pointer = cupy.ndarray, cupy.cuda.MemoryPointer
        self.data, self.dtype, self.c_contiguous, self.shape, self.strides, self.ptr, self.device_id = descriptors = (
            array.data, array.dtype, array._c_contiguous, array._shape, array._strides, pointer.ptr, pointer.device_id)
        if not all([hasattr(descriptor, "__get__") for descriptor in descriptors]):
            raise AttributeError("This CuPy's arrays are laid out in another way.")
        self.get_current_stream, self.seen_types = cupy.cuda.get_current_stream, [(None, 0)] * 31

    cdef inline uint32_t element_of(self, dtype) except? 0:
        cdef int slot = (<uintptr_t><PyObject*>dtype >> 4) % 31
        cdef tuple seen = <tuple>self.seen_types[slot]
        if seen[0] is not dtype:
            self.seen_types[slot] = seen = dtype, dtypes.element_of(dtype)
        return seen[1]

    cdef bint glance(self, obj, Glance* out) except -1:
        data = get(self.data, obj)
        out.address, out.element = get(self.ptr, data), self.element_of(get(self.dtype, obj))
        out.device = DLDevice(DEVICE_CUDA, get(self.device_id, data))
        return out.address and out.element and get(self.c_contiguous, obj) is True

    cdef uintptr_t current_stream(self, DLDevice device) except? 0:
        return <uintptr_t>self.get_current_stream(device.id).ptr or LEGACY_STREAM

    cdef uintptr_t read_dlpack(self, obj, Array out, intptr_t stream) except? 0:
        cdef Glance seen
        cdef bint is_dense = self.glance(obj, &seen)
        out.address, out.element, out.device, out.owner = seen.address, seen.element, seen.device, obj
        out.numpy_dtype = get(self.dtype, obj)
        cdef int64_t itemsize = unpack_element(seen.element).bits // 8 if seen.element else out.numpy_dtype.itemsize
        cdef list shape = get(self.shape, obj)
        out.layout = dense_layout(shape, itemsize) if is_dense else None
        if out.layout is None:
            out.layout = make_layout(tuple(shape), tuple(get(self.strides, obj)), itemsize, True)
        check_address(out)
        return 0 if stream == UNORDERED else self.current_stream(out.device)

    cdef uintptr_t read(self, obj, Array out, intptr_t stream) except? 0:
        return self.read_dlpack(obj, out, stream)


cdef StridedLayout dense_layout(list shape, int64_t itemsize):
    """A C-contiguous array's layout, or None if it has an axis whose stride contiguity leaves open."""
    cdef int64_t[MAX_NDIM] extents, strides
    cdef int64_t stride = 1
    cdef int axis, ndim = len(shape)
    for axis in range(ndim - 1, -1, -1):
        if ndim > MAX_NDIM or <int64_t>shape[axis] < 2:
            return None
        extents[axis], strides[axis] = shape[axis], stride
        stride *= extents[axis]
    return layout_from_c(ndim, extents, strides, itemsize)


@cython.final
cdef class Loan:
    """A producer's tensor, given back when this object dies."""

    cdef DLManagedTensorVersioned* versioned
    cdef DLManagedTensor* legacy

    def __dealloc__(self):
        if self.versioned and self.versioned.deleter:
            self.versioned.deleter(self.versioned)
        if self.legacy and self.legacy.deleter:
            self.legacy.deleter(self.legacy)


cdef int consume(capsule, Array out) except -1:
    cdef void* pointer
    cdef Loan loan
    if PyCapsule_IsValid(capsule, "dltensor_versioned"):
        pointer = PyCapsule_GetPointer(capsule, "dltensor_versioned")
        PyCapsule_SetName(capsule, "used_dltensor_versioned")
        return adopt(<DLManagedTensorVersioned*>pointer, out)
    if not PyCapsule_IsValid(capsule, "dltensor"):
        raise BufferError(f"__dlpack__ must return an unused DLPack capsule, not {capsule!r}.")
    loan = Loan.__new__(Loan)
    loan.legacy = <DLManagedTensor*>PyCapsule_GetPointer(capsule, "dltensor")
    PyCapsule_SetName(capsule, "used_dltensor")
    read_tensor(&loan.legacy.tensor, out)
    out.owner = loan
    return 0


cdef int adopt(DLManagedTensorVersioned* managed, Array out) except -1:
    """Take over `managed`. It is given back even if it cannot be read."""
    cdef Loan loan = Loan.__new__(Loan)
    loan.versioned = managed
    if managed.version.major != DLPACK_MAJOR:
        raise BufferError(f"The array uses DLPack {managed.version.major}; only version 1 is supported.")
    read_tensor(&managed.tensor, out)
    out.read_only, out.owner = managed.flags & FLAG_READ_ONLY, loan
    return 0


cdef int read_tensor(const DLTensor* tensor, Array out) except -1:
    cdef int64_t bits = <int64_t>tensor.dtype.bits * tensor.dtype.lanes
    if tensor.device.kind not in (DEVICE_CPU, DEVICE_CUDA, DEVICE_CUDA_HOST, DEVICE_CUDA_MANAGED):
        raise BufferError(f"The array is on a device of DLPack type {tensor.device.kind}, neither the host nor CUDA.")
    if bits == 0 or bits % 8:
        raise BufferError(f"The array's elements have {bits} bits, which is not a whole number of bytes.")
    out.layout = layout_from_c(tensor.ndim, tensor.shape, tensor.strides, bits // 8)
    out.address = <uintptr_t>tensor.data + tensor.byte_offset if tensor.data else 0
    if out.address < <uintptr_t>tensor.data:
        raise OverflowError(f"The array's byte_offset of {tensor.byte_offset} reaches beyond a 64-bit address.")
    out.element, out.device = pack_element(tensor.dtype), tensor.device
    return check_address(out)


cdef int check_address(Array array) except -1:
    if not array.layout.volume:
        return 0
    if not array.address:
        raise BufferError(f"The array has shape {array.layout.shape} but no memory: its data pointer is null.")
    cdef uintptr_t before = -array.layout.min_offset * array.layout.itemsize
    cdef uintptr_t after = (<uintptr_t>array.layout.max_offset + 1) * array.layout.itemsize
    if before > array.address or array.address + after < array.address:
        raise OverflowError(f"{array.layout!r} at {array.address:#x} reaches beyond a 64-bit address.")
    return 0


cdef int read_interface(obj, interface, Array out) except -1:
    """What the two array interfaces have in common."""
    if not hasattr(interface, "get"):
        raise BufferError(f"An array interface must be a dict, not {type(interface).__name__}.")
    if (interface.get("version") or 0) < 3:
        raise BufferError(f"The array interface must be of version 3 or later, not {interface.get('version')}.")
    if interface.get("mask") is not None:
        raise BufferError("Masked arrays are not supported: pass the data and the mask as two arrays.")
    for key in ("shape", "typestr", "data"):
        if key not in interface:
            raise BufferError(f"The array interface of {type(obj).__name__} lacks {key!r}.")
    # The typestr of an ml_dtypes type does not name it, so the object's own dtype is better where it agrees.
    dtype = getattr(obj, "dtype", None)
    if isinstance(dtype, numpy.dtype) and dtype.str == interface["typestr"]:
        out.set_dtype(dtypes.as_dtype(dtype))
    else:
        out.set_dtype(dtypes.interface_dtype(interface))
    out.layout = StridedLayout(interface["shape"], interface.get("strides"), out.numpy_dtype.itemsize, True)
    if not isinstance(interface["data"], (tuple, list)) or len(interface["data"]) != 2:
        raise BufferError(f"The data in the array interface of {type(obj).__name__} must be (address, read_only).")
    address, out.read_only = interface["data"]
    out.address = 0 if address is None else int(address)
    out.owner = obj, interface  # A NumPy scalar's memory belongs to the dictionary.
    return check_address(out)


cdef uintptr_t read_cuda_interface(obj, Array out) except? 0:
    cdef Placement placement
    cdef int current = 0
    interface = obj.__cuda_array_interface__
    read_interface(obj, interface, out)
    if out.layout.volume:
        check(locate(out.address, placement), "Reading __cuda_array_interface__")
        if not placement.is_known:
            raise CUDAError(
                f"The __cuda_array_interface__ of {type(obj).__name__} points to {out.address:#x}, which is not CUDA "
                "memory (CUDA_ERROR_INVALID_VALUE). Has it been freed?", <int>cu.CUDA_ERROR_INVALID_VALUE)
        kind = DEVICE_CUDA_MANAGED if placement.is_managed else DEVICE_CUDA_HOST if placement.is_host else DEVICE_CUDA
        out.device = DLDevice(kind, max(placement.device, 0))
    else:  # An empty array is nowhere, so any device will do.
        out.device = DLDevice(DEVICE_CUDA, current if driver.cuCtxGetDevice(&current) == cu.CUDA_SUCCESS else 0)
    stream = interface.get("stream")
    if stream is not None and int(stream) < 0:
        raise BufferError(f"The stream in __cuda_array_interface__ must be None or a stream's address, not {stream}.")
    return 0 if stream is None else int(stream) or LEGACY_STREAM


cdef int read_host_interface(obj, Array out) except -1:
    interface = obj.__array_interface__
    out.device = DLDevice(DEVICE_CPU, 0)
    if not hasattr(interface, "get") or isinstance(data := interface.get("data"), (tuple, list)):
        return read_interface(obj, interface, out)
    # The data is a buffer object, or else the array is one.
    memory, offset = numpy.frombuffer(obj if data is None else data, "u1"), index(interface.get("offset") or 0)
    read_interface(obj, {**interface, "data": (memory.ctypes.data + offset, not memory.flags.writeable)}, out)
    out.owner = obj, memory
    low, high = [offset + at * out.layout.itemsize for at in (out.layout.min_offset, out.layout.max_offset + 1)]
    if out.layout.volume and (low < 0 or high > memory.size):
        raise BufferError(f"The array interface covers bytes {low} to {high}, but its data has only {memory.size}.")
    return 0
