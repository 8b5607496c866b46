import ctypes
import random
import struct

import numpy as np
import pytest

from arrays.random_arrays import random_shape, same_place, scattered
from cuda.core import Buffer, Device
from cuda.core.utils import StridedMemoryView
from support import FakeDriver, busy, call, driver, run_script

pytestmark = [pytest.mark.extension, pytest.mark.keeps("library", "kernel")]
PLACES = ["host", "pinned", "device"]


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """The fake driver runs no kernels, so there a model of them follows each plan. Gives the list of plans."""
    from cuda.core._views import strided_copy

    plans, real_launch = [], strided_copy.launch

    def launch(stream, config, source, plan, dst, src):
        sizes = dict(line[14:-1].split(" = ") for line in source.splitlines() if line.startswith("constexpr int "))
        axes = list(struct.iter_unpack("QQqq", plan[24:]))
        shape = [axis[0] * int(sizes.get("SIDE", 1) if i < 2 else 1) for i, axis in enumerate(axes)]
        ends = []
        for view, offset, column in zip((dst, src), struct.unpack_from("qq", plan), (2, 3), strict=True):
            first = np.frombuffer((ctypes.c_char * 16).from_address(view.ptr + offset), f"V{sizes['WORD_BYTES']}", 1)
            ends.append(np.lib.stride_tricks.as_strided(first, shape, [axis[column] for axis in axes]))
        stream.sync()
        ends[0][...] = ends[1]

    def record(*arguments):
        plans.append(arguments[3])
        (launch if FakeDriver.is_loaded() else real_launch)(*arguments)

    monkeypatch.setattr(strided_copy, "launch", record)
    if FakeDriver.is_loaded():
        monkeypatch.setattr(strided_copy, "_compile", lambda source, arch: source)
    return plans


class Pinned:
    def __init__(self, size):
        self.address = int(call(driver.cuMemHostAlloc, size, driver.CU_MEMHOSTALLOC_PORTABLE))

    def __del__(self):
        call(driver.cuMemFreeHost, self.address)


def mirror(memory, place, stream):
    """A flat view of a copy of `memory` in `place`."""
    if place == "host":
        return StridedMemoryView.from_array_interface(memory.copy())
    if place == "device":
        return stream.device.to_device(memory, stream=stream)
    pinned = Pinned(memory.nbytes)
    ctypes.memmove(pinned.address, memory.ctypes.data, memory.nbytes)
    buffer = Buffer.from_handle(pinned.address, memory.nbytes, owner=pinned)
    return StridedMemoryView.from_buffer(buffer, memory.shape, dtype=memory.dtype)


def part_of(whole, array, memory):
    """The part of the flat view `whole` that `array` is of `memory`."""
    strides = (array.ctypes.data - memory.ctypes.data, *array.strides)
    return whole.view(type(whole._layout)((2, *array.shape), strides, array.itemsize, True)[1])


def check_copy(dst_memory, dst, src_memory, src, dst_place, src_place, stream):
    """Compares all of the destination's memory, so that a stray write shows too."""
    whole = mirror(dst_memory, dst_place, stream)
    source = whole if src_memory is dst_memory else mirror(src_memory, src_place, stream)
    part_of(whole, dst, dst_memory).copy_from(part_of(source, src, src_memory), stream)
    expected = dst_memory.copy()
    same_place(dst, dst_memory, expected)[...] = src
    assert whole.to_numpy(stream=stream).tobytes() == expected.tobytes(), (dst.shape, dst.strides, src.strides)


