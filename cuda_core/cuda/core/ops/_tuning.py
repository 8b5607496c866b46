"""`@ops.tune`."""

from __future__ import annotations

import ast
import functools
import hashlib
import inspect
import itertools
import marshal
import math
import textwrap
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from cuda.core._driver.errors import NVRTCError, detached
from cuda.core._support.lazy import LazyModule
from cuda.core.ops import _running
from cuda.core.ops._op import Op
from cuda.core.ops._results import Results

_search = LazyModule("cuda.core.ops._search")
_trials = LazyModule("cuda.core.ops._trials")

MAX_CANDIDATES = 100_000
Choice = dict[str, Any]


class Tuned:
    """A function whose keyword-only parameters are chosen by measuring. `tune` makes one."""

    __module__ = "cuda.core.ops"
    __name__: str
    __qualname__: str

    def __init__(
        self,
        function: Callable[..., Any],
        space: dict[str, Iterable[Any]],
        key: Callable[..., Hashable] | None = None,
        where: Callable[..., bool] | None = None,
        search: float = 60.0,
    ) -> None:
        if not inspect.isfunction(function):
            raise TypeError(f"ops.tune goes on a function, under @ops.operator, not on a {type(function).__name__}.")
        parameters = inspect.signature(function).parameters
        for name in space:
            if name not in parameters or parameters[name].kind != inspect.Parameter.KEYWORD_ONLY:
                raise TypeError(f"{function.__name__} needs a keyword-only parameter {name}: write `*, {name}`.")
        if not isinstance(search, int | float) or not search > 0:
            raise ValueError(f"search must be a positive number of seconds, not {search!r}.")
        functools.update_wrapper(self, function, updated=())
        self.__signature__ = inspect.Signature([each for name, each in parameters.items() if name not in space])
        self._function, self._budget = function, float(search)
        arguments = list(self.__signature__.parameters)[1:]
        self._key = key and _by_name(key, arguments, "key")
        self._candidates = _combinations(space)
        self._where = where and _by_name(where, [*space, *arguments], "where")
        if where and self._where and set(inspect.signature(where).parameters) <= set(space):
            self._candidates, self._where = list(filter(self._where, self._candidates)), None
        if not self._candidates:
            raise ValueError(f"where leaves {function.__name__} no candidate.")
        self._rankings: dict[Hashable, list[Choice]] = {}  # For each key, the candidates that work, fastest first.
        self._results = Results()
        self._lock = threading.RLock()

    @property
    def results(self) -> Results:
        """The measurements for each key that has been met. They print as a table, plot, and can be saved and loaded."""
        return self._results

    def __call__(self, first: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(first, Op) and _running.only_follows_shapes(first):
            return self._follow_shapes(first, args, kwargs)
        if self._key is None:
            key = _running.default_key((*args, *map(kwargs.get, sorted(kwargs))) if kwargs else args)
        else:
            key = *_running.default_key(()), self._key(self._named(args, kwargs))
        ranking = self._rankings.get(key)
        if ranking and self._where:
            ranking = [*itertools.islice(self._passing(ranking, args, kwargs), 1)]
        choice = ranking[0] if ranking else self._choose(key, first, args, kwargs)
        return self._function(first, *args, **kwargs, **choice)

    def _follow_shapes(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Any candidate that compiles gives the shapes of the results."""
        errors = []
        for choice in self._allowed(self._candidates, args, kwargs):
            try:
                return self._function(op, *args, **kwargs, **choice)
            except NVRTCError as error:
                errors.append(detached(error))
        raise detached(errors[0])

    @functools.cached_property
    def _code(self) -> list[str]:
        return _code_of(self._function, set())

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        bound = self.__signature__.bind(None, *args, **kwargs)
        bound.apply_defaults()
        return bound.arguments

    def _passing(self, choices: list[Choice], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterable[Choice]:
        named, where = self._named(args, kwargs), self._where
        return (choice for choice in choices if not where or where(named | choice))

    def _allowed(self, choices: list[Choice], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Choice]:
        if not (allowed := list(self._passing(choices, args, kwargs))):
            raise ValueError(f"where leaves {self.__name__} no candidate for these arguments.")
        return allowed

    def _choose(self, key: tuple[Any, ...], first: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Choice:
        candidates = self._allowed(self._candidates, args, kwargs)
        label = " ".join(map(str, key[1:]))
        with self._lock:
            if ranking := list(self._passing(self._rankings.get(key, []), args, kwargs)):  # Another thread has tuned.
                return ranking[0]
            try:
                ranking = _running.beside_any_capture(
                    lambda: self._tune(label, candidates, _trials.trials_for(self._function, first, args, kwargs))
                )
            except _trials.CannotMeasure:
                advice = "and cannot be in a capture or a batch. Call it once before."
                warnings.warn(f"{self.__name__} is not tuned for {label}, {advice}", RuntimeWarning, stacklevel=3)
                return candidates[0]
            self._rankings[key] = [*self._rankings.get(key, []), *ranking]
            return dict(ranking[0])

    def _tune(self, label: str, candidates: list[Choice], trials: Any) -> list[Choice]:
        text = repr((trials.device.name, self.__name__, self._code, label))
        name = hashlib.sha256(text.encode()).hexdigest()[:32]
        search = _search.Search(self.__name__, trials, candidates, self._results._read(name), self._budget)
        search.run()
        self._results._write(name, search.entry(), search.has_measured)
        rows = self._results._rows[f"{trials.device.name} {label}"] = search.measurements(label)
        return [row.candidate for row in rows if row.milliseconds is not None]

    def __reduce__(self) -> str:
        return self.__qualname__  # By name, as a function pickles.

    def __repr__(self) -> str:
        return f"<Tuned {self.__name__}{self.__signature__} of {len(self._candidates)} candidates>"


def tune(
    *,
    key: Callable[..., Hashable] | None = None,
    where: Callable[..., bool] | None = None,
    search: float = 60.0,
    **space: Iterable[Any],
) -> Callable[[Callable[..., Any]], Tuned]:
    """Choose a function's keyword-only parameters by measuring each combination, once for each key.

    It goes under `@ops.operator`, or on a function whose first argument is a stream and which calls `launch`. The
    caller sees exactly one run. The first candidate is the reference: one whose results differ is rejected.

    Args:
        key: Returns what the best choice depends on. Its parameters name some of the function's. By default that is
            each array's dtype and its extents rounded up to powers of two, and each argument that is a bool or a str.
        where: Returns False for a combination to leave out. Its parameters name tuned ones, or the function's others.
        search: The seconds after which no more candidates are tried for one key.
        space: The values for each parameter, as in `BLOCK=[64, 128]`.

    Example:
        >>> from cuda.core import ops
        >>> program = Program("__global__ void clear(int* x) { x[blockIdx.x * blockDim.x + threadIdx.x] = 0; }")
        >>> @ops.tune(BLOCK=[32, 256])
        ... def clear(stream, x, *, BLOCK):
        ...     launch(stream, LaunchConfig.for_elements(x.size, BLOCK), program.kernel("clear"), x)
        >>> clear(stream, device.empty(1 << 20, "i4", stream=stream))
        >>> clear.results[0].candidate
        {'BLOCK': 256}
    """
    return lambda function: Tuned(function, space, key, where, search)


def _combinations(space: dict[str, Iterable[Any]]) -> list[Choice]:
    if not space:
        raise TypeError("ops.tune needs a parameter and its values, as in BLOCK=[64, 128].")
    lists = []
    for name, values in space.items():
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise TypeError(f"{name} must be a list of the values to try, not {values!r}.")
        lists.append(list({repr(value): value for value in itertools.islice(values, MAX_CANDIDATES + 1)}.values()))
    if not 0 < (count := math.prod(map(len, lists))) <= MAX_CANDIDATES:
        raise ValueError(f"There must be from 1 to {MAX_CANDIDATES:,} combinations, not {count:,}.")
    return [dict(zip(space, values, strict=True)) for values in itertools.product(*lists)]


def _by_name(function: Callable[..., Any], names: list[str], role: str) -> Callable[[dict[str, Any]], Any]:
    """Return a function of a dict, which calls `function` with the entries that its parameters name."""
    if not callable(function):
        raise TypeError(f"{role} must be a function, not {function!r}.")
    wanted = list(inspect.signature(function).parameters)
    if unknown := [name for name in wanted if name not in names]:
        raise TypeError(f"{role} has a parameter {unknown[0]}, but can only name {', '.join(names)}.")
    return lambda values: function(**{name: values[name] for name in wanted})


def _code_of(function: Any, seen: set[Any]) -> list[str]:
    """A function's code, with that of the helpers in its module that it names, and the constants that they name."""
    seen.add(function)
    found = [_body(function)]
    try:
        named = inspect.getclosurevars(function)
    except ValueError:  # It names a variable that has no value yet.
        return found
    for name, value in sorted({**named.globals, **named.nonlocals}.items()):
        if inspect.isfunction(value) and value.__module__ == function.__module__ and value not in seen:
            found += _code_of(value, seen)
        elif isinstance(value, int | float):
            found.append(f"{name} = {value}")
    return found


def _body(function: Any) -> str:
    """The function's code, without its decorators, which list the candidates, and without its comments."""
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
        return "\n".join(map(ast.unparse, definition.body))  # type: ignore[attr-defined]
    except (OSError, SyntaxError, AttributeError, ValueError):
        code = function.__code__
        return marshal.dumps(
            (code.co_code, code.co_names, [c for c in code.co_consts if not inspect.iscode(c)]), 2
        ).hex()
