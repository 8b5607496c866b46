"""Enumerations, protocols and aliases for annotating code that uses `cuda.core`."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from cuda.bindings.driver import CUdeviceptr

from cuda.core._execution.green import SMResource, WorkqueueResource
from cuda.core._support.enums import (
    AddressModeType,
    ArrayFormatType,
    CompilerBackendType,
    FilterModeType,
    GraphConditionalType,
    GraphMemoryType,
    ManagedMemoryLocationType,
    ObjectCodeFormatType,
    PCHStatusType,
    ReadModeType,
    SourceCodeType,
    TensorMapDataType,
    TensorMapIm2ColWideMode,
    TensorMapInterleave,
    TensorMapL2Promotion,
    TensorMapOOBFill,
    TensorMapSwizzle,
    VirtualMemoryAccessType,
    VirtualMemoryAllocationType,
    VirtualMemoryGranularityType,
    VirtualMemoryHandleType,
    VirtualMemoryLocationType,
    WorkqueueSharingScopeType,
)
from cuda.core._support.protocols import IsStreamType

DevicePointerType: TypeAlias = CUdeviceptr | int | None
DeviceResourcesType: TypeAlias = Sequence[SMResource | WorkqueueResource]
ProcessStateType: TypeAlias = Literal["running", "locked", "checkpointed", "failed"]

__all__ = [
    "AddressModeType",
    "ArrayFormatType",
    "CompilerBackendType",
    "DevicePointerType",
    "DeviceResourcesType",
    "FilterModeType",
    "GraphConditionalType",
    "GraphMemoryType",
    "IsStreamType",
    "ManagedMemoryLocationType",
    "ObjectCodeFormatType",
    "PCHStatusType",
    "ProcessStateType",
    "ReadModeType",
    "SourceCodeType",
    "TensorMapDataType",
    "TensorMapIm2ColWideMode",
    "TensorMapInterleave",
    "TensorMapL2Promotion",
    "TensorMapOOBFill",
    "TensorMapSwizzle",
    "VirtualMemoryAccessType",
    "VirtualMemoryAllocationType",
    "VirtualMemoryGranularityType",
    "VirtualMemoryHandleType",
    "VirtualMemoryLocationType",
    "WorkqueueSharingScopeType",
]
