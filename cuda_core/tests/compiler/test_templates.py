"""`Program.kernel` and `Program.kernels`, and a `Program` as a pickle."""

import os
import pickle
import signal
import subprocess
import time
import uuid
from pathlib import Path

import numpy as np
import pytest

from cuda.core import Device, LaunchConfig, NVRTCError, Program, ProgramOptions, launch
from support import import_library, run_script, start_script

pytestmark = pytest.mark.extension
SOURCE = """
template <class T> __global__ void of(T* x) {}
template <auto V> __global__ void value(decltype(V)) {}
template <int N> __global__ void positive() { static_assert(N > 0, "N is not positive"); }
namespace space { template <class T, int N> __global__ void fill(T* x) { x[threadIdx.x] = T(float(N)); } }
__global__ void plain(int) {}
__global__ void other() {}
"""


@pytest.fixture
def program(device):
    return Program(f"{SOURCE}// {uuid.uuid4()}")


@pytest.fixture
def workers(monkeypatch):
    """The processes that are started. The caller's first compile waits, so that they get work."""
    from cuda.core._compiler import frontend, workers

    started, popen, compile_here = [], subprocess.Popen, frontend.code_or_error
    monkeypatch.setattr(workers, "usable_cpus", lambda: 3)
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: started.append(popen(*a, **k)) or started[-1])
    monkeypatch.setattr(workers._Worker, "__init__", wait_for_start(workers._Worker.__init__))
    here = []
    monkeypatch.setattr(frontend, "code_or_error", lambda request: here.append(request[1]) or compile_here(request))
    return started, here


def wait_for_start(init):
    def waiting(self, *arguments):
        init(self, *arguments)
        while not self._has_started and self._thread.is_alive():
            time.sleep(0.01)

    return waiting


@pytest.mark.parametrize(
    ("argument", "spelling"),
    [
        (np.float32, "float"),
        (np.dtype("i8"), "long long"),
        (np.int8, "signed char"),
        (float, "double"),
        (np.bool_, "bool"),
        (np.float16, "__half"),
        (np.complex64, "cuda::std::complex<float>"),
        ("uint16", "unsigned short"),
        ("const float4", "const float4"),
        ("__nv_bfloat16", "__nv_bfloat16"),
    ],
)
def test_a_type(program, argument, spelling):
    assert str(program.kernel("of", argument).signature) == f"of<{spelling}>({spelling}*)"


@pytest.mark.parametrize(
    ("library", "get", "spelling"),
    [
        ("ml_dtypes", lambda module: module.bfloat16, "__nv_bfloat16"),
        ("ml_dtypes", lambda module: np.dtype(module.float8_e4m3fn), "__nv_fp8_e4m3"),
        ("torch", lambda module: module.bfloat16, "__nv_bfloat16"),
        ("jax", lambda module: module.numpy.float16, "__half"),
    ],
)
def test_another_librarys_dtype(program, library, get, spelling):
    assert program.kernel("of", get(import_library(library))).signature.parameters[0].spelling == f"{spelling}*"


def test_equal_python_values_are_different_arguments(program):
    for _ in range(2):
        types = [program.kernel("value", each).signature.parameters[0].spelling for each in (1, True, np.int64(1))]
        assert types == ["int", "bool", "int"]
        with pytest.raises(TypeError, match=r"a dtype, an int, a bool or C\+\+ in a str, not float"):
            program.kernel("value", 1.0)
    names = [program.kernel("value", each).signature.name for each in (-(1 << 63), (1 << 64) - 1)]
    assert names == [f"value<{-(1 << 63)}>", f"value<{(1 << 64) - 1}>"]


@pytest.mark.parametrize(
    ("argument", "error"),
    [
        (None, TypeError),
        ([1], TypeError),
        (np.dtype(">f4"), TypeError),
        (np.dtype("f4,f4"), TypeError),
        (1 << 64, OverflowError),
    ],
)
def test_an_argument_with_no_meaning_is_refused(program, argument, error):
    with pytest.raises(error):
        program.kernel("of", argument)


def test_an_instance_is_compiled_once(program, monkeypatch):
    first, plain = program.kernel("space::fill", np.float32, 3), program.kernel("plain")
    monkeypatch.setattr("cuda.core._compiler.frontend.compile_program", None)
    assert program.kernel("space::fill", np.float32, 3) is first
    assert program.kernel("space::fill", "float", 3) == program.kernel("space::fill<float, 3>") == first
    assert program.kernel("plain") is plain
    assert program.kernel("other").num_arguments == 0
    program.close()
    with pytest.raises(RuntimeError, match="closed"):
        program.kernel("plain")


