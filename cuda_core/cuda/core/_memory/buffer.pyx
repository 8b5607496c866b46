"""Buffers."""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from libc.stdint cimport uint32_t
from libcpp.utility cimport move

cimport cuda_h as cu

from cuda.core._driver.runtime cimport as_address, check
from cuda.core._execution.batch cimport Batch
from cuda.core._execution.stream cimport begin_on_either, bound_stream, default_stream_of, wrap_stream
from cuda.core._lifetime.handles cimport (
    AFTER_WORK, Placement, PythonBox, PythonMemory, StreamRef, drain, is_reachable, locate, release_if_idle,
)
from cuda.core._memory.blocking cimport check_can_block, check_for_batch, finish_copy
from cuda.core._memory.fill_pattern cimport queue_fill, read_pattern
from cuda.core._memory.host_span cimport HintedCopier, HostSpan, host_span
from cuda.core._memory.pageable cimport queue_copy
from cuda.core._memory.resource cimport MemoryResource
from cuda.core._support.publishing cimport publish_type

import warnings

from cuda.core._driver.errors import CUDAWarning
from cuda.core._support import upward
from cuda.core._support.lazy import LazyModule

_copies = LazyModule("cuda.core._memory.copies")
cdef int DLPACK_CUDA = 2


cdef class Buffer(Handle):
    """A range of device, pinned or managed memory.

    The memory is freed once the buffer is closed or dropped, and not before the slices, views, graphs and queued work
    that use it are done with it. `buffer[a:b]` is a buffer over those bytes. If the host can access the memory,
    `memoryview(buffer)` gives its bytes.
    """

    _made_by = "Device.allocate(), MemoryResource.allocate() or Buffer.from_handle()"

    cdef MemoryRef pin(self) except *:
        cdef MemoryRef box = self.slot.pin()
        if box.get() == NULL:
            raise self.closed_error()
        return box

    @classmethod
    def from_handle(
        cls,
        ptr: DevicePointerType,
        size: int,
        mr: MemoryResource | None = None,
        owner: object | None = None,
        *,
        stream: IsStreamType | None = None,
    ) -> Self:
        """Wrap `size` bytes at `ptr`.

        Args:
            ptr: The address, as an int or a `CUdeviceptr`.
            size: In bytes.
            mr: The resource whose `deallocate` frees the memory.
            owner: Instead of `mr`, an object that is kept alive for as long as the memory is in use.
            stream: With `mr`, the stream to free on. The default is the default stream.
        """
        cdef size_t address = as_address(ptr, "ptr"), nbytes = as_size(size)
        cdef StreamRef free_stream
        cdef MemoryRef box
        if mr is not None and owner is not None:
            raise ValueError("Give either mr or owner: memory has one owner.")
        if mr is None:
            if stream is not None:
                raise ValueError("stream orders the call to mr.deallocate, so it needs mr.")
            box.reset(new MemoryBox(address, nbytes, AFTER_WORK, free_stream))
            if owner is not None:
                box.get().owner.reset(new PythonBox(owner))
        elif not isinstance(mr, MemoryResource):
            raise TypeError(f"mr must be a MemoryResource, not {type(mr).__name__}")
        else:
            if stream is not None or mr.is_device_accessible:
                free_stream = bound_stream(default_stream_of(0) if stream is None else stream, "Buffer.from_handle")
            box.reset(new PythonMemory(address, nbytes, free_stream, mr, call_deallocate))
        cdef Buffer buffer = wrap_buffer(cls, box.get(), mr)
        buffer.owner_object = owner
        return buffer

    @classmethod
    def from_ipc_descriptor(
        cls, mr: MemoryResource, ipc_descriptor: IPCBufferDescriptor, *, stream: IsStreamType
    ) -> Buffer:
        """Map a buffer that another process has shared. It is unmapped after the work on `stream`.

        `mr` is this process's mapping of the buffer's pool, or a `VirtualMemoryResource` for virtual memory.
        """
        return upward.registry.import_buffer(mr, ipc_descriptor, stream)

    def close(self, stream: IsStreamType | None = None) -> None:
        """Give up the memory. It is freed in stream order, on `stream` if given and else where it was allocated."""
        if stream is not None and not self.closed:
            self.set_deallocation_stream(stream)
        self.closed = True
        self.slot.reset()
        with cython.critical_section(self):
            self.resource = self.owner_object = None
            self.plain_device = 0
        drain()
        release_if_idle()

    def set_deallocation_stream(self, stream: IsStreamType) -> None:
        """Choose the stream on which the memory will be freed."""
        self.pin().get().set_free_stream(bound_stream(stream, "Buffer.set_deallocation_stream"))

    def copy_from(
        self,
        src: object,
        *,
        stream: IsStreamType | Batch,
        options: CopyOptions | None = None,
        blocking: bool | None = None,
    ) -> None:
        """Copy `src` into this buffer. The other arguments and the errors are those of `copy_to`.

        `src` is a buffer, or a contiguous host or device array, of the same size in bytes.
        """
        copy(self, src, stream, options, blocking, "Buffer.copy_from")

    def copy_to(
        self,
        dst: Any = None,
        *,
        stream: IsStreamType | Batch,
        options: CopyOptions | None = None,
        blocking: bool | None = None,
    ) -> Any:
        """Copy this buffer's bytes to another buffer or to an array.

        Args:
            dst: A buffer, or a contiguous host or device array, of the same size in bytes. By default a new buffer is
                allocated from this one's memory resource.
            stream: The copy is queued here.
            options: Hints for the driver.
            blocking: Whether to wait for the copy. By default the call waits only if one side is pageable host memory.

        Returns:
            `dst`, or the new buffer.

        Raises:
            ValueError: The sizes differ, an array is not C-contiguous, or the destination is read-only.
            RuntimeError: `blocking` is True, but the stream is capturing a graph.

        Example:
            >>> buffer = device.allocate(4, stream=stream)
            >>> buffer.fill(7, stream=stream)
            >>> buffer.copy_to(np.empty(4, np.uint8), stream=stream)
            array([7, 7, 7, 7], dtype=uint8)
        """
        if dst is None:
            resource = self.memory_resource
            self.pin()
            if resource is None:
                raise ValueError("This buffer has no memory resource to allocate a copy from: pass dst.")
            dst = resource.allocate(self.nbytes, stream=(<Batch>stream).stream if type(stream) is Batch else stream)
        copy(dst, self, stream, options, blocking, "Buffer.copy_to")
        return dst

    def fill(self, value: int | BufferLike, *, stream: IsStreamType | Batch) -> None:
        """Fill the buffer with a byte given as an int, or with a pattern of 1, 2 or 4 bytes such as `np.float32(1)`.

        Raises:
            OverflowError: An int is not from 0 to 255.
            ValueError: The pattern has another width, or its width does not divide the buffer's size and address.
        """
        cdef Submission work
        cdef uint32_t bits
        cdef size_t width = read_pattern(value, &bits)
        if self.nbytes % width or self.address % width:
            raise ValueError(
                f"A pattern of {width} bytes must divide both the buffer's size, {self.nbytes}, and its address."
            )
        begin_on_either(work, stream, "Buffer.fill")
        work.use(self.pin())
        queue_fill(work, self.address, self.nbytes, bits, width, "Buffer.fill")
        check(work.finish(), "Buffer.fill")

    def __getitem__(self, key: slice) -> Self:
        if not isinstance(key, slice):
            raise TypeError(f"A Buffer is sliced by bytes, as buffer[a:b], not indexed by {type(key).__name__}.")
        start, stop, step = key.indices(self.nbytes)
        if step != 1:
            raise ValueError(f"A Buffer is contiguous, so its slices cannot have step {step}.")
        resource, owner = self.memory_resource, self.owner
        cdef MemoryRef box = self.pin()
        cdef Buffer part = wrap_buffer(type(self), box.get(), resource)
        part.address, part.nbytes, part.owner_object = self.address + <size_t>start, max(stop - start, 0), owner
        return part

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """Share or copy the bytes as int8. `stream` waits for the work on them, unless it is -1; None means 1."""
        return upward.exchange.dlpack(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        """DLPack's number for the kind of memory, and the device's."""
        return (DLPACK_CUDA, self.plain_device - 1) if self.plain_device else upward.exchange.dlpack_device(self)

    def __getbuffer__(self, Py_buffer* view, int flags):
        cdef MemoryRef box = self.pin()
        if not self.is_host_accessible:
            raise BufferError("The host cannot access this buffer's memory: copy it with copy_to().")
        PyBuffer_FillInfo(view, self, <void*>self.address, self.nbytes, False, flags)
        view.internal = new MemoryRef(box.get())

    def __releasebuffer__(self, Py_buffer* view):
        cdef MemoryRef* box = <MemoryRef*>view.internal
        del box

    @property
    def handle(self) -> int:
        """The address, which is 0 once closed."""
        return 0 if self.closed else self.address

    @property
    def size(self) -> int:
        """The size in bytes, which is 0 once closed."""
        return 0 if self.closed else self.nbytes

    @property
    def memory_resource(self) -> MemoryResource | None:
        """The resource that frees the memory, if there is one."""
        with cython.critical_section(self):
            return self.resource

    @property
    def owner(self) -> object:
        """The object given to `from_handle` to keep the memory alive, if there was one."""
        with cython.critical_section(self):
            return self.owner_object

    @property
    def device_id(self) -> int:
        """The device that holds the memory, or -1 for none."""
        if self.plain_device:
            return self.plain_device - 1
        resource = self.memory_resource
        return placement_of(self).device if resource is None else resource.device_id

    @property
    def is_device_accessible(self) -> bool:
        """Whether kernels can use the memory."""
        if self.plain_device:
            return True
        resource = self.memory_resource
        return placement_of(self).is_known if resource is None else resource.is_device_accessible

    @property
    def is_host_accessible(self) -> bool:
        """Whether the CPU can use the memory."""
        if self.plain_device:
            return False
        if (resource := self.memory_resource) is not None:
            return resource.is_host_accessible
        cdef Placement placement = placement_of(self)
        return placement.is_host or placement.is_managed

    @property
    def is_managed(self) -> bool:
        """Whether the memory migrates between the host and devices."""
        if self.plain_device:
            return False
        resource = self.memory_resource
        if resource is not None and (resource.is_managed or not resource.is_device_accessible):
            return resource.is_managed
        return placement_of(self).is_managed

    @property
    def is_mapped(self) -> bool:
        """Whether the memory belongs to another process."""
        return not self.plain_device and getattr(self.memory_resource, "is_mapped", False)

    @property
    def ipc_descriptor(self) -> IPCBufferDescriptor:
        """A picklable name for a buffer of a shared pool, for `Buffer.from_ipc_descriptor` in another process."""
        self.pin()
        if self.descriptor is None:
            made = upward.registry.describe_buffer(self)
            with cython.critical_section(self):
                self.descriptor = self.descriptor or made
        return self.descriptor

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffer._unpickle, (self.memory_resource, self.ipc_descriptor)

    # Descriptors are unpickled through this class too, as they have no public name of their own for a pickle to give.
    @classmethod
    def _unpickle(cls, *fields: Any) -> Buffer:
        return upward.registry.receive_buffer(*fields)

    @classmethod
    def _unpickle_descriptor(cls, *fields: Any) -> IPCBufferDescriptor:
        return upward.registry.describe(*fields)

    @classmethod
    def _unpickle_fabric_descriptor(cls, *fields: Any) -> IPCBufferDescriptor:
        return upward.registry.receive_fabric_descriptor(*fields)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Buffer):
            return NotImplemented
        cdef Buffer that = other
        is_same = that.address == self.address and that.nbytes == self.nbytes
        return that is self or (is_same and not that.closed and not self.closed)

    def __hash__(self) -> int:
        return hash((self.address, self.nbytes))

    def __repr__(self) -> str:
        return f"<Buffer ptr={self.handle:#x} size={self.size}>"


