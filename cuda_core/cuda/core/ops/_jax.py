"""Operators on JAX's arrays. Each call is traced into one custom call, which a native handler runs."""

from typing import TYPE_CHECKING, Any

import jax

from cuda.core._execution.device import Device
from cuda.core.ops import _recipes, _running
from cuda.core.ops._libraries import Library, one_device

if TYPE_CHECKING:
    from cuda.core.ops._operator import Operator

# By whether XLA may record the call in a command buffer, which makes it several times cheaper.
TARGETS = {False: "cuda_core_checked_operator", True: "cuda_core_operator"}
_PLATFORMS = ("gpu", "cuda")


class Jax(Library):
    name = "JAX"

    def __init__(self) -> None:
        for is_recordable, target in TARGETS.items():
            jax.ffi.register_ffi_target(target, _recipes.handler(is_recordable), platform="CUDA")

    def call(self, operator: "Operator", values: list[Any], positions: list[int], stream: Any) -> Any:
        if stream is not None:
            raise self.refuse_stream(operator)

        def with_arrays(arrays: tuple[Any, ...]) -> list[Any]:
            given = dict(zip(positions, arrays, strict=True))
            return [given.get(index, scalar) for index, scalar in enumerate(scalars)]

        def trace(*arrays: Any) -> Any:
            return self._trace(operator, with_arrays(arrays), positions)

        def forward(*arrays: Any) -> Any:
            outputs = call(*arrays)
            return outputs, (arrays, outputs)

        def backward(saved: Any, gradients: Any) -> tuple[Any, ...]:
            gradients = gradients if isinstance(gradients, tuple) else (gradients,)
            found = operator._input_gradients(with_arrays(saved[0]), positions, saved[1], gradients)
            # As torch does, take a gradient that was summed in a wider type.
            return tuple(_like(gradient, array) for gradient, array in zip(found, saved[0], strict=True))

        scalars = [None if index in positions else value for index, value in enumerate(values)]
        call = jax.custom_vjp(trace)
        call.defvjp(forward, backward)
        with Device(self._device(operator, values, positions)):
            return call(*(values[index] for index in positions))

    def _device(self, operator: "Operator", values: list[Any], positions: list[int]) -> int | None:
        """Return the device of the arrays that are not traced. Traced ones are taken to be on the current device."""
        concrete = [index for index in positions if not isinstance(values[index], jax.core.Tracer)]
        if len(concrete) < len(positions):
            return None
        devices = one_device(operator, [sorted(values[index].devices(), key=str) for index in concrete], concrete)
        if devices[0].platform not in _PLATFORMS:
            raise ValueError(f"{operator.__name__} runs on a GPU, but its arrays are on {devices[0]}.")
        return int(devices[0].local_hardware_id or 0)

    def _trace(self, operator: "Operator", values: list[Any], positions: list[int]) -> Any:
        op, result = operator._function.record(self, values, positions)
        returned = () if result is None else result if isinstance(result, tuple) else (result,)
        mutated = [array for array in op._inputs if array._is_writable]
        outputs = [*mutated, *op._made]
        for array in outputs:
            if array._name and array not in returned:
                raise TypeError(
                    f"{operator.__name__} mutates {array._name}, but JAX's arrays cannot change. Let the function "
                    f"return {array._name}, and use the result."
                )
            if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
                raise TypeError(f"{operator.__name__} makes a {array.dtype} array, which needs jax_enable_x64.")
        if not returned:
            return result
        buffers = {array: number for number, array in enumerate([*op._inputs, *outputs])}
        digest = _recipes.register(operator.__name__, op.steps, buffers, len(op._inputs) + len(outputs))
        arrays = jax.ffi.ffi_call(
            TARGETS[not any(_running.checks_bounds(step[1]) for step in op.steps if isinstance(step, tuple))],
            [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in outputs],
            input_output_aliases={array._index: number for number, array in enumerate(mutated)},
            vmap_method="sequential",
        )(*(values[index] for index in positions), recipe=digest)
        found = tuple(arrays[outputs.index(array)] for array in returned)
        return found if isinstance(result, tuple) else found[0]


def _like(gradient: Any, array: Any) -> Any:
    is_real = gradient is not None and jax.numpy.issubdtype(array.dtype, jax.numpy.inexact)
    return gradient.astype(array.dtype) if is_real else None
