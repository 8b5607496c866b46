"""What an operator's function sees: `op`, and arrays that have only a shape and a dtype."""

cimport cython

from cuda.core._arrays.array cimport checked_dtype
from cuda.core._arrays.readers cimport is_array
from cuda.core._code.plan cimport ARRAY, POINTER, UNKNOWN, UNKNOWN_RECORD, WORD, Plan
from cuda.core._memory.buffer cimport Buffer

import math

import numpy

from cuda.core._compiler.template_arguments import dtype_name

cdef object NUMPY_DTYPE = numpy.dtype, NUMPY_ARRAY = numpy.ndarray


@cython.final
cdef class Operand:
    """An array inside an operator's function. It has no values: pass it to `op.launch`, or return it."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise RuntimeError("Operand objects are not constructed directly: use op.empty() or op.zeros().")

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"<Operand {self._name or 'made by op'}: {self.dtype}{list(self.shape or ())}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("An Operand belongs to one call of its operator, and cannot be pickled or copied.")


cdef class Op:
    """The first argument of an operator's function, with which it makes its results and launches its kernels."""

    # This class only follows shapes. Its subclasses run the work or record it.

    def __cinit__(self):
        self.call, self._inputs, self._made = object(), [], []

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise RuntimeError("Op objects are not constructed directly: an @ops.operator function receives one.")

    def empty(self, shape: int | tuple[int, ...], dtype: object) -> Operand:
        """A new C-order array from the caller's library, which is not initialised."""
        return self.make(shape, dtype, False)

    def zeros(self, shape: int | tuple[int, ...], dtype: object) -> Operand:
        """A new C-order array from the caller's library, filled with zeros."""
        return self.make(shape, dtype, True)

    def launch(
        self,
        kernel: Kernel,
        *args: object,
        grid: int | tuple[int, ...],
        block: int | tuple[int, ...],
        **fields: Any,
    ) -> None:
        """Launch a kernel on the caller's stream, with the checks of `cuda.core.launch`. An empty grid does nothing.

        An input that is not contiguous is copied for a parameter that needs it to be.

        Args:
            kernel: From `Program.kernel`.
            args: Operands, and anything but arrays that `launch` takes.
            grid: Blocks in up to three dimensions.
            block: Threads per block.
            fields: The other fields of `LaunchConfig`.

        Raises:
            TypeError: The kernel may write an input that the operator does not name in `mutates`.
        """
        if not isinstance(kernel, Kernel):
            raise TypeError(f"kernel must be a Kernel, from Program.kernel(), not {type(kernel).__name__}")
        if self.skips_launches():
            return
        self.check_arguments(kernel, args)
        if 0 not in <tuple>grid if isinstance(grid, tuple) else grid != 0:
            config = LaunchConfig(grid, block=block, **fields) if fields else LaunchConfig(grid, None, block)
            self.queue(config, kernel, args)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("An Op belongs to one call of its operator, and cannot be pickled or copied.")

    cdef Operand add_input(self, str name, value, shape, dtype, bint is_writable):
        cdef Operand array = Operand.__new__(Operand)
        array.shape, array.dtype, array._value, array._name = shape, dtype, value, name
        array._is_writable, array._index, array.call = is_writable, len(self._inputs), self.call
        self._inputs.append(array)
        return array

    cdef Operand make(self, shape, dtype, bint is_zeroed):
        cdef Operand array = Operand.__new__(Operand)
        array.shape = shape if type(shape) is tuple else tuple(shape) if isinstance(shape, (tuple, list)) else (shape,)
        for extent in array.shape:
            if not hasattr(extent, "__index__") if type(extent) is not int else extent < 0:
                raise (ValueError if type(extent) is int else TypeError)(f"A shape is ints from 0 up, not {shape!r}.")
        if dtype is None:
            raise TypeError("dtype must be a dtype, such as x.dtype or 'float32', not None.")
        array.dtype = checked_dtype(dtype if isinstance(dtype, NUMPY_DTYPE) else dtype_name(dtype) or dtype)
        array._is_writable, array._index, array.call = True, len(self._made), self.call
        array._value = self.allocate(array, is_zeroed)
        self._made.append(array)
        return array

    cdef object allocate(self, Operand array, bint is_zeroed):
        return None

    cdef bint skips_launches(self) noexcept:
        return True

    cdef int queue(self, LaunchConfig config, Kernel kernel, tuple arguments) except -1:
        return 0

    cdef int check_arguments(self, Kernel kernel, tuple arguments) except -1:
        cdef Plan plan = kernel.made_plan()
        cdef Py_ssize_t index
        for index in range(min(len(arguments), <Py_ssize_t>plan.parameters.size())):
            value = arguments[index]
            if type(value) is Operand:
                if (<Operand>value).call is not self.call:
                    raise ValueError(f"{kernel.describe()}: argument {index + 1} is from another call of an operator.")
                if plan.parameters[index].kind not in (ARRAY, POINTER, WORD, UNKNOWN, UNKNOWN_RECORD):
                    raise TypeError(
                        f"{kernel.describe()}: argument {index + 1} is the array {value!r}, but the kernel takes "
                        f"{kernel.spelling(index)}. Give the operator a Python scalar for it: under jax.jit, name it "
                        "in static_argnums. Or let the kernel take an array.")
                if not (<Operand>value)._is_writable and not plan.parameters[index].is_const:
                    name = (<Operand>value)._name
                    raise TypeError(
                        f"{kernel.describe()}: argument {index + 1} is the input {name!r}, which is read-only, but the "
                        f"kernel takes {kernel.spelling(index)}. Make that const, or declare "
                        f"@ops.operator(mutates=[{name!r}]).")
            elif type(value) is not int and type(value) is not float and is_array(value):
                if not isinstance(value, (NUMPY_ARRAY, numpy.generic, Buffer)):
                    raise TypeError(
                        f"{kernel.describe()}: argument {index + 1} is a {type(value).__name__} that the operator was "
                        "not given, so no framework would know of its use. Pass it to the operator.")
        return 0
