"""An error that we catch or keep must not hold the caller's variables, and so its GPU memory, until a collection."""

import contextlib
import gc
import uuid
import weakref

import pytest

from cuda.core import CUDAError, LaunchConfig, NVRTCError, Program, launch

pytestmark = [pytest.mark.extension, pytest.mark.keeps("library")]
STEP = "template <int V> __global__ void step(float* x) { static_assert(V >= 0); x[threadIdx.x] += 1; }"
FAMILY = "__global__ void child() {}\n__global__ void parent() { child<<<1, 1>>>(); }"


def uncached(source):
    return Program(f"{source}\n__device__ int unique_{uuid.uuid4().hex};")


def tune(stream, x, **space):
    from cuda.core import ops

    program = uncached(STEP)

    @ops.tune(**space)
    def step(stream, x, *, V, BLOCK=32):
        launch(stream, LaunchConfig(grid=1, block=BLOCK), program.kernel("step", V), x)

    step(stream, x)


# Each call, and the error that it ends in.
CALLS = {
    "a second attempt": (lambda stream, x: uncached(FAMILY).compile("ptx"), None),
    "a failed compile": (lambda stream, x: uncached("not C++").compile(), NVRTCError),
    "a failed instance": (lambda stream, x: uncached(STEP).kernel("step", -1), NVRTCError),
    "one of several instances": (lambda stream, x: uncached(STEP).kernels("step", [-1, 0, -2]), NVRTCError),
    "a candidate that does not compile": (lambda stream, x: tune(stream, x, V=[0, -1]), None),
    "a candidate that does not launch": (lambda stream, x: tune(stream, x, V=[0], BLOCK=[32, 4096]), None),
    "no candidate compiles": (lambda stream, x: tune(stream, x, V=[-1, -2]), NVRTCError),
    "no candidate launches": (lambda stream, x: tune(stream, x, V=[0], BLOCK=[4096, 8192]), CUDAError),
}


@pytest.mark.parametrize(("call", "error"), CALLS.values(), ids=CALLS)
def test_the_caller_s_variables_go_when_it_returns(device, stream, call, error):
    def caller():
        variable = set()
        with pytest.raises(error) if error else contextlib.nullcontext():
            call(stream, device.zeros(32, "f4", stream=stream))
        return weakref.ref(variable)

    gc.disable()
    try:
        assert caller()() is None
    finally:
        gc.enable()
