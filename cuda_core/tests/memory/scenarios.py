"""Programs of several processes, run as `scenarios.py NAME [ARGUMENT]`. Each ends with status 0 if all was well."""

import gc
import multiprocessing
import os
import pickle
import sys
from pathlib import Path

from cuda.core import (
    Buffer,
    Device,
    DeviceMemoryResource,
    LaunchConfig,
    PinnedMemoryResource,
    VirtualMemoryResource,
    launch,
)
from support import compile_kernel, read, write
from support.fake import FakeDriver

MIB = 1 << 20
DATA = bytes(range(200))
CHANGED = bytes(range(1, 201))
RESOURCES = {
    "device": lambda: DeviceMemoryResource(0, {"ipc_enabled": True}),
    "pinned": lambda: PinnedMemoryResource({"ipc_enabled": True}),
    "virtual": lambda: VirtualMemoryResource(0),
    "fabric": lambda: VirtualMemoryResource(0, {"handle_type": "fabric"}),
}
spawn = multiprocessing.get_context("spawn")
device = Device(0)
device.set_current()
stream = device.create_stream()


def filled(resource):
    buffer = resource.allocate(len(DATA), stream=stream)
    write(buffer, DATA, stream)
    return buffer


def contents(buffer):
    return read(buffer, stream)[: len(DATA)]


def increment(buffer):
    assert buffer.is_mapped
    if FakeDriver.is_loaded():  # It runs no kernels.
        write(buffer, bytes(byte + 1 for byte in contents(buffer)), stream)
    else:
        kernel = compile_kernel('extern "C" __global__ void add(unsigned char* x) { x[threadIdx.x]++; }', "add")
        launch(stream, LaunchConfig(grid=1, block=len(DATA)), kernel, buffer)
    stream.sync()
    buffer.close()
    device.sync()


def open_files():
    gc.collect()
    return len(os.listdir("/proc/self/fd"))


def start(function, *arguments):
    child = spawn.Process(target=function, args=arguments, daemon=True)
    child.start()
    return child


def finish(child):
    child.join(80)
    assert child.exitcode == 0, child.exitcode


def raises(kind, text, function):
    try:
        function()
    except kind as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__}")


def increment_from(receive):
    increment(receive())


def every_channel(kind):
    resource = RESOURCES[kind]()
    buffers = [filled(resource) for _ in range(4)]
    queue, (near, far) = spawn.Queue(), spawn.Pipe()
    children = [start(increment, buffers[0]), start(increment_from, queue.get), start(increment_from, far.recv)]
    queue.put(buffers[1])
    near.send(buffers[2])
    workers = spawn.Pool(1)
    workers.apply_async(increment, [buffers[3]]).get(80)
    workers.close()
    workers.join()
    for child in children:
        finish(child)
    assert [contents(buffer) for buffer in buffers] == [CHANGED] * 4


def import_by_hand(kind, handle, uuid, descriptor, pickled):
    raises(RuntimeError, "", lambda: pickle.loads(pickled))
    if kind == "device":
        pool = DeviceMemoryResource.from_allocation_handle(0, int(handle))
    else:
        pool = PinnedMemoryResource.from_allocation_handle(int(handle))
    handle.close()
    assert pool.is_mapped and pool.is_ipc_enabled and pool.uuid is None
    raises(TypeError, "", lambda: pool.allocate(8, stream=stream))
    assert pool.register(uuid) is pool is type(pool).from_registry(uuid)
    first, second = Buffer.from_ipc_descriptor(pool, pickle.loads(descriptor), stream=stream), pickle.loads(pickled)
    first.close()
    stream.sync()
    increment(second)


def by_hand(kind):
    pool = RESOURCES[kind]()
    buffer = filled(pool)
    pickles = pickle.dumps(buffer.ipc_descriptor), pickle.dumps(buffer)
    finish(start(import_by_hand, kind, pool.allocation_handle, pool.uuid, *pickles))
    assert contents(buffer) == CHANGED


def wait_for(event, receive):
    for shared in (event, receive()):
        assert shared.is_ipc_enabled and not shared.is_timing_enabled
        stream.wait(shared)
        shared.sync()


def events():
    queue, (first, second) = spawn.Queue(), (stream.record(options={"ipc_enabled": True}) for _ in range(2))
    queue.put(second)
    finish(start(wait_for, first, queue.get))


