"""A graph keeps what it uses for as long as it can run, and no longer."""

import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from cuda.core import CUDAError, CUDAWarning, host_launch, launch
from cuda.core.graph import GraphDefinition
from graph.kit import ONE, Callback, is_released, kernel, owned, run, stays, zeros
from support import busy, call, run_script
from support.raw import driver

pytestmark = [pytest.mark.extension, pytest.mark.usefixtures("device")]


def captured(device, work):
    with device.create_graph_builder().begin_building() as builder:
        work(builder)
    return builder


def explicit(work):
    work(graph := GraphDefinition())
    return graph


def in_captured_body(builder, buffer):
    with builder.if_then(builder.create_condition(1)).begin_building() as body:
        launch(body, ONE, kernel("add"), buffer, 1)


WAYS = {
    "captured launch": lambda device, buffer: captured(device, lambda b: launch(b, ONE, kernel("add"), buffer, 1)),
    "captured fill": lambda device, buffer: captured(device, lambda b: buffer.fill(1, stream=b)),
    "captured body": lambda device, buffer: captured(device, lambda b: in_captured_body(b, buffer)),
    "captured child": lambda device, buffer: captured(device, lambda b: b.embed(WAYS["memset"](device, buffer))),
    "launch": lambda _, buffer: explicit(lambda g: g.launch(ONE, kernel("add"), buffer, 1)),
    "memset": lambda _, buffer: explicit(lambda g: g.memset(buffer, 1, 4)),
    "owner": lambda _, buffer: explicit(lambda g: g.memset(buffer.handle, 1, 4, dst_owner=buffer)),
    "memcpy": lambda _, buffer: explicit(lambda g: g.memcpy(buffer[:4], buffer[4:], 4)),
    "body": lambda _, buffer: explicit(lambda g: g.if_then(g.create_condition(1)).then.memset(buffer, 1, 4)),
    "child": lambda device, buffer: explicit(lambda g: g.embed(WAYS["captured fill"](device, buffer))),
}


def source_with_input(way, device, stream):
    buffer, owner = owned(zeros(device, stream, 8))
    with buffer:
        return WAYS[way](device, buffer), weakref.ref(owner)


def executable(source):
    return source.instantiate() if isinstance(source, GraphDefinition) else source.complete()


@pytest.mark.parametrize("way", WAYS)
def test_an_input_lives_until_the_graph_is_closed(device, stream, way):
    source, reference = source_with_input(way, device, stream)
    graph = executable(source)
    del source
    run(graph, stream)
    assert stays(reference)
    graph.close()
    assert is_released(reference)


@pytest.mark.parametrize("way", ["captured launch", "launch", "child"])
@pytest.mark.parametrize("how", ["close", "update"])
@pytest.mark.parametrize("is_first_stream", [True, False])
def test_an_input_outlasts_a_queued_launch(device, stream, way, how, is_first_stream):
    source, old = source_with_input(way, device, stream)
    graph = executable(source)
    source, new = source_with_input(way, device, stream)
    run(graph, stream if is_first_stream else device.create_stream())
    with busy(stream):
        graph.launch(stream)
        graph.close() if how == "close" else graph.update(source)
        assert stays(old)
    stream.sync()
    del source
    if how == "update":
        run(graph, stream)
        assert stays(new)
    assert is_released(old)


@pytest.mark.fake
@pytest.mark.parametrize("is_captured", [False, True])
def test_a_kernel_and_an_event_live_until_the_graph_is_closed(device, stream, fake, is_captured):
    nothing, event = kernel("nothing"), device.create_event()
    if is_captured:
        source, handles = captured(device, lambda builder, work=nothing: launch(builder, ONE, work)), [nothing.handle]
    else:
        source, handles = GraphDefinition().launch(ONE, nothing).record(event).graph, [nothing.handle, event.handle]
    graph = executable(source)
    event.close()
    del source, nothing
    fake.settle()
    run(graph, stream)
    assert all(map(fake.is_live, handles))
    graph.close()
    fake.settle()
    assert not any(map(fake.is_live, handles))


