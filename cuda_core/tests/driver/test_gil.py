"""A thread that waits for the GPU inside the driver holds locks there. Whoever queues for one must let Python run."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from cuda.bindings import driver

from cuda.core import Buffer, LaunchConfig, Stream, launch
from support import busy, call, compile_kernel

pytestmark = [pytest.mark.gpu, pytest.mark.extension, pytest.mark.unsanitized]


@pytest.fixture
def quick_calls(device, stream):
    kernel, config = compile_kernel('extern "C" __global__ void nothing() {}', "nothing"), LaunchConfig(grid=1, block=1)
    launch(stream, config, kernel)
    event, spare, buffer = device.create_event(), device.create_event(), device.allocate(256, stream=stream)
    builder = device.create_graph_builder().begin_building()
    yield [
        device.create_event,
        spare.close,
        lambda: stream.record(event),
        lambda: launch(builder, config, kernel),
        lambda: Buffer.from_handle(buffer.handle, 256).is_device_accessible,
        lambda: Stream.from_handle(int(stream.handle)).priority,
    ]
    builder.end_building()


def test_python_runs_while_quick_calls_queue_behind_a_copy(device, stream, quick_calls):
    source, pageable = device.allocate(256, stream=stream), bytearray(256)
    with ThreadPoolExecutor(len(quick_calls) + 1, initializer=device.set_current) as threads, busy(stream):
        copy = threads.submit(call, driver.cuMemcpyDtoHAsync, pageable, source.handle, 256, stream.handle)
        time.sleep(0.2)
        jobs = list(map(threads.submit, quick_calls))
        for _ in range(2):  # After a stall in the first, the copy's thread would finish in the second.
            time.sleep(0.2)
        assert not copy.done(), "This thread could not run until the GPU gave up waiting for it."
    for job in (copy, *jobs):
        job.result()
