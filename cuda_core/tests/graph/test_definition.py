"""Building and editing graphs node by node, and updating executables."""

import copy
import ctypes
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cuda.core import (
    HOST_COPY_FN,
    CUDAError,
    LaunchConfig,
    LegacyPinnedMemoryResource,
    Program,
    launch,
    pack_host_copy_args,
)
from cuda.core.graph import GraphDefinition, IfElseNode, SwitchNode
from graph.kit import HOST_FUNCTION, ONE, Callback, kernel, run, zeros
from support import read, run_script, write
from support.build import include_folder
from support.raw import driver

pytestmark = pytest.mark.usefixtures("device")


def test_each_kind_of_node_reports_what_it_was_given(device, stream):
    source, target, event, add = (
        zeros(device, stream, 64),
        zeros(device, stream, 64),
        device.create_event(),
        kernel("add"),
    )
    graph, config = GraphDefinition(), LaunchConfig(grid=(2, 3), block=4, shmem_size=16)
    launch = graph.launch(config, add, source, np.int32(0))
    fill = launch.memset(source, np.uint16(0x0102), 3, 2, 16)
    copy = fill.memcpy(target, source, 32)
    record = copy.record(event)
    wait = record.wait(event)
    call = wait.callback(callback := Callback())
    assert (launch.grid, launch.block, launch.shmem_size) == ((2, 3, 1), (4, 1, 1), 16)
    assert (launch.kernel, launch.config, launch.graph) == (add, config, graph)
    assert (fill.dptr, fill.value, fill.element_size) == (int(source.handle), 0x0102, 2)
    assert (fill.width, fill.height, fill.pitch) == (3, 2, 16)
    assert (copy.dst, copy.src, copy.size) == (int(target.handle), int(source.handle), 32)
    assert (record.event, wait.event, call.callback) == (event, event, callback)
    assert copy.type == driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_MEMCPY
    assert repr(copy) == f"<MemcpyNode handle={int(copy.handle):#x} dst={copy.dst:#x}(D) src={copy.src:#x}(D) size=32>"
    assert graph.edges() == {(launch, fill), (fill, copy), (copy, record), (record, wait), (wait, call)}
    assert next(iter(launch.succ)) is fill
    run(graph.instantiate(), stream)
    assert (read(target, stream)[:32], len(callback.log)) == ((b"\2\1" * 3 + bytes(10)) * 2, 1)


def test_an_allocation_is_usable_between_its_nodes(device, stream):
    result, graph = LegacyPinnedMemoryResource().allocate(8), GraphDefinition()
    block = graph.allocate(8)
    free = block.memset(block.dptr, 5, 8).memcpy(result, block.dptr, 8).deallocate(block.dptr)
    assert (block.bytesize, block.device_id, block.memory_type, block.peer_access) == (8, 0, "device", ())
    assert free.dptr == block.dptr
    run(graph.instantiate(), stream, 2)
    assert ctypes.string_at(int(result.handle), 8) == b"\5" * 8
    with pytest.raises(ValueError, match="GraphMemoryType"):
        graph.allocate(8, memory_type="disk")


def test_conditional_nodes_hold_their_bodies(device, stream):
    buffer, graph = zeros(device, stream), GraphDefinition()
    condition = graph.create_condition(0)
    outer = graph.if_else(condition)
    outer.then.memset(buffer, 1, 4)
    inner = outer.else_.switch(outer.else_.create_condition(1), 2)
    for mark, branch in enumerate(inner.branches, 2):
        branch.memset(buffer, mark, 4)
    assert (type(outer), outer.cond_type, outer.condition) == (IfElseNode, "if", condition)
    assert (type(inner), inner.cond_type, outer.else_.nodes()) == (SwitchNode, "switch", {inner})
    run(graph.instantiate(), stream)
    assert read(buffer, stream) == b"\3" * 4


