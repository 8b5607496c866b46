"""Kernels and small helpers for the graph tests."""

import ctypes
import gc
import time

import numpy as np

from cuda.core import Buffer, LaunchConfig
from support import compile_kernel, read

ONE = LaunchConfig(grid=1, block=1)
HOST_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
SOURCE = """
extern "C" __global__ void nothing() {}
extern "C" __global__ void add(int* total, int amount) { atomicAdd(total, amount); }
extern "C" __global__ void cluster_size(int* out) { asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(*out)); }
"""
STEERING = """
extern "C" __device__ __cudart_builtin__ void cudaGraphSetConditional(cudaGraphConditionalHandle, unsigned);
extern "C" __global__ void steer(cudaGraphConditionalHandle condition, const int* value) {
    cudaGraphSetConditional(condition, *value);
}
"""


def kernel(name):
    return compile_kernel(STEERING if name == "steer" else SOURCE, name)


def zeros(device, stream, size=4):
    buffer = device.allocate(size, stream=stream)
    buffer.fill(0, stream=stream)
    stream.sync()
    return buffer


def number(buffer, stream):
    return int(np.frombuffer(read(buffer, stream), np.int32)[0])


def run(graph, stream, times=1):
    for _ in range(times):
        graph.launch(stream)
    stream.sync()


class Callback:
    """Adds its name to a list, and takes weak references."""

    def __init__(self, log=None, name=None):
        self.log, self.name = [] if log is None else log, name

    def __call__(self):
        self.log.append(self.name)


def owned(buffer):
    """A buffer over the same memory, and the owner that lives for as long as anything uses it."""
    owner = Callback(name=buffer)
    return Buffer.from_handle(buffer.handle, buffer.size, owner=owner), owner


def is_released(reference, seconds=5.0):
    """The driver lets go on a thread of its own, so this waits a while, without calling CUDA."""
    deadline = time.monotonic() + seconds
    while reference() is not None and time.monotonic() < deadline:
        gc.collect(0)
        time.sleep(0.002)
    return reference() is None


def stays(reference):
    return not is_released(reference, 0.05)
