"""What every object that wraps a driver handle has in common."""

from cuda.core._lifetime.handles cimport drain


cdef class Handle:
    """Compares and hashes by its handle, takes weak references, and closes at the end of a `with` block.

    The handle is owned by a box, which is a reference-counted C++ object of `_lifetime`. A subclass keeps its box in a
    `Slot`, and extends `close` to empty the slot. Its `pin()` gives a reference that keeps the handle valid during a
    call, even if another thread closes the object. `_made_by` names the public functions that create one.
    """

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise RuntimeError(f"{type(self).__name__} objects are not constructed directly: use {self._made_by}.")

    cdef object closed_error(self):
        return RuntimeError(f"This {type(self).__name__} has been closed, and cannot be used any more.")

    def close(self) -> None:
        self.closed = True
        drain()

    @property
    def is_closed(self) -> bool:
        """Whether `close` has been called."""
        return self.closed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exc_type: object, exc_val: object, exc_tb: object) -> None:
        self.close()

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        cdef Handle that = other
        # The driver reuses the handles of closed objects.
        return that is self or (that.address == self.address and not that.closed and not self.closed)

    def __hash__(self) -> int:
        return hash(self.address)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} handle={0 if self.closed else self.address:#x}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(f"A {type(self).__name__} belongs to its process, and cannot be pickled or copied.")