cdef Buffer wrap_buffer(type cls, MemoryBox* box, object resource):
    cdef Buffer buffer = Buffer.__new__(Buffer) if cls is Buffer else cls.__new__(cls)
    buffer.slot.reset(box)
    buffer.address, buffer.nbytes, buffer.resource = box.address, box.size, resource
    if resource is not None and (<MemoryResource?>resource).is_plain:
        buffer.plain_device = (<MemoryResource>resource).plain_device + 1
    return buffer


cpdef size_t as_size(object size) except? 1:
    if isinstance(size, float) and size.is_integer():  # Programs write 1e9.
        size = int(size)
    elif type(size) is not int:
        if not hasattr(size, "__index__"):
            raise TypeError(f"A size must be a whole number of bytes, not {type(size).__name__}")
        size = size.__index__()
    try:
        return size
    except OverflowError:
        raise OverflowError(f"A size must be from 0 to 2**64 - 1 bytes, not {size}") from None


cdef void call_deallocate(object resource, MemoryBox* box) noexcept:
    cdef StreamRef free_stream = box.free_stream()
    try:
        stream = default_stream_of(0) if free_stream.get() == NULL else wrap_stream(free_stream)
        resource.deallocate(box.address, box.size, stream=stream)
    except Exception as error:
        warnings.warn(f"{type(resource).__name__}.deallocate raised {error!r}; the memory may leak.", CUDAWarning)


