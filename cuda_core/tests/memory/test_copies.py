"""Copies in batches, and copies with options."""

import ctypes

import numpy as np
import pytest

from cuda.core import Host, LegacyPinnedMemoryResource
from cuda.core.utils import CopyOptions, copy_batch
from support import read, spin, write

CONTENTS = [bytes([i + 1]) * size for i, size in enumerate([1, 300, 70_000])]


@pytest.fixture
def ends(device, stream):
    sources, targets = ([device.allocate(len(data), stream=stream) for data in CONTENTS] for _ in range(2))
    for source, target, data in zip(sources, targets, CONTENTS, strict=True):
        target.fill(0, stream=stream)
        write(source, data, stream)
    return sources, targets


@pytest.mark.parametrize(
    "options",
    [
        None,
        CopyOptions(overlap_mode="prefer_overlap_with_compute"),
        [CopyOptions(), CopyOptions("any", Host()), CopyOptions("during_api_call")],
    ],
)
def test_a_batch_copies_each_pair(stream, ends, options):
    copy_batch(stream, *ends, options=options)
    assert [read(target, stream) for target in ends[1]] == CONTENTS


def test_one_copy_takes_options(stream, ends):
    sources, targets = ends
    sources[0].copy_to(targets[0], stream=stream, options=CopyOptions("any"))
    targets[1].copy_from(sources[1], stream=stream, options=CopyOptions())
    assert [read(target, stream) for target in targets[:2]] == CONTENTS[:2]


@pytest.mark.fake
@pytest.mark.extension
@pytest.mark.driver(13000)
def test_each_copys_options_reach_the_driver(device, stream, ends, fake):
    hinted = CopyOptions("any", Host(), device, "prefer_overlap_with_compute")
    copy_batch(stream, *ends, options=[hinted, hinted, {"src_access_order": "during_api_call"}])
    fake.library.fake_last_copy_attributes.restype = ctypes.c_char_p
    assert fake.library.fake_last_copy_attributes().split() == [b"3211", b"3211", b"2000"]


def test_a_bad_batch_copies_nothing(stream, ends):
    sources, targets = ends
    for arguments, options, error in [
        ((sources[0], targets[0]), None, TypeError),
        (([], []), None, ValueError),
        ((sources, targets[:2]), None, ValueError),
        ((sources, [targets[0], targets[2], targets[1]]), None, ValueError),
        ((sources, [*targets[:2], 1]), None, TypeError),
        (ends, [CopyOptions()], ValueError),
        (ends, 3, TypeError),
    ]:
        with pytest.raises(error):
            copy_batch(stream, *arguments, options=options)
    assert read(targets[0], stream) == b"\0"


@pytest.mark.parametrize("field", ["src_access_order", "overlap_mode"])
def test_unknown_options_are_refused(field):
    with pytest.raises(ValueError, match="sometime"):
        CopyOptions(**{field: "sometime"})


@pytest.mark.extension
def test_a_batch_takes_host_arrays_and_empty_buffers(stream, ends):
    arrays = [np.zeros(len(data), np.uint8) for data in CONTENTS]
    copy_batch(stream, [ends[0][0][:0], *ends[0]], [bytearray(), *arrays])
    assert [array.tobytes() for array in arrays] == CONTENTS


@pytest.mark.extension
def test_a_copy_that_waits_needs_no_event_to_keep_its_array(stream, ends, fake):
    array = np.zeros(300, np.uint8)
    fake.clear_calls()
    ends[0][1].copy_to(array, stream=stream)
    assert array.tobytes() == CONTENTS[1] and "cuEventRecord" not in fake.calls()
    ends[1][1].copy_from(array, stream=stream, blocking=False)
    assert "cuEventRecord" in fake.calls()


@pytest.mark.extension
@pytest.mark.parametrize("is_legacy", [False, True])
def test_a_source_read_during_the_call_can_change_after_it(device, stream, ends, is_legacy):
    stream = device.default_stream if is_legacy else stream
    source, target = LegacyPinnedMemoryResource().allocate(300), ends[1][1]
    memoryview(source)[:] = CONTENTS[1]
    spin(stream, 0.05)
    target.copy_from(source, stream=stream, options={"src_access_order": "during_api_call"})
    memoryview(source)[:] = bytes(300)
    assert read(target, stream) == CONTENTS[1]


@pytest.mark.fake
@pytest.mark.extension
def test_a_copy_does_not_ask_where_our_own_pinned_memory_is(device, stream, fake):
    source, target = LegacyPinnedMemoryResource().allocate(64), device.allocate(64, stream=stream)
    fake.clear_calls()
    target.copy_from(source, stream=stream)
    assert "cuMemcpyAsync" in fake.calls() and "cuPointerGetAttributes" not in fake.calls()
