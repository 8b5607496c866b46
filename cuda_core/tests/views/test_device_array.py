"""Our own array."""

import struct
from functools import partial
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cuda.core
from cuda.core import Device, LaunchConfig, Program, launch
from cuda.core.utils import StridedMemoryView

pytestmark = [pytest.mark.extension, pytest.mark.keeps("library", "kernel")]
HOST = np.arange(24, dtype="f4").reshape(4, 6)


@pytest.fixture
def array(device, stream):
    return device.to_device(HOST, stream=stream)


def test_every_factory_and_every_slice_gives_one(array, device, stream):
    made = [array, device.empty(3, "f4", stream=stream), device.zeros((), "f4", stream=stream)]
    for each in [*made, array[1], array[:, ::2], array.T, array.reshape(-1), array.view(dtype="i4")]:
        assert type(each) is cuda.core.DeviceArray
        assert isinstance(each, StridedMemoryView)
    assert type(StridedMemoryView.from_any_interface(array, stream)[0]) is StridedMemoryView
    with pytest.raises(RuntimeError, match="to_device"):
        cuda.core.DeviceArray()


@pytest.mark.parametrize("take", [lambda a: a, lambda a: a[1:], lambda a: a.T, lambda a: a.reshape(2, -1, 3)[1]])
def test_it_describes_itself_as_numpy_does(array, take):
    ours, expected = take(array), take(HOST)
    assert (ours.shape, ours.ndim, ours.nbytes, len(ours)) == (expected.shape, 2, expected.nbytes, len(expected))
    np.testing.assert_array_equal(ours.to_numpy(), expected)


def test_with_no_axes_it_has_no_length(array):
    assert (array[1, 2].ndim, array[1, 2].to_numpy(), bool(array[0, 0])) == (0, 8, True)
    with pytest.raises(TypeError, match="no axes"):
        len(array[1, 2])


def test_reshape_never_copies(array):
    assert array.reshape((8, 3)).ptr == array.reshape(8, 3).ptr == array.ptr
    for wrong in (lambda: array.reshape(5), lambda: array.T.reshape(24)):
        with pytest.raises(ValueError, match="shape"):
            wrong()


def test_a_column_is_refused_for_a_pointer_unless_it_is_viewed(array, stream):
    kernel, one = Program("__global__ void k(float* x) {}").compile().get_kernel("k"), LaunchConfig(grid=1, block=1)
    launch(stream, one, kernel, array[1])
    for strided in (array[:, 0], array.T, array[::-1]):
        with pytest.raises(ValueError, match=r"argument 1 is not C-contiguous.*from_any_interface"):
            launch(stream, one, kernel, strided)
        launch(stream, one, kernel, StridedMemoryView.from_any_interface(strided, stream))


@pytest.mark.parametrize("dtype", ["?", "i8", "c16", "i4,f8"])
def test_zeros_are_zero(device, stream, dtype):
    device.empty(16 * 7, "u1", stream=stream)[: 7 * np.dtype(dtype).itemsize].fill(9, stream=stream)
    assert not any(device.zeros(7, dtype, stream=stream).to_numpy().tobytes())
    assert device.zeros((0, 3), dtype, stream=stream).to_numpy().shape == (0, 3)


@pytest.mark.parametrize(("dtype", "value"), [("?", True), ("i2", -2), ("f4", 1.5), ("f4", 3), ("i8", -1), ("f8", 0)])
def test_a_contiguous_fill_sets_only_its_elements(device, stream, dtype, value):
    array, expected = device.zeros((3, 5), dtype, stream=stream), np.zeros((3, 5), dtype)
    array[1].fill(value, stream=stream)
    expected[1] = value
    np.testing.assert_array_equal(array.to_numpy(), expected)


SLICES = st.builds(slice, st.none() | st.integers(-9, 9), st.none(), st.sampled_from([1, 2, -1, -3]))
FILLS = [("u1", 7), ("f2", 1.5), ("f8", 0.1), ("c16", 1 - 2j), ("i4,f8", (1, 2.5)), ("S3", b"abc"), ("i8", 2**40)]


@pytest.mark.gpu
@pytest.mark.unsanitized
@given(st.sampled_from(FILLS), st.tuples(SLICES, SLICES), st.booleans())
def test_any_fill_matches_numpy(device, stream, fill, key, is_transposed):
    array, expected = device.zeros((9, 300), fill[0], stream=stream), np.zeros((9, 300), fill[0])
    (array.T if is_transposed else array)[key].fill(fill[1], stream=stream)
    (expected.T if is_transposed else expected)[key] = fill[1]
    assert array.to_numpy().tobytes() == expected.tobytes()


