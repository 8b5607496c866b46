"""Arrays for parameters that take their shape: `cuda_core::Array`, `mdspan` and `span`."""

import ctypes
import functools
import pickle
import random
import re
import struct
import sys
from pathlib import Path

import numpy as np
import pytest

from cuda.core import LaunchConfig, ObjectCode, Program, launch
from cuda.core.graph import GraphDefinition
from cuda.core.utils import StridedMemoryView
from support import compile_cubin, gpu_library, nvrtc_version

sys.path.insert(0, str(Path(__file__).parents[1] / "arrays"))
from random_arrays import random_shape, same_place, scattered

pytestmark = [pytest.mark.extension, pytest.mark.keeps("library")]
ONE = LaunchConfig(grid=1, block=1)
HEAD = """
#include <cuda/std/complex>
#include <cuda/std/mdspan>
#include <cuda/std/span>
#include <cuda_core/array>
using namespace cuda::std;
using cuda_core::Array;
struct Particle { float mass; int kind; };
"""
PARAMETERS = {
    "array": "Array<const float, 2>",
    "written": "Array<float, 1>",
    "scalar": "Array<double, 0>",
    "unsigned": "Array<unsigned, 1>",
    "vectors": "Array<float3, 1>",
    "complex": "Array<complex<float>, 1>",
    "records": "Array<Particle, 1>",
    "chars": "Array<char, 1>",
    "right": "mdspan<float, dextents<int, 2>>",
    "left": "mdspan<float, dextents<size_t, 2>, layout_left>",
    "stride": "mdspan<float, extents<short, 3, dynamic_extent>, layout_stride>",
    "narrow": "mdspan<float, dextents<unsigned char, 2>, layout_stride>",
    "fixed": "mdspan<float, extents<int, 3, 4>>",
    "span": "span<const float>",
    "four": "span<float, 4>",
}
ENLARGES_IN_CPP20 = nvrtc_version() == (12, 9)  # It gives the empty members of an mdspan room in a parameter.
SOURCE = HEAD + "".join(f'extern "C" __global__ void k_{name}({cpp} x) {{}}\n' for name, cpp in PARAMETERS.items())


@functools.cache
def program(source=SOURCE):
    return Program(source)


def kernel(name):
    return program().kernel(f"k_{name}")


@pytest.fixture
def make(device, stream):
    return lambda shape, dtype="f4": device.zeros(shape, dtype, stream=stream)


@pytest.mark.parametrize(
    ("name", "spelling"),
    [
        ("array", "cuda_core::Array<const float, 2>"),
        ("right", "cuda::std::mdspan<float, cuda::std::dextents<int, 2>>"),
        (
            "stride",
            "cuda::std::mdspan<float, cuda::std::extents<short, 3, cuda::std::dynamic_extent>, "
            "cuda::std::layout_stride>",
        ),
        ("span", "cuda::std::span<const float>"),
        ("four", "cuda::std::span<float, 4>"),
    ],
)
def test_a_signature_is_spelt_as_it_is_written(device, name, spelling):
    assert str(kernel(name).signature) == f"k_{name}({spelling})"
    assert pickle.loads(pickle.dumps(kernel(name))).signature == kernel(name).signature


@pytest.mark.fake
@pytest.mark.parametrize(
    ("name", "change", "layout", "numbers"),
    [
        ("right", lambda x: x, "ii", (3, 4)),
        ("left", lambda x: x.T, "QQ", (4, 3)),
        ("stride", lambda x: x[::-1, ::2], "hhh2x", (2, -4, 2)),
        ("narrow", lambda x: x[:1, 1:], "BBBB4x", (1, 3, 4, 1)),
        ("fixed", lambda x: x, "", ()),
        ("span", lambda x: x[1, 1:], "Q", (3,)),
        ("four", lambda x: x[2], "", ()),
        ("array", lambda x: x.T[::-1], "8xqqqq8x", (4, 3, -1, 4)),
    ],
)
def test_the_bytes_of_each_kind(fake, stream, make, name, change, layout, numbers):
    x = change(make((3, 4)))
    launch(stream, ONE, kernel(name), x)
    packed = fake.last_launch.arguments[0]
    if name == "fixed" and nvrtc_version() < (13, 0):  # Empty members may take room after the pointer.
        packed = packed[:8] + packed[8:].removesuffix(bytes(8))
    assert struct.unpack(f"<Q{layout}", packed) == (x.ptr, *numbers)


