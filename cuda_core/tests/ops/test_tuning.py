"""The promises of `ops.tune`."""

import json
import uuid

import numpy as np
import pytest

from cuda.core import LaunchConfig, NVRTCError, Program, launch, ops
from support import gpu_library, run_script, start_script

pytestmark = [pytest.mark.extension, pytest.mark.keeps("library")]
SOURCE = """
#include <cuda_core/array>
// It adds 1. Variant 1 is slow, 2 leaves out an element, 3 goes out of bounds, and a negative one does not compile.
template <int V> __global__ void step(cuda_core::Array<float, 1> x) {
    static_assert(V >= 0, "no such variant");
    for (long long start = clock64(); V == 1 && clock64() - start < 200000;);
    for (int i = threadIdx.x + (V == 2); i < x.size() + (V == 3); i += blockDim.x) x(i) += 1;
}
__global__ void raw(float* x) { x[threadIdx.x] += 1; }
"""


@pytest.fixture
def program(device):
    return Program(f"{SOURCE}__device__ int unique_{uuid.uuid4().hex};")


@pytest.fixture
def x(device, stream):
    return device.zeros(100, "f4", stream=stream)


@pytest.fixture
def measured(monkeypatch):
    """The candidates that are timed."""
    from cuda.core.ops._search import Search

    seen, time = [], Search._time
    monkeypatch.setattr(
        Search, "_time", lambda self, n, timer: seen.append(self._candidates[n]) or time(self, n, timer)
    )
    return seen


def plain(program, **space):
    @ops.tune(**space)
    def step(stream, x, *, V, BLOCK=32):
        launch(stream, LaunchConfig(grid=1, block=BLOCK), program.kernel("step", V), x)

    return step


def operator(program, **space):
    @ops.operator(mutates=["x"])
    @ops.tune(**space)
    def step(op, x, *, V, BLOCK=32):
        op.launch(program.kernel("step", V), x, grid=1, block=BLOCK)

    return step


@pytest.fixture(params=["plain", "operator"])
def tuned(request, program, stream):
    """Makes a tuned function. Gives a function of the array that calls it, with its `results`."""

    def make(program=program, **space):
        step = (plain if request.param == "plain" else operator)(program, **space)
        call = (lambda x: step(stream, x)) if request.param == "plain" else (lambda x: step(x))
        call.results = step.results
        return call

    return make


def statuses(step):
    return {row.candidate["V"]: row.status for row in step.results}


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_data_is_changed_exactly_once_and_the_fastest_wins(tuned, x):
    step = tuned(V=[1, 0])
    step(x[10:90:2])
    assert x.to_numpy().tolist() == [float(10 <= i < 90 and i % 2 == 0) for i in range(100)]
    best, other = step.results
    assert (best.candidate, best.status, other.status) == ({"V": 0}, "best", "ok")
    assert best.milliseconds < other.milliseconds and best.registers > 0 and best.spills is not None


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_candidates_that_are_wrong_slow_or_fail_are_reported(tuned, x):
    step = tuned(V=[-1, 0, 1, 2, 3])
    with pytest.warns(RuntimeWarning, match="V=2 is rejected: beside V=0, 1 of the 100 elements of .* differ"):
        step(x)
    assert x.to_numpy().tolist() == [1] * 100
    assert statuses(step) == {0: "best", 1: "slow", 2: "wrong", 3: "failed", -1: "failed"}
    assert "no such variant" in str(step.results) and "IndexError" in str(step.results)


@pytest.mark.gpu
def test_a_torch_tensor_and_a_buffer_are_put_back(program, device, stream):
    @ops.tune(N=[0, 1])
    def step(stream, x, *, N):
        launch(stream, LaunchConfig(grid=1, block=4), program.kernel("raw"), x)

    tensor, ours = gpu_library("torch").ones(4, device="cuda"), device.zeros(4, "f4", stream=stream)
    step(stream, tensor)
    step(stream, ours.exporting_obj)
    assert (tensor.tolist(), ours.to_numpy().tolist()) == ([2] * 4, [1] * 4)


