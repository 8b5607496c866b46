import ctypes
import gc
import sys
import threading
import time
import weakref

import pytest

from cuda.core import CUDAError, DeviceMemoryResource, Stream, VirtualMemoryResource, host_launch
from support import busy, run_script

HostFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def test_callables_run_in_stream_order_on_another_thread(stream):
    seen = []
    with busy(stream):
        for index in range(5):
            host_launch(stream, lambda index=index: seen.append((index, threading.get_ident())))
        assert seen == []
    stream.sync()
    assert [index for index, _ in seen] == list(range(5))
    assert threading.get_ident() not in {thread for _, thread in seen}


def test_later_work_waits_for_the_callable(stream):
    gate = threading.Event()
    host_launch(stream, lambda: gate.wait(10))
    event = stream.record()
    assert not event.is_done
    gate.set()
    event.sync()


def test_a_callable_is_kept_until_it_has_run_and_no_longer(stream):
    class Callable:
        def __call__(self):
            seen.append(1)

    seen, function = [], Callable()
    watch = weakref.ref(function)
    with busy(stream):
        host_launch(stream, function)
        del function
        gc.collect()
        assert watch() is not None
    # The release may be handed to this thread.
    for _ in range(500):
        stream.sync()
        if watch() is None:
            break
        time.sleep(0.01)
    assert (seen, watch()) == ([1], None)


def test_a_c_function_gets_its_user_data(stream):
    seen, data = [], bytearray(b"before")
    with busy(stream):
        host_launch(stream, HostFunction(seen.append))
        host_launch(stream, HostFunction(seen.append), user_data=0x1234)
        host_launch(stream, HostFunction(lambda address: seen.append(ctypes.string_at(address, 6))), user_data=data)
        data[:] = b"after!"
        gc.collect()
    stream.sync()
    assert seen == [None, 0x1234, b"before"]


def test_an_exception_is_reported_and_the_stream_goes_on(stream, monkeypatch):
    seen = []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: seen.append(report.exc_type))
    host_launch(stream, lambda: 1 / 0)
    host_launch(stream, lambda: seen.append("next"))
    stream.sync()
    assert seen == [ZeroDivisionError, "next"]


@pytest.mark.parametrize(
    ("function", "user_data", "error"),
    [
        (3, None, TypeError),
        (print, 3, ValueError),
        (HostFunction(print), "text", TypeError),
        (ctypes.CFUNCTYPE(ctypes.c_int)(int), None, TypeError),
    ],
)
def test_bad_functions_and_data_are_refused(stream, function, user_data, error):
    with pytest.raises(error):
        host_launch(stream, function, user_data=user_data)


def test_the_stream_is_required():
    with pytest.raises(TypeError):
        host_launch(None, print)


@pytest.mark.extension
def test_calling_cuda_from_a_callback_raises_instead_of_deadlocking(device, stream):
    def callback():
        for use in (stream.sync, stream.record, device.sync, device.create_stream):
            try:
                use()
            except CUDAError as error:
                messages.append(str(error))

    messages = []
    host_launch(stream, callback)
    stream.sync()
    assert ["callback" in message for message in messages] == [True] * 4


@pytest.mark.extension
def test_objects_dropped_in_a_callback_are_released_elsewhere(device, stream):
    """The fake driver fails this test if a destructor calls it on the callback thread, or never does."""
    objects = [device.create_stream(), device.create_event(), device.allocate(1 << 22, stream=stream)]
    watches = list(map(weakref.ref, objects))
    host_launch(stream, objects.clear)
    stream.sync()
    assert [watch() for watch in watches] == [None] * 3


@pytest.mark.extension
@pytest.mark.parametrize("resource", [DeviceMemoryResource, VirtualMemoryResource])
def test_a_buffer_can_be_closed_in_a_callback(device, stream, resource):
    buffer, results = resource(device).allocate(1 << 22, stream=stream), []
    host_launch(stream, lambda: results.append(buffer.close()))
    stream.sync()
    assert results == [None]
    assert buffer.is_closed


def test_pending_callables_do_not_deadlock_with_threads_inside_the_driver():
    source = """
        import threading
        from cuda.core import Device, LegacyPinnedMemoryResource, host_launch

        def work():
            device = Device()
            device.set_current()
            stream = device.create_stream()
            for _ in range(25):
                host_launch(stream, lambda: calls.append(1))
                LegacyPinnedMemoryResource().allocate(64, stream=stream).close()
                host_launch(stream, lambda: calls.append(1))
                device.create_event().close()
                device.create_stream().close()
                device.sync()

        calls = []
        threads = [threading.Thread(target=work) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        print(len(calls))
    """
    assert run_script(source).stdout == "150\n"


@pytest.mark.fake
@pytest.mark.extension
@pytest.mark.parametrize(
    "entry", ["cuEventCreate", "cuEventDestroy", "cuStreamGetFlags", "cuStreamCreateWithPriority", "cuMemsetD8Async"]
)
def test_a_pending_callable_runs_while_another_thread_is_inside_the_driver(device, stream, fake, entry):
    """The fake has no lock to deadlock on, so this shows that even the shortest calls let go of the GIL."""
    other = device.create_stream()
    buffer, seen = device.allocate(4, stream=other), []
    use = {
        "cuStreamGetFlags": lambda: Stream.from_handle(other.handle).is_nonblocking,
        "cuStreamCreateWithPriority": device.create_stream,
        "cuMemsetD8Async": lambda: buffer.fill(1, stream=other),
    }.get(entry, lambda: device.create_event().close())
    key = fake.hold(stream)
    host_launch(stream, lambda: seen.append(time.monotonic()))
    fake.clear_calls()
    fake.delay(entry, 0.6)
    releaser = threading.Timer(0.05, fake.release, [key])
    start = time.monotonic()
    releaser.start()
    use()
    releaser.join()
    stream.sync()
    assert entry in fake.calls()
    assert seen[0] - start < 0.6
