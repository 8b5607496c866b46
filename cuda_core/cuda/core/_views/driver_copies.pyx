"""The driver's part in copying and filling arrays."""

from libc.stdint cimport uint32_t
from libc.string cimport memset as clear

cimport cuda_h as cu
from cuda_h cimport driver

from cuda.core._arrays.array cimport Bytes
from cuda.core._arrays.dlpack cimport DEVICE_CPU
from cuda.core._driver.runtime cimport check
from cuda.core._execution.batch cimport Batch
from cuda.core._execution.stream cimport begin_on, begin_on_either, bound_stream, sync_stream
from cuda.core._lifetime.handles cimport Submission
from cuda.core._lifetime.queueing cimport handle_of
from cuda.core._memory.fill_pattern cimport queue_fill, read_pattern
from cuda.core._memory.pageable cimport explain_refusal, queue_copy, stage_box
from cuda.core._views.view cimport StridedMemoryView


def span(StridedMemoryView view not None) -> tuple[int, int]:
    """The address of the lowest byte of any element, and of the byte after the highest."""
    cdef Bytes covered = view.covered()
    return covered.address, covered.address + covered.size


def copy_box(
    StridedMemoryView dst not None, StridedMemoryView src not None, walk: Walk, box: Box, stream: object
) -> None:
    """Queue the driver's copy for `box`, which is `walk` in the driver's terms."""
    cdef Submission work
    cdef cu.CUDA_MEMCPY3D plan
    cdef cu.CUdeviceptr target = <object>dst.address + walk.dst_offset, source = <object>src.address + walk.src_offset
    clear(&plan, 0, sizeof(plan))
    plan.WidthInBytes, plan.Height, plan.Depth, plan.dstPitch, plan.dstHeight, plan.srcPitch, plan.srcHeight = box
    if dst.device.kind == DEVICE_CPU:
        plan.dstMemoryType, plan.dstHost = cu.CU_MEMORYTYPE_HOST, <void*>target
    else:
        plan.dstMemoryType, plan.dstDevice = cu.CU_MEMORYTYPE_UNIFIED, target
    if src.device.kind == DEVICE_CPU:
        plan.srcMemoryType, plan.srcHost = cu.CU_MEMORYTYPE_HOST, <void*>source
    else:
        plan.srcMemoryType, plan.srcDevice = cu.CU_MEMORYTYPE_UNIFIED, source
    begin_on(work, stream, "Copying an array")
    work.use_tracked(dst.pin())
    work.use_tracked(src.pin())
    if not walk.axes:
        queue_copy(work, target, source, plan.WidthInBytes, True, "Copying an array")
    elif not stage_box(work, target, source, &plan, "Copying an array"):
        status = driver.cuMemcpy3DAsync(&plan, handle_of(work))
        explain_refusal(status, dst.covered().address, dst.covered().size, "Copying an array")
        explain_refusal(status, src.covered().address, src.covered().size, "Copying an array")
        check(status, "Copying an array")
    check(work.finish(), "Copying an array")


def wait(stream: object) -> None:
    """Wait for any kind of stream argument."""
    sync_stream(stream, "Copying an array")


def memset(StridedMemoryView dst not None, bytes pattern not None, stream: object) -> None:
    """Fill a contiguous array with a pattern of 1, 2 or 4 bytes."""
    cdef Submission work
    cdef uint32_t bits
    cdef size_t width = read_pattern(pattern, &bits)
    begin_on_either(work, stream, "Filling an array")
    dst.join(&work, True)
    queue_fill(work, dst.address, dst.covered().size, bits, width, "Filling an array")
    check(work.finish(), "Filling an array")


def device_of(stream: object) -> int:
    """The device of a batch, or of any kind of stream argument."""
    if type(stream) is Batch and (<Batch>stream).box.get() != NULL:
        return (<Batch>stream).box.get().stream.get().context.get().device
    return bound_stream(stream, "Filling an array").get().context.get().device
