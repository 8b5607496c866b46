import random

import numpy as np
import pytest

from arrays.random_arrays import random_key, random_shape, scattered

StridedLayout = pytest.importorskip("cuda.core._arrays.layout").StridedLayout
dense = StridedLayout.dense
pytestmark = pytest.mark.extension


def offsets(layout):
    """The offset of every element, straight from the definition."""
    strides = layout.strides if layout.strides is not None else dense(layout.shape, 1).strides
    result = np.full(layout.shape, layout.slice_offset)
    for index, stride in zip(np.indices(layout.shape), strides, strict=True):
        result += index * stride
    return result


def cases(count=400):
    """Layouts, each with a NumPy array of the same strides whose values are their own offsets."""
    rng = random.Random(4)
    for _ in range(count):
        memory, array = scattered(rng, random_shape(rng, (0, *[1, 2, 3, 4, 6] * 4)), "i8", broadcast=True)
        memory[:] = np.arange(memory.size) - (array.ctypes.data - memory.ctypes.data) // 8
        yield rng, StridedLayout(array.shape, array.strides, 8, divide_strides=True), array


def assert_same(layout, array):
    np.testing.assert_array_equal(offsets(layout), np.asarray(array), strict=True)


def test_properties_agree_with_numpy():
    for _, layout, array in cases():
        assert_same(layout, array)
        assert (layout.ndim, layout.volume, layout.strides_in_bytes) == (array.ndim, array.size, array.strides)
        assert (layout.is_contiguous_c, layout.is_contiguous_f) == (array.flags.c_contiguous, array.flags.f_contiguous)
        assert layout.is_unique == (np.unique(array).size == array.size)
        assert layout.is_dense == (sorted(array.flat) == list(range(array.size)))
        assert layout.offset_bounds == ((array.min(), array.max()) if array.size else (0, -1))


def test_slicing_agrees_with_numpy():
    for rng, layout, array in cases():
        for _ in range(2):
            key = random_key(rng, array.shape)
            layout, array = layout[key], np.asarray(array[key])
            assert_same(layout, array)


def test_reshaping_succeeds_exactly_where_numpy_needs_no_copy():
    refused = 0
    for rng, layout, array in cases():
        if not array.size:
            continue
        shape, left = [], array.size
        while left > 1:
            shape.append(rng.choice([n for n in range(1, left + 1) if left % n == 0]))
            left //= shape[-1]
        if shape and rng.random() < 0.5:
            shape[rng.randrange(len(shape))] = -1
        expected = array.reshape(shape)
        if np.shares_memory(expected, array):
            assert_same(layout.reshaped(tuple(shape)), expected)
        else:
            refused += 1
            with pytest.raises(ValueError, match="without a copy"):
                layout.reshaped(tuple(shape))
    assert refused > 20


def test_axis_operations_agree_with_numpy():
    for rng, layout, array in cases():
        order = tuple(rng.sample(range(array.ndim), array.ndim))
        assert_same(layout.permuted(order), array.transpose(order))
        axes = tuple(rng.sample(range(-array.ndim - 2, 0), 2))
        assert_same(layout.unsqueezed(axes), np.expand_dims(array, axes))
        assert_same(layout.squeezed(), array.squeeze() if array.size else array.ravel())
        shape = (2, *(rng.choice([0, 1, 5]) if extent == 1 else extent for extent in array.shape))
        assert_same(layout.broadcast_to(shape), np.broadcast_to(array, shape))
        np.testing.assert_array_equal(offsets(layout.flattened()).ravel(), array.ravel())
        assert layout.to_dense().is_dense
        assert layout.to_dense("F").is_contiguous_f