def test_replaced_callbacks_outlast_queued_launches_only(stream):
    log, definition = [], GraphDefinition()
    callbacks = [Callback(log, name) for name in "abcde"]
    references = [weakref.ref(callback) for callback in callbacks]
    first = definition.callback(callbacks[0])
    second = first.join().callback(callbacks[1])
    graph = definition.instantiate()
    for node in (first, second):
        node.update(print)
    with busy(stream):
        graph.launch(stream)
        graph[first].update(callbacks[2])
        graph[second].update(callbacks[3])
        del callbacks[:4]
        assert stays(references[0])
        assert stays(references[1])
    stream.sync()
    assert all(map(is_released, references[:2]))
    graph[first].update(callbacks.pop())
    assert is_released(references[2])
    run(graph, stream)
    assert log == ["a", "b", "e", "d"]


@pytest.mark.fake
@pytest.mark.parametrize("kind", ["launch", "memset", "memcpy", "embed"])
def test_an_export_waits_for_a_graph_whose_node_was_given_the_buffer(device, stream, fake, kind):
    old, new, other, add = *(zeros(device, stream) for _ in range(3)), kernel("add")
    arguments = {
        "launch": lambda buffer: {"config": ONE, "kernel": add, "args": (buffer, 1)},
        "memset": lambda buffer: {"dst": buffer, "value": 1, "width": 4},
        "memcpy": lambda buffer: {"dst": other, "src": buffer, "size": 4},
        "embed": lambda buffer: {"child": WAYS["memset"](device, buffer)},
    }[kind]
    definition, runner, consumer = GraphDefinition(), device.create_stream(), device.create_stream()
    node = definition.launch(ONE, add, old, 1) if kind == "launch" else getattr(definition, kind)(**arguments(old))
    graph = definition.instantiate()
    for buffer, must_wait in [(old, False), (new, True)]:
        graph[node].update(**arguments(buffer))
        with fake.held(runner):
            graph.launch(runner)
            new.__dlpack__(stream=int(consumer.handle))
            assert consumer.record().is_done != must_wait
        device.sync()


@pytest.mark.fake
def test_an_executable_keeps_the_event_of_an_update(device, fake):
    node, event = GraphDefinition().record(device.create_event()), device.create_event()
    graph, handle = node.graph.instantiate(), event.handle
    graph[node].update(event)
    event.close()
    fake.settle()
    assert fake.is_live(handle)
    graph.close()
    fake.settle()
    assert not fake.is_live(handle)


def test_a_definition_lets_go_of_an_updated_or_destroyed_node(device, stream):
    (a, first), (b, second) = (owned(zeros(device, stream)) for _ in range(2))
    first, second = weakref.ref(first), weakref.ref(second)
    node = GraphDefinition().memcpy(a, b, 4)
    del a, b
    node.update(dst=zeros(device, stream))
    assert is_released(first)
    assert stays(second)
    node.destroy()
    assert is_released(second)


def test_an_executable_made_from_the_raw_handle_keeps_the_inputs(stream):
    log, definition = [], GraphDefinition()
    reference = weakref.ref(definition.callback(Callback(log)).callback)
    raw = call(driver.cuGraphInstantiateWithParams, definition.handle, driver.CUDA_GRAPH_INSTANTIATE_PARAMS())
    del definition
    assert stays(reference)
    call(driver.cuGraphLaunch, raw, stream.handle)
    stream.sync()
    call(driver.cuGraphExecDestroy, raw)
    assert is_released(reference)
    assert len(log) == 1


@pytest.mark.driver(12050)
def test_an_input_outlasts_a_launch_through_the_raw_handle(device, stream):
    source, reference = source_with_input("memset", device, stream)
    graph = executable(source)
    run(graph, stream)
    with busy(stream):
        call(driver.cuGraphLaunch, graph.handle, stream.handle)
        del source, graph
        assert stays(reference)
    device.sync()
    device.sync()
    assert is_released(reference)


@pytest.mark.fake
@pytest.mark.parametrize("way", WAYS)
def test_no_user_object_slows_the_launches(device, stream, fake, way):
    run(executable(source_with_input(way, device, stream)[0]), stream)
    assert "cuGraphLaunch" in fake.calls()
    assert "cuUserObjectCreate" not in fake.calls()


