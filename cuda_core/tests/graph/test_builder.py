"""Building graphs by capture."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cuda.core import CUDAError, GraphMemoryResource, LaunchConfig, host_launch, launch
from cuda.core.graph import (
    AllocNode,
    ChildGraphNode,
    FreeNode,
    GraphBuilder,
    GraphCompleteOptions,
    GraphDebugPrintOptions,
    KernelNode,
    MemsetNode,
)
from graph.kit import ONE, Callback, kernel, run, zeros
from support import call, compile_kernel, read, run_script
from support.raw import driver

MODES = ["global", "thread_local", "relaxed"]


def assert_works(device, stream):
    buffer = zeros(device, stream)
    buffer.fill(9, stream=stream)
    device.sync()
    assert read(buffer, stream) == b"\x09" * 4


@pytest.mark.parametrize("mode", MODES)
def test_captured_work_runs_at_each_launch_and_not_before(device, stream, mode):
    buffer, log = zeros(device, stream), []
    builder = device.create_graph_builder().begin_building(mode)
    buffer.fill(7, stream=builder)
    builder.callback(Callback(log, "first"))
    host_launch(builder, Callback(log, "second"))
    graph = builder.end_building().complete(GraphCompleteOptions(upload_stream=stream))
    assert (read(buffer, stream), log) == (bytes(4), [])
    run(graph, stream, 3)
    assert (read(buffer, stream), log) == (b"\x07" * 4, ["first", "second"] * 3)


def test_a_builder_goes_through_its_states_once(device):
    builder = device.create_graph_builder()
    for early in (builder.complete, builder.end_building, builder.create_condition, lambda: builder.split(2)):
        with pytest.raises(RuntimeError):
            early()
    with pytest.raises(ValueError, match="mode"):
        builder.begin_building("fast")
    assert not builder.is_building
    assert builder.begin_building().is_building
    for during in (builder.begin_building, builder.complete, lambda: builder.graph_definition):
        with pytest.raises(RuntimeError):
            during()
    definition = builder.end_building().graph_definition
    with pytest.raises(RuntimeError):
        builder.begin_building()
    builder.close()
    builder.close()
    assert builder.is_closed
    assert definition.nodes() == set()
    with pytest.raises(RuntimeError, match="closed"):
        builder.complete()


def test_split_work_is_parallel_until_it_is_joined(device, stream):
    buffers = [zeros(device, stream) for _ in range(3)]
    builder = device.create_graph_builder().begin_building()
    launch(builder, ONE, kernel("nothing"))
    parts = builder.split(3)
    assert [part.is_join_required for part in parts] == [False, True, True]
    for value, (part, buffer) in enumerate(zip(parts, buffers, strict=True), 1):
        buffer.fill(value, stream=part)
    assert GraphBuilder.join(GraphBuilder.join(parts[1], parts[2]), builder) is builder
    assert [part.is_closed for part in parts] == [False, True, True]
    launch(builder, ONE, kernel("nothing"))
    nodes = builder.end_building().graph_definition.nodes()
    assert sorted((len(node.pred), len(node.succ)) for node in nodes) == [(0, 3), (1, 1), (1, 1), (1, 1), (3, 0)]
    run(builder.complete(), stream)
    assert [read(buffer, stream)[0] for buffer in buffers] == [1, 2, 3]


def test_split_and_join_check_their_arguments(device):
    builder = device.create_graph_builder().begin_building()
    with pytest.raises(ValueError, match="2"):
        builder.split(1)
    with pytest.raises(ValueError, match=r"two|2"):
        GraphBuilder.join(builder)
    with pytest.raises(TypeError):
        GraphBuilder.join(builder, 3)
    _, fork = builder.split(2)
    with pytest.raises(RuntimeError, match="join"):
        fork.end_building()
    builder.end_building().complete()


@pytest.mark.extension
def test_a_wild_number_of_branches_is_refused_at_once(device):
    with device.create_graph_builder().begin_building() as builder:
        condition = builder.create_condition()
        for attempt in (builder.split, lambda count: builder.switch(condition, count)):
            for count in (0, 2**31):
                with pytest.raises(ValueError, match=f"to 65536 .*, not {count}"):
                    attempt(count)
        builder.switch(condition, 1)
    assert len(builder.graph_definition.nodes()) == 1


@pytest.mark.extension
def test_builders_of_different_captures_are_not_joined(device):
    first, second = (device.create_graph_builder().begin_building() for _ in range(2))
    with pytest.raises(ValueError, match="same builder"):
        GraphBuilder.join(first, second)
    first.end_building().complete()
    second.end_building().complete()


def test_an_unjoined_split_fails_and_frees_the_stream(device, stream):
    builder = stream.create_graph_builder().begin_building()
    _, fork = builder.split(2)
    launch(fork, ONE, kernel("nothing"))
    with pytest.raises(CUDAError, match="UNJOINED"):
        builder.end_building()
    with pytest.raises(RuntimeError):
        builder.complete()
    assert_works(device, stream)


def test_a_split_can_be_joined_through_its_stream(device):
    builder = device.create_graph_builder().begin_building()
    _, fork = builder.split(2)
    launch(fork, ONE, kernel("nothing"))
    builder.stream.wait(fork.stream)
    launch(builder, ONE, kernel("nothing"))
    assert len(builder.end_building().graph_definition.edges()) == 1


def test_an_embedded_builder_is_copied(device, stream):
    log = []
    child = device.create_graph_builder().begin_building()
    child.callback(Callback(log, "child"))
    parent = device.create_graph_builder().begin_building()
    with pytest.raises(ValueError, match="finished"):
        parent.embed(child)
    parent.callback(Callback(log, "before"))
    parent.embed(child.end_building())
    parent.callback(Callback(log, "after"))
    child.close()
    run(parent.end_building().complete(), stream, 2)
    assert log == ["before", "child", "after"] * 2
    assert sum(isinstance(node, ChildGraphNode) for node in parent.graph_definition.nodes()) == 1


@pytest.mark.parametrize(
    ("method", "value", "expected"),
    [("if_then", 0, 0), ("if_then", 5, 1), ("if_else", 1, 1), ("if_else", 0, 2), ("switch", 2, 3), ("switch", 3, 0)],
)
def test_a_default_value_picks_the_body(device, stream, method, value, expected):
    buffer = zeros(device, stream)
    builder = device.create_graph_builder().begin_building()
    bodies = getattr(builder, method)(builder.create_condition(value), *[3] * (method == "switch"))
    for mark, body in enumerate([bodies] if method == "if_then" else bodies, 1):
        buffer.fill(mark, stream=body.begin_building())
        body.end_building()
    run(builder.end_building().complete(), stream)
    assert read(buffer, stream)[0] == expected


def test_a_body_can_be_built_node_by_node(device, stream):
    buffer = zeros(device, stream)
    builder = device.create_graph_builder().begin_building()
    builder.if_then(builder.create_condition(1)).graph_definition.memset(buffer, 4, 4)
    run(builder.end_building().complete(), stream)
    assert read(buffer, stream) == b"\x04" * 4


def test_captured_nodes_can_be_read_and_updated(device, stream):
    buffer, add = zeros(device, stream, 8), kernel("add")
    builder = device.create_graph_builder().begin_building()
    launch(builder, LaunchConfig(grid=2, block=3), add, buffer, np.int32(0))
    buffer.fill(1, stream=builder)
    nodes = {type(node): node for node in builder.end_building().graph_definition.nodes()}
    assert (nodes[KernelNode].grid, nodes[KernelNode].kernel) == ((2, 1, 1), add)
    nodes[KernelNode].update(config=ONE)
    nodes[MemsetNode].update(value=2, width=3)
    run(builder.complete(), stream)
    assert (nodes[KernelNode].config, read(buffer, stream)) == (ONE, b"\2\2\2" + bytes(5))


def test_a_dot_file_is_written(device, tmp_path):
    builder = device.create_graph_builder().begin_building()
    for _ in range(2):
        launch(builder, ONE, kernel("nothing"))
    builder.end_building().debug_dot_print(str(tmp_path / "é.dot"), GraphDebugPrintOptions(handles=True))
    assert (tmp_path / "é.dot").read_text().count("->") == 1


def test_graph_memory_is_freed_where_its_buffer_is_closed(device, stream):
    resource, result = GraphMemoryResource(device), zeros(device, stream)
    assert resource is GraphMemoryResource(0)
    with pytest.raises(RuntimeError, match="captur"):
        resource.allocate(4, stream=stream)
    builder = device.create_graph_builder().begin_building()
    scratch = resource.allocate(4, stream=builder)
    scratch.fill(3, stream=builder)
    result.copy_from(scratch, stream=builder)
    scratch.close()
    nodes = {type(node): node for node in builder.end_building().graph_definition.nodes()}
    assert (nodes[FreeNode].dptr, nodes[AllocNode].bytesize, len(nodes[FreeNode].succ)) == (nodes[AllocNode].dptr, 4, 0)
    run(builder.complete(), stream, 2)
    assert read(result, stream) == b"\3" * 4
    resource.trim()
    resource.attributes.used_mem_high = 0
    with pytest.raises(AttributeError):
        resource.attributes.reserved_mem_high = 1


@pytest.mark.extension
class TestFailure:
    def test_a_with_block_ends_the_capture_or_closes_the_builder(self, device):
        with device.create_graph_builder() as builder:
            with builder.begin_building():
                launch(builder, ONE, kernel("nothing"))
            assert len(builder.graph_definition.nodes()) == 1
        with pytest.raises(RuntimeError, match=r"closed.*with builder\.begin_building"):
            builder.complete()

    @pytest.mark.parametrize("mode", MODES)
    @pytest.mark.parametrize("where", ["top", "fork", "body", "fork in a body"])
    @pytest.mark.parametrize("how", ["sync", "device sync", "poll", "bad launch", "graph launch"])
    def test_an_exception_abandons_the_capture(self, device, stream, mode, where, how):
        nothing, other = kernel("nothing"), device.create_graph_builder().begin_building().end_building().complete()
        builder = inner = stream.create_graph_builder()
        with pytest.raises((CUDAError, TypeError)), builder.begin_building(mode):
            if "body" in where:
                inner = builder.if_then(builder.create_condition(1)).begin_building(mode)
            if "fork" in where:
                inner = inner.split(2)[1]
            launch(inner, ONE, nothing)
            {
                "sync": inner.stream.sync,
                "device sync": device.sync,
                "poll": lambda: inner.stream.is_done,
                "bad launch": lambda: launch(inner, ONE, nothing, 1),
                "graph launch": lambda: other.launch(inner),
            }[how]()
        with pytest.raises(RuntimeError, match="abandoned"):
            builder.complete()
        assert_works(device, stream)

    @pytest.mark.parametrize("fault", ["exception", "unjoined"])
    def test_a_failed_body_fails_its_parent(self, device, stream, fault):
        builder = stream.create_graph_builder().begin_building()
        body = builder.while_loop(builder.create_condition(0))
        with pytest.raises(KeyError if fault == "exception" else CUDAError), body.begin_building():
            launch(body.split(2)[1], ONE, kernel("nothing"))
            if fault == "exception":
                raise KeyError
        with pytest.raises(CUDAError, match="INVALIDATED"):
            builder.end_building()
        assert_works(device, stream)

    @pytest.mark.parametrize("how", ["close", "drop"])
    def test_a_builder_can_go_while_it_and_its_body_capture(self, device, stream, how):
        builder = stream.create_graph_builder().begin_building()
        body = builder.if_then(builder.create_condition(1)).begin_building()
        launch(body, ONE, kernel("nothing"))
        if how == "close":
            builder.close()
            body.end_building()
        del builder
        assert not body.is_building
        assert_works(device, stream)

    def test_what_a_node_has_reported_goes_with_a_failed_graph(self, device):
        builder = device.create_graph_builder().begin_building()
        launch(builder, ONE, kernel("nothing"))
        body = builder.if_then(builder.create_condition())
        nodes = {type(node).__name__: node for node in builder.end_building().graph_definition.nodes()}
        reads = [lambda: nodes["KernelNode"].grid, lambda: nodes["KernelNode"].kernel, lambda: nodes["IfNode"].then]
        assert all(reading() for reading in reads)
        with pytest.raises(ZeroDivisionError), body.begin_building():
            raise ZeroDivisionError
        for reading in reads:
            with pytest.raises(RuntimeError, match="no longer valid"):
                reading()

    def test_a_graph_is_not_completed_while_a_body_captures(self, device):
        builder = device.create_graph_builder().begin_building()
        body = builder.if_then(builder.create_condition(1)).begin_building()
        with pytest.raises(RuntimeError, match="host callback"):
            body.callback(print)
        launch(body, ONE, kernel("nothing"))
        with pytest.raises(RuntimeError, match="still being built"):
            builder.end_building().complete()
        body.end_building()
        builder.complete()

    def test_a_capture_that_another_library_invalidates_frees_the_stream(self, device, stream):
        builder = stream.create_graph_builder().begin_building()
        body = builder.if_then(builder.create_condition(1)).graph_definition
        assert driver.cuStreamSynchronize(stream.handle)[0] != driver.CUresult.CUDA_SUCCESS
        assert not body.is_valid
        with pytest.raises(CUDAError, match="INVALIDATED"):
            builder.end_building()
        with pytest.raises(RuntimeError, match="no longer valid"):
            body.empty()
        assert_works(device, stream)

    @pytest.mark.parametrize("victims", [["body"], ["builder"], ["body", "builder"]], ids=" and ".join)
    def test_an_invalidation_around_an_open_body_does_not_crash(self, victims):
        result = run_script(f"""
            import contextlib
            from cuda.bindings import driver
            from cuda.core import CUDAError, Device
            stream = Device().create_stream()
            builder = stream.create_graph_builder().begin_building()
            body = builder.if_then(builder.create_condition(1)).begin_building()
            for name in {victims}:
                driver.cuStreamSynchronize(globals()[name].stream.handle)
            for each in (body, builder):
                try:
                    each.end_building()
                except CUDAError as error:
                    print("INVALIDATED" in str(error))
            del body, builder, each
            Device().allocate(4, stream=stream).fill(1, stream=stream)
            stream.sync() if {len(victims)} > 1 else Device().sync()
        """)
        assert result.stdout.split() == ["True", "True"]

    def test_a_strict_capture_ends_only_on_its_thread(self, device):
        builder = device.create_graph_builder().begin_building("thread_local")
        with ThreadPoolExecutor() as pool, pytest.raises(CUDAError, match="WRONG_THREAD"):
            pool.submit(builder.end_building).result()
        builder.end_building().complete()

    def test_a_global_capture_survives_first_uses_and_releases(self, device, stream):
        old = device.create_graph_builder().begin_building()
        launch(old, ONE, kernel("nothing"))
        doomed = [old.end_building().complete(), old, zeros(device, stream), kernel("add"), device.create_stream()]
        run(doomed[0], stream)
        del old
        with device.create_graph_builder().begin_building("global") as builder:
            launch(builder, ONE, compile_kernel('extern "C" __global__ void fresh() {}', "fresh"))
            doomed.clear()
            assert call(driver.cuStreamIsCapturing, builder.stream.handle).name.endswith("ACTIVE")
        run(builder.complete(), stream)

    def test_a_global_capture_survives_the_very_first_allocation_and_the_collector(self):
        result = run_script("""
            import gc, weakref
            from cuda.core import Device, LaunchConfig, Program, launch
            from cuda.core.graph import GraphDefinition
            from support import FakeDriver

            def compiled(name):
                return Program(f'extern "C" __global__ void {name}() {{}}', options={"no_cache": True}).compile()

            gc.disable()
            stream, one = Device().create_stream(), LaunchConfig(grid=1, block=1)
            cycle = [GraphDefinition().launch(one, compiled("old").get_kernel("old")).graph.instantiate()]
            cycle[0].launch(stream)
            stream.sync()
            reference = weakref.ref(cycle[0])
            cycle.append(cycle)
            del cycle
            with Device().create_graph_builder().begin_building("global") as builder:
                Device().allocate(4, stream=stream).close()
                launch(builder, one, compiled("fresh").get_kernel("fresh"))
                print(reference() is None, gc.collect() and reference() is None)
            builder.complete().launch(stream)
            stream.sync()
            print(len(builder.graph_definition.nodes()))
            assert not (FakeDriver.is_loaded() and FakeDriver().take_violations())
        """)
        assert (result.stdout.split(), result.stderr) == (["False", "True", "1"], "")

    def test_an_old_driver_names_what_it_lacks(self):
        source = """
            from cuda.core import CUDAVersionError
            from cuda.core.graph import GraphDefinition
            graph = GraphDefinition()
            node = graph.if_then(graph.create_condition())
            for attempt in (
                lambda: graph.if_else(graph.create_condition()), lambda: graph.switch(graph.create_condition(), 1),
                lambda: graph.id, lambda: node.local_id, lambda: graph.instantiate().id,
                lambda: graph.allocate(8, memory_type="managed"),
            ):
                try:
                    attempt()
                except CUDAVersionError as error:
                    print(str(error).split("CUDA ")[1][:4])
        """
        needs = run_script(source, driver_version=12040).stdout.split()
        assert needs == ["12.8", "12.8", "13.1", "13.1", "13.1", "13.0"]


@pytest.mark.fake
@pytest.mark.extension
@pytest.mark.parametrize(
    "wait",
    [
        lambda stream: stream.sync(),
        lambda stream: stream.device.sync(),
        lambda stream: stream.is_done,
        lambda stream: stream.record().sync(),
        lambda stream: stream.record().is_done,
        lambda stream: stream.device.empty(4, "f4", stream=stream.device.default_stream).to_numpy(stream=stream),
    ],
    ids=["sync", "device sync", "poll", "event sync", "event poll", "to_numpy"],
)
def test_a_wait_inside_a_body_is_refused_before_the_driver_sees_it(stream, fake, wait):
    builder = stream.create_graph_builder()
    with builder.begin_building(), builder.if_then(builder.create_condition(1)).begin_building() as body:
        launch(body, ONE, kernel("nothing"))
        with pytest.raises((CUDAError, RuntimeError), match="captur"):
            wait(body.stream)
        assert call(driver.cuStreamIsCapturing, body.stream.handle).name.endswith("ACTIVE")
    run(builder.complete(), stream)
    assert fake.last_launch.kernel == "nothing"


def test_a_builders_stream_outlives_it(device):
    builder = device.create_graph_builder().begin_building()
    fork = builder.split(2)[1]
    streams = builder.stream, fork.stream
    graph = GraphBuilder.join(builder, fork).end_building().complete()
    builder.close()
    for stream in streams:
        graph.launch(stream)
        stream.sync()
        assert not stream.is_closed
