"""Scalars, pointers, Buffers and structs as kernel arguments.

Each kernel stores its first parameter. A GPU shows what the kernel saw, and the fake what the driver was given.
"""

import ctypes
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cuda.core import Buffer, Device, LaunchConfig, ObjectCode, Program, launch
from support import FakeDriver, compile_cubin, compile_kernel, driver, read

TYPES = {
    "b": "bool",
    "i1": "signed char",
    "u1": "unsigned char",
    "i2": "short",
    "u2": "unsigned short",
    "i4": "int",
    "u4": "unsigned",
    "i8": "long long",
    "u8": "unsigned long",
    "f2": "__half",
    "bf": "__nv_bfloat16",
    "f4": "float",
    "f8": "double",
    "c8": "float2",
    "c16": "double2",
    "pointer": "float*",
    "pair": "Pair",
    "large": "Large",
}
INTEGERS = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"]
# These stand in for the headers' types, which take seconds to compile: only the name and the size matter.
STRUCTS = """
struct __half { unsigned short bits; };
struct __nv_bfloat16 { unsigned short bits; };
struct Pair { int tag; double value; };
struct Large { int values[2000]; };
"""
KERNELS = [
    f"__global__ void take_{key}({name} value, void* out) {{ *({name}*)out = value; }}\n" for key, name in TYPES.items()
]
TYPED = STRUCTS + "".join(KERNELS)
EXTERN_C = STRUCTS + "".join(f'extern "C" {kernel}' for kernel in KERNELS)
ONE = LaunchConfig(grid=1, block=1)


class Pair(ctypes.Structure):
    _fields_ = (("tag", ctypes.c_int), ("value", ctypes.c_double))


def passing_to(code, stream):
    def passed(key, value):
        kernel = code.get_kernel(f"take_{key}")
        out = stream.device.allocate(kernel.arguments_info[0].size, stream=stream)
        launch(stream, ONE, kernel, value, out)
        return FakeDriver().last_launch.arguments[0] if FakeDriver.is_loaded() else read(out, stream)

    return passed


@pytest.fixture
def sized(stream):
    """Passes a value to a kernel of which only the parameters' sizes are known, and returns its bytes."""
    return passing_to(ObjectCode.from_cubin(compile_cubin(EXTERN_C)), stream)


@pytest.fixture
def typed(stream):
    """The same, for a kernel whose parameter types are known."""
    return passing_to(Program(TYPED).compile(), stream)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[(key, np.dtype(key).type(np.iinfo(key).min + 100)) for key in INTEGERS],
        *[(key, np.dtype(key).type(1.5)) for key in ("f2", "f4", "f8")],
        *[(key, np.dtype(key).type(1 - 2j)) for key in ("c8", "c16")],
        ("b", np.True_),
    ],
)
def test_a_numpy_scalar_passes_its_bits(sized, key, value):
    assert sized(key, value) == value.tobytes()


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("b", True, b"\1"),
        ("i4", -7, struct.pack("i", -7)),
        ("u2", 65535, b"\xff\xff"),
        ("i8", -(2**63), struct.pack("q", -(2**63))),
        ("f8", 2.5, struct.pack("d", 2.5)),
        ("c16", 1 - 2j, struct.pack("dd", 1, -2)),
        ("pointer", 0x1234_5678_9ABC, struct.pack("P", 0x1234_5678_9ABC)),
        ("b", ctypes.c_bool(True), b"\1"),
        ("i2", ctypes.c_int16(-3), struct.pack("h", -3)),
        ("u8", ctypes.c_uint64(2**64 - 1), b"\xff" * 8),
        ("f4", ctypes.c_float(2.5), struct.pack("f", 2.5)),
        ("f8", ctypes.c_double(2.5), struct.pack("d", 2.5)),
    ],
)
def test_python_and_ctypes_numbers_of_the_right_size_pass(sized, key, value, expected):
    assert sized(key, value) == expected


def test_a_buffer_passes_its_address(device, stream, sized):
    buffer = device.allocate(8, stream=stream)
    assert sized("pointer", buffer) == struct.pack("P", buffer.handle)
    buffer.close()
    with pytest.raises(RuntimeError, match="closed"):
        sized("pointer", buffer)


