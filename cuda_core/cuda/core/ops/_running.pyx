"""Calling an operator's function: at once on a library's arrays, or only for its shapes, or to record its launches."""

cimport cython
from cpython.object cimport PyObject
from cpython.sequence cimport PySequence_Fast_ITEMS
from cython.operator cimport dereference
from libc.stdint cimport int64_t

cimport cuda_h as cu

from cuda.core._arrays.adapter cimport Adapter, Description
from cuda.core._arrays.dlpack cimport DEVICE_CUDA, pack_element
from cuda.core._arrays.layout cimport in_c_order
from cuda.core._arrays.libraries cimport adapter_for
from cuda.core._arrays.loans cimport TrackedArray
from cuda.core._code.kernel cimport Kernel
from cuda.core._code.plan cimport ANY_STRIDES, ARRAY, Parameter, Plan
from cuda.core._driver.runtime cimport check
from cuda.core._execution.context cimport current_device
from cuda.core._execution.stream cimport begin_on, bound_stream, default_stream_on, wrap_stream
from cuda.core._launch.config cimport LaunchConfig
from cuda.core._launch.launch cimport submit
from cuda.core._lifetime.handles cimport RelaxedCapture, StreamRef, Submission, borrow_stream
from cuda.core.ops._op cimport Op, Operand

import hashlib
import operator
import os

import numpy

from cuda.core._arrays.dtypes import dtype_of

cdef frozenset PLAIN_SCALARS = frozenset({int, float, bool, complex, str, type(None)})
cdef dict dtypes_of_elements = {}
cdef dict libraries = {}  # By type of argument: its library, or None for a scalar.


@cython.final
cdef class Function:
    """An operator's function, and what its signature says."""

    cdef readonly object function
    cdef readonly str name
    cdef readonly tuple names  # Of the parameters after `op`.
    cdef readonly object mutates
    cdef tuple scalar_types  # For each of those, its annotation if that is a scalar type, or else None.
    cdef Py_ssize_t positional_count

    def __init__(self, function, str name, tuple names, tuple scalar_types, int positional_count, mutates):
        self.function, self.name, self.names, self.mutates = function, name, names, mutates
        self.scalar_types, self.positional_count = scalar_types, positional_count

    def sort(self, list values not None, find_library: Callable[[object], Any]) -> tuple[Any, list[int]]:
        """Return the arrays' library and their positions, and make the other `values` plain scalars."""
        cdef Py_ssize_t index
        cdef list positions = []
        library = None
        for index in range(len(self.names)):
            value, wanted = values[index], self.scalar_types[index]
            found = None if type(value) in PLAIN_SCALARS else libraries.get(type(value), self)
            if found is self:
                if len(libraries) >= 256:
                    libraries.clear()
                found = libraries[type(value)] = find_library(value)
            if found is None:
                if type(value) is not wanted:
                    values[index] = self.as_scalar(index, value)
                continue
            if wanted is not None:
                raise TypeError(
                    f"{self.name}: {self.names[index]} must be a Python {wanted.__name__}, but is an array or a traced "
                    "value. Under jax.jit, name it in static_argnums. Otherwise pass its .item().")
            if library is not None and found is not library:
                raise TypeError(
                    f"{self.name}: {self.names[positions[0]]} is from {library.name}, but {self.names[index]} is from "
                    f"{found.name}. Convert one, with from_dlpack().")
            library = found
            positions.append(index)
        return library, positions

    cdef object as_scalar(self, Py_ssize_t index, value):
        if isinstance(value, numpy.generic):
            value = value.item()
        if type(value) is int and self.scalar_types[index] is float:
            return float(value)
        if type(value) in PLAIN_SCALARS or type(value).__name__ in ("SymInt", "SymFloat", "SymBool"):
            if value is not None and self.names[index] in self.mutates:
                raise TypeError(f"{self.name}: {self.names[index]} is mutated, so it must be an array, not {value!r}.")
            return value
        for plain in (int, float, str):
            if isinstance(value, plain):
                return plain.__str__(value) if plain is str else plain(value)
        advice = " Copy it to the GPU first." if isinstance(value, numpy.ndarray) else ""
        raise TypeError(
            f"{self.name}: {self.names[index]} must be an array of torch, JAX, CuPy or cuda.core, a number, a str or "
            f"None, not {type(value).__name__}.{advice}")

    def run(self, library: Any, values: Sequence[Any], list positions not None, stream: Any) -> Any:
        """Queue the work on `stream`, and return the library's arrays. With no stream the launches are skipped."""
        cdef RunningOp op = RunningOp.__new__(RunningOp)
        op.library, op.stream = library, stream
        return arrays_of(self.call(op, library, values, positions))

    def run_plainly(self, library: Any, list values not None, list positions not None) -> Any:
        """`run` on the library's current stream, for arrays that its adapter can outline on the current device.

        Returns NotImplemented for any others. This is the tuned path.
        """
        cdef RunningOp op = RunningOp.__new__(RunningOp)
        cdef Adapter adapter = adapter_for(values[positions[0]])
        cdef Description seen
        cdef list arguments = values.copy()
        cdef int device = current_device(), axis
        cdef Py_ssize_t index
        cdef Operand array
        for index in positions:
            value, name = values[index], self.names[index]
            try:
                if not adapter.outline(value, &seen):
                    return NotImplemented
            except BufferError:
                return NotImplemented
            dtype = dtypes_of_elements.get(pack_element(seen.tensor.dtype))
            if seen.tensor.device.kind != DEVICE_CUDA or seen.tensor.device.id != device:
                return NotImplemented
            if dtype is None:
                dtype = dtypes_of_elements[pack_element(seen.tensor.dtype)] = dtype_of(pack_element(seen.tensor.dtype))
            shape = tuple([seen.tensor.shape[axis] for axis in range(seen.tensor.ndim)])
            arguments[index] = array = op.add_input(name, value, shape, dtype, name in self.mutates)
            array.is_known_dense = in_c_order(seen.tensor.ndim, seen.tensor.shape, seen.tensor.strides)
        op.library, op.stream = library, stream_of(adapter, device)
        return arrays_of(self.call_with(op, arguments))

    def follow_shapes(self, library: Any, values: Sequence[Any], list positions not None) -> Any:
        """Return the function's result, as operands."""
        return self.call(Op.__new__(Op), library, values, positions)

    def record(self, library: Any, values: Sequence[Any], list positions not None) -> tuple[RecordingOp, Any]:
        cdef RecordingOp op = RecordingOp.__new__(RecordingOp)
        return op, self.call(op, library, values, positions)

    cdef object call(self, Op op, library, values, list positions):
        cdef list arguments = list(values)
        cdef Py_ssize_t index
        dtypes = library.dtypes
        for index in positions:
            value, name = arguments[index], self.names[index]
            arguments[index] = op.add_input(name, value, tuple(value.shape), dtypes[value.dtype], name in self.mutates)
        return self.call_with(op, arguments)

    cdef object call_with(self, Op op, list arguments):
        if self.positional_count == len(arguments):
            result = self.function(op, *arguments)
        else:
            keywords = dict(zip(self.names[self.positional_count:], arguments[self.positional_count:]))
            result = self.function(op, *arguments[:self.positional_count], **keywords)
        if type(result) is Operand:
            self.check_result(op, result)
        elif result is not None:
            result = tuple(result) if isinstance(result, (tuple, list)) else (result,)
            for array in <tuple>result:
                self.check_result(op, array)
        return result

    cdef int check_result(self, Op op, array) except -1:
        if type(array) is not Operand or (<Operand>array).call is not op.call:
            raise TypeError(
                f"{self.name} must return arrays from this call's op.empty() or op.zeros(), or None, not {array!r}.")
        if not (<Operand>array)._is_writable:
            raise TypeError(f"{self.name} returns its input {array._name!r}, which it does not mutate.")
        return 0


