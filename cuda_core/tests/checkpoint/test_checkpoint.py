import ctypes
import itertools
import threading
import uuid

import pytest

from cuda.core.checkpoint import Process
from support import driver, run_script, start_script

CHILD = """
import sys
import numpy as np
from cuda.core import Device, LaunchConfig, launch
from support import compile_kernel, read, write

device = Device(0)
device.set_current()
stream = device.create_stream()
kernel = compile_kernel('extern "C" __global__ void triple(unsigned* x) { x[threadIdx.x] *= 3; }', "triple")
values = np.random.default_rng(0).integers(0, 2**30, 1024, "u4")
buffer = device.allocate(values.nbytes, stream=stream)
write(buffer, values, stream)
print("ready", flush=True)
sys.stdin.readline()
launch(stream, LaunchConfig(grid=1, block=1024), kernel, buffer)
print("whole" if read(buffer, stream) == (3 * values).tobytes() else "damaged")
"""
STATES = {"lock": "locked", "checkpoint": "checkpointed", "restore": "locked", "unlock": "running"}
PIDS = itertools.count(1000)


@pytest.fixture
def process(fake):
    """A process that exists only in the fake driver's table."""
    return Process(next(PIDS))


def last_arguments(fake):
    fake.library.fake_last_checkpoint_arguments.restype = ctypes.c_char_p
    return fake.library.fake_last_checkpoint_arguments().decode()


@pytest.mark.parametrize(("pid", "error"), [(0, ValueError), (-1, ValueError), ("1", TypeError), (True, TypeError)])
def test_a_pid_is_a_positive_int(pid, error):
    with pytest.raises(error):
        Process(pid)


@pytest.mark.fake
def test_each_step_changes_the_state(process):
    assert (process.state, process.restore_thread_id) == ("running", process.pid + 1)
    for step, state in STATES.items():
        getattr(process, step)()
        assert process.state == state


@pytest.mark.fake
def test_the_timeout_is_checked_and_passed(process, fake):
    for timeout, error in [(-1, ValueError), (1.5, TypeError)]:
        with pytest.raises(error):
            process.lock(timeout)
    process.lock(250)
    assert last_arguments(fake) == "250"


@pytest.mark.fake
def test_a_gpu_mapping_is_checked_and_passed_as_pairs(process, fake):
    first, second = uuid.UUID(int=0x0123 << 100), uuid.UUID(int=0xFEDC)
    process.lock()
    process.checkpoint()
    for mapping, error in [(3, TypeError), ({"a": "b"}, ValueError), ({1: 2}, TypeError)]:
        with pytest.raises(error):
            process.restore(mapping)
    raw = ctypes.create_string_buffer(first.bytes, 16)
    process.restore({str(first): str(second), str(second): driver.CUuuid(ctypes.addressof(raw))})
    assert last_arguments(fake) == first.hex + second.hex + second.hex + first.hex


@pytest.mark.fake
@pytest.mark.extension
@pytest.mark.driver(12080)
def test_a_step_out_of_order_names_both_states(process):
    from cuda.core import CUDAError

    with pytest.raises(CUDAError, match=r"needs a checkpointed process.*'running'.*ILLEGAL_STATE"):
        process.restore()


@pytest.mark.extension
@pytest.mark.parametrize(
    ("version", "step", "needed"), [(12040, "lock()", "12.8"), (12080, "restore({gpu: gpu})", "13.0")]
)
def test_an_old_driver_is_named(version, step, needed):
    script = f"""
        import pytest
        from cuda.core import CUDAVersionError, Device, checkpoint
        gpu = Device(0).uuid
        with pytest.raises(CUDAVersionError, match="CUDA {needed} or later"):
            checkpoint.Process(1000).{step}
    """
    run_script(script, driver_version=version)


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_a_child_is_checkpointed_and_restored_with_its_data_whole(device):
    with start_script(CHILD) as child:
        watchdog = threading.Timer(90, child.kill)
        watchdog.start()
        try:
            assert child.stdout.readline() == "ready\n", child.stderr.read()
            process = Process(child.pid)
            assert process.state == "running" and process.restore_thread_id > 0
            for step, state in STATES.items():
                getattr(process, step)(*[10_000] * (step == "lock"))
                assert process.state == state
            output, errors = child.communicate("\n", timeout=30)
        finally:
            watchdog.cancel()
            child.kill()
    assert (output, child.returncode) == ("whole\n", 0), errors
