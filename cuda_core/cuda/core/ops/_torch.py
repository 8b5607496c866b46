"""Operators on torch tensors.

A plain eager call launches at once. Whatever torch has to see, for a gradient, a trace or a mode, goes through an entry
of `torch.ops.cuda_core`, which is registered when a call first needs it.
"""

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.autograd import forward_ad

from cuda.core._arrays.dtypes import as_dtype
from cuda.core.ops import _running
from cuda.core.ops._libraries import Conversions, EagerLibrary, one_device

if TYPE_CHECKING:
    from cuda.core.ops._operator import Operator

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_SCHEMA_TYPES = {
    **dict.fromkeys((int, torch.SymInt), "SymInt"),
    **dict.fromkeys((float, torch.SymFloat), "float"),
    **dict.fromkeys((bool, torch.SymBool), "bool"),
    complex: "complex",
    str: "str",
    type(None): "Tensor?",
}
# Each says whether something is watching the dispatcher. If torch drops one, every call takes the dispatcher.
_has_modes, _has_transforms, _is_tracing = (
    getattr(torch._C, name, lambda: True)
    for name in ("_len_torch_dispatch_stack", "_are_functorch_transforms_active", "_is_tracing")
)

Place = tuple[bool, int]  # Whether a result is a mutated input, and its position among the inputs or the op's results.


class Overload(NamedTuple):
    """An entry of `torch.ops`. That cannot return an input or one tensor twice, so `places` restores the result."""

    op: Any
    places: tuple[Place, ...] | Place | None

    def result(self, values: Sequence[Any], made: Any) -> Any:
        sources = (made if isinstance(made, tuple | list) else (made,)), values
        match self.places:
            case None:
                return None
            case (bool(is_input), int(index)):
                return sources[is_input][index]
        return tuple(sources[is_input][index] for is_input, index in self.places)