def test_a_capture_of_another_library_keeps_our_inputs(device, stream):
    buffer, owner = owned(zeros(device, stream))
    reference = weakref.ref(owner)
    call(driver.cuStreamBeginCapture, stream.handle, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
    launch(stream, ONE, kernel("add"), buffer, 1)
    raw = call(driver.cuStreamEndCapture, stream.handle)
    del buffer, owner
    assert stays(reference)
    call(driver.cuGraphDestroy, raw)
    assert is_released(reference)


def test_a_failing_callback_is_reported_and_the_graph_goes_on(device, stream, monkeypatch):
    errors, definition = [], GraphDefinition()
    monkeypatch.setattr(sys, "unraisablehook", lambda report: errors.append(report.exc_type))
    definition.callback(lambda: 1 / 0).join().callback(device.sync).join().callback(last := Callback())
    run(definition.instantiate(), stream)
    assert (errors, len(last.log)) == ([ZeroDivisionError, CUDAError], 1)


def test_a_callback_can_drop_the_last_reference_to_a_graph(stream):
    definition, holder = GraphDefinition(), []
    definition.callback(holder.clear)
    reference = weakref.ref(definition.callback(Callback()).callback)
    holder.append(definition.instantiate())
    del definition
    with busy(stream):
        holder[0].launch(stream)
    stream.sync()
    stream.sync()
    assert is_released(reference)


def test_closing_and_destroying_race_safely_with_other_threads(device, stream):
    buffer, outcomes = zeros(device, stream), []

    def use(graph, node, started):
        try:
            while True:
                graph.launch(stream)
                node.update(value=node.width)
                started.set()
        except RuntimeError as error:
            outcomes.append(error.args[0])
            started.set()

    for attempt in range(20):
        node, started = GraphDefinition().memset(buffer, 1, 4), threading.Event()
        graph = node.graph.instantiate()
        thread = threading.Thread(target=use, args=(graph, node, started))
        thread.start()
        started.wait()
        graph.close() if attempt % 2 else node.destroy()
        thread.join()
    stream.sync()
    assert ["closed" in outcome for outcome in outcomes] == [False, True] * 10


def test_closing_a_builder_that_another_thread_launches_into_raises_there(device):
    def use(builder, started):
        with pytest.raises(RuntimeError, match="closed"):
            while True:
                launch(builder, ONE, nothing)
                started.set()

    nothing = kernel("nothing")
    with ThreadPoolExecutor(1) as pool:
        for _ in range(20):
            builder, started = device.create_graph_builder().begin_building(), threading.Event()
            user = pool.submit(use, builder, started)
            assert started.wait(30)
            builder.close()
            user.result()
    device.sync()


def test_closing_a_builder_under_a_call_that_waits_for_a_graph_raises_there():
    result = run_script("""
        import time
        from concurrent.futures import ThreadPoolExecutor
        from cuda.core import Device
        from cuda.core.graph import GraphDefinition
        builder, child = Device().create_graph_builder().begin_building(), GraphDefinition()
        def no_nodes():  # The graph is locked while the assignment reads this.
            global call
            call = pool.submit(builder.embed, child)
            time.sleep(0.2)
            assert not call.done()
            builder.close()
            yield from ()
        with ThreadPoolExecutor(1) as pool:
            child.empty().pred = no_nodes()
        print(call.exception())
    """)
    assert "closed" in result.stdout


def test_threads_take_turns_with_a_graph():
    graph, inside, most = GraphDefinition(), [], []

    def new_nodes():  # It runs during the turn, and takes it again.
        inside.append(None)
        yield graph.empty()
        most.append(len(inside))
        inside.pop()

    def edit(node):
        for _ in range(100):
            node.pred = new_nodes()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(edit, [graph.empty() for _ in range(4)]))
    assert (most, len(graph.nodes()), len(graph.edges())) == ([1] * 400, 404, 4)


def test_a_signal_interrupts_the_wait_for_a_graph_that_another_thread_is_using():
    result = run_script("""
        import signal, threading
        from cuda.core import Device
        from cuda.core.graph import GraphDefinition
        Device().set_current()
        graph, is_locked, may_finish = GraphDefinition(), threading.Event(), threading.Event()
        def no_nodes():
            is_locked.set()
            may_finish.wait(30)
            yield from ()
        thread = threading.Thread(target=setattr, args=(graph.empty(), "pred", no_nodes()))
        thread.start()
        is_locked.wait(30)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            graph.empty()
        except KeyboardInterrupt:
            print("interrupted", thread.is_alive())
        may_finish.set()
        print(len(graph.nodes()))
    """)
    assert result.stdout.split() == ["interrupted", "True", "1"]


