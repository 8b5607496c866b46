"""Every kind of argument for every kind of parameter: the kernel gets the argument's value, or the launch is refused.

Each kernel stores its first parameter. A GPU shows what the kernel saw, and the fake what the driver was given.
"""

import ctypes
import functools
import struct

import ml_dtypes
import numpy as np
import pytest

from cuda.core import LaunchConfig, ObjectCode, Program, launch
from support import FakeDriver, gpu_library, read

pytestmark = [pytest.mark.extension, pytest.mark.keeps("library", "kernel"), pytest.mark.unsanitized]

BFLOAT16, FLOAT8 = np.dtype(ml_dtypes.bfloat16), np.dtype(ml_dtypes.float8_e4m3fn)
MIXED = np.dtype("i4,f8", align=True)
DECLARATIONS = """
#include <cuComplex.h>
#include <cuda/std/complex>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
enum class Small : unsigned char {};
struct Point { float x, y, z; };
struct Mixed { int tag; double value; };
struct Halves { int tag; float value; };
"""
# A parameter's type, the dtype of its components, and how many it has.
VALUES = {
    "bool": ("?", 1),
    "signed char": ("i1", 1),
    "unsigned char": ("u1", 1),
    "short": ("i2", 1),
    "unsigned short": ("u2", 1),
    "int": ("i4", 1),
    "unsigned": ("u4", 1),
    "long long": ("i8", 1),
    "size_t": ("u8", 1),
    "Small": ("u1", 1),
    "__nv_fp8_e4m3": (FLOAT8, 1),
    "__half": ("f2", 1),
    "__nv_bfloat16": (BFLOAT16, 1),
    "float": ("f4", 1),
    "double": ("f8", 1),
    "cuda::std::complex<float>": ("f4", 2),
    "cuda::std::complex<double>": ("f8", 2),
    "cuFloatComplex": ("f4", 2),
    "double2": ("f8", 2),
    "__half2": ("f2", 2),
    "int2": ("i4", 2),
    "float3": ("f4", 3),
    "dim3": ("u4", 3),
    "uchar4": ("u1", 4),
    "Point": ("f4", 3),
    "Mixed": (MIXED, 1),
    "Halves": ("i4,f4", 1),
}
# For a pointer to each of those, the dtypes of the arrays that it takes. Signedness does not count.
BYTES = {"u1", "i1"}
TAKES = {
    **{name: {f"i{code[1]}", f"u{code[1]}"} for name, (code, _) in VALUES.items() if str(code)[:-1] in ("i", "u")},
    **{name: {code} for name, (code, lanes) in VALUES.items() if lanes == 1 and code in ("?", "f2", "f4", "f8")},
    "__nv_fp8_e4m3": {FLOAT8},
    "__nv_bfloat16": {BFLOAT16},
    "cuda::std::complex<float>": {"c8", "f4"},
    "cuda::std::complex<double>": {"c16", "f8"},
    "cuFloatComplex": {"c8", "f4", *BYTES},
    "double2": {"c16", "f8", *BYTES},
    "__half2": {"f2", *BYTES},
    "int2": {"i4", "u4", *BYTES},
    "float3": {"f4", "f4,f4,f4", *BYTES},
    "dim3": {"i4", "u4", *BYTES},
    "Point": {"f4", "f4,f4,f4", *BYTES},
    "Mixed": {MIXED, *BYTES},
    "Halves": {"i4,f4", *BYTES},
}
DTYPES = [*"? i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 f8 c8 c16 i4,f4 i4,f8 f4,f4,f4".split(), BFLOAT16, FLOAT8, MIXED]  # noqa: SIM905
TYPES = [*VALUES, *(f"{name}*" for name in VALUES), "void*", "char*"]
ONE = LaunchConfig(grid=1, block=1)
REFUSALS = (TypeError, ValueError, OverflowError)


class CMixed(ctypes.Structure):
    _fields_ = (("tag", ctypes.c_int), ("value", ctypes.c_double))


class CPoint(ctypes.Structure):
    _fields_ = (("x", ctypes.c_float), ("y", ctypes.c_float), ("z", ctypes.c_float))


