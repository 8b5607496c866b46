import gc

import numpy as np
import pytest

from cuda.core import (
    ContextOptions,
    Device,
    DeviceResources,
    LaunchConfig,
    SMResource,
    SMResourceOptions,
    WorkqueueResource,
    WorkqueueResourceOptions,
    launch,
)
from cuda.core.typing import WorkqueueSharingScopeType
from support import call, compile_kernel, current_context, driver, read, run_script

# Each block stays long enough for the others to spread over every SM that is allowed.
WHERE = """
extern "C" __global__ void where(unsigned* out) {
    for (long long start = clock64(); clock64() - start < 100000;) {}
    asm volatile("mov.u32 %0, %%smid;" : "=r"(out[blockIdx.x]));
}
"""
OLD_DRIVER = """
import pytest
from cuda.core import CUDAError, CUDAVersionError, Device
device = Device()
sm = device.resources.sm

def sizes(**options):
    groups, remainder = sm.split(options)
    return [device.create_context({"resources": [part]}).resources.sm.sm_count for part in (*groups, remainder)]
"""


@pytest.fixture
def structured():
    if call(driver.cuDriverGetVersion) < 13010:
        pytest.skip("needs a driver for CUDA 13.1")


def split(device, dry_run=False, **options):
    return device.resources.sm.split(SMResourceOptions(**options), dry_run=dry_run)


def sms_used(stream, buffer, kernel):
    launch(stream, LaunchConfig(grid=buffer.size // 4, block=1), kernel, buffer)
    return set(np.frombuffer(read(buffer, stream), "u4").tolist())


def test_a_device_has_all_its_multiprocessors(device, stream):
    count = device.properties.multiprocessor_count
    assert device.resources.sm.sm_count == stream.resources.sm.sm_count == count
    sm = device.resources.sm
    assert driver.CUdevResource(sm.handle).sm.smCount == count


@pytest.mark.parametrize("kind", [DeviceResources, SMResource, WorkqueueResource])
def test_resources_are_not_constructed_directly(kind):
    with pytest.raises(RuntimeError):
        kind()


@pytest.mark.parametrize(
    "count", [8, (16, 16), pytest.param((8, 32, 16), marks=pytest.mark.extension)], ids=["one", "equal", "unequal"]
)
def test_groups_and_remainder_add_up(device, count):
    groups, remainder = split(device, count=count)
    assert [group.sm_count for group in groups] == np.atleast_1d(count).tolist()
    assert remainder.sm_count == device.resources.sm.sm_count - np.sum(count)


@pytest.mark.fake
@pytest.mark.parametrize("dry_run", [False, True])
def test_a_count_of_none_takes_what_is_left(device, structured, dry_run):
    groups, remainder = split(device, dry_run, count=(16, None))
    assert [part.sm_count for part in (*groups, remainder)] == [16, 112, 4]


@pytest.mark.extension
def test_backfill_reaches_a_count_that_is_not_aligned(device):
    (group,), _ = split(device, count=10, backfill=True)
    assert device.create_context(ContextOptions([group])).resources.sm.sm_count == 10


def test_a_dry_run_tells_sizes_but_makes_no_context(device):
    (group,), _ = split(device, dry_run=True, count=16)
    assert group.sm_count == 16
    with pytest.raises(ValueError):
        device.create_context(ContextOptions([group]))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"count": ()}, ValueError),
        ({"count": -8}, ValueError),
        ({"count": 8.0}, TypeError),
        ({"count": (8, 8), "coscheduled_sm_count": (2,)}, ValueError),
        ({"count": 8, "backfill": (True,)}, ValueError),
    ],
)
def test_malformed_splits_are_refused(device, options, error):
    with pytest.raises(error):
        split(device, **options)


@pytest.mark.extension
@pytest.mark.parametrize("count", [4096, (64,) * 8])
def test_an_impossible_split_names_what_was_asked_and_what_there_is(device, count):
    from cuda.core import CUDAError

    with pytest.raises(CUDAError, match=f"were asked of {device.resources.sm.sm_count} SMs"):
        split(device, count=count)


def test_a_green_context_and_its_streams_report_their_share(device):
    before = current_context()
    context = device.create_context(ContextOptions(split(device, count=16)[0]))
    stream = context.create_stream()
    assert context.is_green and current_context() == before
    assert stream.context == context
    assert context.resources.sm.sm_count == stream.resources.sm.sm_count == 16


def test_a_context_s_share_can_be_split_again(device):
    context = device.create_context(ContextOptions(split(device, count=32)[0]))
    (group,), remainder = context.resources.sm.split(SMResourceOptions(count=8))
    assert (group.sm_count, remainder.sm_count) == (8, 24)


@pytest.mark.parametrize(("resources", "error"), [([], ValueError), (None, ValueError), ([3], TypeError)])
def test_a_context_needs_resources(device, resources, error):
    with pytest.raises(error):
        device.create_context(ContextOptions(resources))


@pytest.mark.extension
def test_a_group_cannot_be_given_twice(device):
    with pytest.raises(ValueError, match="more than once"):
        device.create_context(ContextOptions(2 * split(device, count=8)[0]))


