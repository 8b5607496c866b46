"""`@ops.operator`."""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, overload

from cuda.core._support.lazy import LazyModule
from cuda.core.ops import _running
from cuda.core.ops._libraries import OPERATORS, CuPy, Library, Ours

_Gradient = TypeVar("_Gradient", bound=Callable[..., Any])

# By its module and its name, each type of array, and the class for its library.
_LIBRARIES: dict[tuple[str, str], Callable[[], type[Library]]] = {
    ("cuda.core._views.view", "StridedMemoryView"): lambda: Ours,
    ("cupy", "ndarray"): lambda: CuPy,
    ("torch", "Tensor"): lambda: LazyModule("cuda.core.ops._torch").Torch,
    ("jax", "Array"): lambda: LazyModule("cuda.core.ops._jax").Jax,
    ("jax.core", "Tracer"): lambda: LazyModule("cuda.core.ops._jax").Jax,
}
_SCALAR_TYPES = {key: kind for kind in (int, float, bool, complex, str) for key in (kind, kind.__name__)}
_definitions: Counter[str] = Counter()


class Operator:
    """A function of arrays and scalars that runs in its caller's library. `operator` makes one.

    Call it with the function's arguments after `op`. With CuPy's or our own arrays, `stream=` may name a stream or a
    graph builder. By default that is CuPy's current stream, or the one on which the first array was allocated.
    """

    __module__ = "cuda.core.ops"
    __name__: str
    __qualname__: str

    def __init__(self, function: Callable[..., Any], mutates: Iterable[str] = ()) -> None:
        if not callable(function):
            raise TypeError(f"ops.operator goes on a function, not {type(function).__name__}. Pass mutates by name.")
        name, parameters = getattr(function, "__name__", "operator"), [*inspect.signature(function).parameters.values()]
        if not parameters or any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters):
            raise TypeError(f"{name} must take op and then a fixed list of parameters, with no * or ** ones.")
        names = tuple(each.name for each in parameters[1:])
        mutated = frozenset([mutates] if isinstance(mutates, str) else mutates)
        if "stream" in names:
            raise TypeError(f"{name} cannot have a parameter called stream: callers use that name for their stream.")
        if unknown := sorted(mutated - set(names), key=str):
            raise ValueError(f"mutates names {unknown[0]!r}, but the parameters of {name} are {', '.join(names)}.")
        scalar_types = tuple(
            next((kind for key, kind in _SCALAR_TYPES.items() if key == each.annotation), None) for each in parameters
        )
        self._positional_count = sum(each.kind != each.KEYWORD_ONLY for each in parameters[1:])
        self._function = _running.Function(function, name, names, scalar_types[1:], self._positional_count, mutated)
        self._gradient: Callable[..., Any] | None = None
        functools.update_wrapper(self, function, updated=())
        self.__name__, self.__signature__ = name, inspect.Signature(parameters[1:])
        # The name under which torch knows it. A second definition must not be taken for the first.
        plain = re.sub(r"\W", "_", name, flags=re.ASCII)
        _definitions[plain] += 1
        self._key = f"{plain}_{_definitions[plain]}"
        OPERATORS[self._key] = self

    def __call__(self, *args: Any, stream: Any = None, **kwargs: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and torch.compiler.is_dynamo_compiling():
            from cuda.core.ops import _torch_compile

            return _torch_compile.call_in_graph(self._key, *args, stream=stream, **kwargs)
        is_plain = not kwargs and len(args) == self._positional_count == len(self._function.names)
        values = list(args) if is_plain else self._bind(args, kwargs)
        library, positions = self._function.sort(values, _find_library)
        return (library or _the_one(Ours)).call(self, values, positions, stream)

    def gradient(self, function: _Gradient) -> _Gradient:
        """Register `(inputs, outputs, *output_gradients) -> input_gradients`, for torch and JAX. Use it to decorate.

        `inputs` is a tuple of all the arguments, and `outputs` is the result as it was returned. They are the caller's
        own arrays, so the function may call other operators. It returns a gradient, or None, for each array input.
        """
        if not callable(function):
            raise TypeError(f"gradient goes on a function, not {type(function).__name__}.")
        if self._function.mutates:
            raise TypeError(f"{self.__name__} mutates its inputs, so it cannot have a gradient. Return new arrays.")
        self._gradient = function
        return function

    def torch_op(self, *args: Any, **kwargs: Any) -> Any:
        """Return the entry of `torch.ops` that stands for a call with these arguments, as `opcheck` needs."""
        values = self._bind(args, kwargs)
        library, positions = self._function.sort(values, _find_library)
        if library is None or library.name != "torch":
            raise TypeError("torch_op needs arguments with torch tensors among them.")
        return library.overload(self, values, positions).op

    @property
    def results(self) -> Any:
        """The measurements of `ops.tune`, as for `Tuned.results`."""
        if not hasattr(self._function.function, "results"):
            raise AttributeError(f"{self.__name__} is not tuned: put @ops.tune(...) under @ops.operator.")
        return self._function.function.results

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        try:
            bound = self.__signature__.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.__name__}{self.__signature__}: {error}") from None
        bound.apply_defaults()
        return list(bound.arguments.values())

    def _input_gradients(self, values: list[Any], positions: list[int], outputs: Any, gradients: Any) -> list[Any]:
        """Call the gradient, and check that it gives one of the right shape for each array input."""
        if self._gradient is None:
            raise RuntimeError(
                f"{self.__name__} has no gradient. Register one with @{self.__name__}.gradient, or keep its inputs "
                "out of the differentiation."
            )
        result = self._gradient(tuple(values), outputs, *gradients)
        results = list(result) if isinstance(result, tuple | list) else [result]
        names = [self._function.names[index] for index in positions]
        if len(results) != len(names):
            raise TypeError(
                f"The gradient of {self.__name__} must return one value for each array input ({', '.join(names)}), "
                f"but returned {len(results)}."
            )
        for name, index, gradient in zip(names, positions, results, strict=True):
            if gradient is not None and tuple(gradient.shape) != tuple(values[index].shape):
                raise ValueError(
                    f"The gradient of {self.__name__} has shape {tuple(gradient.shape)} for {name}, "
                    f"whose shape is {tuple(values[index].shape)}."
                )
        return results

    def __reduce__(self) -> str:
        return self.__qualname__  # By name, as a function pickles.

    def __repr__(self) -> str:
        return f"<Operator {self.__name__}{self.__signature__}>"


