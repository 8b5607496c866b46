"""numba-cuda-mlir imports `StridedMemoryView` from here. New code finds it in `cuda.core.utils`."""

from cuda.core._views.view import StridedMemoryView

__all__ = ["StridedMemoryView"]
