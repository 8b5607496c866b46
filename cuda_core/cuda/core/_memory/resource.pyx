"""The base class of everything that allocates buffers."""


cdef object missing(object resource, str name):
    return TypeError(f"{type(resource).__name__} does not implement {name}, which a MemoryResource subclass must.")


cdef class MemoryResource:
    """Allocates and frees buffers. To bring your own allocator, subclass it.

    `allocate` then returns `Buffer.from_handle(ptr, size, mr=self, stream=stream)`. `deallocate` is called exactly
    once for each such buffer, when nothing uses it any more.
    """

    def allocate(self, size: int, *, stream: Stream | GraphBuilder) -> Buffer:
        """Allocate `size` bytes, ready for work queued on `stream` from now on."""
        raise missing(self, "allocate()")

    def deallocate(self, ptr: DevicePointerType, size: int, *, stream: Stream | GraphBuilder) -> None:
        """Free an allocation after the work queued on `stream`."""
        raise missing(self, "deallocate()")

    @property
    def is_device_accessible(self) -> bool:
        """Whether kernels can use this memory."""
        raise missing(self, "is_device_accessible")

    @property
    def is_host_accessible(self) -> bool:
        """Whether the CPU can use this memory."""
        raise missing(self, "is_host_accessible")

    @property
    def is_managed(self) -> bool:
        """Whether this memory migrates between the host and devices."""
        return False

    @property
    def device_id(self) -> int:
        """The device that holds this memory, or -1 for none."""
        raise missing(self, "device_id")
