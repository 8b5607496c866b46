"""What is worth knowing about a device, a kernel, a view or the cache, as rows of a label and a text."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cuda.core._cache import default_cache
from cuda.core._execution.device import Device
from cuda.core._support.lazy import bindings

if TYPE_CHECKING:
    from cuda.core._code.kernel import Kernel
    from cuda.core._views.view import StridedMemoryView

Rows = dict[str, str]


def as_text(title: str, rows: Rows) -> str:
    width = max(map(len, rows), default=0)
    return "\n".join([title, *(f"  {label:{width}}  {text}" for label, text in rows.items())])


def in_bytes(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{round(size / 1024**power, 1):g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def device_rows(device: Device) -> Rows:
    """Describe a device without making a context, which would take memory on it."""
    limits = device.properties
    _, memory = bindings.cuDeviceTotalMem(device.device_id)
    # The clock is in kHz, the bus is in bits, and data moves twice a cycle.
    bandwidth = 2 * limits.memory_clock_rate * limits.global_memory_bus_width / 8e6
    return {
        "Architecture": f"sm_{device.arch}",
        "Multiprocessors": f"{limits.multiprocessor_count}, of {limits.max_threads_per_multiprocessor} threads each",
        "Memory": in_bytes(memory or 0) + (f", at up to {bandwidth:,.0f} GB/s" if bandwidth else ""),
        "L2 cache": in_bytes(limits.l2_cache_size),
        "Shared memory": f"up to {in_bytes(limits.max_shared_memory_per_block_optin)} per block",
        "PCI address": device.pci_bus_id,
        "UUID": device.uuid,
    }


def kernel_title(kernel: Kernel) -> str:
    sizes = ", ".join(f"<{parameter.size} bytes>" for parameter in kernel.arguments_info)
    return str(kernel.signature or f"{kernel.name}({sizes})")


def kernel_rows(kernel: Kernel) -> Rows:
    attributes, device = kernel.attributes, Device()
    largest, capacity = attributes.max_threads_per_block, device.properties.max_threads_per_multiprocessor
    occupancy: dict[str, list[str]] = {}
    for block in sorted({min(size, largest) for size in (64, 128, 256, 512, 1024)}):
        threads = kernel.occupancy.max_active_blocks_per_multiprocessor(block, 0) * block
        occupancy.setdefault(f"{threads / capacity:.0%}", []).append(str(block))
    return {
        "Registers": f"{attributes.num_regs} per thread",
        "Local memory": f"{in_bytes(attributes.local_size_bytes)} per thread",
        "Static shared memory": f"{in_bytes(attributes.shared_size_bytes)} per block",
        "Largest block": f"{largest} threads",
        "Occupancy": "; ".join(f"{share} with blocks of {', '.join(blocks)}" for share, blocks in occupancy.items()),
        "Device": f"{device.device_id} ({device.name})",
    }


def view_rows(view: StridedMemoryView) -> Rows:
    """Describe a view. Its values are left out, as reading them would need a stream and would wait for it."""
    layout = view._layout
    try:
        dtype = "none" if view.dtype is None else str(view.dtype)
    except NotImplementedError:
        dtype = f"{layout.itemsize} bytes per element; install ml_dtypes to name it"
    order = "C order" if layout.is_contiguous_c else "Fortran order" if layout.is_contiguous_f else "not contiguous"
    place = f"device {view.device_id}" if view.device_id >= 0 else "host"
    return {
        "Shape": str(view.shape),
        "Dtype": dtype,
        "Strides": order if layout.is_contiguous_c else f"{view.strides} elements, {order}",
        "Size": in_bytes(view.size * layout.itemsize),
        "Memory": f"{place}, at {view.ptr:#x}" + ", read-only" * view.readonly,
    }


def cache_rows() -> Rows:
    entries, size = default_cache.usage()
    return {
        "Folder": default_cache.directory(),
        "State": "on" if default_cache.is_enabled() else "off (CUDA_CORE_CACHE)",
        "Entries": str(entries),
        "Size": f"{in_bytes(size)} of at most {in_bytes(default_cache.max_size())}",
    }