cdef inline object arrays_of(result):
    if type(result) is Operand:
        return (<Operand>result)._value
    return None if result is None else tuple([(<Operand>array)._value for array in result])


@cython.final
cdef class RunningOp(Op):
    cdef object library
    cdef readonly object stream

    cdef bint skips_launches(self) noexcept:
        return self.stream is None

    cdef object allocate(self, Operand array, bint is_zeroed):
        cdef Operand first = self._inputs[0] if self._inputs else None
        if first is None:
            return self.library.allocate(None, array.shape, array.dtype, is_zeroed, self.stream)
        if not is_zeroed and first.is_known_dense and first.dtype is array.dtype and first.shape is array.shape:
            return self.library.empty_like(first._value)
        return self.library.allocate(first._value, array.shape, array.dtype, is_zeroed, self.stream)

    cdef int queue(self, LaunchConfig config, Kernel kernel, tuple arguments) except -1:
        cdef list values = list(arguments)
        cdef set copied = None
        cdef Operand array
        cdef Py_ssize_t index
        for index in range(len(arguments)):
            if type(arguments[index]) is not Operand:
                continue
            array = <Operand>arguments[index]
            values[index] = array._value
            if array._name is None or index >= <Py_ssize_t>kernel.plan.parameters.size():
                continue
            if self.needs_copy(array, &kernel.plan.parameters[index]):
                copied = {*(copied or ()), array}
        for index, value in enumerate(arguments if copied else ()):
            if type(value) is Operand and value in copied:  # Each of its parameters must see the same memory.
                array = <Operand>value
                if array.dense is None:
                    array.dense = self.library.allocate(array._value, array.shape, array.dtype, False, self.stream)
                    self.library.copy(array.dense, array._value, self.stream)
                values[index] = array.dense
        try:
            pools = self.library.has_graph_pools
            submit(self.stream, config, kernel, PySequence_Fast_ITEMS(values), len(values), pools)
            for array in copied or ():
                if array._is_writable:
                    self.library.copy(array._value, array.dense, self.stream)
        finally:
            for array in copied or ():
                if array._is_writable:
                    array.dense = None
        return 0

    cdef bint needs_copy(self, Operand array, const Parameter* parameter) except -1:
        """The function cannot see strides or addresses, so it must not fail for them."""
        cdef bint has_vectors = parameter.lanes != 1 and parameter.alignment_mask
        if parameter.kind == ARRAY and parameter.shape.layout == ANY_STRIDES and parameter.lanes == 1:
            return False
        if not array.is_known_dense and not self.library.is_dense(array._value):
            return True
        return has_vectors and <size_t>self.library.address_of(array._value) & parameter.alignment_mask != 0