@pytest.mark.parametrize(
    ("parameter", "reads"),
    [
        ("span<float>", {"data()": 0, "size()": 8}),
        ("mdspan<float, dextents<int, 2>, layout_left>", {"data_handle()": 0, "extent(0)": 8, "extent(1)": 12}),
        ("mdspan<float, extents<long, 3, dynamic_extent>>", {"extent(1)": 8}),
        ("mdspan<float, extents<int, 3, 4>>", {"data_handle()": 0}),
        ("mdspan<float, extents<int>, layout_stride>", {"data_handle()": 0}),
        ("mdspan<float, extents<short, 3, 2>, layout_stride>", {"stride(0)": 8, "stride(1)": 10}),
        ("mdspan<float, extents<int, dynamic_extent, 2>, layout_stride>", {"extent(0)": 8, "stride(1)": 16}),
    ],
)
@pytest.mark.parametrize("std", ["c++17", "c++20"])
def test_the_installed_cccl_reads_each_field_where_it_is_written(parameter, reads, std):
    kernels = [
        f'extern "C" __global__ void k{at}({parameter} x, decay_t<decltype(x.{call})>* out) {{ *out = x.{call}; }}\n'
        for call, at in reads.items()
    ]
    code = Program(HEAD + "".join(kernels), options={"arch": "compute_90", "std": std}).compile("ptx")
    for at in reads.values():
        body = code.code.decode().partition(f".entry k{at}(")[2].partition("ret;")[0]
        stored = re.search(r"st\.global\.\w+\s+\[.*\], (%\w+);", body)[1]
        # A load may take several neighbouring fields at once.
        loads = re.findall(rf"ld\.param\.(?:v\d\.)?\w(\d+)\s+\{{?([^\[}}]*)\}}?, \[k{at}_param_0(?:\+(\d+))?\]", body)
        places = {
            register: int(offset or 0) + index * int(bits) // 8
            for bits, registers, offset in loads
            for index, register in enumerate(registers.split(", "))
        }
        size = int(re.search(r"_param_0\[(\d+)\]", body)[1])
        if code._signature(f"k{at}", (size, 8)).parameters[0].kind == "array":
            assert places[stored] == at
        else:
            assert (ENLARGES_IN_CPP20, std) == (True, "c++20")


@pytest.mark.parametrize(
    "parameter",
    [
        "mdspan<float, dextents<int, 2>, layout_right, Own>",
        pytest.param(
            "mdspan<float, dextents<int, 2>, layout_stride>",
            marks=pytest.mark.skipif(not ENLARGES_IN_CPP20, reason="needs NVRTC 12.9"),
        ),
    ],
)
def test_an_mdspan_whose_fields_are_not_known_is_refused_with_the_cause(stream, make, parameter):
    source = f"{HEAD} struct Own : default_accessor<float> {{}}; __global__ void k({parameter} x) {{}}"
    with pytest.raises(TypeError, match=r"default accessor.*NVRTC 12\.9.*cuda_core::Array"):
        launch(stream, ONE, Program(source, options={"std": "c++20"}).kernel("k"), make((3, 4)))


@pytest.mark.parametrize(
    ("name", "value", "error", "words"),
    [
        (
            "array",
            lambda make: make(4),
            TypeError,
            r"float32 array of shape \(4,\), .*Array<const float, 2>. That has 2",
        ),
        ("array", lambda make: make((2, 2), "f8"), TypeError, "float64 array, .*Convert it to float32"),
        ("unsigned", lambda make: make(2, "i4"), TypeError, "int32 array, .*Convert it to uint32"),
        ("scalar", lambda make: make(1, "f8"), TypeError, "That has 0 axes"),
        ("right", lambda make: make((3, 4)).T, ValueError, r"strides \(1, 4\), .*C-contiguous"),
        ("left", lambda make: make((3, 4)), ValueError, "layout_left>. Pass a Fortran-contiguous"),
        ("span", lambda make: make(8)[::2], ValueError, "span<const float>. Pass a C-contiguous"),
        ("four", lambda make: make(5), ValueError, r"shape \(5,\), .*must be \(4\)"),
        ("stride", lambda make: make((4, 3)), ValueError, r"must be \(3, any\)"),
        ("stride", lambda make: make((3, 11_000)), OverflowError, "only to 32767"),
        ("narrow", lambda make: make((2, 255))[:, :2], OverflowError, "only to 255"),
        ("narrow", lambda make: make((0, 256)), OverflowError, "only to 255"),
        ("narrow", lambda make: make((2, 2))[::-1], ValueError, "negative stride needs a signed index"),
        ("vectors", lambda make: make(6), TypeError, "pass 2 axes, the last of 3"),
        ("vectors", lambda make: make((2, 4))[:, :3], ValueError, "3 adjacent numbers"),
        ("vectors", lambda make: make((3, 3)).T, ValueError, "3 adjacent numbers"),
        ("complex", lambda make: make(2, "f8"), TypeError, "complex numbers of float32"),
        ("records", lambda make: make(2, "i4,f4"), TypeError, "At byte 0 it has int32"),
        ("records", lambda make: make(2, "f8"), TypeError, "records of 8 bytes"),
        ("written", lambda make: np.zeros(2, "f4"), ValueError, "pageable host memory"),
        ("scalar", lambda make: np.zeros((), "f8"), ValueError, "pageable host memory"),
        ("fixed", lambda make: make((3, 4)).ptr, TypeError, "an integer, .*Pass an array"),
        ("fixed", lambda make: None, TypeError, "None, .*Pass an array"),
        ("written", lambda make: 1.5, TypeError, "Pass an array"),
        ("written", lambda make: (1.0,), TypeError, "Pass an array"),
        ("four", lambda make: make(4).exporting_obj, TypeError, "a Buffer, .*from_buffer"),
    ],
)
def test_a_misfit_is_refused_and_both_sides_are_named(stream, make, name, value, error, words):
    with pytest.raises(error, match=f"k_{name}.*argument 1 is .*{words}"):
        launch(stream, ONE, kernel(name), value(make))


