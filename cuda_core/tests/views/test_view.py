import gc
import random
import weakref

import numpy as np
import pytest

from arrays.random_arrays import random_key, random_shape, scattered
from cuda.core import Device
from cuda.core.utils import StridedMemoryView
from support import write

extension = pytest.mark.extension
FLOAT32 = np.dtype("f4")


def test_from_buffer_describes_the_buffer(device, stream):
    buffer = device.allocate(48, stream=stream)
    view = StridedMemoryView.from_buffer(buffer, (3, 4), (1, 3), dtype=FLOAT32, is_readonly=True)
    assert (view.ptr, view.shape, view.strides, view.dtype) == (buffer.handle, (3, 4), (1, 3), FLOAT32)
    assert (view.device_id, view.is_device_accessible, view.readonly) == (0, True, True)
    assert view.exporting_obj is buffer
    untyped = StridedMemoryView.from_buffer(buffer, (6,), itemsize=8)
    assert (untyped.dtype, untyped.strides, untyped._layout.itemsize) == (None, None, 8)


@pytest.mark.parametrize(
    ("shape", "keywords"),
    [
        ((3,), {}),
        ((13,), {"dtype": FLOAT32}),
        ((3,), {"dtype": FLOAT32, "itemsize": 2}),
        ((3,), {"dtype": FLOAT32, "strides": (-1,)}),
        ((3,), {"dtype": FLOAT32, "strides": (6,)}),
    ],
)
def test_from_buffer_refuses_what_does_not_fit(shape, keywords, device, stream):
    with pytest.raises(ValueError):
        StridedMemoryView.from_buffer(device.allocate(48, stream=stream), shape, **keywords)


def test_view_changes_layout_and_dtype(device):
    array = np.arange(12, dtype="f4").reshape(3, 4)
    view = StridedMemoryView.from_dlpack(array, -1)
    assert view.view() is view
    rows = view.view(view._layout[1:])
    assert rows.ptr == rows.view(rows._layout).ptr == view.ptr + 16
    pairs = rows.view(rows._layout.repacked(8), np.dtype("c8"))
    np.testing.assert_array_equal(np.from_dlpack(pairs), array[1:].view("c8"))
    for keywords in ({"dtype": np.dtype("f8")}, {"layout": view._layout.repacked(8)}):
        with pytest.raises(ValueError):
            view.view(**keywords)


@pytest.mark.numpy21
def test_repr_lists_the_fields():
    array = np.zeros((3, 4), "f4")
    assert repr(StridedMemoryView.from_dlpack(array, -1)).split(",\n" + " " * 18) == [
        f"StridedMemoryView(ptr={array.ctypes.data}",
        "shape=(3, 4)",
        "strides=(4, 1)",
        "itemsize=4",
        "dtype=numpy.dtypes.Float32DType",
        "device_id=-1",
        "is_device_accessible=False",
        "readonly=False",
        "exporting_obj=numpy.ndarray)",
    ]


@extension
def test_slicing_agrees_with_numpy():
    rng = random.Random(5)
    for _ in range(200):
        array = scattered(rng, random_shape(rng), "u2")[1]
        view = StridedMemoryView.from_dlpack(array, -1)
        for _ in range(2):
            key = random_key(rng, array.shape)
            view, array = view[key], np.asarray(array[key])
            np.testing.assert_array_equal(np.from_dlpack(view), array, strict=True)


@extension
def test_a_view_cannot_leave_its_memory():
    view = StridedMemoryView.from_dlpack(np.zeros(4, "f4"), -1)
    assert view[2:].view(view._layout.dense((2, 1), 4)).ptr == view.ptr + 8
    with pytest.raises(ValueError, match="bytes 0 to 20, but the memory has only bytes 0 to 16"):
        view.view(view._layout.dense((5,), 4))
    with pytest.raises(ValueError, match="bytes 0 to 16, but the memory has only bytes 0 to 8"):
        view[2:].view(view._layout)
    with pytest.raises(TypeError, match="immutable"):
        view.__init__(np.zeros(1), -1)