def test_one_node_may_be_assigned_as_the_neighbours():
    graph = GraphDefinition()
    first, middle, last = graph.empty(), graph.empty(), graph.empty()
    middle.pred, middle.succ = first, last
    assert graph.edges() == {(first, middle), (middle, last)}


def test_edges_behave_as_sets():
    @given(st.lists(st.tuples(st.sampled_from(["add", "discard", "assign"]), st.integers(0, 4), st.integers(0, 4))))
    def check(steps):
        graph, expected = GraphDefinition(), set()
        nodes = [graph.empty() for _ in range(5)]
        for action, i, j in (step for step in steps if step[1] != step[2]):
            edge = (nodes[i], nodes[j])
            if action == "assign":
                nodes[j].pred = [nodes[i]]
                expected = {other for other in expected if other[1] is not nodes[j]} | {edge}
            else:
                getattr(nodes[i].succ, action)(nodes[j])
                getattr(expected, action)(edge)
            assert (nodes[i] in nodes[j].pred) == (edge in expected)
        assert graph.edges() == expected
        assert {(other, node) for node in nodes for other in node.pred} == expected

    check()


@pytest.mark.parametrize("count", [0, 7, 8, 9, 40])
def test_every_edge_of_a_busy_node_is_found(count):
    graph = GraphDefinition()
    first, last = graph.empty(), graph.empty()
    between = [first.join() for _ in range(count)]
    last.pred = between
    assert set(first.succ) == set(last.pred) == set(between)
    for left, node in reversed(list(enumerate(between))):
        assert last in node.succ
        node.succ.discard(last)
        assert (last in node.succ, len(last.pred)) == (False, left)


@pytest.mark.extension
def test_an_event_node_follows_its_updates_and_gives_copies_of_its_event(device):
    first, second = device.create_event(), device.create_event()
    node = GraphDefinition().record(first)
    node.event.close()
    assert node.event == first
    node.update(second)
    assert node.event == second
    with pytest.raises(AttributeError, match="update method"):
        node.event = first
    node.destroy()
    with pytest.raises(RuntimeError, match="destroyed"):
        _ = node.event


def test_a_bad_edge_changes_nothing():
    graph = GraphDefinition()
    first = graph.empty()
    second = first.join()
    with pytest.raises(ValueError, match=r"[Gg]raph"):
        first.succ.add(GraphDefinition().empty())
    with pytest.raises(TypeError):
        first.succ.add(3)
    first.succ.discard(3)
    assert graph.edges() == {(first, second)}


def test_a_cycle_is_refused_until_it_is_broken(stream):
    graph = GraphDefinition()
    first = graph.callback(callback := Callback())
    last = first.join()
    last.succ.add(first)
    with pytest.raises(RuntimeError, match="cycle"):
        graph.instantiate()
    last.succ.clear()
    run(graph.instantiate(), stream)
    assert len(callback.log) == 1


def test_a_destroyed_node_is_gone_with_its_bodies():
    graph = GraphDefinition()
    launch = graph.launch(ONE, kernel("nothing"))
    branch = launch.if_then(graph.create_condition())
    body = branch.then
    inner, last = body.empty(), branch.join()
    for node in (launch, branch, launch):
        node.destroy()
    assert (graph.nodes(), graph.edges()) == ({last}, set())
    assert [each.is_valid for each in (launch, branch, body, inner, graph)] == [False] * 4 + [True]
    assert (launch.handle, launch.type, launch.grid, set(launch.succ)) == (None, None, (1, 1, 1), set())
    for use in (launch.join, body.nodes, inner.join, lambda: last.pred.add(launch), lambda: launch.update(config=ONE)):
        with pytest.raises(RuntimeError):
            use()


def test_a_child_is_a_copy_that_can_be_replaced(device, stream):
    log, child, graph, event = [], GraphDefinition(), GraphDefinition(), device.create_event()
    child.record(event).callback(old := Callback(log, "old"))
    node = graph.embed(child)
    child.callback(Callback(log, "added later"))
    copy = node.child_graph
    ((record, call),) = copy.edges()
    assert (record.event, call.callback) == (event, old)
    before = graph.instantiate()
    replacement = GraphDefinition()
    replacement.callback(Callback(log, "new"))
    node.update(replacement)
    assert (copy.is_valid, call.is_valid, len(node.child_graph.nodes())) == (False, False, 1)
    run(before, stream)
    run(graph.instantiate(), stream)
    assert log == ["old", "new"]