@pytest.mark.parametrize("src_place", PLACES)
@pytest.mark.parametrize("dst_place", PLACES)
@pytest.mark.parametrize("is_small", [True, False])
def test_any_two_layouts_copy_as_in_numpy(dst_place, src_place, is_small, stream, monkeypatch):
    if not is_small:
        monkeypatch.setattr("cuda.core._views.strided_copy._SMALL_BYTES", 0)
    rng = random.Random(f"{dst_place} {src_place} {is_small}")
    for _ in range(60 if FakeDriver.is_loaded() else 20):
        dtype = rng.choice(["u1", "u2", "f4", "f8", "c16", "V12", "V512"])
        shape = random_shape(rng, (0, *[1, 2, 3, 4, 8] * 5) if dtype == "V512" else (1, 2, 4, 7, 36), 3)
        src_shape = tuple(rng.choice([1] + [extent] * 7) for extent in shape[rng.random() < 0.15 :])
        pair = *scattered(rng, shape, dtype), *scattered(rng, src_shape, dtype, broadcast=True)
        check_copy(*pair, dst_place, src_place, stream)


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8", "c16"])
def test_transposes(dtype, stream, launches):
    rng = np.random.default_rng(3)
    for shape in ((1, 264, 520), (3, 33, 67), (2, 131, 67), (1, 4, 2100), (2, 1100, 3)):
        dst, src = (np.frombuffer(rng.bytes(np.prod(shape) * np.dtype(dtype).itemsize), dtype).copy() for _ in "ab")
        turned = src.reshape(shape[0], shape[2], shape[1]).swapaxes(1, 2)
        check_copy(dst, dst.reshape(shape), src, turned, "device", "device", stream)
    assert len(launches) == 5


@pytest.mark.parametrize("places", [("device", "device"), ("device", "host"), ("host", "device"), ("pinned", "host")])
def test_wide_rows_need_no_kernel(places, stream, launches):
    dst, src = np.zeros(4 * 5 * 301, "u4"), np.arange(3 * 7 * 257, dtype="u4")
    for key in (np.s_[:3, 1:5, 1:200], np.s_[1, ::2, :200], np.s_[2, 3, :9]):
        target = dst.reshape(4, 5, 301)[key]
        check_copy(dst, target, src, src.reshape(3, 7, 257)[:, :5][key], *places, stream)
    assert not launches


def test_large_copies_of_wide_rows_within_a_device_use_the_kernel(stream, launches):
    dst, src = np.zeros(600 * 512, "u4"), np.arange(600 * 600, dtype="u4")
    check_copy(dst, dst.reshape(600, 512), src, src.reshape(600, 600)[:, :512], "device", "device", stream)
    assert len(launches) == 1


@pytest.mark.parametrize("place", PLACES)
def test_overlapping_copies_read_before_they_write(place, stream):
    memory = np.arange(4096, dtype="u4")
    square = memory.reshape(64, 64)
    for dst, src in [(memory[1:], memory[:-1]), (memory, memory[::-1]), (square, square.T), (square, square[5])]:
        check_copy(memory, dst, memory, src, place, place, stream)


def test_a_copy_onto_itself_does_nothing(device, stream, launches):
    view = device.to_device(np.arange(8), stream=stream)
    view[::2].copy_from(view[::2], stream, allocator=object())
    assert view.to_numpy(stream=stream).tolist() == list(range(8))
    assert not launches


def test_temporaries_come_from_the_allocator_and_hold_no_repeats(device, stream):
    class Counting:
        def allocate(self, size, *, stream):
            sizes.append(size)
            return device.allocate(size, stream=stream)

    sizes, view = [], device.empty((64, 8), "f4", stream=stream)
    view.copy_from(np.broadcast_to(np.arange(8, dtype="f4"), (64, 8)), stream, Counting())
    turned = device.empty((8, 64), "f4", stream=stream)
    turned.copy_from(view.view(view._layout.permuted((1, 0))), stream, Counting())
    assert sizes == [32]
    assert turned.to_numpy(stream=stream)[:, -1].tolist() == list(range(8))


@pytest.mark.unsanitized
def test_only_copies_with_the_host_wait_by_default(device, stream):
    host = mirror(np.arange(4), "pinned", stream)
    first, second = (device.empty(4, host.dtype, stream=stream) for _ in "ab")
    with busy(stream):
        first.copy_from(host, stream, blocking=False)
        first.copy_to(second, stream)
        assert not stream.is_done
    result = np.zeros(4, host.dtype)
    second.copy_to(result, stream)
    assert result.tolist() == [0, 1, 2, 3]