def test_a_read_only_array_needs_const_elements(device, stream):
    buffer = device.allocate(16, stream=stream)
    x = StridedMemoryView.from_buffer(buffer, (4,), dtype="f4", is_readonly=True)
    launch(stream, ONE, kernel("span"), x)
    with pytest.raises(TypeError, match=r"read-only view.*Declare its elements const"):
        launch(stream, ONE, kernel("written"), x)


@pytest.mark.fake
@pytest.mark.parametrize(
    ("name", "shape", "dtype", "stride"),
    [("vectors", (6, 3), "f4", 2), ("complex", 6, "c8", 2), ("records", 6, "f4,i4", 2), ("chars", 6, "u1", 2)],
)
def test_elements_that_are_not_one_number(fake, stream, make, name, shape, dtype, stride):
    launch(stream, ONE, kernel(name), make(shape, dtype)[::2])
    assert struct.unpack("<16xqq8x", fake.last_launch.arguments[0]) == (3, stride)


@pytest.mark.fake
def test_a_struct_made_by_hand_still_passes(fake, stream):
    class ByHand(ctypes.Structure):
        _fields_ = (("data", ctypes.c_void_p), ("size", ctypes.c_size_t))

    raw = struct.pack("QQ", 0, 5)
    record = np.frombuffer(raw, "u8,u8")
    for value in (ByHand(0, 5), raw, record[0], record.reshape(())):
        launch(stream, ONE, kernel("span"), value)
        assert fake.last_launch.arguments == [raw]


def test_the_mangled_name_alone_is_enough(stream, make):
    source = "namespace cuda::std { template <class T, size_t N> struct span { T* data; }; }\n"
    code = ObjectCode.from_cubin(compile_cubin(source + "__global__ void k(cuda::std::span<const int, 2>) {}"))
    launch(stream, ONE, code.get_kernel("k"), make(2, "i4"))
    with pytest.raises(ValueError, match=r"must be \(2\)"):
        launch(stream, ONE, code.get_kernel("k"), make(3, "i4"))


def test_a_look_alike_is_an_ordinary_struct(stream, make):
    source = "struct Mine { typedef float element_type, extents_type; float* data; };\n__global__ void k(Mine) {}"
    with pytest.raises(TypeError, match="the kernel takes Mine"):
        launch(stream, ONE, Program(source).kernel("k"), make(()))


# Copies any array into a flat one, in C order.
GATHER = (
    HEAD
    + """
template <class A> __device__ auto& at(A a, long long n) {
    long long i[5];
    for (int axis = A::rank - 1; axis >= 0; --axis) i[axis] = n % a.x.extent(axis), n /= a.x.extent(axis);
    if constexpr (A::rank == 0) return a.x();
    if constexpr (A::rank == 1) return a.x(i[0]);
    if constexpr (A::rank == 2) return a.x(i[0], i[1]);
    if constexpr (A::rank == 3) return a.x(i[0], i[1], i[2]);
}
template <class X, int N> struct Ranked { static constexpr int rank = N; X x; };
template <class X, int N> __global__ void gather(X x, Array<int, 1> flat) {
    long long n = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (n < x.size()) flat(n) = at(Ranked<X, N>{x}, n);
}
template <class X, int N> __global__ void invert(X x) {
    long long n = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (n < x.size()) at(Ranked<X, N>{x}, n) ^= -1;
}
"""
)
KINDS = {
    "Array": "Array<{}int, {}>",
    "int": "mdspan<{}int, dextents<int, {}>, layout_stride>",
    "size_t": "mdspan<{}int, dextents<size_t, {}>, layout_stride>",
}


