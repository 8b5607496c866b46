"""Operators in JAX."""

import ctypes
import re
import struct
import sys

import numpy as np
import pytest

from cuda.core import LaunchConfig, Program, launch, ops
from ops import kit
from support import gpu_library, import_library, run_script

# Under compute-sanitizer, XLA's compiler can hang.
pytestmark = [pytest.mark.extension, pytest.mark.keeps("library"), pytest.mark.unsanitized]
X, W = kit.numbers((3, 6)), kit.numbers(6, 1)


@pytest.fixture
def jax(request, device):
    return (gpu_library if request.node.get_closest_marker("gpu") else import_library)("jax")


def with_operators(x, w):
    first, second = kit.both(x, w)
    return kit.scale_rows(first, w, 2.0).sum(axis=1) + second.sum()


def in_jax(x, w):
    return (2 * x * w * w).sum(axis=1) + (3 * x * w).sum()


def transforms(jax):
    def gradient(f):
        return jax.grad(lambda x, w: f(x, w).sum().astype("float32"), (0, 1))

    def batched(f):
        return lambda x, w: jax.vmap(f, (1, None))(jax.numpy.stack([x, -x], 1), w)

    def scanned(f):
        return lambda x, w: jax.lax.scan(lambda w, x: (-w, f(x, w)), w, jax.numpy.stack([x, x + 1, x]))[1]

    return {
        "eager": lambda f: f,
        "jit": jax.jit,
        "grad": gradient,
        "vmap": batched,
        "scan": scanned,
        "jit of vmap of grad": lambda f: jax.jit(batched(gradient(f))),
        "grad of scan": lambda f: gradient(scanned(f)),
    }


WAYS = ["eager", "jit", "grad", "vmap", "scan", "jit of vmap of grad", "grad of scan"]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("way", WAYS)
def test_values(jax, way, dtype):
    for rows in (3, 0):
        x, w = (jax.numpy.asarray(each, dtype) for each in (X[:rows], W))
        found, wanted = (jax.tree.leaves(transforms(jax)[way](f)(x, w)) for f in (with_operators, in_jax))
        for one, other in zip(found, wanted, strict=True):
            assert isinstance(one, jax.Array) and one.dtype == dtype
            np.testing.assert_allclose(one.astype("f4"), other.astype("f4"), rtol=0 if dtype == "float32" else 0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("way", ["eager", "jit", "vmap", "scan"])
def test_a_mutated_input_comes_back_as_a_new_array(jax, way, dtype):
    x, w = (jax.numpy.asarray(each, dtype) for each in (X, W))
    found = transforms(jax)[way](lambda x, w: kit.add_to(x, x * w, by=2.0) - x)(x, w)
    np.testing.assert_array_equal(found, transforms(jax)[way](lambda x, w: 2 * x * w)(x, w))
    np.testing.assert_array_equal(x.astype("f4"), X)


@pytest.mark.gpu
def test_a_compiled_function_runs_no_python(jax):
    tuned, calls = kit.tuned_scale_rows(), []
    compiled = jax.jit(lambda x, w: tuned(x, w, 2.0)).lower(X, W).compile()
    x, w = jax.numpy.asarray(X), jax.numpy.asarray(W)
    compiled(x, w)
    sys.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_filename))
    y = compiled(x, w).block_until_ready()
    sys.setprofile(None)
    np.testing.assert_array_equal(y, 2 * X * W)
    assert len(tuned.results) == 2 and "callback" not in compiled.as_text()
    assert not [name for name in calls if "cuda/core" in name or name == kit.__file__]


@pytest.mark.gpu
def test_unchecked_calls_are_right_in_a_command_buffer(jax):
    @jax.jit
    def chain(x, y):
        for _ in range(20):
            x = kit.add_to(x, y) + 1
        return x

    assert "cuda_core_operator" in chain.lower(X, X).as_text()
    kept = [chain(X + turn, jax.numpy.asarray(X * turn)) for turn in range(6)]
    np.testing.assert_array_equal(kept, [X + turn + 20 * (X * turn + 1) for turn in range(6)])


@pytest.mark.gpu
def test_a_bounds_error_fails_the_next_operator(jax):
    w = jax.numpy.asarray(W)
    kit.peek(w, 6).block_until_ready()
    with pytest.raises(Exception, match=r"IndexError in an earlier kernel: peek.*index 6"):
        kit.peek(w, 1).block_until_ready()
    assert kit.peek(w, 2) == W[2]


@pytest.mark.parametrize("way", WAYS)
def test_each_transform_traces(jax, way):
    found, wanted = (jax.eval_shape(transforms(jax)[way](f), X, W) for f in (with_operators, in_jax))
    assert found == wanted


