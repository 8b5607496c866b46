"""StridedLayout: where each element of an array lies, and the transformations that move no data."""

cimport cython
from cpython.long cimport PyLong_FromLongLong
from cpython.number cimport PyNumber_Index
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM
from libc.stdint cimport int64_t, uint64_t

from itertools import islice
from math import gcd, prod


cdef extern from * nogil:
    bint product_overflows "__builtin_mul_overflow"(int64_t, int64_t, int64_t*)
    bint sum_overflows "__builtin_add_overflow"(int64_t, int64_t, int64_t*)


class LayoutIndexError(IndexError, ValueError):
    """An index is out of range. Iteration needs an IndexError, and NVIDIA's package raises a ValueError."""


@cython.final
@cython.no_gc
cdef class StridedLayout:
    """The shape, strides and element size of an array. Immutable.

    `strides` counts elements, or bytes if `divide_strides` is true; None means C order. There are at most 64 axes.
    """

    def __init__(
        self, shape: tuple[int, ...], strides: tuple[int, ...] | None, itemsize: int, divide_strides: bool = False
    ) -> None:
        if self.shape is not None:
            raise TypeError("A StridedLayout is immutable: make a new one.")
        steps, itemsize = None if strides is None else integers(strides), PyNumber_Index(itemsize)
        self.assign(integers(shape), in_elements(steps, itemsize) if divide_strides else steps, itemsize, 0)

    cdef int assign(self, tuple shape, tuple strides, int64_t itemsize, int64_t slice_offset) except -1:
        cdef int64_t[MAX_NDIM] extents, steps
        cdef Py_ssize_t axis, ndim = check_ndim(len(shape))
        if strides is not None and len(strides) != ndim:
            raise ValueError(f"Shape {shape} and strides {strides} must have the same length.")
        for axis in range(ndim):
            extents[axis] = shape[axis]
            steps[axis] = 0 if strides is None else strides[axis]
        self.shape, self.strides, self.itemsize, self.slice_offset = shape, strides, itemsize, slice_offset
        return self.measure(ndim, extents, <int64_t*>NULL if strides is None else &steps[0])

    cdef int measure(self, int ndim, const int64_t* shape, const int64_t* strides) except -1:
        """Check the layout, and work out its volume and bounds."""
        cdef int64_t volume = 1, low = self.slice_offset, high = self.slice_offset, reach
        cdef bint overflow = False, empty = False
        cdef int axis
        check_itemsize(self.itemsize)
        for axis in range(ndim):
            if shape[axis] < 0:
                raise ValueError(f"Shape {self.shape} has a negative extent.")
            empty |= shape[axis] == 0
            overflow |= product_overflows(volume, shape[axis], &volume)
            if strides:
                overflow |= product_overflows(shape[axis] - 1, strides[axis], &reach)
                overflow |= sum_overflows(low, min(reach, 0), &low) | sum_overflows(high, max(reach, 0), &high)
        if empty:
            volume, low, high = 0, 0, -1
        else:
            if not strides:
                overflow |= sum_overflows(high, volume - 1, &high)
            overflow |= product_overflows(low, self.itemsize, &reach) | product_overflows(high, self.itemsize, &reach)
            if overflow or product_overflows(volume, self.itemsize, &reach):
                raise OverflowError(f"{self!r} reaches beyond a 64-bit address.")
        self.volume, self.min_offset, self.max_offset = volume, low, high
        self.is_contiguous_c = empty or in_c_order(ndim, shape, strides)
        return 0

    cdef tuple steps(self):
        """The strides, spelt out even where they are implicit."""
        cdef int64_t[MAX_NDIM] strides
        cdef int64_t stride = self.volume != 0
        cdef int axis
        if self.strides is not None:
            return self.strides
        for axis in range(len(self.shape) - 1, -1, -1):
            strides[axis] = stride
            stride *= <int64_t>self.shape[axis]
        return tuple([strides[axis] for axis in range(len(self.shape))])

    cdef StridedLayout derive(self, shape, strides, shift=0):
        cdef StridedLayout result = StridedLayout.__new__(StridedLayout)
        result.assign(tuple(shape), tuple(strides), self.itemsize, self.slice_offset + shift)
        return result

    @classmethod
    def dense(cls, shape: tuple[int, ...], itemsize: int, stride_order: str | tuple[int, ...] = "C") -> StridedLayout:
        """A layout without gaps. `stride_order` is "C", "F", or the axes from the slowest to the fastest."""
        shape = integers(shape)
        order = range(len(shape))
        if not isinstance(stride_order, str):
            order = permutation(stride_order, len(shape))
        elif stride_order == "F":
            order = order[::-1]
        elif stride_order != "C":
            raise ValueError(f"stride_order must be 'C', 'F' or a permutation of the axes, not {stride_order!r}.")
        return make_layout(shape, dense_strides(shape, order), PyNumber_Index(itemsize), False)

    @classmethod
    def dense_like(cls, StridedLayout other not None, stride_order: str | tuple[int, ...] = "K") -> StridedLayout:
        """A dense layout with the shape and itemsize of `other`. "K" keeps its order; see `dense` for the rest."""
        if isinstance(stride_order, str) and stride_order == "K":
            if other.is_dense:
                return other
            stride_order = other.stride_order
        elif isinstance(stride_order, str) and other.is_dense:
            if other.is_contiguous_c if stride_order == "C" else stride_order == "F" and other.is_contiguous_f:
                return other
        return StridedLayout.dense(other.shape, other.itemsize, stride_order)

    def to_dense(self, stride_order: str | tuple[int, ...] = "K") -> StridedLayout:
        """The same as `StridedLayout.dense_like(self, stride_order)`."""
        return StridedLayout.dense_like(self, stride_order)

    def __repr__(self) -> str:
        offset = f", _slice_offset={self.slice_offset}" if self.slice_offset else ""
        return f"StridedLayout(shape={self.shape}, strides={self.strides}, itemsize={self.itemsize}{offset})"

    def __eq__(self, other: object) -> bool:
        return fields(self) == fields(other) if isinstance(other, StridedLayout) else NotImplemented

    def __hash__(self) -> int:
        return hash(fields(self))

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def strides_in_bytes(self) -> tuple[int, ...] | None:
        """The step along each axis in bytes, or None for C order."""
        return None if self.strides is None else tuple([stride * self.itemsize for stride in self.strides])

    @property
    def slice_offset_in_bytes(self) -> int:
        """`slice_offset` in bytes."""
        return self.slice_offset * self.itemsize

    @property
    def offset_bounds(self) -> tuple[int, int]:
        """`(min_offset, max_offset)`."""
        return self.min_offset, self.max_offset

    @property
    def stride_order(self) -> tuple[int, ...]:
        """The axes from the largest stride to the smallest, signs aside."""
        if self.strides is None:
            return tuple(range(len(self.shape)))
        ranked = sorted([(-abs(stride), -self.shape[axis], axis) for axis, stride in enumerate(self.strides)])
        return tuple([rank[2] for rank in ranked])

    @property
    def is_contiguous_f(self) -> bool:
        """Whether the elements follow each other without gaps, with the first axis fastest."""
        return self.derive(self.shape[::-1], self.steps()[::-1]).is_contiguous_c

    @property
    def is_contiguous_any(self) -> bool:
        """Whether some permutation of the axes is C-contiguous."""
        return self.is_contiguous_c or self.permuted(self.stride_order).is_contiguous_c

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill exactly the offsets from 0 to `volume - 1`, in any order of the axes."""
        return self.slice_offset == 0 and self.is_contiguous_any

    @property
    def is_unique(self) -> bool:
        """True if no two elements share an offset. Hand-made, interleaved strides may give False though none do."""
        if self.is_contiguous_c:
            return True
        reach = 0
        for stride, extent in sorted(zip(map(abs, self.strides), self.shape)):
            if extent > 1 and stride <= reach:
                return False
            reach += (extent - 1) * stride
        return True

    def required_size_in_bytes(self) -> int:
        """The size of an allocation that holds every element. Raises ValueError if an offset is negative."""
        if self.min_offset < 0:
            raise ValueError(f"{self!r} reaches {-self.min_offset} elements before the start of its memory.")
        return (<object>self.max_offset + 1) * self.itemsize

    def permuted(self, axis_order: tuple[int, ...]) -> StridedLayout:
        """The layout whose axis `i` is this one's axis `axis_order[i]`."""
        order, steps = permutation(axis_order, len(self.shape)), self.steps()
        return self.derive([self.shape[axis] for axis in order], [steps[axis] for axis in order])

    def reshaped(self, shape: tuple[int, ...]) -> StridedLayout:
        """The same elements in C order under a new shape, in which one extent may be -1.

        Raises ValueError if that would need a copy.
        """
        shape = integers(shape)
        known = prod([extent for extent in shape if extent != -1])
        extents = [self.volume // known if extent == -1 and known else extent for extent in shape]
        if shape.count(-1) > 1 or min(extents, default=0) < 0 or prod(extents) != self.volume:
            raise ValueError(f"Shape {shape} does not fit the {self.volume} elements of shape {self.shape}.")
        if self.volume == 0:
            return self.derive(extents, [0] * len(extents))
        cdef StridedLayout flat = (self.squeezed() if self.volume > 1 else self).flattened()
        runs, strides = list(zip(flat.shape, flat.strides)), []
        left, stride = runs.pop()
        for extent in reversed(extents):
            if left == 1 and extent > 1:
                left, stride = runs.pop()
            if left % extent:
                raise ValueError(f"{self!r} cannot take shape {shape} without a copy.")
            strides.append(stride)
            left, stride = left // extent, stride * extent
        return self.derive(extents, strides[::-1])

    def flattened_axis_mask(self) -> int:
        """A mask whose bit `i` says that axis `i` can merge into axis `i - 1`. Combine layouts' masks with `&`."""
        steps = self.steps()
        return sum([2 << axis for axis, (outer, inner, extent) in enumerate(zip(steps, steps[1:], self.shape[1:]))
                    if outer == inner * extent])

    def flattened(self, start_axis: int = 0, end_axis: int = -1, mask: int | None = None) -> StridedLayout:
        """The layout with neighbouring axes merged wherever one stride can walk both.

        Only axes from `start_axis` to `end_axis` inclusive merge, or else those in `mask` (see `flattened_axis_mask`).
        """
        if not self.shape:
            return self.derive((1,), (1,))
        if mask is None:
            first, last = check_axis(start_axis, len(self.shape)), check_axis(end_axis, len(self.shape))
            mask = ((2 << last) - 1) & -(2 << first)
        mask &= self.flattened_axis_mask()
        shape, strides = [], []
        for axis, (extent, stride) in enumerate(zip(self.shape, self.steps())):
            if mask >> axis & 1:
                extent *= shape.pop()
                strides.pop()
            shape.append(extent)
            strides.append(stride)
        return self.derive(shape, strides)

    def squeezed(self) -> StridedLayout:
        """The layout without its axes of extent 1. An empty layout becomes one axis of extent 0."""
        if self.volume == 0:
            return self.derive((0,), (0,))
        strides = [stride for extent, stride in zip(self.shape, self.steps()) if extent != 1]
        return self.derive([extent for extent in self.shape if extent != 1], strides)

    def unsqueezed(self, axis: int | tuple[int, ...]) -> StridedLayout:
        """The layout with new axes of extent 1, at the given positions of the result."""
        axes = axis if isinstance(axis, (tuple, list)) else (axis,)
        if not axes:
            return self
        positions = sorted({check_axis(position, len(self.shape) + len(axes)) for position in axes})
        if len(positions) != len(axes):
            raise ValueError(f"Axes {axis} name one position twice.")
        shape, strides = list(self.shape), list(self.steps())
        for position in positions:
            last = strides[-1] if strides else 1
            strides.insert(position, shape[position] * strides[position] if position < len(shape) else last)
            shape.insert(position, 1)
        return self.derive(shape, strides)

    def broadcast_to(self, shape: tuple[int, ...]) -> StridedLayout:
        """The layout repeated to fill `shape` by NumPy's rules, with a stride of 0 on each repeated axis."""
        shape = integers(shape)
        added = len(shape) - len(self.shape)
        if added < 0 or [old for old, new in zip(self.shape, shape[added:]) if old != new and old != 1]:
            raise ValueError(f"Shape {self.shape} cannot be broadcast to {shape}.")
        kept = [stride if old == new else 0 for old, new, stride in zip(self.shape, shape[added:], self.steps())]
        return self.derive(shape, [0] * added + kept)

    def sliced(self, slices: object) -> StridedLayout:
        """The layout of `array[slices]`, for integers, slices, `...` and None as NumPy reads them."""
        keys = slices if isinstance(slices, tuple) else (slices,)
        ellipses = [at for at, key in enumerate(keys) if key is Ellipsis]
        spare = len(self.shape) - len([key for key in keys if key is not None and key is not Ellipsis])
        if spare < 0 or len(ellipses) > 1:
            raise LayoutIndexError(f"{slices!r} has too many indices for shape {self.shape}.")
        at = ellipses[0] if ellipses else len(keys)
        axes, shape, strides, shift = zip(self.shape, self.steps()), [], [], 0
        for key in keys[:at] + (slice(None),) * spare + keys[at + 1:]:
            extent, stride = (1, 0) if key is None else next(axes)
            if key is None or isinstance(key, slice):
                chosen = range(extent)[key or slice(None)]
                shape.append(len(chosen))
                strides.append(stride * chosen.step)
                shift += stride * chosen.start if chosen else 0
            elif isinstance(key, bool) or not hasattr(key, "__index__"):
                raise TypeError(f"An index must be an integer, a slice, ... or None, not {type(key).__name__}.")
            elif -extent <= PyNumber_Index(key) < extent:
                shift += stride * range(extent)[key]
            else:
                raise LayoutIndexError(f"Index {key} is out of range for an axis of extent {extent}.")
        return self.derive(shape, [0] * len(shape) if 0 in shape else strides, shift)

    def __getitem__(self, key: object) -> StridedLayout:
        return self.sliced(key)

    def repacked(self, itemsize: int, data_ptr: int = 0, axis: int = -1, keep_dim: bool = True) -> StridedLayout:
        """The same bytes as elements of another size, split or joined along `axis`, whose stride must be 1.

        To join, the extent, the other strides, the slice offset and the address `data_ptr` must all divide evenly.
        With `keep_dim=False` the axis is dropped if one element is left on it.
        """
        itemsize, data_ptr = check_itemsize(PyNumber_Index(itemsize)), PyNumber_Index(data_ptr)
        axis = PyNumber_Index(axis)
        if itemsize == self.itemsize:
            return self
        axis = check_axis(axis, len(self.shape))
        shape, strides = list(self.shape), list(self.steps())
        if strides[axis] != 1 or shape[axis] == 0:
            raise ValueError(f"Repacking needs a stride of 1 and some elements on axis {axis} of {self!r}.")
        if byte_divisor(self, axis) % itemsize or (itemsize > self.itemsize and data_ptr % itemsize):
            raise ValueError(f"{self!r} at address {data_ptr:#x} does not divide into {itemsize}-byte elements.")
        strides = [stride * self.itemsize // itemsize for stride in strides]
        shape[axis], strides[axis] = shape[axis] * self.itemsize // itemsize, 1
        if shape[axis] == 1 and not keep_dim:
            del shape[axis], strides[axis]
        cdef StridedLayout result = StridedLayout.__new__(StridedLayout)
        result.assign(tuple(shape), tuple(strides), itemsize, self.slice_offset_in_bytes // itemsize)
        return result

    def max_compatible_itemsize(self, max_itemsize: int = 16, data_ptr: int = 0, axis: int = -1) -> int:
        """The largest divisor of `max_itemsize` that `repacked` accepts, or else the present itemsize."""
        axis = check_axis(axis, len(self.shape))
        if max_itemsize < self.itemsize:
            raise ValueError(f"max_itemsize is {max_itemsize}, less than the present itemsize of {self.itemsize}.")
        if self.steps()[axis] != 1 or self.shape[axis] == 0:
            return self.itemsize
        return max(self.itemsize, gcd(max_itemsize, data_ptr, byte_divisor(self, axis)))


# Programs use few shapes, and finding a layout again is faster than making its tuples.
cdef list recent = [None] * 64


cdef StridedLayout layout_from_c(int ndim, const int64_t* shape, const int64_t* strides, int64_t itemsize):
    """A checked layout from another library's arrays. Null strides mean C order."""
    cdef uint64_t key = itemsize
    cdef int axis
    if check_ndim(ndim) and not shape:
        raise ValueError(f"The array has {ndim} axes but no shape.")
    for axis in range(ndim):
        key = (key + <uint64_t>shape[axis] + (<uint64_t>strides[axis] << 20 if strides else 0)) * 0x9E3779B97F4A7C15ULL
    cdef StridedLayout layout = <StridedLayout>recent[key >> 58]
    if layout is not None and layout.itemsize == itemsize:
        if holds(layout.shape, shape, ndim) and holds(layout.strides, strides, ndim):
            return layout
    layout = StridedLayout.__new__(StridedLayout)
    layout.shape, layout.itemsize = as_tuple(shape, ndim), itemsize
    if strides:
        layout.strides = as_tuple(strides, ndim)
    layout.measure(ndim, shape, strides)
    recent[key >> 58] = layout
    return layout


cdef inline bint holds(tuple known, const int64_t* values, int count) except -1:
    cdef int i
    if known is None or not values:
        return known is None and not values
    if len(known) != count:
        return False
    for i in range(count):
        if <int64_t>known[i] != values[i]:
            return False
    return True


cdef StridedLayout make_layout(tuple shape, tuple strides, int64_t itemsize, bint divide_strides):
    """As the constructor, for tuples that are known to hold plain integers."""
    cdef StridedLayout layout = StridedLayout.__new__(StridedLayout)
    layout.assign(shape, in_elements(strides, itemsize) if divide_strides else strides, itemsize, 0)
    return layout


cdef tuple as_tuple(const int64_t* values, int count):
    cdef tuple result = PyTuple_New(count)
    cdef int i
    for i in range(count):
        value = PyLong_FromLongLong(values[i])
        Py_INCREF(value)
        PyTuple_SET_ITEM(result, i, value)
    return result


cdef tuple in_elements(tuple strides, int64_t itemsize):
    cdef int64_t[MAX_NDIM] steps
    cdef int64_t stride
    cdef Py_ssize_t axis
    if strides is None:
        return None
    check_itemsize(itemsize)
    for axis in range(check_ndim(len(strides))):
        stride = strides[axis]
        if stride % itemsize:
            raise ValueError(f"Strides of {strides} bytes are not multiples of the itemsize, {itemsize}.")
        steps[axis] = stride // itemsize
    return as_tuple(steps, len(strides))


cdef StridedLayout checked_layout(shape, strides, itemsize):
    """As the constructor, without the cost of calling it."""
    return make_layout(integers(shape), None if strides is None else integers(strides), PyNumber_Index(itemsize), False)


cdef StridedLayout c_order_layout(shape, int64_t itemsize):
    """As `StridedLayout.dense`, in a quarter of the time."""
    cdef StridedLayout layout = StridedLayout.__new__(StridedLayout)
    layout.assign(integers(shape), None, itemsize, 0)
    layout.strides = layout.steps()
    return layout


cdef tuple dense_strides(tuple shape, order):
    strides, stride = [0] * len(shape), int(0 not in shape)
    for axis in reversed(order):
        strides[axis] = stride
        stride *= shape[axis]
    return tuple(strides)


cdef object byte_divisor(StridedLayout layout, axis):
    """The greatest common divisor of the bytes in a row along `axis` and of the offsets at which rows start."""
    counts = list(layout.steps())
    counts[axis] = layout.shape[axis]
    return gcd(layout.slice_offset, *counts) * layout.itemsize


cdef tuple fields(StridedLayout layout):
    return layout.shape, layout.strides, layout.itemsize, layout.slice_offset


cdef tuple integers(values):
    if type(values) is tuple and len(<tuple>values) <= MAX_NDIM:
        for value in <tuple>values:
            if type(value) is not int:
                break
        else:
            return <tuple>values
    return tuple([PyNumber_Index(value) for value in bounded(values)])


cdef tuple bounded(values):
    """One item for each axis. An endless iterable is not read to its end."""
    cdef tuple items = values if type(values) is tuple else tuple(islice(values, MAX_NDIM + 1))
    if len(items) > MAX_NDIM:
        raise ValueError(f"An array can have 0 to {<int>MAX_NDIM} axes, not {len(items)} or more.")
    return items


cdef list permutation(order, ndim):
    axes = [check_axis(axis, ndim) for axis in bounded(order)]
    if sorted(axes) != list(range(ndim)):
        raise ValueError(f"{order} must name each of the {ndim} axes once.")
    return axes


cdef object check_axis(axis, ndim):
    if not -ndim <= PyNumber_Index(axis) < ndim:
        raise ValueError(f"Axis {axis} is out of range for {ndim} axes.")
    return PyNumber_Index(axis) % ndim


cdef Py_ssize_t check_ndim(Py_ssize_t ndim) except -1:
    if not 0 <= ndim <= MAX_NDIM:
        raise ValueError(f"An array can have 0 to {<int>MAX_NDIM} axes, not {ndim}.")
    return ndim


cdef int64_t check_itemsize(int64_t itemsize) except -1:
    if itemsize <= 0:
        raise ValueError(f"The itemsize must be positive, not {itemsize}.")
    return itemsize
