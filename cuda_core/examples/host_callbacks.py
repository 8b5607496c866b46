"""Run Python between kernels, in stream order, while the main thread awaits the stream."""

import asyncio

import numpy as np

from cuda.core import Device, LaunchConfig, LegacyPinnedMemoryResource, Program, host_launch, launch

SOURCE = "__global__ void twice(int* x) { x[threadIdx.x] *= 2; }"


async def main():
    twice = Program(SOURCE).compile().get_kernel("twice")
    pinned = LegacyPinnedMemoryResource().allocate(32 * 4)  # Both the GPU and the CPU can use it.
    values = np.frombuffer(pinned, np.int32)
    values[:] = 1
    seen = []

    def look_and_add_one():
        # This runs on a driver thread, where CUDA must not be called.
        seen.append(int(values[0]))
        values[:] += 1

    with Device().create_stream() as stream:
        for _ in range(4):
            launch(stream, LaunchConfig(grid=1, block=32), twice, pinned)
            host_launch(stream, look_and_add_one)
        await stream

    np.testing.assert_array_equal(seen, [2, 6, 14, 30])
    print(f"The callbacks saw {seen}.")


asyncio.run(main())
