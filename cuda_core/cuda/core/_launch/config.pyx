"""The shape and attributes of a launch."""

cimport cython
from libc.stdint cimport UINT32_MAX

from cuda.core._driver.runtime cimport require_driver
from cuda.core._execution.context cimport checked_priority
from cuda.core._lifetime.handles cimport ContextRef, current_context
from cuda.core._memory.buffer cimport Buffer
from cuda.core._support.publishing cimport publish_type

cdef tuple POLICIES = (None, "DEFAULT", "SPREAD", "LOAD_BALANCING")
cdef tuple DOMAINS = (None, "default", "remote")
cdef tuple FIELDS = (
    "grid",
    "cluster",
    "block",
    "shmem_size",
    "is_cooperative",
    "programmatic_stream_serialization",
    "cluster_scheduling_policy_preference",
    "priority",
)
cdef tuple EXTRA_FIELDS = ("shared_memory_carveout", "l2_window", "sync_domain")


cdef inline uint32_t dimension(object size, str name, object whole) except 0:
    cdef long long value = 0
    if isinstance(size, int) or hasattr(size, "__index__"):
        try:
            value = size
        except OverflowError:
            value = 1LL << 32
    if value > UINT32_MAX:
        raise OverflowError(f"Each dimension of {name} must be below 2**32, not {whole!r}")
    if value < 1:
        raise ValueError(f"{name} must be a positive int or a tuple of up to three, not {whole!r}")
    return value


cdef inline Dimensions dimensions(object sizes, str name) except *:
    if not isinstance(sizes, tuple):
        return Dimensions(dimension(sizes, name, sizes), 1, 1)
    cdef tuple given = <tuple>sizes
    cdef Py_ssize_t count = len(given)
    return Dimensions(
        dimension(given[0] if count <= 3 else None, name, sizes) if count else 1,
        dimension(given[1], name, sizes) if count > 1 else 1,
        dimension(given[2], name, sizes) if count > 2 else 1,
    )


cdef int index_in(tuple choices, object value, str name) except -1:
    if value not in choices:
        raise ValueError(f"{name} must be None or one of {', '.join(map(repr, choices[1:]))}, not {value!r}")
    return choices.index(value)