def test_host_copies_need_no_driver():
    script = """
        import numpy as np
        from cuda.core.utils import StridedMemoryView
        print(StridedMemoryView.from_dlpack(np.arange(4), -1)[::-2].to_numpy(stream=None))
    """
    assert run_script(script, driver="none").stdout == "[3 1]\n"


@pytest.mark.numpy21
def test_bad_copies_are_refused_before_anything_is_written(device, stream):
    view = device.to_device(np.ones((2, 3), "f4"), stream=stream)
    frozen = np.zeros((2, 3), "f4")
    frozen.flags.writeable = False
    repeated = view[0].view(view[0]._layout.broadcast_to((2, 3)))
    for dst, src, error, words in [
        (view, np.zeros((2, 3)), TypeError, "8-byte float64 elements and the destination 4-byte float32"),
        (view, np.zeros((2, 3), "i4"), TypeError, "int32"),
        (view, np.zeros((2, 3), ">f4"), TypeError, ">f4"),
        (view, np.zeros((3, 2), "f4"), ValueError, "broadcast"),
        (view, [0.0], TypeError, "list"),
        (StridedMemoryView.from_dlpack(frozen, -1), view, ValueError, "read-only"),
        (repeated, frozen, ValueError, "overlap"),
    ]:
        with pytest.raises(error, match=words):
            dst.copy_from(src, stream)
    assert view.to_numpy(stream=stream).sum() == 6


@pytest.mark.multi_gpu
def test_copies_between_devices(device, stream):
    other_stream = Device(1).create_stream()
    array = np.arange(24).reshape(4, 6)
    there = Device(1).to_device(array, stream=other_stream)
    here = device.to_device(there[::-1, 1::2], stream=stream)
    np.testing.assert_array_equal(here.to_numpy(stream=stream), array[::-1, 1::2])
    with pytest.raises(ValueError, match="stream of the destination's device"):
        there[:, ::2].copy_from(here, stream)


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_a_large_transpose_is_right_and_takes_no_temporary(device, stream, launches):
    array = np.arange(8192 * 8192, dtype="u4").reshape(8192, 8192)
    src, dst = device.to_device(array, stream=stream), device.empty(array.shape, "u4", stream=stream)
    dst.copy_from(src.view(src._layout.permuted((1, 0))), stream, allocator=object())  # It has no allocate().
    result = dst.to_numpy(stream=stream)
    result -= np.arange(8192, dtype="u4") * 8192
    assert (result == np.arange(8192, dtype="u4")[:, None]).all()
    assert len(launches) == 1


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_more_than_two_billion_elements(device, stream):
    view = device.empty((2**21 + 1, 1024), "u1", stream=stream)
    row = np.random.default_rng(0).integers(0, 256, 1024, "u1")
    view[:, ::-1].copy_from(row, stream)
    for at in (0, 2**20, -2, -1):
        np.testing.assert_array_equal(view[at].to_numpy(stream=stream), row[::-1])


def test_the_kernel_is_launched_with_its_plan_and_both_addresses(device, stream, fake, monkeypatch):
    monkeypatch.undo()
    src, dst = device.empty((128, 256), "f4", stream=stream), device.empty((256, 128), "f4", stream=stream)
    dst.copy_from(src.view(src._layout.permuted((1, 0))), stream)
    launch = fake.last_launch
    assert (launch.kernel, launch.grid, launch.block) == ("strided_copy", (8, 1, 1), (256, 1, 1))
    assert launch.arguments[1:] == [struct.pack("P", view.ptr) for view in (dst, src)]
    assert [axis[2:] for axis in struct.iter_unpack("QQqq", launch.arguments[0][24:])] == [(4, 1024), (512, 4)]


def test_a_source_may_have_extra_leading_axes_of_one_element(device, stream):
    values = np.arange(6, dtype="f4").reshape(1, 1, 2, 3)
    for target in (device.empty((2, 3), "f4", stream=stream), StridedMemoryView.from_dlpack(0 * values[0, 0], -1)):
        stream.sync()
        target.copy_from(values, None)
        np.testing.assert_array_equal(target.to_numpy(stream=None), values[0, 0])
        with pytest.raises(ValueError, match="broadcast"):
            target.copy_from(values.reshape(2, 1, 3), None)
