"""Operators under `torch.compile`.

Eager calls must not import this. It imports Dynamo, which takes over a second, and leaves a cycle of frames that keeps
the caller's variables until a collection. A `torch.cuda.CUDAGraph` that is collected during a capture spoils it.
"""

from typing import Any

import torch

from cuda.core.ops._libraries import OPERATORS


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def call_in_graph(key: str, *args: Any, **kwargs: Any) -> Any:
    """Dynamo puts this call into its graph as it is. The next stage runs it on fake tensors, and so finds our entry."""
    return OPERATORS[key](*args, **kwargs)
