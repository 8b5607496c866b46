"""What all handle classes share, and their ownership."""

import gc
import itertools
import pickle
import warnings
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from cuda.core import (
    Buffer,
    Context,
    CUDAError,
    CUDAWarning,
    DeviceMemoryResource,
    Event,
    Kernel,
    LaunchConfig,
    LegacyPinnedMemoryResource,
    ObjectCode,
    Stream,
    launch,
)
from cuda.core.texture import ResourceDescriptor
from support import UNCACHED, call, compile_cubin, compile_kernel, current_context, driver

SOURCE = 'extern "C" __global__ void touch(char* data) { *data = 1; }'

# Each makes an object, and another wrapper of the same handle.
PAIRS = {
    "context": lambda stream: (stream.device.context, stream.context),
    "stream": lambda stream: (stream, Stream.from_handle(stream.handle)),
    "event": lambda stream: (event := stream.record(), event),
    "buffer": lambda stream: (own := stream.device.allocate(8, stream=stream), Buffer.from_handle(own.handle, 8)),
    "kernel": lambda stream: (own := compile_kernel(SOURCE, "touch"), Kernel.from_handle(int(own.handle))),
}


@pytest.mark.parametrize("kind", [Buffer, Context, Event, Kernel, Stream])
def test_a_handle_class_cannot_be_called(kind):
    with pytest.raises(RuntimeError, match=kind.__name__):
        kind()


@pytest.mark.parametrize("kind", PAIRS)
def test_wrappers_of_one_handle_are_equal(stream, kind):
    first, second = PAIRS[kind](stream)
    assert first == second
    assert hash(first) == hash(second)
    assert first != int(first.handle)
    assert weakref.ref(first)() is first


def test_different_handles_are_unequal(device, stream):
    things = [
        PAIRS[kind](owner)[0] for owner in (stream, device.create_stream()) for kind in PAIRS.keys() - {"context"}
    ]
    assert all(first != second for first, second in itertools.combinations(things, 2))


@pytest.mark.parametrize("kind", ["context", "stream", "event", "buffer"])
def test_what_means_nothing_in_another_process_does_not_pickle(stream, kind):
    with pytest.raises(RuntimeError if kind == "buffer" else TypeError):
        pickle.dumps(PAIRS[kind](stream)[0])


def make_family(device):
    stream = device.create_stream()
    code = ObjectCode.from_cubin(compile_cubin(SOURCE))
    kernel, buffer = code.get_kernel("touch"), device.allocate(1 << 22, stream=stream)
    launch(stream, LaunchConfig(grid=1, block=1), kernel, buffer)
    return [stream, code, kernel, buffer, stream.record()]


@pytest.mark.fake
@pytest.mark.extension
def test_the_order_of_dropping_never_matters(device, fake):
    for order in itertools.permutations(range(5)):
        family = make_family(device)
        for index in order:
            family[index] = None
    device.sync()
    assert (fake.take_violations(), fake.ledger()["library"], fake.ledger()["allocation"]) == ([], 0, 0)


@pytest.mark.fake
@pytest.mark.extension
def test_the_last_reference_may_die_on_a_thread_with_no_context(device, fake):
    family = make_family(device)
    # Reading an ObjectCode's handle hands its library to the reader, so the kernel stands in for it.
    handles = [int(member.handle) for member in family if not isinstance(member, ObjectCode)]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(family.clear).result()
        assert pool.submit(current_context).result() == 0
    device.sync()
    assert not any(map(fake.is_live, handles))
    assert fake.take_violations() == []


@pytest.mark.fake
@pytest.mark.extension
def test_any_failing_call_raises_and_leaks_nothing(device, fake):
    def work():
        stream, _, kernel, buffer, event = make_family(device)
        buffer.fill(1, stream=stream)
        buffer.copy_to(stream=stream)
        other = device.create_stream(options={"priority": -1})
        other.wait(stream)
        assert kernel.attributes.num_regs > 0
        event.sync()
        other.sync()

    work()
    fake.clear_calls()
    work()
    # If releasing, or entering the context to release in, fails, there is nothing left but to leak.
    releasing = ("Destroy", "Free", "Unload", "cuCtx", "CaptureMode")
    counts = Counter(name for name in fake.calls() if not any(part in name for part in releasing))
    raised, depth = set(), fake.context_depth()
    for name, count in counts.items():
        for nth in range(1, count + 1):
            fake.fail(name, "ILLEGAL_STATE", nth=nth)
            try:
                with warnings.catch_warnings(action="ignore", category=CUDAWarning):
                    work()
            except CUDAError as error:
                assert "CUDA_ERROR_ILLEGAL_STATE" in str(error), name
                raised.add(name)
            fake.clear_failures()
            assert fake.context_depth() == depth, name
    assert raised >= {"cuLaunchKernelEx", "cuLibraryLoadData", "cuMemcpyAsync", "cuEventCreate", "cuStreamWaitEvent"}


@pytest.mark.fake
@pytest.mark.extension
@pytest.mark.parametrize("kind", ["Stream", "Event"])
def test_a_handle_that_a_client_destroyed_costs_a_warning_at_most(device, fake, kind):
    thing = getattr(device, f"create_{kind.lower()}")()
    call(getattr(driver, f"cu{kind}Destroy"), thing.handle)
    with warnings.catch_warnings(record=True, action="always") as caught:
        del thing
        gc.collect()
        device.sync()
    assert {warning.category for warning in caught} <= {CUDAWarning}
    assert all("stale" in violation for violation in fake.take_violations())


@pytest.mark.fake
@pytest.mark.extension
@pytest.mark.keeps("stream")
def test_a_failed_release_warns(device, fake):
    stream = device.create_stream()
    fake.fail("cuStreamDestroy", "ILLEGAL_STATE")
    with pytest.warns(CUDAWarning, match="CUDA_ERROR_ILLEGAL_STATE"):
        del stream
        device.sync()


def opaque_array(device):
    return device.create_opaque_array({"shape": (4,), "format": "float32", "num_channels": 1})


def texture(device):
    return device.create_texture_object(resource=ResourceDescriptor.from_opaque_array(opaque_array(device)))


@pytest.mark.fake
@pytest.mark.extension
@pytest.mark.parametrize(
    ("make", "destroy"),
    [
        (lambda device: device.allocate(UNCACHED, stream=device.default_stream), "cuMemFree"),
        (lambda device: LegacyPinnedMemoryResource().allocate(64), "cuMemFreeHost"),
        (lambda device: DeviceMemoryResource(device, {}), "cuMemPoolDestroy"),
        (opaque_array, "cuArrayDestroy"),
        (texture, "cuTexObjectDestroy"),
    ],
    ids=["buffer", "pinned buffer", "pool", "array", "texture"],
)
def test_memory_that_a_client_freed_costs_a_warning_at_most(device, stream, fake, make, destroy):
    thing = make(device)
    call(getattr(driver, destroy), thing.handle)
    with warnings.catch_warnings(record=True, action="always") as caught:
        thing.close()
        device.sync()
    assert [warning.category for warning in caught] in ([], [CUDAWarning])
    assert len(fake.take_violations()) <= 1
    assert device.allocate(4, stream=stream).size == 4
