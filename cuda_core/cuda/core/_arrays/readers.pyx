"""Reading the protocols by which arrays describe themselves: DLPack's capsules and the two array interfaces."""

cimport cython
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_SetName
from libc.stdint cimport int64_t

cimport cuda_h as cu
from cuda_h cimport driver

from cuda.core._arrays.array cimport LEGACY_STREAM, checked_dtype
from cuda.core._arrays.dlpack cimport (
    DEVICE_CPU, DEVICE_CUDA, DEVICE_CUDA_HOST, DEVICE_CUDA_MANAGED, DLPACK_MAJOR, FLAG_READ_ONLY, DLDevice,
    DLManagedTensor, pack_element,
)
from cuda.core._arrays.layout cimport StridedLayout, checked_layout, layout_from_c
from cuda.core._driver.runtime cimport check
from cuda.core._lifetime.handles cimport Placement, locate

from operator import index

from cuda.core._arrays import dtypes
from cuda.core._driver.errors import CUDAError
from cuda.core._support.lazy import numpy

cdef dict plain_dtypes = {}  # By the typestrs that have been met, if they name a number.


cdef bint is_array(obj) except -1:
    return (
        hasattr(obj, "__dlpack__") or hasattr(obj, "__cuda_array_interface__") or hasattr(obj, "__array_interface__")
        or hasattr(type(obj), "__dlpack_c_exchange_api__")
    )


@cython.final
cdef class Managed:
    """A producer's tensor, given back when this object dies."""

    cdef DLManagedTensorVersioned* versioned
    cdef DLManagedTensor* legacy

    def __dealloc__(self):
        if self.versioned and self.versioned.deleter:
            self.versioned.deleter(self.versioned)
        if self.legacy and self.legacy.deleter:
            self.legacy.deleter(self.legacy)


cdef int read_capsule(capsule, Array out) except -1:
    cdef void* pointer
    cdef Managed held
    if PyCapsule_IsValid(capsule, "dltensor_versioned"):
        pointer = PyCapsule_GetPointer(capsule, "dltensor_versioned")
        PyCapsule_SetName(capsule, "used_dltensor_versioned")
        return read_managed(<DLManagedTensorVersioned*>pointer, out)
    if not PyCapsule_IsValid(capsule, "dltensor"):
        raise BufferError(f"__dlpack__ must return an unused DLPack capsule, not {capsule!r}.")
    held = Managed.__new__(Managed)
    held.legacy = <DLManagedTensor*>PyCapsule_GetPointer(capsule, "dltensor")
    PyCapsule_SetName(capsule, "used_dltensor")
    read_tensor(&held.legacy.tensor, out)
    out.storage = held
    return 0


cdef int read_managed(DLManagedTensorVersioned* managed, Array out) except -1:
    """Take over `managed`. It is given back even if it cannot be read."""
    cdef Managed held = Managed.__new__(Managed)
    held.versioned = managed
    if managed.version.major != DLPACK_MAJOR:
        raise BufferError(f"The array uses DLPack {managed.version.major}; only version 1 is supported.")
    read_tensor(&managed.tensor, out)
    out.read_only, out.storage = managed.flags & FLAG_READ_ONLY, held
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


cdef inline bint is_mapping(interface) except -1:
    return type(interface) is dict or hasattr(interface, "get")


cdef int read_interface(obj, interface, Array out) except -1:
    """What the two array interfaces have in common."""
    if not is_mapping(interface):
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
    typestr, strides = interface["typestr"], interface.get("strides")
    plain = plain_dtypes.get(typestr) if type(typestr) is str else None
    if dtype is not None and dtype is not plain and isinstance(dtype, numpy.dtype) and dtype.str == typestr:
        out.set_dtype(checked_dtype(dtype))
        if plain is None and out.element and dtype.isbuiltin == 1:
            plain_dtypes[dtype.str] = numpy.dtype(dtype.str)
    elif plain is not None:
        out.set_dtype(plain)
    else:
        out.set_dtype(dtypes.interface_dtype(interface))
        if out.element and out.numpy_dtype.kind != "V":
            plain_dtypes[typestr] = out.numpy_dtype
    if strides is None:
        out.layout = checked_layout(interface["shape"], None, out.numpy_dtype.itemsize)
    else:
        out.layout = StridedLayout(interface["shape"], strides, out.numpy_dtype.itemsize, True)
    if not isinstance(data := interface["data"], (tuple, list)) or len(data) != 2:
        raise BufferError(f"The data in the array interface of {type(obj).__name__} must be (address, read_only).")
    address, out.read_only = data
    out.address = 0 if address is None else int(address)
    out.storage = obj, interface  # A NumPy scalar's memory belongs to the dictionary.
    return check_address(out)


cdef uintptr_t read_cuda_interface(obj, Array out) except? 0:
    """Returns the stream that the interface names, or 0."""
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
    if not is_mapping(interface) or isinstance(data := interface.get("data"), (tuple, list)):
        return read_interface(obj, interface, out)
    # The data is a buffer object, or else the array is one.
    memory, offset = numpy.frombuffer(obj if data is None else data, "u1"), index(interface.get("offset") or 0)
    read_interface(obj, {**interface, "data": (memory.ctypes.data + offset, not memory.flags.writeable)}, out)
    out.storage = obj, memory
    low, high = [offset + at * out.layout.itemsize for at in (out.layout.min_offset, out.layout.max_offset + 1)]
    if out.layout.volume and (low < 0 or high > memory.size):
        raise BufferError(f"The array interface covers bytes {low} to {high}, but its data has only {memory.size}.")
    return 0
