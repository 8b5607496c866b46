"""A good object of every public class, and a good value for every required parameter.

A new class or parameter that the sweep cannot reach fails its test. Add a row here.
"""

import dataclasses
import functools
import itertools
import uuid
from pathlib import Path
from typing import NamedTuple

import numpy as np

from arrays.producers import CudaInterface
from cuda import core
from cuda.core import checkpoint, graph, ops, system, texture, utils
from support import call, driver

SOURCE = "__device__ int table[4]; __global__ void fill(void* out, int n, unsigned long long handle) { table[0] = n; }"
PAGE = 2 << 20


class Sample(NamedTuple):
    name: str


class World(dict):
    """Makes each sample when it is first asked for, so that the objects of one call belong together."""

    def __missing__(self, name):
        owner, _, attribute = name.rpartition(".")
        if name not in SAMPLES and not owner:
            raise LookupError(f"samples.py has no row for {name}")
        self[name] = getattr(self[owner], attribute) if owner else SAMPLES[name](self)
        return self[name]

    __getattr__ = dict.__getitem__


@functools.cache
def compiled(target):
    return core.Program(SOURCE, options={"relocatable_device_code": True}).compile(target)


def restored_device():
    """A device outlives its world, so undo whatever an earlier call did to it."""
    device = core.Device(0)
    device.memory_resource = core.DeviceMemoryResource(0)
    device.set_current()
    return device


def ended(builder):
    return builder.begin_building().end_building()


def filled(cache):
    cache["key"] = b"value"
    return cache


def written(name, text):
    Path(name).write_text(text)
    return name


def tiring():
    """Asked for billions of calls, `benchmark` rightly goes on until its function raises."""
    calls = itertools.count(50, -1)
    return lambda: 1 / next(calls)


def mapped(resource, stream):
    resource.map(stream=stream)
    return resource


def unowned(w, resource):
    """An address that `resource.deallocate` may free."""
    stream = w.stream
    if isinstance(resource, core.LegacyPinnedMemoryResource):
        return int(call(driver.cuMemAllocHost, 4))
    if isinstance(resource, core.VirtualMemoryResource):
        kind = driver.CUmemAllocationProp()
        kind.type, kind.location.type = driver.CUmemAllocationType(1), driver.CUmemLocationType(1)
        address, memory = call(driver.cuMemAddressReserve, PAGE, 0, 0, 0), call(driver.cuMemCreate, PAGE, kind, 0)
        call(driver.cuMemMap, address, PAGE, 0, memory, 0)
        call(driver.cuMemRelease, memory)
        return int(address)
    if isinstance(resource, core.GraphMemoryResource):
        return int(call(driver.cuMemAllocAsync, 4, w.building.stream.handle))
    return int(call(driver.cuMemAllocAsync, 4, stream.handle))


def filled_like(op, x, *, N):
    return op.zeros(x.shape, x.dtype)


def inside_an_operator(array):
    seen = []
    ops.operator(lambda op, x: seen.append(op))(array)
    return seen


def executable(node):
    return lambda w: (w[node], w.executable)[1][w[node]]


