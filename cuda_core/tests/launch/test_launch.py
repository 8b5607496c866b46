"""Shapes, attributes and limits. test_arguments.py covers what is passed."""

import struct

import numpy as np
import pytest

from cuda.core import PER_THREAD_DEFAULT_STREAM, CUDAError, LaunchConfig, Program, ProgramOptions, launch
from support import compile_kernel, read, run_script, write

SOURCE = """
extern "C" __global__ void empty() {}
extern "C" __global__ void __launch_bounds__(128) narrow() {}
extern "C" __global__ void count(unsigned* out) {
    atomicAdd(out, 1);
    out[1] = gridDim.x, out[2] = gridDim.y, out[3] = gridDim.z;
    out[4] = blockDim.x, out[5] = blockDim.y, out[6] = blockDim.z;
}
extern "C" __global__ void reverse(int* data, int n) {
    extern __shared__ int cells[];
    for (int i = threadIdx.x; i < n; i += blockDim.x) cells[i] = data[i];
    __syncthreads();
    for (int i = threadIdx.x; i < n; i += blockDim.x) data[i] = cells[n - 1 - i];
}
extern "C" __global__ void hungry(double* data) {
    double held[48];
    #pragma unroll
    for (int i = 0; i < 48; i++) held[i] = ((volatile double*)data)[i];
    #pragma unroll
    for (int i = 0; i < 48; i++) ((volatile double*)data)[i] = held[47 - i];
}
"""
ONE = LaunchConfig(grid=1, block=1)


@pytest.fixture
def empty(device):
    return compile_kernel(SOURCE, "empty")


def numbers_in(error):
    return set(map(int, "".join(c if c.isdigit() else " " for c in str(error.value).replace(",", "")).split()))


