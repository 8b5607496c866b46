"""Copies between any two layouts: by the driver where it can, and otherwise by a kernel or a pass on the host."""

import functools
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from cuda.core._arrays.layout import StridedLayout
from cuda.core._code.kernel import Kernel
from cuda.core._compiler.program import Program
from cuda.core._execution.device import Device
from cuda.core._launch.config import LaunchConfig
from cuda.core._launch.launch import launch
from cuda.core._memory.resource import MemoryResource
from cuda.core._views import driver_copies
from cuda.core._views.copy_kernels import THREADS, KernelCall, choose_kernel
from cuda.core._views.copy_plan import Box, Walk, as_box, simplify
from cuda.core._views.view import StridedMemoryView

# Up to this size the host rearranges an array in about a millisecond, and a kernel is not worth compiling.
_SMALL_BYTES = 1 << 20
_DLPACK_CUDA = 2


@dataclass(frozen=True)
class StridedCopy:
    """The steps of one checked, non-empty copy on `stream`, which belongs to device `device_id`."""

    stream: Any
    device_id: int
    allocator: MemoryResource | None
    is_capturing: bool

    def run(self, dst: StridedMemoryView, src: StridedMemoryView) -> None:
        src = _without_repeats(src)
        if not dst.is_device_accessible and not src.is_device_accessible:
            self._wait()
            copy_on_host(dst, src)
        elif _overlap(dst, src):
            walk = _route(dst._layout, src._layout)[0]
            if dst.ptr != src.ptr or any(axis.dst != axis.src for axis in walk.axes):
                staged = self._on_device(src, src._layout.to_dense())
                self.run(staged, src)
                self.run(dst, staged)
        elif not self._by_driver(dst, src):
            if not src.is_device_accessible:
                self._upload(dst, src)
            elif not dst.is_device_accessible:
                self._download(dst, src)
            else:
                self._by_kernel(dst, src)

    def _upload(self, dst: StridedMemoryView, src: StridedMemoryView) -> None:
        if _is_small(src) or not src._layout.is_contiguous_any:
            extra = dst._layout.ndim - src._layout.ndim
            order = tuple(axis - extra for axis in dst._layout.stride_order if axis >= extra)
            packed = on_host(src._layout.to_dense(order))
            self.run(packed, src)
            src = packed
        if not self._by_driver(dst, src):
            staged = self._on_device(src, src._layout.to_dense())
            self.run(staged, src)
            self._by_kernel(dst, staged)

    def _download(self, dst: StridedMemoryView, src: StridedMemoryView) -> None:
        if not (_is_small(src) and _route(src._layout.to_dense(), src._layout)[1]):
            staged = self._on_device(src, dst._layout.to_dense())
            self._by_kernel(staged, src)
            if self._by_driver(dst, staged):
                return
            src = staged
        landed = on_host(src._layout.to_dense())
        self._refuse_capture()
        self.run(landed, src)
        self.run(dst, landed)

    def _by_driver(self, dst: StridedMemoryView, src: StridedMemoryView) -> bool:
        walk, box = _route(dst._layout, src._layout)
        # Within a device the driver's 2-D and 3-D copies have as little as 0.6 of a kernel's bandwidth (on an H100).
        if walk.axes and not _is_small(dst) and self._is_here(dst) and self._is_here(src):
            return False
        if box:
            driver_copies.copy_box(dst, src, walk, box, self.stream)
        return box is not None

    def _by_kernel(self, dst: StridedMemoryView, src: StridedMemoryView) -> None:
        if self._is_elsewhere(dst):
            raise ValueError(
                f"This copy needs a kernel on device {dst.device_id}, where the destination is, but the stream is on "
                f"device {self.device_id}. Use a stream of the destination's device."
            )
        if self._is_elsewhere(src):
            src = self._fetch(src)
        call = _kernel_call(dst._layout, src._layout, dst.ptr % 16, src.ptr % 16)
        kernel = compile_kernel(call.source, self.device_id)
        launch(self.stream, LaunchConfig(grid=call.blocks, block=THREADS), kernel, call.plan, dst, src)

    def _fetch(self, src: StridedMemoryView) -> StridedMemoryView:
        """`src` on the stream's device, with the gaps between its elements."""
        layout = src._layout
        whole = StridedLayout.dense((layout.max_offset - layout.min_offset + 1,), layout.itemsize)
        staged = self._on_device(src, whole)
        self._by_driver(staged, _rebased(src, layout.min_offset - layout.slice_offset, whole))
        return _rebased(staged, layout.slice_offset - layout.min_offset, layout)

    def _is_here(self, view: StridedMemoryView) -> bool:
        return view.__dlpack_device__() == (_DLPACK_CUDA, self.device_id)

    def _is_elsewhere(self, view: StridedMemoryView) -> bool:
        kind, device_id = view.__dlpack_device__()
        return kind == _DLPACK_CUDA and device_id != self.device_id

    def _on_device(self, like: StridedMemoryView, layout: StridedLayout) -> StridedMemoryView:
        self._refuse_capture()
        allocator = Device(self.device_id) if self.allocator is None else self.allocator
        buffer = allocator.allocate(layout.required_size_in_bytes(), stream=self.stream)
        if not buffer.is_device_accessible:
            raise ValueError(f"The allocator must give memory that kernels can use, and {allocator!r} does not.")
        staged: StridedMemoryView = like._like(buffer, layout)
        return staged

    def _wait(self) -> None:
        self._refuse_capture()
        driver_copies.wait(self.stream)

    def _refuse_capture(self) -> None:
        if self.is_capturing:
            raise RuntimeError(
                "This copy cannot be captured: it needs a temporary or a step on the host, because its arrays overlap "
                "or one is strided pageable memory. Copy through a pinned or device array of your own."
            )