def test_repacking_covers_the_same_bytes_as_numpy():
    joined = 0
    for _, layout, array in cases():
        if not (array.ndim and array.size and layout.strides[-1] == 1):
            continue
        assert_same(layout.repacked(2), np.stack([array * 4 + i for i in range(4)], -1).reshape(*array.shape[:-1], -1))
        if layout.max_compatible_itemsize(16) == 16:
            joined += 1
            assert layout.repacked(16).shape == array.view("c16").shape
            assert_same(layout.repacked(16), array[..., ::2] // 2)
        else:
            with pytest.raises(ValueError, match="16-byte"):
                layout.repacked(16)
    assert joined > 10


def test_dense_orders():
    assert dense((5, 3, 7), 1, "F").strides == (1, 5, 15)
    assert dense((4, 2, 3), 1, (1, 2, 0)).strides == (1, 12, 4)
    assert dense((4, 2, 3), 1, (1, 2, 0))[::2].to_dense().strides == (1, 6, 2)
    assert dense((2, 0, 3), 4).strides == (0, 0, 0)
    assert dense((4, 6), 2)[1:, :2].required_size_in_bytes() == 40


def test_flattening_is_limited_by_axes_or_a_mask():
    layout = dense((2, 3, 4), 4)
    assert layout.flattened().shape == (24,)
    assert layout.flattened(1).shape == (2, 12)
    assert layout.flattened(0, -2).shape == (6, 4)
    assert layout.flattened(mask=layout[:, :, :2].flattened_axis_mask()).shape == (6, 4)
    assert dense((1,) * 64, 1).flattened().shape == (1,)


def test_repacking_can_drop_its_axis_and_checks_the_address():
    assert dense((3, 2), 4).repacked(8, keep_dim=False) == dense((3,), 8)
    assert dense((3, 8), 2).max_compatible_itemsize(data_ptr=0x104) == 4
    with pytest.raises(ValueError, match="0x104"):
        dense((3, 8), 2).repacked(8, data_ptr=0x104)


def test_equality_hash_and_repr():
    assert dense((2, 3), 4) == StridedLayout((2, 3), (12, 4), 4, True)
    assert len({dense((2, 3), 4), dense((2, 3), 4), StridedLayout((2, 3), None, 4), dense((3, 3), 4)[1:]}) == 3
    assert repr(dense((2, 3), 4)[1]) == "StridedLayout(shape=(3,), strides=(1,), itemsize=4, _slice_offset=3)"
    assert [row.slice_offset for row in dense((2, 3), 4)] == [0, 3]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: StridedLayout((2,), None, 0), ValueError, "itemsize"),
        (lambda: StridedLayout((2,), (4,), 0, True), ValueError, "itemsize"),
        (lambda: StridedLayout((-1,), None, 1), ValueError, "negative"),
        (lambda: StridedLayout((2.5,), None, 1), TypeError, "float"),
        (lambda: StridedLayout((2,), (1, 1), 1), ValueError, "same length"),
        (lambda: StridedLayout((2,), (6,), 4, True), ValueError, "multiples"),
        (lambda: StridedLayout((1,) * 65, None, 1), ValueError, "65"),
        (lambda: StridedLayout((2**40, 2**40), None, 1), OverflowError, "64-bit"),
        (lambda: StridedLayout((2**61,), None, 8), OverflowError, "64-bit"),
        (lambda: StridedLayout((3,), (-(2**62),), 2), OverflowError, "64-bit"),
        (lambda: dense((2,), 1).__init__((9,), None, 1), TypeError, "immutable"),
        (lambda: dense((2, 3), 1, "K"), ValueError, "stride_order"),
        (lambda: dense((2, 3), 1).permuted((0, 0)), ValueError, "once"),
        (lambda: dense((2, 3), 1).reshaped((-1, -1)), ValueError, "does not fit"),
        (lambda: dense((2, 0), 1).reshaped((-1, 0)), ValueError, "does not fit"),
        (lambda: dense((2, 3), 1).broadcast_to((2, 4)), ValueError, "broadcast"),
        (lambda: dense((2, 3), 1).unsqueezed(3), ValueError, "out of range"),
        (lambda: dense((2, 3), 1)[2], ValueError, "out of range"),
        (lambda: dense((2, 3), 1)[0, 0, 0], IndexError, "too many"),
        (lambda: dense((2, 3), 1)[[0]], TypeError, "list"),
        (lambda: dense((2, 3), 1)[True], TypeError, "bool"),
        (lambda: dense((2, 4), 4).repacked(3), ValueError, "3-byte"),
        (lambda: dense((2, 4), 4, "F").repacked(8), ValueError, "stride of 1"),
        (lambda: StridedLayout((2,), (-1,), 4).required_size_in_bytes(), ValueError, "before the start"),
    ],
)
def test_bad_input_names_its_cause(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_an_empty_layout_never_overflows():
    assert StridedLayout((2**62, 2**62, 0), None, 8).volume == 0
