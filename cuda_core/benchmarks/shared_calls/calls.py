"""A statement for every public member that both packages have. The list of members is the tests' `current.txt`.

Attributes are read from `samples.OBJECTS`, and options classes are built with their defaults. Everything else has a row
in `CALLS`, or a reason in `LEFT_OUT`.
"""

import re
from pathlib import Path
from typing import NamedTuple

from samples import OBJECTS

INTERFACE = Path(__file__).resolve().parents[2] / "tests/compat/current.txt"


class Call(NamedTuple):
    statement: str
    receiver: str = "None"  # The statement knows this expression's value as `it`.


LEFT_OUT = {
    "it changes a setting of the machine": r"system\.(FanInfo\..*|Device\.(clear_.*|set_cpu_affinity|get_fan))",
    "it stops the process": r"Process\.(checkpoint|lock|restore|unlock)",
    "it needs another process": r"(Buffer|Event)\.from_ipc_descriptor|.*\.from_allocation_handle",
    "it needs an allocation that another graph has made": r"GraphDefinition\.deallocate",
    "it needs a hardware event": r"system\.(DeviceEvents|EventData)\..*|system\.(Device\.)?register_events",
    "it needs an NVLink fabric": r"VirtualMemoryFabricBufferDescriptor\..*",
    "it needs a second GPU": r"PeerAccessibleBySet\.add",
    "NVIDIA's 1.3.1 lacks it": r"StridedLayout.*|StridedMemoryView\.copy_(from|to)|Buffer\.__buffer__",
    "it needs OpenGL": r"GraphicsResource\..*",
    "it is abstract": r"IsStreamType\..*|ProgramCacheResource\.(__...item__|__len__|clear)",
    "it is a constant": r"system\.DeviceArch\..*",
}

ARGUMENTS = "a, b, c, scale, n"
OPERATIONS = {
    "allocate": "allocate(4)",
    "callback": "callback(list)",
    "embed": "embed(child)",
    "if_else": "if_else(definition.create_condition())",
    "if_then": "if_then(definition.create_condition())",
    "launch": f"launch(config, add, {ARGUMENTS})",
    "memcpy": "memcpy(a, b, 4)",
    "memset": "memset(a, 0, 4)",
    "record": "record(event)",
    "switch": "switch(definition.create_condition(), 2)",
    "wait": "wait(event)",
    "while_loop": "while_loop(definition.create_condition())",
}
UPDATES = {
    "ChildGraph": ("child", "child"),
    "EventRecord": ("record", "event"),
    "EventWait": ("wait", "event"),
    "HostCallback": ("callback", "list"),
    "Kernel": ("kernel", f"config=config, kernel=add, args=({ARGUMENTS})"),
    "Memcpy": ("memcpy", "dst=a, src=b, size=4"),
    "Memset": ("memset", "dst=a, value=0, width=4"),
}
CLOSED_BY_WITH = {
    "Buffer": "device.allocate(4096, stream=stream)",
    "MipmappedArray": "device.create_mipmapped_array(mipmap_options)",
    "OpaqueArray": "device.create_opaque_array(opaque_options)",
    "SurfaceObject": "device.create_surface_object(resource=descriptor)",
    "TextureObject": "device.create_texture_object(resource=descriptor, options=texture_options)",
    "ProgramCacheResource": "InMemoryProgramCache()",
}
EDITED = "source + f'__device__ int edit = {next(edits)};'"

