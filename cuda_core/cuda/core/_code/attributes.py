"""What the driver reports about a compiled kernel."""

from __future__ import annotations

from typing import NamedTuple

from cuda.core._driver.attribute_rows import AttributeOwner
from cuda.core._driver.attributes import Attribute, WritableAttribute
from cuda.core._execution.device import Device

_checked_ordinals: set[int] = set()


class ParamInfo(NamedTuple):
    """Where a parameter lies among a kernel's arguments, in bytes."""

    offset: int
    size: int


class MaxPotentialBlockSizeOccupancyResult(NamedTuple):
    """The smallest grid and the largest block that fill a device."""

    min_grid_size: int
    max_block_size: int


class KernelAttributes(AttributeOwner):
    """A kernel's attributes on the current device. `attributes[device]` gives those on another."""

    __slots__ = ()
    _made_by = "Kernel.attributes"

    max_threads_per_block = Attribute(int, 0, "The largest block that can be launched.")
    shared_size_bytes = Attribute(int, 1, "Static shared memory per block.")
    const_size_bytes = Attribute(int, 2, "Constant memory that the kernel's code declares.")
    local_size_bytes = Attribute(int, 3, "Local memory per thread.")
    num_regs = Attribute(int, 4, "Registers per thread.")
    ptx_version = Attribute(int, 5, "The virtual architecture compiled for, such as 90.")
    binary_version = Attribute(int, 6, "The real architecture compiled for, such as 90.")
    cache_mode_ca = Attribute(bool, 7, "Whether it was compiled with `-Xptxas --dlcm=ca`.")
    max_dynamic_shared_size_bytes = WritableAttribute(int, 8, "The most dynamic shared memory. `launch` raises it.")
    preferred_shared_memory_carveout = WritableAttribute(int, 9, "Percent of L1 to use as shared memory, or -1.")
    cluster_size_must_be_set = Attribute(bool, 10, "Whether it can only be launched in clusters.")
    required_cluster_width = WritableAttribute(int, 11, "The fixed cluster size in x, or 0.")
    required_cluster_height = WritableAttribute(int, 12, "The fixed cluster size in y, or 0.")
    required_cluster_depth = WritableAttribute(int, 13, "The fixed cluster size in z, or 0.")
    non_portable_cluster_size_allowed = WritableAttribute(bool, 14, "Whether clusters may exceed 8 blocks.")
    cluster_scheduling_policy_preference = WritableAttribute(int, 15, "A `CUclusterSchedulingPolicy`.")
    device_node_update_supported = Attribute(bool, 16, "Whether device code can update its graph nodes.", since=13030)

    def __getitem__(self, device: Device | int) -> KernelAttributes:
        if type(device) is not int or device not in _checked_ordinals:
            _checked_ordinals.add(device := Device(device).device_id)
        return self._on(device)