def test_a_fill_or_a_copy_in_a_candidate_is_undone_and_compared(device, stream):
    @ops.tune(VALUE=[7, 8])
    def shift(stream, x, y, *, VALUE):
        y.copy_from(x, stream)
        x.fill(VALUE, stream=stream)

    x, y = (device.to_device(np.full(3, n, "i4"), stream=stream) for n in (1, 2))
    with pytest.warns(RuntimeWarning, match="VALUE=8 is rejected.* 3 of the 3 elements of argument 2"):
        shift(stream, x, y)
    assert (x.to_numpy().tolist(), y.to_numpy().tolist()) == ([7] * 3, [1] * 3)


def test_a_bare_address_that_may_be_written_is_refused(program, stream, x):
    step = ops.tune(N=[1])(lambda s, *, N: launch(s, LaunchConfig(grid=1, block=1), program.kernel("raw"), x.ptr))
    with pytest.raises(TypeError, match="could not put its contents back"):
        step(stream)


def test_if_all_fail_the_first_error_is_raised(tuned, x):
    with pytest.raises(NVRTCError, match="V=-1"):
        tuned(V=[-1, -2])(x)
    step = tuned(V=[0], BLOCK=[4096, 32])
    step(x)
    assert [row.status for row in step.results] == ["best", "failed"]


def test_only_what_is_new_is_measured(tuned, program, x, measured):
    step = tuned(V=[0, 4])
    for array in (x, x, x[:65]):
        step(array)
    tuned(V=[0, 4])(x)
    assert measured == [{"V": 0}, {"V": 4}]
    tuned(V=[5, 0, 4])(x)
    assert measured[2:] == [{"V": 5}]
    step(x[:64])
    assert len(measured) == 5
    tuned(Program(program._backend.code.replace("+= 1;", "+= 2;")), V=[0, 4])(x)
    assert len(measured) == 7


def test_a_constant_that_a_helper_names_is_part_of_the_code(stream, x, measured):
    def tuned_with(size):
        def helper(n):
            return n * size

        return ops.tune(N=[1])(lambda stream, x, *, N: helper(N))

    for size in (-7, -7, -8):
        tuned_with(size)(stream, x)
    assert len(measured) == 2


def test_candidates_compile_side_by_side(tuned, x, monkeypatch):
    from cuda.core._compiler import workers

    sizes, compile_all = [], workers.compile_side_by_side
    monkeypatch.setattr(workers, "compile_side_by_side", lambda each: sizes.append(len(each)) or compile_all(each))
    tuned(V=[0, 4, 5], BLOCK=[32, 64])(x)
    assert sizes == [3]


def test_key_and_where(tuned, x, measured):
    step = tuned(V=[0, 4], BLOCK=[32, 64], key=lambda x: x.size > 10, where=lambda V, BLOCK: (V, BLOCK) != (4, 64))
    step(x), step(x[:20])
    assert len(measured) == 3
    step = tuned(V=[6], BLOCK=[64, 90], where=lambda BLOCK, x: x.size - 1 == BLOCK)
    step(x[:65]), step(x[:91]), step(x[:65])
    assert [each["BLOCK"] for each in measured[3:]] == [64, 90]
    with pytest.raises(ValueError, match="no candidate for these arguments"):
        step(x)


def test_a_large_space_stops_at_its_budget_and_shows_progress(tuned, x, measured, monkeypatch, capsys):
    ticks = iter(range(10**6))
    monkeypatch.setattr("cuda.core.ops._search.time", type("Clock", (), {"monotonic": lambda: next(ticks)}))
    step = tuned(V=[0], BLOCK=range(32, 1000), search=10)
    step(x)
    count = len(measured)
    assert 1 < count < 10 and sum(row.status == "not tried" for row in step.results) == 968 - count
    assert "Tuning step [#" in capsys.readouterr().err
    tuned(V=[0], BLOCK=range(32, 1000), search=10)(x)
    assert len(measured) == count


