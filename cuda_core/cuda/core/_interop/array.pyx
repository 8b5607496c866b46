"""An array in memory, whoever owns it, and its export through DLPack."""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_New
from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.stdint cimport int64_t, uintptr_t
from libc.stdlib cimport calloc, free

from cuda.core._interop.dlpack cimport (
    DEVICE_CPU, DLPACK_MAJOR, DLPACK_MINOR, FLAG_READ_ONLY, DLManagedTensor, DLManagedTensorVersioned, DLPackVersion,
    DLTensor, unpack_element,
)

from cuda.core._interop.dtypes import dtype_of, element_name, element_of


cdef extern from "Python.h" nogil:
    bint Py_IsInitialized()


cdef class Array:
    """Where an array's elements are and what they are. Readers fill one in, and views build on it."""

    cdef object get_dtype(self):
        if self.element and self.numpy_dtype is None:
            return dtype_of(self.element)
        return self.numpy_dtype

    cdef int set_dtype(self, dtype) except -1:
        self.numpy_dtype, self.element = dtype, 0 if dtype is None else element_of(dtype)
        return 0

    cdef str type_name(self):
        if self.element:
            return element_name(self.element)
        return "untyped" if self.numpy_dtype is None else str(self.numpy_dtype)

    cdef int publish(self, uintptr_t stream) except -1:
        """Make the work that we have queued on the memory visible to a consumer's stream. Here there is none."""
        return 0

    cdef int describe(self, DLTensor* tensor) except -1:
        """Fill in `tensor`, which stays valid as long as this object."""
        cdef int ndim = len(self.layout.shape), i
        if not self.element:
            raise BufferError(f"DLPack cannot describe {self.type_name()} elements. Use view(dtype=...) first.")
        if self.dimensions is None:
            dimensions = PyBytes_FromStringAndSize(NULL, 2 * ndim * sizeof(int64_t))
            for i, value in enumerate(self.layout.shape + self.layout.steps()):
                (<int64_t*>PyBytes_AS_STRING(dimensions))[i] = value
            with cython.critical_section(self):
                if self.dimensions is None:
                    self.dimensions = dimensions
        tensor.data, tensor.byte_offset = <void*>self.address, 0
        tensor.device, tensor.ndim, tensor.dtype = self.device, ndim, unpack_element(self.element)
        tensor.shape = <int64_t*>PyBytes_AS_STRING(self.dimensions)
        tensor.strides = tensor.shape + ndim
        return 0

    cdef DLManagedTensorVersioned* lend(self) except NULL:
        """A tensor that keeps this object alive until its deleter is called."""
        cdef DLTensor tensor
        self.describe(&tensor)
        cdef DLManagedTensorVersioned* managed = <DLManagedTensorVersioned*>manager(self, sizeof(managed[0]))
        managed.version = DLPackVersion(DLPACK_MAJOR, DLPACK_MINOR)
        managed.tensor, managed.manager, managed.deleter = tensor, <void*>self, delete_versioned
        managed.flags = FLAG_READ_ONLY if self.read_only else 0
        return managed

    cdef object to_capsule(self, stream, max_version, dl_device, copy):
        """The body of `__dlpack__`."""
        cdef DLTensor tensor
        cdef DLManagedTensor* legacy
        if copy:
            raise BufferError("__dlpack__ does not copy. Import the array first, then copy it.")
        if dl_device is not None and tuple(dl_device) != (self.device.kind, self.device.id):
            raise BufferError(f"The array is on DLPack device {self.device.kind, self.device.id}, not {dl_device}.")
        if max_version is not None and not (isinstance(max_version, tuple) and len(max_version) == 2):
            raise BufferError(f"max_version must be None or (major, minor), not {max_version!r}.")
        consumer = LEGACY_STREAM if stream is None else int(stream)
        if consumer < UNORDERED or isinstance(stream, float):
            raise ValueError(f"stream must be a stream's address, 1 (legacy), 2 (per thread) or -1, not {stream}.")
        self.describe(&tensor)
        if consumer != UNORDERED and self.device.kind != DEVICE_CPU:
            self.publish(consumer or LEGACY_STREAM)
        if max_version is not None and max_version[0] >= DLPACK_MAJOR:
            return PyCapsule_New(self.lend(), "dltensor_versioned", delete_unused)
        legacy = <DLManagedTensor*>manager(self, sizeof(DLManagedTensor))
        legacy.tensor, legacy.manager, legacy.deleter = tensor, <void*>self, delete_legacy
        return PyCapsule_New(legacy, "dltensor", delete_unused)


cdef void* manager(Array array, size_t size) except NULL:
    cdef void* memory = calloc(1, size)
    if not memory:
        raise MemoryError()
    Py_INCREF(array)
    return memory


cdef void release(void* memory, void* array) noexcept nogil:
    """Consumers call this on any thread, and some only after the interpreter has gone."""
    free(memory)
    if Py_IsInitialized():
        drop(array)


cdef void drop(void* array) noexcept with gil:
    Py_XDECREF(<PyObject*>array)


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
