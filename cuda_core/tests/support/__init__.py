"""Helpers for the tests. README.md in the folder above describes them."""

from support.fake import FakeDriver, Launch
from support.kernels import busy, compile_cubin, compile_kernel, nvrtc_version, spin
from support.libraries import gpu_library, import_library, torch_capture
from support.raw import call, current_context, driver, foreign_stream, read, write
from support.scripts import cap_memory, run_script, start_script

UNCACHED = 65 << 20  # A freed block of this size goes straight back to the driver.

__all__ = [
    "UNCACHED",
    "FakeDriver",
    "Launch",
    "busy",
    "call",
    "cap_memory",
    "compile_cubin",
    "compile_kernel",
    "current_context",
    "driver",
    "foreign_stream",
    "gpu_library",
    "import_library",
    "nvrtc_version",
    "read",
    "run_script",
    "spin",
    "start_script",
    "torch_capture",
    "write",
]
