"""`utils.benchmark`."""

import pytest

from cuda.core import CUDAError, utils
from support import spin

pytestmark = pytest.mark.extension


def test_only_the_calls_after_warm_up_are_timed(stream):
    calls = []
    timing = utils.benchmark(lambda: calls.append(None), stream=stream, warmup=2, repeat=5)
    assert (len(calls), len(timing.times), stream.is_done) == (7, 5, True)


def test_statistics_are_in_milliseconds():
    timing = utils.Timing((0.004, 0.001, 0.002))
    assert (timing.min, timing.median, timing.max) == (0.001, 0.002, 0.004)
    assert repr(timing) == "<Timing 2.00 us (median of 3, from 1.00 to 4.00)>"


@pytest.mark.gpu
@pytest.mark.parametrize("cold_l2", [False, True])
def test_the_events_enclose_the_work(stream, cold_l2):
    # The kernel waits for the GPU's own clock, so load on the machine can only lengthen it.
    assert utils.benchmark(lambda: spin(stream, 0.002), stream=stream, repeat=3, cold_l2=cold_l2).min > 1.9


@pytest.mark.fake
@pytest.mark.parametrize("cold_l2", [False, True])
def test_the_cache_is_evicted_outside_the_timed_span(stream, fake, cold_l2):
    utils.benchmark(lambda: None, stream=stream, warmup=0, repeat=1, cold_l2=cold_l2)
    kinds = [kind for name in fake.calls() for kind in ("Memset", "LaunchKernel", "EventRecord") if kind in name]
    assert kinds[2:][: 3 + cold_l2] == ["Memset"] * cold_l2 + ["LaunchKernel", "EventRecord", "EventRecord"]


def test_another_librarys_stream_serves(stream):
    class Foreign:
        __cuda_stream__ = staticmethod(stream.__cuda_stream__)

    assert len(utils.benchmark(lambda: None, stream=Foreign(), repeat=2).times) == 2


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"fn": None}, TypeError, "callable"),
        ({"stream": None}, TypeError, "stream"),
        ({"repeat": 0}, ValueError, "repeat"),
        ({"warmup": -1}, ValueError, "warmup"),
        ({"fn": lambda: 1 / 0}, ZeroDivisionError, "zero"),
    ],
)
def test_bad_input_is_named(stream, change, error, cause):
    with pytest.raises(error, match=cause):
        utils.benchmark(**{"fn": lambda: None, "stream": stream} | change)


def test_a_capturing_stream_is_refused_and_its_graph_left_alone(device):
    builder = device.create_graph_builder()
    with builder.begin_building(), pytest.raises(CUDAError, match="captur"):
        utils.benchmark(lambda: None, stream=builder.stream)
    assert not builder.graph_definition.nodes()
