"""Nobody synchronises or keeps anything alive by hand, and every value is still right.

One generated test crosses whose array it is, how we use it, on which stream, and what follows. Each cell runs once to
load every kernel and fill the allocators, and then again behind a slow kernel, which opens any race wide.
"""

import contextlib
import functools
import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from cuda.core import (
    Device,
    LaunchConfig,
    LegacyPinnedMemoryResource,
    Program,
    Stream,
    TensorMapDescriptor,
    launch,
)
from cuda.core.graph import GraphDefinition
from cuda.core.utils import StridedMemoryView
from support import gpu_library, spin

pytestmark = [pytest.mark.gpu, pytest.mark.extension, pytest.mark.unsanitized]

SIZE, OLD, NEW, JUNK = 1024, 1.0, 2.0, 9.0
SLOW = 0.06
CONFIG = LaunchConfig(grid=SIZE // 256, block=256)
SOURCE = """
#include <cuda.h>
__global__ void copy(float* dst, const float* src) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    dst[i] = src[i];
}
__global__ void copy_mapped(const __grid_constant__ CUtensorMap, const __grid_constant__ CUtensorMap,
                            float* dst, const float* src) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    dst[i] = src[i];
}"""


@functools.cache
def kernel(name):
    return Program(SOURCE).compile().get_kernel(name)


def full(value):
    return np.full(SIZE, value, "f4")


class Torch:
    """A library, as the test drives it. All its operations are queued, and only `read` waits."""

    def __init__(self):
        self.module = gpu_library("torch")

    def new_stream(self):
        return self.module.cuda.Stream()

    def on(self, stream):
        return self.module.cuda.stream(stream)

    def current(self):
        return self.module.cuda.current_stream()

    def full(self, value):
        return self.module.full((SIZE,), value, device="cuda")

    def fill(self, array, value):
        array.copy_(self.full(value), non_blocking=True)

    def clone(self, array):
        return self.full(0.0).copy_(array, non_blocking=True)

    def read(self, array):
        return self.clone(array).cpu().numpy()


class PinnedTorch(Torch):
    def make(self, value):
        return self.module.empty(SIZE, pin_memory=True).fill_(value)


class CuPy(Torch):
    def __init__(self):
        self.module = gpu_library("cupy")

    def new_stream(self):
        return self.module.cuda.Stream(non_blocking=True)

    def on(self, stream):
        return stream or contextlib.nullcontext()

    def current(self):
        return self.module.cuda.get_current_stream()

    def full(self, value):
        return self.module.full(SIZE, value, "f4")

    def fill(self, array, value):
        array.fill(value)

    def clone(self, array):
        return array + 0

    def read(self, array):
        return self.clone(array).get()


def ours(value):
    return Device().to_device(full(value), stream=Device().create_stream())


def pinned(value):
    buffer = LegacyPinnedMemoryResource().allocate(4 * SIZE)
    np.frombuffer(buffer, "f4")[:] = value
    return StridedMemoryView.from_buffer(buffer, (SIZE,), dtype=np.dtype("f4"))


def same(array):
    return array, array


def taken(make, take):
    return lambda library, value: (array := make(value), take(library.module, array))


# For each owner: the library beside us, and how to make the array as we hold it and as that library does.
OWNERS = {
    "torch": (Torch, lambda library, value: same(library.full(value))),
    "torch, pinned": (PinnedTorch, lambda library, value: same(library.make(value))),
    "cupy": (CuPy, lambda library, value: same(library.full(value))),
    "jax": (Torch, lambda _, value: (gpu_library("jax").numpy.full(SIZE, value, "f4"), None)),
    "ours": (Torch, lambda _, value: (ours(value), None)),
    "ours, pinned": (Torch, lambda _, value: (pinned(value), None)),
    "ours, in torch": (Torch, taken(ours, lambda torch, array: torch.from_dlpack(array))),
    "ours, in torch by interface": (Torch, taken(ours, lambda torch, array: torch.as_tensor(Interface(array)))),
    "ours, in cupy": (CuPy, taken(ours, lambda cupy, array: cupy.from_dlpack(array))),
    "ours, in cupy by interface": (CuPy, taken(ours, lambda cupy, array: cupy.asarray(array))),
}


class Interface:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


def view(array, stream):
    return array if isinstance(array, StridedMemoryView) else StridedMemoryView.from_any_interface(array, stream)


def by_launch(dst, src, stream):
    return lambda: launch(stream, CONFIG, kernel("copy"), dst, src)


def by_view(dst, src, stream):
    return by_launch(view(dst, stream)[:], view(src, stream)[:], stream)


def by_copy(dst, src, stream):
    if isinstance(dst, StridedMemoryView):
        return lambda: dst.copy_from(src, stream, blocking=False)
    return lambda: src.copy_to(dst, stream, blocking=False)


def by_strided_copy(dst, src, stream):
    return by_copy(view(dst, stream)[::-1], view(src, stream), stream)


def by_buffer(dst, src, stream):
    staging = Device().allocate(4 * SIZE, stream=Device().create_stream())

    def run():
        staging.copy_from(src, stream=stream, blocking=False)
        staging.copy_to(dst, stream=stream, blocking=False)

    return run


def by_capture(dst, src, stream):
    builder = Device().create_graph_builder().begin_building()
    launch(builder, CONFIG, kernel("copy"), dst, src)
    return functools.partial(builder.end_building().complete().launch, stream)


def by_node(dst, src, stream):
    definition = GraphDefinition()
    definition.launch(CONFIG, kernel("copy"), dst, src)
    return functools.partial(definition.instantiate().launch, stream)


def by_tensor_map(dst, src, stream):
    """The kernel gets bare addresses, so only the maps can order it or keep the arrays."""
    maps = [TensorMapDescriptor.from_tiled(array, (256,)) for array in (dst, src)]
    addresses = [StridedMemoryView.from_any_interface(array, -1).ptr for array in (dst, src)]
    return lambda: launch(stream, CONFIG, kernel("copy_mapped"), *maps, *addresses)


# Each prepares a copy from `src` to `dst` on `stream`, and returns the call that queues it.
OPERATIONS = [by_launch, by_view, by_copy, by_strided_copy, by_buffer, by_capture, by_node, by_tensor_map]
STREAMS = {
    "current": lambda library: library.current(),
    "their other": lambda library: library.new_stream(),
    "ours": lambda _: Device().create_stream(),
    "default": lambda _: Device().default_stream,
}


def they_write_and_we_read(cell):
    (array, theirs), result = cell.make(OLD), ours(0)
    run = cell.prepare(result, array)
    cell.delay(cell.library.current())
    cell.library.fill(theirs, NEW)
    run()
    return result.to_numpy(stream=cell.stream)


def we_write_and_they_read(cell):
    array, theirs = cell.make(OLD)
    run = cell.prepare(array, ours(NEW))
    cell.delay(cell.stream)
    run()
    return cell.library.read(theirs)


def they_read_and_we_write(cell):
    array, theirs = cell.make(NEW)
    run = cell.prepare(array, ours(JUNK))
    cell.delay(cell.library.current())
    result = cell.library.clone(theirs)
    run()
    return cell.library.read(result)


def we_write_and_read_with_no_stream(cell):
    array, _ = cell.make(OLD)
    run, reader, result = cell.prepare(array, ours(NEW)), view(array, cell.stream), full(0)
    cell.delay(cell.stream)
    run()
    reader.copy_to(result)
    return result


def we_write_and_export(cell):
    array, _ = cell.make(OLD)
    run, exporter = cell.prepare(array, ours(NEW)), view(array, cell.stream)
    consumers = [gpu_library("jax").numpy.from_dlpack] if exporter.__dlpack_device__()[0] == 2 else [np.from_dlpack]
    cell.delay(cell.stream)
    run()
    return np.array(consumers[0](exporter))


def we_read_and_it_is_dropped(cell):
    # On its current stream a library frees in that stream's order, so there the array must come from that stream.
    origin = None if cell.is_on_current else cell.library.new_stream()
    with cell.library.on(origin):
        array, theirs = cell.make(NEW)
    result = ours(0)
    run = cell.prepare(result, array)
    cell.delay(cell.stream)
    run()
    del array, theirs, run
    with cell.library.on(origin):
        others = [cell.make(JUNK) for _ in range(4)]
    return result.to_numpy(stream=cell.stream) + 0 * len(others)


def it_is_dropped_before_we_read(cell):
    result = ours(0)
    run = cell.prepare(result, cell.make(NEW)[0])
    others = [cell.make(JUNK) for _ in range(4)]
    Device().sync()
    cell.delay(cell.stream)
    run()
    return result.to_numpy(stream=cell.stream) + 0 * len(others)


def they_read_and_it_is_dropped(cell):
    array, theirs = cell.make(NEW)
    cell.prepare(ours(0), array)()
    Device().sync()
    with cell.library.on(other := cell.library.new_stream()):
        cell.delay(other)
        result = cell.library.clone(theirs)
        home = array.exporting_obj.memory_resource
        del array, theirs
        others = [home.allocate(4 * SIZE, stream=cell.stream) for _ in range(4)]
        for buffer in others:
            buffer.fill(np.float32(JUNK), stream=cell.stream)
        return cell.library.read(result)


SHARED = [name for name in OWNERS if name not in ("jax", "ours", "ours, pinned")]
WRITABLE = [name for name in OWNERS if name != "jax"]
SEQUELS = {
    they_write_and_we_read: SHARED,
    we_write_and_they_read: SHARED,
    they_read_and_we_write: SHARED,
    we_write_and_read_with_no_stream: WRITABLE,
    we_write_and_export: [name for name in WRITABLE if name != "torch, pinned"],
    we_read_and_it_is_dropped: list(OWNERS),
    it_is_dropped_before_we_read: list(OWNERS),
    they_read_and_it_is_dropped: [name for name in SHARED if name.startswith("ours")],
}
CELLS = [
    pytest.param(owner, operation, sequel, id=f"{owner}-{operation.__name__}-{sequel.__name__}")
    for sequel, owners in SEQUELS.items()
    for owner, operation in itertools.product(owners, OPERATIONS)
    if (owner, operation) != ("torch, pinned", by_tensor_map)  # A tensor map refuses host tensors.
]


def handle_of(stream):
    return SimpleNamespace(handle=stream.__cuda_stream__()[1] if not isinstance(stream, Stream) else stream.handle)


@pytest.mark.parametrize(("owner", "operation", "sequel"), CELLS)
def test_the_values_are_right_behind_a_slow_kernel(device, owner, operation, sequel):
    kind, make = OWNERS[owner]
    library, wrong = kind(), []
    # The library works on a stream of its own, except that once it keeps to its default.
    for name, has_side_stream in [*((name, True) for name in STREAMS), ("ours", False)]:
        with library.on(library.new_stream() if has_side_stream else None):
            stream = STREAMS[name](library)
            for seconds in (0, SLOW):

                def prepare(dst, src, stream=stream):
                    run = operation(dst, src, stream)
                    device.sync()
                    return run

                cell = SimpleNamespace(
                    library=library,
                    stream=stream,
                    is_on_current=name == "current",
                    make=lambda value: make(library, value),
                    prepare=prepare,
                    delay=lambda slow, seconds=seconds: spin(handle_of(slow), seconds),
                )
                if (values := set(sequel(cell).tolist())) != {NEW}:
                    wrong.append((name, has_side_stream, seconds, values))
                device.sync()
    assert wrong == []
