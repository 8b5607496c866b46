"""The description of an array in memory, whoever owns it."""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport int64_t

from cuda.core._arrays.dlpack cimport unpack_element

from cuda.core._arrays.dtypes import KNOWN_ELEMENTS, as_dtype, dtype_of, element_name, element_of

cdef dict known_elements = KNOWN_ELEMENTS
cdef set plain_kinds = set()  # The classes of those dtypes.


cdef class Array:
    """Where an array's elements are and what they are. Adapters fill one in, and views build on it."""

    cdef object get_dtype(self):
        if self.element and self.numpy_dtype is None:
            return dtype_of(self.element)
        return self.numpy_dtype

    cdef int set_dtype(self, dtype) except -1:
        element = 0 if dtype is None else known_elements.get(dtype)
        self.numpy_dtype, self.element = dtype, element_of(dtype) if element is None else element
        return 0

    cdef str type_name(self):
        if self.element:
            return element_name(self.element)
        return "untyped" if self.numpy_dtype is None else str(self.numpy_dtype)

    cdef str phrase(self, str noun):
        """Such as "a float32 tensor"."""
        name = self.type_name()
        return f"{'an' if name.startswith(('int', 'untyped')) else 'a'} {name} {noun}"

    cdef Bytes covered(self) noexcept:
        """From the lowest byte of any element to the highest."""
        cdef int64_t before = (self.layout.slice_offset - self.layout.min_offset) * self.layout.itemsize
        cdef int64_t count = self.layout.max_offset - self.layout.min_offset + 1
        return Bytes(self.address - before, count * self.layout.itemsize)

    cdef int describe(self, DLTensor* tensor) except -1:
        """Fill in `tensor`, which stays valid as long as this object."""
        cdef int ndim = len(self.layout.shape), i
        if not self.element:
            raise BufferError(f"DLPack cannot describe {self.type_name()} elements. Use view(dtype=...) first.")
        if self.dimensions is None:
            dimensions = PyBytes_FromStringAndSize(NULL, 2 * ndim * sizeof(int64_t))
            for i, value in enumerate(self.layout.shape + self.layout.steps()):
                (<int64_t*>PyBytes_AS_STRING(dimensions))[i] = value
            with cython.critical_section(self):
                if self.dimensions is None:
                    self.dimensions = dimensions
        tensor.data, tensor.byte_offset = <void*>self.address, 0
        tensor.device, tensor.ndim, tensor.dtype = self.device, ndim, unpack_element(self.element)
        tensor.shape = <int64_t*>PyBytes_AS_STRING(self.dimensions)
        tensor.strides = tensor.shape + ndim
        return 0


cdef object checked_dtype(value):
    """`as_dtype`, which a dtype that has been met before does not need."""
    return value if type(value) in plain_kinds and value in known_elements else note_kind(as_dtype(value))


cdef object note_kind(dtype):
    if element_of(dtype):
        plain_kinds.add(type(dtype))
    return dtype


cdef class CapturedArray:
    """Another library's array in a graph. `loans` implements this, so that a graph without arrays need not load it."""

    cdef object key(self):
        """Equal for two uses of which a launch needs to join only one."""
        raise NotImplementedError

    cdef int join(self, Submission* work) except -1:
        """Do for a launch of the graph what a launch on the array itself would do."""
        raise NotImplementedError
