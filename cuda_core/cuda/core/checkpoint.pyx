"""Moving a process's GPU state to host memory and back."""

from libc.string cimport memcpy, memset
from libcpp.vector cimport vector

cimport cuda_h as cu
from cuda_h cimport driver

from cuda.core._driver.runtime cimport check, require_driver

from collections.abc import Mapping
from uuid import UUID

from cuda.core._driver.errors import CUDAError
from cuda.core._support.values import as_integer

__all__ = ["Process"]

cdef tuple STATES = ("running", "locked", "checkpointed", "failed", "checkpointing", "restoring")  # By CUprocessState.


cdef class Process:
    """A process that uses CUDA. Its steps are `lock`, `checkpoint`, `restore` and `unlock`, in that order.

    They need a driver for CUDA 12.8 or later, and the right to control the process.
    """

    cdef readonly int pid
    """The process's id."""

    def __init__(self, pid: int) -> None:
        self.pid = as_integer("pid", pid, 1, 2**31 - 1)

    @property
    def state(self) -> ProcessStateType:
        """One of "running", "locked", "checkpointed" and "failed"."""
        cdef cu.CUprocessState state
        check(driver.cuCheckpointProcessGetState(self.pid, &state), "Process.state")
        return STATES[<int>state]

    @property
    def restore_thread_id(self) -> int:
        """The driver's thread in the process, which must be running for `restore` even if the others are stopped."""
        cdef int thread
        check(driver.cuCheckpointProcessGetRestoreThreadId(self.pid, &thread), "Process.restore_thread_id")
        return thread

    def lock(self, timeout_ms: int = 0) -> None:
        """Make the process's CUDA calls block, and wait for its queued work. A timeout of 0 waits for ever."""
        cdef cu.CUcheckpointLockArgs arguments
        memset(&arguments, 0, sizeof(arguments))
        arguments.timeoutMs = as_integer("timeout_ms", timeout_ms, 0)
        self.check_step(driver.cuCheckpointProcessLock(self.pid, &arguments), "Process.lock", "running")

    def checkpoint(self) -> None:
        """Move a locked process's GPU memory into its host memory, and release its GPUs."""
        self.check_step(driver.cuCheckpointProcessCheckpoint(self.pid, NULL), "Process.checkpoint", "locked")

    def restore(self, gpu_mapping: Mapping[Any, Any] | None = None) -> None:
        """Put a checkpointed process's state back, and leave it locked.

        `gpu_mapping` moves it to other GPUs of the same kind. It maps the UUID of every GPU in the machine, hidden
        ones too, to that of its successor, and needs a driver for CUDA 13.0.
        """
        cdef vector[cu.CUcheckpointGpuPair] pairs
        cdef cu.CUcheckpointRestoreArgs arguments
        if gpu_mapping is not None and not isinstance(gpu_mapping, Mapping):
            raise TypeError(f"gpu_mapping must map old UUIDs to new ones, not be a {type(gpu_mapping).__name__}")
        for old, successor in (gpu_mapping or {}).items():
            pairs.resize(pairs.size() + 1)
            read_uuid(old, &pairs.back().oldUuid)
            read_uuid(successor, &pairs.back().newUuid)
        memset(&arguments, 0, sizeof(arguments))
        if not pairs.empty():
            require_driver(13000, "Restoring a process onto other GPUs")
            arguments.gpuPairs, arguments.gpuPairsCount = pairs.data(), pairs.size()
        self.check_step(driver.cuCheckpointProcessRestore(self.pid, &arguments), "Process.restore", "checkpointed")

    def unlock(self) -> None:
        """Let a locked process call CUDA again."""
        self.check_step(driver.cuCheckpointProcessUnlock(self.pid, NULL), "Process.unlock", "locked")

    cdef int check_step(self, cu.CUresult status, const char* operation, str needed) except -1:
        if status == cu.CUDA_ERROR_ILLEGAL_STATE and (state := self.state) != needed:
            raise CUDAError(
                f"{operation.decode()} needs a {needed} process, but the state of process {self.pid} is {state!r} "
                "(CUDA_ERROR_ILLEGAL_STATE).",
                <int>status,
            )
        return check(status, operation)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.pid,)


cdef int read_uuid(object value, cu.CUuuid* out) except -1:
    if isinstance(value, str):
        try:
            value = UUID(value.removeprefix("GPU-"))
        except ValueError:
            raise ValueError(f"{value!r} is not a GPU's UUID, as Device.uuid gives it.") from None
    raw = getattr(value, "bytes", None)
    if not isinstance(raw, bytes) or len(raw) != sizeof(cu.CUuuid):
        raise TypeError(f"A GPU's UUID must be a str, a uuid.UUID or a CUuuid, not {type(value).__name__}")
    memcpy(out, <const char*>raw, sizeof(cu.CUuuid))
    return 0
