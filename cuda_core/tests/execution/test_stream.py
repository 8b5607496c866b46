import asyncio
import gc
import weakref

import pytest

from cuda.core import LEGACY_DEFAULT_STREAM, PER_THREAD_DEFAULT_STREAM, Stream, StreamOptions
from support import busy, call, current_context, driver, run_script


class Foreign:
    """Another library's stream."""

    def __init__(self, answer):
        self.answer = answer

    def __cuda_stream__(self):
        return self.answer


def foreign(stream):
    return Foreign((0, int(stream.handle)))


def test_a_new_stream_is_nonblocking_with_the_default_priority(device, stream):
    assert isinstance(stream.handle, driver.CUstream)
    assert call(driver.cuStreamGetFlags, stream.handle) == driver.CUstream_flags.CU_STREAM_NON_BLOCKING
    assert (stream.is_nonblocking, stream.priority, stream.is_closed) == (True, 0, False)
    assert (stream.device, stream.context) == (device, device.context)
    assert stream.__cuda_stream__() == (0, int(stream.handle))
    assert repr(stream) == f"<Stream handle={int(stream.handle):#x} context={current_context():#x}>"


@pytest.mark.parametrize("form", [StreamOptions, dict])
def test_options_reach_the_driver(device, form):
    _, greatest = call(driver.cuCtxGetStreamPriorityRange)
    stream = device.create_stream(options=form(nonblocking=False, priority=greatest))
    assert (stream.is_nonblocking, stream.priority) == (False, greatest)
    assert call(driver.cuStreamGetFlags, stream.handle) == 0
    assert call(driver.cuStreamGetPriority, stream.handle) == greatest


def test_a_priority_out_of_range_is_refused_with_the_range(device):
    least, greatest = call(driver.cuCtxGetStreamPriorityRange)
    for priority in (least + 1, greatest - 1):
        with pytest.raises(ValueError, match=str(priority)) as error:
            device.create_stream(options={"priority": priority})
        assert str(greatest) in str(error.value)


@pytest.mark.parametrize("options", [3, {"colour": 1}, {"priority": "high"}])
def test_malformed_options_are_refused(device, options):
    with pytest.raises(TypeError):
        device.create_stream(options=options)


@pytest.mark.extension
def test_a_wrapper_keeps_the_foreign_stream_alive_and_never_destroys_it(device, stream):
    owner = foreign(stream)
    watch, wrapper = weakref.ref(owner), device.create_stream(owner)
    del owner
    gc.collect()
    assert watch() is not None
    assert wrapper == stream
    assert (wrapper.is_nonblocking, wrapper.context) == (True, stream.context)
    wrapper.close()
    del wrapper
    gc.collect()
    assert watch() is None
    call(driver.cuStreamSynchronize, stream.handle)


@pytest.mark.parametrize(
    ("thing", "error"),
    [(3, TypeError), (Foreign((1, 1)), RuntimeError), (Foreign((0,)), RuntimeError), (Foreign(1), RuntimeError)],
)
def test_what_does_not_follow_the_stream_protocol_is_refused(device, thing, error):
    with pytest.raises(error, match="__cuda_stream__"):
        device.create_stream(thing)


def test_a_wrapped_stream_takes_no_options(device, stream):
    with pytest.raises(ValueError, match="options"):
        device.create_stream(stream, StreamOptions())


def test_from_handle_borrows(stream):
    for handle in (stream.handle, int(stream.handle)):
        borrowed = Stream.from_handle(handle)
        assert borrowed == stream
        borrowed.close()
    call(driver.cuStreamSynchronize, stream.handle)


@pytest.mark.parametrize(("handle", "error"), [("1", TypeError), (None, TypeError), (-1, OverflowError)])
def test_from_handle_refuses_what_is_no_address(device, handle, error):
    with pytest.raises(error):
        Stream.from_handle(handle)


def test_the_default_streams(device):
    assert device.default_stream is LEGACY_DEFAULT_STREAM
    assert Stream.from_handle(1) == LEGACY_DEFAULT_STREAM != PER_THREAD_DEFAULT_STREAM
    for handle, stream in enumerate((LEGACY_DEFAULT_STREAM, PER_THREAD_DEFAULT_STREAM), 1):
        assert stream.__cuda_stream__() == (0, handle)
        assert (stream.is_nonblocking, stream.priority, stream.device) == (False, 0, device)
        event = stream.record()
        stream.sync()
        assert event.is_done


