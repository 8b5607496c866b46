"""OpenGL buffers and images."""

cimport cuda_h as cu
from cuda_h cimport driver

from cuda.core._driver.runtime cimport check, driver_error
from cuda.core._execution.context cimport any_context
from cuda.core._execution.handle cimport Handle
from cuda.core._execution.stream cimport as_stream, begin_on, bound_stream
from cuda.core._lifetime.handles cimport (
    ContextRef, ContextScope, MemoryRef, Ref, RelaxedCapture, Slot, StreamRef, Submission, Tracked, TrackedRef, drain,
    may_call_driver,
)
from cuda.core._lifetime.handles cimport MemoryBox, Resource  # no-cython-lint: they are base classes below
from cuda.core._memory.buffer cimport Buffer, wrap_buffer
from cuda.core.texture._array cimport OpaqueArray

from cuda.core._support.values import as_integer


cdef extern from "texture/boxes.hpp" namespace "cuda_core" nogil:
    cdef cppclass GraphicsBox(Resource):
        GraphicsBox(cu.CUgraphicsResource, ContextRef)

    cdef cppclass Mapping(MemoryBox):
        Mapping(cu.CUdeviceptr, size_t, StreamRef, GraphicsBox*)
        cu.CUresult unmap()


cdef dict FLAGS = {
    "none": cu.CU_GRAPHICS_REGISTER_FLAGS_NONE,
    "read_only": cu.CU_GRAPHICS_REGISTER_FLAGS_READ_ONLY,
    "write_discard": cu.CU_GRAPHICS_REGISTER_FLAGS_WRITE_DISCARD,
    "surface_load_store": cu.CU_GRAPHICS_REGISTER_FLAGS_SURFACE_LDST,
    "texture_gather": cu.CU_GRAPHICS_REGISTER_FLAGS_TEXTURE_GATHER,
}


cdef class GraphicsResource(Handle):
    """An OpenGL buffer or image that CUDA can use in place, between `map` and `unmap`.

    Its OpenGL context must be current for every call, `close` included. A `with` block closes it at the end.
    """

    _made_by = "GraphicsResource.from_gl_buffer() or GraphicsResource.from_gl_image()"

    cdef Slot[GraphicsBox] slot
    cdef bint is_image
    cdef object entry_stream
    cdef Handle mapped

    @classmethod
    def from_gl_buffer(
        cls, gl_buffer: int, *, flags: str | Sequence[str] | None = None, stream: IsStreamType | None = None
    ) -> GraphicsResource:
        """Register a buffer object.

        Args:
            flags: "read_only" or "write_discard", where CUDA will only read it or only overwrite it.
            stream: Makes `with` map the buffer on this stream, and give the `Buffer`.
        """
        if stream is not None:
            as_stream(stream)
        cdef GraphicsResource resource = register(cls, as_integer("gl_buffer", gl_buffer, 0), None, flags)
        resource.entry_stream = stream
        return resource

    @classmethod
    def from_gl_image(
        cls, image: int, target: int, *, flags: str | tuple[str, ...] | list[str] | None = None
    ) -> GraphicsResource:
        """Register a texture or a renderbuffer of the kind `target`, such as GL_TEXTURE_2D.

        `flags` also takes "surface_load_store", which a `SurfaceObject` needs, and "texture_gather".
        """
        return register(cls, as_integer("image", image, 0), as_integer("target", target, 0), flags)

    def map(self, *, stream: IsStreamType) -> Buffer:
        """Take the object from OpenGL, whose earlier commands finish before later work on `stream`.

        A buffer gives a `Buffer`, and an image an `OpaqueArray` of its first level. Closing that unmaps it.
        """
        cdef Ref[GraphicsBox] box = self.slot.pin()
        cdef cu.CUgraphicsResource handle = <cu.CUgraphicsResource>self.address
        cdef Submission work
        cdef MemoryRef mapping
        cdef cu.CUdeviceptr address = 0
        cdef size_t size = 0
        cdef cu.CUarray level = NULL
        cdef cu.CUresult status
        if box.get() == NULL:
            raise self.closed_error()
        if self.is_mapped:
            raise RuntimeError("This GraphicsResource is already mapped: unmap it first.")
        begin_on(work, stream, "GraphicsResource.map")
        if work.is_capturing:
            raise RuntimeError("A GraphicsResource cannot be mapped on a capturing stream: map it before the capture.")
        check(driver.cuGraphicsMapResources(1, &handle, work.handle), "GraphicsResource.map")
        if self.is_image:
            status = driver.cuGraphicsSubResourceGetMappedArray(&level, handle, 0, 0)
        else:
            status = driver.cuGraphicsResourceGetMappedPointer(&address, &size, handle)
        mapping.reset(new Mapping(address, size, work.stream, box.get()))  # It unmaps if what follows raises.
        check(status, "GraphicsResource.map")
        if self.is_image:
            mapped = MappedArray.__new__(MappedArray)
            (<MappedArray>mapped).borrow(mapping.get(), level, work.context.device)
        else:
            mapped = wrap_buffer(MappedBuffer, mapping.get(), None)
            (<MappedBuffer>mapped).is_whole = True
        self.mapped = mapped
        return mapped

    def unmap(self, *, stream: IsStreamType | None = None) -> None:
        """Close what `map` gave. Later OpenGL commands wait for the work on `stream`, by default the mapping's."""
        if self.closed:
            raise self.closed_error()
        if not self.is_mapped:
            raise RuntimeError("This GraphicsResource is not mapped.")
        self.mapped.close(stream)

    def close(self, stream: IsStreamType | None = None) -> None:
        """Unmap the object on `stream` if it is mapped, and unregister it."""
        if self.is_mapped:
            self.mapped.close(stream)
        self.closed = True
        self.slot.reset()
        self.entry_stream = None
        drain()

    @property
    def is_mapped(self) -> bool:
        """Whether CUDA has the object now."""
        return self.mapped is not None and not self.mapped.closed

    @property
    def handle(self) -> int:
        """The driver's handle, which is 0 once closed."""
        return 0 if self.closed else self.address

    @property
    def resource_handle(self) -> int:
        """The same as `handle`."""
        return self.handle

    def __enter__(self) -> Any:
        return self if self.entry_stream is None else self.map(stream=self.entry_stream)

    def __repr__(self) -> str:
        state = " closed" if self.closed else " mapped" if self.is_mapped else ""
        return f"<GraphicsResource handle={self.handle:#x}{state}>"