@pytest.mark.gpu
def test_saxpy_matches_numpy(device, stream):
    source = """
    extern "C" __global__ void saxpy(float a, const float* x, float* y, size_t n) {
        size_t i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i < n) y[i] += a * x[i];
    }"""
    saxpy = Program(source, "c++", ProgramOptions(arch=f"sm_{device.arch}")).compile("cubin").get_kernel("saxpy")
    x, y = np.random.default_rng(0).random((2, 1000), "f4")
    buffers = [device.allocate(x.nbytes, stream=stream) for _ in range(2)]
    for buffer, data in zip(buffers, (x, y), strict=True):
        write(buffer, data, stream)
    launch(stream, LaunchConfig(grid=4, block=256), saxpy, np.float32(2), *buffers, 1000)
    np.testing.assert_allclose(np.frombuffer(read(buffers[1], stream), "f4"), 2 * x + y, rtol=1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize(("cluster", "blocks"), [(None, (2, 3, 4)), ((2, 2), (4, 6, 4))])
def test_the_kernel_sees_the_shape(device, stream, cluster, blocks):
    if cluster and not device.properties.cluster_launch:
        pytest.skip("needs thread-block clusters")
    out = device.allocate(28, stream=stream)
    out.fill(0, stream=stream)
    launch(stream, LaunchConfig(grid=(2, 3, 4), cluster=cluster, block=(5, 6, 7)), compile_kernel(SOURCE, "count"), out)
    assert struct.unpack("7I", read(out, stream)) == (np.prod(blocks) * 210, *blocks, 5, 6, 7)


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_printf_is_visible_after_each_kind_of_sync():
    source = r"""
        import ctypes, os
        from cuda.core import Device, LaunchConfig, launch
        from support import compile_kernel, spin

        device = Device()
        device.set_current()
        stream = device.create_stream()
        say = compile_kernel('extern "C" __global__ void say(int n) { printf("kernel %d\\n", n); }', "say")
        for number, (delay, waiter) in enumerate([(0, stream), (0.3, stream), (0, device), (0.3, device)]):
            spin(stream, delay)
            launch(stream, LaunchConfig(grid=1, block=1), say, number)
            waiter.sync()
            ctypes.CDLL(None).fflush(None)
            os.write(1, b"host\n")
    """
    assert run_script(source).stdout == "".join(f"kernel {number}\nhost\n" for number in range(4))


@pytest.mark.fake
def test_the_driver_gets_the_shape_and_the_stream(device, stream, empty, fake):
    config = LaunchConfig(grid=(2, 3, 4), block=(5, 6, 7), shmem_size=128)
    launch(stream, config, empty)
    context = int(device.context.handle)
    assert fake.last_launch == ("empty", int(stream.handle), context, (2, 3, 4), (5, 6, 7), 128, {}, [])
    config.grid, config.shmem_size = (9, 1, 1), 0
    launch(PER_THREAD_DEFAULT_STREAM, config, empty)
    assert fake.last_launch == ("empty", 2, context, (9, 1, 1), (5, 6, 7), 0, {}, [])


@pytest.mark.fake
@pytest.mark.parametrize(
    ("fields", "name", "values"),
    [
        ({"cluster": (2, 2)}, "CLUSTER_DIMENSION", (2, 2, 1)),
        ({"is_cooperative": True}, "COOPERATIVE", (1,)),
        ({"programmatic_stream_serialization": True}, "PROGRAMMATIC_STREAM_SERIALIZATION", (1,)),
        ({"priority": -2}, "PRIORITY", (-2,)),
        ({"cluster_scheduling_policy_preference": "DEFAULT"}, "CLUSTER_SCHEDULING_POLICY_PREFERENCE", (0,)),
        ({"cluster_scheduling_policy_preference": "LOAD_BALANCING"}, "CLUSTER_SCHEDULING_POLICY_PREFERENCE", (2,)),
    ],
)
def test_each_option_is_one_launch_attribute(stream, empty, fake, fields, name, values):
    launch(stream, LaunchConfig(grid=1, block=1, **fields), empty)
    assert list(fake.last_launch.attributes) == [name]
    assert struct.unpack_from(f"{len(values)}i", fake.last_launch.attributes[name]) == values


@pytest.mark.fake
def test_with_a_cluster_the_grid_counts_clusters(stream, empty, fake):
    config = LaunchConfig(grid=(3, 5), cluster=(4, 2), block=1)
    launch(stream, config, empty)
    assert (fake.last_launch.grid, config.grid) == ((12, 10, 1), (3, 5, 1))
    config.cluster = None
    launch(stream, config, empty)
    assert (fake.last_launch.grid, fake.last_launch.attributes) == ((3, 5, 1), {})


def test_wrong_types_are_refused(stream, empty):
    for arguments in ((None, ONE, empty), (3, ONE, empty), (stream, (1, 1), empty), (stream, ONE, "empty")):
        with pytest.raises(TypeError):
            launch(*arguments)


def test_a_closed_stream_is_refused(stream, empty):
    stream.close()
    with pytest.raises(RuntimeError, match="closed"):
        launch(stream, ONE, empty)


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"block": 2048}, CUDAError),
        ({"grid": (1, 70000)}, CUDAError),
        ({"shmem_size": 1 << 20}, CUDAError),
        ({"cluster": 32}, CUDAError),
        ({"grid": 2**32 + 1}, OverflowError),
        ({"grid": 1 << 20, "is_cooperative": True}, ValueError),
    ],
)
def test_an_impossible_launch_is_refused_and_the_next_one_works(stream, empty, fields, error):
    with pytest.raises(error):
        launch(stream, LaunchConfig(**{"grid": 1, "block": 1, **fields}), empty)
    launch(stream, ONE, empty)
    stream.sync()


@pytest.mark.extension
def test_none_is_no_config_or_kernel(stream, empty):
    for arguments in ((None, empty), (ONE, None)):
        with pytest.raises(TypeError):
            launch(stream, *arguments)


@pytest.mark.extension
def test_a_grid_of_clusters_does_not_wrap_around(stream, empty):
    with pytest.raises((OverflowError, CUDAError)):
        launch(stream, LaunchConfig(grid=2**30 + 1, cluster=4, block=1), empty)


