"""Kernels for tests, compiled by NVRTC directly so that they do not depend on cuda.core's compiler."""

import contextlib
import ctypes
import functools
import gc
from collections.abc import Iterator

from cuda.bindings import nvrtc

from support.build import header_folders
from support.fake import FakeDriver
from support.raw import call, driver

# Spins until the time is up or, given a flag, until the host sets it.
_SPIN = """
extern "C" __global__ void spin(unsigned long long nanoseconds, const volatile int* stop) {
    unsigned long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do {
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    } while (now - start < nanoseconds && !(stop && *stop));
}
"""


def _architecture() -> str:
    call(driver.cuInit, 0)
    parts = (
        getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR")
    )
    return "".join(str(call(driver.cuDeviceGetAttribute, part, 0)) for part in parts)


@functools.cache
def compile_cubin(source: str, *flags: str) -> bytes:
    """A cubin for device 0, unless `flags` name an `-arch`. Each source is compiled once a process."""
    if not any(flag.startswith("-arch") for flag in flags):
        flags += (f"-arch=sm_{_architecture()}",)
    if "#include" in source:
        flags += tuple(f"-I{folder}" for folder in header_folders())
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"test.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
        cubin = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def compile_kernel(source: str, name: str, *flags: str):
    """A Kernel in a library of its own. Only sizes are known of an `extern "C"` one: use Program to test types."""
    from cuda.core import ObjectCode

    return ObjectCode.from_cubin(compile_cubin(source, *flags)).get_kernel(name)


@functools.cache
def _spin_kernel():
    library = call(driver.cuLibraryLoadData, compile_cubin(_SPIN), [], [], 0, [], [], 0)
    return driver.CUfunction(int(call(driver.cuLibraryGetKernel, library, b"spin")))


def nvrtc_version() -> tuple[int, int]:
    return tuple(nvrtc.nvrtcVersion()[1:])


def spin(stream, seconds: float, stop: int = 0) -> None:
    """Queue a kernel that takes `seconds`, or ends once the int at address `stop` is set. On the fake: nothing."""
    if not FakeDriver.is_loaded():
        arguments = (int(seconds * 1e9), stop), (ctypes.c_uint64, ctypes.c_void_p)
        call(driver.cuLaunchKernel, _spin_kernel(), 1, 1, 1, 1, 1, 1, 0, int(stream.handle), arguments, 0)


@functools.cache
def _flags() -> Iterator[int]:
    """Addresses of zeroed, pinned ints. They are never freed, because freeing would wait for the device."""
    size = 1 << 16
    base = int(call(driver.cuMemHostAlloc, size, driver.CU_MEMHOSTALLOC_PORTABLE))
    ctypes.memset(base, 0, size)
    return iter(range(base, base + size, 4))


@contextlib.contextmanager
def busy(stream, limit: float = 10.0) -> Iterator[None]:
    """Keep `stream` unfinished inside the block, on either driver; on a GPU for at most `limit` seconds.

    On a GPU, loading a kernel or freeing pinned memory waits for the device: do those outside the block.
    """
    if FakeDriver.is_loaded():
        with FakeDriver().held(stream):
            yield
        return
    gc.collect()  # Earlier tests' garbage must not be released inside the block, where that could wait.
    stop = next(_flags())
    spin(stream, limit, stop)
    try:
        yield
    finally:
        ctypes.c_int.from_address(stop).value = 1
