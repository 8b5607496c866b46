"""The `add` of kernels.cu for Triton, which reads a kernel's source from its file."""

import triton
import triton.language as tl


@triton.jit
def add(a, b, c, scale, n):
    i = tl.arange(0, 256)
    tl.store(c + i, tl.load(a + i, mask=i < n) + scale * tl.load(b + i, mask=i < n), mask=i < n)
