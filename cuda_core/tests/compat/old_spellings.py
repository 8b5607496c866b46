"""Tests of cuda.core.experimental, which test_interface.py runs in a process of its own."""

import contextlib
import dataclasses
import pickle
import re

import pytest

import cuda.core
from compat.interface import shortfalls
from cuda.core import experimental as old
from cuda.core import graph, utils
from support import compile_kernel, driver, read

pytestmark = pytest.mark.filterwarnings("error")
ONE_THREAD = {"grid": 1, "block": 1}


@contextlib.contextmanager
def advises(new):
    """The block warns once, at this file, and names the new spelling."""
    with pytest.warns(DeprecationWarning, match=f"use .*{re.escape(new)}") as caught:
        yield
    assert [each.filename for each in caught] == [__file__]


def test_every_listed_name_exists_with_its_parameters():
    assert shortfalls("experimental.txt") == []


def test_the_current_interface_still_holds():
    assert shortfalls("current.txt") == []


def test_the_objects_are_the_same():
    for name in set(old.__all__) - {"system", "utils"}:
        assert getattr(old, name) is (getattr(cuda.core, name, None) or getattr(graph, name))
    assert old.utils.StridedMemoryView is utils.StridedMemoryView
    assert not hasattr(old, "StridedMemoryView")


def test_system(device):
    with advises("get_all_devices"):
        assert old.system.devices[0] is device
    with advises("get_all_devices"):
        assert old.system.num_devices == old.system.get_num_devices() == driver.cuDeviceGetCount()[1]
    with advises("get_user_mode_driver_version"):
        major, minor = old.system.driver_version
    assert 1000 * major + 10 * minor == driver.cuDriverGetVersion()[1]
    assert not hasattr(old.system, "gpus")


@pytest.mark.parametrize(
    ("name", "fixed", "before", "now"),
    [
        ("EventOptions", {}, "enable_timing", "timing_enabled"),
        ("EventOptions", {}, "busy_waited_sync", "blocking_sync"),
        ("LaunchConfig", ONE_THREAD, "cooperative_launch", "is_cooperative"),
    ],
)
def test_renamed_options(name, fixed, before, now):
    cls = getattr(old, name)
    with advises(now):
        options = cls(**fixed, **{before: True})
    assert pickle.loads(pickle.dumps(options)) == cls(**fixed, **{now: True}) != cls(**fixed)
    with advises(now):
        assert getattr(options, before) is True
    with advises(now):
        setattr(options, before, False)
    assert options == cls(**fixed)
    with pytest.raises(TypeError, match=f"both {now} and its old name"):
        cls(**fixed, **{before: True, now: True})
    with pytest.raises(TypeError, match="misspelt"):
        cls(**fixed, misspelt=True)


def test_the_classes_are_otherwise_unchanged():
    assert dataclasses.asdict(old.EventOptions(True)).keys() == {"timing_enabled", "blocking_sync", "ipc_enabled"}
    with pytest.raises(TypeError, match="immutable"):
        old.LaunchConfig.grid = None


def test_events(stream):
    with pytest.warns(DeprecationWarning, match="timing_enabled"):
        event = stream.record(options={"enable_timing": True})
    with advises("is_timing_enabled"):
        assert event.is_timing_disabled is False
    with advises("is_blocking_sync"):
        assert event.is_sync_busy_waited is False
    with advises("ipc_descriptor"), pytest.raises(RuntimeError, match="ipc_enabled"):
        event.get_ipc_descriptor()


def test_linker_backend(device):
    code = old.Program("__global__ void k() {}", "c++").compile("ptx")
    with advises("which_backend"):
        assert old.Linker(code).backend == old.Linker.which_backend()


def test_allocating_with_a_positional_or_no_stream(device, stream):
    for source in device, device.memory_resource, old.PinnedMemoryResource():
        for advice, arguments in ("stream=...", (stream,)), ("default_stream", ()), ("stream=...", (None,)):
            with advises(advice):
                buffer = source.allocate(4, *arguments)
            device.sync()
            buffer.fill(7, stream=stream)
            assert read(buffer, stream) == b"\7" * 4
        assert source.allocate(size=4, stream=stream).size == 4
        with pytest.raises(TypeError):
            source.allocate(4, stream, stream=stream)


def test_a_stream_that_is_still_optional_needs_no_warning(device, stream):
    for resource in old.LegacyPinnedMemoryResource(), old.VirtualMemoryResource(device):
        assert resource.allocate(4).size >= 4
        with advises("stream=..."):
            assert resource.allocate(4, stream).size >= 4


def test_a_resource_with_the_old_signatures(device, stream):
    calls = []

    class Resource(old.MemoryResource):
        is_device_accessible = True

        def allocate(self, size, stream=None):
            calls.append(stream)
            return old.Buffer.from_handle(256, size, self)

        def deallocate(self, ptr, size, stream=None):
            calls.append(size)

    previous, device.memory_resource = device.memory_resource, Resource()
    try:
        with advises("stream=..."):
            device.allocate(4, stream).close()
    finally:
        device.memory_resource = previous
    assert calls == [stream, 4]


def test_sharing(device, stream):
    with contextlib.closing(old.DeviceMemoryResource(device, {"ipc_enabled": True, "max_size": 1 << 21})) as pool:
        with advises("allocation_handle"):
            assert int(pool.get_allocation_handle()) == int(pool.allocation_handle)
        buffer = pool.allocate(64, stream=stream)
        with advises("ipc_descriptor"):
            descriptor = buffer.get_ipc_descriptor()
        with advises("stream=..."):
            assert old.Buffer.from_ipc_descriptor(pool, descriptor, stream).size == 64
        stream.sync()


def test_cluster_occupancy(stream):
    occupancy = compile_kernel('extern "C" __global__ void k() {}', "k").occupancy
    config = old.LaunchConfig(grid=2, cluster=2, block=32)
    for method in occupancy.max_active_clusters, occupancy.max_potential_cluster_size:
        with advises("default_stream"):
            assert method(config) == method(config, stream=stream) > 0


def test_conditionals(device):
    kernel = compile_kernel('extern "C" __global__ void k() {}', "k")
    builder = device.create_graph_builder().begin_building()
    for name, advice, extra in [
        ("if_cond", "if_then", {}),
        ("if_else", "condition", {}),
        ("switch", "condition", {"count": 3}),
        ("while_loop", "condition", {}),
    ]:
        with advises("create_condition"):
            handle = builder.create_conditional_handle(default_value=0)
        with advises(advice):
            bodies = getattr(builder, name)(handle=handle, **extra)
        for body in bodies if isinstance(bodies, tuple) else [bodies]:
            old.launch(body.begin_building(), old.LaunchConfig(**ONE_THREAD), kernel)
            body.end_building()
    nodes = builder.end_building().graph_definition.nodes()
    assert {type(node) for node in nodes} == {graph.IfNode, graph.IfElseNode, graph.SwitchNode, graph.WhileNode}


def test_children_and_updates(device, stream):
    buffer = device.allocate(4, stream=stream)

    def filling(value):
        child = device.create_graph_builder().begin_building()
        buffer.fill(value, stream=child)
        parent = device.create_graph_builder().begin_building()
        with advises("embed"):
            parent.add_child(child_graph=child.end_building())
        return parent.end_building()

    executable = filling(1).complete()
    with advises("source"):
        executable.update(builder=filling(2))
    executable.launch(stream)
    assert read(buffer, stream) == b"\2" * 4
