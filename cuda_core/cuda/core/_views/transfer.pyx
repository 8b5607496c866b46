"""A copy between two arrays as one operation on a stream, and the driver's part in it."""

from libc.string cimport memset

cimport cuda_h as cu
from cuda_h cimport driver

from cuda.core._driver.handles cimport StreamRef, Submission
from cuda.core._driver.runtime cimport check, wait_for
from cuda.core._execution.stream cimport begin_on, bound_stream, default_stream_of
from cuda.core._interop.array cimport UNORDERED
from cuda.core._interop.dlpack cimport DEVICE_CPU, DEVICE_CUDA, DEVICE_CUDA_HOST
from cuda.core._interop.layout cimport StridedLayout
from cuda.core._interop.readers cimport is_array
from cuda.core._memory.exchange cimport borrow
from cuda.core._views.view cimport StridedMemoryView

from cuda.core._execution.device import Device
from cuda.core._support.lazy import LazyModule

_strided = LazyModule("cuda.core._views.strided_copy")


def copy(
    dst: object, src: object, stream: object, allocator: object, blocking: bool | None, operation: bytes
) -> StridedMemoryView:
    """Copy any array into another. If `dst` is a Device, into a new C-order array on it. Returns a view of `dst`."""
    cdef Submission work
    cdef StridedMemoryView target, source
    if stream is None:
        target, source = glimpse(dst), glimpse(src)
        if target.device.kind == source.device.kind == DEVICE_CPU:  # This needs no driver.
            if (source := fitted(source, target, operation.decode())) is not None:
                _strided.copy_on_host(target, source)
            return target
        stream = default_stream_of(target.device.id if target.device.kind == DEVICE_CUDA else source.device.id)
    begin_on(work, stream, operation)
    if blocking and work.is_capturing:
        raise RuntimeError(f"{operation.decode()}: a captured copy runs with its graph, so it cannot be waited for.")
    source = borrow(src, StridedMemoryView, &work)
    if isinstance(dst, Device):
        layout = source.layout.to_dense("C")
        dst = source._like(dst.allocate(layout.required_size_in_bytes(), stream=stream), layout)
    target = borrow(dst, StridedMemoryView, &work)
    cdef bint meets_host = is_on_host(target) or is_on_host(source)
    if (source := fitted(source, target, operation.decode())) is None:
        pass
    elif is_plain(target, source):
        size = source.layout.volume * source.layout.itemsize
        check(driver.cuMemcpyAsync(target.address, source.address, size, work.handle), operation)
    else:
        _strided.StridedCopy(stream, work.context.device, allocator, work.is_capturing).run(target, source)
    check(work.finish(), operation)
    if blocking or (blocking is None and meets_host and not work.is_capturing):
        wait_for(work.stream.get(), <const char*>operation)
    return target


cdef StridedMemoryView glimpse(obj):
    if not is_array(obj):
        raise TypeError(f"Expected a Buffer or an array, not {type(obj).__name__}")
    return obj if isinstance(obj, StridedMemoryView) else StridedMemoryView.from_any_interface(obj, UNORDERED)


cdef inline bint is_on_host(StridedMemoryView view) noexcept:
    return view.device.kind == DEVICE_CPU or view.device.kind == DEVICE_CUDA_HOST


cdef StridedMemoryView fitted(StridedMemoryView src, StridedMemoryView dst, str operation):
    """`src` with no more axes than `dst`, or None if there is nothing to copy. Raises unless it can be copied."""
    if dst.element and src.element:
        agree = dst.element == src.element
    elif dst.type_name() == "untyped" or src.type_name() == "untyped":
        agree = dst.layout.itemsize == src.layout.itemsize
    else:
        agree = not dst.element and not src.element and dst.numpy_dtype == src.numpy_dtype
    if not agree:
        raise TypeError(
            f"{operation}: the source has {src.layout.itemsize}-byte {src.type_name()} elements and the destination "
            f"{dst.layout.itemsize}-byte {dst.type_name()} ones. A copy does not convert. "
            "Convert first, or reinterpret with view(dtype=...).")
    if dst.read_only:
        raise ValueError(f"{operation}: the destination is read-only.")
    if src.layout.shape != dst.layout.shape:
        while len(src.layout.shape) > len(dst.layout.shape) and src.layout.shape[0] == 1:
            src = src[0]
        src.layout.broadcast_to(dst.layout.shape)
    if not dst.layout.is_contiguous_c and not dst.layout.is_unique:
        raise ValueError(f"{operation}: the destination's elements overlap, with strides {dst.layout.strides}.")
    return src if dst.layout.volume else None


cdef bint is_plain(StridedMemoryView dst, StridedMemoryView src) except -1:
    cdef StridedLayout layout = dst.layout
    cdef size_t size = layout.volume * layout.itemsize
    return (
        layout.is_contiguous_c and src.layout.is_contiguous_c and layout.volume == src.layout.volume
        and (dst.address + size <= src.address or src.address + size <= dst.address)
        and (dst.device.kind != DEVICE_CPU or src.device.kind != DEVICE_CPU)
    )


def span(StridedMemoryView view not None) -> tuple[int, int]:
    """The address of the lowest byte of any element, and of the byte after the highest."""
    return view.span()


def copy_box(
    StridedMemoryView dst not None, StridedMemoryView src not None, walk: Walk, box: Box, stream: object
) -> None:
    """Queue the driver's copy for `box`, which is `walk` in the driver's terms."""
    cdef Submission work
    cdef cu.CUDA_MEMCPY3D plan
    cdef cu.CUdeviceptr target = <object>dst.address + walk.dst_offset, source = <object>src.address + walk.src_offset
    memset(&plan, 0, sizeof(plan))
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
    work.use(dst.pin())
    work.use(src.pin())
    if walk.axes:
        check(driver.cuMemcpy3DAsync(&plan, work.handle), "Copying an array")
    else:
        check(driver.cuMemcpyAsync(target, source, plan.WidthInBytes, work.handle), "Copying an array")
    check(work.finish(), "Copying an array")


def wait(stream: object) -> None:
    """Wait for any kind of stream argument."""
    cdef StreamRef box = bound_stream(stream, "Copying an array")
    wait_for(box.get(), "Copying an array")