def test_a_failure_gives_the_compilers_message(program):
    with pytest.raises(NVRTCError, match="N is not positive"):
        program.kernel("positive", 0)
    with pytest.raises(NVRTCError, match='"nothing" is undefined'):
        program.kernel("of", "nothing")


@pytest.mark.fake
def test_each_device_gets_its_own_architecture(monkeypatch):
    Device(0).set_current()
    follows, chosen = Program(SOURCE), Program(SOURCE, options={"arch": "sm_90"})
    first = [each.kernel("plain") for each in (follows, chosen)]
    Device(1).set_current()
    monkeypatch.setattr("cuda.core._compiler.flags.Device", lambda: type("Other", (), {"arch": "90a"}))
    try:
        assert [each.kernel("plain") == kernel for each, kernel in zip((follows, chosen), first, strict=True)] == [
            False,
            True,
        ]
    finally:
        Device(0).set_current()
    assert follows.kernel("plain") is first[0]


@pytest.mark.gpu
def test_instances_run(program, device, stream):
    variants = [(np.float16, 2), (np.int64, 3), (np.complex64, 4)]
    for (dtype, n), kernel in zip(variants, program.kernels("space::fill", variants), strict=True):
        x = device.zeros(3, dtype, stream=stream)
        launch(stream, LaunchConfig(grid=1, block=3), kernel, x)
        assert x.to_numpy().tolist() == [n] * 3


def test_variants_are_compiled_by_workers_that_then_end(program, workers):
    started, here = workers
    kernels = program.kernels("positive", [1, 2, (3,), [4], 2])
    assert [kernel.signature.name for kernel in kernels] == [f"positive<{n}>" for n in (1, 2, 3, 4, 2)]
    assert len(here) < 4 and len(started) == 2 and all(process.returncode is not None for process in started)
    again = Program(program._backend.code)  # The workers have filled the cache.
    assert len(again.kernels("positive", [1, 2, 3, 4])) == 4 and len(started) == 2


def test_a_workers_error_is_raised_and_the_rest_are_kept(program, workers, monkeypatch):
    with pytest.raises(NVRTCError, match="N is not positive"):
        program.kernels("positive", [0, 1, 2])
    assert ["positive<0>"] not in workers[1]
    monkeypatch.setattr("cuda.core._compiler.frontend.compile_program", None)
    assert len(program.kernels("positive", [1, 2])) == 2


@pytest.mark.parametrize("death", ["os._exit(1)", "setattr(frontend, 'code_or_error', lambda request: os._exit(1))"])
def test_a_worker_that_dies_costs_a_compile_here(program, workers, monkeypatch, death):
    from cuda.core._compiler.workers import _START

    start = _START.replace("serve(*", f"import os; from cuda.core._compiler import frontend; {death}; serve(*")
    monkeypatch.setattr("cuda.core._compiler.workers._START", start)
    assert len(set(program.kernels("positive", [1, 2, 3]))) == len(workers[1]) == 3


def test_workers_do_not_outlive_their_parent():
    script = """
import subprocess, time
from cuda.core import Program
from cuda.core._compiler import frontend, workers
workers.usable_cpus, popen = lambda: 2, subprocess.Popen
subprocess.Popen = lambda *a, **k: (started := popen(*a, **k), print(started.pid, flush=True))[0]
frontend.code_or_error = lambda request: time.sleep(60)
Program("#include <cub/block/block_radix_sort.cuh>\\ntemplate <int> __global__ void k() {}").kernels("k", range(99))
"""
    with start_script(script) as parent:
        worker = int(parent.stdout.readline())
        time.sleep(1)
        os.kill(parent.pid, signal.SIGKILL)
    status, deadline = Path(f"/proc/{worker}/stat"), time.monotonic() + 20
    while status.exists() and ") Z" not in status.read_text():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_pickle_holds_source_and_options_and_takes_the_readers_gpu(device):
    script = """
import pickle
from cuda.core import Program
print(pickle.dumps(Program("__global__ void k(REAL) {}", options={"define_macro": "REAL=short"})).hex())"""
    data = bytes.fromhex(run_script(script, driver="none").stdout)
    assert str(pickle.loads(data).kernel("k").signature) == "k(short)"
    assert pickle.loads(data).compile().kernel_names == ["k"]
    assert b"sm_" not in pickle.dumps(Program(SOURCE, options=ProgramOptions()))
    chosen = pickle.loads(pickle.dumps(Program(SOURCE, options={"arch": "compute_80", "fma": False})))
    assert b".target sm_80" in chosen.compile("ptx").code
    assert chosen._backend.options.fma is False
