"""How many blocks and clusters of a kernel fit on a device."""

from cpython.number cimport PyNumber_Index as index

cimport cuda_h as cu
from cuda_h cimport driver

from cuda.core._lifetime.handles cimport ContextRef, RelaxedScope
from cuda.core._driver.runtime cimport check
from cuda.core._execution.context cimport any_context

from cuda.core._support import upward
from cuda.core._support.lazy import LazyModule

_attributes = LazyModule("cuda.core._code.attributes")


cdef class KernelOccupancy:
    """Occupancy calculators for one kernel, on the current device."""

    cdef Plan plan

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise RuntimeError("KernelOccupancy objects are not constructed directly: use Kernel.occupancy.")

    cdef cu.CUfunction function(self, RelaxedScope& scope, size_t shared_bytes) except NULL:
        """The kernel in the current context, allowed that much shared memory so that the answer matches a launch."""
        if self.plan is None:
            self.__init__()
        cdef ContextRef context = any_context("Occupancy")
        check(scope.enter(context), "Occupancy")
        if shared_bytes:
            self.plan.allow_shared_memory(context.get().device, shared_bytes)
        return self.plan.function()

    def max_active_blocks_per_multiprocessor(self, block_size: int, dynamic_shared_memory_size: int) -> int:
        """Return how many blocks can run at once on one multiprocessor.

        Args:
            block_size: Threads in each block.
            dynamic_shared_memory_size: Bytes of dynamic shared memory for each block.
        """
        cdef RelaxedScope scope
        cdef size_t shared_bytes = index(dynamic_shared_memory_size)
        cdef cu.CUfunction function = self.function(scope, shared_bytes)
        cdef int blocks
        check(
            driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, function, index(block_size), shared_bytes),
            "max_active_blocks_per_multiprocessor",
        )
        return blocks

    def max_potential_block_size(
        self, dynamic_shared_memory_needed: int | CUoccupancyB2DSize, block_size_limit: int
    ) -> MaxPotentialBlockSizeOccupancyResult:
        """Return the smallest grid and the largest block that fill the device.

        Args:
            dynamic_shared_memory_needed: Bytes per block, or a C function from the block size to those bytes.
            block_size_limit: The largest block that the kernel is written for, or 0 for any.
        """
        cdef RelaxedScope scope
        cdef size_t shared_bytes = 0, callback = 0
        cdef int grid, block
        if hasattr(dynamic_shared_memory_needed, "getPtr"):
            # Programs give cuda-bindings the function either as the object's value or as its `_ptr`. In the first
            # case `getPtr` points into the object itself.
            callback = dynamic_shared_memory_needed.getPtr()
            if 0 <= callback - id(dynamic_shared_memory_needed) < dynamic_shared_memory_needed.__sizeof__():
                callback = int(dynamic_shared_memory_needed)
        elif hasattr(dynamic_shared_memory_needed, "__index__"):
            shared_bytes = dynamic_shared_memory_needed
        else:
            raise TypeError(
                "dynamic_shared_memory_needed must be an int or a CUoccupancyB2DSize, "
                f"not {type(dynamic_shared_memory_needed).__name__}"
            )
        cdef cu.CUfunction function = self.function(scope, shared_bytes)
        check(
            driver.cuOccupancyMaxPotentialBlockSize(
                &grid, &block, function, <cu.CUoccupancyB2DSize>callback, shared_bytes, index(block_size_limit)
            ),
            "max_potential_block_size",
        )
        return tuple.__new__(_attributes.MaxPotentialBlockSizeOccupancyResult, (grid, block))

    def available_dynamic_shared_memory_per_block(self, num_blocks_per_multiprocessor: int, block_size: int) -> int:
        """Return the most bytes of dynamic shared memory that each block may use.

        Args:
            num_blocks_per_multiprocessor: How many blocks must be able to run at once on one multiprocessor.
            block_size: Threads in each block.
        """
        cdef RelaxedScope scope
        cdef cu.CUfunction function = self.function(scope, 0)
        cdef int blocks = index(num_blocks_per_multiprocessor)
        cdef size_t size
        check(
            driver.cuOccupancyAvailableDynamicSMemPerBlock(&size, function, blocks, index(block_size)),
            "available_dynamic_shared_memory_per_block",
        )
        return size

    def max_potential_cluster_size(self, config: LaunchConfig, *, stream: IsStreamType) -> int:
        """Return the most blocks that a cluster could have in a launch with `config` on `stream`."""
        return upward.limits.cluster_occupancy(self.plan, config, stream, False)

    def max_active_clusters(self, config: LaunchConfig, *, stream: IsStreamType) -> int:
        """Return how many clusters can run at once in a launch with `config` on `stream`."""
        return upward.limits.cluster_occupancy(self.plan, config, stream, True)


cdef object occupancy_of(Plan plan):
    cdef KernelOccupancy occupancy = KernelOccupancy.__new__(KernelOccupancy)
    occupancy.plan = plan
    return occupancy
