"""Our side of DLPack's C exchange API, through which other libraries take and make views without Python calls."""

from cpython.exc cimport PyErr_SetObject
from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_New
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int32_t

from cuda.core._arrays.dlpack cimport (
    DEVICE_CPU, DEVICE_CUDA, DLPACK_MAJOR, DLPACK_MINOR, DLManagedTensorVersioned, DLPackExchangeAPI, DLPackVersion,
    DLSetError, DLTensor, pack_element,
)
from cuda.core._arrays.exports cimport ANY_STREAM, export_for_good, to_managed as export_managed
from cuda.core._arrays.layout cimport layout_from_c
from cuda.core._arrays.loans cimport TrackedArray
from cuda.core._arrays.readers cimport read_managed

from cuda.core._arrays.dtypes import dtype_of
from cuda.core._execution.device import Device
from cuda.core._support.lazy import numpy

cdef object view_type


def set_view_type(cls: type) -> None:
    """Take the class of the views to make. It offers this API as an attribute, so this module cannot import it."""
    global view_type
    view_type = cls


cdef int need(const void* pointer) except -1:
    if pointer == NULL:
        raise RuntimeError("A function of DLPack's exchange API was given a null pointer.")
    return 0


cdef int current_stream(int32_t device_kind, int32_t device_id, void** out) except -1:
    """We have no current stream, so we name the legacy one, and make pending work visible there on export."""
    need(out)
    out[0] = NULL
    return 0


cdef int describe(PyObject* array, DLTensor* out) except -1:
    need(array), need(out)
    (<TrackedArray?><object>array).describe(out)
    return export_for_good(<TrackedArray>array)


cdef int to_managed(PyObject* array, DLManagedTensorVersioned** out) except -1:
    need(array), need(out)
    out[0] = export_managed(<TrackedArray?><object>array, ANY_STREAM)
    return 0


cdef int from_managed(DLManagedTensorVersioned* managed, PyObject** out) except -1:
    need(managed), need(out)
    view = view_type.__new__(view_type)
    read_managed(managed, view)
    Py_INCREF(view)
    out[0] = <PyObject*>view
    return 0


cdef int allocate(DLTensor* like, DLManagedTensorVersioned** out, void* context, DLSetError fail) noexcept with gil:
    try:
        need(like), need(out)
        dtype = dtype_of(pack_element(like.dtype))
        shape = layout_from_c(like.ndim, like.shape, NULL, dtype.itemsize).shape
        if like.device.kind == DEVICE_CPU:
            view = view_type.from_array_interface(numpy.empty(shape, dtype))
        elif like.device.kind == DEVICE_CUDA:
            device = Device(like.device.id)
            view = device.empty(shape, dtype, stream=device.default_stream)
        else:
            raise NotImplementedError(f"Tensors cannot be allocated on a device of DLPack type {like.device.kind}.")
        return to_managed(<PyObject*>view, out)
    except Exception as error:
        kind, message = type(error).__name__.encode(), str(error).encode()
        if out:
            out[0] = NULL
        if fail:
            fail(context, kind, message)
            return -1
        failure = error
    PyErr_SetObject(type(failure), failure)
    return -1


cdef DLPackExchangeAPI table
table.version = DLPackVersion(DLPACK_MAJOR, DLPACK_MINOR)
table.allocate, table.to_managed, table.from_managed = allocate, to_managed, from_managed
table.describe, table.current_stream = describe, current_stream

CAPSULE: object = PyCapsule_New(&table, "dlpack_exchange_api", NULL)
