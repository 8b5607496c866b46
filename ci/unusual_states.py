"""Print what each public attribute of objects in unusual states gives, one to a line.

Run it on a GPU with each package, and compare the two outputs: a difference is a fault, or a row of compatibility.md.
"""

import multiprocessing
import warnings
from typing import Any

import numpy as np

from cuda import core
from cuda.core import texture
from cuda.core.graph import GraphDefinition
from cuda.core.utils import StridedMemoryView

SOURCE = 'extern "C" __global__ void k(float*) {}'


def show(state: str, thing: Any) -> None:
    for name in dir(type(thing)):
        if not name.startswith("_") and not callable(getattr(type(thing), name)):
            try:
                value = getattr(thing, name)
                outcome = repr(value) if value is None or type(value) is bool else type(value).__name__.lstrip("_")
            except Exception as error:
                outcome = f"raises {type(error).__name__}"
            print(f"{state}.{name}: {outcome}", flush=True)


def show_imported(things: dict[str, Any]) -> None:
    for name, thing in things.items():
        show(f"imported {name}", thing)


def receive(queue: Any) -> None:
    core.Device().set_current()
    show_imported(queue.get())


def main() -> None:
    warnings.simplefilter("ignore")
    device = core.Device()
    device.set_current()
    stream, event = device.create_stream(), device.create_event()
    buffer, empty = (device.allocate(size, stream=stream) for size in (64, 0))
    kernel = core.Program(SOURCE, "c++").compile("cubin").get_kernel("k")
    show("wrapped stream", core.Stream.from_handle(int(stream.handle)))
    show("wrapped buffer", core.Buffer.from_handle(int(buffer.handle), 64))
    show("wrapped kernel", core.Kernel.from_handle(int(kernel.handle)))
    show("default stream", device.default_stream)
    show("empty buffer", empty)
    show("empty view", StridedMemoryView.from_any_interface(np.empty((0, 2)), -1))
    show("new event", event)
    show("new builder", device.create_graph_builder())

    pool = core.DeviceMemoryResource(device, core.DeviceMemoryResourceOptions(max_size=2 << 20, ipc_enabled=True))
    shared = {"pool": pool, "buffer": pool.allocate(64, stream=stream)}
    shared["event"] = stream.record(options=core.EventOptions(ipc_enabled=True))
    stream.sync()
    context = multiprocessing.get_context("spawn")
    child = context.Process(target=receive, args=(queue := context.Queue(),))
    child.start()
    queue.put(shared)
    child.join(30)

    builder, definition = device.create_graph_builder().begin_building().end_building(), GraphDefinition()
    show("empty definition", definition)
    for name, node in {
        "kernel node": definition.launch(core.LaunchConfig(grid=1, block=1), kernel, buffer),
        "memset node": definition.memset(buffer, 0, 4),
        "event node": definition.record(event),
        "child node": definition.embed(GraphDefinition()),
    }.items():
        node.destroy()
        show(f"destroyed {name}", node)

    array = device.create_opaque_array(texture.OpaqueArrayOptions((32, 32), "float32", 1, True))
    described = texture.ResourceDescriptor.from_opaque_array(array)
    (sms,), _ = device.resources.sm.split(core.SMResourceOptions(count=16))
    virtual = core.VirtualMemoryResource(device, core.VirtualMemoryResourceOptions())
    linkable = core.Program(SOURCE, "c++", core.ProgramOptions(relocatable_device_code=True)).compile("ptx")
    closing = {
        "graph": builder.complete(),
        "builder": builder,
        "buffer": buffer,
        "pinned buffer": core.LegacyPinnedMemoryResource().allocate(64),
        "managed buffer": core.ManagedMemoryResource().allocate(64, stream=stream),
        "virtual buffer": virtual.allocate(2 << 20),
        "event": event,
        "program": core.Program(SOURCE, "c++"),
        "linker": core.Linker(linkable),
        "stream": device.create_stream(),
        "green context": device.create_context(core.ContextOptions([sms])),
        "pool": core.DeviceMemoryResource(device, core.DeviceMemoryResourceOptions()),
        "pinned pool": core.PinnedMemoryResource(core.PinnedMemoryResourceOptions()),
        "managed pool": core.ManagedMemoryResource(core.ManagedMemoryResourceOptions()),
        "texture": device.create_texture_object(resource=described, options=texture.TextureObjectOptions()),
        "surface": device.create_surface_object(resource=described),
        "array": array,
        "mipmap": device.create_mipmapped_array(texture.MipmappedArrayOptions((32, 32), "float32", 1, 2)),
    }
    for name, thing in closing.items():
        thing.close()
        show(f"closed {name}", thing)


if __name__ == "__main__":
    main()
