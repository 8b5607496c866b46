"""Let another process run a kernel on this one's device memory, without a copy."""

import multiprocessing

import numpy as np

from cuda.core import Device, DeviceMemoryResource, LaunchConfig, Program, launch

SOURCE = "__global__ void square(int* x) { x[threadIdx.x] *= x[threadIdx.x]; }"
N = 256


def child(kernel, buffer):
    with buffer, Device(buffer.device_id).create_stream() as stream:
        launch(stream, LaunchConfig(grid=1, block=N), kernel, buffer)
        stream.sync()


def main():
    square = Program(SOURCE).compile().get_kernel("square")
    values = np.arange(N, dtype=np.int32)
    device = Device()
    pool = DeviceMemoryResource(device, {"ipc_enabled": True, "max_size": 32 << 20})

    with device.create_stream() as stream, pool.allocate(values.nbytes, stream=stream) as buffer:
        buffer.copy_from(values, stream=stream)
        stream.sync()  # The child's stream is not ordered with this one.
        # CUDA does not survive a fork. The kernel travels as its code, and the buffer as a handle.
        process = multiprocessing.get_context("spawn").Process(target=child, args=(square, buffer))
        process.start()
        process.join()
        if process.exitcode:
            raise SystemExit(f"The child ended with status {process.exitcode}.")
        np.testing.assert_array_equal(buffer.copy_to(np.empty_like(values), stream=stream), values**2)
    print(f"Process {process.pid} squared {N} values in place.")


if __name__ == "__main__":
    main()
