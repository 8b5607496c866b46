import copy
import gc
import struct

import numpy as np
import pytest

from cuda.core import Device, LaunchConfig, launch
from cuda.core.graph import GraphDefinition
from cuda.core.texture import (
    MipmappedArrayOptions,
    OpaqueArrayOptions,
    ResourceDescriptor,
    SurfaceObject,
    TextureObject,
    TextureObjectOptions,
)
from support import FakeDriver, call, compile_kernel, driver, read, write

KERNELS = """
extern "C" __global__ void sample(cudaTextureObject_t texture, const float3* at, float* out) {
    float3 p = at[threadIdx.x];
    out[threadIdx.x] = tex2D<float>(texture, p.x, p.y);
}
extern "C" __global__ void sample_3d(cudaTextureObject_t texture, const float3* at, float* out) {
    float3 p = at[threadIdx.x];
    out[threadIdx.x] = tex3D<float>(texture, p.x, p.y, p.z);
}
extern "C" __global__ void sample_level(cudaTextureObject_t texture, const float3* at, float* out) {
    float3 p = at[threadIdx.x];
    out[threadIdx.x] = tex2DLod<float>(texture, p.x, p.y, p.z);
}
extern "C" __global__ void fetch(cudaTextureObject_t texture, const float3* at, float* out) {
    int2 pair = tex1Dfetch<int2>(texture, (int)at[threadIdx.x].x);
    out[threadIdx.x] = pair.x - pair.y;
}
extern "C" __global__ void paint(cudaSurfaceObject_t surface) {
    int x = threadIdx.x, y = threadIdx.y;
    surf2Dwrite(2 * surf2Dread<float>(surface, 4 * x, y) + 100 * y + x, surface, 4 * x, y);
}
"""
FLOATS = {"format": "float32", "num_channels": 1}
IMAGE = np.random.default_rng(0).random((6, 8), "f4")


def array_of(device, stream, values, **options):
    array = device.create_opaque_array(OpaqueArrayOptions(values.shape[::-1], values.dtype, 1, **options))
    array.copy_from(values, stream=stream)
    return ResourceDescriptor.from_opaque_array(array)


def texture_of(device, resource, **options):
    return device.create_texture_object(resource=resource, options=TextureObjectOptions(**options))


def upload(device, stream, values):
    buffer = device.allocate(values.nbytes, stream=stream)
    write(buffer, values, stream)
    return buffer


def sample(device, stream, name, texture, x, y=0, z=0):
    points = np.stack(np.broadcast_arrays(x, y, z), axis=-1).astype("f4").reshape(-1, 3)
    at, out = upload(device, stream, points), device.allocate(4 * len(points), stream=stream)
    launch(stream, LaunchConfig(grid=1, block=len(points)), compile_kernel(KERNELS, name), texture, at, out)
    return np.frombuffer(read(out, stream), "f4")


def bilinear(image, x, y, mode):
    padded = np.pad(image.astype("f8"), 4, **mode)
    (i, a), (j, b) = (divmod(coordinate + 3.5, 1) for coordinate in (x, y))
    i, j = i.astype(int), j.astype(int)
    top, bottom = ((1 - a) * padded[row, i] + a * padded[row, i + 1] for row in (j, j + 1))
    return (1 - b) * top + b * bottom


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("mode", "padding"),
    [
        ("clamp", {"mode": "edge"}),
        ("wrap", {"mode": "wrap"}),
        ("mirror", {"mode": "symmetric"}),
        ("border", {"constant_values": 0.5}),
    ],
)
def test_linear_filtering_matches_numpy(device, stream, mode, padding):
    options = {"address_mode": mode, "filter_mode": "linear", "normalized_coords": True, "border_color": (0.5,) * 4}
    texture = texture_of(device, array_of(device, stream, IMAGE), **options)
    x, y = np.random.default_rng(1).uniform(-2, [10, 8], (256, 2)).T
    found = sample(device, stream, "sample", np.uint64(texture.handle), x / 8, y / 6)
    np.testing.assert_allclose(found, bilinear(IMAGE, x, y, padding), atol=3 / 256)  # The weights have 8 bits.


@pytest.mark.gpu
@pytest.mark.extension
def test_a_volume_of_bytes_reads_as_normalized_floats(device, stream):
    volume = np.random.default_rng(0).integers(0, 256, (3, 5, 7), "u1")
    texture = texture_of(device, array_of(device, stream, volume), read_mode="normalized_float")
    z, y, x = np.indices(volume.shape) + 0.5
    np.testing.assert_allclose(sample(device, stream, "sample_3d", texture, x, y, z), volume.ravel() / 255, atol=1e-6)


