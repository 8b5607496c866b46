"""What `cuda.core.experimental.system` had. It asks CUDA, where `cuda.core.system` asks NVML."""

import warnings
from collections.abc import Callable
from typing import Any

from cuda.core._driver import runtime
from cuda.core._execution.device import Device


def get_num_devices() -> int:
    """The number of GPUs that this process can use."""
    return len(Device.get_all_devices())


def get_driver_version() -> tuple[int, int]:
    """The major and minor CUDA version that the driver supports."""
    return divmod(runtime.driver_version() // 10, 100)


_READINGS: dict[str, tuple[Callable[[], Any], str]] = {
    "num_devices": (get_num_devices, "len(Device.get_all_devices())"),
    "devices": (Device.get_all_devices, "Device.get_all_devices()"),
    "driver_version": (get_driver_version, "cuda.core.system.get_user_mode_driver_version()"),
}


def __getattr__(name: str) -> Any:
    if name not in _READINGS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    read, new = _READINGS[name]
    warnings.warn(f"system.{name} is deprecated: use {new}.", DeprecationWarning, stacklevel=2)
    return read()