@extension
def test_a_view_outlives_its_closed_buffer(device, stream):
    buffer = device.allocate(4, stream=stream)
    write(buffer, b"abcd", stream)
    view = StridedMemoryView.from_buffer(buffer, (4,), dtype="u1")[1:]
    buffer.close()
    device.allocate(4, stream=stream).fill(0, stream=stream)
    assert view.to_numpy(stream=stream).tobytes() == b"bcd"
    with pytest.raises(RuntimeError, match="closed"):
        StridedMemoryView.from_buffer(buffer, (4,), dtype="u1")


@extension
def test_an_object_that_holds_a_view_of_itself_is_collected(device, stream):
    class Holder:
        def __init__(self):
            self.array = np.zeros(4, "f4")
            self.__array_interface__ = self.array.__array_interface__
            self.view = StridedMemoryView.from_array_interface(self)[1:]

    holder = Holder()
    holder.view.copy_to(device.empty(3, "f4", stream=stream), stream)
    gone = weakref.ref(holder.array)
    del holder
    for _ in range(2):
        stream.sync()
        gc.collect()
        stream.sync()
    assert gone() is None


@extension
@pytest.mark.parametrize(("shape", "expected"), [(5, (5,)), ([2, np.int8(3)], (2, 3)), ((), ()), ((0, 2), (0, 2))])
def test_empty_takes_any_shape(shape, expected, device, stream):
    view = device.empty(shape, float, stream=stream)
    assert (view.shape, view.dtype, view.device_id, view._layout.is_contiguous_c) == (expected, np.float64, 0, True)
    assert view.to_numpy(stream=stream).shape == expected


@extension
@pytest.mark.parametrize(
    "array",
    [
        np.arange(6.0).reshape(2, 3).T,
        np.broadcast_to(np.float32(2), ()),
        np.array([(1, 2.5), (3, 4.5)], "u1,f8"),
        np.array([(1, 2.5), (3, 4.5)], "u1,f8")["f1"],
        np.array(["2020-01-01"], "M8[D]"),
        np.zeros((3, 0), "?"),
        np.float32(1.5),
        [[1, 2], [3, 4]],
        bytearray(b"xyz"),
    ],
)
def test_arrays_go_to_the_device_and_back(array, device, stream):
    view = device.to_device(array, stream=stream)
    assert view._layout.is_contiguous_c
    assert not view.readonly
    again = device.to_device(view, stream=stream)
    assert again.ptr != view.ptr or not view.size
    np.testing.assert_array_equal(again.to_numpy(stream=stream), np.asarray(array), strict=True)


@extension
def test_creation_refuses_bad_input(device, stream):
    for call, error, words in [
        (lambda: device.empty(-1, "f4", stream=stream), ValueError, "negative"),
        (lambda: device.empty(2, object, stream=stream), TypeError, "Python objects"),
        (lambda: device.to_device(object(), stream=stream), TypeError, "Python objects"),
        (lambda: device.to_device(np.zeros(2), stream=None), TypeError, "stream"),
    ]:
        with pytest.raises(error, match=words):
            call()


@extension
@pytest.mark.multi_gpu
def test_to_device_uses_its_own_device(device):
    other = Device(1)
    stream = other.create_stream()
    view = other.to_device(np.arange(3), stream=stream)
    assert (view.device_id, view.__dlpack_device__()) == (1, (2, 1))
    assert view.to_numpy(stream=None).tolist() == [0, 1, 2]


@pytest.mark.extension
def test_numpy_reads_a_host_view_in_place_and_refuses_any_other(device, stream):
    records = np.zeros((4, 3), "u1,f8")[::-2]
    seen = np.asarray(StridedMemoryView.from_any_interface(records, -1))
    assert seen.__array_interface__ == records.__array_interface__
    with pytest.raises(TypeError, match="to_numpy"):
        np.asarray(device.empty(3, "f4", stream=stream))