@pytest.mark.gpu
def test_mipmap_levels_are_blended(device, stream):
    mipmap = device.create_mipmapped_array(MipmappedArrayOptions((8, 8), "float32", 1, 3))
    for level, value in enumerate([1, 2, 4]):
        mipmap.get_level(level).copy_from(np.full((8 >> level, 8 >> level), value, "f4"), stream=stream)
    options = {"normalized_coords": True, "mipmap_filter_mode": "linear", "max_mipmap_level_clamp": 2}
    resource = ResourceDescriptor.from_mipmapped_array(mipmap)
    texture = texture_of(device, resource, disable_trilinear_optimization=True, **options)
    found = sample(device, stream, "sample_level", np.uint64(texture.handle), 0.5, 0.5, [0, 0.5, 1, 1.5, 2, 3])
    np.testing.assert_allclose(found, [1, 1.5, 2, 3, 4, 4], atol=0.02)


@pytest.mark.gpu
def test_textures_read_linear_and_pitched_buffers(device, stream):
    pairs = np.random.default_rng(0).integers(0, 1000, (128, 2), "i4")
    linear = ResourceDescriptor.from_linear(upload(device, stream, pairs), format="int32", num_channels=2)
    texture = texture_of(device, linear)
    found = sample(device, stream, "fetch", np.uint64(texture.handle), np.arange(128))
    np.testing.assert_array_equal(found, pairs[:, 0] - pairs[:, 1])

    rows = upload(device, stream, np.pad(IMAGE, [(0, 0), (0, 24)]))
    texture = texture_of(device, ResourceDescriptor.from_pitch2d(rows, **FLOATS, width=8, height=6, pitch_bytes=128))
    y, x = np.indices(IMAGE.shape) + 0.5
    np.testing.assert_array_equal(sample(device, stream, "sample", np.uint64(texture.handle), x, y), IMAGE.ravel())


@pytest.mark.gpu
@pytest.mark.parametrize("by_handle", [True, pytest.param(False, marks=pytest.mark.extension)])
def test_a_surface_write_matches_numpy(device, stream, by_handle):
    resource = array_of(device, stream, IMAGE, is_surface_load_store=True)
    surface = device.create_surface_object(resource=resource)
    argument = np.uint64(surface.handle) if by_handle else surface
    launch(stream, LaunchConfig(grid=1, block=(8, 6)), compile_kernel(KERNELS, "paint"), argument)
    found = resource.source.copy_to(np.zeros_like(IMAGE), stream=stream)
    stream.sync()
    y, x = np.indices(IMAGE.shape)
    np.testing.assert_allclose(found, 2 * IMAGE + 100 * y + x, rtol=1e-6)


@pytest.mark.fake
def test_every_sampling_option_reaches_the_driver(device, stream):
    flags = dict.fromkeys(["normalized_coords", "srgb", "disable_trilinear_optimization", "seamless_cubemap"], True)
    levels = {"mipmap_level_bias": 0.5, "min_mipmap_level_clamp": 1, "max_mipmap_level_clamp": 2}
    options = {"address_mode": ("wrap", "border"), "filter_mode": "linear", "read_mode": "normalized_float"}
    resource = array_of(device, stream, IMAGE.astype("u1"))
    texture = texture_of(device, resource, max_anisotropy=4, border_color=(1, 2, 3, 4), **options, **flags, **levels)
    seen = call(driver.cuTexObjectGetTextureDesc, texture.handle)
    assert [int(mode) for mode in (*seen.addressMode, seen.filterMode, seen.mipmapFilterMode)] == [0, 3, 3, 1, 0]
    assert (seen.flags, seen.maxAnisotropy, seen.borderColor) == (0x72, 4, [1, 2, 3, 4])
    assert (seen.mipmapLevelBias, seen.minMipmapLevelClamp, seen.maxMipmapLevelClamp) == (0.5, 1, 2)
    plain = device.create_texture_object(resource=resource)
    assert call(driver.cuTexObjectGetTextureDesc, plain.handle).flags == driver.CU_TRSF_READ_AS_INTEGER