def on_device(library, device, stream, memory, view):
    """The memory and the view in another library, and a function that reads the memory back."""
    offset, strides = (view.ctypes.data - memory.ctypes.data) // 4, [step // 4 for step in view.strides]
    if library == "torch":
        whole = gpu_library("torch").from_numpy(memory).cuda()
        return whole.as_strided(
            view.shape, list(map(abs, strides)), offset if view.size else 0
        ), lambda: whole.cpu().numpy()
    if library == "cupy":
        cupy = gpu_library("cupy")
        whole = cupy.asarray(memory)
        return cupy.ndarray(view.shape, "i4", whole.data + 4 * offset, view.strides), whole.get
    whole = device.to_device(memory, stream=stream)
    interface = {"shape": view.shape, "strides": view.strides, "typestr": "<i4", "version": 3}
    exporter = type("Exporter", (), {"__cuda_array_interface__": interface | {"data": (whole.ptr + 4 * offset, False)}})
    return StridedMemoryView.from_any_interface(exporter(), stream), lambda: (stream.sync(), whole.to_numpy())[1]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("library", ["ours", "torch", "cupy"])
def test_any_strides_match_numpy(device, stream, kind, library):
    rng, ranks = random.Random(f"{kind} {library}"), range(4)
    gathers = program(GATHER).kernels("gather", [(KINDS[kind].format("const ", rank), rank) for rank in ranks])
    inverts = program(GATHER).kernels("invert", [(KINDS[kind].format("", rank), rank) for rank in ranks])
    for turn in range(150):
        is_written = turn % 2
        shape = random_shape(rng, (0, 1, 2, 3, 3, 5, 8), max_ndim=3)
        memory, view = scattered(rng, shape, "i4", broadcast=not is_written)
        if library == "torch" and any(step < 0 for step in view.strides):
            view = view[tuple(slice(None, None, -1 if step < 0 else 1) for step in view.strides)]
        x, read = on_device(library, device, stream, memory, view)
        config = LaunchConfig.for_elements(view.size, 32)
        if is_written:
            expected = memory.copy()
            same_place(view, memory, expected)[...] ^= -1
            launch(stream, config, inverts[view.ndim], x)
            np.testing.assert_array_equal(read(), expected)
        else:
            flat = device.empty(view.size, "i4", stream=stream)
            launch(stream, config, gathers[view.ndim], x, flat)
            np.testing.assert_array_equal(flat.to_numpy(), view.ravel())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("parameter", "change"),
    [
        ("mdspan<const int, dextents<int, 2>>", lambda x: x),
        ("mdspan<const int, dextents<unsigned char, 2>, layout_left>", lambda x: x.T),
        ("mdspan<const int, extents<long, 3, dynamic_extent>>", lambda x: x),
        ("mdspan<const int, extents<short, 4, 3>, layout_stride>", lambda x: x.T[::-1]),
        ("mdspan<const int, extents<unsigned, dynamic_extent, 2>, layout_stride>", lambda x: x[1:, ::2]),
        ("Array<const int, 2>", lambda x: x[::-2, 1:]),
    ],
)
@pytest.mark.parametrize("way", ["launch", "batch", "capture", "node"])
def test_each_layout_by_each_way_of_launching(device, stream, parameter, change, way):
    values = np.arange(12, dtype="i4").reshape(3, 4)
    x, flat = change(device.to_device(values, stream=stream)), device.zeros(change(values).size, "i4", stream=stream)
    arguments = LaunchConfig.for_elements(flat.size), program(GATHER).kernel("gather", parameter, 2), x, flat
    if way == "launch":
        launch(stream, *arguments)
    elif way == "batch":
        for _ in range(3):
            with stream.batch() as batch:
                flat.fill(0, stream=batch)
                launch(batch, *arguments)
    elif way == "capture":
        with device.create_graph_builder().begin_building() as builder:
            launch(builder, *arguments)
        builder.complete().launch(stream)
    else:
        definition = GraphDefinition()
        definition.launch(*arguments)
        definition.instantiate().launch(stream)
    assert flat.to_numpy().tolist() == change(values).ravel().tolist()