def test_a_call_is_named_by_its_content_in_any_process(jax):
    script = """
        import jax, re
        from ops import kit
        x, w = kit.numbers((3, 6)), kit.numbers(6)
        for by in ORDER:
            text = str(jax.make_jaxpr(lambda x, w: kit.scale_rows(x, w, by))(x, w))
            print(by, *re.findall("[0-9a-f]{64}", text))
    """
    first, second = (run_script(script.replace("ORDER", order)).stdout.splitlines() for order in ("1, 2", "2, 1"))
    assert first == second[::-1] and len({line.split()[1] for line in first}) == 2


def test_two_copies_of_one_code_are_two_calls(jax):
    def traced():
        kernel = Program("__constant__ float c; __global__ void k(float* y) { *y = c; }").kernel("k")
        copy = ops.operator(lambda op, x: (y := op.empty(1, "f4"), op.launch(kernel, y, grid=1, block=1))[0])
        return re.findall(r"[0-9a-f]{64}-\d+", str(jax.make_jaxpr(copy)(W)))

    assert traced() != traced()


def test_what_jax_cannot_do_says_what_to_do(jax, stream):
    def refused(error, words, function):
        with pytest.raises(error, match=words):
            jax.eval_shape(function, X, W)

    refused(TypeError, "by must be a Python float.*static_argnums", lambda x, w: kit.scale_rows(x, w, w[0]))
    refused(TypeError, "argument 4 is the array.*static_argnums", lambda x, w: kit.gradients(x, w, x, w[0]))
    refused(RuntimeError, "gradients has no gradient", jax.grad(lambda x, w: kit.gradients(x, w, x, 1.0)[1].sum()))
    refused(TypeError, "Let the function return x", ops.operator(mutates=["x"])(lambda op, x, w: None))
    refused(TypeError, "jax_enable_x64", ops.operator(lambda op, x, w: op.empty(1, "f8")))
    refused(TypeError, "argument 2 is a float32 array of shape", lambda x, w: kit.scale_rows(x, x, 1.0))
    one, add = LaunchConfig(grid=1, block=1), kit.program().kernel("add", "float")
    refused(TypeError, "traced by JAX.*ops.operator", lambda x, w: launch(stream, one, add, x, w, 1.0, 0))
    on_cpu = jax.device_put((X, W), jax.devices("cpu")[0])
    with pytest.raises(ValueError, match="runs on a GPU"):
        kit.scale_rows(*on_cpu, 1.0)


@pytest.mark.fake
def test_the_handler_under_xlas_own_calls(jax, fake, stream):
    """XLA calls it for the CPU, through a wrapper that supplies the stream which only a GPU's runtime has."""
    from cuda.core.ops import _jax, _recipes

    function, words = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p), ctypes.POINTER(ctypes.c_size_t)
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    handler = function(unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(_recipes.handler(False), None))
    get_stream = function(lambda query: ctypes.cast(query, words).__setitem__(3, int(stream.handle)))

    @function
    def with_a_stream(call):
        frame = ctypes.cast(call, words)
        if frame[1]:  # It asks for the handler's version.
            return handler(call)
        real, api = frame[2], (ctypes.c_size_t * 11)(*ctypes.cast(frame[2], words)[:11])
        api[10], frame[2] = ctypes.cast(get_stream, ctypes.c_void_p).value, ctypes.addressof(api)
        error, frame[2] = handler(call), real
        return error

    jax.ffi.register_ffi_target(_jax.TARGETS[False], jax.ffi.pycapsule(with_a_stream), platform="cpu")
    KEPT.append(with_a_stream)
    x, w = jax.device_put((X, W), jax.devices("cpu")[0])
    y = jax.jit(lambda x, w: kit.scale_rows(x, w, 2.0))(x, w).block_until_ready()
    seen = fake.last_launch
    assert (seen.stream, seen.grid, seen.arguments[3]) == (int(stream.handle), (3, 1, 1), struct.pack("f", 2))
    assert struct.unpack("Q8xqqqq8x", seen.arguments[0]) == (x.unsafe_buffer_pointer(), 3, 6, 6, 1)
    assert struct.unpack_from("Q", seen.arguments[2]) == (y.unsafe_buffer_pointer(),)
    fake.fail("cuLaunchKernelEx", "INVALID_VALUE")
    with pytest.raises(Exception, match="scale_rows could not be launched: CUDA_ERROR_INVALID_VALUE"):
        jax.jit(lambda x, w: kit.scale_rows(x, w, 3.0))(x, w).block_until_ready()
    with pytest.raises(Exception, match="must be traced in the process"):
        jax.ffi.ffi_call(_jax.TARGETS[False], y)(x, recipe="0").block_until_ready()


KEPT = []  # XLA cannot forget a handler.
