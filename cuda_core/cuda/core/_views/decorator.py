"""A decorator for functions that take arrays from any library."""

import functools
from collections.abc import Callable
from typing import Any

from cuda.core._views.view import StridedMemoryView


class ViewableArgument:
    """Stands for the array `obj` until the function knows on which stream it will use it."""

    __slots__ = ("has_dlpack", "obj")

    def __init__(self, obj: object) -> None:
        self.obj = obj
        self.has_dlpack = hasattr(obj, "__dlpack__") and hasattr(obj, "__dlpack_device__")
        if not (self.has_dlpack or hasattr(obj, "__cuda_array_interface__") or hasattr(obj, "__array_interface__")):
            raise BufferError(
                f"{type(obj).__name__} is not an array: it supports neither DLPack nor an array interface."
            )

    def view(self, stream_ptr: int | None = None) -> StridedMemoryView:
        """The array, as `StridedMemoryView.from_any_interface` gives it."""
        return StridedMemoryView.from_any_interface(self.obj, stream_ptr)


def args_viewable_as_strided_memory(arg_indices: tuple[int, ...]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorate a function so that the positional arguments at `arg_indices` arrive as stand-ins for arrays.

    A stand-in's `view(stream_ptr)` returns a `StridedMemoryView` that is ready for use on that stream, and its `obj`
    is the original argument.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            replaced = list(args)
            for index in arg_indices:
                if not -len(args) <= index < len(args):
                    raise IndexError(f"Argument {index} must be passed by position, but only {len(args)} were.")
                replaced[index] = ViewableArgument(args[index])
            return function(*replaced, **kwargs)

        return call

    return decorate
