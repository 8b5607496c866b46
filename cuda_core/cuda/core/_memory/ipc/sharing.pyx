"""The driver's side of sharing pools and their buffers. `registry` checks what comes in."""

from libcpp.string cimport string

cimport cuda_h as cu
from cuda_h cimport driver

from cuda.core._driver.runtime cimport check
from cuda.core._execution.context cimport any_context, context_on
from cuda.core._execution.stream cimport bound_stream
from cuda.core._lifetime.handles cimport AFTER_WORK, MemoryBox, MemoryRef, RelaxedScope, StreamRef, drain_all
from cuda.core._memory.buffer cimport Buffer, wrap_buffer
from cuda.core._memory.resources.allocator cimport PoolBox, PoolRef
from cuda.core._memory.resources.pool cimport PoolResource


cdef extern from "_memory/ipc/sharing.hpp" namespace "cuda_core" nogil:
    cu.CUresult export_memory(MemoryBox&, string& name)
    MemoryRef find_export(const string& name)
    cu.CUresult import_memory(const PoolRef&, const string& name, const StreamRef& free_stream, MemoryRef&)


cdef cu.CUmemAllocationHandleType AS_FD = cu.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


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