def test_node_updates_reach_an_executable_only_through_update(device, stream):
    a, b, c = (zeros(device, stream) for _ in range(3))
    graph, log = GraphDefinition(), []
    fill = graph.memset(a, 1, 4)
    copy = fill.memcpy(b, a, 4)
    call = copy.callback(Callback(log, "old"))
    executable = graph.instantiate()
    fill.update(value=2)
    copy.update(dst=c)
    call.update(Callback(log, "new"))
    run(executable, stream)
    executable.update(graph)
    run(executable, stream)
    assert (read(b, stream), read(c, stream), log) == (b"\1" * 4, b"\2" * 4, ["old", "new"])


def test_an_update_with_another_topology_leaves_the_graph_working(stream):
    log, graph, other = [], GraphDefinition(), GraphDefinition()
    graph.callback(Callback(log, "old"))
    other.callback(Callback(log, "new")).join()
    executable = graph.instantiate()
    del graph
    with pytest.raises(CUDAError, match="TOPOLOGY_CHANGED"):
        executable.update(other)
    with pytest.raises(TypeError):
        executable.update(3)
    run(executable, stream)
    assert log == ["old"]


def test_an_executable_node_changes_without_its_definition(device, stream):
    a, b, c = (zeros(device, stream) for _ in range(3))
    graph, log, children = GraphDefinition(), [], [GraphDefinition(), GraphDefinition()]
    for index, child in enumerate(children):
        child.callback(Callback(log, f"child {index}"))
    fill = graph.memset(a, 1, 4)
    copy = fill.memcpy(b, a, 4)
    embed = copy.embed(children[0])
    record = embed.record(device.create_event())
    wait = record.wait(record.event)
    call = wait.callback(Callback(log, "old"))
    executable, event = graph.instantiate(), device.create_event()
    executable[fill].update(dst=a, value=2, width=4)
    executable[copy].update(dst=c, src=a, size=4)
    executable[embed].update(children[1])
    executable[record].update(event)
    executable[wait].update(event)
    executable[call].update(Callback(log, "new"))
    del children, child, event
    run(executable, stream)
    assert (read(b, stream), read(c, stream), log, fill.value) == (bytes(4), b"\2" * 4, ["child 1", "new"], 1)
    write(a, b"1234", stream)
    executable[fill].disable()
    assert (executable[fill].is_enabled, executable[copy].is_enabled) == (False, True)
    run(executable, stream)
    assert read(c, stream) == b"1234"
    with pytest.raises(TypeError):
        executable[graph.empty()]
    executable.close()
    with pytest.raises(RuntimeError, match="closed"):
        executable[fill]


def test_a_captured_copy_can_be_updated_in_its_executable(device, stream):
    a, b, c = (zeros(device, stream) for _ in range(3))
    write(a, b"1234", stream)
    builder = device.create_graph_builder().begin_building()
    b.copy_from(a, stream=builder)
    executable = builder.end_building().complete()
    (copy,) = builder.graph_definition.nodes()
    executable[copy].update(dst=c, src=a, size=4)
    run(executable, stream)
    assert (read(b, stream), read(c, stream)) == (bytes(4), b"1234")


def test_an_owner_goes_only_with_a_raw_address(device, stream):
    buffer, graph = zeros(device, stream), GraphDefinition()
    with pytest.raises(ValueError, match="dst_owner"):
        graph.memset(buffer, 0, 4, dst_owner=buffer)
    with pytest.raises(ValueError, match="src_owner"):
        graph.memcpy(int(buffer.handle), buffer, 4, src_owner=buffer)
    with pytest.raises(OverflowError):
        graph.memset(buffer, 256, 4)
    assert graph.nodes() == set()