@pytest.mark.gpu
def test_a_span_and_a_helper_that_takes_const(device, stream):
    source = """
    __device__ float last(Array<const float, 1> x) { return x[x.size() - 1] + x.stride(0) + *x.data(); }
    __global__ void k(Array<float, 1> x, span<float> out) { out.back() = last(x) + out.size(); }"""
    x, out = device.to_device(np.array([100, 0, 10], "f4"), stream=stream), device.zeros(3, "f4", stream=stream)
    launch(stream, ONE, Program(HEAD + source).kernel("k"), x[::2], out[1:])
    assert out.to_numpy().tolist() == [0, 0, 114]


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_more_than_two_to_the_31_elements(device, stream):
    source = """
    template <class X> __global__ void mark(X x, int by) { x(x.extent(0) - 1, x.extent(1) - 1 - threadIdx.x) += by; }"""
    x, mark = device.zeros((3, 1 << 30), "u1", stream=stream), functools.partial(Program(HEAD + source).kernel, "mark")
    config = LaunchConfig(grid=1, block=2)
    launch(stream, config, mark("Array<unsigned char, 2>"), x, 1)
    launch(stream, config, mark("Array<unsigned char, 2>"), x.reshape(1, -1), 2)
    launch(stream, config, mark("mdspan<unsigned char, dextents<unsigned, 2>>"), x, 4)
    with pytest.raises(OverflowError, match="only to 2147483647"):
        launch(stream, config, mark("mdspan<unsigned char, dextents<int, 2>>"), x, 8)
    assert x[:, -3:].to_numpy().tolist() == [[0, 0, 0], [0, 0, 0], [0, 7, 7]]


@pytest.mark.gpu
def test_a_torch_tensor_is_ordered_kept_and_marked_as_for_a_pointer(stream):
    torch = gpu_library("torch")
    source = """__global__ void slowly(Array<const int, 2> x, Array<int, 2> y) {
        for (long long start = clock64(); clock64() - start < 50000000;);
        y(0, threadIdx.x) = x(threadIdx.x, 0);
    }"""
    slowly = Program(HEAD + source).kernel("slowly")
    y = torch.zeros(1, 4, dtype=torch.int32, device="cuda")
    x, version = torch.full((4, 4), 7, dtype=torch.int32, device="cuda").T, y._version
    launch(stream, LaunchConfig(grid=1, block=4), slowly, x, y)
    del x
    torch.full((4, 4), 9, dtype=torch.int32, device="cuda")
    assert y.tolist() == [[7] * 4]
    assert y._version > version


@pytest.mark.gpu
def test_a_jax_array_is_an_input(device, stream):
    values = gpu_library("jax").numpy.arange(6, dtype="i4").reshape(2, 3)
    flat = device.zeros(6, "i4", stream=stream)
    gather = program(GATHER).kernel("gather", "Array<const int, 2>", 2)
    launch(stream, LaunchConfig.for_elements(6), gather, values, flat)
    assert flat.to_numpy().tolist() == list(range(6))


@pytest.mark.parametrize(
    ("n", "block", "grid"),
    [
        (1, 256, (1, 1, 1)),
        (np.int64(257), 256, (2, 1, 1)),
        (1 << 38, 1024, (1 << 28, 1, 1)),
        ((33, 8), (32, 8), (2, 1, 1)),
    ],
)
def test_for_elements_rounds_up(n, block, grid):
    assert LaunchConfig.for_elements(n, block) == LaunchConfig(grid=grid, block=block)


@pytest.mark.parametrize(
    ("n", "error"), [(-1, ValueError), (2.0, TypeError), ((1,) * 4, ValueError), (1 << 60, OverflowError)]
)
def test_for_elements_refuses(n, error):
    with pytest.raises(error):
        LaunchConfig.for_elements(n)


@pytest.mark.fake
@pytest.mark.parametrize("n", [0, (5, 0)])
def test_a_launch_for_no_elements_is_checked_and_does_nothing(fake, device, stream, make, n):
    config = pickle.loads(pickle.dumps(LaunchConfig.for_elements(n, 64)))
    assert config == LaunchConfig.for_elements(n, 64)
    x, definition = make(0), GraphDefinition()
    fake.clear_calls()
    launch(stream, config, kernel("written"), x)
    with stream.batch() as batch:
        launch(batch, config, kernel("written"), x)
    node = definition.launch(config, kernel("written"), x).launch(ONE, kernel("written"), x)
    assert "cuLaunchKernelEx" not in fake.calls()
    assert [type(each).__name__ for each in node.pred] == ["EmptyNode"]
    with pytest.raises(ValueError, match="empty grid"):
        node.update(config=config)
    with pytest.raises(TypeError, match="float64"):
        launch(stream, config, kernel("written"), make(0, "f8"))
    with pytest.raises(ValueError, match="positive"):
        LaunchConfig(grid=0, block=1)