# A key names the members that its statement uses. Words in brackets tell two rows of one member apart.
CALLS: dict[str, str] = {
    # Devices, streams and events
    "Device": "Device()",
    "Device (by ordinal)": "Device(0)",
    "Device.__int__": "int(device)",
    "Device.can_access_peer": "device.can_access_peer(0)",
    "Device.create_context Context.close": "device.create_context(ContextOptions([sms])).close()",
    "Device.create_event Event.close": "device.create_event().close()",
    "Device.create_event (with options)": "device.create_event(timed).close()",
    "Device.create_stream Stream.close": "device.create_stream().close()",
    "Device.create_stream (with options)": "device.create_stream(options=StreamOptions(priority=-1)).close()",
    "Device.get_all_devices": "Device.get_all_devices()",
    "Device.memory_resource (assigned)": "device.memory_resource = default_pool",
    "Device.properties (and one of them)": "device.properties.multiprocessor_count",
    "Device.set_current": "device.set_current()",
    "Device.set_current (a context)": "device.set_current(primary)",
    "Device.sync": "device.sync()",
    "Device.sync (after a launch)": "launch(stream, config, empty); device.sync()",
    "Device.to_system_device": "device.to_system_device()",
    "Context.create_stream": "context.create_stream().close()",
    "ContextOptions": "ContextOptions([sms])",
    "SMResource.split": "all_sms.split(some_sms)",
    "WorkqueueResource.configure": "workqueue.configure(WorkqueueResourceOptions())",
    "Event.__sub__": "end - start",
    "Event.is_done (not shared)": "end.is_done",
    "Event.sync": "end.sync()",
    "Event.sync (after a launch)": "launch(stream, config, empty); stream.record(event).sync()",
    "Host": "Host()",
    "Host.numa_current": "Host.numa_current()",
    "Process": "checkpoint.Process(1)",
    "Stream.record": "stream.record(event)",
    "Stream.record (a new event)": "stream.record()",
    "Stream.sync": "stream.sync()",
    "Stream.sync (after a launch)": "launch(stream, config, empty); stream.sync()",
    "Stream.sync (the default stream)": "LEGACY_DEFAULT_STREAM.sync()",
    "Stream.wait": "stream.wait(end)",
    "Stream.wait (for a stream)": "stream.wait(other_stream)",
    # From here on the process has shared a stream with another library, for which a wait must allow.
    "Device.create_stream (wrapping)": "device.create_stream(foreign_stream)",
    "Stream.from_handle": "Stream.from_handle(raw_stream)",
    "Stream.__cuda_stream__": "shared_stream.__cuda_stream__()",
    "Stream.sync (shared, after a launch)": "launch(shared_stream, config, empty); shared_stream.sync()",
    "Device.sync (beside another library)": "device.sync()",
    # Launches
    "LaunchConfig": "LaunchConfig(grid=1, block=256)",
    "LaunchConfig (of tuples)": "LaunchConfig(grid=(4, 4), block=(16, 16), shmem_size=1024)",
    "launch": f"launch(stream, config, add, {ARGUMENTS})",
    "launch (no arguments)": "launch(stream, config, empty)",
    "launch (addresses)": "launch(stream, config, add, address, address, address, scale, n)",
    "launch (another stream)": f"launch(other_stream, config, add, {ARGUMENTS})",
    "launch (the default stream)": f"launch(LEGACY_DEFAULT_STREAM, config, add, {ARGUMENTS})",
    "launch (clusters)": "launch(stream, clustered, empty)",
    "launch (captured)": f"launch(building, config, add, {ARGUMENTS})",
    "launch (a new Kernel)": f"launch(stream, config, code.get_kernel('add'), {ARGUMENTS})",
    "host_launch": "host_launch(stream, list)",
    "pack_host_copy_args": "pack_host_copy_args(pinned, other_pinned, 4)",
    # Memory
    "Device.allocate Buffer.close": "device.allocate(4096, stream=stream).close()",
    "Buffer.__dlpack__": "a.__dlpack__(stream=1, max_version=(1, 0))",
    "Buffer.__dlpack__ (to torch)": "torch.from_dlpack(b)",
    "Buffer.__dlpack_device__": "a.__dlpack_device__()",
    "Buffer.copy_from": "b.copy_from(a, stream=stream)",
    "Buffer.copy_from (pinned)": "b.copy_from(pinned, stream=stream)",
    "Buffer.copy_from (with options)": "b.copy_from(a, stream=stream, options=copy_options)",
    "Buffer.copy_to": "a.copy_to(b, stream=stream)",
    "Buffer.copy_to (a new buffer)": "a.copy_to(stream=stream)",
    "Buffer.fill": "a.fill(0, stream=stream)",
    "Buffer.fill (a pattern)": "a.fill(scale, stream=stream)",
    "Buffer.from_handle": "Buffer.from_handle(address, 4096)",
    "Buffer.ipc_descriptor": "shared.ipc_descriptor",
    "Buffer.set_deallocation_stream": "a.set_deallocation_stream(stream)",
    "copy_batch": "copy_batch(stream, [a, a], [b, c])",
    "MemoryResource.allocate": "pool.allocate(1 << 20, stream=stream).close()",
    "MemoryResource.deallocate": "pool.deallocate(driver.cuMemAllocAsync(4, stream.handle)[1], 4, stream=stream)",
    "DeviceMemoryResource": "DeviceMemoryResource(0)",
    "DeviceMemoryResource.close": "DeviceMemoryResource(0, DeviceMemoryResourceOptions(max_size=page)).close()",
    "DeviceMemoryResource.register": "shared_pool.register(pool_uuid)",
    "DeviceMemoryResource.from_registry": "DeviceMemoryResource.from_registry(pool_uuid)",
    "DeviceMemoryResource.peer_accessible_by (assigned)": "pool.peer_accessible_by = []",
    "DeviceMemoryResource.trim": "pool.trim()",
    "IPCAllocationHandle.__int__": "int(pool_handle)",
    "PeerAccessibleBySet.__contains__": "0 in peers",
    "PeerAccessibleBySet.__iter__": "list(peers)",
    "PeerAccessibleBySet.__len__": "len(peers)",
    "PeerAccessibleBySet.discard": "peers.discard(0)",
    "GraphMemoryResource GraphMemoryResource.close": "GraphMemoryResource(0).close()",
    "GraphMemoryResource (allocating)": "graph_memory.allocate(4096, stream=building).close()",
    "GraphMemoryResource.trim": "graph_memory.trim()",
    "LegacyPinnedMemoryResource.allocate": "legacy.allocate(4096).close()",
    "LegacyPinnedMemoryResource.deallocate": "legacy.deallocate(driver.cuMemAllocHost(4)[1], 4)",
    "ManagedBuffer.accessed_by (assigned)": "managed.accessed_by = [device]",
    "ManagedBuffer.discard": "managed.discard(stream=stream)",
    "ManagedBuffer.discard_prefetch": "managed.discard_prefetch(device, stream=stream)",
    "ManagedBuffer.from_handle": "ManagedBuffer.from_handle(managed_address, 4096)",
    "ManagedBuffer.preferred_location (assigned)": "managed.preferred_location = device",
    "ManagedBuffer.prefetch": "managed.prefetch(device, stream=stream)",
    "ManagedBuffer.read_mostly (assigned)": "managed.read_mostly = False",
    "AccessedBySet.__contains__": "device in accessors",
    "AccessedBySet.__iter__": "list(accessors)",
    "AccessedBySet.__len__": "len(accessors)",
    "AccessedBySet.add AccessedBySet.discard": "accessors.add(device); accessors.discard(device)",
    "discard_batch": "discard_batch(stream, [managed])",
    "discard_prefetch_batch": "discard_prefetch_batch(stream, [managed], device)",
    "prefetch_batch": "prefetch_batch(stream, [managed], device)",
    "ManagedMemoryResource ManagedMemoryResource.close": "ManagedMemoryResource().close()",
    "ManagedMemoryResource.allocate": "managed_pool.allocate(4096, stream=stream).close()",
    "ManagedMemoryResource.trim": "managed_pool.trim()",
    "PinnedMemoryResource PinnedMemoryResource.close": "PinnedMemoryResource().close()",
    "PinnedMemoryResource.allocate": "pinned_pool.allocate(4096, stream=stream).close()",
    "PinnedMemoryResource.register": "pinned_pool.register(pinned_uuid)",
    "PinnedMemoryResource.from_registry": "PinnedMemoryResource.from_registry(pinned_uuid)",
    "PinnedMemoryResource.trim": "pinned_pool.trim()",
    "VirtualMemoryResource": "VirtualMemoryResource(0)",
    "VirtualMemoryResource.allocate VirtualMemoryResource.deallocate VirtualMemoryBuffer.close": (
        "virtual.allocate(page).close()"
    ),
    "VirtualMemoryResource.modify_allocation": "virtual.modify_allocation(virtual.allocate(page), 2 * page).close()",
    "VirtualMemoryFdBufferDescriptor.from_fds IPCAllocationHandle.close": (
        "type(virtual_descriptor).from_fds(virtual_descriptor.fds, [page]).handles[0].close()"
    ),
    # Code
    "Program Program.close": "Program(source, 'c++', options).close()",
    "Program.compile": f"Program({EDITED}, 'c++', options).compile('cubin')",
    "Program.compile (to PTX)": f"Program({EDITED}, 'c++', options).compile('ptx')",
    "Program.compile (the same again)": "Program(source, 'c++', options).compile('cubin')",
    "Program.compile (with a cache)": "Program(source, 'c++', options).compile('cubin', cache=memory_cache)",
    "ProgramOptions.as_bytes": "options.as_bytes('nvrtc')",
    "Linker Linker.close": "Linker(ptx, options=link_options).close()",
    "Linker.link": "Linker(ptx, options=link_options).link('cubin')",
    "Linker.get_error_log": "linker.get_error_log()",
    "Linker.get_info_log": "linker.get_info_log()",
    "Linker.which_backend": "Linker.which_backend()",
    "LinkerOptions.as_bytes": "link_options.as_bytes()",
    **{
        f"ObjectCode.from_{kind}": f"ObjectCode.from_{kind}(cubin)"
        for kind in ("cubin", "fatbin", "library", "ltoir", "object", "ptx")
    },
    "ObjectCode.get_kernel": "code.get_kernel('add')",
    "ObjectCode.get_kernel (loading)": "ObjectCode.from_cubin(cubin).get_kernel('add')",
    "ObjectCode.get_module": "code.get_module()",
    "Kernel.attributes (and one of them)": "add.attributes.num_regs",
    "Kernel.from_handle": "Kernel.from_handle(kernel_handle, code)",
    "KernelAttributes.__getitem__": "attributes[0]",
    "KernelOccupancy.available_dynamic_shared_memory_per_block": (
        "occupancy.available_dynamic_shared_memory_per_block(1, 256)"
    ),
    "KernelOccupancy.max_active_blocks_per_multiprocessor": (
        "add.occupancy.max_active_blocks_per_multiprocessor(256, 0)"
    ),
    "KernelOccupancy.max_active_clusters": "occupancy.max_active_clusters(clustered, stream=stream)",
    "KernelOccupancy.max_potential_block_size": "occupancy.max_potential_block_size(0, 0)",
    "KernelOccupancy.max_potential_cluster_size": "occupancy.max_potential_cluster_size(config, stream=stream)",
    "make_program_cache_key": (
        "make_program_cache_key(code=source, code_type='c++', options=options, target_type='cubin')"
    ),
    "FileStreamProgramCache": "FileStreamProgramCache(folder.name)",
    "InMemoryProgramCache": "InMemoryProgramCache()",
    **{
        f"{cls}.{method}": statement.format(cache)
        for cls, cache in (("FileStreamProgramCache", "file_cache"), ("InMemoryProgramCache", "memory_cache"))
        for method, statement in {
            "__getitem__": "{0}['key']",
            "__len__": "len({0})",
            "__setitem__": "{0}['key'] = entry",
            "__delitem__": "del {0}['key']; {0}['key'] = entry",
            "clear": "{0}.clear(); {0}['key'] = entry",
        }.items()
    },
    "ProgramCacheResource.get": "memory_cache.get('missing')",
    "ProgramCacheResource.update": "memory_cache.update({'key': entry})",
    # Arrays
    "StridedMemoryView": "StridedMemoryView(array, -1)",
    "StridedMemoryView.__dlpack__": "view.__dlpack__(stream=-1, max_version=(1, 0))",
    "StridedMemoryView.__dlpack_device__": "view.__dlpack_device__()",
    "StridedMemoryView.as_tensor_map": "view.as_tensor_map((8, 8))",
    "StridedMemoryView.from_any_interface": "StridedMemoryView.from_any_interface(array, -1)",
    "StridedMemoryView.from_any_interface (a Buffer)": "StridedMemoryView.from_any_interface(a, -1)",
    "StridedMemoryView.from_array_interface": "StridedMemoryView.from_array_interface(array)",
    "StridedMemoryView.from_buffer": "StridedMemoryView.from_buffer(a, (32, 32), dtype=f4)",
    "StridedMemoryView.from_cuda_array_interface": "StridedMemoryView.from_cuda_array_interface(interface, -1)",
    "StridedMemoryView.from_dlpack": "StridedMemoryView.from_dlpack(array, -1)",
    "StridedMemoryView.from_dlpack (torch)": "StridedMemoryView.from_dlpack(tensor, -1)",
    "StridedMemoryView.from_dlpack (torch, ordered)": "StridedMemoryView.from_dlpack(tensor, raw_stream)",
    "StridedMemoryView.from_dlpack (CuPy)": "StridedMemoryView.from_dlpack(cupy_array, -1)",
    "StridedMemoryView.from_dlpack (CuPy, ordered)": "StridedMemoryView.from_dlpack(cupy_array, raw_stream)",
    "StridedMemoryView.view": "view.view(dtype=i4)",
    "args_viewable_as_strided_memory": "viewing(array)",
    "TensorMapDescriptor.replace_address": "tensor_map.replace_address(view)",
    "TensorMapDescriptorOptions": "TensorMapDescriptorOptions((8, 8))",
    # Textures
    "Device.create_mipmapped_array": CLOSED_BY_WITH["MipmappedArray"],
    "Device.create_opaque_array": CLOSED_BY_WITH["OpaqueArray"],
    "Device.create_surface_object": CLOSED_BY_WITH["SurfaceObject"],
    "Device.create_texture_object": CLOSED_BY_WITH["TextureObject"],
    **{f"{cls}.__enter__ {cls}.__exit__ {cls}.close": f"with {made}: pass" for cls, made in CLOSED_BY_WITH.items()},
    "MipmappedArray.get_level": "mipmap.get_level(0)",
    "MipmappedArrayOptions": "MipmappedArrayOptions((32, 32), 'float32', 1, 2)",
    "OpaqueArray.copy_from": "opaque.copy_from(a, stream=stream)",
    "OpaqueArray.copy_to": "opaque.copy_to(a, stream=stream)",
    "OpaqueArrayOptions": "OpaqueArrayOptions((32, 32), 'float32', 1)",
    "ResourceDescriptor.from_linear": "ResourceDescriptor.from_linear(a, format='float32', num_channels=1)",
    "ResourceDescriptor.from_mipmapped_array": "ResourceDescriptor.from_mipmapped_array(mipmap)",
    "ResourceDescriptor.from_opaque_array": "ResourceDescriptor.from_opaque_array(opaque)",
    "ResourceDescriptor.from_pitch2d": (
        "ResourceDescriptor.from_pitch2d(a, format='float32', num_channels=1, width=4, height=4, pitch_bytes=512)"
    ),
    # Graphs
    "Device.create_graph_builder GraphBuilder.close": "device.create_graph_builder().close()",
    "Stream.create_graph_builder": "other_stream.create_graph_builder()",
    "GraphBuilder.__cuda_stream__": "building.__cuda_stream__()",
    "GraphBuilder.begin_building GraphBuilder.end_building": (
        "other_stream.create_graph_builder().begin_building().end_building()"
    ),
    "GraphBuilder.callback": "building.callback(list)",
    "GraphBuilder.complete Graph.close": "built.complete().close()",
    "GraphBuilder.debug_dot_print": "built.debug_dot_print('/dev/null')",
    "GraphBuilder.embed": "building.embed(built)",
    "GraphBuilder.create_condition": "building.create_condition()",
    "GraphBuilder.if_else": "building.if_else(building.create_condition())",
    "GraphBuilder.if_then": "building.if_then(building.create_condition())",
    "GraphBuilder.switch": "building.switch(building.create_condition(), 2)",
    "GraphBuilder.while_loop": "building.while_loop(building.create_condition())",
    "GraphBuilder.split GraphBuilder.join": "GraphBuilder.join(*building.split(2))",
    "Graph.__getitem__": "executable[kernel_node]",
    "Graph.launch": "graph.launch(stream)",
    "Graph.launch (with buffers)": "executable.launch(stream)",
    "Graph.update": "executable.update(definition)",
    "Graph.upload": "graph.upload(stream)",
    "GraphDefinition": "GraphDefinition()",
    "GraphDefinition.create_condition": "definition.create_condition()",
    "GraphDefinition.debug_dot_print": "chain.debug_dot_print('/dev/null')",
    "GraphDefinition.edges": "chain.edges()",
    "GraphDefinition.empty": "definition.empty()",
    "GraphDefinition.instantiate": "chain.instantiate()",
    "GraphDefinition.join": "definition.join(empty_node, kernel_node)",
    "GraphDefinition.nodes": "chain.nodes()",
    **{f"GraphDefinition.{name}": f"definition.{call}" for name, call in OPERATIONS.items()},
    **{f"GraphNode.{name}": f"empty_node.{call}" for name, call in OPERATIONS.items()},
    "GraphNode.deallocate": "(made := definition.allocate(4)).deallocate(made.dptr)",
    "GraphNode.destroy": "definition.empty().destroy()",
    "GraphNode.join": "empty_node.join(kernel_node)",
    "GraphNode.pred (assigned)": "empty_node.pred = [kernel_node]",
    "GraphNode.succ (assigned)": "empty_node.succ = [kernel_node]",
    "AdjacencySet.__contains__": "kernel_node in successors",
    "AdjacencySet.__iter__": "list(successors)",
    "AdjacencySet.__len__": "len(successors)",
    "AdjacencySet.add AdjacencySet.discard": "successors.add(kernel_node); successors.discard(kernel_node)",
    **{f"{cls}Node.update": f"{kind}_node.update({values})" for cls, (kind, values) in UPDATES.items()},
    **{f"Executable{cls}Node.update": f"executable_{kind}.update({values})" for cls, (kind, values) in UPDATES.items()},
    **{
        f"Executable{cls}Node.disable Executable{cls}Node.enable": f"{node}.disable(); {node}.enable()"
        for cls in ("Kernel", "Memcpy", "Memset")
        for node in [f"executable_{cls.lower()}"]
    },
    # NVML, which is only read
    **{
        f"system.{member}": f"{target}.{member.rpartition('.')[2]}({values})"
        for target, rows in {
            "system": "get_driver_branch get_kernel_mode_driver_version get_num_devices get_nvml_version "
            "get_process_name:os.getpid() get_user_mode_driver_version get_p2p_status:gpu,gpu,'read' "
            "get_topology_common_ancestor:gpu,gpu Device:index=0 NvlinkInfo:gpu,0",
            "gpu": "Device.get_clock:'sm' Device.get_cpu_affinity Device.get_device_count Device.get_field_values:[1] "
            "Device.get_memory_affinity Device.get_nvlink:0 Device.get_nvlink_count Device.get_supported_event_types "
            "Device.to_cuda_device",
            "clock": "ClockInfo.get_current_mhz ClockInfo.get_max_customer_boost_mhz ClockInfo.get_max_mhz "
            "ClockInfo.get_min_max_clock_of_pstate_mhz:0 ClockInfo.get_offsets:0",
            "fields": "FieldValues.__getitem__:0 FieldValues.__len__ FieldValues.get_all_values FieldValues.validate",
            "loads": "GpuDynamicPstatesInfo.__getitem__:0 GpuDynamicPstatesInfo.__len__",
            "sensors": "ThermalSettings.__getitem__:0 ThermalSettings.__len__",
            "inforom": "InforomInfo.get_version:'oem' InforomInfo.validate",
            "mig": "MigInfo.get_device_by_index:0",
            "temperature": "Temperature.get_sensor Temperature.get_thermal_settings:'all' "
            "Temperature.get_threshold:'slowdown'",
        }.items()
        for member, _, values in (row.partition(":") for row in rows.split())
    },
    "system.Device.get_all_devices": "list(gpu.get_all_devices())",
    "system.Device.get_all_devices_with_cpu_affinity": "list(gpu.get_all_devices_with_cpu_affinity(0))",
    "system.Device.get_nvlinks": "list(gpu.get_nvlinks())",
    "system.Device.get_topology_nearest_gpus": "list(gpu.get_topology_nearest_gpus('node'))",
    "system.MigInfo.get_all_devices": "list(mig.get_all_devices())",
}