def test_descriptors_tell_their_fields_and_pass_them_on(device, stream):
    buffer = device.allocate(4096, stream=stream)
    linear = ResourceDescriptor.from_linear(buffer, format=np.int16, num_channels=2, size_bytes=64)
    assert repr(linear) == "ResourceDescriptor(kind='linear', format=INT16, num_channels=2, size_bytes=64)"
    assert (linear.source, linear.width) == (buffer, None)
    texture = texture_of(device, linear)
    assert (texture.resource, texture.device, texture.options.filter_mode) == (linear, device, "point")
    whole = call(driver.cuTexObjectGetResourceDesc, texture.handle)  # Its members do not keep it alive.
    seen = whole.res.linear
    assert (int(seen.devPtr), int(seen.format), seen.numChannels, seen.sizeInBytes) == (int(buffer.handle), 9, 2, 64)

    texture = texture_of(device, ResourceDescriptor.from_pitch2d(buffer, **FLOATS, width=5, height=3, pitch_bytes=64))
    whole = call(driver.cuTexObjectGetResourceDesc, texture.handle)
    seen = whole.res.pitch2D
    assert (int(seen.devPtr), seen.width, seen.height, seen.pitchInBytes) == (int(buffer.handle), 5, 3, 64)


@pytest.mark.parametrize(
    "fields",
    [
        {"size_bytes": 0},
        {"size_bytes": 6},
        {"size_bytes": 4100},
        {"width": 0, "height": 1, "pitch_bytes": 32},
        {"width": 9, "height": 1, "pitch_bytes": 32},
        {"width": 8, "height": 129, "pitch_bytes": 32},
    ],
)
def test_a_descriptor_must_fit_its_buffer(device, stream, fields):
    make = ResourceDescriptor.from_linear if "size_bytes" in fields else ResourceDescriptor.from_pitch2d
    with pytest.raises(ValueError):
        make(device.allocate(4096, stream=stream), **FLOATS, **fields)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"address_mode": "edge"}, ValueError),
        ({"address_mode": 3}, TypeError),
        ({"address_mode": ("wrap",) * 4}, ValueError),
        ({"filter_mode": "cubic"}, ValueError),
        ({"max_anisotropy": -1}, ValueError),
        ({"border_color": (1, 2)}, ValueError),
    ],
)
def test_bad_sampling_options_are_refused(device, stream, options, error):
    with pytest.raises(error):
        texture_of(device, array_of(device, stream, IMAGE), **options)


@pytest.mark.extension
def test_what_the_hardware_cannot_sample_is_named(device, stream):
    buffer = device.allocate(4096, stream=stream)
    with pytest.raises(ValueError, match="cannot read uint8 elements as they are"):
        texture_of(device, array_of(device, stream, IMAGE.astype("u1")), filter_mode="linear")
    with pytest.raises(ValueError, match="must be aligned"):
        texture_of(device, ResourceDescriptor.from_linear(buffer[4:], **FLOATS))
    with pytest.raises(ValueError, match=r"pitch_bytes must be a multiple.*not 20"):
        texture_of(device, ResourceDescriptor.from_pitch2d(buffer, **FLOATS, width=5, height=3, pitch_bytes=20))


def test_the_wrong_kind_of_resource_is_refused(device, stream):
    plain, buffer = array_of(device, stream, IMAGE), device.allocate(4096, stream=stream)
    for resource in (plain, ResourceDescriptor.from_linear(buffer, **FLOATS)):
        with pytest.raises(ValueError):
            device.create_surface_object(resource=resource)
    with pytest.raises(TypeError):
        device.create_texture_object(resource=plain.source)
    with pytest.raises(TypeError):
        ResourceDescriptor.from_opaque_array(buffer)
    plain.source.close()
    with pytest.raises(RuntimeError):
        texture_of(device, plain)
    for kind in (ResourceDescriptor, TextureObject, SurfaceObject):
        with pytest.raises(RuntimeError):
            kind()


@pytest.mark.fake
@pytest.mark.extension
def test_a_queued_launch_keeps_a_closed_surface_and_its_array(device, stream, fake):
    resource = array_of(device, stream, IMAGE, is_surface_load_store=True)
    surface = device.create_surface_object(resource=resource)
    handles = surface.handle, resource.source.handle
    with fake.held(stream):
        launch(stream, LaunchConfig(grid=1, block=1), compile_kernel(KERNELS, "paint"), surface)
        assert fake.last_launch.arguments == [struct.pack("Q", surface.handle)]
        resource.source.close()
        surface.close()
        assert all(map(fake.is_live, handles))
    stream.sync()
    assert not any(map(fake.is_live, handles))