# Each argument, with the numbers that it stands for.
NUMBERS = [
    *((value, (value,)) for value in (True, 0, 2, -1, 200, 70_000, 3_000_000_000, -(2**40), 2**63, 2**64, 10**400)),
    *((value, (value,)) for value in (2.0, -0.5, 1e6, 1e39, 1e300)),
    *((np.dtype(code).type(3), (3,)) for code in "i1 u1 i2 u2 i4 u4 i8 u8".split()),  # noqa: SIM905
    *((np.dtype(code).type(1.5), (1.5,)) for code in ("f2", "f4", "f8", "g", BFLOAT16, FLOAT8)),
    (np.True_, (1,)),
    (np.int8(-3), (-3,)),
    (np.uint32(2**32 - 1), (2**32 - 1,)),
    (np.array(2.5), (2.5,)),
    (np.array(7, "i4"), (7,)),
    (ctypes.c_bool(True), (1,)),
    (ctypes.c_int(-4), (-4,)),
    (ctypes.c_size_t(4), (4,)),
    (ctypes.c_float(2.5), (2.5,)),
    (ctypes.c_double(2.5), (2.5,)),
    (ctypes.c_float.__ctype_be__(2.5), (2.5,)),
    (ctypes.c_int.__ctype_be__(4), (4,)),
    (np.array([(1, 2)], "i4,i4")[0], (1, 2)),
    *((value, (1.0, -2.0)) for value in (1 - 2j, np.complex64(1 - 2j), np.complex128(1 - 2j))),
    *((values, values) for values in ((1, 2), (1.5, 2), (1, 2, 3), (1, 2, -3), (1, 2, 3, 4), (1, 2, 3, 400), ())),
    ([1, 2, 3], (1, 2, 3)),
    (np.float32([1, 2, 3]), (1, 2, 3)),
    (np.int64([1, 2]), (1, 2)),
    ((ctypes.c_int * 3)(1, 2, 3), (1, 2, 3)),
    (CPoint(1, 2, 3), (1, 2, 3)),
    (np.array([(1, 2, 3)], "f4,f4,f4")[0], (1, 2, 3)),
    (CMixed(1, 2.5), (1, 2.5)),
    (np.array([(1, 2.5)], MIXED)[0], (1, 2.5)),
    (np.array([(1, 2.5)], "i4,f4")[0], (1, 2.5)),
    *((value, None) for value in (None, "2", {2}, object())),
]


@functools.cache
def cubin():
    kernels = [
        f'extern "C" __global__ void take_{index}({name} value, void* out) {{ *({name}*)out = value; }}\n'
        for index, name in enumerate(TYPES)
    ]
    return Program(DECLARATIONS + "".join(kernels)).compile().code


@pytest.fixture
def passed(device, stream):
    """Launches with one argument, and returns the bytes that the kernel got. Only the cubin's bytes tell its types."""
    code, out = ObjectCode.from_cubin(cubin()), device.allocate(32, stream=stream)

    def run(name, value):
        kernel = code.get_kernel(f"take_{TYPES.index(name)}")
        launch(stream, ONE, kernel, value, out)
        size = kernel.arguments_info[0].size
        return FakeDriver().last_launch.arguments[0] if FakeDriver.is_loaded() else read(out, stream)[:size]

    return run


def outcome(passed, name, value):
    """The bytes, or None after a refusal that says what is wrong."""
    try:
        return passed(name, value)
    except REFUSALS as error:
        text = str(error)
    assert "argument 1 is" in text, text
    assert "take_" in text, text
    return None


def is_exact(name, value, numbers, got):
    dtype, lanes = np.dtype(VALUES[name][0]), VALUES[name][1]
    if numbers is None:
        return False
    if dtype.names:
        return np.frombuffer(got, dtype)[0].item() == numbers
    is_typed = isinstance(value, np.generic | np.ndarray) or hasattr(value, "_type_")
    if is_typed and lanes == 1 and memoryview(np.asarray(value).tobytes()).nbytes == dtype.itemsize:
        given = np.asarray(value).dtype
        is_other_sign = given.isnative and given.kind + dtype.kind in ("iu", "ui")
        if is_other_sign or (given == "u2" and name in ("__half", "__nv_bfloat16")):
            return got == np.asarray(value).tobytes()  # The manual's two ways to pass bits.
    numbers = (*numbers, 0) if "complex<" in name and len(numbers) == 1 else numbers
    seen = np.frombuffer(got, dtype).tolist()
    if dtype.kind in "biu":
        return seen == list(numbers)
    step = float(ml_dtypes.finfo(dtype).eps)
    return len(seen) == len(numbers) and all(abs(a - b) <= step * abs(b) for a, b in zip(seen, numbers, strict=True))


@pytest.mark.parametrize("name", VALUES)
def test_a_value_is_exact_or_refused(passed, name):
    results = [(value, numbers, outcome(passed, name, value)) for value, numbers in NUMBERS]
    accepted = [(value, numbers, got) for value, numbers, got in results if got is not None]
    assert [value for value, numbers, got in accepted if not is_exact(name, value, numbers, got)] == []
    assert accepted


