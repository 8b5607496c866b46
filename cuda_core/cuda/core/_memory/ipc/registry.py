"""Sharing pools and buffers between processes."""

from __future__ import annotations

import threading
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar
from uuid import UUID, uuid4
from weakref import WeakValueDictionary

from cuda.core._driver.errors import CUDAError
from cuda.core._execution.device import Device
from cuda.core._memory.buffer import Buffer
from cuda.core._memory.ipc import sharing
from cuda.core._memory.ipc.descriptors import (
    IPCBufferDescriptor,
    PoolBufferDescriptor,
    VirtualMemoryFabricBufferDescriptor,
    describe,
)
from cuda.core._memory.ipc.sharing import IPCAllocationHandle, adopt, duplicate
from cuda.core._memory.resources.pool import PoolResource, ShareablePool

Pool = TypeVar("Pool", bound=ShareablePool)

pools: WeakValueDictionary[int, Any] = WeakValueDictionary()  # By each UUID's int, which is quicker to hash.
_registry_lock = threading.RLock()


class WrongPoolError(CUDAError, ValueError):
    """A buffer's descriptor was given to another pool than its own."""


def require_shared(resource: Any) -> None:
    if isinstance(resource, PoolResource) and resource.is_closed:
        raise RuntimeError(f"This {type(resource).__name__} has been closed, and cannot be used any more.")
    if not getattr(resource, "is_ipc_enabled", False):
        raise RuntimeError(
            "This memory cannot be shared, as its resource is not IPC-enabled: use a pool created with "
            "ipc_enabled=True, or a VirtualMemoryResource on a device and with a handle_type."
        )


def share(pool: ShareablePool) -> None:
    """Give a new pool its name and its file descriptor."""
    uuid = uuid4()
    pool._handle, pool._uuid = adopt(sharing.export_pool(pool), uuid), uuid
    ForkingPickler.register(type(pool), _send_pool)
    register(pool, uuid)


def _find(cls: type[Pool], uuid: UUID | None) -> Pool | None:
    pool = pools.get(uuid.int) if isinstance(uuid, UUID) else None
    if pool is None or pool.is_closed:
        return None
    if not isinstance(pool, cls):
        raise TypeError(f"The pool {uuid} is a {type(pool).__name__}, not a {cls.__name__}.")
    return pool


def registered(cls: type[Pool], uuid: UUID) -> Pool:
    pool = _find(cls, uuid)
    if pool is None:
        raise RuntimeError(
            f"This process has no open memory resource registered as {uuid}. Send it through multiprocessing, or map "
            "it with from_allocation_handle and register it, and keep a reference to it."
        )
    return pool


def register(pool: Pool, uuid: UUID) -> Pool:
    require_shared(pool)
    if not isinstance(uuid, UUID):
        raise TypeError(f"uuid must be a uuid.UUID, not {type(uuid).__name__}")
    with _registry_lock:
        if first := _find(type(pool), uuid):
            return first
        if pool.uuid not in (None, uuid):
            raise ValueError(f"This pool's UUID is {pool.uuid}, so it cannot be registered as {uuid}.")
        pool._uuid, pools[uuid.int] = uuid, pool
    return pool


def map_pool(cls: type[Pool], device: Device, fd: int | IPCAllocationHandle) -> Pool:
    handle = duplicate(fd)
    with _registry_lock:
        if known := _find(cls, handle.uuid):
            return known
        pool: Any = cls.__new__(cls)
        sharing.import_pool(pool, device.device_id, int(handle))
        pool._handle = handle
        pool._attach(device.device_id)
        ForkingPickler.register(cls, _send_pool)
        mapped: Pool = register(pool, handle.uuid) if handle.uuid else pool
    return mapped


def _send_pool(pool: ShareablePool) -> tuple[Any, ...]:
    device = None if pool.device_id < 0 else Device(pool.device_id).uuid
    return _receive_pool, (type(pool), device, pool.allocation_handle, pool.uuid)


def _receive_pool(cls: type[Pool], device: str | None, handle: IPCAllocationHandle, uuid: UUID | None) -> Pool:
    pool = _find(cls, uuid) or map_pool(cls, device_with(device) if device else Device(), handle)
    return register(pool, uuid) if uuid else pool


def device_with(uuid: str) -> Device:
    """The device that another process named, whose ordinal there may differ."""
    for device in Device.get_all_devices():
        if device.uuid == uuid:
            return device
    raise RuntimeError(f"The memory is on GPU {uuid}, which this process cannot see: check CUDA_VISIBLE_DEVICES.")


def describe_buffer(buffer: Buffer) -> IPCBufferDescriptor:
    pool: Any = buffer.memory_resource
    if not getattr(pool, "is_ipc_enabled", False):  # A pool that has been closed still lets its buffers be named.
        require_shared(pool)
    name, offset = sharing.export_buffer(buffer)
    return describe(name, offset, buffer.size, None if pool.is_mapped else pool.uuid)


def import_buffer(resource: Any, descriptor: IPCBufferDescriptor, stream: Any) -> Buffer:
    if not isinstance(descriptor, IPCBufferDescriptor):
        raise TypeError(f"ipc_descriptor must come from Buffer.ipc_descriptor, not be a {type(descriptor).__name__}")
    if not hasattr(resource, "is_ipc_enabled"):
        raise TypeError(f"mr must be a pool or a VirtualMemoryResource, not {type(resource).__name__}")
    require_shared(resource)
    if isinstance(descriptor, PoolBufferDescriptor) != isinstance(resource, PoolResource):
        raise TypeError(f"A {type(resource).__name__} cannot import a {type(descriptor).__name__}.")
    if not isinstance(descriptor, PoolBufferDescriptor):
        buffer: Buffer = resource._import(descriptor, stream)
        return buffer
    name, offset, size, wanted = descriptor._fields()
    given = resource.allocation_handle.uuid
    if wanted and given and wanted != given:
        raise WrongPoolError(f"The buffer belongs to the pool {wanted}, but mr is the pool {given}.")
    return sharing.import_buffer(resource, name, offset, size, stream)


def receive_buffer(resource: Any, descriptor: IPCBufferDescriptor) -> Buffer:
    """Unpickle a buffer. It is freed after the default stream of its own device."""
    with Device(None if resource.device_id < 0 else resource.device_id) as device:
        return import_buffer(resource, descriptor, device.default_stream)


def receive_fabric_descriptor(handles: Any, sizes: Any, size: int, owner: str | None) -> IPCBufferDescriptor:
    return VirtualMemoryFabricBufferDescriptor.from_handles(handles, sizes, size=size, owner_uuid=owner)
