"""The fake driver and the harness catch what they claim to. Unmarked tests hold the fake to a real driver's answers."""

import ctypes
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from support import busy, call, compile_cubin, driver, run_script

Result = driver.CUresult

SOURCE = """
struct Big { char bytes[5000]; };
struct alignas(16) Wide { float x[4]; };
extern "C" __global__ void mixed(char a, double b, short c, Wide d, int* e) { *e = a + b + c + d.x[0]; }
extern "C" __global__ void big(int* out, Big value) { *out = value.bytes[4999]; }
extern "C" __global__ void __launch_bounds__(128) tile(int* out) {
    __shared__ int cells[100];
    cells[threadIdx.x] = *out;
    __syncthreads();
    *out = cells[99 - threadIdx.x];
}
__device__ int primes[3] = {2, 3, 5};
"""


@pytest.fixture
def context():
    call(driver.cuInit, 0)
    primary = call(driver.cuDevicePrimaryCtxRetain, 0)
    call(driver.cuCtxSetCurrent, primary)
    return primary


@pytest.fixture
def streams(context):
    pair = [SimpleNamespace(handle=call(driver.cuStreamCreate, 1)) for _ in range(2)]
    yield pair
    for stream in pair:
        call(driver.cuStreamDestroy, stream.handle)


@pytest.fixture
def library(context):
    loaded = call(driver.cuLibraryLoadData, compile_cubin(SOURCE), [], [], 0, [], [], 0)
    yield loaded
    call(driver.cuLibraryUnload, loaded)


@pytest.mark.parametrize(
    ("name", "layout"), [(b"mixed", [(0, 1), (8, 8), (16, 2), (32, 16), (48, 8)]), (b"big", [(0, 8), (8, 5000)])]
)
def test_parameters_are_read_from_the_cubin(library, name, layout):
    kernel = call(driver.cuLibraryGetKernel, library, name)
    assert [call(driver.cuKernelGetParamInfo, kernel, index) for index in range(len(layout))] == layout
    assert driver.cuKernelGetParamInfo(kernel, len(layout))[0] == Result.CUDA_ERROR_INVALID_VALUE


def test_limits_and_globals_are_read_from_the_cubin(library):
    kernel = call(driver.cuLibraryGetKernel, library, b"tile")
    for name, value in {"SHARED_SIZE_BYTES": 400, "MAX_THREADS_PER_BLOCK": 128}.items():
        which = getattr(driver.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
        assert call(driver.cuKernelGetAttribute, which, kernel, 0) == value
    address, size = call(driver.cuLibraryGetGlobal, library, b"primes")
    primes = (ctypes.c_int * 3)()
    call(driver.cuMemcpyDtoH, ctypes.addressof(primes), address, size)
    assert list(primes) == [2, 3, 5]


def test_a_busy_stream_stalls_those_that_wait_for_it(streams):
    first, second = streams
    event = call(driver.cuEventCreate, 0)
    with busy(first):
        call(driver.cuEventRecord, event, first.handle)
        assert driver.cuStreamQuery(second.handle) == (Result.CUDA_SUCCESS,)
        call(driver.cuStreamWaitEvent, second.handle, event, 0)
        assert driver.cuEventQuery(event) == driver.cuStreamQuery(second.handle) == (Result.CUDA_ERROR_NOT_READY,)
    call(driver.cuStreamSynchronize, second.handle)
    assert driver.cuEventQuery(event) == (Result.CUDA_SUCCESS,)
    call(driver.cuEventDestroy, event)


@pytest.mark.fake
def test_a_free_that_overtakes_queued_work_is_a_violation(fake, streams):
    user, owner = streams
    address = call(driver.cuMemAllocAsync, 64, owner.handle)
    with fake.held(user):
        call(driver.cuMemsetD8Async, address, 1, 64, user.handle)
        call(driver.cuMemFreeAsync, address, owner.handle)
    assert "freed before it ran" in fake.take_violations()[0]


@pytest.mark.fake
def test_a_call_from_a_callback_is_a_violation(fake, streams):
    callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: driver.cuCtxGetCurrent() and None)
    function = driver.CUhostFn(ctypes.cast(callback, ctypes.c_void_p).value)
    call(driver.cuLaunchHostFunc, streams[0].handle, function, 0)
    call(driver.cuStreamSynchronize, streams[0].handle)
    assert fake.take_violations() == ["cuCtxGetCurrent: called from a host callback"]


@pytest.mark.fake
def test_the_chosen_call_fails(fake, context):
    fake.fail("cuCtxGetDevice", "OUT_OF_MEMORY", nth=2)
    statuses = [driver.cuCtxGetDevice()[0] for _ in range(3)]
    assert statuses == [Result.CUDA_SUCCESS, Result.CUDA_ERROR_OUT_OF_MEMORY, Result.CUDA_SUCCESS]
    assert fake.calls().count("cuCtxGetDevice") == 3


def test_a_script_gets_the_driver_that_it_asks_for():
    source = """
        import ctypes
        version = ctypes.c_int()
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
        print(version.value)
    """
    assert run_script(source, driver_version=12040).stdout == "12040\n"
    assert "OSError" in run_script(source, driver="none", check=False).stderr


@pytest.mark.extension
def test_a_leak_or_a_stale_handle_fails_the_test(tmp_path):
    tests = Path(__file__).parents[1]
    shutil.copy(tests / "conftest.py", tmp_path)
    (tmp_path / "support").symlink_to(tests / "support")
    (tmp_path / "test_faults.py").write_text("""
from support import call, driver

def test_leak():
    call(driver.cuInit, 0)
    call(driver.cuCtxSetCurrent, call(driver.cuDevicePrimaryCtxRetain, 0))
    call(driver.cuEventCreate, 0)

def test_stale_handle():
    stream = call(driver.cuStreamCreate, 0)
    driver.cuStreamDestroy(stream)
    driver.cuStreamDestroy(stream)
""")
    command = [sys.executable, "-m", "pytest", "--driver=fake", "-p", "no:cacheprovider"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert "1 event handle(s) leaked" in result.stdout, result.stdout + result.stderr
    assert "cuStreamDestroy: stale stream handle" in result.stdout
    assert result.returncode == 1
