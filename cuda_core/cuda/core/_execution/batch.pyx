"""Batches."""

cimport cython

from cuda.core._driver.runtime cimport check
from cuda.core._lifetime.handles cimport Placement, drain_all, locate


@cython.final
cdef class Batch:
    """Launches, device copies and fills for one stream, which go out as cached graphs. See `Stream.batch`."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise RuntimeError("Batch objects are not constructed directly: use `with stream.batch() as batch`.")

    def __dealloc__(self):
        if self.box.get() != NULL and self.box.get().is_open():  # Its block never ended, as in a dropped generator.
            self.box.get().end()

    def __enter__(self) -> Batch:
        if self.box.get() == NULL or not self.box.get().open():
            raise RuntimeError("This batch is in use already: take another from Stream.batch().")
        return self

    def __exit__(self, exc_type: object, exc_val: object, exc_tb: object) -> None:
        if self.box.get() == NULL:
            return
        cdef cu.CUresult status = self.box.get().end()
        drain_all()
        check(status, "Sending a batch")

    cdef int begin(self, Submission& work, const char* operation) except -1:
        if self.box.get() == NULL or not self.box.get().is_open():
            raise RuntimeError(f"{operation.decode()}: a batch takes work only inside `with stream.batch() as batch`.")
        return check(work.begin_pending(self.box.get()[0]), operation)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("A Batch belongs to its process, and cannot be pickled or copied.")

    def __repr__(self) -> str:
        return f"<Batch of {self.stream!r}>"


cdef Batch new_batch(object stream, StreamRef box):
    cdef Batch batch = Batch.__new__(Batch)
    batch.stream = stream
    batch.box.reset(new BatchBox(box))
    return batch


cdef bint may_wait_in_batch(Submission& work, size_t first, size_t second, const char* operation) except -1:
    """Whether a pending copy or fill on these addresses is within its device. If not, the caller queues it now."""
    cdef Placement placement
    cdef size_t address
    for address in (first, second):
        check(locate(address, placement), operation)
        if placement.is_host or placement.is_managed or placement.device != work.context.device:
            check(work.stop_pending(), operation)
            return False
    return True
