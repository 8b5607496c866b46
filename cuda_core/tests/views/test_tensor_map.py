import ctypes
import gc
import json
import struct
import sys

import numpy as np
import pytest

from arrays.producers import CUDA, Producer, stand_in
from cuda.core import Device, LaunchConfig, Program, TensorMapDescriptor, TensorMapDescriptorOptions, launch
from cuda.core.graph import GraphDefinition
from cuda.core.utils import StridedMemoryView
from support import busy, compile_kernel, gpu_library, read, run_script, write

KERNELS = r"""
struct alignas(128) Map { char bytes[128]; };

// One thread starts a copy, waits a bounded time for it, and writes the tile out. A time-out writes nothing.
template <class Start>
__device__ void load(char* out, unsigned size, Start start) {
    __shared__ alignas(1024) char tile[4096];
    __shared__ unsigned long long barrier;
    unsigned to = __cvta_generic_to_shared(tile), signal = __cvta_generic_to_shared(&barrier), done = 0;
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" :: "r"(signal) : "memory");
    asm volatile("fence.proxy.async;" ::: "memory");
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(signal), "r"(size) : "memory");
    start(to, signal);
    for (long long begin = clock64(); !done && clock64() - begin < 2000000000;) {
        asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
                     : "=r"(done) : "r"(signal) : "memory");
    }
    for (unsigned i = 0; done && i < size; i++) out[i] = tile[i];
}

extern "C" __global__ void tiled(const __grid_constant__ Map map, char* out, int size, int x, int y) {
    load(out, size, [&](unsigned to, unsigned signal) {
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%0], [%1, {%3, %4}], [%2];" :: "r"(to), "l"(&map), "r"(signal), "r"(x), "r"(y) : "memory");
    });
}

extern "C" __global__ void im2col(const __grid_constant__ Map map, char* out, int size, int w, int h, int dw, int dh) {
    load(out, size, [&](unsigned to, unsigned signal) {
        asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
                     " [%0], [%1, {%3, %4, %5, %3}], [%2], {%6, %7};"
                     :: "r"(to), "l"(&map), "r"(signal), "r"(0), "r"(w), "r"(h), "h"((short)dw), "h"((short)dh)
                     : "memory");
    });
}
"""
MATRIX = np.random.default_rng(0).random((40, 64), "f4")
extension = pytest.mark.extension


@pytest.fixture(autouse=True)
def _hopper(device):
    if device.compute_capability < (9, 0):
        pytest.skip("needs compute capability 9.0")


@pytest.fixture
def view(device, stream):
    """Makes a view of a new buffer, with any shape and strides."""

    def make(shape=(32, 64), dtype="f4", strides=None, size=1 << 16):
        return StridedMemoryView.from_buffer(
            device.allocate(size, stream=stream), shape, strides, dtype=np.dtype(dtype)
        )

    return make


def upload(device, stream, values):
    buffer = device.allocate(values.nbytes, stream=stream)
    write(buffer, values, stream)
    return StridedMemoryView.from_buffer(buffer, values.shape, dtype=values.dtype)


def load(device, stream, name, tensor_map, shape, *coordinates):
    out = device.allocate(4 * int(np.prod(shape)), stream=stream)
    out.fill(255, stream=stream)
    numbers = map(np.int32, (out.size, *coordinates))
    launch(stream, LaunchConfig(grid=1, block=1), compile_kernel(KERNELS, name), tensor_map, out, *numbers)
    return np.frombuffer(read(out, stream), "f4").reshape(shape)


def encoded(fake):
    fake.library.fake_last_tensor_map.restype = ctypes.c_char_p
    return json.loads(fake.library.fake_last_tensor_map())


@extension
@pytest.mark.gpu
def test_a_graph_node_loads_through_a_dropped_map(device, stream):
    out, tensor_map = device.allocate(4 * 8 * 16, stream=stream), upload(device, stream, MATRIX).as_tensor_map((8, 16))
    one, tiled = LaunchConfig(grid=1, block=1), compile_kernel(KERNELS, "tiled")
    graph = GraphDefinition().launch(one, tiled, tensor_map, out, out.size, 8, 3).graph.instantiate()
    del tensor_map
    other = upload(device, stream, -MATRIX)  # It would get the array's memory.
    graph.launch(stream)
    assert read(out, stream) == MATRIX[3:11, 8:24].tobytes()
    del other