SAMPLES = {
    "device": lambda w: restored_device(),
    "host": lambda w: core.Host(),
    "stream": lambda w: w.device.create_stream(),
    "batch": lambda w: w.stream.batch().__enter__(),
    "default_stream": lambda w: core.LEGACY_DEFAULT_STREAM,
    "event": lambda w: w.stream.record(options={"timing_enabled": True}),
    "shared_event": lambda w: w.device.create_event({"ipc_enabled": True}),
    "all_sms": lambda w: w.device.resources.sm,
    "sms": lambda w: w.all_sms.split(core.SMResourceOptions(count=16))[0][0],
    "context": lambda w: w.device.create_context(core.ContextOptions([w.sms])),
    "process": lambda w: checkpoint.Process(next(PIDS)),  # The fake driver keeps a state for each, and touches none.
    "locked": lambda w: w.process.lock() or w.process,
    "checkpointed": lambda w: w.locked.checkpoint() or w.process,
    # Memory
    "pool": lambda w: core.DeviceMemoryResource(0, {}),
    "shared_pool": lambda w: core.DeviceMemoryResource(0, {"ipc_enabled": True, "max_size": PAGE}),
    "pinned_pool": lambda w: core.PinnedMemoryResource({"ipc_enabled": True, "max_size": PAGE}),
    "managed_pool": lambda w: core.ManagedMemoryResource({}),
    "legacy": lambda w: core.LegacyPinnedMemoryResource(),
    "virtual": lambda w: core.VirtualMemoryResource(0, {"handle_type": "posix_fd"}),
    "fabric": lambda w: core.VirtualMemoryResource(0, {"handle_type": "fabric"}),
    "graph_memory": lambda w: core.GraphMemoryResource(0),
    "resource": lambda w: core.MemoryResource(),
    "buffer": lambda w: w.device.allocate(1024, stream=w.stream),
    "second": lambda w: w.pool.allocate(1024, stream=w.stream),
    "pinned": lambda w: w.legacy.allocate(1024),
    "shared": lambda w: w.shared_pool.allocate(1024, stream=w.stream),
    "managed": lambda w: w.managed_pool.allocate(1024, stream=w.stream),
    "virtual_buffer": lambda w: w.virtual.allocate(PAGE),
    "fabric_buffer": lambda w: w.fabric.allocate(PAGE),
    # Code
    "program": lambda w: core.Program(SOURCE),
    "code": lambda w: core.ObjectCode.from_cubin(compiled("cubin").code),
    "linker": lambda w: core.Linker(w.code),
    "kernel": lambda w: compiled("cubin").get_kernel("fill"),
    "config": lambda w: core.LaunchConfig(grid=1, block=32),
    "cache": lambda w: filled(utils.InMemoryProgramCache()),
    "file_cache": lambda w: filled(utils.FileStreamProgramCache("cache")),
    "timing": lambda w: utils.Timing((1.0, 2.0)),
    "operator": lambda w: ops.operator(ops.tune(N=[1])(filled_like)),
    "tuned": lambda w: ops.tune(N=[1])(lambda stream, *, N: None),
    "results": lambda w: (w.tuned(w.stream), w.tuned.results)[1],
    "measurement": lambda w: w.results[0],
    "inside": lambda w: inside_an_operator(w.device_array),
    "op": lambda w: w.inside[0],
    "operand": lambda w: w.op.empty(4, "f4"),
    # Arrays
    "layout": lambda w: utils.StridedLayout.dense((2, 8, 16), 4),
    "view": lambda w: utils.StridedMemoryView.from_buffer(w.buffer, (2, 8, 16), dtype=np.dtype("f4")),
    "device_array": lambda w: w.device.empty((2, 8), "f4", stream=w.stream),
    "host_view": lambda w: utils.StridedMemoryView.from_array_interface(w.numpy),
    "numpy": lambda w: np.zeros((2, 8, 16), "f4"),
    "tensor_map": lambda w: w.view.as_tensor_map((1, 1, 4)),
    # Textures
    "opaque": lambda w: w.device.create_opaque_array(texture.OpaqueArrayOptions((4, 4), "float32", 1, True)),
    "mipmap": lambda w: w.device.create_mipmapped_array(texture.MipmappedArrayOptions((4, 4), "float32", 1, 2)),
    "descriptor": lambda w: texture.ResourceDescriptor.from_opaque_array(w.opaque),
    "texture": lambda w: w.device.create_texture_object(resource=w.descriptor),
    "surface": lambda w: w.device.create_surface_object(resource=w.descriptor),
    "graphics": lambda w: core.GraphicsResource.from_gl_buffer(64),
    "mapped_graphics": lambda w: mapped(w.graphics, w.stream),
    "mapped_buffer": lambda w: w.graphics.map(stream=w.stream),
    "mapped_array": lambda w: core.GraphicsResource.from_gl_image(4, 0xDE1).map(stream=w.stream),
    # Graphs
    "builder": lambda w: w.device.create_graph_builder(),
    "building": lambda w: w.builder.begin_building(),
    "entered": lambda w: w.building.__enter__(),
    "built": lambda w: ended(w.device.create_graph_builder()),
    "fork": lambda w: w.building.split(2)[1],
    "body": lambda w: w.building.while_loop(w.building.create_condition()).begin_building(),
    "definition": lambda w: graph.GraphDefinition(),
    "condition": lambda w: w.definition.create_condition(),
    "executable": lambda w: w.definition.instantiate(),
    "empty_node": lambda w: w.definition.empty(),
    "kernel_node": lambda w: w.definition.launch(w.config, w.kernel, w.buffer, 1, 2),
    "memset_node": lambda w: w.definition.memset(w.buffer, 0, 4),
    "memcpy_node": lambda w: w.definition.memcpy(w.buffer, w.second, 4),
    "alloc_node": lambda w: w.definition.allocate(4),
    "free_node": lambda w: w.alloc_node.deallocate(w.alloc_node.dptr),
    "record_node": lambda w: w.definition.record(w.event),
    "wait_node": lambda w: w.definition.wait(w.event),
    "callback_node": lambda w: w.definition.callback(list),
    "child_node": lambda w: w.definition.embed(graph.GraphDefinition()),
    "if_node": lambda w: w.definition.if_then(w.definition.create_condition()),
    "if_else_node": lambda w: w.definition.if_else(w.definition.create_condition()),
    "while_node": lambda w: w.definition.while_loop(w.definition.create_condition()),
    "switch_node": lambda w: w.definition.switch(w.definition.create_condition(), 2),
    **{
        f"executable_{kind}": executable(f"{kind}_node")
        for kind in ("kernel", "memset", "memcpy", "record", "wait", "callback", "child")
    },
    # NVML
    "gpu": lambda w: system.Device(index=1),
    "clock": lambda w: w.gpu.get_clock("sm"),
    "offsets": lambda w: w.clock.get_offsets(0),
    "fan": lambda w: w.gpu.get_fan(),
    "link": lambda w: w.gpu.get_nvlink(0),
    "fields": lambda w: w.gpu.get_field_values([1]),
    "field": lambda w: w.fields[0],
    "load": lambda w: w.gpu.dynamic_pstates_info[0],
    "sensors": lambda w: w.gpu.temperature.get_thermal_settings("all"),
    "sensor": lambda w: w.sensors[0],
    "gpu_process": lambda w: w.gpu.compute_running_processes[0],
    "gpu_events": lambda w: w.gpu.register_events("pstate"),
    "gpu_event": lambda w: w.gpu_events.wait(),
    "system_watch": lambda w: system.register_events("bind"),
    "system_events": lambda w: w.system_watch.wait(),
    "system_event": lambda w: w.system_events[0],
}
PIDS = itertools.count(1 << 23)  # Above any real one.