@overload
def operator(function: Callable[..., Any], /, *, mutates: Iterable[str] = ()) -> Operator: ...
@overload
def operator(*, mutates: Iterable[str] = ()) -> Callable[[Callable[..., Any]], Operator]: ...
def operator(function: Callable[..., Any] | None = None, /, *, mutates: Iterable[str] = ()) -> Any:
    """Make an operator for torch, JAX, CuPy and `DeviceArray` from a function of `op`, arrays and Python scalars.

    The function sees each array as an `Operand`. It makes its results with `op.empty` or `op.zeros`, fills them with
    `op.launch`, and returns one, a tuple or None. It may be called more than once for one call of the operator.

    Args:
        function: The function that is decorated.
        mutates: The names of the inputs that its kernels write. JAX's arrays cannot change, so there the function must
            return those inputs, and the caller gets new arrays.

    Example:
        >>> from cuda.core import ops
        >>> program = Program("__global__ void twice(const int* x, int* y) { y[threadIdx.x] = 2 * x[threadIdx.x]; }")
        >>> @ops.operator
        ... def twice(op, x):
        ...     y = op.empty(x.shape, x.dtype)
        ...     op.launch(program.kernel("twice"), x, y, grid=1, block=x.size)
        ...     return y
        >>> twice(device.to_device(np.arange(3, dtype="i4"), stream=stream)).to_numpy().tolist()
        [0, 2, 4]
    """
    return functools.partial(Operator, mutates=mutates) if function is None else Operator(function, mutates)


def _find_library(value: object) -> Library | None:
    """Return the library of an array. None is imported to find that out."""
    for (module, name), get_class in _LIBRARIES.items():
        if isinstance(value, getattr(sys.modules.get(module), name, ())):
            return _the_one(get_class())
    return None


@functools.cache
def _the_one(cls: type[Library]) -> Library:
    return cls()
