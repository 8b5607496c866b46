"""NVML's errors, one class for each status. They are cuda-bindings' own classes, and all derive from `NvmlError`."""

from cuda.bindings.nvml import (
    AlreadyInitializedError,
    ArgumentVersionMismatchError,
    CorruptedInforomError,
    DeprecatedError,
    DriverNotLoadedError,
    FreqNotSupportedError,
    FunctionNotFoundError,
    GpuIsLostError,
    GpuNotFoundError,
    InsufficientPowerError,
    InsufficientResourcesError,
    InsufficientSizeError,
    InUseError,
    InvalidArgumentError,
    InvalidStateError,
    IrqIssueError,
    LibraryNotFoundError,
    LibRmVersionMismatchError,
    MemoryError,
    NoDataError,
    NoPermissionError,
    NotFoundError,
    NotReadyError,
    NotSupportedError,
    NvmlError,
    OperatingSystemError,
    ResetRequiredError,
    ResetTypeNotSupportedError,
    TimeoutError,
    UninitializedError,
    UnknownError,
    VgpuEccNotSupportedError,
)

# Only recent cuda-bindings have these names, which do not shadow Python's own.
NvmlMemoryError = MemoryError
NvmlTimeoutError = TimeoutError

__all__ = [
    "AlreadyInitializedError", "ArgumentVersionMismatchError", "CorruptedInforomError", "DeprecatedError",
    "DriverNotLoadedError", "FreqNotSupportedError", "FunctionNotFoundError", "GpuIsLostError", "GpuNotFoundError",
    "InUseError", "InsufficientPowerError", "InsufficientResourcesError", "InsufficientSizeError",
    "InvalidArgumentError", "InvalidStateError", "IrqIssueError", "LibRmVersionMismatchError", "LibraryNotFoundError",
    "MemoryError", "NoDataError", "NoPermissionError", "NotFoundError", "NotReadyError", "NotSupportedError",
    "NvmlError", "NvmlMemoryError", "NvmlTimeoutError", "OperatingSystemError", "ResetRequiredError",
    "ResetTypeNotSupportedError", "TimeoutError", "UninitializedError", "UnknownError", "VgpuEccNotSupportedError",
]  # fmt: skip