cdef Placement placement_of(Buffer buffer) except *:
    cdef MemoryRef _pinned = buffer.pin()
    cdef Placement placement
    check(locate(buffer.address, placement), "Locating a buffer")
    return placement


cdef str why_unreachable(Buffer buffer, MemoryBox* box, int device, bint is_capturing):
    """None if kernels on `device`, whose context is current, can use the buffer. Otherwise, what it is instead."""
    cdef Placement placement = placement_of(buffer)
    if not buffer.address or not buffer.nbytes:
        return None
    if not placement.is_known and (is_capturing if buffer.resource is None else buffer.is_device_accessible):
        return None  # A graph's own allocations have no memory behind them until it runs.
    if is_reachable(buffer.address, placement, device):
        is_same = not placement.is_host or placement.on_device == buffer.address
        if placement.is_known and is_same and (placement.is_host or placement.is_managed or placement.device == device):
            box.reachable_from.store(device)  # Peer access is not remembered, as it can be revoked.
        return None
    if not placement.is_known:
        return "a Buffer of pageable host memory, which the GPU cannot reach. Copy it to the device."
    if placement.is_host:
        return f"a Buffer of host memory that its resource has not opened to device {device}. Copy it to the device."
    return (
        f"a Buffer on device {placement.device}, which device {device} cannot reach. "
        "Copy it, or add this device to its resource's peer_accessible_by."
    )