@pytest.mark.extension
@pytest.mark.parametrize(
    ("name", "fields", "word", "numbers"),
    [
        ("empty", {"block": 2048}, "block", {2048, 1024}),
        ("empty", {"block": (32, 32, 2)}, "block", {2048, 1024}),
        ("empty", {"block": (1, 1, 65)}, "block", {65, 64}),
        ("empty", {"grid": (1, 70000)}, "grid", {70000, 65535}),
        ("empty", {"cluster": 32}, "cluster", {32, 8}),
        ("narrow", {"block": 256}, "block", {256, 128}),
    ],
)
def test_a_refused_shape_names_the_limit_and_the_value(stream, name, fields, word, numbers):
    with pytest.raises(CUDAError, match=word) as error:
        launch(stream, LaunchConfig(**{"grid": 1, "block": 1, **fields}), compile_kernel(SOURCE, name))
    assert numbers <= numbers_in(error)


@pytest.mark.extension
def test_limits_of_the_device_and_the_kernel_are_named(device, stream, empty):
    shared = device.properties.max_shared_memory_per_block_optin
    with pytest.raises(CUDAError, match="shared memory") as error:
        launch(stream, LaunchConfig(grid=1, block=1, shmem_size=shared + 1), empty)
    assert {shared, shared + 1} <= numbers_in(error)

    resident = empty.occupancy.max_active_blocks_per_multiprocessor(256, 0) * device.properties.multiprocessor_count
    launch(stream, LaunchConfig(grid=resident, block=256, is_cooperative=True), empty)
    with pytest.raises(ValueError, match=r"(?i)cooperative") as error:
        launch(stream, LaunchConfig(grid=resident + 1, block=256, is_cooperative=True), empty)
    assert {resident, resident + 1} <= numbers_in(error)

    hungry = compile_kernel(SOURCE, "hungry")
    with pytest.raises(CUDAError, match="register") as error:
        launch(stream, LaunchConfig(grid=1, block=1024), hungry, device.allocate(384, stream=stream))
    assert {1024, hungry.attributes.max_threads_per_block} <= numbers_in(error)


@pytest.mark.extension
def test_large_shared_memory_needs_no_opt_in(device, stream):
    reverse, largest = compile_kernel(SOURCE, "reverse"), device.properties.max_shared_memory_per_block_optin
    data = device.allocate(4, stream=stream)
    for size in (50000, largest, 50000):
        launch(stream, LaunchConfig(grid=1, block=1, shmem_size=size), reverse, data, 1)
        assert reverse.attributes.max_dynamic_shared_size_bytes >= size
    stream.sync()


@pytest.mark.gpu
@pytest.mark.extension
def test_a_kernel_can_use_all_the_shared_memory(device, stream):
    values = np.arange(device.properties.max_shared_memory_per_block_optin // 4, dtype="i4")
    data = device.allocate(values.nbytes, stream=stream)
    write(data, values, stream)
    config = LaunchConfig(grid=1, block=256, shmem_size=values.nbytes)
    launch(stream, config, compile_kernel(SOURCE, "reverse"), data, values.size)
    assert read(data, stream) == values[::-1].tobytes()


@pytest.mark.extension
def test_a_device_without_clusters_or_cooperative_launches_says_so():
    source = """
        from cuda.core import CUDAError, Device, LaunchConfig, launch
        from cuda.core.graph import GraphDefinition
        from support import compile_kernel
        Device().set_current()
        kernel, stream = compile_kernel('extern "C" __global__ void empty() {}', "empty"), Device().create_stream()
        for feature in ({"cluster": 2}, {"is_cooperative": True}):
            for use in (lambda *rest: launch(stream, *rest), GraphDefinition().launch):
                try:
                    use(LaunchConfig(grid=1, block=1, **feature), kernel)
                except CUDAError as error:
                    print(error)
    """
    output = run_script(source, attributes={"CLUSTER_LAUNCH": 0, "COOPERATIVE_LAUNCH": 0}).stdout
    assert (output.count("need compute capability 9.0"), output.count("no cooperative launches")) == (2, 2)
