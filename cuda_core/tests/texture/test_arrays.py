import gc

import numpy as np
import pytest

from cuda.core.texture import MipmappedArray, MipmappedArrayOptions, OpaqueArray, OpaqueArrayOptions
from cuda.core.typing import ArrayFormatType
from support import busy, read, write


def create(device, shape=(4, 4), format="float32", channels=1, **options):
    return device.create_opaque_array(OpaqueArrayOptions(shape, format, channels, **options))


def noise(array):
    return np.random.default_rng(0).integers(0, 256, array.size_bytes, "u1")


def download(array, stream):
    result = array.copy_to(np.zeros(array.size_bytes, "u1"), stream=stream)
    stream.sync()
    return result


@pytest.mark.parametrize("format", ArrayFormatType)
@pytest.mark.parametrize(("shape", "channels"), [((37,), 4), ((13, 7), 1), ((5, 3, 4), 2)])
def test_bytes_survive_a_round_trip(device, stream, format, shape, channels):
    array = create(device, shape, format, channels)
    assert (array.shape, array.format, array.num_channels, array.device) == (shape, format, channels, device)
    assert array.element_bytes == np.dtype(format.value).itemsize * channels
    assert array.size_bytes == np.prod(shape) * array.element_bytes
    array.copy_from(noise(array), stream=stream)
    np.testing.assert_array_equal(download(array, stream), noise(array))


def test_copies_use_the_start_of_a_larger_buffer(device, stream):
    array = create(device, (5, 3, 2))
    source, target = (device.allocate(array.size_bytes + 8, stream=stream) for _ in range(2))
    write(source, noise(array), stream)
    target.fill(7, stream=stream)
    array.copy_from(source, stream=stream)
    assert array.copy_to(target, stream=stream) is target
    assert read(target, stream) == noise(array).tobytes() + bytes([7] * 8)


@pytest.mark.parametrize("format", ["float16", np.float16, np.dtype("f2")])
def test_a_format_is_a_name_or_a_dtype(format):
    options = OpaqueArrayOptions([4], format, 1)
    assert options.format is ArrayFormatType.FLOAT16 and options.shape == (4,)


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ((4, "float32", 1), TypeError),
        (((), "float32", 1), ValueError),
        (((1, 1, 1, 1), "float32", 1), ValueError),
        (((4, 0), "float32", 1), ValueError),
        (((4,), np.float64, 1), ValueError),
        (((4,), None, 1), ValueError),
        (((4,), "float32", 3), ValueError),
        (((4,), "float32", True), ValueError),
        pytest.param(((4.5,), "float32", 1), TypeError, marks=pytest.mark.extension),
        pytest.param(((4,), np.dtype(">f4"), 1), ValueError, marks=pytest.mark.extension),
    ],
)
def test_bad_options_are_refused(fields, error):
    with pytest.raises(error):
        OpaqueArrayOptions(*fields)


@pytest.mark.extension
@pytest.mark.parametrize(
    ("name", "value"),
    [("num_channels", 3), ("num_channels", True), ("shape", (4, 0)), ("shape", (1,) * 4), ("format", "float64")],
)
def test_options_changed_later_are_checked_too(device, name, value):
    options = OpaqueArrayOptions((4,), "float32", 1)
    setattr(options, name, value)
    with pytest.raises(ValueError, match=name):
        device.create_opaque_array(options)


@pytest.mark.extension
def test_a_shape_beyond_the_device_s_limit_names_the_limit(device):
    most = device.properties.maximum_texture2d_height
    assert create(device, (2, most)).shape == (2, most)
    with pytest.raises(ValueError, match=rf"\(2, {most + 1}\) is too large.*{most}\)"):
        create(device, (2, most + 1))


@pytest.mark.parametrize(
    ("source", "error"), [(bytes(63), ValueError), (3, TypeError), (np.zeros((8, 8), "f4")[:, ::2], ValueError)]
)
def test_bad_sources_are_refused(device, stream, source, error):
    with pytest.raises(error):
        create(device).copy_from(source, stream=stream)


def test_a_read_only_destination_is_refused(device, stream):
    with pytest.raises((BufferError, ValueError)):
        create(device).copy_to(bytes(64), stream=stream)


def test_a_closed_array_refuses_work(device, stream):
    with create(device) as array:
        assert array.handle and not array.is_closed
    array.close()
    assert (array.handle, array.is_closed) == (0, True)
    assert repr(array) == "OpaqueArray(shape=(4, 4), format=FLOAT32, num_channels=1)"
    with pytest.raises(RuntimeError):
        array.copy_from(bytes(64), stream=stream)


@pytest.mark.parametrize("kind", [OpaqueArray, MipmappedArray])
def test_arrays_are_not_constructed_directly(kind):
    with pytest.raises(RuntimeError):
        kind()


@pytest.mark.extension
def test_an_array_closed_under_a_queued_copy_outlives_it(device, stream):
    array = create(device)
    values, target = noise(array), device.allocate(array.size_bytes, stream=stream)
    array.copy_from(values, stream=stream)
    with busy(stream):
        array.copy_to(target, stream=stream)
        array.close()
    assert read(target, stream) == values.tobytes()


@pytest.mark.fake
@pytest.mark.extension
def test_running_out_of_memory_is_retried_once(device, fake):
    from cuda.core import CUDAOutOfMemoryError

    fake.fail("cuArray3DCreate", "OUT_OF_MEMORY", times=3)
    with pytest.raises(CUDAOutOfMemoryError, match="create_opaque_array"):
        create(device)
    array = create(device)
    assert fake.is_live(array)


def test_levels_halve_and_keep_their_chain(device, stream):
    mipmap = device.create_mipmapped_array(MipmappedArrayOptions((8, 2), "uint16", 2, 4, True))
    assert repr(mipmap) == "MipmappedArray(shape=(8, 2), format=UINT16, num_channels=2, num_levels=4)"
    levels = [mipmap.get_level(index) for index in range(4)]
    assert [level.shape for level in levels] == [(8, 2), (4, 1), (2, 1), (1, 1)]
    assert all(level.is_surface_load_store and level.element_bytes == 4 for level in levels)
    for index in (-1, 4):
        with pytest.raises(ValueError):
            mipmap.get_level(index)
    mipmap.close()
    with pytest.raises(RuntimeError):
        mipmap.get_level(0)
    level = levels[1]
    del mipmap, levels
    gc.collect()
    level.copy_from(noise(level), stream=stream)
    np.testing.assert_array_equal(download(level, stream), noise(level))


def test_a_chain_has_at_least_one_level():
    with pytest.raises(ValueError):
        MipmappedArrayOptions((8, 8), "float32", 1, 0)


@pytest.mark.extension
def test_a_chain_counts_only_the_levels_that_exist(device):
    mipmap = device.create_mipmapped_array(MipmappedArrayOptions((9, 3), "float32", 1, 20))
    assert mipmap.num_levels == 4 and mipmap.get_level(3).shape == (1, 1)
