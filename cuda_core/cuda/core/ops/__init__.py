"""Operators that are written once and run natively in torch, JAX and CuPy, and their tuning."""

from cuda.core._support.lazy import lazy_exports as _lazy_exports

__getattr__, __dir__, __all__ = _lazy_exports(
    globals(),
    {
        "ops._op": "Op Operand",
        "ops._operator": "Operator operator",
        "ops._results": "Measurement Results",
        "ops._tuning": "Tuned tune",
    },
)
