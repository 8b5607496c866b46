"""Arrays as kernel arguments, through stand-ins for each route. test_libraries.py uses the real libraries."""

import gc
import struct
import time
import weakref

import numpy as np
import pytest

from arrays.producers import CUDA, CudaInterface, Producer, exchange_type, stand_in
from cuda.core import Device, LaunchConfig, Program, launch
from cuda.core.utils import StridedMemoryView
from support import busy, call, driver

pytestmark = [pytest.mark.extension, pytest.mark.keeps("library", "kernel")]
ONE = LaunchConfig(grid=1, block=1)
SOURCE = """
struct Pair { float a, b; };
__global__ void floats(float* x) {}
__global__ void constant(const float* x) {}
__global__ void two(const float* x, float* y) {}
__global__ void ints(unsigned* x) {}
__global__ void anything(void* a, char* b, Pair* c, float4* d) {}
__global__ void number(size_t n) {}
extern "C" __global__ void plain(float* x) { if (!x) *x = 0; }
"""


@pytest.fixture
def run(stream):
    code = Program(SOURCE, "c++").compile("cubin")
    return lambda name, *arguments: launch(stream, ONE, code.get_kernel(name), *arguments)


@pytest.fixture
def memory(device, stream):
    buffer = device.allocate(256, stream=stream)
    stream.sync()
    return buffer


@pytest.fixture(params=["torch", "older torch", "exchange", "cupy", "interface"])
def library(request, monkeypatch):
    return stand_in(request.param, monkeypatch)


def test_an_array_passes_its_address(library, run, memory, fake):
    run("two", library.make(memory.handle), library.make(memory.handle + 16))
    assert fake.last_launch.arguments == [struct.pack("P", memory.handle + offset) for offset in (0, 16)]
    run("floats", library.make(0, (0,)))
    assert fake.last_launch.arguments == [bytes(8)]


@pytest.mark.parametrize("kind", [Producer, exchange_type()], ids=["capsule", "exchange"])
@pytest.mark.parametrize(("shape", "strides"), [((2, 3), None), ((), None), ((1, 4), (-7, 1))])
def test_a_byte_offset_is_added_to_the_address(kind, shape, strides, run, memory, fake):
    run("floats", kind(memory.handle, shape, strides, device=(CUDA, 0), byte_offset=24))
    assert fake.last_launch.arguments == [struct.pack("P", memory.handle + 24)]


def test_the_dtype_must_be_the_pointee(library, run, memory):
    doubles = library.make(memory.handle, dtype="f8")
    run("ints", library.make(memory.handle, dtype="i4"))
    run("anything", doubles, doubles, library.make(memory.handle), library.make(memory.handle, dtype="u1"))
    for name, array, words in [
        ("floats", doubles, r"floats\(float\*\): argument 1 is a float64 (array|tensor), but the kernel takes float\*"),
        ("plain", doubles, r"float64.*float\*"),
        ("floats", library.make(memory.handle, dtype="i4"), "an int32"),
        ("ints", library.make(memory.handle), "float32"),
        ("number", doubles, "order of the arguments"),
    ]:
        with pytest.raises(TypeError, match=words):
            run(name, array)


def test_an_array_must_be_contiguous_and_aligned(library, run, memory):
    with pytest.raises(ValueError, match=r"argument 1 is not C-contiguous.*strides \(2,\)"):
        run("floats", library.make(memory.handle, strides=(2,)))
    with pytest.raises(ValueError, match="not C-contiguous"):
        run("floats", library.make(memory.handle, (2, 3), (1, 2)))
    with pytest.raises(ValueError, match="not aligned"):
        run("floats", library.make(memory.handle + 2))


@pytest.mark.multi_gpu
def test_an_array_on_another_device_is_refused(library, run):
    elsewhere = Device(1).allocate(16, stream=Device(1).create_stream())
    with pytest.raises(ValueError, match="on device 1, which device 0 cannot reach"):
        run("floats", library.make(elsewhere.handle, device=1))


def test_pageable_memory_is_refused_where_the_device_cannot_reach_it(run, fake):
    fake.set_attribute("PAGEABLE_MEMORY_ACCESS", 0)
    with pytest.raises(ValueError, match=r"float32 array in pageable host memory.*to_device"):
        run("floats", np.zeros(4, "f4"))


