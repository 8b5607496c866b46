import gc

import pytest

from cuda.core import CUDAError, Device, Kernel, LaunchConfig, ObjectCode
from support import call, compile_cubin, compile_kernel, driver, run_script

SOURCE = """
struct Pair { short tag; double value; };
extern "C" __global__ void none() {}
extern "C" __global__ void mixed(char a, double b, Pair c, int d, float* out) { *out = a + b + c.value + d; }
extern "C" __global__ void __launch_bounds__(256) tile(int* data) {
    __shared__ int cells[256];
    cells[threadIdx.x] = data[threadIdx.x];
    __syncthreads();
    data[threadIdx.x] = cells[255 - threadIdx.x];
}
extern "C" __global__ void __cluster_dims__(2, 1, 1) paired() {}
"""
PLAIN = SOURCE.replace("__cluster_dims__(2, 1, 1)", "")

NUMBERS = """max_threads_per_block shared_size_bytes const_size_bytes local_size_bytes num_regs ptx_version
binary_version max_dynamic_shared_size_bytes preferred_shared_memory_carveout required_cluster_width
required_cluster_height required_cluster_depth cluster_scheduling_policy_preference"""
FLAGS = "cache_mode_ca cluster_size_must_be_set non_portable_cluster_size_allowed"


@pytest.fixture
def code(device):
    return ObjectCode.from_cubin(compile_cubin(SOURCE if device.properties.cluster_launch else PLAIN))


@pytest.fixture
def tile(code):
    return code.get_kernel("tile")


def raw_attribute(kernel, name, device=0):
    which = getattr(driver.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name.upper()}")
    return call(driver.cuKernelGetAttribute, which, kernel.handle, device)


def as_function(kernel):
    return driver.CUfunction(int(kernel.handle))


def test_a_kernel_wraps_the_drivers(code, tile):
    assert isinstance(tile.handle, driver.CUkernel)
    assert call(driver.cuKernelGetName, tile.handle) == b"tile"
    assert repr(tile) == f"<Kernel handle={int(tile.handle):#x}>"
    assert tile == code.get_kernel(b"tile") != code.get_kernel("none")


def test_a_missing_kernel_is_not_found(code):
    with pytest.raises(CUDAError, match="NOT_FOUND"):
        code.get_kernel("absent")


def test_arguments_info_gives_offsets_and_sizes(code):
    mixed, none = code.get_kernel("mixed"), code.get_kernel("none")
    assert [(info.offset, info.size) for info in mixed.arguments_info] == [(0, 1), (8, 8), (16, 16), (32, 4), (40, 8)]
    assert repr(mixed.arguments_info[0]) == "ParamInfo(offset=0, size=1)"
    assert (mixed.num_arguments, none.num_arguments, none.arguments_info) == (5, 0, [])


@pytest.mark.parametrize("name", ["tile", "paired"])
def test_attributes_are_the_drivers(code, name):
    kernel = code.get_kernel(name)
    for kind, names in ((int, NUMBERS), (bool, FLAGS)):
        values = {name: getattr(kernel.attributes, name) for name in names.split()}
        assert values == {name: raw_attribute(kernel, name) for name in values}
        assert set(map(type, values.values())) == {kind}


def test_attributes_show_what_the_source_says(device, tile):
    for attributes in (tile.attributes, tile.attributes[0], tile.attributes[device]):
        assert (attributes.max_threads_per_block, attributes.shared_size_bytes) == (256, 1024)
        assert attributes.binary_version == int(device.arch)
    with pytest.raises(ValueError, match="99"):
        _ = tile.attributes[99].num_regs


def test_an_attribute_that_the_driver_lacks_names_the_version():
    source = """
        from cuda.core import Device
        from support import compile_kernel
        Device().set_current()
        try:
            compile_kernel('extern "C" __global__ void k() {}', "k").attributes.device_node_update_supported
        except NotImplementedError as error:
            print(error)
    """
    assert "13.3" in run_script(source, driver_version=13000).stdout


def test_from_handle_gives_a_working_kernel(code, tile):
    for kernel in (Kernel.from_handle(int(tile.handle)), Kernel.from_handle(int(tile.handle), code)):
        assert kernel == tile
        assert (kernel.num_arguments, kernel.attributes.max_threads_per_block) == (1, 256)
    with pytest.raises(TypeError):
        Kernel.from_handle("tile")