def test_a_strided_fill_passes_its_element_by_value(device, stream, fake):
    array = device.zeros((4, 4), "f8", stream=stream)
    array[:, 1].fill(0.1, stream=stream)
    assert fake.last_launch.arguments[1:] == [struct.pack("P", array.ptr + 8), struct.pack("dd", 0.1, 0)]


@pytest.mark.parametrize(
    ("dtype", "value", "error"),
    [
        ("i4", 1.5, TypeError),
        ("f4", 1j, TypeError),
        ("f4", "1", TypeError),
        ("f4", [1, 2], TypeError),
        ("u1", -1, OverflowError),
        ("?", 2, OverflowError),
        ("i4", np.int64(2**31), OverflowError),
        ("f2", 1e5, OverflowError),
        ("c8", 1e40j, OverflowError),
        ("S2", b"abc", OverflowError),
        (ml_dtypes.int4, 9, OverflowError),
        (ml_dtypes.float4_e2m1fn, 100.0, OverflowError),
        (ml_dtypes.float8_e4m3fn, float("inf"), OverflowError),
    ],
)
def test_fill_refuses_what_it_cannot_store(device, stream, dtype, value, error):
    with pytest.raises(error, match=str(np.dtype(dtype))):
        device.empty(2, dtype, stream=stream).fill(value, stream=stream)


@pytest.mark.parametrize(
    ("value", "error"), [((1.5, 0), TypeError), ((300, 0), OverflowError), ((1, 1e5), OverflowError), ((1,), TypeError)]
)
def test_fill_checks_each_field_of_a_record(device, stream, value, error):
    with pytest.raises(error, match="cannot be filled"):
        device.empty(2, "u1,f2", stream=stream).fill(value, stream=stream)


@pytest.mark.parametrize("dtype", ["u1", "i4", "f8"])
@pytest.mark.parametrize("key", [np.s_[:], np.s_[1], np.s_[::-2, 2:]])
def test_another_dtype_gives_what_numpy_does(array, key, dtype):
    ours, expected = array[key].view(dtype=dtype), HOST[key].view(dtype)
    assert ours.shape == expected.shape
    if expected.flags.c_contiguous:
        np.testing.assert_array_equal(ours.to_numpy(), expected)


def test_a_layout_over_a_slice_starts_at_the_slice(array):
    np.testing.assert_array_equal(array[2].view(array._layout.dense((2, 3), 4)).to_numpy(), HOST[2].reshape(2, 3))


def test_a_copy_never_overwrites_fields_that_its_destination_leaves_out(device, stream):
    records = np.ones(3, "i4,i4,i4")
    some = records[["f0", "f2"]]
    with pytest.raises(ValueError, match="only some fields"):
        device.zeros(3, some.dtype, stream=stream).copy_to(some, stream)
    assert records["f1"].tolist() == [1, 1, 1]


def test_masked_elements_never_count_as_data(device, stream):
    with pytest.raises(BufferError, match="masked"):
        device.to_device(np.ma.masked_less(HOST, 3), stream=stream)
    np.testing.assert_array_equal(device.to_device(np.ma.masked_less(HOST, 0), stream=stream).to_numpy(), HOST)


@pytest.mark.numpy21
def test_dlpack_copies_when_asked(array, device, stream):
    np.testing.assert_array_equal(np.from_dlpack(array[1:], device="cpu"), HOST[1:])
    assert np.from_dlpack(array.exporting_obj, device="cpu").tobytes() == HOST.tobytes()

    copier = SimpleNamespace(__dlpack_device__=array.__dlpack_device__, __dlpack__=partial(array.__dlpack__, copy=True))
    copy = StridedMemoryView.from_dlpack(copier, stream)
    array.fill(0, stream=stream)
    np.testing.assert_array_equal(copy.to_numpy(stream=stream), HOST)
    with pytest.raises(BufferError, match="only a copy"):
        array.__dlpack__(dl_device=(1, 0), copy=False)


@pytest.mark.numpy21
def test_a_read_only_view_is_never_exported_as_writable():
    host = np.zeros(3)
    host.flags.writeable = False
    view = StridedMemoryView.from_dlpack(host, -1)
    with pytest.raises(BufferError, match=r"read-only.*max_version"):
        view.__dlpack__()
    assert not np.from_dlpack(view).flags.writeable
    assert np.from_dlpack(view, copy=True).flags.writeable


@pytest.mark.multi_gpu
def test_a_copy_with_no_stream_runs_on_the_arrays_device(device):
    stream = Device(1).create_stream()
    array = Device(1).to_device(HOST, stream=stream)
    array[0].copy_from(array[1], None)
    np.testing.assert_array_equal(array.to_numpy(), HOST[[1, 1, 2, 3]])
