"""Operators in torch. Those without the `gpu` mark use tensors that have no memory."""

import pytest

from cuda.core import ops
from ops import kit
from support import gpu_library, import_library, run_script, torch_capture

pytestmark = [pytest.mark.extension, pytest.mark.keeps("library")]
DTYPES = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


@pytest.fixture
def torch(request, device):
    torch = (gpu_library if request.node.get_closest_marker("gpu") else import_library)("torch")
    yield torch
    torch.compiler.reset()


@pytest.fixture
def make(torch):
    def make(shape, dtype="float32", seed=0, grad=False):
        return torch.from_numpy(kit.numbers(shape, seed)).to("cuda", getattr(torch, dtype)).requires_grad_(grad)

    return make


def everything(x, w, total):
    first, second = kit.both(x, w)
    kit.add_to(total, first.detach(), by=2.0)
    return kit.scale_rows(first, w, 2.0).sum(dim=1) + second.sum()


def in_torch(x, w, total):
    total += 2 * (x * w).detach()
    return (2 * x * w * w).sum(dim=1) + (3 * x * w).sum()


def check(torch, function, make, rows, dtype):
    results = []
    for each in (function, in_torch):
        x, w, total = make((rows, 6), dtype, grad=True), make(6, dtype, 1, grad=True), make((rows, 6), dtype, 2)
        y = each(x, w, total)
        results.append((y, total, *torch.autograd.grad(y.sum(), (x, w))))
    torch.testing.assert_close(*results)


@pytest.mark.gpu
@DTYPES
@pytest.mark.parametrize("rows", [3, 0])
def test_eager_and_autograd(torch, make, dtype, rows):
    x, w = make((6, rows), dtype).T, make(6, dtype, 1)
    torch.testing.assert_close(kit.scale_rows(x, w, 2), 2 * x * w)
    torch.testing.assert_close(kit.gradients(x, w, x, 1.0), (x * w, (x * x).sum(dim=0)))
    version = x._version
    assert kit.add_to(x, torch.ones_like(x)) is x and (x._version > version or not rows)
    torch.testing.assert_close(x, make((6, rows), dtype).T + 1)
    with torch.inference_mode():
        torch.testing.assert_close(kit.scale_rows(x * 1, w, 2), 2 * x * w)
    check(torch, everything, make, rows, dtype)


@pytest.mark.gpu
@pytest.mark.unsanitized
@DTYPES
def test_compiled_once_for_every_shape(torch, make, dtype):
    compiled = torch.compile(everything, fullgraph=True, dynamic=True)
    check(torch, compiled, make, 3, dtype)
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in (2, 4, 5):
            check(torch, compiled, make, rows, dtype)
    check(torch, compiled, make, 0, dtype)


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_a_tuned_operator_is_compiled_and_captured_before_it_is_tuned(torch, make):
    x, w = make((9, 100)), make(100, seed=1)
    for mode in (None, "reduce-overhead"):
        compiled = torch.compile(lambda x, w, f=kit.tuned_scale_rows(): f(x, w, 2.0) + 1, fullgraph=True, mode=mode)  # noqa: B008
        for _ in range(4):
            torch.testing.assert_close(compiled(x, w), 2 * x * w + 1)
    tuned, graph = kit.tuned_scale_rows(), torch.cuda.CUDAGraph()
    x = make((700, 100))
    with torch_capture(graph):
        y = tuned(x, w, 2.0)
    graph.replay()
    torch.testing.assert_close(y, 2 * x * w)
    assert len(tuned.results) == 2


@pytest.mark.gpu
@DTYPES
def test_in_a_cuda_graph(torch, make, dtype):
    x, w, total, graph = make((3, 6), dtype), make(6, dtype, 1), make((3, 6), dtype, 2), torch.cuda.CUDAGraph()
    with torch_capture(graph):
        y, (_, sums) = everything(x, w, total), kit.gradients(x, w, x, 1.0)
    expected = total.clone()
    for seed in (3, 4):
        x.copy_(make((3, 6), dtype, seed))
        graph.replay()
        torch.testing.assert_close((y, sums, total), (in_torch(x, w, expected), (x * x).sum(dim=0), expected))


@pytest.mark.gpu
@pytest.mark.unsanitized
@DTYPES
def test_opcheck(torch, make, dtype):
    x, w, y = make((3, 6), dtype, grad=True), make(6, dtype, 1, grad=True), make((3, 6), dtype, 2)
    torch.library.opcheck(kit.scale_rows.torch_op(x, w, 2.0), (x, w, 2.0))
    torch.library.opcheck(kit.both.torch_op(x, w), (x, w))
    torch.library.opcheck(kit.add_to.torch_op(y, y), (y, y + 1, 1.0))