def test_a_kernel_and_its_parts_keep_the_library_loaded(device):
    kernel, attributes, occupancy = (compile_kernel(PLAIN, "tile") for _ in range(3))
    attributes, occupancy = attributes.attributes, occupancy.occupancy
    gc.collect()
    device.sync()
    assert kernel.attributes.shared_size_bytes == attributes.shared_size_bytes == 1024
    assert occupancy.max_active_blocks_per_multiprocessor(256, 0) > 0


def test_occupancy_is_the_drivers(tile):
    occupancy, function = tile.occupancy, as_function(tile)
    assert occupancy.max_active_blocks_per_multiprocessor(64, 20000) == call(
        driver.cuOccupancyMaxActiveBlocksPerMultiprocessor, function, 64, 20000
    )
    assert occupancy.available_dynamic_shared_memory_per_block(6, 128) == call(
        driver.cuOccupancyAvailableDynamicSMemPerBlock, function, 6, 128
    )
    for limit, block in ((0, 256), (128, 128)):
        best = occupancy.max_potential_block_size(30000, limit)
        assert best.max_block_size == block
        per_multiprocessor = occupancy.max_active_blocks_per_multiprocessor(block, 30000)
        assert best.min_grid_size == per_multiprocessor * Device().properties.multiprocessor_count


# NVIDIA's package takes the function's address as `_ptr`, although in cuda-bindings that is where the value is stored.
@pytest.mark.parametrize("keyword", ["_ptr", pytest.param("init_value", marks=pytest.mark.extension)])
def test_shared_memory_can_depend_on_the_block_size(keyword):
    source = f"""
        import ctypes
        from cuda.core import Device
        from support import compile_kernel, driver

        Device().set_current()
        best = compile_kernel('extern "C" __global__ void k() {{}}', "k").occupancy.max_potential_block_size
        asked = set()
        function = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_int)(lambda block: asked.add(block) or 30000)
        pointer = driver.CUoccupancyB2DSize({keyword}=ctypes.cast(function, ctypes.c_void_p).value)
        print(best(pointer, 128) == best(30000, 128) != best(0, 128), 128 in asked)
    """
    assert run_script(source).stdout == "True True\n"


def test_cluster_occupancy(device, stream, tile):
    if not device.properties.cluster_launch:
        pytest.skip("needs thread-block clusters")
    pairs, fours = (LaunchConfig(grid=8, cluster=size, block=256) for size in (2, 4))
    assert tile.occupancy.max_potential_cluster_size(LaunchConfig(grid=64, block=256), stream=stream) >= 8
    counts = [tile.occupancy.max_active_clusters(config, stream=stream) for config in (pairs, fours)]
    assert counts[0] > counts[1] > 0


def test_occupancy_refuses_nonsense(tile):
    with pytest.raises(CUDAError):
        tile.occupancy.max_active_blocks_per_multiprocessor(0, 0)
    with pytest.raises(OverflowError):
        tile.occupancy.max_potential_block_size(-1, 0)
    with pytest.raises(TypeError):
        tile.occupancy.max_potential_block_size("much", 0)
    with pytest.raises(TypeError):
        tile.occupancy.max_active_clusters(LaunchConfig(grid=1, block=1), stream=None)


@pytest.mark.extension
def test_from_handle_takes_the_bindings_type(tile):
    assert Kernel.from_handle(tile.handle) == tile


@pytest.mark.extension
def test_writable_attributes_reach_the_driver(tile):
    for name, value in {"max_dynamic_shared_size_bytes": 50000, "preferred_shared_memory_carveout": 50}.items():
        assert getattr(tile.attributes, name) != value
        setattr(tile.attributes, name, value)
        assert getattr(tile.attributes, name) == raw_attribute(tile, name) == value
    with pytest.raises(AttributeError):
        tile.attributes.num_regs = 1
    with pytest.raises(CUDAError):
        tile.attributes.max_dynamic_shared_size_bytes = 1 << 30


@pytest.mark.extension
@pytest.mark.multi_gpu
def test_attributes_are_set_for_one_device(tile):
    tile.attributes[1].preferred_shared_memory_carveout = 25
    assert [raw_attribute(tile, "preferred_shared_memory_carveout", device) for device in (0, 1)] == [-1, 25]
    with Device(1):
        assert tile.attributes.preferred_shared_memory_carveout == 25
