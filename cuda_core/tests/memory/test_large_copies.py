"""Large copies of pageable memory go through a pinned ring. A test that needs a new ring has its own process."""

import os
import threading
import time

import numpy as np
import pytest

from cuda import core
from cuda.core import CUDAError, host_launch
from support import run_script, spin

pytestmark = pytest.mark.extension

MIB = 1 << 20
needs_threads = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core uses the plain copy")
PRELUDE = """
import os, signal, threading
import numpy as np
from cuda.core import CUDAError, Device
from support import FakeDriver
device = Device()
stream = device.create_stream()
big = np.arange(17 << 20, dtype="u4")
def copy_threads():
    names = [open(f"/proc/self/task/{task}/comm").read() for task in os.listdir("/proc/self/task")]
    return names.count("cuda.core copy\\n")
def round_trip():
    assert (device.to_device(big, stream=stream).to_numpy() == big).all()
"""


def pattern(size):
    """Bytes in which no piece equals another."""
    return (np.arange(size // 4 + 1, dtype="u4") * np.uint32(2654435761)).view("u1")[:size]


@pytest.fixture
def ring(device, stream):
    device.to_device(np.zeros(128 * MIB, "u1"), stream=stream)


def check_round_trip(device, stream, size):
    """Each direction is checked against the driver's own copy through pinned memory, from an unaligned address."""
    data, landed = pattern(size + 3)[3:], np.zeros(size + 2, "u1")
    pinned = core.LegacyPinnedMemoryResource().allocate(size)
    array = device.to_device(data, stream=stream)
    array.exporting_obj.copy_to(pinned, stream=stream, blocking=True)
    assert np.array_equal(np.frombuffer(pinned, "u1"), data)
    array.exporting_obj.copy_to(landed[1:-1], stream=stream)
    assert np.array_equal(landed[1:-1], data) and landed[0] == landed[-1] == 0


@pytest.mark.parametrize("size", [4096, MIB + 1, 8 * MIB - 1, 8 * MIB, 8 * MIB + 1, 32 * MIB, 34 * MIB + 4099])
def test_every_size_gives_the_right_bytes(device, stream, ring, size):
    check_round_trip(device, stream, size)


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize("size", [256 * MIB - 13, 2048 * MIB, 2048 * MIB + 7])
def test_huge_sizes_give_the_right_bytes(device, stream, size):
    check_round_trip(device, stream, size)


def by_buffer(device, stream, data, out, **options):
    buffer = device.allocate(data.nbytes, stream=stream)
    buffer.copy_from(data, stream=stream, **options)
    buffer.copy_to(out, stream=stream, **options)


def by_view(device, stream, data, out, order=1):
    array = device.empty(data.shape[::order], data.dtype, stream=stream)
    array = array if order == 1 else array.T
    array.copy_from(data, stream)
    array.copy_to(out, stream)


def by_copy_batch(device, stream, data, out):
    buffer = device.allocate(data.nbytes, stream=stream)
    core.utils.copy_batch(stream, [data[:1], data[1:]], [buffer[: data[0].nbytes], buffer[data[0].nbytes :]])
    core.utils.copy_batch(stream, [buffer], [out])


def by_texture(device, stream, data, out, shape=(1000, 2500)):
    array = device.create_opaque_array({"shape": shape, "format": "uint32", "num_channels": 1})
    array.copy_from(data, stream=stream)
    linear = device.allocate(data.nbytes, stream=stream)
    array.copy_to(linear, stream=stream)
    assert np.array_equal(linear.copy_to(np.empty_like(data), stream=stream), data)
    array.copy_to(out, stream=stream)


ROUTES = {
    "buffer": by_buffer,
    "options": lambda *arguments: by_buffer(*arguments, options={"src_access_order": "any"}),
    "view": by_view,
    "transposed": lambda device, stream, data, out: by_view(device, stream, data.T, out.T, -1),
    "copy_batch": by_copy_batch,
    "texture": by_texture,
    "thin planes": lambda *arguments: by_texture(*arguments, (100, 25, 1000)),
    "thick planes": lambda *arguments: by_texture(*arguments, (500, 1000, 5)),
}


@pytest.mark.parametrize("route", ROUTES)
def test_every_way_to_copy_gives_the_right_bytes(device, stream, ring, route):
    data = pattern(10_000_000).view("u4").reshape(2500, 1000)
    out = np.zeros_like(data)
    ROUTES[route](device, stream, data, out)
    assert np.array_equal(out, data)


@needs_threads
@pytest.mark.fake
@pytest.mark.parametrize("route", ROUTES)
def test_every_way_to_copy_uses_the_ring(device, stream, ring, fake, route):
    data = np.zeros((2500, 1000), "u4")
    fake.clear_calls()
    ROUTES[route](device, stream, data, np.zeros_like(data))
    assert sum(name in ("cuMemcpyAsync", "cuMemcpy3DAsync") for name in fake.calls()) >= 32


@pytest.mark.parametrize("route", ROUTES)
def test_an_array_that_is_pinned_only_at_its_start_is_refused_by_name(device, stream, route):
    data = np.zeros((2500, 1000), "u4")
    with device.pin(data[:100]), pytest.raises(CUDAError, match="only a part of the host array is pinned"):
        ROUTES[route](device, stream, data, np.zeros_like(data))


def test_rows_that_are_pinned_only_at_their_start_are_refused_by_name(device, stream):
    data = np.zeros((2500, 2000), "u4")
    with device.pin(data[:100]), pytest.raises(CUDAError, match="only a part of the host array is pinned"):
        device.to_device(data[:, :1000], stream=stream)


# The shape that is copied, and that of an array with gaps which holds it.
BOXES = {
    "narrow rows": ((20_001, 512), (20_003, 531)),
    "rows, round the ring": ((9001, 4099), (9002, 4200)),
    "rows that a piece splits": ((30, 300_001), (31, 300_100)),
    "rows wider than a slot": ((3, 3 * MIB + 5), (4, 3 * MIB + 70)),
    "thin planes": ((1001, 7, 1300), (1002, 9, 1400)),
    "thick planes": ((3, 3001, 1001), (4, 3005, 1100)),
}
PACKED_BY_A_KERNEL = pytest.param((90_001, 100), (90_003, 131), marks=pytest.mark.gpu, id="rows that a kernel packs")


@pytest.mark.parametrize("gaps", ["host", "device", "both"])
@pytest.mark.parametrize(
    ("shape", "roomy"), [*(pytest.param(*BOXES[box], id=box) for box in BOXES), PACKED_BY_A_KERNEL]
)
def test_an_array_with_gaps_gets_the_right_bytes_and_keeps_its_gaps(device, stream, ring, shape, roomy, gaps):
    host_shape, device_shape = (shape if gaps == other else roomy for other in ("device", "host"))
    part = tuple(slice(-extent, None) for extent in shape)
    data = pattern(np.prod(host_shape)).reshape(host_shape)
    array, expected = device.zeros(device_shape, "u1", stream=stream), np.zeros(device_shape, "u1")
    array[part].copy_from(data[part], stream)
    expected[part] = data[part]
    assert np.array_equal(array.to_numpy(), expected)
    landed, expected = np.zeros_like(data), np.zeros_like(data)
    array[part].copy_to(landed[part], stream)
    expected[part] = data[part]
    assert np.array_equal(landed, expected)


@needs_threads
@pytest.mark.fake
@pytest.mark.parametrize("direction", ["copy_from", "copy_to"])
@pytest.mark.parametrize("box", BOXES)
def test_an_array_with_gaps_uses_the_ring(device, stream, ring, fake, box, direction):
    shape, roomy = BOXES[box]
    part = tuple(map(slice, shape))
    array = device.empty(roomy, "u1", stream=stream)
    fake.clear_calls()
    getattr(array[part], direction)(np.zeros(roomy, "u1")[part], stream)
    assert sum(name in ("cuMemcpyAsync", "cuMemcpy3DAsync") for name in fake.calls()) >= 16


@pytest.mark.fake
def test_small_and_pinned_copies_are_one_call(device, stream, ring, fake):
    pinned = np.frombuffer(core.LegacyPinnedMemoryResource().allocate(16 * MIB), "u1")
    for array in (np.zeros(8 * MIB - 1, "u1"), pinned):
        fake.clear_calls()
        device.to_device(array, stream=stream)
        assert fake.calls().count("cuMemcpyAsync") == 1


@pytest.mark.parametrize("kind", ["own", "legacy", "per thread"])
def test_a_copy_follows_the_earlier_work_of_its_stream(device, stream, ring, kind):
    stream = {"own": stream, "legacy": core.LEGACY_DEFAULT_STREAM, "per thread": core.PER_THREAD_DEFAULT_STREAM}[kind]
    array, host = device.zeros(16 * MIB, "u1", stream=stream), np.zeros(16 * MIB, "u1")
    spin(stream, 0.05)
    host_launch(stream, lambda: time.sleep(0.02))
    array.fill(9, stream=stream)
    assert (array.to_numpy(stream=stream) == 9).all()
    host_launch(stream, lambda: (time.sleep(0.02), host.fill(4)))
    array.copy_from(host, stream)
    assert (array.to_numpy() == 4).all() or len(os.sched_getaffinity(0)) < 2


def test_threads_can_copy_at_once(device, ring):
    def work(value):
        own, data = device.create_stream(), pattern(12 * MIB) + np.uint8(value)
        right.append(all(np.array_equal(device.to_device(data, stream=own).to_numpy(), data) for _ in range(4)))

    right, threads = [], [threading.Thread(target=work, args=[value]) for value in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert right == [True] * 4


@needs_threads
@pytest.mark.fake
def test_a_copy_that_is_stalled_with_the_ring_holds_up_neither_python_nor_other_copies(device, stream, ring, fake):
    data, array = pattern(9 * MIB), device.empty(9 * MIB, "u1", stream=stream)
    stalled = threading.Thread(target=array.copy_from, args=[data, stream])
    fake.clear_calls()
    fake.delay("cuMemcpyAsync", 1.5)
    stalled.start()
    while "cuMemcpyAsync" not in fake.calls():
        time.sleep(0.001)
    assert np.array_equal(device.to_device(data, stream=device.create_stream()).to_numpy(), data)
    assert stalled.is_alive()
    stalled.join()
    assert np.array_equal(array.to_numpy(), data)


@needs_threads
@pytest.mark.fake
@pytest.mark.parametrize("entry", ["cuEventCreate", "cuMemcpyAsync", "cuEventRecord", "cuEventQuery"])
@pytest.mark.parametrize("is_upload", [True, False])
def test_a_failure_midway_is_raised_and_the_next_copy_is_right(device, stream, ring, fake, entry, is_upload):
    data, array = pattern(9 * MIB), device.empty(9 * MIB, "u1", stream=stream)
    fake.fail(entry, nth=5)
    with pytest.raises(CUDAError, match="UNKNOWN"):
        array.copy_from(data, stream) if is_upload else array.to_numpy(stream=stream)
    check_round_trip(device, stream, 9 * MIB)


@needs_threads
def test_the_ring_is_made_on_first_need_and_its_threads_are_bounded():
    run_script(f"""{PRELUDE}
device.to_device(big[: 4 << 20], stream=stream)
assert copy_threads() == 0
for _ in range(3):
    round_trip()
assert 1 <= copy_threads() <= min(14, len(os.sched_getaffinity(0)) - 1)
""")


def test_a_process_with_one_core_starts_no_threads():
    run_script(
        f"{PRELUDE}\nos.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\nround_trip()\nassert not copy_threads()"
    )


def test_the_plain_copy_is_used_if_pinning_fails():
    script = f"{PRELUDE}\nFakeDriver().fail('cuMemHostRegister', times=9)\nround_trip()\nassert not copy_threads()"
    run_script(script, driver="fake")


@needs_threads
def test_ctrl_c_interrupts_a_copy_and_the_next_is_right():
    script = f"""{PRELUDE}
round_trip()
array, out = device.to_device(big, stream=stream), np.zeros_like(big)
stream.sync()
FakeDriver().delay("cuMemcpyAsync", 0.3)
threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
try:
    array.copy_to(out, stream)
except KeyboardInterrupt:
    print(out[1], out[-1])
round_trip()
"""
    assert run_script(script, driver="fake").stdout.split() == ["1", "0"]


def test_a_fork_and_an_exit_in_the_middle_of_a_copy_are_clean():
    script = f"""{PRELUDE}
import warnings
warnings.simplefilter("ignore", DeprecationWarning)
def forever():
    while True:
        device.to_device(big, stream=stream)
round_trip()
threading.Thread(target=forever, daemon=True).start()
if (child := os.fork()) == 0:
    try:
        device.to_device(big, stream=stream)
    except CUDAError:
        raise SystemExit(7)
assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
"""
    assert run_script(script).stderr == ""


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, float("inf")),
        ("0::/", {"cpu.max": "250000 100000"}, 2.5),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "400000 100000"}, 2),
        ("0::/outside/the/container", {"cpu.max": "300000 100000"}, 3),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 0.5),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, float("inf")),
        ("", {}, float("inf")),
    ],
)
def test_the_cpu_quota_is_read_from_either_kind_of_control_group(tmp_path, groups, files, cores):
    from cuda.core._support.cpus import quota

    for name, text in {"../../../proc/self/cgroup": groups, **files}.items():
        path = (tmp_path / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert quota(str(tmp_path)) == cores