def test_a_read_only_array_needs_a_const_pointer(run, memory):
    view = StridedMemoryView.from_buffer(memory, (4,), dtype="f4", is_readonly=True)
    for array in (
        view,
        CudaInterface(memory.handle, readonly=True),
        Producer(memory.handle, (4,), device=(CUDA, 0), flags=1),
    ):
        run("constant", array)
        with pytest.raises(TypeError, match="read-only"):
            run("floats", array)


def test_a_view_may_have_any_strides_but_not_any_dtype(run, memory, fake):
    view = StridedMemoryView.from_buffer(memory, (4, 4), dtype="f4")
    run("floats", view[::-1, 1])
    assert fake.last_launch.arguments == [struct.pack("P", memory.handle + 52)]
    run("floats", StridedMemoryView.from_buffer(memory, (4,), itemsize=8))
    for dtype in ("i4", "u2,u2"):
        with pytest.raises(TypeError, match=r"view, but the kernel takes float\*"):
            run("floats", view.view(dtype=dtype))


@pytest.mark.fake
@pytest.mark.unsanitized
def test_ordering_holds_both_ways_but_not_for_an_unordered_view(library, run, memory, device, stream):
    theirs = device.create_stream()
    library.set_stream(theirs)
    array = library.make(memory.handle)
    for first, then in ((theirs, stream), (stream, theirs)):
        with busy(first):
            run("floats", StridedMemoryView.from_any_interface(array, -1))
            then.sync()
            run("two", array, array)
            assert not then.is_done
        stream.sync()
        theirs.sync()


@pytest.mark.parametrize("route", ["torch", "cupy"])
def test_nothing_is_added_on_the_librarys_own_stream(route, run, memory, stream, fake, monkeypatch):
    library = stand_in(route, monkeypatch)
    library.set_stream(stream)
    array = library.make(memory.handle)
    run("two", array, array)
    fake.clear_calls()
    run("two", array, array)
    assert [name for name in fake.calls() if "Event" in name or "Pointer" in name] == []


@pytest.mark.unsanitized
def test_an_array_without_a_stream_lives_until_the_kernel_is_done(run, memory, stream):
    producer = Producer(memory.handle, (4,), device=(CUDA, 0))
    run("floats", memory)
    for wrap in (lambda array: array, lambda array: StridedMemoryView.from_any_interface(array, -1)[1:]):
        array = CudaInterface(memory.handle)
        gone = weakref.ref(array)
        with busy(stream):
            run("floats", wrap(producer))
            run("floats", wrap(array))
            del array
            gc.collect()
            assert producer.loans
            assert gone() is not None
        stream.sync()
        assert not producer.loans
        assert gone() is None
    assert producer.streams == [int(stream.handle), -1]


def test_a_loop_that_never_synchronises_lets_its_arrays_go(run, memory, fake):
    producer = Producer(memory.handle, (4,), device=(CUDA, 0))
    for wrap in (lambda array: array, lambda array: StridedMemoryView.from_dlpack(array, -1)):
        for _ in range(500):
            run("floats", wrap(producer))
            fake.wait_until_idle()
            assert len(producer.loans) <= 100  # Up to 96 launches on the same array share an event.


@pytest.mark.gpu
def test_a_captured_launch_keeps_its_arrays(library, run, memory, device, stream):
    array = library.make(memory.handle)
    run("floats", array)
    stream.sync()
    loans = getattr(array, "loans", [])
    gone = weakref.ref(array)
    call(driver.cuStreamBeginCapture, stream.handle, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
    try:
        run("floats", array)
        with pytest.raises(RuntimeError, match="cannot be captured"):
            StridedMemoryView.from_buffer(memory, (4,), dtype="f4").copy_from(np.zeros(8, "f4")[::2], stream)
    finally:
        graph = call(driver.cuStreamEndCapture, stream.handle)
    del array
    gc.collect()
    stream.sync()
    assert loans or gone() is not None
    call(driver.cuGraphDestroy, graph)
    deadline = time.monotonic() + 5
    while (loans or gone() is not None) and time.monotonic() < deadline:  # The driver lets go on a thread of its own.
        stream.sync()
    assert not loans
    assert gone() is None
