"""A decorator for functions that take arrays from any library."""

import functools
from collections.abc import Callable
from typing import Any

from cuda.core._views.view import with_stand_ins


def args_viewable_as_strided_memory(arg_indices: tuple[int, ...]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorate a function so that the positional arguments at `arg_indices` arrive as stand-ins for arrays.

    A stand-in's `view(stream_ptr)` returns a `StridedMemoryView` that is ready for use on that stream, and its `obj`
    is the original argument.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            return function(*with_stand_ins(args, arg_indices), **kwargs)

        return call

    return decorate
