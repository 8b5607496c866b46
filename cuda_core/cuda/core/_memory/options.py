"""The options of memory resources and copies."""

from collections.abc import Iterable
from dataclasses import dataclass

from cuda.core._execution.device import Device
from cuda.core._execution.host import Host
from cuda.core._support.construction import quickly_constructed
from cuda.core._support.enums import (
    ManagedMemoryLocationType,
    MemcpyOverlapMode,
    MemcpySrcAccessOrder,
    VirtualMemoryAccessType,
    VirtualMemoryAllocationType,
    VirtualMemoryGranularityType,
    VirtualMemoryHandleType,
    VirtualMemoryLocationType,
)
from cuda.core._support.lazy import publish


@quickly_constructed
@dataclass(slots=True, weakref_slot=True)
class DeviceMemoryResourceOptions:
    """Options for a new pool of device memory.

    Attributes:
        ipc_enabled: Whether other processes can map the pool and its buffers.
        max_size: The most bytes that the pool may hold, which the driver rounds up. With 0 the driver chooses.
    """

    ipc_enabled: bool = False
    max_size: int = 0


@quickly_constructed
@dataclass(slots=True, weakref_slot=True)
class PinnedMemoryResourceOptions:
    """Options for a new pool of pinned host memory.

    Attributes:
        ipc_enabled: Whether other processes can map the pool and its buffers.
        max_size: The most bytes that the pool may hold, which the driver rounds up. With 0 the driver chooses.
        numa_id: The NUMA node. By default any will do, but a shared pool takes the one nearest to the current device.
    """

    ipc_enabled: bool = False
    max_size: int = 0
    numa_id: int | None = None


@quickly_constructed
@dataclass(slots=True, weakref_slot=True)
class ManagedMemoryResourceOptions:
    """Options for a new pool of managed memory.

    Attributes:
        preferred_location: The device or NUMA node where pages should stay. With no type, -1 means the host.
        preferred_location_type: "device" needs a number and "host" takes none. "host_numa" without one means the node
            nearest to the current device.
    """

    preferred_location: int | None = None
    preferred_location_type: ManagedMemoryLocationType | str | None = None


@dataclass
class VirtualMemoryResourceOptions:
    """How a `VirtualMemoryResource` makes and maps memory.

    Attributes:
        allocation_type: Only "pinned" is possible.
        location_type: "device", "host" or "host_numa".
        handle_type: How memory is shared between processes: "posix_fd", "fabric", or None, which "host" requires.
        granularity: Whether sizes round up to the "minimum" or the "recommended" multiple.
        gpu_direct_rdma: Whether network cards can be given the memory.
        addr_hint: An address to ask for, which the driver may ignore.
        addr_align: The alignment of the address, a power of two. The default is the granularity.
        peers: The other devices that may use the memory.
        self_access: What its own location may do: "rw", "r", or None for nothing.
        peer_access: What the peers may do.
        numa_id: The node, for "host_numa" only.
    """

    allocation_type: VirtualMemoryAllocationType | str = VirtualMemoryAllocationType.PINNED
    location_type: VirtualMemoryLocationType | str = VirtualMemoryLocationType.DEVICE
    handle_type: VirtualMemoryHandleType | str | None = VirtualMemoryHandleType.POSIX_FD
    granularity: VirtualMemoryGranularityType | str = VirtualMemoryGranularityType.RECOMMENDED
    gpu_direct_rdma: bool = False
    addr_hint: int | None = 0
    addr_align: int | None = None
    peers: Iterable[int] = ()
    self_access: VirtualMemoryAccessType | str | None = VirtualMemoryAccessType.READ_WRITE
    peer_access: VirtualMemoryAccessType | str | None = VirtualMemoryAccessType.READ_WRITE
    numa_id: int | None = None

    def __post_init__(self) -> None:
        self.peers = tuple(self.peers)


@dataclass(frozen=True)
class CopyOptions:
    """Hints for one copy.

    Attributes:
        src_access_order: When the source is read: in "stream" order, "during_api_call", or at "any" time until the
            copy ends. With the last two, no queued work may be using the source.
        src_location_hint: Where a managed or pageable source is now.
        dst_location_hint: Where a managed or pageable destination is now.
        overlap_mode: Whether the copy should try to run beside kernels.
    """

    src_access_order: MemcpySrcAccessOrder | str = "stream"
    src_location_hint: Device | Host | None = None
    dst_location_hint: Device | Host | None = None
    overlap_mode: MemcpyOverlapMode | str = "default"

    def __post_init__(self) -> None:
        object.__setattr__(self, "src_access_order", MemcpySrcAccessOrder(self.src_access_order))
        object.__setattr__(self, "overlap_mode", MemcpyOverlapMode(self.overlap_mode))


publish(DeviceMemoryResourceOptions, ManagedMemoryResourceOptions, PinnedMemoryResourceOptions)
publish(VirtualMemoryResourceOptions)
publish(CopyOptions, package="cuda.core.utils")