@cython.final
cdef class RecordingOp(Op):
    """Each of its `steps` is a launch's config, kernel and arguments, or else an array to fill with zeros."""

    cdef readonly list steps

    def __cinit__(self):
        self.steps = []

    cdef bint skips_launches(self) noexcept:
        return False

    cdef object allocate(self, Operand array, bint is_zeroed):
        array.shape = tuple(map(operator.index, array.shape))
        if is_zeroed:
            self.steps.append(array)

    cdef int queue(self, LaunchConfig config, Kernel kernel, tuple arguments) except -1:
        self.steps.append((config, kernel, arguments))
        return 0


def record_again(Op like not None, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a function once more with the operands of `like`, and return a recording and the result."""
    cdef RecordingOp op = RecordingOp.__new__(RecordingOp)
    op.call, op._inputs, op._made = like.call, like._inputs, list(like._made)
    return op, function(op, *args, **kwargs)


def only_follows_shapes(Op op not None) -> bool:
    return op.skips_launches()


def default_key(tuple values not None) -> tuple[Any, ...]:
    """The current device, each array's dtype and its extents rounded up to powers of two, and each switch."""
    cdef list key = [current_device()]
    cdef int64_t extent, rounded
    for value in values:
        if type(value) is Operand:
            shape, dtype = (<Operand>value).shape, (<Operand>value).dtype
        elif type(value) is int or type(value) is float:
            continue
        elif value is None or isinstance(value, (bool, str)):
            shape, dtype = (), value
        elif hasattr(value, "shape") or hasattr(value, "memory_resource"):
            shape, dtype = getattr(value, "shape", None), getattr(value, "dtype", "bytes")
            shape = (value.size,) if shape is None else shape
        else:
            continue
        key.append(dtype)
        for extent in shape:
            rounded = extent > 0
            while rounded < extent < 1LL << 62:
                rounded *= 2
            key.append(rounded)
    return tuple(key)


def current_stream(array: Any, int device) -> Stream:
    """The stream on which the array's library queues this thread's work."""
    return stream_of(adapter_for(array), device)


cdef object stream_of(Adapter adapter, int device):
    cdef cu.CUstream handle = <cu.CUstream>adapter.current_stream(device)
    cdef StreamRef box
    if <size_t>handle <= 2:
        return wrap_stream(default_stream_on(handle, device))
    check(borrow_stream(handle, <PyObject*>NULL, box), "Wrapping a stream")
    return wrap_stream(box)


def is_current(int device) -> bool:
    return device == current_device()


def home_stream(TrackedArray array not None) -> Stream | None:
    """The stream on which one of our arrays was allocated."""
    cdef StreamRef box = array.pin().get().free_stream()
    return None if box.get() == NULL else wrap_stream(box)


def is_capturing(stream: Any) -> bool:
    return bound_stream(stream, "An operator").get().is_capturing()


def in_order(arrays: list[Any], stream: Any, work: Callable[[], Any]) -> Any:
    """Call `work`, which uses `stream`, in order with our work on the arrays on other streams."""
    cdef Submission around
    begin_on(around, stream, "An operator")
    for array in arrays:
        check(around.follow(dereference((<TrackedArray?>array).pin().get())), "An operator")
    result = work()
    check(around.finish(), "An operator")
    return result


def beside_any_capture(work: Callable[[], Any]) -> Any:
    """Call `work`, which uses only streams that are not capturing, so that it cannot end this thread's capture."""
    cdef RelaxedCapture relaxed
    relaxed.enter()
    return work()


def checks_bounds(Kernel kernel not None) -> bool:
    """Whether the kernel may be one that records bounds errors."""
    cdef Plan plan = kernel.made_plan()
    if not any([shape.layout == ANY_STRIDES for shape in plan.shapes]):
        return False
    return kernel.code is None or kernel.code.code_type == "fatbin" or b"cuda_core6detail4fail" in kernel.code._image()


def code_digest(Kernel kernel not None) -> str:
    """Names a kernel by its content. One that came from a bare handle has a name in this process alone."""
    if kernel.code is None:
        return f"{kernel.name} {os.getpid()} {<size_t>kernel.plan.kernel}"
    known = vars(kernel.code)
    if "_digest" not in known:
        known["_digest"] = hashlib.sha256(kernel.code._image()).hexdigest()
    return f"{kernel.name} {known['_digest']}"