@pytest.mark.fake
@pytest.mark.extension
def test_a_graph_keeps_what_it_captured_and_closing_spares_the_capture(device, stream, fake):
    kept, unused = (array_of(device, stream, IMAGE, is_surface_load_store=True) for _ in range(2))
    surface, kernel = device.create_surface_object(resource=kept), compile_kernel(KERNELS, "paint")
    handles, out = (surface.handle, kept.source.handle), device.allocate(IMAGE.nbytes, stream=stream)
    builder = device.create_graph_builder().begin_building()
    launch(builder, LaunchConfig(grid=1, block=1), kernel, surface)
    kept.source.copy_to(out, stream=builder)
    fake.clear_calls()
    for thing in (surface, kept.source, unused.source):
        thing.close()
    assert "cuArrayDestroy" not in fake.calls()
    graph = builder.end_building().complete()
    builder.close()
    graph.launch(stream)
    assert read(out, stream) == IMAGE.tobytes() and all(map(fake.is_live, handles))


@pytest.mark.fake
def test_a_texture_keeps_its_closed_buffer(device, stream, fake):
    buffer = device.allocate(1 << 24, stream=stream)
    address, texture = int(buffer.handle), texture_of(device, ResourceDescriptor.from_linear(buffer, **FLOATS))
    buffer.close()
    gc.collect()
    stream.sync()
    assert fake.is_live(address) and fake.is_live(texture)
    assert int(device.allocate(1 << 24, stream=stream).handle) != address


@pytest.mark.extension
def test_a_closed_or_misplaced_texture_is_no_argument(device, stream):
    texture, config = texture_of(device, array_of(device, stream, IMAGE)), LaunchConfig(grid=1, block=1)
    with pytest.raises(TypeError, match="argument 1 is a TextureObject"):
        launch(stream, config, compile_kernel("__global__ void f(float*) {}", "_Z1fPf"), texture)
    texture.close()
    with pytest.raises(RuntimeError, match="argument 1 is a TextureObject that has been closed"):
        launch(stream, config, compile_kernel(KERNELS, "paint"), texture)


@pytest.mark.extension
@pytest.mark.multi_gpu
def test_textures_stay_on_their_device(device, stream):
    other = Device(1)
    resource = array_of(other, other.create_stream(), IMAGE)
    with pytest.raises(ValueError, match="on device 1, so device 0"):
        texture_of(device, resource)
    with pytest.raises(ValueError, match="of device 1, but the launch is on device 0"):
        launch(stream, LaunchConfig(grid=1, block=1), compile_kernel(KERNELS, "paint"), texture_of(other, resource))


@pytest.mark.extension
def test_a_graph_node_keeps_a_closed_surface(device, stream):
    resource = array_of(device, stream, IMAGE, is_surface_load_store=True)
    with device.create_surface_object(resource=resource) as surface:
        config, handle = LaunchConfig(grid=1, block=(8, 6)), surface.handle
        graph = GraphDefinition().launch(config, compile_kernel(KERNELS, "paint"), surface).graph.instantiate()
    graph.launch(stream)
    found = resource.source.copy_to(np.zeros_like(IMAGE), stream=stream)
    if FakeDriver.is_loaded():
        assert FakeDriver().last_launch.arguments == [struct.pack("Q", handle)] and FakeDriver().is_live(handle)
    else:
        y, x = np.indices(IMAGE.shape)
        np.testing.assert_allclose(found, 2 * IMAGE + 100 * y + x, rtol=1e-6)


@pytest.mark.extension
def test_a_descriptor_can_be_copied(device, stream):
    buffer = device.allocate(4096, stream=stream)
    for descriptor in (
        ResourceDescriptor.from_opaque_array(device.create_opaque_array(OpaqueArrayOptions((4, 4), **FLOATS))),
        ResourceDescriptor.from_mipmapped_array(
            device.create_mipmapped_array(MipmappedArrayOptions((4, 4), **FLOATS, num_levels=2))
        ),
        ResourceDescriptor.from_linear(buffer, **FLOATS, size_bytes=64),
        ResourceDescriptor.from_pitch2d(buffer, **FLOATS, width=4, height=2, pitch_bytes=512),
    ):
        twin = copy.copy(descriptor)
        assert twin.source is descriptor.source
        assert repr(twin) == repr(descriptor)
