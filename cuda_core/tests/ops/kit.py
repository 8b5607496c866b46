"""Operators for the tests, with their meaning in any array library's own operations."""

import functools

import numpy as np

from cuda.core import Program, ops

SOURCE = """
#include <cuda_core/array>
using cuda_core::Array;

template <class T, int BLOCK>
__global__ void scale_rows(Array<const T, 2> x, Array<const T, 1> w, Array<T, 2> y, float by) {
    for (int j = threadIdx.x; j < x.extent(1); j += BLOCK)
        y(blockIdx.x, j) = by * float(x(blockIdx.x, j)) * float(w(j));
}
template <class T> __global__ void products(Array<const T, 2> x, Array<const T, 2> dy, Array<float, 1> sums, float by) {
    for (int j = threadIdx.x; j < x.extent(1); j += blockDim.x)
        atomicAdd(&sums(j), by * float(x(blockIdx.x, j)) * float(dy(blockIdx.x, j)));
}
template <class T> __global__ void narrow(const float* x, T* y, int n) {
    if (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n) y[i] = x[i];
}
template <class T> __global__ void add(T* x, const T* y, float by, int n) {
    if (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n) x[i] = float(x[i]) + by * float(y[i]);
}
__global__ void peek(Array<const float, 1> x, Array<float, 0> y, int at) { y() = x(at); }
"""


@functools.cache
def program():
    return Program(SOURCE)


def blocks(n):
    return (n + 63) // 64


def scaled(op, x, w, by, block):
    y = op.empty(x.shape, x.dtype)
    op.launch(program().kernel("scale_rows", x.dtype, block), x, w, y, by, grid=x.shape[0], block=block)
    return y


@ops.operator
def scale_rows(op, x, w, by: float):
    return scaled(op, x, w, by, 64)


@ops.operator
def gradients(op, x, w, dy, by):
    """Several kernels, a scratch array that starts at zero, and two results."""
    sums, dw = op.zeros(w.shape, "float32"), op.empty(w.shape, w.dtype)
    op.launch(program().kernel("products", x.dtype), x, dy, sums, by, grid=x.shape[0], block=64)
    op.launch(program().kernel("narrow", w.dtype), sums, dw, w.size, grid=blocks(w.size), block=64)
    return scaled(op, dy, w, by, 64), dw


@scale_rows.gradient
def _(inputs, outputs, dy):
    x, w, by = inputs
    return gradients(x, w, dy, by)


@ops.operator(mutates=["x"])
def add_to(op, x, y, *, by=1.0):
    op.launch(program().kernel("add", x.dtype), x, y, by, x.size, grid=blocks(x.size), block=64)
    return x


@ops.operator
def both(op, x, w):
    """Two results, each with a gradient."""
    return scaled(op, x, w, 1.0, 64), scaled(op, x, w, 3.0, 64)


@both.gradient
def _(inputs, outputs, first, second):
    return gradients(*inputs, first + 3 * second, 1.0)


@ops.operator
def peek(op, x, at: int):
    y = op.empty((), x.dtype)
    op.launch(program().kernel("peek"), x, y, at, grid=1, block=1)
    return y


def tuned_scale_rows():
    @ops.operator
    @ops.tune(BLOCK=[32, 64])
    def tuned(op, x, w, by: float, *, BLOCK):
        return scaled(op, x, w, by, BLOCK)

    return tuned


def numbers(shape, seed=0):
    """Small whole numbers, so that every result is exact in bfloat16 too."""
    return np.random.default_rng(seed).integers(-2, 3, shape).astype("f4")
