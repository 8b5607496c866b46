"""On the fake driver, OpenGL buffer N has N bytes, and image N has N by N floats."""

import ctypes
import gc
from pathlib import Path

import numpy as np
import pytest

from cuda.core import Buffer, GraphicsResource, host_launch
from cuda.core.texture import OpaqueArray, ResourceDescriptor
from support import read, run_script

TEXTURE_2D = 0x0DE1
NO_OPENGL = 77
PRELUDE = f"""
import sys
sys.path.insert(0, {str(Path(__file__).parent)!r})
import numpy as np
from cuda.core import Device, GraphicsResource, LaunchConfig, launch
from headless_gl import TEXTURE_2D, HeadlessGL, NoOpenGL
from support import compile_kernel

try:
    gl = HeadlessGL()
except NoOpenGL as error:
    print(error)
    sys.exit({NO_OPENGL})
device = Device(0)
device.set_current()
stream = device.create_stream()
"""
FILL_BUFFER = """
kernel = compile_kernel('extern "C" __global__ void f(float* x) { x[threadIdx.x] += 0.5f * threadIdx.x; }', "f")
values = np.random.default_rng(0).integers(0, 1000, 256).astype("f4")
name = gl.create_buffer(values)
with GraphicsResource.from_gl_buffer(name) as resource:
    for frame in (1, 2, 3):
        with resource.map(stream=stream) as buffer:
            assert buffer.size == values.nbytes
            launch(stream, LaunchConfig(grid=1, block=256), kernel, buffer)
        np.testing.assert_array_equal(gl.read_buffer(name, 256), values + frame * 0.5 * np.arange(256))
"""
FILL_IMAGE = """
from cuda.core.texture import ResourceDescriptor
kernel = compile_kernel('''extern "C" __global__ void f(cudaSurfaceObject_t s) {
    int x = threadIdx.x, y = threadIdx.y;
    surf2Dwrite(surf2Dread<float>(s, 4 * x, y) + 100 * y + x, s, 4 * x, y);
}''', "f")
values = np.random.default_rng(0).integers(0, 1000, (4, 8)).astype("f4")
name = gl.create_image(values)
with GraphicsResource.from_gl_image(name, TEXTURE_2D, flags="surface_load_store") as resource:
    with resource.map(stream=stream) as array:
        assert (array.shape, array.format, array.num_channels) == ((8, 4), "float32", 1)
        with device.create_surface_object(resource=ResourceDescriptor.from_opaque_array(array)) as surface:
            launch(stream, LaunchConfig(grid=1, block=(8, 4)), kernel, surface)
    y, x = np.indices(values.shape)
    np.testing.assert_array_equal(gl.read_image(name, values.shape), values + 100 * y + x)
    stream.sync()
"""


def is_returned(fake, resource):
    fake.library.fake_graphics_is_returned.restype = ctypes.c_bool
    return fake.library.fake_graphics_is_returned(ctypes.c_size_t(resource.handle))


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize(
    "script", [FILL_BUFFER, pytest.param(FILL_IMAGE, marks=pytest.mark.extension)], ids=["buffer", "image"]
)
def test_opengl_reads_what_a_kernel_wrote(script):
    result = run_script(PRELUDE + script, check=False)
    if result.returncode == NO_OPENGL:
        pytest.skip(f"needs OpenGL through EGL: {result.stdout.strip()}")
    assert (result.returncode, result.stderr) == (0, "")


def test_unknown_flags_and_direct_construction_are_refused(device):
    with pytest.raises(ValueError):
        GraphicsResource.from_gl_buffer(1, flags=("read_only", "fast"))
    with pytest.raises(RuntimeError):
        GraphicsResource()


@pytest.mark.extension
@pytest.mark.parametrize(
    ("flags", "message"), [(("read_only", "write_discard"), "exclude each other"), ("texture_gather", "for images")]
)
def test_flags_that_cannot_apply_are_named(device, flags, message):
    with pytest.raises(ValueError, match=message):
        GraphicsResource.from_gl_buffer(1, flags=flags)


@pytest.mark.fake
@pytest.mark.parametrize(("flags", "bits"), [(None, 0), ("write_discard", 2), (["read_only", "texture_gather"], 9)])
def test_flags_reach_the_driver(device, fake, flags, bits):
    resource = GraphicsResource.from_gl_image(4, TEXTURE_2D, flags=flags)
    assert fake.library.fake_graphics_flags(ctypes.c_size_t(resource.handle)) == bits


