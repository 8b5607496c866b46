"""All that differs between array libraries. To support another, subclass `Adapter` and list it in `libraries.pyx`."""

from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid

from cuda.core._arrays.array cimport LEGACY_STREAM
from cuda.core._arrays.dlpack cimport (
    DEVICE_CPU, DEVICE_CUDA, DEVICE_CUDA_HOST, DEVICE_CUDA_MANAGED, DLPACK_MAJOR, DLPACK_MINOR,
    DLManagedTensorVersioned,
)
from cuda.core._arrays.readers cimport read_capsule, read_cuda_interface, read_host_interface, read_managed

import sys

cdef tuple NEWEST = (DLPACK_MAJOR, DLPACK_MINOR)


cdef class Adapter:
    """The route through the Python protocols, which suits any type. No adapter calls the driver to order streams."""

    cdef uintptr_t read(self, obj, Array out, intptr_t stream, bint only_dlpack) except? 0:
        """Fill in `out`, for use on `stream`. Returns a stream that the array names as its own, or 0.

        A DLPack producer makes `stream` wait for its work. The array interfaces serve for what DLPack cannot describe.
        """
        refusal = None
        if only_dlpack or (hasattr(obj, "__dlpack__") and hasattr(obj, "__dlpack_device__")):
            try:
                kind = obj.__dlpack_device__()[0]
                is_on_gpu = kind in (DEVICE_CUDA, DEVICE_CUDA_MANAGED)
                if not is_on_gpu and kind not in (DEVICE_CPU, DEVICE_CUDA_HOST):
                    raise BufferError(f"The array is on a device of DLPack type {kind}, neither the host nor CUDA.")
                return read_capsule(capsule_of(obj, self.stream_argument(stream) if is_on_gpu else None), out)
            except BufferError as error:
                if only_dlpack:
                    raise
                refusal = str(error)
        if hasattr(obj, "__cuda_array_interface__"):
            return read_cuda_interface(obj, out)
        if hasattr(obj, "__array_interface__"):
            return read_host_interface(obj, out)
        raise BufferError(refusal or (
            f"{type(obj).__name__} is not an array: it has no __dlpack__, __cuda_array_interface__ or "
            "__array_interface__."))

    cdef object stream_argument(self, intptr_t stream):
        """What the library's `__dlpack__` is given for that stream."""
        return stream

    cdef uintptr_t ask_again(self, obj, intptr_t stream) except? 0:
        """Order a later use of an array whose library has no current stream, as `read` did the first."""
        try:
            return self.read(obj, Array.__new__(Array), stream, False)
        except BufferError:  # A wrapper around one capsule can be read once, and has no work of its own.
            return 0

    cdef bint glance(self, obj, Glance* out) except -1:
        """Describe an ordinary device array without allocating. False means that it takes `read` to tell."""
        return False

    cdef bint outline(self, obj, Description* out) except -1:
        """As `glance`, with the shape and strides, which it always gives."""
        return False

    cdef object storage_of(self, obj, Glance* seen):
        """What keeps the memory of an array that `glance` has described, or with a null `seen` that `outline` has."""
        return obj

    cdef Bytes check_storage(self, storage, Bytes used) except *:
        """Raise unless `storage` still holds the memory `used`. Returns all the memory that it is known to keep."""
        return used

    cdef int stream_device(self, obj, DLDevice device, int near) except -2:
        """The device on whose current stream the library works on the array, or -1. For host memory it is `near`."""
        return -1

    cdef uintptr_t current_stream(self, int device) except? 0:
        """The stream on which the library queues this thread's work for a device."""
        raise NotImplementedError

    cdef bint has_started(self) except -1:
        """Whether the library can be asked for its streams without being made to start CUDA."""
        return True

    cdef list streams_in_use(self, int device):
        """The streams on which it may be working or capturing now: each handle, and whether the library owns it."""
        return []


cdef object capsule_of(obj, stream):
    try:
        return obj.__dlpack__(stream=stream, max_version=NEWEST)
    except TypeError:  # Producers from before DLPack 1.0 do not know max_version.
        return obj.__dlpack__(stream=stream)


cdef class NumPyAdapter(Adapter):
    cdef object plain_type

    def __init__(self, numpy: Any) -> None:
        self.plain_type = numpy.ndarray

    cdef uintptr_t read(self, obj, Array out, intptr_t stream, bint only_dlpack) except? 0:
        if type(obj) is not self.plain_type and "numpy.ma" in sys.modules and sys.modules["numpy.ma"].is_masked(obj):
            raise BufferError("The array has masked elements, which would count as data. Pass its filled() or .data.")
        return Adapter.read(self, obj, out, stream, only_dlpack)

    cdef object stream_argument(self, intptr_t stream):
        return None  # NumPy refuses any other, even for managed memory.

    cdef uintptr_t ask_again(self, obj, intptr_t stream) except? 0:
        return 0


cdef class ExchangeAdapter(Adapter):
    """The route through DLPack's C exchange API."""

    cdef uintptr_t read(self, obj, Array out, intptr_t stream, bint only_dlpack) except? 0:
        cdef DLManagedTensorVersioned* managed = NULL
        self.api.to_managed(<PyObject*>obj, &managed)
        return read_managed(managed, out)

    cdef uintptr_t ask_again(self, obj, intptr_t stream) except? 0:
        return 0

    cdef int stream_device(self, obj, DLDevice device, int near) except -2:
        return -1 if device.kind == DEVICE_CPU else near if device.kind == DEVICE_CUDA_HOST else device.id

    cdef uintptr_t current_stream(self, int device) except? 0:
        cdef void* stream = NULL
        self.api.current_stream(DEVICE_CUDA, device, &stream)
        return <uintptr_t>stream or LEGACY_STREAM


cdef DLPackExchangeAPI* exchange_api_of(object kind) except? NULL:
    """The type's table in a version that we read, or null."""
    cdef DLPackExchangeAPI* api = NULL
    capsule = getattr(kind, "__dlpack_c_exchange_api__", None)
    if PyCapsule_IsValid(capsule, "dlpack_exchange_api"):
        api = <DLPackExchangeAPI*>PyCapsule_GetPointer(capsule, "dlpack_exchange_api")
    while api and api.version.major != DLPACK_MAJOR:
        api = api.older
    return api
