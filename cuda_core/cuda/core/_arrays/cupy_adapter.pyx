"""CuPy's arrays. Their attributes are several times faster than their protocols, and descriptors faster still."""

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, intptr_t, uint32_t, uintptr_t

from cuda.core._arrays.adapter cimport Adapter, Description, Glance
from cuda.core._arrays.array cimport LEGACY_STREAM, Array
from cuda.core._arrays.dlpack cimport DEVICE_CUDA, DLDevice, DLTensor, unpack_element
from cuda.core._arrays.layout cimport MAX_NDIM, StridedLayout, layout_from_c, make_layout
from cuda.core._arrays.readers cimport check_address

from cuda.core._arrays import dtypes


cdef extern from *:
    "#define call_descriptor(descriptor, obj) Py_TYPE(descriptor)->tp_descr_get(descriptor, obj, NULL)"
    object get "call_descriptor"(object descriptor, object obj)


@cython.final
cdef class CuPyAdapter(Adapter):
    cdef object data, dtype, c_contiguous, shape, strides, nbytes, ptr, device_id, get_current_stream, external
    cdef list seen_types  # (dtype, element) pairs, placed by the dtype's address, as hashing one is slow.

    def __init__(self, cupy: Any) -> None:
        array, pointer = cupy.ndarray, cupy.cuda.MemoryPointer
        self.data, self.dtype = descriptor(array, "data"), descriptor(array, "dtype")
        self.ptr, self.device_id = descriptor(pointer, "ptr"), descriptor(pointer, "device_id")
        self.nbytes, self.external = descriptor(array, "nbytes"), getattr(cupy.cuda, "ExternalStream", ())
        self.c_contiguous = descriptor(array, "_c_contiguous", lambda obj: obj.flags.c_contiguous)
        self.shape = descriptor(array, "_shape", lambda obj: list(obj.shape))
        self.strides = descriptor(array, "_strides", lambda obj: list(obj.strides))
        self.get_current_stream, self.seen_types = cupy.cuda.get_current_stream, [(None, 0)] * 31
        if int(cupy.__version__.split(".")[0]) < 13:  # These can only be asked about the current device.
            self.get_current_stream = lambda device: cupy.cuda.get_current_stream()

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

    cdef bint outline(self, obj, Description* out) except -1:
        data = get(self.data, obj)
        cdef uintptr_t address = get(self.ptr, data)
        cdef uint32_t element = self.element_of(get(self.dtype, obj))
        cdef list shape = get(self.shape, obj), strides = get(self.strides, obj)
        cdef int64_t itemsize = unpack_element(element).bits // 8, step
        cdef int axis
        if not address or not element or len(shape) > MAX_NDIM:
            return False
        for axis in range(len(shape)):
            step = strides[axis]
            if step % itemsize:
                return False
            out.shape[axis], out.strides[axis] = shape[axis], step // itemsize
        out.tensor = DLTensor(
            <void*>address, DLDevice(DEVICE_CUDA, get(self.device_id, data)), len(shape), unpack_element(element),
            &out.shape[0], &out.strides[0], 0)
        return True

    cdef object storage_of(self, obj, Glance* seen):
        if seen:
            seen.size = get(self.nbytes, obj)
        return get(self.data, obj)

    cdef int stream_device(self, obj, DLDevice device, int near) except -2:
        return device.id

    cdef uintptr_t current_stream(self, int device) except? 0:
        return <uintptr_t>self.get_current_stream(device).ptr or LEGACY_STREAM

    cdef list streams_in_use(self, int device):
        stream = self.get_current_stream(device)
        return [(stream.ptr, not isinstance(stream, self.external))] if stream.ptr else []

    cdef uintptr_t read(self, obj, Array out, intptr_t stream, bint only_dlpack) except? 0:
        cdef Glance seen
        cdef bint is_dense = self.glance(obj, &seen)
        out.address, out.element, out.device = seen.address, seen.element, seen.device
        out.storage, out.numpy_dtype = get(self.data, obj), get(self.dtype, obj)
        cdef int64_t itemsize = unpack_element(seen.element).bits // 8 if seen.element else out.numpy_dtype.itemsize
        cdef list shape = get(self.shape, obj)
        out.layout = dense_layout(shape, itemsize) if is_dense else None
        if out.layout is None:
            out.layout = make_layout(tuple(shape), tuple(get(self.strides, obj)), itemsize, True)
        return check_address(out)


cdef object descriptor(cls, str name, fallback=None):
    """The class's own descriptor for an attribute if it has one. A private name needs a public `fallback`."""
    found = getattr(cls, name, None)
    return found if hasattr(found, "__get__") else property(fallback or (lambda obj: getattr(obj, name)))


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
