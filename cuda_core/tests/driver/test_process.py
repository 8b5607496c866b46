"""Threads, signals, fork and exit. Each test has a process of its own, because the faults here are crashes."""

import textwrap

import pytest

from support import run_script

pytestmark = pytest.mark.extension

PRELUDE = """
import os, signal, sys, threading, time, warnings
from cuda.core import CUDAError, Device, LaunchConfig, host_launch, launch
from support import FakeDriver, busy, compile_kernel

device = Device()
device.set_current()
stream = device.create_stream()
buffer = device.allocate(256, stream=stream)
kernel = compile_kernel('extern "C" __global__ void touch(char* data) { *data = 1; }', "touch")
config = LaunchConfig(grid=1, block=1)
launch(stream, config, kernel, buffer)
stream.sync()

def violations():
    return FakeDriver().take_violations() if FakeDriver.is_loaded() else []
"""


def output_of(source, **options):
    """What the script printed. It must end with status 0 and nothing on stderr."""
    result = run_script(PRELUDE + textwrap.dedent(source), **options)
    assert result.stderr == ""
    return result.stdout.splitlines()


def test_closing_what_other_threads_are_using_raises_there():
    source = """
        def use(make_use, thing):
            try:
                while True:
                    make_use(thing)
                    started.set()
            except RuntimeError as error:
                assert "closed" in str(error)
                refused.append(1)

        cases = [
            (device.create_stream, lambda s: (launch(s, config, kernel, buffer), s.record(), s.sync())),
            (device.create_event, lambda e: (stream.record(e), stream.wait(e), e.is_done, e.sync())),
            (lambda: device.allocate(64, stream=stream), lambda b: (launch(stream, config, kernel, b), stream.sync())),
            (lambda: device.allocate(1 << 22, stream=stream), lambda b: (b.fill(1, stream=stream), stream.sync())),
        ]
        sys.setswitchinterval(1e-5)
        refused = []
        for make, make_use in cases * 15:
            thing, started = make(), threading.Event()
            threads = [threading.Thread(target=use, args=(make_use, thing)) for _ in range(3)]
            threads += [threading.Thread(target=lambda: started.wait() and thing.close()) for _ in range(2)]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        device.sync()
        print(len(refused), violations())
    """
    assert output_of(source) == ["180 []"]


def test_closing_under_a_blocked_sync_lets_it_finish():
    source = """
        def sync(thing):
            try:
                thing.sync()
            except RuntimeError as error:
                assert "closed" in str(error)
            ended.append(1)

        ended = []
        with busy(stream):
            event = stream.record()
            threads = [threading.Thread(target=sync, args=(thing,)) for thing in (stream, event)]
            for thread in threads:
                thread.start()
            time.sleep(0.2)
            event.close()
            stream.close()
        for thread in threads:
            thread.join()
        print(ended, violations())
    """
    assert output_of(source) == ["[1, 1] []"]


@pytest.mark.driver(12050)
def test_ctrl_c_interrupts_every_wait_and_the_work_goes_on():
    source = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with busy(stream, limit=30):
            event = stream.record()
            for waiter in (stream, event, stream.record(options={"blocking_sync": True}), device):
                try:
                    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
                    waiter.sync()
                except KeyboardInterrupt:
                    print(type(waiter).__name__, event.is_done)
        device.sync()
        print(event.is_done)
    """
    assert output_of(source, timeout=60) == ["Stream False", "Event False", "Event False", "Device False", "True"]


@pytest.mark.parametrize("copy", ["buffer.copy_from(array, stream=stream)", "view.copy_from(array, stream)"])
def test_a_copy_whose_wait_is_interrupted_keeps_its_array_until_it_has_run(copy):
    source = f"""
        import weakref, numpy as np
        from cuda.core import LegacyPinnedMemoryResource
        from cuda.core.utils import StridedMemoryView
        signal.signal(signal.SIGINT, signal.default_int_handler)
        pinned = LegacyPinnedMemoryResource().allocate(256)  # The driver reads this only when the stream gets there.
        view, array = StridedMemoryView.from_buffer(buffer, (256,), dtype="u1"), np.frombuffer(pinned, "u1")
        array[:], alive = 7, weakref.ref(array)
        with busy(stream, limit=30):
            try:
                threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
                {copy}
            except KeyboardInterrupt:
                del array
            print(alive() is not None)
        stream.sync()
        print(alive() is not None, set(view.to_numpy(stream=stream).tolist()), violations())
    """
    assert output_of(source, timeout=60) == ["True", "False {7} []"]


@pytest.mark.parametrize(
    "copy",
    [
        "large.copy_to(array, stream=stream)",
        "large.copy_from(array, stream=stream)",
        "view.copy_to(array, stream)",
        "rows.to_numpy(stream=stream)",
        "rows.copy_from(array.reshape(2048, -1)[:, 4096:], stream)",
    ],
)
def test_ctrl_c_interrupts_a_large_copy_behind_other_work_before_there_is_a_ring(copy):
    source = f"""
        import numpy as np
        from cuda.core.utils import StridedLayout
        signal.signal(signal.SIGINT, signal.default_int_handler)
        array = np.ones(16 << 20, "u1")
        large, view = device.allocate(array.size, stream=stream), device.zeros(array.size, "u1", stream=stream)
        rows = view.view(StridedLayout.dense((2048, 8192), 1))[:, :4096]
        large.fill(0, stream=stream)
        with busy(stream, limit=10):
            try:
                threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
                {copy}
            except KeyboardInterrupt:
                print(stream.record().is_done)
        stream.sync()
        print(array.all())
        large.copy_to(array, stream=stream)
        print(array.any(), violations())
    """
    assert output_of(source, timeout=60) == ["False", "True", "False []"]


DESTROYS_A_STREAM = """
        from cuda.bindings import driver
        from support import call

        class Foreign:
            handle = int(call(driver.cuStreamCreate, 1))
            def __cuda_stream__(self):
                return 0, self.handle

        def clean_up(*_):
            call(driver.cuStreamDestroy, Foreign.handle)
            raise KeyboardInterrupt

        signal.signal(signal.SIGINT, clean_up)