@pytest.mark.fake
def test_mapping_and_unmapping_alternate(stream, fake):
    resource = GraphicsResource.from_gl_buffer(64)
    with pytest.raises(RuntimeError):
        resource.unmap()
    with resource.map(stream=stream) as buffer:
        assert isinstance(buffer, Buffer) and buffer.size == 64
        assert repr(resource) == f"<GraphicsResource handle={resource.resource_handle:#x} mapped>"
        buffer.fill(5, stream=stream)
        with pytest.raises(RuntimeError):
            resource.map(stream=stream)
    assert not resource.is_mapped and is_returned(fake, resource)
    buffer = resource.map(stream=stream)
    assert read(buffer, stream) == bytes([5] * 64)
    resource.unmap()
    assert buffer.is_closed and is_returned(fake, resource)


@pytest.mark.fake
def test_a_stream_makes_with_map_and_close(stream, fake):
    resource = GraphicsResource.from_gl_buffer(64, stream=stream)
    handle = resource.handle
    with resource as buffer:
        assert buffer.size == 64
    assert buffer.is_closed and resource.is_closed and not fake.is_live(handle)
    resource.close()
    with pytest.raises(RuntimeError):
        resource.map(stream=stream)


@pytest.mark.fake
@pytest.mark.extension
def test_only_the_whole_buffer_ends_the_mapping_and_slices_do_not_delay_it(stream, fake):
    with GraphicsResource.from_gl_buffer(64) as resource:
        handle = resource.handle
        with resource.map(stream=stream) as buffer:
            buffer[:8].close()
            assert not is_returned(fake, resource)
            part = buffer[8:]
        assert is_returned(fake, resource)
    assert not fake.is_live(handle) and not part.is_closed


@pytest.mark.fake
@pytest.mark.extension
@pytest.mark.parametrize("on_new_stream", [False, True])
def test_unmapping_waits_for_work_on_other_streams(device, stream, fake, on_new_stream):
    resource, other = GraphicsResource.from_gl_buffer(64), device.create_stream()
    buffer = resource.map(stream=stream)
    with fake.held(other):
        buffer.fill(1, stream=other)
        resource.unmap(stream=device.create_stream() if on_new_stream else None)
        assert not is_returned(fake, resource)
    device.sync()
    assert is_returned(fake, resource)


@pytest.mark.fake
def test_a_mapped_buffer_keeps_its_dropped_resource(stream, fake):
    buffer = GraphicsResource.from_gl_buffer(64).map(stream=stream)
    gc.collect()
    assert read(buffer, stream) == bytes(64)
    del buffer
    assert not fake.ledger()["graphics resource"]


@pytest.mark.fake
@pytest.mark.extension
def test_a_host_function_can_close_a_mapped_resource(stream, fake):
    resource, seen = GraphicsResource.from_gl_buffer(64), []
    resource.map(stream=stream)
    host_launch(stream, lambda: seen.append(resource.close()))
    stream.sync()
    assert seen == [None]
    assert not fake.ledger()["graphics resource"]


@pytest.mark.fake
@pytest.mark.extension
def test_an_image_maps_as_an_array(device, stream, fake):
    values = np.arange(16, dtype="f4")
    with GraphicsResource.from_gl_image(4, TEXTURE_2D, flags="surface_load_store") as resource:
        with resource.map(stream=stream) as array:
            assert isinstance(array, OpaqueArray) and array.shape == (4, 4)
            array.copy_from(values, stream=stream)
            device.create_surface_object(resource=ResourceDescriptor.from_opaque_array(array)).close()
        assert is_returned(fake, resource)
        np.testing.assert_array_equal(resource.map(stream=stream).copy_to(0 * values, stream=stream), values)


@pytest.mark.fake
@pytest.mark.extension
def test_failures_leave_a_state_that_can_be_retried(stream, fake):
    from cuda.core import CUDAError

    with pytest.raises(CUDAError, match="OpenGL context that is current"):
        GraphicsResource.from_gl_buffer(0)
    resource = GraphicsResource.from_gl_buffer(64)
    fake.fail("cuGraphicsResourceGetMappedPointer")
    with pytest.raises(CUDAError):
        resource.map(stream=stream)
    assert not resource.is_mapped and is_returned(fake, resource)
    resource.map(stream=stream)
    fake.fail("cuGraphicsUnmapResources")
    with pytest.raises(CUDAError):
        resource.unmap()
    assert resource.is_mapped
    resource.unmap()
    assert is_returned(fake, resource)


@pytest.mark.fake
@pytest.mark.extension
def test_mapping_and_unmapping_are_refused_in_a_capture(device, stream):
    resource, builder = GraphicsResource.from_gl_buffer(64), device.create_graph_builder().begin_building()
    with pytest.raises(RuntimeError, match="cannot be mapped on a capturing stream"):
        resource.map(stream=builder.stream)
    resource.map(stream=stream)
    with pytest.raises(RuntimeError, match="cannot be unmapped on a capturing stream"):
        resource.unmap(stream=builder.stream)
    builder.end_building()
    resource.unmap()
