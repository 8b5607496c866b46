"""The arguments of batched operations."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any


def batch_of(items: Sequence[Any], what: str) -> list[Any]:
    if not isinstance(items, Sequence):
        raise TypeError(f"{what} must be a sequence of buffers, such as a list, not {type(items).__name__}")
    if not items:
        raise ValueError(f"{what} is empty, but a batch needs at least one buffer.")
    return list(items)


def one_for_each(values: Any, batch: list[Any], what: str) -> list[Any]:
    """A value for each item of `batch`, from a sequence of them or from one for all."""
    if isinstance(values, dict | str) or not isinstance(values, Iterable):
        return [values] * len(batch)
    each = list(values)
    if len(each) != len(batch):
        raise ValueError(f"{what} has {len(each)} items, but the batch has {len(batch)} buffers.")
    return each