cdef class SpanReader:
    """Finds the bytes of another library's array. `exchange` implements it, and is imported only for such an array."""

    cdef Span read(self, object array, Submission* work, bint is_written) except *:
        raise TypeError(f"Expected a Buffer or an array, not {type(array).__name__}")


cdef int read_span(object end, Submission& work, bint is_written, Span* span) except -1:
    """Fill in `span` for the source or the destination of a copy, which `work` then keeps alive."""
    if not isinstance(end, Buffer):
        return read_array_span(end, work, is_written, span)
    cdef MemoryRef box = (<Buffer>end).slot.pin()
    if box.get() == NULL:
        raise (<Buffer>end).closed_error()
    span.address, span.size = (<Buffer>end).address, (<Buffer>end).nbytes
    span.is_pageable = box.get().reachable_from.load() < 0 and not placement_of(end).is_known
    work.use(move(box))
    return 0


cdef int read_array_span(object array, Submission& work, bint is_written, Span* span) except -1:
    cdef HostSpan host = host_span(array, is_written)
    if host is None:
        span[0] = (<SpanReader>upward.exchange.ARRAY_SPANS).read(array, &work, is_written)
    else:
        work.keep(new PythonBox(host), <cu.CUdeviceptr>host.view.buf, host.view.len)
        span[0] = Span(<cu.CUdeviceptr>host.view.buf, host.view.len, True)
    return 0


cdef int copy(object dst, object src, object stream, object options, object blocking, const char* operation) except -1:
    cdef Submission work
    cdef Span target, source
    begin_on_either(work, stream, operation)
    read_span(dst, work, True, &target)
    read_span(src, work, False, &source)
    if target.size != source.size:
        raise ValueError(
            f"{operation.decode()}: the source has {source.size} bytes, but the destination has {target.size}. "
            "Slice the larger one to copy a part."
        )
    check_can_block(work, blocking, operation)
    cdef bint is_pageable = target.is_pageable or source.is_pageable
    check_for_batch(stream, is_pageable and source.size, blocking, operation)
    if options is None:
        queue_copy(work, target.address, source.address, source.size, is_pageable, operation)
    elif (<HintedCopier>_copies.HINTED).copy(work, &target, &source, options, operation):
        blocking = True
    return finish_copy(work, blocking, is_pageable, operation)


publish_type(Buffer, "cuda.core.Buffer")