def copy_on_host(dst: StridedMemoryView, src: StridedMemoryView) -> None:
    """Copy between two views of host memory, now."""
    _as_numpy(dst)[...] = _as_numpy(src)


def _as_numpy(view: StridedMemoryView) -> np.ndarray[Any, Any]:
    layout = view._layout
    interface = {"version": 3, "shape": layout.shape, "strides": layout.strides_in_bytes, "data": (view.ptr, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface | {"typestr": f"|V{layout.itemsize}"}))


def on_host(layout: StridedLayout) -> StridedMemoryView:
    return StridedMemoryView.from_array_interface(np.empty(layout.volume, f"V{layout.itemsize}")).view(layout)


def _is_small(view: StridedMemoryView) -> bool:
    return view.size * view._layout.itemsize <= _SMALL_BYTES


def _overlap(a: StridedMemoryView, b: StridedMemoryView) -> bool:
    (a_low, a_high), (b_low, b_high) = driver_copies.span(a), driver_copies.span(b)
    return a_low < b_high and b_low < a_high


def _without_repeats(view: StridedMemoryView) -> StridedMemoryView:
    """`view` with its broadcast axes cut to one element, so that a temporary of it is no larger than its data."""
    strides = view.strides or ()
    return view[tuple(slice(None if stride else 1) for stride in strides)] if 0 in strides else view


def _rebased(view: StridedMemoryView, offset: int, layout: StridedLayout) -> StridedMemoryView:
    """`layout`, with its first element `offset` elements after the first of `view`."""
    # Only slicing gives a layout an offset, so step once along an extra axis.
    strides = (view._layout.slice_offset + offset, *(layout[...].strides or ()))
    return view.view(StridedLayout((2, *layout.shape), strides, layout.itemsize)[1])


@functools.lru_cache(maxsize=256)
def _route(dst: StridedLayout, src: StridedLayout) -> tuple[Walk, Box | None]:
    dst_strides, src_strides = (layout.broadcast_to(dst.shape).strides_in_bytes or () for layout in (dst, src))
    walk = simplify(dst.shape, dst_strides, src_strides, dst.itemsize)
    return walk, as_box(walk)


@functools.lru_cache(maxsize=256)
def _kernel_call(dst: StridedLayout, src: StridedLayout, dst_alignment: int, src_alignment: int) -> KernelCall:
    return choose_kernel(_route(dst, src)[0], dst_alignment, src_alignment)


def compile_kernel(source: str, device_id: int) -> Kernel:
    """The kernel in a source from `copy_kernels`."""
    return _compile(source, Device(device_id).arch)


@functools.lru_cache(maxsize=256)
def _compile(source: str, arch: str) -> Kernel:
    return Program(source, "c++", {"arch": f"sm_{arch}"}).compile("cubin").get_kernel("strided_copy")