@pytest.mark.gpu
@pytest.mark.parametrize(("row", "column"), [(3, 8), (36, 56)], ids=["inside", "over the edge"])
def test_a_tiled_load_matches_numpy(device, stream, row, column):
    tensor_map = upload(device, stream, MATRIX).as_tensor_map((8, 16))
    expected = np.pad(MATRIX, (0, 16))[row : row + 8, column : column + 16]
    np.testing.assert_array_equal(load(device, stream, "tiled", tensor_map, (8, 16), column, row), expected)


@extension
@pytest.mark.gpu
def test_a_load_from_a_slice_skips_rows_by_element_strides(device, stream):
    tensor_map = TensorMapDescriptor.from_tiled(
        upload(device, stream, MATRIX)[2:, 4:36], (12, 8), element_strides=(3, 1)
    )
    np.testing.assert_array_equal(load(device, stream, "tiled", tensor_map, (4, 8), 4, 1), MATRIX[3:15:3, 8:16])


@extension
@pytest.mark.gpu
@pytest.mark.parametrize("span", [32, 64, 128])
def test_a_swizzled_load_matches_numpy(device, stream, span):
    shape = (16, span // 4)
    tensor_map = upload(device, stream, MATRIX).as_tensor_map(shape, swizzle=f"swizzle_{span}b")
    chunks = MATRIX[:16, : span // 4].reshape(-1, 4)
    index = np.arange(len(chunks))
    expected = chunks[index ^ (index // 8 % (span // 16))].reshape(shape)
    np.testing.assert_array_equal(load(device, stream, "tiled", tensor_map, shape, 0, 0), expected)


@extension
@pytest.mark.gpu
def test_an_im2col_load_matches_numpy(device, stream):
    images = np.random.default_rng(0).random((2, 5, 6, 8), "f4")
    tensor_map = TensorMapDescriptor.from_im2col(upload(device, stream, images), (-1, -2), (-2, -1), 8, 48)
    # The walk covers rows -1 to 2 and columns -2 to 4, and the tap is two rows down and one column along.
    padded = np.pad(images, [(0, 0), (0, 0), (1, 0), (0, 0)])
    expected = padded[:, 1:5, 0:7].reshape(-1, 8)[:48]
    np.testing.assert_array_equal(load(device, stream, "im2col", tensor_map, (48, 8), -2, -1, 1, 2), expected)


@extension
@pytest.mark.gpu
def test_a_replaced_address_is_the_one_loaded_from(device, stream):
    tensor_map = upload(device, stream, MATRIX).as_tensor_map((8, 16))
    tensor_map.replace_address(upload(device, stream, -MATRIX))
    np.testing.assert_array_equal(load(device, stream, "tiled", tensor_map, (8, 16), 0, 0), -MATRIX[:8, :16])


@extension
@pytest.mark.gpu
@pytest.mark.unsanitized
def test_a_launch_follows_the_stream_of_a_foreign_array(device, stream):
    cupy = gpu_library("cupy")
    array, values = cupy.zeros(MATRIX.shape, "f4"), cupy.asarray(MATRIX)
    tensor_map = TensorMapDescriptor.from_tiled(array, (8, 16))
    kernel, out = compile_kernel(KERNELS, "tiled"), device.allocate(512, stream=stream)
    launch(stream, LaunchConfig(grid=1, block=1), kernel, tensor_map, out, 512, 0, 0)
    device.sync()
    producer = device.create_stream()
    with cupy.cuda.ExternalStream(int(producer.handle)), busy(producer):
        array.data.copy_from_device_async(values.data, array.nbytes, cupy.cuda.get_current_stream())
        launch(stream, LaunchConfig(grid=1, block=1), kernel, tensor_map, out, 512, 0, 0)
    assert read(out, stream) == MATRIX[:8, :16].tobytes()


@extension
@pytest.mark.gpu
def test_a_kernel_takes_cudas_own_type(device, stream):
    source = KERNELS.replace("struct alignas(128) Map { char bytes[128]; };", "using Map = CUtensorMap;")
    kernel = Program(f"#include <cuda.h>\n{source}").compile().get_kernel("tiled")
    assert "CUtensorMap" in str(kernel.signature)
    out = device.empty((8, 16), "f4", stream=stream)
    tensor_map = device.to_device(MATRIX, stream=stream).as_tensor_map((8, 16))
    launch(stream, LaunchConfig(grid=1, block=1), kernel, tensor_map, out, 512, 8, 3)
    np.testing.assert_array_equal(out.to_numpy(stream=stream), MATRIX[3:11, 8:24])


@extension
@pytest.mark.fake
@pytest.mark.parametrize("route", ["torch", "cupy", "interface", "dlpack"])
def test_a_launch_is_ordered_with_any_kind_of_array(route, device, stream, view, fake, monkeypatch):
    theirs, memory, library = device.create_stream(), view(), stand_in(route, monkeypatch)
    library.set_stream(theirs)
    array = Producer(memory.ptr, (4,), device=(CUDA, 0)) if route == "dlpack" else library.make(memory.ptr)
    tensor_map = TensorMapDescriptor.from_tiled(array, (4,))
    stream.sync()
    with fake.held(theirs):
        launch(stream, LaunchConfig(grid=1, block=1), compile_kernel(KERNELS, "tiled"), tensor_map, 0, 0, 0, 0)
        assert array.streams[-1] == int(stream.handle) if route == "dlpack" else not stream.is_done


@extension
def test_bfloat16_needs_no_ml_dtypes(view, monkeypatch):
    from cuda.core._arrays import dtypes

    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    dtypes._known_dtypes.clear()
    memory = view()
    array = Producer(memory.ptr, (8, 8), dtype=(4, 16, 1), device=(CUDA, 0))
    assert "BFLOAT16" in repr(TensorMapDescriptor.from_tiled(array, (8, 8)))


@extension
def test_a_blank_descriptor_has_no_bytes():
    with pytest.raises(RuntimeError, match="from_tiled"):
        bytes(TensorMapDescriptor.__new__(TensorMapDescriptor))


def test_a_descriptor_describes_itself(device, view):
    tensor_map = view().as_tensor_map(options=TensorMapDescriptorOptions([8, 16]))
    assert repr(tensor_map) == "TensorMapDescriptor(tiled, rank=2, dtype=FLOAT32, swizzle=NONE)"
    assert tensor_map.device == device
    with pytest.raises(RuntimeError):
        TensorMapDescriptor()


@pytest.mark.parametrize(
    ("shape", "box"), [((64,), (32,)), ((1, 3), (1, 4)), ((2, 3, 4, 5, 8), (1, 2, 3, 4, 8))], ids=["1", "2", "5"]
)
@extension
def test_every_rank_is_accepted(view, shape, box):
    assert f"rank={len(shape)}" in repr(view(shape).as_tensor_map(box))


@pytest.mark.fake
def test_axes_reach_the_driver_in_reverse(view, fake):
    array = view((3, 10, 24), "f2", (512, 32, 1))
    array.as_tensor_map((2, 4, 8), element_strides=(1, 2, 1))
    expected = {"type": 6, "address": array.ptr, "shape": [24, 10, 3], "strides": [64, 1024], "box": [8, 4, 2]}
    assert encoded(fake).items() >= {**expected, "steps": [1, 2, 1]}.items()


@extension
@pytest.mark.fake
def test_choices_and_corners_reach_the_driver(view, fake):
    choices = {"interleave": "interleave_32b", "swizzle": "swizzle_32b", "l2_promotion": "l2_256b"}
    fields = {"oob_fill": "nan_request_zero_fma", "data_type": "tfloat32", **choices}
    TensorMapDescriptor.from_im2col(view((2, 5, 6, 8)), (-1, -2), (-3, 0), 8, 16, **fields)
    expected = {"lower": [-2, -1], "upper": [0, -3], "channels": 8, "pixels": 16, "type": 11}
    assert encoded(fake).items() >= {**expected, "interleave": 2, "swizzle": 1, "promotion": 3, "fill": 1}.items()


@extension
@pytest.mark.driver(12080)
def test_im2col_wide_passes_its_arguments_on_blackwell():
    script = """
        import ctypes
        from cuda.core import Device, TensorMapDescriptor
        from support import FakeDriver
        array = Device().empty((2, 5, 6, 16), "f2", stream=Device().default_stream)
        TensorMapDescriptor.from_im2col_wide(array, -300, 2, 16, 32, mode="w128")
        last = FakeDriver().library.fake_last_tensor_map
        last.restype = ctypes.c_char_p
        print(last().decode())
    """
    seen = json.loads(run_script(script, attributes={"COMPUTE_CAPABILITY_MAJOR": 10}).stdout)
    expected = {"lower": -300, "upper": 2, "channels": 16, "pixels": 32, "mode": 1, "swizzle": 3}
    assert seen.items() >= {**expected, "shape": [16, 6, 5, 2], "strides": [32, 192, 960]}.items()


@extension
@pytest.mark.parametrize(
    ("major", "call", "needed"),
    [(8, "from_tiled(array, (1, 1, 8))", "9.0"), (9, "from_im2col_wide(array, 0, 0, 8, 8)", "10.0")],
)
def test_an_older_device_is_told_what_it_lacks(major, call, needed):
    script = f"""
        import pytest
        from cuda.core import CUDAError, Device, TensorMapDescriptor
        array = Device().empty((2, 5, 8), "f2", stream=Device().default_stream)
        with pytest.raises(CUDAError, match="needs compute capability {needed} or later, but device 0 is sm_{major}0"):
            TensorMapDescriptor.{call}
    """
    run_script(script, attributes={"COMPUTE_CAPABILITY_MAJOR": major})


@extension
@pytest.mark.parametrize(
    ("layout", "box", "fields", "message"),
    [
        ({"shape": ()}, (), {}, "needs rank 1 to 5"),
        ({"shape": (2,) * 5 + (4,)}, (1,) * 5 + (4,), {}, "needs rank 1 to 5"),
        ({}, (8, 8), {"interleave": "interleave_16b"}, "needs rank 3 to 5"),
        ({"shape": (0, 8)}, (8, 8), {}, r"shape\[0\] must be from 1"),
        ({"strides": (1, 32)}, (8, 8), {}, "last axis must be contiguous"),
        ({"shape": (8, 6)}, (8, 4), {}, "axis 0 is 24 bytes.*multiple of 16"),
        ({"shape": (2, 2, 4)}, (1, 1, 4), {"interleave": "interleave_32b"}, "axis 1 is 16 bytes.*multiple of 32"),
        ({"shape": (2, 2, 8)}, (1, 1, 8), {"interleave": "interleave_32b"}, "needs swizzle=SWIZZLE_32B"),
        ({}, (8,), {}, "box_dim must have 2 elements"),
        ({}, (257, 8), {}, r"box_dim\[0\] must be from 1 to 256"),
        ({}, (256, 256), {}, "262144 bytes.*shared memory"),
        ({}, (8, 6), {}, "24 bytes, but must be a multiple of 16"),
        ({}, (8, 32), {"swizzle": "swizzle_64b"}, "128 bytes, which is wider than SWIZZLE_64B"),
        ({}, (8, 8), {"element_strides": (9, 1)}, "from 1 to 8"),
        ({}, (8, 8), {"element_strides": (1,)}, "element_strides must have 2 elements"),
        ({"dtype": "i4"}, (8, 8), {"oob_fill": "nan_request_zero_fma"}, "only for floating-point"),
        ({"dtype": "i2"}, (8, 8), {}, "no int16 elements.*uint16"),
        ({}, (8, 16), {"data_type": np.uint8}, "UINT8 has 1 bytes.*have 4"),
    ],
)
def test_each_tiled_rule_is_named(view, layout, box, fields, message):
    with pytest.raises(ValueError, match=message):
        view(**layout).as_tensor_map(box, **fields)


@extension
@pytest.mark.parametrize(
    ("shape", "arguments", "message"),
    [
        ((5, 8), ((), (), 8, 8), "needs rank 3 to 5"),
        ((2, 5, 6, 8), ((0,), (0,), 8, 8), "must have 2 elements"),
        ((2, 5, 6, 8), ((-129, 0), (0, 0), 8, 8), "from -128 to 127"),
        ((2, 2, 5, 6, 8), ((0, 0, 0), (0, 16, 0), 8, 8), "from -16 to 15"),
        ((2, 5, 6, 8), ((2, 0), (-3, 0), 8, 8), "leave no pixels"),
        ((2, 5, 6, 8), ((0, 0), (0, 0), 260, 8), "channels_per_pixel must be from 1 to 256"),
        ((2, 5, 6, 8), ((0, 0), (0, 0), 256, 1024), "1048576 bytes.*shared memory"),
        ((2, 5, 6, 8), ((0, 0), (0, 0), 8, 1025), "pixels_per_column must be from 1 to 1024"),
    ],
)
def test_each_im2col_rule_is_named(view, shape, arguments, message):
    with pytest.raises(ValueError, match=message):
        TensorMapDescriptor.from_im2col(view(shape), *arguments)


@extension
def test_bad_arrays_are_named(view):
    for array, message in [(view()[:, 1:], "aligned to 16 bytes"), (view()[::-1], "is -256 bytes"), (MATRIX, "device")]:
        with pytest.raises(ValueError, match=message):
            TensorMapDescriptor.from_tiled(array, (8, 8))
    with pytest.raises(ValueError, match="needs SWIZZLE_64B or SWIZZLE_128B"):
        TensorMapDescriptor.from_im2col_wide(view((2, 5, 8)), 0, 0, 8, 8, swizzle="none")


@extension
@pytest.mark.fake
def test_the_limits_of_size_stride_and_address_are_named_before_the_driver_is_asked(view, fake):
    memory, wide = view(), {"interleave": "interleave_32b", "swizzle": "swizzle_32b"}
    for offset, shape, strides, fields, message in [
        (0, (2**32 + 1, 8), (0, 1), {}, r"shape\[0\] must be from 1 to 4294967296"),
        (0, (2, 8), (2**38, 1), {}, rf"axis 0 is {2**40} bytes"),
        (16, (2, 2, 8), None, wide, "aligned to 32 bytes"),
    ]:
        array = Producer(memory.ptr + offset, shape, strides, device=(CUDA, 0))
        with pytest.raises(ValueError, match=message):
            TensorMapDescriptor.from_tiled(array, (*[1] * (len(shape) - 1), 8), **fields)
    assert "cuTensorMapEncodeTiled" not in fake.calls()
    memory.as_tensor_map((8, 8))
    assert "cuTensorMapEncodeTiled" in fake.calls()


@pytest.mark.parametrize(
    "arguments",
    [{}, {"box_dim": (8, 8), "swizzle": 1}, {"box_dim": (8, 8), "options": TensorMapDescriptorOptions((8, 8))}],
    ids=["no box", "a bare number", "both forms"],
)
def test_malformed_calls_are_type_errors(view, arguments):
    with pytest.raises(TypeError):
        view().as_tensor_map(**arguments)


@extension
def test_a_refused_replacement_changes_nothing(view):
    tensor_map = view().as_tensor_map((8, 8))
    before = bytes(tensor_map)
    for array, message in [(view((4, 4), size=64), "spans 8192 bytes.*only 64"), (view()[:, 1:], "aligned")]:
        with pytest.raises(ValueError, match=message):
            tensor_map.replace_address(array)
    assert bytes(tensor_map) == before and len(before) == 128


@extension
@pytest.mark.fake
def test_a_launch_takes_the_map_by_value_and_keeps_its_array(device, stream, view, fake):
    first, second = view(size=1 << 24), view(size=1 << 24)
    address, tensor_map, other = first.ptr, first.as_tensor_map((8, 8)), device.create_stream()
    del first
    gc.collect()
    assert view(size=1 << 24).ptr != address
    with fake.held(other):
        launch(other, LaunchConfig(grid=1, block=1), compile_kernel(KERNELS, "tiled"), tensor_map, 0, 0, 0, 0)
        tensor_map.replace_address(second)
        assert fake.last_launch.arguments[0] == struct.pack("Q120x", address)
        assert bytes(tensor_map) == struct.pack("Q120x", second.ptr)
        assert fake.is_live(address) and not stream.is_done  # The free waits for the launch.


@extension
def test_a_pointer_parameter_does_not_take_a_map(stream, view):
    kernel = compile_kernel('extern "C" __global__ void f(void* map) {}', "f")
    with pytest.raises(TypeError, match="TensorMapDescriptor of 128 bytes"):
        launch(stream, LaunchConfig(grid=1, block=1), kernel, view().as_tensor_map((8, 8)))


@extension
@pytest.mark.multi_gpu
def test_a_map_stays_with_its_array_s_device(stream, view):
    other = Device(1)
    tensor_map = other.empty((32, 64), "f4", stream=other.create_stream()).as_tensor_map((8, 8))
    assert tensor_map.device == other
    with pytest.raises(ValueError, match="on device 0, but the map is for device 1"):
        tensor_map.replace_address(view())
    with pytest.raises(ValueError, match="device 0 cannot reach"):
        launch(stream, LaunchConfig(grid=1, block=1), compile_kernel(KERNELS, "tiled"), tensor_map, 0, 0, 0, 0)