@pytest.mark.extension
@pytest.mark.multi_gpu
def test_another_device_s_resources_are_refused(device):
    with pytest.raises(ValueError, match="device 0 cannot make a context on device 1"):
        Device(1).create_context(ContextOptions(split(device, count=8)[0]))


@pytest.mark.fake
@pytest.mark.extension
def test_a_stream_keeps_its_closed_context(device, fake):
    context = device.create_context(ContextOptions(split(device, count=8)[0]))
    stream = context.create_stream()
    context.close()
    stream.sync()
    assert fake.ledger()["green context"] == 1
    del stream
    gc.collect()
    assert fake.ledger()["green context"] == 0


@pytest.mark.fake
@pytest.mark.extension
@pytest.mark.parametrize("name", ["cuDevResourceGenerateDesc", "cuGreenCtxCreate", "cuCtxFromGreenCtx"])
def test_a_failed_creation_leaks_nothing(device, fake, name):
    from cuda.core import CUDAError

    fake.fail(name)
    with pytest.raises(CUDAError, match="create_context"):
        device.create_context(ContextOptions(split(device, count=8)[0]))
    assert not fake.ledger()["green context"]


@pytest.mark.fake
def test_a_structured_split_passes_each_group_s_settings(device, structured):
    groups, _ = split(device, count=(12, 10), coscheduled_sm_count=(4, 8), backfill=(False, True))
    assert [(x.sm_count, x.coscheduled_alignment, x.flags) for x in groups] == [(12, 4, 0), (10, 8, 1)]
    with pytest.raises(Exception, match="CUDA_ERROR_INVALID_VALUE"):
        split(device, count=16, coscheduled_sm_count=8, preferred_coscheduled_sm_count=12)


@pytest.mark.fake
@pytest.mark.skipif(driver.CUDA_VERSION < 13010, reason="needs cuda-bindings 13.1")
def test_work_queue_settings_reach_the_context(device, structured):
    queues = device.resources.workqueue
    assert (queues.sharing_scope, queues.device) == (WorkqueueSharingScopeType.DEVICE_CTX, device)
    queues.configure(WorkqueueResourceOptions(sharing_scope="green_ctx_balanced"))
    queues.configure(WorkqueueResourceOptions(concurrency_limit=3))
    context = device.create_context(ContextOptions([*split(device, count=8)[0], queues]))
    kind = driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_WORKQUEUE_CONFIG
    seen = call(driver.cuCtxGetDevResource, context.handle, kind).wqConfig
    assert (int(seen.sharingScope), seen.wqConcurrencyLimit) == (1, 3)
    assert context.resources.workqueue.concurrency_limit == 3


@pytest.mark.parametrize("options", [{"sharing_scope": "mine"}, {"concurrency_limit": 0}])
def test_bad_work_queue_options_are_refused(options):
    with pytest.raises(ValueError):
        WorkqueueResourceOptions(**options)


@pytest.mark.extension
@pytest.mark.parametrize("version", [12080, 13000])
def test_drivers_before_13_1_split_into_pieces_or_name_the_version(version):
    checks = """
assert (sm.min_partition_size, sm.coscheduled_alignment) == (8, 8)
for backfill, alignment in ((False, 8), (True, 2)):
    assert sm.split({"count": 16, "backfill": backfill})[0][0].coscheduled_alignment == alignment
assert sizes(count=(16, 48)) == [16, 48, 68]
assert sizes(count=(8, None)) == [8, 8, 116]
assert sizes(count=10) == [16, 116]
assert sizes(count=(1, 20), backfill=(True, False)) == [8, 24, 100]
assert sizes(count=(6, 10), backfill=True) == sizes(count=(6, 10), coscheduled_sm_count=2) == [6, 10, 116]
for count in (200, (64, 64, 64), (41, 41, 41), (128, None)):
    with pytest.raises(CUDAError, match="were asked of 132 SMs"):
        sizes(count=count)
for options in ({"coscheduled_sm_count": 4}, {"preferred_coscheduled_sm_count": 16}):
    with pytest.raises(CUDAVersionError, match="13.1"):
        sizes(count=(16, 16), **options)
with pytest.raises(CUDAVersionError, match="work queue.*13.1"):
    device.resources.workqueue
"""
    run_script(OLD_DRIVER + checks, driver_version=version)


@pytest.mark.extension
def test_the_oldest_driver_names_the_version_that_a_green_stream_needs():
    checks = """
context = device.create_context({"resources": sm.split({"count": 8})[0]})
with pytest.raises(CUDAVersionError, match="create_stream.*CUDA 12.5"):
    context.create_stream()
"""
    run_script(OLD_DRIVER + checks, driver_version=12040)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "count", [(8, 8), pytest.param((8, 24), marks=pytest.mark.extension)], ids=["equal", "unequal"]
)
def test_kernels_stay_on_their_context_s_multiprocessors(device, stream, count):
    kernel, buffer = compile_kernel(WHERE, "where"), device.allocate(4 * 4096, stream=stream)
    everywhere = sms_used(stream, buffer, kernel)
    contexts = [device.create_context(ContextOptions([group])) for group in split(device, count=count)[0]]
    first, second = (sms_used(context.create_stream(), buffer, kernel) for context in contexts)
    assert len(everywhere) > sum(count)
    assert (len(first), len(second)) == count
    assert not first & second