class Torch(EagerLibrary):
    name = "torch"
    dtypes = Conversions(lambda dtype: as_dtype(str(dtype).removeprefix("torch.")))
    is_dense = staticmethod(torch.Tensor.is_contiguous)
    address_of = staticmethod(torch.Tensor.data_ptr)
    has_graph_pools = True

    def __init__(self) -> None:
        self.empty_like = torch.empty_like
        self._torch_dtypes = Conversions(_torch_dtype)
        self._overloads: dict[tuple[Any, ...], Overload] = {}
        self._registrations: list[Any] = []
        self._lock = threading.Lock()

    def call(self, operator: "Operator", values: list[Any], positions: list[int], stream: Any) -> Any:
        if stream is not None:
            raise self.refuse_stream(operator)
        if not (_has_modes() or _has_transforms() or _is_tracing() or forward_ad._current_level >= 0):
            records = torch.is_grad_enabled()
            for index in positions:
                if type(tensor := values[index]) not in _PLAIN_TENSORS or (records and tensor.requires_grad):
                    break
            else:
                result = operator._function.run_plainly(self, values, positions) if tensor.is_cuda else NotImplemented
                if result is not NotImplemented:
                    return result
        self._check(operator, values, positions)
        overload = self.overload(operator, values, positions)
        return overload.result(values, overload.op(*values))

    def allocate(self, like: Any, shape: tuple[int, ...], dtype: Any, is_zeroed: bool, stream: Any) -> Any:
        return (like.new_zeros if is_zeroed else like.new_empty)(shape, dtype=self._torch_dtypes[dtype])

    def copy(self, target: Any, source: Any, stream: Any) -> None:
        target.detach().copy_(source.detach())

    def _check(self, operator: "Operator", values: list[Any], positions: list[int]) -> None:
        name, tensors = operator.__name__, [values[index] for index in positions]
        if (device := one_device(operator, [tensor.device for tensor in tensors], positions)).type == "cpu":
            raise ValueError(f"{name} runs on a GPU, but its tensors are on the {device}. Move them with .cuda().")
        if operator._function.mutates and torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
            raise RuntimeError(f"{name} mutates an input, so it has no gradient. Call it under torch.no_grad().")
        if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(each).tangent is not None for each in tensors):
            raise RuntimeError(f"{name} has no forward-mode derivative. Use reverse mode, with @{name}.gradient.")

    def overload(self, operator: "Operator", values: list[Any], positions: list[int]) -> Overload:
        """Return the entry for these types of argument, and for the number of results that they lead to."""
        result = operator._function.follow_shapes(self, values, positions)
        arrays = () if result is None else result if isinstance(result, tuple) else (result,)
        made = list(dict.fromkeys(array for array in arrays if array._name is None))
        each = tuple((True, positions[one._index]) if one._name else (False, made.index(one)) for one in arrays)
        places = None if result is None else each if isinstance(result, tuple) else each[0]
        types = tuple("Tensor" if index in positions else _SCHEMA_TYPES[type(v)] for index, v in enumerate(values))
        key = operator._key, types, places
        with self._lock:
            if key not in self._overloads:
                count = sum(known[0] == operator._key for known in self._overloads)
                name = f"{operator._key}_{count}" if count else operator._key
                self._overloads[key] = self._register(operator, name, types, each, places)
            return self._overloads[key]

    def _register(
        self, operator: "Operator", name: str, types: tuple[str, ...], each: tuple[Place, ...], places: Any
    ) -> Overload:
        function, positions = operator._function, [index for index, kind in enumerate(types) if kind == "Tensor"]
        kept = [each.index(place) for place in dict.fromkeys(each) if not place[0]]

        def made_of(result: Any) -> Any:
            made = tuple((result if isinstance(result, tuple) else (result,))[index] for index in kept)
            return made[0] if len(made) == 1 else made or None

        def run(*values: Any) -> Any:
            first = values[positions[0]]
            device = first.get_device()
            return made_of(self.run(operator, values, positions, _running.current_stream(first, device), device))

        def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            ctx.values = [None if index in positions else value for index, value in enumerate(inputs)]
            ctx.save_for_backward(*(inputs[index] for index in positions), *(output if len(kept) > 1 else [output]))

        def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
            values, saved = list(ctx.values), ctx.saved_tensors
            for index, tensor in zip(positions, saved, strict=False):
                values[index] = tensor
            # torch has summed the gradients of a tensor that is returned twice, so its other places get zeros.
            spread = [gradients[at] if n in kept else torch.zeros_like(gradients[at]) for n, (_, at) in enumerate(each)]
            outputs = overload.result(values, saved[len(positions) :])
            found = dict(zip(positions, operator._input_gradients(values, positions, outputs, spread), strict=True))
            return tuple(found.get(index) for index in range(len(values)))

        parameters = [
            f"Tensor(a{index}!) a{index}" if kind == "Tensor" and each_name in function.mutates else f"{kind} a{index}"
            for index, (kind, each_name) in enumerate(zip(types, function.names, strict=True))
        ]
        returns = "Tensor" if len(kept) == 1 else f"({', '.join(['Tensor'] * len(kept))})"
        # torch undoes a library's registrations when it is dropped, so a failure leaves none behind.
        library = torch.library.Library("cuda_core", "FRAGMENT")
        library.define(f"{name}({', '.join(parameters)}) -> {returns}", tags=[torch.Tag.pt2_compliant_tag])
        library.impl(name, run, "CUDA")
        op = getattr(torch.ops.cuda_core, name).default
        torch.library.register_fake(
            op, lambda *values: made_of(function.run(self, values, positions, None)), lib=library
        )
        if kept and not any("!" in parameter for parameter in parameters):
            torch.library.register_autograd(op, backward, setup_context=save, lib=library)
        self._registrations.append(library)
        overload = Overload(op, places)
        return overload


def _torch_dtype(dtype: Any) -> Any:
    if not isinstance(found := getattr(torch, dtype.name, None), torch.dtype) or not dtype.isnative:
        raise TypeError(f"torch has no dtype {dtype}.")
    return found
