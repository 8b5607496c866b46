"""A record, a ctypes structure or an array passes for a struct only if it has that struct's members."""

import ctypes

import numpy as np
import pytest

from cuda.core import LaunchConfig, Program, launch

pytestmark = pytest.mark.extension
ONE = LaunchConfig(grid=1, block=1)
MIXED = "struct T { int n; float a; };"
GAPPED = "struct T { float a; float2 b; double c; };"
POINTING = "struct T { float* p; int n; };"
GAPPED_DTYPE = {"names": ["a", "b", "c"], "formats": ["f4", "c8", "f8"], "offsets": [0, 8, 16]}


def structure(*kinds, base=ctypes.Structure):
    return type("S", (base,), {"_fields_": [(f"f{index}", kind) for index, kind in enumerate(kinds)]})()


def built(scalar):
    return f"struct T {{ {scalar} x, y, z; __device__ T() {{}} }};"


def is_taken(stream, declaration, parameter, value):
    kernel = Program(f"{declaration}\n__global__ void k({parameter}) {{}}").compile().get_kernel("k")
    try:
        for _ in range(2):  # The verdict is remembered.
            launch(stream, ONE, kernel, value)
    except TypeError as error:
        return "argument 1 is" not in str(error)
    return True


@pytest.mark.parametrize(
    ("declaration", "dtype", "expected"),
    [
        (MIXED, "i4,f4", True),
        (MIXED, "u4,V4", True),
        (MIXED, "f4,i4", False),
        (MIXED, "i4,i4", False),
        (MIXED, "i2,i2,f4", False),
        (MIXED, ">i4,>f4", False),
        (GAPPED, GAPPED_DTYPE, True),
        (GAPPED, np.dtype("f4,c8,f8", align=True), False),
        ("struct T { char opaque[8]; };", "i4,f4", True),
        ("#include <cuda_bf16.h>\nstruct T { __nv_bfloat16 x; short n; };", "u2,i2", True),
        (built("float"), "f4,f4,f4", True),
        (built("float"), ">f4,>f4,>f4", False),
    ],
)
def test_records(device, stream, declaration, dtype, expected):
    assert is_taken(stream, declaration, "T", np.zeros((), dtype)[()]) == expected
    assert is_taken(stream, declaration, "T*", device.empty(4, dtype, stream=stream)) == expected


@pytest.mark.parametrize(
    ("declaration", "value", "expected"),
    [
        (MIXED, structure(ctypes.c_int, ctypes.c_float), True),
        (MIXED, structure(ctypes.c_float, ctypes.c_int), False),
        (MIXED, structure(ctypes.c_int, ctypes.c_float, base=ctypes.BigEndianStructure), False),
        (MIXED, structure(ctypes.c_int, ctypes.c_double, base=ctypes.Union), True),
        (POINTING, structure(ctypes.POINTER(ctypes.c_float), ctypes.c_int), True),
        (POINTING, structure(ctypes.c_void_p, ctypes.c_int, ctypes.c_char * 4), True),
        (POINTING, structure(ctypes.POINTER(ctypes.c_float), ctypes.c_float), False),
        (POINTING, structure(ctypes.c_int, ctypes.c_void_p), False),
    ],
)
def test_ctypes_structures(stream, declaration, value, expected):
    assert is_taken(stream, declaration, "T", value) == expected


@pytest.mark.parametrize(
    ("declaration", "row", "taken"),
    [
        (MIXED, 2, []),
        (POINTING, 4, []),
        (built("float"), 3, ["f4"]),
        (built("double"), 6, ["f8"]),
        (built("int"), 3, ["i4"]),
        ("struct alignas(16) T { float x, y, z; };", 4, ["f4"]),
        ("struct T { float v[100]; };", 100, ["f4"]),
        ("enum class T : char {};", 1, []),
        ("#include <cuda/atomic>\nusing T = cuda::atomic<double>;", 2, ["f8"]),
        ("#include <cuda/atomic>\nusing T = cuda::std::atomic<unsigned>;", 2, ["i4"]),
    ],
)
def test_arrays_of_plain_numbers(device, stream, declaration, row, taken):
    arrays = {dtype: device.empty((4, row), dtype, stream=stream) for dtype in ("f4", "f8", "i4", "i8", ">f8", "M8[s]")}
    assert [dtype for dtype, array in arrays.items() if is_taken(stream, declaration, "T*", array)] == taken