"""


def test_a_signal_handler_may_destroy_the_stream_that_a_copy_waits_for(fake):
    source = """
        import weakref, numpy as np
        from cuda.core import LegacyPinnedMemoryResource

        array = np.frombuffer(LegacyPinnedMemoryResource().allocate(256), "u1")
        alive, fake = weakref.ref(array), FakeDriver()
        fake.hold(Foreign())
        try:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            buffer.copy_from(array, stream=Foreign())
        except KeyboardInterrupt:
            del array
        print(alive() is not None, violations())
        fake.release()
    """
    assert output_of(DESTROYS_A_STREAM + source, timeout=60) == ["True []"]


@pytest.mark.parametrize("copy", ["large.copy_from(array, stream=Foreign())", "view.to_numpy(stream=Foreign())"])
def test_a_signal_handler_may_destroy_the_stream_on_which_a_copy_awaits_its_turn(fake, copy):
    source = f"""
        import numpy as np

        array, fake = np.ones(8 << 20, "u1"), FakeDriver()
        large, view = device.allocate(array.size, stream=stream), device.zeros(4, "u1", stream=stream)
        fake.hold(Foreign())
        try:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            {copy}
        except KeyboardInterrupt:
            fake.release()
            del large, view
            stream.sync()
            print(violations())
    """
    assert output_of(DESTROYS_A_STREAM + source, timeout=60) == ["[]"]


@pytest.mark.parametrize("intruder", ["finalizer", "signal handler"])
@pytest.mark.parametrize("size", [8 << 20, 128 << 20], ids=["no ring", "ring"])
def test_code_that_runs_during_a_wait_cannot_move_a_copy_to_another_device(fake, intruder, size):
    source = f"""
        import numpy as np
        from cuda.core import Buffer

        class Owner:
            def __del__(self):
                intrude()

        def intrude(*_):
            Device(1).set_current()
            fake.hold(Device(1).default_stream)
            threading.Timer(0.2, fake.release, (own_hold,)).start()
            print("intruded")

        signal.signal(signal.SIGINT, intrude)
        array, fake, default = np.full({size}, 7, "u1"), FakeDriver(), device.default_stream
        large = device.allocate(array.size, stream=default)
        large.fill(0, stream=default)
        own_hold = fake.hold(default)
        if {intruder == "finalizer"}:
            Buffer.from_handle(buffer.handle, 16, owner=Owner()).fill(0, stream=default)
            threading.Timer(0.3, fake.release, (own_hold,)).start()
        else:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        large.copy_from(array, stream=default)
        print(Device().device_id, (large.copy_to(np.empty_like(array), stream=stream) == 7).all(), violations())
        fake.release()
    """
    assert output_of(source, timeout=60) == ["intruded", "0 True []"]


def test_exit_with_daemon_threads_at_work():
    source = """
        def work():
            own = device.create_stream()
            while True:
                launch(own, config, kernel, device.allocate(64, stream=own))
                host_launch(own, int)
                own.record().sync()
                running.release()

        running = threading.Semaphore(0)
        for _ in range(4):
            threading.Thread(target=work, daemon=True).start()
        for _ in range(20):
            running.acquire()
        print("leaving")
    """
    assert output_of(source) == ["leaving"]


def test_exit_with_callbacks_pending():
    source = """
        for _ in range(300):
            host_launch(stream, lambda: time.sleep(0.002))
        print("leaving")
    """
    assert output_of(source) == ["leaving"]


def test_a_finalizer_can_read_handles_at_exit():
    """No earlier line has imported cuda-bindings, and at exit nothing can be imported."""
    source = """
        import os
        from cuda.core import Device

        class Holder:
            def __del__(self, write=os.write):
                write(1, b"%d" % sum(int(thing.handle) != 0 for thing in self.things))
                for thing in self.things:
                    thing.close()

        holder, stream = Holder(), Device().create_stream()
        holder.things = stream, stream.record(), Device().allocate(8, stream=stream)
    """
    result = run_script(source)
    assert (result.stdout, result.stderr) == ("3", "")


def test_a_finalizer_can_read_the_handles_of_code_graphs_and_pools_at_exit():
    source = """
        import os
        from cuda.core import Device, DeviceMemoryResource, Program, VirtualMemoryResource
        from cuda.core.graph import GraphDefinition

        class Holder:
            def __del__(self, write=os.write):
                write(1, b"%d" % sum(int(thing.handle) != 0 for thing in self.things))

        holder, code, node = Holder(), Program("__global__ void k() {}").compile(), GraphDefinition().empty()
        holder.things = [Device().context, code, code.get_kernel("k"), node, node.graph, node.graph.instantiate()]
        holder.things += [DeviceMemoryResource(0, {}), VirtualMemoryResource(0).allocate(1)]
    """
    result = run_script(source)
    assert (result.stdout, result.stderr) == ("8", "")


def test_a_handle_that_can_no_longer_be_made_at_exit_is_null():
    source = """
        import os
        from cuda.core import Program

        class Holder:
            def __del__(self, write=os.write):
                write(1, b"%d %d" % (int(self.program.handle), int(self.code.handle)))

        holder = Holder()
        holder.program = Program("__global__ void k() {}")
        holder.code = holder.program.compile()
    """
    result = run_script(source)
    assert (result.stdout, result.stderr) == ("0 0", "")


def test_a_forked_child_frees_nothing_and_is_told_to_spawn():
    source = """
        warnings.simplefilter("ignore", DeprecationWarning)
        event = stream.record()
        if os.fork() == 0:
            for use in (
                stream.sync,
                event.sync,
                lambda: Device().create_stream(),
                lambda: device.allocate(256, stream=stream),
                lambda: launch(stream, config, kernel, buffer),
            ):
                try:
                    use()
                except CUDAError as error:
                    print("fork" in str(error) and "spawn" in str(error))
            buffer.close()
            del kernel, event
            print(violations())
            sys.exit()
        _, status = os.wait()
        host = bytearray(256)
        buffer.fill(5, stream=stream)
        buffer.copy_to(host, stream=stream)
        print(status, set(host))
    """
    assert output_of(source) == ["True"] * 5 + ["[]", "0 {5}"]


@pytest.mark.fake
@pytest.mark.driver(13000)
def test_a_forked_child_leaves_every_kind_of_memory_alone():
    source = """
        from cuda import core
        from cuda.core.texture import ResourceDescriptor

        warnings.simplefilter("ignore", DeprecationWarning)
        resources = [core.DeviceMemoryResource(0, {"ipc_enabled": True}), core.VirtualMemoryResource(0)]
        resources += [core.PinnedMemoryResource({}), core.LegacyPinnedMemoryResource(), core.ManagedMemoryResource({})]
        buffers = [resource.allocate(8, stream=stream) for resource in resources]
        array = device.create_opaque_array({"shape": (4,), "format": "float32", "num_channels": 1})
        texture = device.create_texture_object(resource=ResourceDescriptor.from_opaque_array(array))
        if os.fork() == 0:
            for resource in resources:
                try:
                    resource.allocate(8, stream=stream)
                except CUDAError as error:
                    print("fork" in str(error) and "spawn" in str(error))
            buffers.pop()
            for thing in (*buffers, resources[0], texture, array):
                thing.close()
            print(violations())
            sys.exit()
        print(os.wait()[1])
    """
    assert output_of(source) == ["True"] * 5 + ["[]", "0"]


def test_a_forked_child_can_leave_the_blocks_that_its_parent_entered():
    source = """
        warnings.simplefilter("ignore", DeprecationWarning)
        context = device.context
        with device, device.create_graph_builder().begin_building():
            is_child = os.fork() == 0
        if is_child:
            context.close()
            sys.exit()
        print(os.wait()[1])
    """
    assert output_of(source) == ["0"]


def test_a_child_forked_before_first_use_has_the_gpu():
    source = """
        import os
        from cuda.core import Device, LaunchConfig, Program, launch

        if os.fork() == 0:
            print(Device().create_stream().record().device.device_id)
        else:
            print(os.wait()[1])
    """
    assert run_script(source).stdout == "0\n0\n"