@pytest.mark.parametrize("name", VALUES)
def test_no_address_passes_for_a_value_but_a_64_bit_integer(passed, device, stream, name):
    buffer = device.allocate(64, stream=stream)
    for value in (buffer, ctypes.c_void_p(buffer.handle)):
        expected = struct.pack("P", buffer.handle) if name in ("long long", "size_t") else None
        assert outcome(passed, name, value) == expected
    for shape in ((), (1,), (3,)):
        assert outcome(passed, name, device.empty(shape, VALUES[name][0], stream=stream)) is None


def test_only_an_address_passes_for_a_pointer(passed):
    for value, numbers in NUMBERS:
        if (got := outcome(passed, "float*", value)) is not None and not isinstance(value, np.ndarray):
            assert got == struct.pack("P", 0 if value is None else numbers[0])
            assert value is None or type(value) in (int, np.int64, np.uint64, ctypes.c_size_t)


@pytest.mark.parametrize("owner", ["ours", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("torch", "cupy"))])
def test_an_array_passes_only_for_its_own_elements(passed, device, stream, owner):
    wrong = []
    for dtype in DTYPES:
        array = ours = device.empty((12, 24), dtype, stream=stream)
        if owner != "ours":
            if np.dtype(dtype).names or (owner == "cupy" and dtype in (BFLOAT16, FLOAT8)):
                continue
            array = gpu_library(owner).from_dlpack(ours)
        for name in TYPES[len(VALUES) :]:
            is_taken = name in ("void*", "char*") or any(np.dtype(dtype) == other for other in TAKES[name[:-1]])
            if outcome(passed, name, array) != (struct.pack("P", ours.ptr) if is_taken else None):
                wrong.append((dtype, name))
    assert wrong == []


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("int", np.uint32(3_000_000_000), np.uint32(3_000_000_000)),
        ("size_t", np.int64(-1), np.int64(-1)),
        ("float", 2, np.float32(2)),
        ("cuda::std::complex<float>", 2, np.complex64(2)),
        ("cuda::std::complex<float>", np.float64(2), np.complex64(2)),
        ("cuda::std::complex<double>", np.complex64(1j), np.complex128(1j)),
        ("cuFloatComplex", 1j, np.complex64(1j)),
        ("float3", (1, 2, 3), np.float32([1, 2, 3])),
        ("float3", np.float32([1, 2, 3]), np.float32([1, 2, 3])),
        ("Point", [1, np.float64(2), 3], np.float32([1, 2, 3])),
        ("__half2", (1, 0.5), np.float16([1, 0.5])),
        ("__nv_fp8_e4m3", 1.5, FLOAT8.type(1.5)),
        ("__half", float("-inf"), np.float16("-inf")),
        ("double", np.array(2.5), np.float64(2.5)),
    ],
)
def test_these_are_converted(passed, name, value, expected):
    assert passed(name, value) == expected.tobytes()


@pytest.mark.parametrize(
    ("name", "value", "error", "words"),
    [
        ("int", 3_000_000_000, OverflowError, r"3000000000.*takes int.*2147483647.*np\.uint32\(3000000000\)"),
        ("size_t", -1, OverflowError, r"-1.*takes unsigned long.*np\.int64\(-1\)"),
        ("Small", 256, OverflowError, "0 to 255"),
        ("double", np.longdouble("1e4000"), OverflowError, "infinite"),
        ("bool", 2, OverflowError, r"bool\(x\)"),
        ("__half", 1e5, OverflowError, "infinite"),
        ("uchar4", (1, 2, 3, 400), OverflowError, "400.*0 to 255"),
        ("double", np.complex64(2), TypeError, r"complex.*takes double.*\.real"),
        ("float3", (1, 2), TypeError, "a tuple of 2.*takes float3.*a tuple of 3 numbers"),
        ("Halves", 2, TypeError, "ctypes.Structure.*8 bytes"),
        ("Halves", np.array(2.0), TypeError, "takes Halves"),
    ],
)
def test_a_refusal_gives_the_way_out(passed, name, value, error, words):
    with pytest.raises(error, match=words):
        passed(name, value)


def test_packed_records_are_refused_with_both_sizes(passed, device, stream):
    with pytest.raises(TypeError, match=r"12 bytes.*16.*align=True"):
        passed("Mixed*", device.empty(4, "i4,f8", stream=stream))


@pytest.mark.parametrize(("name", "alignment"), [("double2*", 16), ("int2*", 8), ("float3*", 4), ("Mixed*", 8)])
def test_an_array_and_a_buffer_need_the_pointees_alignment(passed, device, stream, name, alignment):
    for memory in (device.empty(256, "u1", stream=stream), device.allocate(256, stream=stream)):
        assert passed(name, memory[alignment:]) != passed(name, memory)
        with pytest.raises(ValueError, match=f"not aligned to the {alignment} bytes"):
            passed(name, memory[alignment // 2 :])