cdef class MappedBuffer(Buffer):
    """An OpenGL buffer while it is mapped. Closing it unmaps it, after which its slices and views must not be used."""

    cdef bint is_whole  # A slice has this type too, but does not end the mapping.

    def close(self, stream: IsStreamType | None = None) -> None:
        if self.is_whole:
            end_mapping(self.slot.pin().get(), stream)
        Buffer.close(self)


cdef class MappedArray(OpaqueArray):
    """An OpenGL image while it is mapped. Closing it unmaps it, after which its textures must not be used."""

    def close(self, stream: IsStreamType | None = None) -> None:
        end_mapping(self.slot.pin().get(), stream)
        OpaqueArray.close(self)


cdef int end_mapping(Tracked* box, object stream) except -1:
    cdef TrackedRef mapping = TrackedRef(box)
    if mapping.get() == NULL or not may_call_driver():
        return 0
    cdef StreamRef on = box.free_stream() if stream is None else bound_stream(stream, "GraphicsResource.unmap")
    if on.get().is_capturing():
        raise RuntimeError("A GraphicsResource cannot be unmapped on a capturing stream: end the capture first.")
    if stream is not None:
        mapping.get().set_free_stream(on)
    return check((<Mapping*>mapping.get()).unmap(), "GraphicsResource.unmap")


cdef GraphicsResource register(type cls, unsigned int name, object target, object flags):
    cdef unsigned int bits = 0
    for flag in () if flags is None else (flags,) if isinstance(flags, str) else flags:
        if flag not in FLAGS:
            raise ValueError(f"flags must be among {', '.join(map(repr, FLAGS))}, not {flag!r}.")
        if target is None and flag in ("surface_load_store", "texture_gather"):
            raise ValueError(f"The flag {flag!r} is for images, not buffers.")
        bits |= FLAGS[flag]
    if bits & FLAGS["read_only"] and bits & FLAGS["write_discard"]:
        raise ValueError("The flags 'read_only' and 'write_discard' exclude each other.")
    cdef ContextRef context = any_context("Registering an OpenGL object")
    cdef GraphicsResource resource = cls.__new__(cls)
    cdef ContextScope scope
    cdef RelaxedCapture relaxed
    cdef cu.CUgraphicsResource handle
    cdef cu.CUresult status
    check(scope.enter(context), "Registering an OpenGL object")
    relaxed.enter()
    if target is None:
        status = driver.cuGraphicsGLRegisterBuffer(&handle, name, bits)
    else:
        status = driver.cuGraphicsGLRegisterImage(&handle, name, <unsigned int>target, bits)
    if status != cu.CUDA_SUCCESS:
        error = driver_error(status, "Registering an OpenGL object")
        error.add_note(f"Object {name} must have storage, in an OpenGL context that is current and on the same GPU.")
        raise error
    resource.slot.reset(new GraphicsBox(handle, context))
    resource.address, resource.is_image = <size_t>handle, target is not None
    return resource
