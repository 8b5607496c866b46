"""Sources and shorthands for the compiler's tests."""

import re
import struct

from cuda.core import Linker, LinkerOptions, Program, ProgramOptions

ARCH = "sm_90"
STORE = 'extern "C" __global__ void store(int* out) { *out = VALUE; }\n'
SCALE = 'extern "C" __global__ void scale(float a, float* x) { x[threadIdx.x] *= a; }\n'
TEMPLATE = "template <class T> __global__ void fill(T* out, T value) { out[threadIdx.x] = value; }\n"
CALLER = """
extern __device__ float twice(float);
template <class T> __global__ void apply(T* out, T value) { *out = twice(value); }
extern "C" __global__ void apply_c(float* out, float value) { *out = twice(value); }
"""
CALLEE = "__device__ float twice(float x) { return 2 * x; }\n"
NVVM_PROLOGUE = """
target datalayout = "e-p:64:64:64-i1:8:8-i8:8:8-i16:16:16-i32:32:32-i64:64:64-i128:128:128-f32:32:32-f64:64:64\
-v16:16:16-v32:32:32-v64:64:64-v128:128:128-n16:32:64"
target triple = "nvptx64-nvidia-cuda"
!nvvmir.version = !{!9}
!9 = !{i32 2, i32 0}
"""


def nvvm_kernel(function: str) -> str:
    """A kernel `apply(float* out, float x)` that stores an external function of `x`."""
    return f"""{NVVM_PROLOGUE}
declare float @{function}(float)
define void @apply(float* %out, float %x) {{
  %y = call float @{function}(float %x)
  store float %y, float* %out
  ret void
}}
@llvm.used = appending global [1 x i8*] [i8* bitcast (void (float*, float)* @apply to i8*)], section "llvm.metadata"
!nvvm.annotations = !{{!0}}
!0 = !{{void (float*, float)* @apply, !"kernel", i32 1}}
"""


def program(source, code_type="c++", **options):
    return Program(source, code_type, ProgramOptions(**{"arch": ARCH, **options}))


def newest_arch():
    from cuda.bindings import nvrtc

    return f"sm_{max(nvrtc.nvrtcGetSupportedArchs()[1])}"


def link(*codes, target="cubin", **options):
    return Linker(*codes, options=LinkerOptions(**{"arch": ARCH, **options})).link(target)


def fatbin(*cubins):
    entries = b"".join(struct.pack("<HHIQ48x", 2, 0x101, 64, len(cubin)) + cubin for cubin in cubins)
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entries)) + entries


def stored_value(code) -> int:
    """The constant in the PTX of STORE."""
    (value,) = re.findall(rb"mov\.[bu]32\s+%r\d+, (\d+);|st\.global\.[bu]32\s+\[%rd\d+\], (\d+);", code.code)
    return int(b"".join(value))
