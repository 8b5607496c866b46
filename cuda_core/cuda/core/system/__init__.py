"""Monitor and manage the machine's GPUs through NVML, which is loaded by the first call that needs it."""

from cuda.core.system import _requirement, exceptions  # noqa: F401
from cuda.core.system import typing as typing
from cuda.core.system._device import Device
from cuda.core.system._links import NvlinkInfo
from cuda.core.system._machine import (
    get_driver_branch,
    get_kernel_mode_driver_version,
    get_num_devices,
    get_nvml_version,
    get_p2p_status,
    get_process_name,
    get_topology_common_ancestor,
    get_user_mode_driver_version,
    register_events,
)
from cuda.core.system.exceptions import *  # noqa: F403

CUDA_BINDINGS_NVML_IS_COMPATIBLE = True
"""Always true: with a cuda-bindings that lacks NVML, importing this package says what to install."""

__all__ = [
    "CUDA_BINDINGS_NVML_IS_COMPATIBLE",
    "Device",
    "NvlinkInfo",
    "get_driver_branch",
    "get_kernel_mode_driver_version",
    "get_num_devices",
    "get_nvml_version",
    "get_p2p_status",
    "get_process_name",
    "get_topology_common_ancestor",
    "get_user_mode_driver_version",
    "register_events",
]
__all__ += exceptions.__all__
