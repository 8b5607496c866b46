"""torch's tensors: through the C exchange API from torch 2.10 on, and through their attributes before that."""

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport intptr_t, uintptr_t

from cuda.core._arrays.adapter cimport Description, ExchangeAdapter, Glance, exchange_api_of
from cuda.core._arrays.array cimport LEGACY_STREAM, Array, Bytes
from cuda.core._arrays.dlpack cimport (
    CODE_COMPLEX, CODE_FLOAT, DEVICE_CPU, DEVICE_CUDA, DLDataType, DLDevice, DLTensor, pack_element, unpack_element,
)
from cuda.core._arrays.layout cimport MAX_NDIM, in_c_order
from cuda.core._arrays.readers cimport read_tensor

from cuda.core._arrays.dtypes import ELEMENTS

# A tensor whose storage was resized to nothing has its offset as its address. Real addresses are rarely this low.
cdef uintptr_t LOWEST_USUAL_ADDRESS = 1ULL << 40
cdef dict DEVICE_KINDS = {"cpu": DEVICE_CPU, "cuda": DEVICE_CUDA}


@cython.final
cdef class TorchAdapter(ExchangeAdapter):
    cdef object cuda, raw_stream, untyped_storage, strided
    cdef dict elements

    def __init__(self, torch: Any) -> None:
        self.api = exchange_api_of(torch.Tensor)
        if self.api and not self.api.describe:
            self.api = NULL
        self.cuda, self.untyped_storage, self.strided = torch.cuda, torch.Tensor.untyped_storage, torch.strided
        named = {**ELEMENTS, "complex32": pack_element(DLDataType(CODE_COMPLEX, 32, 1))}  # NumPy has no such type.
        self.elements = {getattr(torch, name, None): element for name, element in named.items()}
        # The public functions cost from twice to twenty times as much as the private ones that they call.
        self.note_written = getattr(torch._C, "_increment_version", torch.autograd.graph.increment_version)
        self.raw_stream = getattr(
            torch._C, "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream)

    cdef inline int describe(self, obj, Description* out) except -1:
        if self.api:
            self.api.describe(<PyObject*>obj, &out.tensor)
        else:
            self.describe_by_attributes(obj, out)
        return refuse_lazy_values(obj, &out.tensor)

    cdef int describe_by_attributes(self, obj, Description* out) except -1:
        """Unlike `__dlpack__`, this takes a tensor that needs a gradient, and one on another device."""
        device, shape = obj.device, obj.shape
        if obj.layout is not self.strided or device.type not in DEVICE_KINDS or len(shape) > MAX_NDIM:
            raise BufferError(f"A {obj.layout} tensor of {len(shape)} dimensions on {device} is not a plain array.")
        if obj.dtype not in self.elements:
            raise BufferError(f"A tensor of {obj.dtype} is not supported. Use view() to choose a dtype of its size.")
        for axis, (extent, stride) in enumerate(zip(shape, obj.stride())):
            out.shape[axis], out.strides[axis] = extent, stride
        # Given a whole array for a pointer field, Cython would copy its elements through that pointer.
        out.tensor = DLTensor(
            <void*><uintptr_t>obj.data_ptr(), DLDevice(DEVICE_KINDS[device.type], device.index or 0), len(shape),
            unpack_element(self.elements[obj.dtype]), &out.shape[0], &out.strides[0], 0)
        return 0

    cdef bint glance(self, obj, Glance* out) except -1:
        cdef Description seen
        cdef int axis
        self.describe(obj, &seen)
        out.address = <uintptr_t>seen.tensor.data + seen.tensor.byte_offset
        out.element, out.device = pack_element(seen.tensor.dtype), seen.tensor.device
        out.size = seen.tensor.dtype.bits * seen.tensor.dtype.lanes // 8
        for axis in range(seen.tensor.ndim):
            out.size *= seen.tensor.shape[axis]
        if not out.size or not in_c_order(seen.tensor.ndim, seen.tensor.shape, seen.tensor.strides):
            return False
        if out.address < LOWEST_USUAL_ADDRESS:
            self.check_storage(self.untyped_storage(obj), Bytes(out.address, out.size))
        return out.device.kind == DEVICE_CUDA

    cdef bint outline(self, obj, Description* out) except -1:
        self.describe(obj, out)
        return <uintptr_t>out.tensor.data + out.tensor.byte_offset >= LOWEST_USUAL_ADDRESS and out.tensor.strides

    cdef uintptr_t read(self, obj, Array out, intptr_t stream, bint only_dlpack) except? 0:
        cdef Description seen
        self.describe(obj, &seen)
        read_tensor(&seen.tensor, out)
        out.storage = self.untyped_storage(obj)  # The tensor itself can be given another, as by module.half().
        if out.address < LOWEST_USUAL_ADDRESS:
            self.check_storage(out.storage, out.covered())
        return 0

    cdef object storage_of(self, obj, Glance* seen):
        return self.untyped_storage(obj)

    cdef Bytes check_storage(self, storage, Bytes used) except *:
        cdef Bytes whole = Bytes(storage.data_ptr(), storage.nbytes())
        if used.size and not whole.address <= used.address <= used.address + used.size <= whole.address + whole.size:
            raise BufferError(
                f"The tensor's storage has been resized, and its {whole.size} bytes no longer hold the tensor's "
                "elements. Restore the storage, and make any view or graph of the tensor again.")
        return whole

    cdef int stream_device(self, obj, DLDevice device, int near) except -2:
        if device.kind == DEVICE_CUDA:
            return device.id
        # torch describes a pinned tensor as plain host memory, but queues copies to and from it.
        return near if self.has_started() and obj.is_pinned() else -1

    cdef uintptr_t current_stream(self, int device) except? 0:
        if self.api:
            return ExchangeAdapter.current_stream(self, device)
        return <uintptr_t>self.raw_stream(device) or LEGACY_STREAM

    cdef bint has_started(self) except -1:
        return self.cuda.is_initialized()

    cdef list streams_in_use(self, int device):
        # Current streams are per thread, but torch.cuda.graph captures on a shared one unless it is given another.
        streams = [getattr(self.cuda.graph, "default_capture_stream", None)]
        if self.current_stream(device) != LEGACY_STREAM:
            streams.append(self.cuda.current_stream(device))
        # torch identifies an external stream by its handle.
        return [
            (stream.cuda_stream, stream.stream_id != stream.cuda_stream)
            for stream in streams if stream is not None and stream.device_index == device
        ]


cdef inline int refuse_lazy_values(obj, const DLTensor* tensor) except -1:
    """torch conjugates and negates by setting a flag, which DLPack cannot report."""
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
