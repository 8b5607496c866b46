# cython: binding=True
"""`copy_batch`, and the arguments that all batched operations share."""

from libcpp.vector cimport vector

from cuda.core._execution.stream cimport begin_on
from cuda.core._lifetime.handles cimport Submission
from cuda.core._lifetime.queueing cimport handle_of
from cuda.core._memory.blocking cimport finish_copy
from cuda.core._memory.buffer cimport read_span
from cuda.core._memory.copies cimport CopyList, add, attributes_of, submit
from cuda.core._memory.host_span cimport Span

from collections.abc import Iterable, Sequence


def copy_batch(
    stream: IsStreamType,
    srcs: Sequence[Buffer],
    dsts: Sequence[Buffer],
    *,
    options: CopyOptions | Sequence[CopyOptions] | None = None,
) -> None:
    """Copy each source to its destination, with one set of options or one for each.

    The copies run in any order, so none may write what another reads or writes. Host arrays can stand for buffers, and
    the call then returns when the batch has finished.

    Raises:
        ValueError: The batch is empty, the sequences differ in length, or the two ends of a copy differ in size.
    """
    cdef Submission work
    cdef CopyList batch
    cdef Span source, target
    cdef vector[Span] spans
    cdef Py_ssize_t i
    cdef bint is_pageable = False
    sources, targets = batch_of(srcs, "srcs"), batch_of(dsts, "dsts")
    if len(sources) != len(targets):
        raise ValueError(f"copy_batch: srcs has {len(sources)} buffers, but dsts has {len(targets)}.")
    begin_on(work, stream, "copy_batch")
    hints = one_for_each(options, sources, "options")
    for i in range(len(sources)):
        read_span(sources[i], work, False, &source)
        read_span(targets[i], work, True, &target)
        if source.size != target.size:
            raise ValueError(f"copy_batch: srcs[{i}] has {source.size} bytes, but dsts[{i}] has {target.size}.")
        if i and hints[i] is not hints[i - 1]:  # A large copy is made as it is added, so all are checked first.
            attributes_of(hints[i])
        spans.push_back(target)
        spans.push_back(source)
    for i, chosen in enumerate(hints):
        add(batch, work, &spans[2 * i], &spans[2 * i + 1], chosen, not i or chosen is not hints[i - 1], "copy_batch")
        is_pageable |= spans[2 * i].size and (spans[2 * i].is_pageable or spans[2 * i + 1].is_pageable)
    cdef bint must_wait = submit(batch, handle_of(work), work.is_capturing, "copy_batch")
    finish_copy(work, None, must_wait or is_pageable, "copy_batch")


def batch_of(items: Sequence[Any], what: str) -> list[Any]:
    if not isinstance(items, (list, tuple)) and not isinstance(items, Sequence):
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
