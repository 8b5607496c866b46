"""Operators on our own arrays and CuPy's, and what every library refuses alike."""

import pickle
import struct

import numpy as np
import pytest

from cuda.core import LaunchConfig, Program, launch, ops
from ops import kit
from support import gpu_library, run_script, spin

pytestmark = [pytest.mark.extension, pytest.mark.keeps("library")]
X, W, DY = kit.numbers((5, 70)), kit.numbers(70, 1), kit.numbers((5, 70), 2)


@pytest.fixture(params=["ours", "cupy"])
def library(request, device, stream):
    """Functions to and from its arrays."""
    if request.param == "ours":
        return lambda values: device.to_device(values, stream=stream), lambda array: array.to_numpy().astype("f4")
    cupy = gpu_library("cupy")
    return cupy.asarray, lambda array: array.get().astype("f4")


@pytest.fixture
def make(device, stream):
    return lambda *shape, dtype="f4": device.zeros(shape, dtype, stream=stream)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("rows", [5, 0])
@pytest.mark.parametrize("is_captured", [False, True])
def test_values(library, device, dtype, rows, is_captured):
    import ml_dtypes  # noqa: F401

    there, back = library
    x, w, dy = (there(each.astype(dtype)) for each in (X[:rows], W, DY[:rows]))
    total = there(np.zeros((rows, 70), dtype))
    device.sync()

    def work(**stream):
        y = kit.scale_rows(x, w, 2, **stream)
        assert kit.add_to(total, y, by=2.0, **stream) is total
        return y, *kit.gradients(x, w, dy, 2.0, **stream)

    if is_captured:
        with device.create_graph_builder().begin_building() as builder:
            results = work(stream=builder)
        graph, other = builder.complete(), device.create_stream()
        for _ in range(2):
            graph.launch(other)
        other.sync()
    else:
        results = work()
    assert {type(each) for each in results} == {type(x)}
    expected = (
        2 * X[:rows] * W,
        2 * DY[:rows] * W,
        2 * (X * DY)[:rows].sum(axis=0),
        (4 + 4 * is_captured) * X[:rows] * W,
    )
    for found, wanted in zip((*results, total), expected, strict=True):
        np.testing.assert_array_equal(back(found), wanted)


@pytest.mark.gpu
def test_an_input_that_is_not_contiguous_is_copied_for_a_pointer(library):
    there, back = library
    x, y = there(X), there(DY.T.copy())
    kit.add_to(x[:, ::2], y.T[:, ::2])
    np.testing.assert_array_equal(back(x), X + DY * (np.arange(70) % 2 == 0))


@pytest.mark.gpu
def test_our_arrays_are_ordered_when_no_stream_is_named(device, stream):
    other, x = device.create_stream(), device.to_device(X, stream=stream)
    w = device.zeros(70, "f4", stream=other)
    kit.scale_rows(x, w, 1.0)
    spin(other, 0.05)
    w.fill(2, stream=other)
    spin(stream, 0.1)
    y = kit.scale_rows(x, w, 1.0)
    w.fill(5, stream=other)
    np.testing.assert_array_equal(y.to_numpy(), 2 * X)


@pytest.mark.gpu
def test_cupys_current_stream_is_used():
    cupy = gpu_library("cupy")
    with cupy.cuda.Stream(non_blocking=True) as theirs:
        x, w = cupy.asarray(X), cupy.asarray(W)
        kit.scale_rows(x, w, 1.0)
        theirs.begin_capture()
        y = kit.scale_rows(x, w, 3.0)
        graph = theirs.end_capture()
        x *= 2
        graph.launch(theirs)
        np.testing.assert_array_equal(y.get(), 6 * X * W)


@pytest.mark.fake
def test_the_launch_that_reaches_the_driver(fake, stream, make):
    x, w = make(5, 70), make(70)
    y = kit.scale_rows(w=w, by=np.float32(2), x=x)
    seen = fake.last_launch
    assert (seen.grid, seen.block, seen.stream) == ((5, 1, 1), (64, 1, 1), int(stream.handle))
    assert [struct.unpack_from("Q", each)[0] for each in seen.arguments[:3]] == [x.ptr, w.ptr, y.ptr]
    assert seen.arguments[3] == struct.pack("f", 2)
    fake.clear_calls()
    assert kit.scale_rows(x[:0], w, 2).shape == (0, 70)
    assert "cuLaunchKernelEx" not in fake.calls()


@pytest.mark.fake
def test_an_input_that_is_copied_is_the_same_memory_for_each_parameter(fake, make):
    source = "#include <cuda_core/array>\n__global__ void k(cuda_core::Array<const float, 1>, const float*) {}"
    kernel = Program(source).kernel("k")
    twice = ops.operator(lambda op, x: op.launch(kernel, x, x, grid=1, block=1))
    twice(x := make(4, 1)[::2, 0])
    first, second = (struct.unpack_from("Q", each)[0] for each in fake.last_launch.arguments)
    assert first == second != x.ptr


