"""Our arrays in other libraries' hands: their streams wait for our work, and the memory outlives theirs."""

cimport cython
from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_New
from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.stdint cimport uintptr_t
from libc.stdlib cimport calloc, free

from cuda.core._arrays.adapter cimport Adapter
from cuda.core._arrays.array cimport LEGACY_STREAM, UNORDERED
from cuda.core._arrays.dlpack cimport (
    DEVICE_CPU, DEVICE_CUDA, DLPACK_MAJOR, DLPACK_MINOR, FLAG_IS_COPY, FLAG_READ_ONLY, DLManagedTensor, DLPackVersion,
    DLTensor,
)
from cuda.core._arrays.libraries cimport ALL_LIBRARIES, stream_libraries
from cuda.core._arrays.loans cimport stream_on
from cuda.core._lifetime.handles cimport ContextRef, TrackedRef


cdef extern from "Python.h" nogil:
    bint Py_IsInitialized()


@cython.final
cdef class Export:
    """Lives for as long as the consumer has the array."""

    cdef TrackedArray array
    cdef TrackedRef tracker

    def __dealloc__(self):
        if self.tracker.get() != NULL:
            self.tracker.get().end_export()


cdef Export begin_export(TrackedArray array, intptr_t stream, bint is_for_gpu):
    """The protocols do not name the consumer, so it is taken to be any library whose current stream is `stream`."""
    cdef Export export = Export.__new__(Export)
    cdef uintptr_t named = LEGACY_STREAM if stream == UNORDERED or stream == ANY_STREAM else stream, current
    cdef unsigned consumers = 0
    cdef Adapter adapter
    export.array = array
    if array.device.kind == DEVICE_CPU or not array.layout.volume:
        return export
    cdef ContextRef context = stream_on(named, array.device).get().context
    if stream != UNORDERED:
        array.order_before(named)
        for adapter in stream_libraries(ALL_LIBRARIES if is_for_gpu else 0):
            current = adapter.current_stream(context.get().device)
            if stream == ANY_STREAM and current != named:
                array.order_before(current)
            if stream == ANY_STREAM or current == named:
                consumers |= adapter.bit
    export.tracker = array.pin()
    export.tracker.get().begin_export(context, consumers)
    return export


cdef int export_for_good(TrackedArray array) except -1:
    """For the protocols that tell neither the consumer's stream nor when it has finished."""
    begin_export(array, ANY_STREAM, True).tracker.reset()
    return 0


cdef DLManagedTensorVersioned* to_managed(TrackedArray array, intptr_t stream) except NULL:
    """A tensor that keeps the array alive until its deleter is called."""
    cdef DLTensor tensor
    array.describe(&tensor)
    return versioned(begin_export(array, stream, True), &tensor)


cdef bint wants_copy(TrackedArray array, dl_device, copy) except -1:
    """Whether these arguments of `__dlpack__` ask for a copy."""
    if dl_device is None:
        return bool(copy)
    here = array.device.kind, array.device.id
    if tuple(dl_device) == here:
        return bool(copy)
    if copy is not None and not copy:
        raise BufferError(f"The array is on DLPack device {here}, so only a copy can be on {dl_device}.")
    return True


cdef object to_capsule(TrackedArray array, stream, max_version, bint is_copy):
    """The body of `__dlpack__`, once any copy has been made."""
    cdef DLTensor tensor
    cdef DLManagedTensorVersioned* managed
    cdef DLManagedTensor* legacy
    if max_version is not None and not (isinstance(max_version, tuple) and len(max_version) == 2):
        raise BufferError(f"max_version must be None or (major, minor), not {max_version!r}.")
    cdef bint is_versioned = max_version is not None and max_version[0] >= DLPACK_MAJOR
    if array.read_only and not is_versioned:
        raise BufferError(
            "The array is read-only, which DLPack can say only from version 1.0 on. "
            "Pass max_version=(1, 0), or give this consumer a copy.")
    consumer = LEGACY_STREAM if stream is None else int(stream)
    if consumer < UNORDERED or isinstance(stream, float):
        raise ValueError(f"stream must be a stream's address, 1 (legacy), 2 (per thread) or -1, not {stream}.")
    array.describe(&tensor)
    # A consumer that takes pinned or managed memory and names no stream, as NumPy does, works on the CPU.
    export = begin_export(array, consumer or LEGACY_STREAM, stream is not None or array.device.kind == DEVICE_CUDA)
    if is_versioned:
        managed = versioned(export, &tensor)
        managed.flags |= FLAG_IS_COPY if is_copy else 0
        return PyCapsule_New(managed, "dltensor_versioned", delete_unused)
    legacy = <DLManagedTensor*>manager(export, sizeof(DLManagedTensor))
    legacy.tensor, legacy.manager, legacy.deleter = tensor, <void*>export, delete_legacy
    return PyCapsule_New(legacy, "dltensor", delete_unused)


cdef DLManagedTensorVersioned* versioned(Export export, DLTensor* tensor) except NULL:
    cdef DLManagedTensorVersioned* managed = <DLManagedTensorVersioned*>manager(export, sizeof(managed[0]))
    managed.version = DLPackVersion(DLPACK_MAJOR, DLPACK_MINOR)
    managed.tensor, managed.manager, managed.deleter = tensor[0], <void*>export, delete_versioned
    managed.flags = FLAG_READ_ONLY if export.array.read_only else 0
    return managed


cdef void* manager(Export export, size_t size) except NULL:
    cdef void* memory = calloc(1, size)
    if not memory:
        raise MemoryError()
    Py_INCREF(export)
    return memory


cdef void release(void* memory, void* export) noexcept nogil:
    """Consumers call this on any thread, and some only after the interpreter has gone."""
    free(memory)
    if Py_IsInitialized():
        drop(export)


cdef void drop(void* export) noexcept with gil:
    Py_XDECREF(<PyObject*>export)


cdef void delete_versioned(DLManagedTensorVersioned* managed) noexcept nogil:
    release(managed, managed.manager)


cdef void delete_legacy(DLManagedTensor* managed) noexcept nogil:
    release(managed, managed.manager)


cdef void delete_unused(object capsule) noexcept:
    """A consumer renames the capsule when it takes the tensor over."""
    if PyCapsule_IsValid(capsule, "dltensor_versioned"):
        delete_versioned(<DLManagedTensorVersioned*>PyCapsule_GetPointer(capsule, "dltensor_versioned"))
    elif PyCapsule_IsValid(capsule, "dltensor"):
        delete_legacy(<DLManagedTensor*>PyCapsule_GetPointer(capsule, "dltensor"))
