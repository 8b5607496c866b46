cimport cuda_h as cu

from cuda.core._execution.handle cimport Handle
from cuda.core._lifetime.handles cimport ContextRef, Slot, Tracked, TrackedRef


cdef extern from "texture/boxes.hpp" namespace "cuda_core" nogil:
    cdef enum OpaqueKind "cuda_core::OpaqueBox::Kind":
        ARRAY "cuda_core::OpaqueBox::array"
        MIPMAP "cuda_core::OpaqueBox::mipmap"
        TEXTURE "cuda_core::OpaqueBox::texture"
        SURFACE "cuda_core::OpaqueBox::surface"

    cdef cppclass OpaqueBox(Tracked):
        OpaqueBox(OpaqueKind, size_t handle, size_t size, ContextRef, TrackedRef parent)
        ContextRef context
        TrackedRef parent


cdef class Opaque(Handle):
    cdef Slot[Tracked] slot  # A level shares its mipmap's box, so `address` is the object's own handle.
    cdef int device_id

    cdef TrackedRef pin(self) except *
    cdef void hold(self, Tracked* box, size_t handle, int device_id) noexcept


cdef class Elements(Opaque):
    cdef readonly tuple shape  # type: tuple[int, ...]
    """Width, then height and depth if any, in elements."""
    cdef readonly object format  # type: ArrayFormatType
    """The `ArrayFormatType` of a channel."""
    cdef readonly int num_channels
    """Channels to an element."""
    cdef readonly bint is_surface_load_store
    """Whether a `SurfaceObject` can use it."""

    cdef size_t element_size, size

    cdef int describe(self, cu.CUDA_ARRAY3D_DESCRIPTOR* layout) except -1


cdef class OpaqueArray(Elements):
    cdef int borrow(self, Tracked* owner, cu.CUarray handle, int device_id) except -1


cdef class MipmappedArray(Elements):
    cdef readonly int num_levels
    """How many levels there are."""
