"""New pickles name public modules only, so that the private ones are free to move."""

import dataclasses
import enum
import importlib
import io
import pickle
import typing

import pytest

from cuda import core
from cuda.core import graph, texture, utils

pytestmark = pytest.mark.extension

PUBLIC = {"cuda.core", "cuda.core.graph", "cuda.core.texture", "cuda.core.typing", "cuda.core.utils"}
OPTIONS = [
    core.ContextOptions([]),
    core.DeviceMemoryResourceOptions(),
    core.EventOptions(),
    core.ManagedMemoryResourceOptions(),
    core.PinnedMemoryResourceOptions(),
    core.SMResourceOptions(),
    core.StreamOptions(),
    core.TensorMapDescriptorOptions((8, 8)),
    core.VirtualMemoryResourceOptions(),
    core.WorkqueueResourceOptions(),
    graph.GraphCompleteOptions(),
    graph.GraphDebugPrintOptions(),
    texture.MipmappedArrayOptions((8,), "float32", 1, 2),
    texture.OpaqueArrayOptions((8,), "float32", 1),
    texture.TextureObjectOptions(),
    utils.CopyOptions(dst_location_hint=core.Host()),
]
ENUMS = [
    cls
    for module in (importlib.import_module("cuda.core.typing"), utils)
    for name in module.__all__
    if isinstance(cls := getattr(module, name), enum.EnumType)
]


def type_name(value):
    return type(value).__name__


def through_public_names(value):
    named = set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(module)
            return super().find_class(module, name)

    copy = Unpickler(io.BytesIO(pickle.dumps(value))).load()
    ours = {module for module in named if module.startswith("cuda.core")}
    assert ours
    assert ours <= PUBLIC
    return copy


@pytest.mark.parametrize(
    "value", [*OPTIONS, *(next(iter(cls)) for cls in ENUMS), core.LaunchConfig(grid=2, block=32)], ids=type_name
)
def test_a_value_is_pickled_by_its_public_name(value):
    assert through_public_names(value) == value


@pytest.mark.parametrize("options", OPTIONS[1:], ids=type_name)
def test_the_annotations_of_options_can_be_resolved(options):
    assert list(typing.get_type_hints(type(options))) == [field.name for field in dataclasses.fields(options)]


def test_devices_and_resources_are_pickled_by_their_public_names(device):
    assert through_public_names(device) is device
    for resource in core.LegacyPinnedMemoryResource(), core.VirtualMemoryResource(device):
        assert type(through_public_names(resource)) is type(resource)


@pytest.mark.fake
def test_shared_things_are_pickled_by_their_public_names(device, stream):
    pool = core.DeviceMemoryResource(device, {"ipc_enabled": True})
    buffer = pool.allocate(64, stream=stream)
    event = stream.record(options={"ipc_enabled": True})
    for value in pool, buffer, buffer.ipc_descriptor, event.ipc_descriptor:
        assert through_public_names(value) == value
    pool.close()


@pytest.mark.parametrize(
    ("module", "cls"),
    [
        ("_execution.device", core.Device),
        ("_launch.config", core.LaunchConfig),
        ("_execution.options", core.StreamOptions),
        ("_memory.options", utils.CopyOptions),
        ("_support.enums", utils.MemcpyOverlapMode),
    ],
)
def test_the_private_names_in_older_pickles_still_load(module, cls):
    assert pickle.loads(f"ccuda.core.{module}\n{cls.__name__}\n.".encode()) is cls