def test_the_environment_chooses_the_per_thread_default_stream():
    source = "from cuda.core import Device; Device().set_current(); print(int(Device().default_stream.handle))"
    assert run_script(source, env={"CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM": "1"}).stdout == "2\n"


@pytest.mark.parametrize("target", [Stream.record, lambda stream: stream, foreign], ids=["event", "stream", "foreign"])
def test_wait_orders_later_work_without_blocking_the_host(device, stream, target):
    follower = device.create_stream()
    with busy(stream):
        follower.wait(target(stream))
        event = follower.record()
        assert not event.is_done
    follower.sync()
    assert event.is_done


def test_wait_and_record_refuse_other_things(stream):
    for thing in (3, None):
        with pytest.raises(ValueError):
            stream.wait(thing)
    with pytest.raises(TypeError):
        stream.record(3)


USES = {
    "sync": lambda closed, live: closed.sync(),
    "record": lambda closed, live: closed.record(),
    "wait": lambda closed, live: closed.wait(live),
    "be_waited_for": lambda closed, live: live.wait(closed),
    "priority": lambda closed, live: closed.priority,
    "is_nonblocking": lambda closed, live: closed.is_nonblocking,
    "device": lambda closed, live: closed.device,
    "context": lambda closed, live: closed.context,
    "protocol": lambda closed, live: closed.__cuda_stream__(),
    "allocate": lambda closed, live: live.device.allocate(1, stream=closed),
}


@pytest.mark.parametrize("use", USES)
def test_a_closed_stream_refuses_use(device, stream, use):
    closed = device.create_stream()
    closed.close()
    closed.close()
    assert (closed.is_closed, int(closed.handle)) == (True, 0)
    assert repr(closed) == "<Stream handle=0x0 context=0x0>"
    with pytest.raises(RuntimeError, match="closed"):
        USES[use](closed, stream)


@pytest.mark.fake
def test_closing_or_dropping_destroys_the_stream(device, fake):
    closed, dropped = device.create_stream(), device.create_stream()
    handles = closed.handle, dropped.handle
    assert all(map(fake.is_live, handles))
    closed.close()
    del dropped
    assert not any(map(fake.is_live, handles))


@pytest.mark.extension
def test_closing_a_default_stream_is_harmless(device):
    device.default_stream.close()
    PER_THREAD_DEFAULT_STREAM.close()
    assert device.allocate(8, stream=device.default_stream).size == 8
    assert not PER_THREAD_DEFAULT_STREAM.is_closed


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_the_null_stream_keeps_its_handle(device, is_wrapped):
    null = device.create_stream(Foreign((0, 0))) if is_wrapped else Stream.from_handle(0)
    null.record().sync()
    assert (int(null.handle), null.__cuda_stream__(), null.is_nonblocking) == (0, (0, 0), False)


@pytest.mark.extension
def test_a_foreign_stream_serves_as_a_stream_argument(device, stream):
    buffer = device.allocate(8, stream=foreign(stream))
    buffer.fill(1, stream=foreign(stream))
    buffer.close(foreign(stream))
    assert buffer.is_closed


@pytest.mark.extension
def test_a_stream_is_a_context_manager(device):
    with device.create_stream() as stream:
        assert not stream.is_closed
    assert stream.is_closed


@pytest.mark.extension
def test_is_done_polls(stream):
    with busy(stream):
        assert stream.is_done is False
    stream.sync()
    assert stream.is_done is True


@pytest.mark.extension
@pytest.mark.parametrize("target", [lambda stream: stream, Stream.record], ids=["stream", "event"])
def test_awaiting_leaves_the_event_loop_running(stream, target):
    async def wait(awaitable):
        await awaitable

    async def main():
        with busy(stream):
            waiting = asyncio.create_task(wait(target(stream)))
            await asyncio.sleep(0.05)
            assert not waiting.done()
        await waiting
        assert stream.is_done

    asyncio.run(main())
