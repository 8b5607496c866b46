"""Running a tuner's candidates so that the caller's data is as it was afterwards."""

import abc
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy

from cuda.core._arrays.dtypes import as_dtype
from cuda.core._code.kernel import Kernel
from cuda.core._execution.batch import Batch
from cuda.core._execution.device import Device
from cuda.core._launch.launch import Observer, launch
from cuda.core._memory.buffer import Buffer
from cuda.core._views import driver_copies, transfer
from cuda.core._views.view import StridedMemoryView
from cuda.core.ops import _running
from cuda.core.ops._op import Op, Operand
from cuda.core.utils._benchmark import time_calls

Choice = dict[str, Any]
Outcome = dict[str, Any]  # A NumPy array for each result, by the words that name it.


class Trials(abc.ABC):
    """One call of a tuned function, to be made with each candidate."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], stream: Any):
        self.function, self.args, self.kwargs, self.stream = function, args, kwargs, stream
        self.device = stream.device

    @abc.abstractmethod
    def kernels(self, choice: Choice) -> list[Kernel]:
        """Return the kernels that a candidate would launch, without launching them."""

    @abc.abstractmethod
    def running(
        self, choice: Choice
    ) -> contextlib.AbstractContextManager[tuple[Outcome, Callable[[int], list[float]]]]:
        """Run a candidate. Gives its results, and a function that times so many more runs in milliseconds."""

    def _timer(self, run: Callable[[], object], reset: Callable[[], object]) -> Callable[[int], list[float]]:
        return lambda repeat: list(time_calls(run, self.stream, 1, repeat, True, reset).times)

    def _copy(self, target: Any, source: Any) -> Any:
        return transfer.copy(target, source, self.stream, None, False, b"Tuning")


class OperatorTrials(Trials):
    """The candidates run on scratch arrays, on a stream of their own, with the inputs' values if they have any."""

    def __init__(self, function: Callable[..., Any], op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__(function, args, kwargs, Device().create_stream())
        self._op, self._inputs = op, dict[Operand, Any]()

    def kernels(self, choice: Choice) -> list[Kernel]:
        recording, _ = _running.record_again(self._op, self.function, self.args, self.kwargs | choice)
        return [step[1] for step in recording.steps if isinstance(step, tuple)]

    @contextlib.contextmanager
    def running(self, choice: Choice) -> Iterator[tuple[Outcome, Callable[[int], list[float]]]]:
        recording, result = _running.record_again(self._op, self.function, self.args, self.kwargs | choice)
        given = [*self._op._inputs, *self._op._made]
        arrays = {each: self._input(each) for each in given if not each._is_writable}
        written = [each for each in [*recording._inputs, *recording._made] if each._is_writable]
        arrays |= {each: self.device.empty(each.shape, each.dtype, stream=self.stream) for each in written}

        def reset() -> None:
            for each in written:
                if each in given:
                    self._copy(arrays[each], self._input(each))

        def run() -> None:
            for step in recording.steps:
                if isinstance(step, tuple):
                    config, kernel, values = step
                    launch(self.stream, config, kernel, *(arrays[v] if type(v) is Operand else v for v in values))
                else:
                    driver_copies.memset(arrays[step], b"\0", self.stream)

        for each in written:  # An element that a candidate leaves out is then NaN.
            driver_copies.memset(arrays[each], b"\xff", self.stream)
        reset()
        run()
        returned = result if isinstance(result, tuple | list) else [result]
        named = {f"result {n}": each for n, each in enumerate(returned, 1) if type(each) is Operand}
        named |= {each._name: each for each in written if each._name}
        self.stream.sync()
        yield {name: arrays[each].to_numpy(stream=self.stream) for name, each in named.items()}, self._timer(run, reset)

    def _input(self, operand: Operand) -> Any:
        if operand not in self._inputs:
            caller = getattr(self._op, "stream", None)
            if caller is not None and not _running.is_capturing(caller):
                self.stream.wait(caller)
                self._inputs[operand] = self._copy(self.device, operand._value)
            else:
                self._inputs[operand] = self.device.to_device(_made_up(operand, self._op), stream=self.stream)
        return self._inputs[operand]


def _made_up(operand: Operand, op: Op) -> Any:
    """Values for an array that is traced or captured. Beside floats, integers are likely to be indices."""
    some = numpy.random.default_rng(operand._index).uniform(0.5, 1.5, 65_537)
    is_index = not is_inexact(operand.dtype) and any(is_inexact(each.dtype) for each in op._inputs)
    if is_index or operand.dtype.names:
        return numpy.zeros(operand.shape, operand.dtype)
    return numpy.resize((some if is_inexact(operand.dtype) else some > 1).astype(operand.dtype), operand.shape)


def is_inexact(dtype: Any) -> bool:
    return dtype.kind == "c" or (dtype.names is None and "float" in dtype.name)


class StreamTrials(Trials):
    """The candidates run on the caller's own arrays and stream, and what they write is put back."""

    def kernels(self, choice: Choice) -> list[Kernel]:
        with self._watching(is_dry=True) as watcher:
            self.function(watcher, *self.args, **self.kwargs, **choice)
        return watcher.kernels

    @contextlib.contextmanager
    def running(self, choice: Choice) -> Iterator[tuple[Outcome, Callable[[int], list[float]]]]:
        with self._watching(is_dry=False) as watcher:

            def run() -> Any:
                return self.function(watcher, *self.args, **self.kwargs, **choice)

            result = run()
            self.stream.sync()
            named = {f"argument {name}": value for name, value in self._arrays().items() if watcher.overlaps(value)}
            returned = result if isinstance(result, tuple | list) else [result]
            named |= {f"result {n}": value for n, value in enumerate(returned, 1) if _is_array(value)}
            outcome = {name: watcher.view_of(value).to_numpy(stream=self.stream) for name, value in named.items()}
            watcher.saves = False  # What else a later run writes is its own temporary.
            yield outcome, self._timer(run, watcher.restore)

    def _arrays(self) -> dict[Any, Any]:
        return {name: value for name, value in [*enumerate(self.args, 2), *self.kwargs.items()] if _is_array(value)}

    @contextlib.contextmanager
    def _watching(self, is_dry: bool) -> Iterator["_Watcher"]:
        watcher = _Watcher(self, is_dry)
        try:
            yield watcher
        finally:
            watcher.restore()


class CannotMeasure(BaseException):
    """No candidate's fault, so the search does not catch it."""


class NoTrials(StreamTrials):
    """For a stream that is capturing, where only stored measurements can be used."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__(function, args, kwargs, Device().create_stream())

    def running(self, choice: Choice) -> Any:
        raise CannotMeasure

    def _arrays(self) -> dict[Any, Any]:
        raise CannotMeasure


def trials_for(function: Callable[..., Any], first: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Trials:
    """`first` is the function's first argument: an operator's `op`, a stream or a batch."""
    if isinstance(first, Op):
        return OperatorTrials(function, first, args, kwargs)
    if isinstance(first, Batch) or _running.is_capturing(first):
        return NoTrials(function, args, kwargs)
    return StreamTrials(function, args, kwargs, Device().create_stream(first))


def _is_array(value: object) -> bool:
    on_device = hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")
    return on_device and not isinstance(value, numpy.generic)


class _Watcher(Observer):
    """Stands for the stream in a trial, and saves whatever is about to be written."""

    def __init__(self, trials: StreamTrials, is_dry: bool) -> None:
        self._trials, self._is_dry = trials, is_dry
        self._saved: dict[tuple[Any, ...], tuple[Any, Any]] = {}
        self._pointees: dict[int, str] = {}  # By a Buffer's address, the dtype that a kernel takes it for.
        self.kernels: list[Kernel] = []
        self.saves = True

    def _launch(self, config: Any, kernel: Kernel, values: tuple[Any, ...]) -> None:
        if not isinstance(kernel, Kernel):
            return launch(self._trials.stream, config, kernel, *values)  # This raises.
        self.kernels.append(kernel)
        if self._is_dry:
            return None
        signature = kernel.signature
        for index, value in enumerate(values[: kernel.num_arguments] if self.saves else ()):
            parameter = signature.parameters[index] if signature else None
            is_read_only = signature and parameter and parameter.is_const and not signature.is_partial
            if _is_array(value) and not is_read_only:
                if isinstance(value, Buffer) and parameter and parameter.pointee:
                    self._pointees[int(value.handle)] = parameter.pointee
                self._save(value)
            elif value is not None and parameter and not parameter.is_const:
                raise TypeError(
                    f"{signature}: argument {index + 1} is a bare address that the kernel may write, so the tuner "
                    "could not put its contents back. Pass the array or the Buffer."
                )
        return launch(self._trials.stream, config, kernel, *values)

    def __cuda_stream__(self) -> tuple[int, int]:
        return self._for_any_use().__cuda_stream__()  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        is_harmless = name.startswith("_") or name in ("device", "context", "device_index")
        return getattr(self._trials.stream if is_harmless else self._for_any_use(), name)

    def _for_any_use(self) -> Any:
        """A copy, a fill or a batch is out of our sight, and might write any argument."""
        for value in self._trials._arrays().values() if self.saves else ():
            self._save(value)
        return self._trials.stream

    def view_of(self, value: Any) -> Any:
        if not isinstance(value, Buffer):
            return StridedMemoryView.from_any_interface(value, self._trials.stream)
        dtype = as_dtype(self._pointees.get(int(value.handle), "uint8"))
        return StridedMemoryView.from_buffer(value, (value.size // dtype.itemsize,), dtype=dtype)

    def _save(self, value: Any) -> None:
        view = self.view_of(value)
        if (key := (view.ptr, view.shape, view.strides, view._layout.itemsize)) in self._saved or view.readonly:
            return
        if 0 in (view.strides or ()):  # A copy cannot write one element twice.
            view = view[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in view.strides)]
        self._saved[key] = view, self._trials._copy(self._trials.device, view)

    def overlaps(self, value: Any) -> bool:
        start, end = driver_copies.span(self.view_of(value))
        return any(low < end and start < high for low, high in (driver_copies.span(v) for v, _ in self._saved.values()))

    def restore(self) -> None:
        for view, saved in reversed(self._saved.values()):  # A later one may have been saved after it was changed.
            self._trials._copy(view, saved)


# For floats of each size in bytes, how far two right results may differ, as a fraction of their magnitude.
_TOLERANCES = {1: 0.3, 2: 0.03, 4: 1e-3, 8: 1e-8}


def difference(expected: Outcome, found: Outcome) -> str | None:
    """Say where a candidate's results differ from the first one's, if they do by more than rounding."""
    for name in {**expected, **found}:
        first, second = expected.get(name), found.get(name)
        if first is None or second is None:
            return f"only one of them writes {name}"
        if (first.shape, first.dtype) != (second.shape, second.dtype):
            return f"{name} has another shape or dtype"
        if count := _count_differences(first.ravel(), second.ravel()):
            return f"{count} of the {first.size} elements of {name} differ"
    return None


def _count_differences(first: Any, second: Any) -> int:
    if first.dtype.names:
        return max(_count_differences(first[name].ravel(), second[name].ravel()) for name in first.dtype.names)
    if not is_inexact(first.dtype):
        return int(numpy.count_nonzero(first != second))
    tolerance = _TOLERANCES[first.dtype.itemsize // (2 if first.dtype.kind == "c" else 1)]
    bits, wide = f"u{min(first.dtype.itemsize, 8)}", first.dtype if first.dtype.itemsize >= 4 else numpy.float32
    unequal = numpy.flatnonzero(first.view(bits) != second.view(bits)) // max(first.dtype.itemsize // 8, 1)
    # A sum that cancels keeps the rounding error of its terms, which a typical element stands for.
    sample = numpy.abs(first[:: first.size // 4096 + 1].astype(wide))
    typical = numpy.median(sizes) if (sizes := sample[numpy.isfinite(sample) & (sample > 0)]).size else 0
    first, second = first[unequal].astype(wide), second[unequal].astype(wide)
    return int(numpy.count_nonzero(~numpy.isclose(second, first, tolerance, tolerance * typical, equal_nan=True)))
