"""Memory that is mapped piece by piece, so that it can grow and be shared."""

cimport cython
from libc.stdint cimport UINT64_MAX

from cuda.core._memory.buffer cimport Buffer, as_size
from cuda.core._memory.resource cimport MemoryResource
from cuda.core._support.publishing cimport publish_type

import dataclasses

from cuda.core._driver.errors import CUDAError
from cuda.core._driver.runtime import driver_version
from cuda.core._execution.device import Device
from cuda.core._memory.ipc import descriptors, sharing
from cuda.core._memory.ipc import registry as ipc
from cuda.core._memory.locations import DEVICE, HOST, HOST_NUMA, driver_location, numa_location
from cuda.core._memory.options import VirtualMemoryResourceOptions
from cuda.core._memory.resources import mapping
from cuda.core._memory.resources.mapping import Mapping, Physical, Reservation, VirtualMemoryBuffer
from cuda.core._memory.resources.pressure import with_retry
from cuda.core._support.enums import (
    VirtualMemoryAccessType, VirtualMemoryGranularityType, VirtualMemoryHandleType, VirtualMemoryLocationType,
)
from cuda.core._support.options import as_options
from cuda.core._support.values import as_integer

cdef object ON_DEVICE = VirtualMemoryLocationType.DEVICE


@cython.final
cdef class CheckedOptions:
    """Checked options, in the terms that the driver takes."""

    cdef tuple location
    cdef object device_id, handle_type, hint, alignment, granularity
    cdef bint for_rdma
    cdef dict access  # "rw" or "r", by DriverLocation.

    def __init__(self, device: Device, config: VirtualMemoryResourceOptions) -> None:
        if config.allocation_type != "pinned":
            raise ValueError(f"allocation_type must be 'pinned', not '{config.allocation_type}'.")
        self.device_id, self.location = device.device_id, chosen_location(device, config)
        if config.handle_type is not None:
            self.handle_type = member(VirtualMemoryHandleType, config.handle_type)
        self.for_rdma = bool(config.gpu_direct_rdma)
        self.hint = as_integer("addr_hint", config.addr_hint, 0, UINT64_MAX) if config.addr_hint else 0
        self.alignment = as_integer("addr_align", config.addr_align, 0, UINT64_MAX) if config.addr_align else 0
        if self.alignment & (self.alignment - 1):
            raise ValueError(f"addr_align must be a power of two, not {self.alignment}.")
        if self.location[0] == HOST and self.handle_type is not None:
            raise ValueError("Memory with location_type 'host' cannot be shared: pass handle_type=None.")
        self.check_features(device)
        modes = {driver_location(Device(peer)): config.peer_access for peer in config.peers}
        modes[self.location] = config.self_access
        self.access = {place: member(VirtualMemoryAccessType, mode) for place, mode in modes.items() if mode}
        is_recommended = member(VirtualMemoryGranularityType, config.granularity) == "recommended"
        self.granularity = mapping.granularity(self.location, self.handle_type, self.for_rdma, is_recommended)

    cdef int check_features(self, object device) except -1:
        require(device, "virtual_memory_management_supported")
        if self.for_rdma:
            require(device, "gpu_direct_rdma_supported")
        if self.handle_type == "posix_fd":
            require(device, "handle_type_posix_file_descriptor_supported")
        elif self.handle_type == "fabric":
            require(device, "handle_type_fabric_supported")
        # Older drivers have no property that says whether they map host memory.
        if self.location[0] == HOST and driver_version() >= 13000:
            require(device, "host_virtual_memory_management_supported")
        elif self.location[0] == HOST_NUMA and driver_version() >= 12090:
            require(device, "host_numa_virtual_memory_management_supported")
        return 0

    cdef object rounded(self, object size):
        size = as_size(size)
        return as_size(-(-size // self.granularity) * self.granularity)

    cdef object create(self, object size):
        def attempt() -> Physical:
            return Physical.create(self.device_id, size, self.location, self.handle_type, self.for_rdma)

        return with_retry(attempt, size, self.device_id, self.location[0] != DEVICE)

    cdef list map(self, list pieces):
        """Map the pieces, each a Physical and its access, one after another, at new addresses."""
        if not pieces:
            return []
        size = sum([physical.size for physical, _ in pieces])
        addresses = Reservation(self.device_id, size, self.alignment or self.granularity, self.hint)
        mappings, address = [], addresses.handle
        for physical, access in pieces:
            mappings.append(Mapping(addresses, address, physical, access))
            address += physical.size
        return mappings

    cdef list extend(self, list mappings, object physical):
        """Add a piece in place if the next addresses are free, and otherwise map everything anew."""
        if mappings:
            end = mappings[-1].handle + mappings[-1].size
            try:
                addresses = Reservation(self.device_id, physical.size, 0, end)
                if addresses.handle == end:
                    return [*mappings, Mapping(addresses, end, physical, self.access)]
            except CUDAError:
                pass
        return self.map([(old.physical, old.access) for old in mappings] + [(physical, self.access)])


cdef object member(object kind, object value):
    return value if type(value) is kind else kind(value)  # Calling an enum is slow.


cdef int require(object device, str feature) except -1:
    if not getattr(device.properties, feature):
        raise RuntimeError(f"These options need a device with {feature}, which {device} is not.")
    return 0


cdef tuple chosen_location(object device, object config):
    kind = member(VirtualMemoryLocationType, config.location_type)
    if kind is ON_DEVICE and config.numa_id is None:
        return DEVICE, device.device_id
    if kind == "host_numa_current":
        raise ValueError("The driver cannot allocate at 'host_numa_current': use 'host_numa' with a numa_id.")
    if (kind == "host_numa") != (config.numa_id is not None):
        raise ValueError(
            f"numa_id goes with location_type 'host_numa' and no other, not {config.numa_id} with '{kind}'."
        )
    return numa_location(config.numa_id, device) if kind == "host_numa" else (HOST, 0)


cdef class VirtualMemoryResource(MemoryResource):
    """VirtualMemoryResource(device_id, config=None)\n--\n
    Allocates through the driver's virtual memory interface: slowly and in large steps, but able to grow.
    """

    cdef dict __dict__
    cdef object _device, _device_id, _config

    def __init__(
        self, device_id: Device | int, config: VirtualMemoryResourceOptions | dict[str, Any] | None = None
    ) -> None:
        self._device = Device(device_id)
        self._device_id = self._device.device_id
        self._config = as_options(VirtualMemoryResourceOptions, config)
        self.checked_options()

    def allocate(self, size: int, *, stream: IsStreamType | None = None) -> VirtualMemoryBuffer:
        """Allocate `size` bytes, rounded up to the granularity and ready at once.

        Closing the buffer waits for `stream`, or else for the device's default stream.
        """
        options = self.checked_options()
        size = options.rounded(size)
        return self.assemble(options.extend([], options.create(size)) if size else [], stream)

    def modify_allocation(
        self, buf: Buffer, new_size: int, config: VirtualMemoryResourceOptions | dict[str, Any] | None = None
    ) -> VirtualMemoryBuffer:
        """A new buffer of at least `new_size` bytes that begins with the memory of `buf`, which stays valid.

        It has the same address if the range after `buf` is free. `config` applies to the added memory only.
        """
        if isinstance(buf, Buffer) and buf.is_closed:
            raise RuntimeError("This buffer has been closed, and cannot be grown.")
        if not isinstance(buf, VirtualMemoryBuffer) or buf.memory_resource is not self:
            raise TypeError(f"Only a buffer from this VirtualMemoryResource can be grown by it, not {buf!r}.")
        cdef CheckedOptions own = self.checked_options(), options = own
        if config is not None:
            options = CheckedOptions(self._device, as_options(VirtualMemoryResourceOptions, config))
        if (options.location, options.handle_type) != (own.location, own.handle_type):
            raise ValueError("config must have the location_type, numa_id and handle_type of the resource.")
        mappings = list(mapping.mappings_of(buf))
        missing = as_size(new_size) - sum([old.size for old in mappings])
        if missing > 0:
            options.rounded(new_size)
            mappings = options.extend(mappings, options.create(options.rounded(missing)))
        return self.assemble(mappings, buf)

    def deallocate(self, ptr: Any, size: int, *, stream: IsStreamType | None = None) -> None:
        """Unmap and free a whole reservation that no `Buffer` owns, after waiting for `stream`."""
        mapping.free_range(ptr, size, stream)

    @property
    def config(self) -> VirtualMemoryResourceOptions:
        """The options, which each allocation reads anew."""
        return self._config

    @property
    def device(self) -> Device | None:
        """The device that holds this memory, or None for the host."""
        return self._device if self.is_on_device() else None

    @property
    def device_id(self) -> int:
        """The device that holds this memory, or -1 for the host."""
        return self._device_id if self.is_on_device() else -1

    @property
    def is_device_accessible(self) -> bool:
        """Whether kernels can use this memory. Host memory needs `peers` for that."""
        return self.is_on_device() or bool(self._config.peers)

    @property
    def is_host_accessible(self) -> bool:
        """Whether the CPU can use this memory."""
        return not self.is_on_device()

    @property
    def is_ipc_enabled(self) -> bool:
        """Whether buffers can be sent to other processes: they are on a device, and have such a `handle_type`."""
        return self.is_on_device() and self._config.handle_type in ("posix_fd", "fabric")

    def __repr__(self) -> str:
        return f"<VirtualMemoryResource device={self.device}>"

    def __reduce__(self) -> tuple[Any, ...]:
        peers = [Device(peer).uuid for peer in self.config.peers]
        return type(self)._unpickle, (self._device.uuid, peers, self.config)

    @classmethod
    def _unpickle(cls, device: str, peers: list[str], config: VirtualMemoryResourceOptions) -> VirtualMemoryResource:
        ordinals = [ipc.device_with(peer).device_id for peer in peers]
        return cls(ipc.device_with(device), dataclasses.replace(config, peers=ordinals))

    cdef bint is_on_device(self) except -1:
        kind = self._config.location_type
        return kind is ON_DEVICE or kind == "device"

    cdef CheckedOptions checked_options(self):
        return CheckedOptions(self._device, self.config)

    cdef object assemble(self, list mappings, object after):
        return mapping.assemble(self, self._device_id, mappings, after)

    def _describe(self, mappings: tuple[Any, ...], size: int) -> VirtualMemoryDescriptor:
        if not self.is_ipc_enabled:
            ipc.require_shared(self)
        pieces, sizes = [each.physical for each in mappings], [each.size for each in mappings]
        if any([piece.is_imported for piece in pieces]):
            raise RuntimeError("Imported memory cannot be exported again: pass on the descriptor that it came from.")
        if self.config.handle_type == "fabric":
            return descriptors.VirtualMemoryFabricBufferDescriptor.from_handles(
                [piece.export_fabric() for piece in pieces], sizes, size=size, owner_uuid=self._device.uuid
            )
        handles = [sharing.adopt(piece.export_fd()) for piece in pieces]
        return descriptors.VirtualMemoryFdBufferDescriptor._of(handles, sizes, size)

    def _import(self, descriptor: Any, stream: IsStreamType) -> VirtualMemoryBuffer:
        options = self.checked_options()
        if descriptor.handle_type != options.handle_type:
            raise ValueError(
                f"The descriptor needs handle_type '{descriptor.handle_type}', not '{options.handle_type}'."
            )
        step = mapping.granularity(options.location, options.handle_type, options.for_rdma, False)
        if any([size % step for size in descriptor.sizes]):
            raise ValueError(f"The descriptor's sizes must be multiples of {step} bytes, not {descriptor.sizes}.")
        names = descriptor.handles if options.handle_type == "fabric" else descriptor.fds
        pieces = [Physical.open(options.device_id, *piece) for piece in zip(descriptor.sizes, names, strict=True)]
        return self.assemble(options.map([(piece, options.access) for piece in pieces]), stream)[: descriptor.size]


publish_type(VirtualMemoryResource, "cuda.core.VirtualMemoryResource")