@pytest.mark.extension
def test_nodes_are_checked_as_launches_are(device, stream):
    buffer, graph, add = zeros(device, stream), GraphDefinition(), kernel("add")
    with pytest.raises(TypeError, match="2 arguments"):
        graph.launch(ONE, add, buffer)
    with pytest.raises(CUDAError, match="2048"):
        graph.launch(LaunchConfig(grid=1, block=2048), add, buffer, 1)
    with pytest.raises(ValueError, match="only 4"):
        graph.memset(buffer, 0, 5)
    with pytest.raises(ValueError, match="another graph"):
        graph.if_then(GraphDefinition().create_condition())
    assert graph.nodes() == set()
    with pytest.raises(ValueError, match="only 4"):
        graph.memcpy(buffer[:2], zeros(device, stream), 2).update(dst=zeros(device, stream, 8), size=8)
    with pytest.raises(ValueError, match="args"):
        graph.launch(ONE, add, buffer, 1).update(kernel=kernel("nothing"))


@pytest.mark.fake
@pytest.mark.extension
@pytest.mark.parametrize(
    ("fields", "name", "value"),
    [({"cluster": 2}, "CLUSTER_DIMENSION", 2), ({"is_cooperative": True}, "COOPERATIVE", 1)],
)
def test_a_nodes_cluster_or_cooperation_reaches_the_launch(stream, fake, fields, name, value):
    run(
        GraphDefinition().launch(LaunchConfig(grid=3, block=1, **fields), kernel("nothing")).graph.instantiate(), stream
    )
    assert fake.last_launch.grid == (3 * value, 1, 1)
    assert struct.unpack_from("i", fake.last_launch.attributes[name]) == (value,)


@pytest.mark.fake
@pytest.mark.extension
def test_a_kernel_update_keeps_what_is_not_given(device, stream, fake):
    buffer, graph = zeros(device, stream), GraphDefinition()
    node = graph.launch(LaunchConfig(grid=2, cluster=2, block=1), kernel("add"), buffer, 7)
    node.update(args=(buffer, 8))
    assert (node.grid, node.config.cluster) == ((4, 1, 1), (2, 1, 1))
    node.update(config=LaunchConfig(grid=3, block=1, is_cooperative=True))
    assert (node.grid, node.config.cluster, node.config.is_cooperative) == ((3, 1, 1), None, True)
    executable = graph.instantiate()
    run(executable, stream)
    assert list(fake.last_launch.arguments) == [struct.pack("P", buffer.handle), struct.pack("i", 8)]
    with pytest.raises(NotImplementedError, match="is_cooperative=True"):
        executable[node].update(config=ONE, kernel=kernel("nothing"), args=())


@pytest.mark.fake
@pytest.mark.extension
@pytest.mark.keeps("library", "kernel")
@pytest.mark.parametrize("is_captured", [False, True])
def test_a_new_config_keeps_arguments_of_every_known_type(device, stream, fake, is_captured):
    source = "struct Pair { int a, b; }; __global__ void mixed(float* x, float y, bool z, Pair p, double w) {}"
    work = ONE, Program(source).compile().get_kernel("mixed"), zeros(device, stream), 2.5, True, b"12345678", 1
    with device.create_graph_builder().begin_building() as builder:
        launch(builder, *work)
    (node,) = builder.graph_definition.nodes() if is_captured else [GraphDefinition().launch(*work)]
    node.update(config=LaunchConfig(grid=2, block=1))
    run(node.graph.instantiate(), stream)
    assert fake.last_launch.grid == (2, 1, 1)
    assert b"".join(fake.last_launch.arguments) == struct.pack("=Qf?8sd", work[2].handle, *work[3:])


@pytest.mark.fake
@pytest.mark.extension
def test_ids_tell_things_apart():
    graph = GraphDefinition()
    first, second = graph.empty(), graph.empty()
    assert first.local_id != second.local_id
    assert first.tools_id != second.tools_id
    assert graph.id != GraphDefinition().id
    assert graph.instantiate().id != graph.instantiate().id