def test_subclasses_pass_as_their_base(sized):
    assert sized("i4", type("Flag", (int,), {})(5)) == struct.pack("i", 5)
    assert sized("f8", type("Length", (float,), {})(0.5)) == struct.pack("d", 0.5)


@pytest.mark.parametrize("value", ["text", [1], object()])
def test_an_unknown_type_is_refused_by_name(sized, value):
    with pytest.raises(TypeError, match=type(value).__name__):
        sized("pointer", value)


def test_hundreds_of_mixed_arguments_land_in_order(device, stream):
    keys = ["i1", "f8", "i2", "f4", "i8", "u4"] * 50
    parameters = "".join(f", {TYPES[key]} a{index}" for index, key in enumerate(keys))
    stores = "".join(f"out[{index}] = a{index};" for index in range(len(keys)))
    kernel = compile_kernel(f'extern "C" __global__ void many(double* out{parameters}) {{ {stores} }}', "many")
    values = [np.dtype(key).type(index % 101) for index, key in enumerate(keys)]
    out = device.allocate(8 * len(keys), stream=stream)
    launch(stream, ONE, kernel, out, *values)
    if FakeDriver.is_loaded():
        assert FakeDriver().last_launch.arguments[1:] == [value.tobytes() for value in values]
    else:
        assert np.frombuffer(read(out, stream)).tolist() == values


