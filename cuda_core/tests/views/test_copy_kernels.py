"""The copy planner and the kernels' own source, run on the host. test_copies.py runs them on a GPU."""

import ctypes
import random
import shutil
import subprocess

import numpy as np
import pytest

from arrays.random_arrays import random_shape, same_place, scattered

copy_plan = pytest.importorskip("cuda.core._views.copy_plan")
copy_kernels = pytest.importorskip("cuda.core._views.copy_kernels")
pytestmark = pytest.mark.extension

# A block runs twice: first each thread up to the barrier, then each thread to the end.
HOST_PRELUDE = """
#include <cstring>
#define __device__
#define __global__
#define __launch_bounds__(n)
#define __shared__ static
#define __syncthreads() if (pass == 0) return
struct alignas(16) uint4 { unsigned x, y, z, w; };
static struct { unsigned x; } blockIdx, threadIdx;
static int pass;
static unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return (__uint128_t)a * b >> 64; }
"""
HOST_LAUNCH = """
extern "C" void run_%d(const char* bytes, unsigned blocks, char* dst, const char* src) {
    Plan plan;
    memcpy(&plan, bytes, sizeof plan);
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
        for (pass = 0; pass < 2; ++pass)
            for (threadIdx.x = 0; threadIdx.x < THREADS; ++threadIdx.x) strided_copy(plan, dst, src);
}
"""


def walk_of(dst, src):
    return copy_plan.simplify(dst.shape, dst.strides, src.strides, dst.itemsize)


def call_for(dst, src):
    return copy_kernels.choose_kernel(walk_of(dst, src), dst.ctypes.data, src.ctypes.data)


def transposes():
    """Whole, ragged, skinny and batched transposes at every word size."""
    rng = np.random.default_rng(1)
    for dtype in ("u1", "u2", "u4", "u8", "V16"):
        for shape in ((1, 136, 260), (3, 33, 67), (2, 131, 67), (1, 4, 2100), (2, 1100, 3)):
            memory = np.frombuffer(bytearray(rng.bytes(np.prod(shape) * np.dtype(dtype).itemsize)), dtype)
            yield memory, memory.reshape(shape), memory.copy()[::-1].copy().reshape(shape[::-1]).T
            yield memory, memory.reshape(shape), memory[::-1].copy().reshape(shape[0], shape[2], -1).swapaxes(1, 2)


def random_copies(count, extents, max_ndim, dtypes=("u1", "u2", "u4", "u8", "V16", "V12", "V3")):
    rng = random.Random(2)
    for _ in range(count):
        shape, dtype = random_shape(rng, extents, max_ndim), rng.choice(dtypes)
        yield *scattered(rng, shape, dtype), scattered(rng, shape, dtype, broadcast=True)[1]


def expected_memory(memory, dst, src):
    expected = memory.copy()
    same_place(dst, memory, expected)[...] = src
    return expected.tobytes()


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_kernel_source_copies_as_numpy_does(tmp_path):
    cases = [*transposes(), *random_copies(150, (1, 2, 3, 4, 8, 36), 3)]
    calls = [call_for(dst, src) for _, dst, src in cases]
    # Arrays too large to test take 64-bit indices, so give those to some small ones.
    calls[::7] = [
        call._replace(source=call.source.replace("INDEX_BYTES = 4", "INDEX_BYTES = 8")) for call in calls[::7]
    ]
    sources = sorted({call.source for call in calls})
    bodies = [source.replace('extern "C"', "") + HOST_LAUNCH % i for i, source in enumerate(sources)]
    text = HOST_PRELUDE + "".join(f"namespace n{i} {{{body}}}" for i, body in enumerate(bodies))
    # A misaligned access works on the host but faults on a GPU, hence the sanitizer.
    flags = ["-std=c++17", "-w", "-shared", "-fPIC", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
    subprocess.run(["c++", *flags, "-xc++", "-", "-o", tmp_path / "kernels.so"], input=text.encode(), check=True)
    library = ctypes.CDLL(str(tmp_path / "kernels.so"))
    for (memory, dst, src), call in zip(cases, calls, strict=True):
        expected = expected_memory(memory, dst, src)
        run = library[f"run_{sources.index(call.source)}"]
        run(call.plan, call.blocks, ctypes.c_void_p(dst.ctypes.data), ctypes.c_void_p(src.ctypes.data))
        assert memory.tobytes() == expected, (dst.dtype, dst.shape, dst.strides, src.strides)


def test_driver_boxes_copy_as_numpy_does():
    ranks = set()
    for memory, dst, src in random_copies(600, (1, 2, 3, 5), 4, dtypes=("V256", "V512")):
        walk = walk_of(dst, src)
        if box := copy_plan.as_box(walk):
            ranks.add(1 + len(walk.axes))
            expected = expected_memory(memory, dst, src)
            assert box.width <= min(box.dst_pitch, box.src_pitch)
            assert box.height <= min(box.dst_plane_rows, box.src_plane_rows)
            for plane, row in np.ndindex(box.depth, box.height):
                target = dst.ctypes.data + walk.dst_offset + (plane * box.dst_plane_rows + row) * box.dst_pitch
                source = src.ctypes.data + walk.src_offset + (plane * box.src_plane_rows + row) * box.src_pitch
                ctypes.memmove(target, source, box.width)
            assert memory.tobytes() == expected
    assert ranks == {1, 2, 3}


def test_equal_orders_are_one_plain_copy():
    array = np.empty((3, 4, 5), "f4").transpose(1, 2, 0)[::-1]
    walk = walk_of(array, array)
    assert (walk.run, walk.axes, walk.dst_offset) == (240, (), -60)


def test_large_copies_get_wide_indices_and_a_legal_grid():
    call = copy_kernels.choose_kernel(copy_plan.simplify((2**33,), (1,), (2,), 1), 0, 0)
    assert "INDEX_BYTES = 8" in call.source
    assert call.blocks == 2**23


def test_kernels_compile_for_the_gpu():
    from cuda.bindings import nvrtc

    cases = [*list(transposes())[::3], *random_copies(4, (2, 3, 8), 3)]
    for source in {call_for(dst, src).source for _, dst, src in cases}:
        program = nvrtc.nvrtcCreateProgram(source.encode(), b"copy.cu", 0, [], [])[1]
        status = nvrtc.nvrtcCompileProgram(program, 1, [b"-arch=sm_90"])[0]
        nvrtc.nvrtcDestroyProgram(program)
        assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, source
