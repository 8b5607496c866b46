"""`await stream` and `await event`."""

import asyncio

import pytest

from cuda.core import CUDAError
from support import busy

pytestmark = pytest.mark.extension


async def wait(awaitable):
    await awaitable


def test_a_wait_can_time_out_and_be_tried_again(stream):
    with busy(stream), pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(stream, 0.05))
    asyncio.run(wait(stream))
    assert stream.is_done


def test_a_wait_covers_only_the_work_queued_before_it(stream):
    waiting = stream.__await__()

    class Earlier:
        def __await__(self):
            return waiting

    with busy(stream):
        asyncio.run(wait(Earlier()))
        assert not stream.is_done


def test_several_tasks_can_wait_for_one_event(stream):
    async def main():
        with busy(stream):
            event = stream.record()
            tasks = [asyncio.create_task(wait(event)) for _ in range(3)]
            await asyncio.sleep(0.02)
            assert not any(task.done() for task in tasks)
        await asyncio.gather(*tasks)
        assert event.is_done

    asyncio.run(main())


def test_a_closed_stream_raises(stream):
    stream.close()
    with pytest.raises(RuntimeError, match="closed"):
        asyncio.run(wait(stream))


def test_a_capturing_stream_raises_and_the_capture_goes_on(device):
    builder = device.create_graph_builder()
    with builder.begin_building(), pytest.raises(CUDAError, match="captur"):
        asyncio.run(wait(builder.stream))
    assert not builder.graph_definition.nodes()


@pytest.mark.fake
def test_a_failure_of_the_work_reaches_the_waiter(stream, fake):
    event = stream.record()
    fake.fail("cuEventQuery", "ILLEGAL_ADDRESS")
    with pytest.raises(CUDAError, match="ILLEGAL_ADDRESS"):
        asyncio.run(wait(event))