def test_a_capture_measures_nothing_on_its_stream(program, device, stream, x, measured):
    with stream.create_graph_builder().begin_building() as builder:
        operator(program, V=[0, 4])(x, stream=builder)
        with pytest.warns(RuntimeWarning, match="cannot be in a capture"):
            plain(program, V=[0, 4])(builder, x)
    assert len(builder.graph_definition.nodes()) == 2 == len(measured)
    plain(program, V=[0, 4])(stream, x)
    with stream.create_graph_builder().begin_building() as builder:
        (stored := plain(program, V=[0, 4]))(builder, x)
    assert len(stored.results) == 2 and len(measured) == 4


SCRIPT = """
from ops.test_tuning import *
from cuda.core import Device
from cuda.core.ops._search import Search
time, stream = Search._time, Device().create_stream()
Search._time = lambda *arguments: print("measured") or time(*arguments)
x = Device().zeros(100, "f4", stream=stream)
step = operator(Program(SOURCE + "__device__ int unique_{};"), V=[0, 4, 5])
step(x)
assert len(step.results) == 3
"""


def test_two_processes_tune_at_once_and_a_third_measures_nothing():
    script = SCRIPT.format(uuid.uuid4().hex)
    with start_script(script) as first, start_script(script) as second:
        outputs = [child.communicate(timeout=90) for child in (first, second)]
    assert (first.returncode, second.returncode) == (0, 0), outputs
    assert "measured" in outputs[0][0] + outputs[1][0]
    assert run_script(script).stdout == ""


def test_results_are_saved_and_loaded(tuned, x, measured, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_CORE_CACHE", "0")
    first, second, path = tuned(V=[0, 4]), tuned(V=[0, 4]), tmp_path / "tuning.json"
    first(x)
    first.results.save(path)
    second.results.load(path)
    second(x)
    assert list(second.results) == list(first.results) and len(measured) == 2
    good = path.read_text()
    newer, negative = json.loads(good) | {"version": 2}, good.replace('"milliseconds": ', '"milliseconds": -')
    for text in (good[:-9], "[]", "[" * 10**5, json.dumps(newer), negative, good.replace("digest", "x")):
        path.write_text(text)
        with pytest.warns(RuntimeWarning, match="measured anew"):
            (fresh := tuned(V=[0, 4])).results.load(path)
    fresh(x)
    assert len(measured) == 4


def test_results_are_a_table_and_a_plot(device, stream):
    pytest.importorskip("matplotlib").use("agg")
    step = ops.tune(NAME=["<b>", "$x^$"])(lambda stream, x, *, NAME: None)
    step(stream, device.empty((3, 100), "f4", stream=stream))
    head, *rows = str(step.results).splitlines()
    assert head.split("  ")[0] == "key" and "registers" in head and "spills" in head
    assert len(rows) == 2 and rows[0].startswith("float32 4 128") and rows[0].endswith("best")
    assert "NAME=&lt;b&gt;" in step.results._repr_html_()
    axes = step.results.plot()
    axes.figure.canvas.draw()
    assert len(axes.patches) == 2


@pytest.mark.parametrize(
    ("space", "error", "words"),
    [
        ({}, TypeError, "needs a parameter"),
        ({"V": 4}, TypeError, "list of the values"),
        ({"V": []}, ValueError, "from 1 to"),
        ({"V": range(10**12)}, ValueError, "from 1 to"),
        ({"x": [1]}, TypeError, "keyword-only parameter x"),
        ({"V": [0], "where": lambda W: True}, TypeError, "where has a parameter W"),
        ({"V": [0], "where": lambda V: False}, ValueError, "no candidate"),
        ({"V": [0], "search": 0}, ValueError, "seconds"),
    ],
)
def test_a_wrong_space_is_refused(space, error, words):
    with pytest.raises(error, match=words):
        plain(None, **space)
