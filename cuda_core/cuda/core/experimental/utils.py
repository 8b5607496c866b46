"""The deprecated name of `cuda.core.utils`."""

from cuda.core.utils import StridedMemoryView, args_viewable_as_strided_memory

__all__ = ["StridedMemoryView", "args_viewable_as_strided_memory"]
