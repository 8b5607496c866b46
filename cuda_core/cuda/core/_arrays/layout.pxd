cimport cython
from libc.stdint cimport int64_t

cdef enum:
    MAX_NDIM = 64


@cython.final
@cython.no_gc
cdef class StridedLayout:
    cdef readonly tuple shape  # type: tuple[int, ...]
    """The extent of each axis."""
    cdef readonly tuple strides  # type: tuple[int, ...] | None
    """The step along each axis in elements, or None for C order."""
    cdef readonly int64_t itemsize
    """Bytes in one element."""
    cdef readonly int64_t slice_offset
    """How many elements slicing has moved the first element from the start of the memory."""
    cdef readonly int64_t volume
    """The number of elements."""
    cdef readonly int64_t min_offset
    """The lowest offset of an element, in elements; 0 if there are none."""
    cdef readonly int64_t max_offset
    """The highest offset of an element, in elements; -1 if there are none."""
    cdef readonly bint is_contiguous_c
    """Whether the elements follow each other without gaps, with the last axis fastest."""

    cdef int measure(self, int ndim, const int64_t* shape, const int64_t* strides) except -1
    cdef int assign(self, tuple shape, tuple strides, int64_t itemsize, int64_t slice_offset) except -1
    cdef tuple steps(self)
    cdef StridedLayout derive(self, shape, strides, shift=*)


cdef StridedLayout layout_from_c(int ndim, const int64_t* shape, const int64_t* strides, int64_t itemsize)
cdef StridedLayout make_layout(tuple shape, tuple strides, int64_t itemsize, bint divide_strides)
cdef StridedLayout checked_layout(shape, strides, itemsize)
cdef StridedLayout c_order_layout(shape, int64_t itemsize)


cdef inline bint in_c_order(int ndim, const int64_t* shape, const int64_t* strides) noexcept nogil:
    """Whether an array that has elements is C-contiguous. The stride of an axis with one element means nothing."""
    cdef int64_t expected = 1
    cdef int axis
    for axis in range(ndim - 1 if strides else -1, -1, -1):
        if shape[axis] != 1 and strides[axis] != expected:
            return False
        expected *= shape[axis]
    return True