def members() -> dict[str, str]:
    """The kind of each member that can be called or read: "attribute", "options" or "call"."""
    found = {}
    for line in INTERFACE.read_text().splitlines():
        path, rest = re.split(r"(?=[ (])", line, maxsplit=1)
        name = re.sub(r"^(~|cuda\.core\.)(system\.)?((graph|utils|texture|typing|checkpoint)\.)?", r"\2", path)
        if rest.startswith(" attribute"):
            found[name] = "attribute"
        elif rest.startswith("("):
            found[name] = "options" if rest.endswith(" dataclass") else "call"
    return found


def reason_to_leave_out(member: str) -> str | None:
    return next((reason for reason, pattern in LEFT_OUT.items() if re.fullmatch(pattern, member)), None)


def all_calls() -> dict[str, Call]:
    """Every row by its name. Raises LookupError for a member that has none."""
    calls = {name: Call(statement) for name, statement in CALLS.items()}
    covered = {word for name in CALLS for word in name.partition(" (")[0].split()}
    for member, kind in members().items():
        owner, _, attribute = member.rpartition(".")
        if member in calls or reason_to_leave_out(member):
            continue
        if kind == "attribute" and owner in OBJECTS:
            calls[member] = Call(f"it.{attribute}", OBJECTS[owner])
        elif kind == "options":
            calls[member] = Call(f"{member}()")
        elif member not in covered:
            raise LookupError(f"{member} needs a row in calls.py, or its class one in samples.OBJECTS")
    return calls