@pytest.mark.fake
@pytest.mark.parametrize("kind", ["Graph", "GraphExec"])
def test_a_graph_that_a_client_destroyed_costs_a_warning(device, fake, kind):
    graph = GraphDefinition() if kind == "Graph" else GraphDefinition().instantiate()
    call(getattr(driver, f"cu{kind}Destroy"), graph.handle)
    with pytest.warns(CUDAWarning, match="Destroying a graph"):
        del graph
    device.sync()
    assert ["stale" in violation for violation in fake.take_violations()] == [True]


def test_a_host_function_can_close_a_builder_but_not_end_its_capture(device, stream):
    builder, seen = device.create_graph_builder().begin_building(), []

    def give_up():
        with pytest.raises(CUDAError, match="callback"):
            builder.end_building()
        seen.append(builder.is_building)
        seen.append(builder.close())

    host_launch(stream, give_up)
    stream.sync()
    assert seen == [True, None]
    device.sync()  # Which would refuse while a capture is open.


def test_a_forked_child_leaves_the_parents_graphs_alone():
    result = run_script("""
        import os, sys, warnings
        from cuda.core import CUDAError, Device
        from cuda.core.graph import GraphDefinition
        warnings.simplefilter("ignore", DeprecationWarning)
        stream = Device().create_stream()
        node = GraphDefinition().callback(lambda: print("ran"))
        graph, builder = node.graph.instantiate(), Device().create_graph_builder().begin_building()
        if os.fork() == 0:
            for use in (lambda: graph.launch(stream), node.join, builder.end_building):
                try:
                    use()
                except CUDAError as error:
                    print("spawn" in str(error))
            builder.close()
            del graph, node, builder
            sys.exit()
        print(os.wait()[1], flush=True)
        builder.end_building().complete()
        graph.launch(stream)
        stream.sync()
    """)
    assert (result.stdout.split(), result.stderr) == (["True"] * 3 + ["0", "ran"], "")


def test_many_graphs_with_callbacks_leave_memory_flat():
    result = run_script("""
        import os
        from cuda.core import Device
        from cuda.core.graph import GraphDefinition

        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")

        def churn(count):
            for index in range(count):
                callback = bytearray(b"x" * 16384).isalpha
                if index % 2:
                    graph = GraphDefinition().callback(callback).graph.instantiate()
                else:
                    with stream.create_graph_builder().begin_building() as builder:
                        builder.callback(callback)
                    graph = builder.complete()
                graph.launch(stream)
                if index % 20 == 19:
                    stream.sync()

        stream = Device().create_stream()
        churn(1000)
        before = resident()
        churn(5000)
        print(resident() - before)
    """)
    assert int(result.stdout) < 8 << 20  # Keeping the callbacks would take 80 MiB.


def test_a_long_chain_is_built_and_dropped_without_recursion():
    result = run_script("""
        from cuda.core.graph import GraphDefinition
        node = GraphDefinition().empty()
        for _ in range(99_999):
            node = node.join()
        print(len(node.graph.nodes()))
        del node
    """)
    assert result.stdout.split() == ["100000"]


def test_kernel_nodes_give_the_garbage_collector_nothing_to_visit(device, stream):
    buffer, add = zeros(device, stream), kernel("add")
    node = GraphDefinition().launch(ONE, add, buffer, 1)
    before = len(gc.get_objects())
    for _ in range(2000):
        node = node.launch(ONE, add, buffer, 1)
    assert len(gc.get_objects()) - before < 100


def test_exit_is_quiet_with_captures_open_and_callbacks_queued():
    result = run_script("""
        from cuda.core import Device
        from cuda.core.graph import GraphDefinition
        stream = Device().create_stream()
        graph = GraphDefinition().callback(list).graph.instantiate()
        for _ in range(100):
            graph.launch(stream)
        builder = Device().create_graph_builder().begin_building()
        body = builder.if_then(builder.create_condition()).begin_building()
    """)
    assert result.stderr == ""