@pytest.mark.extension
class TestChecks:
    @pytest.mark.parametrize("count", [0, 1, 3, 500])
    def test_a_wrong_count_names_both_counts(self, stream, count):
        with pytest.raises(TypeError, match=rf"take_i4.*\b2\b.*\b{count}\b|take_i4.*\b{count}\b.*\b2\b"):
            launch(stream, ONE, compile_kernel(EXTERN_C, "take_i4"), *[0] * count)

    @pytest.mark.parametrize(
        ("key", "value", "expected"),
        [
            ("f4", 2.5, np.float32(2.5)),
            ("f4", 3, np.float32(3)),
            ("f4", np.float64(0.1), np.float32(0.1)),
            ("f4", np.int32(-7), np.float32(-7)),
            ("f4", float("-inf"), np.float32("-inf")),
            ("f8", np.float32(2.5), np.float64(2.5)),
            ("f8", np.float16(1.5), np.float64(1.5)),
            ("f8", ctypes.c_float(2.5), np.float64(2.5)),
            ("f8", ctypes.c_int(4), np.float64(4)),
            ("f2", np.float16(1.5), np.float16(1.5)),
            ("f2", 2, np.float16(2)),
            ("bf", 1.5, np.uint16(0x3FC0)),
            ("bf", np.float16(-2), np.uint16(0xC000)),
            ("i8", np.int32(-7), np.int64(-7)),
            ("i8", np.uint32(2**32 - 7), np.int64(2**32 - 7)),
            ("i8", ctypes.c_short(-7), np.int64(-7)),
            ("i1", np.int64(-7), np.int8(-7)),
            ("i4", True, np.int32(1)),
            ("b", 1, np.True_),
        ],
    )
    def test_numbers_convert_by_value(self, typed, key, value, expected):
        assert typed(key, value) == expected.tobytes()

    @given(st.floats(-65504, 65504))
    def test_floats_round_as_numpy_does(self, typed, value):
        for key in ("f2", "f4", "f8"):
            assert typed(key, value) == np.dtype(key).type(value).tobytes()

    @given(st.floats(width=32, allow_nan=False))
    def test_bfloat16_rounds_to_nearest_even(self, typed, value):
        (bits,) = struct.unpack("I", struct.pack("f", value))
        assert typed("bf", value) == struct.pack("H", (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)

    @pytest.mark.parametrize("key", INTEGERS)
    def test_an_integer_must_fit_its_type_or_without_one_either_range(self, typed, sized, key):
        size, limits = int(key[1]), np.iinfo(key)
        for passed, low, high in ((typed, limits.min, limits.max), (sized, -(2 ** (8 * size - 1)), 256**size - 1)):
            for value in (low, low + 1, 0, high):
                assert passed(key, value) == (value % 256**size).to_bytes(size, "little")
            for value in (low - 1, high + 1, high + 6, 10**30):
                with pytest.raises(OverflowError, match=str(value)):
                    passed(key, value)

    def test_a_typed_integer_must_fit_too(self, typed, sized):
        for passed in (typed, sized):
            with pytest.raises(OverflowError):
                passed("i4", np.int64(2**32 + 5))

    @pytest.mark.parametrize("value", [2.0, np.float32(2), ctypes.c_double(2), 2j])
    @pytest.mark.parametrize("key", ["i4", "u8", "pointer"])
    def test_a_float_is_no_integer_or_pointer(self, typed, key, value):
        with pytest.raises(TypeError, match=f"take_{key}"):
            typed(key, value)

    def test_extern_c_kernels_that_we_compile_know_their_floats(self, stream):
        passed = passing_to(Program(EXTERN_C).compile(), stream)
        assert passed("f4", 2.5) == struct.pack("f", 2.5)
        assert passed("f8", 3) == struct.pack("d", 3)
        with pytest.raises(TypeError):
            passed("i8", 2.5)

    def test_with_only_a_size_integers_are_resized(self, sized):
        assert sized("i8", np.int32(-7)) == struct.pack("q", -7)
        assert sized("i2", ctypes.c_uint64(7)) == struct.pack("h", 7)
        assert sized("i4", True) == struct.pack("i", 1)

    @pytest.mark.parametrize(
        ("key", "value", "advice"),
        [
            ("f4", 2.5, "float32"),
            ("f2", 2.5, "float16"),
            ("f4", np.float64(2), "float32"),
            ("f8", np.float32(2), "float64"),
        ],
    )
    def test_with_only_a_size_an_ambiguous_float_names_the_scalar_to_use(self, sized, key, value, advice):
        with pytest.raises(TypeError, match=advice):
            sized(key, value)

    @pytest.mark.parametrize(
        ("value", "address"),
        [
            (None, 0),
            (2**64 - 8, 2**64 - 8),
            (ctypes.c_void_p(80), 80),
            (ctypes.c_void_p(), 0),
            (driver.CUdeviceptr(80), 80),
        ],
    )
    def test_raw_addresses_pass_unchecked(self, typed, sized, value, address):
        assert typed("pointer", value) == sized("pointer", value) == struct.pack("P", address)

    @pytest.mark.parametrize("kind", ["Buffer", "None", "c_void_p"])
    def test_a_pointer_is_no_number(self, device, stream, typed, sized, kind):
        value = {"Buffer": device.allocate(8, stream=stream), "None": None, "c_void_p": ctypes.c_void_p(8)}[kind]
        for passed, key in ((typed, "f8"), (typed, "i4"), (sized, "i4"), (sized, "pair")):
            with pytest.raises(TypeError):
                passed(key, value)

    def test_a_pageable_buffer_is_refused(self, device, typed):
        if device.properties.pageable_memory_access:
            pytest.skip("this device reaches pageable memory")
        host = np.zeros(8)
        with pytest.raises((TypeError, ValueError), match=r"(?i)pageable|host"):
            typed("pointer", Buffer.from_handle(host.ctypes.data, host.nbytes, owner=host))

    @pytest.mark.multi_gpu
    def test_another_devices_buffer_is_refused(self, typed):
        with pytest.raises((TypeError, ValueError), match="device 1"):
            typed("pointer", Device(1).allocate(8, stream=Device(1).create_stream()))

    def test_structs_are_copied(self, typed, sized):
        record = np.array([(7, 2.5)], np.dtype("i4,f8", align=True))
        for passed in (typed, sized):
            for value in (Pair(7, 2.5), record[0], struct.pack("id", 7, 2.5)):
                assert struct.unpack("id", passed("pair", value)) == (7, 2.5)

    def test_a_struct_can_be_larger_than_4_kilobytes(self, typed):
        data = np.arange(2000, dtype="i4").tobytes()
        assert typed("large", data) == data

    def test_a_struct_of_another_size_names_both_sizes(self, typed, sized):
        for passed in (typed, sized):
            for value in (np.array([(7, 2.5)], "i4,f8")[0], bytes(12)):
                with pytest.raises((TypeError, ValueError), match=r"12.*16|16.*12"):
                    passed("pair", value)

    def test_an_integer_is_no_struct(self, typed):
        with pytest.raises(TypeError):
            typed("pair", 7)

    @pytest.mark.fake
    def test_a_refused_argument_launches_nothing(self, typed, fake):
        with pytest.raises(TypeError):
            typed("i4", 2.5)
        assert fake.last_launch is None