@cython.no_gc
cdef class LaunchConfig:
    """LaunchConfig(grid=None, cluster=None, block=None, shmem_size=None, is_cooperative=False,
    programmatic_stream_serialization=False, cluster_scheduling_policy_preference=None, priority=None, *,
    shared_memory_carveout=None, l2_window=None, sync_domain=None)\n--\n
    How to launch a kernel. It can be changed and reused.

    Args:
        grid: Blocks in up to three dimensions. With `cluster`, it counts clusters instead.
        cluster: Blocks per cluster, which share their shared memory.
        block: Threads per block.
        shmem_size: Bytes of dynamic shared memory per block. More than 48 KiB needs no other step.
        is_cooperative: Run all blocks at once, so that the grid can synchronise.
        programmatic_stream_serialization: Let the kernel start once the one before it triggers its completion.
        cluster_scheduling_policy_preference: "DEFAULT", "SPREAD" or "LOAD_BALANCING".
        priority: Lower numbers run first. 0 takes the stream's priority.
        shared_memory_carveout: The percentage of L1 to use as shared memory.
        l2_window: A buffer whose data should persist in L2, or a pair of it and the fraction that should.
        sync_domain: The memory synchronisation domain, "default" or "remote".

    Example:
        >>> config = LaunchConfig(grid=(4, 2), block=256)
        >>> config.grid, config.block
        ((4, 2, 1), (256, 1, 1))
    """

    def __init__(
        self,
        grid: int | tuple[int, ...] | None = None,
        cluster: int | tuple[int, ...] | None = None,
        block: int | tuple[int, ...] | None = None,
        shmem_size: int | None = None,
        is_cooperative: bool = False,
        programmatic_stream_serialization: bool = False,
        cluster_scheduling_policy_preference: str | None = None,
        priority: int | None = None,
        *,
        shared_memory_carveout: int | None = None,
        l2_window: Buffer | tuple[Buffer, float] | None = None,
        sync_domain: str | None = None,
    ) -> None:
        self.grid_size, self.grid_tuple, self.block_tuple = dimensions(grid, "grid"), None, None
        if block is None and cluster is not None:
            raise ValueError(
                "block is missing. The second positional argument is cluster, so write "
                f"LaunchConfig(grid={grid!r}, block={cluster!r})."
            )
        self.block_size = dimensions(block, "block")
        self.is_cooperative = is_cooperative
        self.programmatic_stream_serialization = programmatic_stream_serialization
        if cluster is not None:
            self.cluster = cluster
        if shmem_size is not None:
            self.shmem_size = shmem_size
        if cluster_scheduling_policy_preference is not None:
            self.cluster_scheduling_policy_preference = cluster_scheduling_policy_preference
        if priority is not None:
            self.priority = priority
        if shared_memory_carveout is not None or l2_window is not None or sync_domain is not None:
            self.shared_memory_carveout = shared_memory_carveout
            self.l2_window, self.sync_domain = l2_window, sync_domain

    @classmethod
    def for_elements(cls, n: int | tuple[int, ...], block: int | tuple[int, ...] = 256) -> LaunchConfig:
        """A launch with a thread for each of `n` elements, rounded up to whole blocks. With none it does nothing.

        Args:
            n: How many, or how many in each of up to three dimensions, x first.
            block: Threads per block.

        Example:
            >>> LaunchConfig.for_elements(1000).grid
            (4, 1, 1)
        """
        cdef LaunchConfig config = cls(1, None, block)
        cdef uint32_t[3] threads = [config.block_size.x, config.block_size.y, config.block_size.z]
        cdef uint32_t[3] blocks = [1, 1, 1]
        cdef tuple counts = n if isinstance(n, tuple) else (n,)
        cdef int axis
        for axis, count in enumerate(counts):
            if not hasattr(count, "__index__"):
                raise TypeError(f"n must be an int or a tuple of up to three, not {n!r}")
            if (count := count.__index__()) < 0 or axis > 2:
                raise ValueError(f"n must be an int from 0 up, or a tuple of up to three, not {n!r}")
            if (count := -(-count // threads[axis])) > UINT32_MAX:
                raise OverflowError(f"{n!r} elements need {count} blocks of {threads[axis]}, which no grid can have.")
            blocks[axis] = count
        config.grid_size = Dimensions(blocks[0] if blocks[1] and blocks[2] else 0, blocks[1] or 1, blocks[2] or 1)
        return config

    cdef int fill(self, NativeConfig* native) except -1:
        """Describe the launch to the driver, all but its stream."""
        cdef Dimensions cluster = self.cluster_size
        cdef cu.CUlaunchAttributeValue* value
        # A product too large to hold saturates, for the check of the grid's limits to refuse.
        native.gridDimX = min(<uint64_t>self.grid_size.x * max(cluster.x, 1U), UINT32_MAX)
        native.gridDimY = min(<uint64_t>self.grid_size.y * max(cluster.y, 1U), UINT32_MAX)
        native.gridDimZ = min(<uint64_t>self.grid_size.z * max(cluster.z, 1U), UINT32_MAX)
        native.blockDimX, native.blockDimY, native.blockDimZ = self.block_size.x, self.block_size.y, self.block_size.z
        native.sharedMemBytes, native.numAttrs = self.shared_bytes, 0
        native.hStream = NULL
        native.attrs = NULL
        if cluster.x:
            value = native.add(cu.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
            value.clusterDim.x, value.clusterDim.y, value.clusterDim.z = cluster.x, cluster.y, cluster.z
        if self.is_cooperative:
            native.add(cu.CU_LAUNCH_ATTRIBUTE_COOPERATIVE).cooperative = 1
        if self.programmatic_stream_serialization:
            value = native.add(cu.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
            value.programmaticStreamSerializationAllowed = 1
        if self.launch_priority:
            native.add(cu.CU_LAUNCH_ATTRIBUTE_PRIORITY).priority = self.launch_priority
        if self.policy:
            value = native.add(cu.CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE)
            value.clusterSchedulingPolicyPreference = <cu.CUclusterSchedulingPolicy>(self.policy - 1)
        if self.carveout:
            require_driver(12050, "LaunchConfig.shared_memory_carveout")
            native.add(cu.CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT).sharedMemCarveout = self.carveout - 1
        if self.domain:
            value = native.add(cu.CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN)
            value.memSyncDomain = <cu.CUlaunchMemSyncDomain>(self.domain - 1)
        if self.window is not None and (window := self.l2_window) is not None:
            buffer, fraction = window
            (<Buffer>buffer).pin()
            value = native.add(cu.CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW)
            value.accessPolicyWindow.base_ptr = <void*>(<Buffer>buffer).address
            value.accessPolicyWindow.num_bytes = (<Buffer>buffer).nbytes
            value.accessPolicyWindow.hitRatio = fraction
            value.accessPolicyWindow.hitProp = cu.CU_ACCESS_PROPERTY_PERSISTING
            value.accessPolicyWindow.missProp = cu.CU_ACCESS_PROPERTY_STREAMING
        return 0

    @property
    def grid(self) -> tuple[int, int, int]:
        """Blocks in the grid, or clusters if there is a `cluster`."""
        with cython.critical_section(self):
            if self.grid_tuple is None:
                self.grid_tuple = self.grid_size.x, self.grid_size.y, self.grid_size.z
            return self.grid_tuple

    @grid.setter
    def grid(self, value: int | tuple[int, ...]) -> None:
        cdef Dimensions size = dimensions(value, "grid")
        with cython.critical_section(self):
            self.grid_size, self.grid_tuple = size, None

    @property
    def block(self) -> tuple[int, int, int]:
        """Threads in a block."""
        with cython.critical_section(self):
            if self.block_tuple is None:
                self.block_tuple = self.block_size.x, self.block_size.y, self.block_size.z
            return self.block_tuple

    @block.setter
    def block(self, value: int | tuple[int, ...]) -> None:
        cdef Dimensions size = dimensions(value, "block")
        with cython.critical_section(self):
            self.block_size, self.block_tuple = size, None

    @property
    def cluster(self) -> tuple[int, int, int] | None:
        """Blocks in a cluster."""
        return (self.cluster_size.x, self.cluster_size.y, self.cluster_size.z) if self.cluster_size.x else None

    @cluster.setter
    def cluster(self, value: int | tuple[int, ...] | None) -> None:
        self.cluster_size = Dimensions(0, 0, 0) if value is None else dimensions(value, "cluster")

    @property
    def shmem_size(self) -> int:
        """Bytes of dynamic shared memory per block."""
        return self.shared_bytes

    @shmem_size.setter
    def shmem_size(self, value: int) -> None:
        if isinstance(value, float) and value.is_integer():  # Programs divide with /.
            value = int(value)
        elif not hasattr(value, "__index__"):
            raise TypeError(f"shmem_size must be a whole number of bytes, not {type(value).__name__}")
        if not 0 <= value <= UINT32_MAX:
            raise ValueError(f"shmem_size must be from 0 to 2**32 - 1 bytes, not {value}")
        self.shared_bytes = value

    @property
    def priority(self) -> int:
        """The kernel's priority, or 0 for its stream's."""
        return self.launch_priority

    @priority.setter
    def priority(self, value: int) -> None:
        cdef ContextRef context
        if value and current_context(context) == cu.CUDA_SUCCESS and context.get() != NULL:
            checked_priority(context, value)
        self.launch_priority = value

    @property
    def cluster_scheduling_policy_preference(self) -> str | None:
        """How clusters are placed on the device."""
        return POLICIES[self.policy]

    @cluster_scheduling_policy_preference.setter
    def cluster_scheduling_policy_preference(self, value: str | None) -> None:
        self.policy = index_in(POLICIES, value, "cluster_scheduling_policy_preference")

    @property
    def shared_memory_carveout(self) -> int | None:
        """The percentage of L1 to use as shared memory."""
        return self.carveout - 1 if self.carveout else None

    @shared_memory_carveout.setter
    def shared_memory_carveout(self, value: int | None) -> None:
        if value is not None and not (isinstance(value, int) and 0 <= value <= 100):
            raise ValueError(f"shared_memory_carveout must be a percentage from 0 to 100, not {value!r}")
        self.carveout = 0 if value is None else value + 1

    @property
    def l2_window(self) -> tuple[Buffer, float] | None:
        """The buffer whose data should persist in L2, and the fraction of it that should."""
        with cython.critical_section(self):
            return self.window

    @l2_window.setter
    def l2_window(self, value: Buffer | tuple[Buffer, float] | None) -> None:
        window = (value, 1.0) if isinstance(value, Buffer) else value
        if window is not None:
            if not (isinstance(window, tuple) and len(window) == 2 and isinstance(window[0], Buffer)):
                raise TypeError(f"l2_window must be a Buffer or a (Buffer, fraction) pair, not {value!r}")
            if not 0 <= window[1] <= 1:
                raise ValueError(f"The fraction in l2_window must be from 0 to 1, not {window[1]}")
        with cython.critical_section(self):
            self.window = window

    @property
    def sync_domain(self) -> str | None:
        """The memory synchronisation domain."""
        return DOMAINS[self.domain]

    @sync_domain.setter
    def sync_domain(self, value: str | None) -> None:
        self.domain = index_in(DOMAINS, value, "sync_domain")

    def __eq__(self, other: object) -> bool:
        return values_of(self) == values_of(other) if isinstance(other, LaunchConfig) else NotImplemented

    def __hash__(self) -> int:
        return hash(tuple(values_of(self).values()))

    def __repr__(self) -> str:
        return f"LaunchConfig({', '.join([f'{name}={value!r}' for name, value in values_of(self).items()])})"

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.grid_size.x:
            values = values_of(self)
            return type(self).for_elements, ((0, *values.pop("grid")[1:]), 1), (None, values)
        return type(self), (self.grid, None, self.block), (None, values_of(self))


cdef dict values_of(LaunchConfig config):
    extras = tuple([name for name in EXTRA_FIELDS if getattr(config, name) is not None])
    return {name: getattr(config, name) for name in FIELDS + extras}


publish_type(LaunchConfig, "cuda.core.LaunchConfig")