def test_zeros_and_a_capture_on_the_arrays_own_stream(stream, make):
    @ops.operator
    def fresh(op, x):
        return op.zeros(x.shape, "i4"), op.zeros(2, x.dtype)

    x = make(3)
    with stream.create_graph_builder().begin_building() as builder:
        first, _ = fresh(fresh(x)[0])
    first.fill(7, stream=stream)
    builder.complete().launch(stream)
    assert first.to_numpy().tolist() == [0, 0, 0]
    assert len(builder.graph_definition.nodes()) == 4


def test_the_function_sees_only_shapes_and_dtypes(make):
    @ops.operator
    def look(op, x, flag, name="a", nothing=None):
        seen.extend([x.shape, x.dtype, x.ndim, x.size, hasattr(x, "strides"), flag, name, nothing])

    seen = []
    assert look(make(2, 3, dtype="i2").T, np.True_) is None
    assert seen == [(3, 2), np.dtype("i2"), 2, 6, False, True, "a", None]
    assert pickle.loads(pickle.dumps(kit.scale_rows)) is kit.scale_rows


def add(op, x, y):
    op.launch(kit.program().kernel("add", "float"), x, y, 1.0, 0, grid=1, block=1)


@pytest.mark.parametrize(
    ("body", "error", "words"),
    [
        (lambda op, x, outer: add(op, x, x), TypeError, r"input 'x', which is read-only.*mutates=\['x'\]"),
        (lambda op, x, outer: add(op, op.empty(1, "f4"), outer), TypeError, "was not given.*Pass it to the operator"),
        (lambda op, x, outer: add(op, op.empty(1, "f8"), x), TypeError, "float64 array"),
        (lambda op, x, outer: x, TypeError, "returns its input 'x'"),
        (lambda op, x, outer: outer, TypeError, "must return arrays from"),
        (lambda op, x, outer: op.empty(-1, "f4"), ValueError, "ints from 0 up"),
        (lambda op, x, outer: op.empty(2.5, "f4"), TypeError, "ints from 0 up"),
        (lambda op, x, outer: op.empty(1, None), TypeError, "dtype"),
        (
            lambda op, x, outer: op.launch(kit.program().kernel("peek"), x, op.empty((), "f4"), x, grid=1, block=1),
            TypeError,
            "static_argnums",
        ),
    ],
)
def test_a_mistake_in_the_function_says_what_to_do(make, body, error, words):
    with pytest.raises(error, match=words):
        ops.operator(lambda op, x: body(op, x, make(1)))(make(1))


def test_an_operand_is_good_for_one_call(stream, make):
    kept = []
    ops.operator(lambda op, x: kept.append(op.empty(1, "f4")))(make(1))
    with pytest.raises(ValueError, match="another call"):
        ops.operator(lambda op, x: add(op, kept[0], x))(make(1))
    with pytest.raises(TypeError, match=r"Operand|operator's array"):
        launch(stream, LaunchConfig(grid=1, block=1), kit.program().kernel("add", "float"), kept[0], 0, 1.0, 0)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x, w: kit.scale_rows(x, np.ones(3, "f4"), 1.0), TypeError, "w must be an array.*Copy it to the GPU"),
        (lambda x, w: kit.scale_rows(x, w, w), TypeError, "by must be a Python float"),
        (lambda x, w: kit.scale_rows(x, w), TypeError, "missing a required argument: 'by'"),
        (lambda x, w: kit.add_to(1.0, x), TypeError, "x is mutated"),
        (lambda x, w: kit.scale_rows(None, None, 1.0), TypeError, "pass stream="),
        (lambda x, w: ops.operator(mutates=["z"])(add), ValueError, "mutates names 'z'.*x, y"),
        (lambda x, w: ops.operator(lambda op, *args: None), TypeError, "fixed list"),
        (lambda x, w: kit.add_to.gradient(add), TypeError, "cannot have a gradient"),
    ],
)
def test_a_wrong_call_or_definition_says_what_to_do(make, call, error, words):
    with pytest.raises(error, match=words):
        call(make(2, 3), make(3))


@pytest.mark.multi_gpu
def test_arrays_decide_the_device_and_must_agree(device, make):
    second = type(device)(1)
    with second:
        x, w = (second.zeros(shape, "f4", stream=second.create_stream()) for shape in ((2, 3), 3))
    assert kit.scale_rows(x, w, 1.0).device_id == 1
    with pytest.raises(ValueError, match="x is on device 1, but w is on device 0"):
        kit.scale_rows(x, make(3), 1.0)


def test_no_framework_is_imported():
    script = """
        import sys
        from cuda.core import Device, LaunchConfig, Program, launch
        assert not [name for name in sys.modules if ".ops" in name]
        from cuda.core import ops
        x = Device().empty(1, "f4", stream=Device().default_stream)
        ops.operator(ops.tune(N=[1])(lambda op, x, *, N: op.zeros(N, x.dtype)))(x)
        assert not {"torch", "jax", "cupy"} & set(sys.modules)
    """
    run_script(script)
