"""A copy between two arrays, as one operation on a stream."""

from cython.operator cimport dereference

cimport cuda_h as cu
from cuda_h cimport driver

from cuda.core._arrays.array cimport UNORDERED
from cuda.core._arrays.dlpack cimport DEVICE_CPU, DEVICE_CUDA, DEVICE_CUDA_HOST
from cuda.core._arrays.layout cimport StridedLayout
from cuda.core._arrays.readers cimport is_array
from cuda.core._driver.runtime cimport check
from cuda.core._execution.batch cimport Batch
from cuda.core._execution.stream cimport (
    Stream, begin_on, begin_on_either, default_stream_of, default_stream_on, stream_for_steps, wrap_stream,
)
from cuda.core._lifetime.handles cimport RelaxedCapture, Submission
from cuda.core._lifetime.queueing cimport handle_of
from cuda.core._lifetime.waiting cimport wait_for_turn
from cuda.core._memory.blocking cimport check_can_block, check_for_batch, finish_copy
from cuda.core._memory.exchange cimport array_for
from cuda.core._memory.host_span cimport HostSpan, host_span
from cuda.core._memory.pageable cimport queue_copy
from cuda.core._views.device_array cimport new_array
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
    cdef bint has_stream = stream is not None
    if not has_stream:
        target, source = glimpse(dst), glimpse(src)
        if is_only_on_host(target) and is_only_on_host(source):
            return copy_without_driver(target, source, operation.decode())
        stream = default_stream_near(target if target.device.kind == DEVICE_CUDA else source)
    begin_on_either(work, stream, operation)
    source = array_for(src, StridedMemoryView, &work, False)
    if isinstance(dst, Device):
        dst = target = new_array(dst, source.layout.shape, source.layout.itemsize, stream_for_steps(work, stream))
        target.element, target.numpy_dtype = source.element, source.numpy_dtype
    target = array_for(dst, StridedMemoryView, &work, True)
    check_can_block(work, blocking, operation)
    check_for_batch(stream, DEVICE_CPU in (target.device.kind, source.device.kind), blocking, operation)
    if not has_stream:
        check(work.follow(dereference(source.pin().get())), operation)
        check(work.follow(dereference(target.pin().get())), operation)
    cdef bint waits_by_default = not has_stream or is_on_host(target) or is_on_host(source)
    if (source := fitted(source, target, operation.decode())) is None:
        pass
    elif is_plain(target, source):
        size = source.layout.volume * source.layout.itemsize
        queue_copy(work, target.address, source.address, size, is_on_host(target) or is_on_host(source), operation)
    else:
        if type(stream) is Batch:
            check(work.stop_pending(), "Sending a batch")
            stream = (<Batch>stream).stream
        steps = _strided.StridedCopy(stream_for_steps(work, stream), work.context.device, allocator, work.is_capturing)
        steps.run(unordered(target), unordered(source))
    finish_copy(work, blocking, waits_by_default, operation)
    return target


def download(result: numpy.ndarray, StridedMemoryView source not None, stream: object) -> None:
    """The body of `to_numpy`. Nobody else has `result` yet, so for contiguous device memory little needs ordering."""
    cdef const char* operation = "StridedMemoryView.to_numpy"
    cdef Submission work
    if source.device.kind != DEVICE_CUDA or not source.layout.is_contiguous_c or type(stream) is Batch:
        copy(result, source, stream, None, True, operation)
        return
    cdef HostSpan target = host_span(result, True)
    begin_on(work, default_stream_near(source) if stream is None else stream, operation)
    source.join(&work, False)
    check_can_block(work, True, operation)
    if stream is None:
        check(source.pin().get().order_before(dereference(work.stream.get())), operation)
    if is_busy(handle_of(work)):
        wait_for_turn(work, operation)  # The driver's own wait inside the copy would ignore Ctrl-C.
    queue_copy(work, <size_t>target.view.buf, source.address, target.view.len, True, operation)
    finish_copy(work, True, True, operation)


cdef bint is_busy(cu.CUstream stream) noexcept:
    cdef RelaxedCapture relaxed
    relaxed.enter()
    return driver.cuStreamQuery(stream) != cu.CUDA_SUCCESS


cdef StridedMemoryView glimpse(obj):
    if not is_array(obj):
        raise TypeError(f"Expected a Buffer or an array, not {type(obj).__name__}")
    return obj if isinstance(obj, StridedMemoryView) else StridedMemoryView.from_any_interface(obj, UNORDERED)


cdef StridedMemoryView unordered(StridedMemoryView view):
    """A plain view for the steps of a copy that has already been ordered as a whole. A kernel takes any strides."""
    cdef StridedMemoryView plain = StridedMemoryView.__new__(StridedMemoryView)
    plain.share(view)
    plain.is_ordered = False
    return plain


cdef bint is_only_on_host(StridedMemoryView view) except -1:
    """Whether this is host memory on which neither we nor its library can have queued work."""
    return view.device.kind == DEVICE_CPU and view.memory.get() == NULL and (
        view.loan is None or view.loan.tracker.get() == NULL
    ) and (view.adapter is None or view.adapter.stream_device(view.foreign, view.device, 0) < 0)


cdef StridedMemoryView copy_without_driver(StridedMemoryView target, StridedMemoryView source, str operation):
    if (source := fitted(source, target, operation)) is not None:
        _strided.copy_on_host(target, source)
        if target.adapter is not None and target.adapter.note_written is not None:
            target.adapter.note_written([target.foreign])
    return target


cdef Stream default_stream_near(StridedMemoryView view):
    cdef Stream default = default_stream_of(0)
    if view.device.kind != DEVICE_CUDA:
        return default
    return wrap_stream(default_stream_on(<cu.CUstream>default.address, view.device.id))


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
        raise ValueError(f"{operation}: the destination is read-only. {dst.write_advice('')}".strip())
    if not dst.element and hides_fields(dst.foreign):
        raise ValueError(
            f"{operation}: the destination has only some fields of its records, and the others would be overwritten. "
            "Copy to a new array, and assign from that.")
    if src.layout.shape != dst.layout.shape:
        while len(src.layout.shape) > len(dst.layout.shape) and src.layout.shape[0] == 1:
            src = src[0]
        src.layout.broadcast_to(dst.layout.shape)
    if not dst.layout.is_contiguous_c and not dst.layout.is_unique:
        raise ValueError(f"{operation}: the destination's elements overlap, with strides {dst.layout.strides}.")
    return src if dst.layout.volume else None


cdef bint hides_fields(array) except -1:
    """Whether this is NumPy's `records[["a", "c"]]`, whose gaps are the other fields."""
    names, all_names = [getattr(getattr(each, "dtype", None), "names", None) for each in (
        array, getattr(array, "base", None))]
    return bool(names and all_names) and set(names) < set(all_names)


cdef bint is_plain(StridedMemoryView dst, StridedMemoryView src) except -1:
    cdef StridedLayout layout = dst.layout
    cdef size_t size = layout.volume * layout.itemsize
    return (
        layout.is_contiguous_c and src.layout.is_contiguous_c and layout.volume == src.layout.volume
        and (dst.address + size <= src.address or src.address + size <= dst.address)
        and (dst.device.kind != DEVICE_CPU or src.device.kind != DEVICE_CPU)
    )
