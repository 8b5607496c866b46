"""The `add` of kernels.cu and an RMSNorm for Triton, which reads a kernel's source from its file."""

import torch
import triton
import triton.language as tl


@triton.jit
def add(a, b, c, scale, n):
    i = tl.arange(0, 256)
    tl.store(c + i, tl.load(a + i, mask=i < n) + scale * tl.load(b + i, mask=i < n), mask=i < n)


@triton.autotune([triton.Config({}, num_warps=warps) for warps in (2, 4, 8, 16)], key=["columns"])
@triton.jit
def normalise(x, w, y, epsilon, columns, BLOCK: tl.constexpr):
    j = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * columns + j
    row = tl.load(x + at, mask=j < columns, other=0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(row * row) / columns + epsilon)
    tl.store(y + at, row * scale * tl.load(w + j, mask=j < columns).to(tl.float32), mask=j < columns)


def rms_norm(x, w, epsilon):
    y = torch.empty_like(x)
    normalise[(x.shape[0],)](x, w, y, epsilon, x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1]))
    return y
