"""A ready-made host function that copies host memory without the GIL."""

from cpython.buffer cimport (
    PyBUF_ANY_CONTIGUOUS,
    PyBUF_WRITABLE,
    PyBuffer_Release,
    PyObject_CheckBuffer,
    PyObject_GetBuffer,
)
from libc.string cimport memcpy, memmove

from cuda.core._driver.runtime cimport as_address
from cuda.core._memory.buffer cimport Buffer, as_size

import ctypes
import numbers

# These have bytes of their own, but are far more likely to be meant as addresses.
cdef tuple BOXED_NUMBERS = (numbers.Integral, ctypes._SimpleCData, ctypes._Pointer)

cdef struct HostCopy:
    size_t dst, src, nbytes


cdef void host_copy(void* data) noexcept nogil:
    cdef HostCopy copy
    memcpy(&copy, data, sizeof(copy))  # The caller's own record may be unaligned.
    if copy.nbytes:
        memmove(<void*>copy.dst, <void*>copy.src, copy.nbytes)


HOST_COPY_FN: Any = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(<size_t>host_copy)
HOST_COPY_FN.user_data_size = sizeof(HostCopy)


cdef size_t host_address(object memory, str role, size_t nbytes, int flags) except 0:
    cdef Py_buffer view
    cdef size_t address, size = nbytes
    if isinstance(memory, Buffer):
        (<Buffer>memory).pin()
        if memory.memory_resource is not None and not memory.memory_resource.is_host_accessible:
            raise ValueError(f"{role} is a Buffer that the host cannot access.")
        address, size = (<Buffer>memory).address, (<Buffer>memory).nbytes
    elif isinstance(memory, int) and not isinstance(memory, bool):
        address = as_address(memory, role)
    elif isinstance(memory, BOXED_NUMBERS) or not PyObject_CheckBuffer(memory):
        raise TypeError(f"{role} must be an int address, a Buffer or an array, not {type(memory).__name__}")
    else:
        PyObject_GetBuffer(memory, &view, flags)
        address, size = <size_t>view.buf, view.len
        PyBuffer_Release(&view)
    if nbytes > size:
        raise ValueError(f"nbytes is {nbytes}, but {role} has only {size} bytes.")
    if not address:
        raise ValueError(f"{role} is a null address.")
    return address


def pack_host_copy_args(dst: int | Buffer | BufferLike, src: int | Buffer | BufferLike, nbytes: int) -> bytes:
    """The `user_data` with which `HOST_COPY_FN` copies `nbytes` from `src` to `dst`: `struct.pack("@PPN", ...)`.

    Each end is a host address, a host-accessible buffer or a contiguous array, and they must not overlap. The record
    holds only addresses, so keep both alive for as long as the copy can run. This function makes no CUDA call.
    """
    cdef HostCopy copy
    copy.nbytes = as_size(nbytes)
    copy.dst = host_address(dst, "dst", copy.nbytes, PyBUF_ANY_CONTIGUOUS | PyBUF_WRITABLE)
    copy.src = host_address(src, "src", copy.nbytes, PyBUF_ANY_CONTIGUOUS)
    if max(copy.dst, copy.src) - min(copy.dst, copy.src) < copy.nbytes:
        raise ValueError("dst and src overlap.")
    return (<char*>&copy)[:sizeof(copy)]
