"""The kernels that a `Program` has made on demand."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

from cuda.core._code.kernel import Kernel
from cuda.core._code.kernel_table import KernelTable
from cuda.core._code.object_code import ObjectCode
from cuda.core._compiler import frontend, template_arguments
from cuda.core._compiler.backends.backend import Backend
from cuda.core._support.values import as_list

Arguments = tuple[Any, ...]
_Result = TypeVar("_Result")

# While `compile_together` runs: the code or the error of each request that it has met, by the request's text.
_gathered: ContextVar[dict[str, ObjectCode | Exception] | None] = ContextVar("gathered", default=None)


class Instances:
    def __init__(self) -> None:
        self.table = KernelTable()
        # By architecture and name expression. The kernels that are no templates share the code under "".
        self._codes: dict[tuple[str, str], ObjectCode] = {}

    def make(self, backend: Backend, name: str, variants: Iterable[Any]) -> list[Kernel | Exception]:
        """Return the kernel for each variant, or else the error of its compile."""
        if not isinstance(name, str):
            raise TypeError(f"A kernel's name must be a str, not {type(name).__name__}.")
        if isinstance(variants, str | bytes | dict) or not isinstance(variants, Iterable):
            raise TypeError(f"variants must be a list of tuples of template arguments, not {type(variants).__name__}.")
        wanted = [tuple(each) if isinstance(each, tuple | list) else (each,) for each in variants]
        return self.make_each(backend, [(name, arguments) for arguments in wanted])

    def make_each(self, backend: Backend, wanted: Sequence[tuple[str, Arguments]]) -> list[Kernel | Exception]:
        texts = [template_arguments.expression(*each) for each in wanted]
        if backend.code_type != "c++" and any(arguments for _, arguments in wanted):
            raise TypeError(f"Only C++ has templates, and this program is {backend.code_type}.")
        backend = backend.for_current_device()
        keys = [(str(backend.options.arch), text if _is_instance(text) else "") for text in texts]
        missing = [key for key in dict.fromkeys(keys) if key not in self._codes]
        made = dict(zip(missing, _compile([_request(backend, text) for _, text in missing]), strict=True))
        results: list[Kernel | Exception] = []
        for (name, arguments), text, key in zip(wanted, texts, keys, strict=True):
            code = made[key] if key in made else self._codes[key]
            if isinstance(code, Exception):
                results.append(code)
            else:
                kernel = self.table.find(name, arguments) or self._codes.setdefault(key, code).get_kernel(text)
                results.append(self.table.find(name, arguments) or self.table.add(name, arguments, kernel))
        return results


def _is_instance(text: str) -> bool:
    """Whether the compiler must be asked for it. A list of parameters, as in "f(A<int>)", only chooses an overload."""
    return "<" in text.partition("(")[0]


def _request(backend: Backend, instance: str) -> frontend.Request:
    if headers := template_arguments.headers_for(instance, backend.code) if instance else ():
        options = dataclasses.replace(backend.options, pre_include=[*as_list(backend.options.pre_include), *headers])
        backend = type(backend)(backend.code, options)
    return backend, [instance] if instance else []


class _NotYetCompiled(BaseException):
    """Ends a call at the first kernel that it lacks. Its argument holds the requests, by their text."""


def compile_together(calls: Sequence[Callable[[], _Result]]) -> list[_Result | Exception]:
    """Return each call's result or error, compiling side by side the kernels that they ask `Program.kernel` for.

    A call is stopped at a kernel that it lacks, and made again once that is compiled, so it must have no effects.
    """
    results: dict[int, _Result | Exception] = {}
    codes: dict[str, ObjectCode | Exception] = {}
    token = _gathered.set(codes)
    try:
        while len(results) < len(calls):
            requests: dict[str, frontend.Request] = {}
            for index, call in enumerate(calls):
                try:
                    if index not in results:
                        results[index] = call()
                except _NotYetCompiled as stop:
                    requests |= stop.args[0]
                except Exception as error:
                    results[index] = error
            codes |= zip(requests, _compile_now(list(requests.values())), strict=True)
        return [results[index] for index in range(len(calls))]
    finally:
        _gathered.reset(token)
        results.clear()  # An error's traceback holds this frame, and the cycle would keep the caller alive.


def _compile(requests: Sequence[frontend.Request]) -> list[ObjectCode | Exception]:
    if (codes := _gathered.get()) is None:
        return _compile_now(requests)
    texts = [repr((frontend.portable(backend), backend.options.arch, names)) for backend, names in requests]
    if missing := {text: request for text, request in zip(texts, requests, strict=True) if text not in codes}:
        raise _NotYetCompiled(missing)
    return [codes[text] for text in texts]


def _compile_now(requests: Sequence[frontend.Request]) -> list[ObjectCode | Exception]:
    if len(requests) < 2:
        return list(map(frontend.code_or_error, requests))
    from cuda.core._compiler.workers import compile_side_by_side

    return compile_side_by_side(requests)