OPTIONS = {
    "ContextOptions": lambda w: core.ContextOptions([w.sms]),
    "SMResourceOptions": lambda w: core.SMResourceOptions(count=16),
    "TensorMapDescriptorOptions": lambda w: core.TensorMapDescriptorOptions((1, 1, 4)),
    "OpaqueArrayOptions": lambda w: texture.OpaqueArrayOptions((4, 4), "float32", 1),
    "MipmappedArrayOptions": lambda w: texture.MipmappedArrayOptions((4, 4), "float32", 1, 2),
}
for module in (core, graph, texture, utils):
    for name in module.__all__:
        if dataclasses.is_dataclass(cls := getattr(module, name)) and name.endswith("Options"):
            SAMPLES[name] = OPTIONS.get(name, lambda w, cls=cls: cls())

USERS_OF_OPTIONS = {
    "Context": "create_context",
    "Copy": "Buffer copy_batch",
    "DeviceMemoryResource": "DeviceMemoryResource",
    "Event": "create_event record",
    "GraphComplete": "complete instantiate",
    "GraphDebugPrint": "debug_dot_print",
    "Linker": "Linker",
    "ManagedMemoryResource": "ManagedMemoryResource",
    "MipmappedArray": "create_mipmapped_array",
    "OpaqueArray": "create_opaque_array",
    "PinnedMemoryResource": "PinnedMemoryResource",
    "Program": "Program make_program_cache_key",
    "SMResource": "split",
    "Stream": "create_stream",
    "TensorMapDescriptor": "from_tiled",
    "TextureObject": "create_texture_object",
    "WorkqueueResource": "configure",
}

