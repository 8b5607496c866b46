"""A program as a user would write it, for `mypy --strict`. It is checked and never run.

Strict mode reports a needless `type: ignore`, so each of those holds that a mistake is caught.
"""

from typing import assert_type

import numpy as np

from cuda.core import (
    Buffer,
    Device,
    DeviceArray,
    DeviceMemoryResource,
    Event,
    Kernel,
    LaunchConfig,
    MemoryResource,
    ObjectCode,
    Program,
    ProgramOptions,
    Stream,
    launch,
    system,
)
from cuda.core.graph import Graph, GraphDefinition
from cuda.core.utils import StridedMemoryView


def compile_kernel(source: str, device: Device) -> Kernel:
    code = Program(source, options=ProgramOptions(arch=f"sm_{device.arch}", std="c++17")).compile()
    assert_type(code, ObjectCode)
    return code.get_kernel("scale")


def time_launch(kernel: Kernel, stream: Stream, x: StridedMemoryView) -> float:
    start = stream.record(options={"timing_enabled": True})
    launch(stream, LaunchConfig(grid=(4, 1), block=256), kernel, x, 2.5)
    end = stream.record(options={"timing_enabled": True})
    assert_type(end, Event)
    end.sync()
    return end - start


def capture(kernel: Kernel, stream: Stream, x: Buffer) -> Graph:
    builder = stream.create_graph_builder()
    with builder.begin_building():
        launch(builder, LaunchConfig(grid=1, block=1), kernel, x, 2.5)
    return builder.complete()


def define(kernel: Kernel, x: Buffer) -> Graph:
    definition = GraphDefinition()
    definition.launch(LaunchConfig(grid=1, block=1), kernel, x, 2.5).callback(lambda: print("done"))
    return definition.instantiate()


def main() -> None:
    device = Device()
    assert_type(device.properties.warp_size, int)
    assert_type(device.properties.cluster_launch, bool)
    assert_type(device.compute_capability.major, int)
    assert_type(system.Device(index=0).memory_info.free, int)
    kernel = compile_kernel("__global__ void scale(float* x, float a) { *x *= a; }", device)
    assert_type(kernel.attributes.num_regs, int)
    pool: MemoryResource = DeviceMemoryResource(device)
    with device.create_stream() as stream:
        x = device.to_device(np.ones(1024, "f4"), stream=stream)
        assert_type(x[::2], DeviceArray)
        print(time_launch(kernel, stream, x), x.to_numpy(stream=stream).sum())
        buffer = pool.allocate(4096, stream=stream)
        capture(kernel, stream, buffer).launch(stream)
        define(kernel, buffer).launch(stream)

        launch(stream, kernel, kernel)  # type: ignore[arg-type]
        device.allocate("4096", stream=stream)  # type: ignore[arg-type]
        stream.synchronize()  # type: ignore[attr-defined]
        buffer.size = 0  # type: ignore[misc]
