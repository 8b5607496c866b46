"""Seeded, arbitrarily strided NumPy arrays, for comparing layouts and copies with NumPy."""

import math

import numpy as np


def random_shape(rng, extents=(1, 2, 3, 4, 6), max_ndim=4):
    return tuple(rng.choice(extents) for _ in range(rng.randint(0, max_ndim)))


def random_key(rng, shape):
    """Any basic index: integers, slices that may be empty or reversed, None and an ellipsis."""
    key = []
    for extent in shape:
        if extent and rng.random() < 0.25:
            key.append(rng.randrange(-extent, extent))
        else:
            start, stop = (rng.choice([None, None, None, rng.randint(-extent - 1, extent + 1)]) for _ in range(2))
            key.append(slice(start, stop, rng.choice([None, None, 2, -1, -2, 3])))
    if rng.random() < 0.3:
        at = rng.randint(0, len(key))
        key[at : at + rng.randint(0, 2)] = [...]
    if rng.random() < 0.3:
        key.insert(rng.randint(0, len(key)), None)
    return tuple(key)


def scattered(rng, shape, dtype, *, broadcast=False):
    """A flat array of random bytes, and a view of it with `shape` whose axes are permuted, padded and stepped."""
    dtype = np.dtype(dtype)
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.6 else list(range(len(shape)))
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        if not (broadcast and rng.random() < 0.15):
            strides[axis] = step * rng.choice([1] * 8 + [-1, 2, -3])
            step = abs(strides[axis]) * max(shape[axis] + rng.choice([0, 0, 0, 0, 1, 4]), 1)
    first = rng.choice([0, 0, 0, 1, 4]) - sum(min(0, s * max(n - 1, 0)) for n, s in zip(shape, strides, strict=True))
    memory = np.frombuffer(bytearray(rng.randbytes((step + 4) * dtype.itemsize)), dtype)
    offset = first * dtype.itemsize if math.prod(shape) else 0
    return memory, np.ndarray(shape, dtype, memory, offset, [stride * dtype.itemsize for stride in strides])


def same_place(view, memory, other_memory):
    """The view of `other_memory` that lies where `view` lies in `memory`."""
    offset = view.ctypes.data - memory.ctypes.data if view.size else 0
    return np.ndarray(view.shape, view.dtype, other_memory, offset, view.strides)
