"""The driver's side of sharing pools and their buffers. `registry` checks what comes in."""

cimport cython
from libcpp.string cimport string
from posix cimport unistd

cimport cuda_h as cu
from cuda_h cimport driver

from cuda.core._driver.runtime cimport check
from cuda.core._execution.context cimport any_context, context_on
from cuda.core._execution.stream cimport bound_stream
from cuda.core._lifetime.handles cimport AFTER_WORK, MemoryBox, MemoryRef, RelaxedScope, StreamRef, drain_all
from cuda.core._memory.buffer cimport Buffer, wrap_buffer
from cuda.core._memory.resources.allocator cimport PoolBox, PoolRef
from cuda.core._memory.resources.pool cimport PoolResource

import operator
import os


cdef extern from "_memory/ipc/sharing.hpp" namespace "cuda_core" nogil:
    cu.CUresult export_memory(MemoryBox&, string& name)
    MemoryRef find_export(const string& name)
    cu.CUresult import_memory(const PoolRef&, const string& name, const StreamRef& free_stream, MemoryRef&)


cdef cu.CUmemAllocationHandleType AS_FD = cu.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


cdef class IPCAllocationHandle:
    """An open file descriptor for a pool or for virtual memory. `multiprocessing` can send it; `pickle` cannot."""

    cdef int fd
    cdef object pool_uuid
    cdef object __weakref__

    def __cinit__(self):
        self.fd = -1

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise RuntimeError("IPCAllocationHandle objects are not constructed directly: use a pool's allocation_handle.")

    def __dealloc__(self):
        if self.fd >= 0:
            with nogil:
                unistd.close(self.fd)

    def close(self) -> None:
        """Close the file descriptor."""
        cdef int fd
        with cython.critical_section(self):
            fd = self.fd
            self.fd = -1
        if fd >= 0:
            os.close(fd)

    @property
    def handle(self) -> int:
        """The file descriptor, or -1 once closed."""
        return self.fd

    @property
    def is_closed(self) -> bool:
        """Whether `close` has been called."""
        return self.fd < 0

    @property
    def uuid(self) -> UUID | None:
        """The name of the pool, if it is known."""
        return self.pool_uuid

    def __int__(self) -> int:
        cdef int fd = self.fd
        if fd < 0:
            raise ValueError("This IPCAllocationHandle has been closed, so it has no file descriptor.")
        return fd

    def __reduce__(self) -> NoReturn:
        raise TypeError("A file descriptor cannot be pickled: send it through multiprocessing.")


cdef IPCAllocationHandle owner_of(int fd, object uuid):
    cdef IPCAllocationHandle handle = IPCAllocationHandle.__new__(IPCAllocationHandle)
    handle.fd, handle.pool_uuid = fd, uuid
    return handle


def adopt(fd: int, uuid: UUID | None = None) -> IPCAllocationHandle:
    """A handle that closes `fd`."""
    handle = owner_of(fd, uuid)
    os.set_inheritable(fd, False)
    return handle


def duplicate(fd: int | IPCAllocationHandle) -> IPCAllocationHandle:
    """A handle for a copy of `fd`, which `os.dup` makes non-inheritable."""
    if isinstance(fd, IPCAllocationHandle):
        return owner_of(os.dup(int(fd)), fd.uuid)
    try:
        return owner_of(os.dup(operator.index(fd)), None)
    except OSError as error:
        raise OSError(error.errno, f"Cannot use {fd} as a file descriptor of this process: {error.strerror}") from None


def export_pool(PoolResource resource not None) -> int:
    """A new file descriptor for the pool."""
    cdef PoolRef pool = resource.pin()
    cdef int fd
    check(driver.cuMemPoolExportToShareableHandle(&fd, pool.get().handle, AS_FD, 0), "Sharing a memory pool")
    return fd


def import_pool(PoolResource resource not None, device_id: int, size_t fd) -> None:
    """Make the pool behind `fd` that of a resource that has none yet."""
    cdef cu.CUmemoryPool handle
    cdef RelaxedScope scope
    cdef const char* operation = "Mapping a file descriptor as another process's memory pool"
    check(scope.enter(context_on(device_id, operation)), operation)
    check(driver.cuMemPoolImportFromShareableHandle(&handle, <void*>fd, AS_FD, 0), operation)
    resource.slot.reset(new PoolBox(handle, -1, True))
    resource._is_mapped = True


def export_buffer(Buffer buffer not None) -> tuple[bytes, int]:
    """The name of the buffer's allocation, and the buffer's offset in it."""
    cdef MemoryRef memory = buffer.pin()
    cdef string name
    cdef RelaxedScope scope
    if not buffer.nbytes:
        return bytes(sizeof(cu.CUmemPoolPtrExportData)), 0
    check(scope.enter(any_context("Buffer.ipc_descriptor")), "Buffer.ipc_descriptor")
    check(export_memory(memory.get()[0], name), "Buffer.ipc_descriptor")
    return name, buffer.address - memory.get().address


def import_buffer(PoolResource resource not None, name: bytes, offset: int, size: int, stream: IsStreamType) -> Buffer:
    cdef const char* operation = "Importing a buffer, which its owner must still hold,"
    cdef PoolRef pool = resource.pin()
    cdef StreamRef free_stream = bound_stream(stream, "Buffer.from_ipc_descriptor")
    cdef MemoryRef memory
    drain_all()
    if not size:
        memory.reset(new MemoryBox(0, 0, AFTER_WORK, free_stream))
    elif resource._is_mapped:
        check(import_memory(pool, name, free_stream, memory), operation)
    else:
        memory = find_export(name)
        if memory.get() == NULL:
            raise ValueError("The descriptor names a buffer of this process that has since been freed.")
    if offset + size > memory.get().size:
        raise ValueError(
            f"The descriptor claims {size} bytes at offset {offset}, but its allocation has {memory.get().size}."
        )
    return wrap_buffer(Buffer, memory.get(), resource)[offset:offset + size]