# The first of "Class.method:name", "method:name", "Class:name" and "name" applies. A function makes the value from the
# world and the receiver. A parameter without a row takes its default, or else the sample of its name.
ARGUMENTS = {
    "size nbytes width count itemsize value block_size block_size_limit gl_buffer image target n": 4,
    "num_channels num_levels height pid link num_blocks_per_multiprocessor": 1,
    "device_id dynamic_shared_memory_size dynamic_shared_memory_needed level index pstate cpu_index": 0,
    "axis slices key flags": 0,
    "exc_type exc_val exc_value exc_tb traceback strides": None,
    "peer": 1,
    "location locations": Sample("device"),
    "event_or_stream": Sample("event"),
    "other x": lambda w, receiver: receiver,
    "fn": lambda w, _: tiring(),
    "path": "written",
    "shape": (2, 8, 16),
    "dtype from_buffer:dtype format": "float32",
    **{
        " ".join(f"{user}:options" for user in users.split()): Sample(f"{kind}Options")
        for kind, users in USERS_OF_OPTIONS.items()
    },
    # Memory
    "dst copy_to:dst": Sample("second"),
    "src": Sample("buffer"),
    "dsts": lambda w, _: [w.second],
    "srcs": lambda w, _: [w.buffer],
    "buffers": lambda w, _: [w.managed],
    "ptr": lambda w, _: w.buffer.handle,
    "deallocate:ptr": unowned,
    "VirtualMemoryResource:size": PAGE,
    "pack_host_copy_args:dst pack_host_copy_args:src": lambda w, _: bytearray(4),
    "Buffer:key": slice(4),
    "GraphMemoryResource:stream": Sample("building"),
    "Buffer.from_ipc_descriptor:mr": Sample("shared_pool"),
    "Buffer:ipc_descriptor": lambda w, _: w.shared.ipc_descriptor,
    "Event:ipc_descriptor": lambda w, _: w.shared_event.ipc_descriptor,
    "alloc_handle": lambda w, _: w.shared_pool.allocation_handle,
    "PinnedMemoryResource:alloc_handle": lambda w, _: w.pinned_pool.allocation_handle,
    "uuid": lambda w, _: w.shared_pool.uuid,
    "PinnedMemoryResource:uuid": lambda w, _: w.pinned_pool.uuid,
    "register:uuid": lambda w, pool: pool.uuid or uuid.uuid4(),
    "buf": Sample("virtual_buffer"),
    "new_size": 2 * PAGE,
    "VirtualMemoryResource:config": Sample("VirtualMemoryResourceOptions"),
    "fds": lambda w, _: w.virtual_buffer.ipc_descriptor.handles,
    "handles": lambda w, _: w.fabric_buffer.ipc_descriptor.handles,
    "sizes": [PAGE],
    "PeerAccessibleBySet:value": 1,
    "PeerAccessibleBySet:others": [[1]],
    "values": [1],
    "AccessedBySet:value": Sample("device"),
    "resources": lambda w, _: [w.sms],
    "ctx": lambda w, _: w.device.context,
    "Stream:handle": lambda w, _: 2,
    # Code
    "code": SOURCE,
    "code_type": "c++",
    "from_file:path": lambda w, _: written("source.cu", SOURCE),
    "target_type": "cubin",
    "backend": "nvrtc",
    "LinkerOptions:backend": "nvjitlink",
    "module": lambda w, _: compiled("cubin").code,
    "object_codes": lambda w, _: [w.code],
    "get_kernel:name Program:name": "fill",
    "variants": [()],
    "template_arguments": [],
    "pin:array": Sample("numpy"),
    "function gradient:function": lambda w, _: filled_like,
    "space": {"N": [1]},
    "Operator:args": lambda w, _: [w.device_array],
    "Tuned:args": [],
    "first": Sample("stream"),
    "Op.launch:args": lambda w, _: [w.operand, 1, 2],
    "Op:grid Op:block": 1,
    "Results:path": lambda w, _: written("results.json", "{}"),
    "get_global:name": "table",
    "Kernel:handle": lambda w, _: int(w.kernel.handle),
    "kernel_args args KernelNode.update:args": lambda w, _: [w.buffer, 1, 2],
    "LaunchConfig:grid LaunchConfig:block": 1,
    "ProgramCacheResource:key": "key",
    "ProgramCacheResource:value": b"value",
    "items": {"key": b"value"},
    "times": (1.0,),
    "DeviceMemoryResource.__call__:device_id": 0,
    "Process.__call__:pid": 1 << 22,
    "StridedLayout.__call__:shape": (2, 8, 16),
    "StridedLayout.__call__:strides": (128, 16, 1),
    "StridedLayout.__call__:itemsize": 4,
    "StridedMemoryView.__call__:obj": Sample("numpy"),
    "StridedMemoryView:stream_ptr": -1,
    "StridedMemoryView:stream": Sample("stream"),
    "StridedMemoryView.__dlpack__:stream": 1,
    # Arrays
    "array tensor obj": Sample("view"),
    "create_stream:obj": None,
    "to_device:array from_array_interface:obj": Sample("numpy"),
    "from_cuda_array_interface:obj": lambda w, _: CudaInterface(w.buffer.handle),
    "DeviceArray.fill:value": 1.0,
    "DeviceArray:key": 0,
    "DeviceArray:shape": (16,),
    "StridedMemoryView:other": Sample("host_view"),
    "dense_like:other": Sample("layout"),
    "axis_order": (2, 1, 0),
    "arg_indices": (0,),
    "box_dim as_tensor_map:box_dim": (1, 1, 4),
    "as_tensor_map:options": None,
    "pixel_box_lower_corner pixel_box_upper_corner": (0,),
    "pixel_box_lower_corner_width pixel_box_upper_corner_width": 0,
    "channels_per_pixel pixels_per_column": 8,
    # Textures
    "from_opaque_array:array": Sample("opaque"),
    "mipmapped_array": Sample("mipmap"),
    "resource": Sample("descriptor"),
    "pitch_bytes": 512,
    # Graphs
    "child": lambda w, _: graph.GraphDefinition(),
    "source": Sample("definition"),
    "Graph:node": Sample("kernel_node"),
    "GraphBuilder:condition": lambda w, builder: builder.create_condition(),
    "graph_builders": lambda w, _: [w.building, w.fork],
    "nodes": lambda w, _: [w.empty_node],
    "AdjacencySet:others": lambda w, _: [[w.definition.empty()]],
    "AdjacencySet:value": lambda w, _: w.definition.empty(),
    "dptr": lambda w, _: w.alloc_node.dptr,
    # NVML
    "device1 device2 NvlinkInfo:device": Sample("gpu"),
    "get_process_name:pid": 41,
    "get_p2p_status:index": "read",
    "get_topology_nearest_gpus:level": "node",
    "clock_type": "sm",
    "field_ids": [(1, 0)],
    "events": ["bind"],
    "Device:events": ["pstate"],
    "inforom": "oem",
    "sensor_index": "all",
    "threshold_type": "acoustic_min",
    "Device.__call__:index": 1,
}
ARGUMENTS = {name: value for names, value in ARGUMENTS.items() for name in names.split()}

# The parameters that `inspect` cannot see: of compiled constructors and operators, and behind `**`. A slash marks a
# positional one.
HIDDEN = {
    "Event.__await__": "",
    "Event.__sub__": "other/",
    "Stream.__await__": "",
    "DeviceMemoryResource.__call__": "device_id options",
    "LaunchConfig.__call__": "grid cluster block shmem_size is_cooperative programmatic_stream_serialization "
    "cluster_scheduling_policy_preference priority shared_memory_carveout l2_window sync_domain",
    "LegacyPinnedMemoryResource.__call__": "",
    "MemoryResource.__call__": "",
    "Process.__call__": "pid",
    "StridedLayout.__call__": "shape strides itemsize divide_strides",
    "StridedMemoryView.__call__": "obj stream_ptr",
    "TensorMapDescriptor.from_im2col": "element_strides data_type interleave swizzle l2_promotion oob_fill",
    "TensorMapDescriptor.from_im2col_wide": "element_strides data_type interleave l2_promotion oob_fill",
}