def send_back(pool, descriptor, pipe):
    rebuild, (name, offset, size, *rest) = descriptor.__reduce__()
    for claim in ((offset, 1 << 40), (1 << 40, size)):
        too_large = rebuild(name, *claim, *rest)
        raises(ValueError, "claims", lambda: Buffer.from_ipc_descriptor(pool, too_large, stream=stream))  # noqa: B023
    part = Buffer.from_ipc_descriptor(pool, descriptor, stream=stream)
    pool.close()
    assert read(part, stream) == DATA[50:150]
    pipe.send(part[10:20].ipc_descriptor)
    part.close()


def slices():
    pool, (near, far) = RESOURCES["device"](), spawn.Pipe()
    buffer = filled(pool)
    finish(start(send_back, pool, buffer[50:150].ipc_descriptor, far))
    assert Buffer.from_ipc_descriptor(pool, near.recv(), stream=stream) == buffer[60:70]


def hold(buffer, pipe):
    pipe.send(contents(buffer))
    pipe.recv()


def importer_dies(kind):
    resource, (near, far) = RESOURCES[kind](), spawn.Pipe()
    buffer = filled(resource)
    child = start(hold, buffer, far)
    far.close()
    assert near.recv() == DATA
    child.kill()
    child.join()
    assert contents(buffer) == DATA
    buffer.close()
    assert contents(filled(resource)) == DATA


def importers_die_without_a_trace(kind):
    def usage():
        importer_dies(kind)
        files = open_files()
        FakeDriver().settle()
        return files, FakeDriver().ledger()

    first, second = usage(), usage()  # The first also starts multiprocessing's helper.
    assert first == second, (first, second)


def send_and_exit(kind, pipe, waits):
    buffer = filled(RESOURCES[kind]())
    pipe.send(buffer)
    if waits:
        pipe.recv()


def sender_dies(kind):
    near, far = spawn.Pipe()
    finish(start(send_and_exit, kind, far, False))
    before = open_files()
    raises(RuntimeError, "has exited", near.recv)
    assert open_files() == before


def owner_dies():
    near, far = spawn.Pipe()
    child = start(send_and_exit, "virtual", far, True)
    far.close()
    buffer = near.recv()
    child.kill()
    child.join()
    assert contents(buffer) == DATA
    address = buffer.handle
    buffer.close()
    device.sync()
    assert not Buffer.from_handle(address, 1).is_device_accessible


def assert_steady(work, warm_up, rounds, device_bytes):
    def usage():
        gc.collect()
        device.sync()
        if FakeDriver.is_loaded():
            FakeDriver().clear_calls()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return device_bytes(), open_files(), resident

    for count in (warm_up, rounds):
        before = usage()
        for i in range(count):
            work(i)
            if i % 500 == 0:  # Keeps the driver's own queues as short as they were in the warm-up.
                device.sync()
    after = usage()
    assert after[:2] == before[:2] and after[2] - before[2] < 4 * MIB, (before, after)


def many_allocations():
    other, pools = device.create_stream(), [device.memory_resource, DeviceMemoryResource(0, {})]

    def work(i):
        buffer = pools[i % 7 == 0].allocate((256, 4096, 1 + i % 5000, 70_000)[i % 4], stream=stream)
        if i % 25 == 0:
            other.wait(stream)
            buffer[:1].fill(1, stream=other)

    assert_steady(work, 5000, 100_000, lambda: [pool.attributes.used_mem_current for pool in pools])


def import_often(pool, descriptor, virtual, virtual_descriptor):
    addresses = set()

    def work(i):
        pair = (virtual, virtual_descriptor) if i % 11 == 10 else (pool, descriptor)
        with Buffer.from_ipc_descriptor(*pair, stream=stream) as buffer:
            addresses.add(buffer.handle)
            assert i % 50 or contents(buffer) == DATA

    def still_mapped():
        return [address for address in addresses if Buffer.from_handle(address, 1).is_device_accessible]

    # Other processes may be using the GPU, so its free memory says nothing. What this one has mapped does.
    warm_up = 1100 if "t" in sys.abiflags else 55  # A free-threaded Python's allocator takes longer to settle.
    assert_steady(work, warm_up, 1100, still_mapped)


def many_imports():
    pool, virtual = RESOURCES["device"](), RESOURCES["virtual"]()
    buffers = filled(pool), filled(virtual)
    finish(start(import_often, pool, buffers[0].ipc_descriptor, virtual, buffers[1].ipc_descriptor))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