@pytest.mark.gpu
def test_the_current_stream_is_used(torch, make):
    x, w = make((3, 6)), make(6, seed=1)
    kit.scale_rows(x, w, 1.0)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        torch.testing.assert_close(kit.scale_rows(x * 2, w, 1.0), 2 * x * w)


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_a_second_definition_replaces_the_first(torch, make):
    x, w, names = make((3, 6)), make(6, seed=1), {}
    exec("def model(x, w): return f(x, w)", names)
    model = torch.compile(names["model"], fullgraph=True)
    for by in (1.0, 2.0):
        names["f"] = ops.operator(lambda op, x, w, by=by: kit.scaled(op, x, w, by, 64))
        torch.testing.assert_close(model(x, w), by * x * w)


@pytest.mark.gpu
def test_two_libraries_in_one_call_are_refused(torch, make, device, stream):
    with pytest.raises(TypeError, match=r"x is from torch, but w is from cuda\.core\. Convert one"):
        kit.scale_rows(make((3, 6)), device.zeros(6, "f4", stream=stream), 1.0)


def test_the_function_is_the_fake_implementation(torch):
    x, w = (torch.empty(shape, device="meta", dtype=torch.bfloat16, requires_grad=True) for shape in ((3, 6), (6,)))
    y = everything(x, w, torch.empty_like(x))
    found = (y, *torch.autograd.grad(y.sum(), (x, w)))
    assert [(each.shape, each.dtype) for each in found] == [(shape, x.dtype) for shape in ((3,), (3, 6), (6,))]
    assert kit.tuned_scale_rows()(x, w, 1).shape == (3, 6)
    picky = ops.operator(ops.tune(BLOCK=["nothing", 32])(lambda op, x, w, *, BLOCK: kit.scaled(op, x, w, 1.0, BLOCK)))
    assert picky(x, w).shape == (3, 6)


@pytest.mark.parametrize("first", ["compiled", "eager"])
def test_torch_compile_makes_one_graph_for_every_shape(torch, first):
    script = """
        from ops import kit
        import sys, torch
        if sys.argv[1] == "eager":
            kit.scale_rows(torch.empty(3, 6, device="meta"), torch.empty(6, device="meta"), 2.0)
        graphs = []
        def keep(graph, inputs):
            graphs.append(graph.code)
            return graph.forward
        from torch._dynamo.backends.common import aot_autograd
        def model(x, w, total):
            return kit.add_to(total, kit.scale_rows(x, w, 2.0), by=2.0) + 1
        model = torch.compile(model, fullgraph=True, dynamic=True, backend=aot_autograd(fw_compiler=keep))
        for rows in (3, 4, 9):
            x, w = torch.empty(rows, 6, device="meta"), torch.empty(6, device="meta")
            assert model(x, w, torch.empty_like(x)).shape == (rows, 6)
        print(len(graphs), *graphs)
    """
    output = run_script(script, first).stdout
    assert output.startswith("1 ") and "cuda_core.scale_rows_1" in output and "cuda_core.add_to_1" in output


@pytest.mark.parametrize("where", ["meta", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.unsanitized])])
def test_a_first_eager_call_imports_no_compiler_and_keeps_none_of_the_caller_s_variables(torch, where):
    script = """
        import gc, sys, weakref
        import torch
        from ops import kit
        def model():
            x, w = (torch.ones(shape, device=sys.argv[1], requires_grad=True) for shape in ((3, 6), (6,)))
            unrelated = torch.ones(1)
            kit.scale_rows(x.detach(), w.detach(), 2.0)
            kit.scale_rows(x, w, 2.0).sum().backward()
            return weakref.ref(unrelated)
        torch.ones(1, device=sys.argv[1], requires_grad=True).sum().backward()
        gc.disable()
        print(model()() is None, "torch._dynamo" in sys.modules)
    """
    assert run_script(script, where).stdout.split() == ["True", "False"]


def test_what_torch_cannot_do_says_what_to_do(torch):
    x, w = torch.empty(3, 6, device="meta", requires_grad=True), torch.empty(6, device="meta")
    with pytest.raises(RuntimeError, match=r"gradients has no gradient\. Register one with @gradients\.gradient"):
        kit.gradients(x, w, x, 1.0)[0].sum().backward()
    with pytest.raises(RuntimeError, match="no_grad"):
        kit.add_to(torch.empty_like(x), x)
    with pytest.raises(ValueError, match="on the cpu"):
        kit.scale_rows(torch.ones(3, 6), torch.ones(6), 1.0)
    with pytest.raises(ValueError, match="x is on device meta, but w is on device cpu"):
        kit.scale_rows(x, torch.ones(6), 1.0)
    with pytest.raises(TypeError, match="leave out stream="):
        kit.scale_rows(x, w, 1.0, stream=1)
    wrong = ops.operator(lambda op, x, w: op.empty(x.shape, x.dtype))
    for gradient, words in (
        (lambda i, o, dy: dy, "one value for each array input"),
        (lambda i, o, dy: (dy, dy), "shape"),
    ):
        wrong.gradient(gradient)
        with pytest.raises((TypeError, ValueError), match=words):
            wrong(x, w).sum().backward()