def test_a_c_callback_gets_a_copy_of_its_data(stream):
    seen, data, graph = [], bytearray(b"abcd"), GraphDefinition()
    node = graph.callback(HOST_FUNCTION(lambda address: seen.append(ctypes.string_at(address, 4))), user_data=data)
    data[:] = b"wxyz"
    run(graph.instantiate(), stream, 2)
    assert (seen, node.callback) == ([b"abcd"] * 2, None)


def test_the_host_copy_runs_at_each_launch(stream):
    source, target, graph = np.arange(4), np.zeros(4, int), GraphDefinition()
    record = pack_host_copy_args(target, source, 24)
    assert struct.unpack("@PPN", record) == (target.ctypes.data, source.ctypes.data, 24)
    graph.callback(HOST_COPY_FN, user_data=record)
    source += 1
    run(graph.instantiate(), stream)
    assert target.tolist() == [1, 2, 3, 0]
    for data in (None, b"short"):
        with pytest.raises(ValueError, match=r"record|user_data"):
            graph.callback(HOST_COPY_FN, user_data=data)


@pytest.mark.parametrize(
    ("dst", "src", "size", "error"),
    [
        (True, 64, 1, TypeError),
        (np.int64(4096), 64, 1, TypeError),
        (ctypes.c_void_p(4096), 64, 1, TypeError),
        ("text", 64, 1, TypeError),
        (b"read-only", 64, 1, BufferError),
        (bytearray(2), 64, 3, ValueError),
        (0, 64, 1, ValueError),
        (60, 64, 5, ValueError),
        (-1, 64, 1, OverflowError),
        (32, 64, -1, OverflowError),
    ],
)
def test_a_bad_host_copy_is_refused(dst, src, size, error):
    with pytest.raises(error):
        pack_host_copy_args(dst, src, size)


def test_an_executable_outlives_the_nodes_that_it_was_made_from(stream):
    node = GraphDefinition().callback(callback := Callback())
    graph = node.graph.instantiate()
    node.destroy()
    with pytest.raises(RuntimeError):
        graph[node]
    run(graph, stream)
    assert len(callback.log) == 1


@pytest.mark.fake
@pytest.mark.parametrize("memory_type", ["device", "host", "managed"])
def test_an_allocations_place_and_peers_reach_the_driver(memory_type):
    block = GraphDefinition().allocate(8, device=1, memory_type=memory_type, peer_access=[0])
    assert (block.memory_type, block.peer_access) == (memory_type, (0,))
    assert block.device_id == (0 if memory_type == "host" else 1)


@pytest.mark.extension
@pytest.mark.parametrize(("version", "expected"), [(13000, "ConditionalNode 0"), (13020, "WhileNode 1")])
@pytest.mark.bindings13
def test_another_librarys_conditional_is_read_where_the_driver_can(version, expected):
    if version >= 13020 and "cuGraphNodeGetParams" not in (include_folder() / "cuda.h").read_text():
        pytest.skip("the fake driver needs the cuda.h of 13.2")
    source = """
        from cuda.core import Device
        from cuda.core.graph import GraphDefinition
        from support import call, driver
        Device().set_current()
        graph, params = GraphDefinition(), driver.CUgraphNodeParams()
        params.type = driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        params.conditional.type = driver.CUgraphConditionalNodeType.CU_GRAPH_COND_TYPE_WHILE
        params.conditional.handle, params.conditional.size = graph.create_condition().handle, 1
        call(driver.cuGraphAddNode, graph.handle, None, None, 0, params)
        (node,) = graph.nodes()
        print(type(node).__name__, len(node.branches))
    """
    assert run_script(source, driver_version=version).stdout.strip() == expected


def test_a_copy_of_a_nodes_edges_is_live():
    first = GraphDefinition().empty()
    copied = copy.copy(first.succ)
    assert {first.join()} == set(copied)
