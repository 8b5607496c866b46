"""Checking a launch against its device and kernel, off the fast path, so that an error can name the limit passed."""

cimport cuda_h as cu
from cuda_h cimport driver

from cuda.core._code.kernel cimport Kernel
from cuda.core._code.plan cimport Plan
from cuda.core._driver.runtime cimport check
from cuda.core._execution.stream cimport begin_on
from cuda.core._launch.config cimport LaunchConfig, NativeConfig
from cuda.core._lifetime.handles cimport RelaxedCapture, Submission

from math import prod

from cuda.core._driver.errors import CUDAError
from cuda.core._execution.device import Device

cdef enum:
    PORTABLE_CLUSTER_SIZE = 8


cdef object refusal(Kernel kernel, str reason, str name="CUDA_ERROR_INVALID_VALUE", int code=1):
    return CUDAError(f"{kernel.describe()} cannot be launched: {reason} ({name}).", code)


def check_shape(Kernel kernel, LaunchConfig config, int device) -> None:
    """Raise if the grid, the block or the shared memory is too large. Otherwise remember what the device accepts."""
    properties, attributes = Device(device).properties, kernel.attributes[device]
    if not prod(config.block):
        raise ValueError("This LaunchConfig was never initialised.")
    blocks = [grid * cluster for grid, cluster in zip(config.grid, config.cluster or (1, 1, 1))]
    for name, unit, sizes in (("block", "threads", config.block), ("grid", "blocks", blocks)):
        for axis, size in zip("xyz", sizes):
            limit = getattr(properties, f"max_{name}_dim_{axis}")
            if size > limit:
                raise refusal(kernel, f"the {name} has {size} {unit} in {axis}, but the limit is {limit}")
    threads, limit = prod(config.block), attributes.max_threads_per_block
    if threads > properties.max_threads_per_block:
        raise refusal(kernel, f"the block has {threads} threads, but the limit is {properties.max_threads_per_block}")
    if threads > limit and threads * attributes.num_regs > properties.max_registers_per_block:
        raise refusal(
            kernel,
            f"{threads} threads of {attributes.num_regs} registers need {threads * attributes.num_regs}, but a block "
            f"has {properties.max_registers_per_block} registers. Use at most {limit} threads, or max_register_count",
            "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES",
            cu.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES,
        )
    if threads > limit:
        raise refusal(kernel, f"the block has {threads} threads, but its launch bounds or registers allow {limit}")
    allowed = kernel.plan.allow_shared_memory(device, config.shared_bytes)
    if config.shmem_size > allowed:
        raise refusal(
            kernel,
            f"it asks for {config.shmem_size} bytes of dynamic shared memory, but beside its "
            f"{attributes.shared_size_bytes} static bytes the limit is {allowed}",
        )
    kernel.plan.accepted[device].threads, kernel.plan.accepted[device].shared_bytes = limit, allowed


def check_attributes(Kernel kernel, LaunchConfig config, int device) -> None:
    """Raise if a cluster, a cooperative grid or an L2 window is too large. The device's context must be current."""
    properties, attributes = Device(device).properties, kernel.attributes[device]
    if config.cluster is not None:
        if not properties.cluster_launch:
            raise refusal(kernel, f"clusters need compute capability 9.0, and this device is sm_{Device(device).arch}")
        size, limit = prod(config.cluster), PORTABLE_CLUSTER_SIZE
        if size > limit and attributes.non_portable_cluster_size_allowed:
            limit = cluster_occupancy(kernel.plan, config, Device(device).default_stream, False)
        fixed = tuple([getattr(attributes, f"required_cluster_{axis}") for axis in ("width", "height", "depth")])
        if size > limit or (fixed[0] and fixed != config.cluster):
            reason = f"the cluster has {size} blocks, but the limit is {limit}"
            if size <= limit:
                reason = f"the cluster is {config.cluster}, but the kernel was compiled for {fixed}"
            elif limit == PORTABLE_CLUSTER_SIZE:
                reason += " unless attributes.non_portable_cluster_size_allowed is set"
            raise refusal(kernel, reason, "CUDA_ERROR_INVALID_CLUSTER_SIZE", cu.CUDA_ERROR_INVALID_CLUSTER_SIZE)
    if config.is_cooperative:
        if not properties.cooperative_launch:
            raise refusal(kernel, "this device has no cooperative launches")
        each = kernel.occupancy.max_active_blocks_per_multiprocessor(prod(config.block), config.shmem_size)
        blocks, limit = prod(config.grid) * prod(config.cluster or ()), each * properties.multiprocessor_count
        if blocks > limit:
            raise ValueError(
                f"{kernel.describe()} cannot be launched: a cooperative grid of {blocks} blocks must run all at once, "
                f"but the limit is {limit} ({each} on each of {properties.multiprocessor_count} multiprocessors)."
            )
    if config.l2_window is not None and config.l2_window[0].size > (limit := properties.max_access_policy_window_size):
        raise refusal(kernel, f"the L2 window has {config.l2_window[0].size} bytes, but the limit is {limit}")


def cluster_occupancy(Plan plan not None, LaunchConfig config not None, stream: object, bint count_clusters) -> int:
    """How many of the launch's clusters fit at once, or else how large its clusters could be."""
    cdef Submission work
    cdef RelaxedCapture relaxed
    cdef NativeConfig native
    cdef cu.CUfunction function
    cdef int answer
    begin_on(work, stream, "Cluster occupancy")
    relaxed.enter()
    if config.shared_bytes:
        plan.allow_shared_memory(work.context.device, config.shared_bytes)
    config.fill(&native)
    native.hStream = work.handle
    function = plan.function()
    if count_clusters:
        check(
            driver.cuOccupancyMaxActiveClusters(&answer, function, <cu.CUlaunchConfig*>&native), "max_active_clusters"
        )
    else:
        check(
            driver.cuOccupancyMaxPotentialClusterSize(&answer, function, <cu.CUlaunchConfig*>&native),
            "max_potential_cluster_size",
        )
    return answer
