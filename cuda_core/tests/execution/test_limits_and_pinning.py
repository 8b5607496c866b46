"""`Device.limits` and `Device.pin`."""

import threading
import time

import numpy as np
import pytest

from cuda.core import CUDAError, LaunchConfig, Program, host_launch, launch
from support import call, driver, run_script, spin

pytestmark = pytest.mark.extension
ADD = "__global__ void add(float* x) { x[threadIdx.x] += 1; }"
NAMES = "stack_size printf_fifo_size malloc_heap_size pending_launch_count"
NAMES += " l2_fetch_granularity persisting_l2_cache_size"


def is_pinned(array):
    attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    return bool(call(driver.cuPointerGetAttributes, 1, [attribute], array.ctypes.data)[0])


def test_each_limit_is_read_and_set():
    script = f"""
        from cuda.core import Device
        limits = Device().limits
        for name, value in zip({NAMES.split()}, (2048, 4 << 20, 32 << 20, 4096, 32, 1 << 20)):
            setattr(limits, name, value)
            assert value <= getattr(Device().limits, name) < 8 * value and name in repr(limits), name
    """
    run_script(script)


def test_a_wrong_limit_is_refused(device, stream):
    for value, error in ((-1, ValueError), (1.5, TypeError), (1 << 50, CUDAError)):
        with pytest.raises(error):
            device.limits.stack_size = value
    with pytest.raises(AttributeError):
        device.limits.stack = 1
    with stream.create_graph_builder().begin_building(), pytest.raises(RuntimeError, match="capturing"):
        device.limits.stack_size = 1024


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_a_larger_heap_serves_malloc_and_is_then_fixed():
    script = """
        from cuda.core import *
        device = Device()
        stream, device.limits.malloc_heap_size = device.create_stream(), 64 << 20
        x = device.zeros(1, "?", stream=stream)
        kernel = Program("__global__ void k(bool* x) { *x = malloc(32 << 20); }").kernel("k")
        launch(stream, LaunchConfig(grid=1, block=1), kernel, x)
        assert x.to_numpy()[0]
        try:
            device.limits.malloc_heap_size = 128 << 20
        except CUDAError as error:
            print(error)
    """
    assert "fixed once a kernel that calls malloc has run" in run_script(script).stdout


def test_an_array_is_pinned_inside_its_blocks(device, stream):
    values, one = np.ones(1 << 18, "f4"), LaunchConfig(grid=1, block=1)
    add = Program(ADD).kernel("add")
    with pytest.raises(KeyError), device.pin(values) as same:
        with device.pin(values):
            launch(stream, one, add, values[5:])
        assert same is values and is_pinned(values)
        with pytest.raises(ValueError, match="pinned already"), device.pin(values[1:]):
            pass
        raise KeyError
    assert not is_pinned(values)
    with device.pin(values[:1024]), pytest.raises(ValueError, match="only a part is pinned"):
        launch(stream, one, add, values)
    with device.pin(values[:0]), device.pin(bytearray(10)), pytest.raises(ValueError, match="ordinary host memory"):
        device.pin(device.empty(1, "f4", stream=stream)).__enter__()


def test_the_block_waits_even_if_another_thread_is_capturing(device, stream):
    builder, done = device.create_graph_builder(), []
    with device.pin(np.ones(1 << 18, "f4")):
        host_launch(stream, lambda: (time.sleep(0.3), done.append(True)))
        builder.begin_building("relaxed")
        (ender := threading.Timer(0.05, builder.end_building)).start()
    assert done
    ender.join()


def test_a_capture_that_goes_on_is_an_error_and_puts_off_the_unpinning(device, stream, monkeypatch):
    monkeypatch.setattr("cuda.core._views.pinning.PATIENCE_SECONDS", 0.01)
    values = np.ones(1 << 18, "f4")
    with stream.create_graph_builder().begin_building():
        with pytest.raises(CUDAError, match="End the capture first"), device.pin(values):
            pass
        assert is_pinned(values)
    for _ in range(2):
        device.sync()
    assert not is_pinned(values)


@pytest.mark.gpu
def test_the_block_ends_after_the_work(device, stream):
    values, add = np.zeros(4, "f4"), Program(ADD).kernel("add")
    with device.pin(values):
        spin(stream, 0.1)
        launch(stream, LaunchConfig(grid=1, block=4), add, values)
    assert values.tolist() == [1] * 4
