"""`python -m cuda.core info`. Each part is reported even if another is broken."""

import argparse
import contextlib
import importlib.metadata
import os
import platform
from collections.abc import Iterator

from cuda import core
from cuda.core._cache import default_cache
from cuda.core._compiler import toolkit
from cuda.core._compiler.nvcc import installation
from cuda.core._compiler.program import Program
from cuda.core._display.summaries import Rows, as_text, cache_rows, device_rows
from cuda.core._driver.runtime import driver_version
from cuda.core._execution.device import Device

_COMPILERS = {"nvrtc": "CUDA C++", "nvJitLink": "link-time optimization", "nvvm": "NVVM IR"}
_HEADERS = ("cuda_fp16.h", "cooperative_groups.h", "cuda/std/cstdint", "cub/block/block_reduce.cuh")
_TRIAL = '#include <cuda_fp16.h>\n#include <cstdint>\nextern "C" __global__ void trial(half* x, uint8_t n) { *x = n; }'


def run(_: argparse.Namespace) -> int:
    problems: list[str] = []
    notes: list[str] = []

    @contextlib.contextmanager
    def section(title: str) -> Iterator[Rows]:
        rows: Rows = {}
        try:
            yield rows
        except Exception as error:
            problems.append(str(error))
        print(as_text(title, rows) if rows else f"{title}: not available", end="\n\n")

    with section("Packages") as rows:
        rows |= {"Python": platform.python_version(), "cuda.core": core.implementation}
        rows |= {name: importlib.metadata.version(name) for name in ("cuda-bindings", "cuda-pathfinder")}

    driver: tuple[int, ...] = ()
    devices: tuple[Device, ...] = ()
    with section("Driver") as rows:
        driver = divmod(driver_version() // 10, 100)
        rows["CUDA version"] = _dotted(driver)
        rows |= {name: os.environ[name] or '""' for name in ["CUDA_VISIBLE_DEVICES"] if name in os.environ}
        devices = Device.get_all_devices()
        if not devices:
            raise RuntimeError("The driver finds no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES.")
    for device in devices:
        with section(f"Device {device.device_id}: {device.name}") as rows:
            rows |= device_rows(device)

    nvrtc = None
    with section("Compilers") as rows:
        for library, purpose in _COMPILERS.items():
            try:
                found = toolkit.load(library)
            except RuntimeError as error:
                rows[library] = "not found"
                (problems if library == "nvrtc" else notes).append(f"{error} It is needed for {purpose}.")
            else:
                rows[library] = f"{_dotted(found.version):6}{found.path}"
                nvrtc = found if library == "nvrtc" else nvrtc
        for name, find in {"nvcc": installation.find, "host compiler": installation.host_compiler}.items():
            try:
                rows[name] = f"{installation.version(path := find())} {path}"
            except RuntimeError as error:
                rows[name] = "not found"
                notes.append(f"{error} It is needed for files with host code.")

    if nvrtc:
        with section("Headers") as rows:
            for header in _HEADERS:
                folder = next((each for each in nvrtc.include_dirs if os.path.isfile(f"{each}/{header}")), None)
                rows[header] = folder or "not found"
                if not folder:
                    problems.append(f"<{header}> is missing: install this package's cu{nvrtc.version[0]} extra.")
        versions = f"NVRTC {_dotted(nvrtc.version)} is newer than the driver (CUDA {_dotted(driver)})"
        if driver and nvrtc.version[0] > driver[0]:
            problems.append(f"{versions}, so its code will not load. Install this package's cu{driver[0]} extra.")
        elif driver and nvrtc.version > driver:
            notes.append(f"{versions}. Cubins, the default, will load, but its PTX will not.")
        if not problems:
            with section("Trial") as rows, Device() as device:
                Program(_TRIAL, options={"no_cache": True}).compile().get_kernel("trial").num_arguments  # noqa: B018
                rows[f"Device {device.device_id}"] = "a kernel compiled and loaded"

    with section("Cache") as rows:
        rows |= cache_rows()
        notes += filter(None, [cache_problem()])

    for kind, messages in (("Note", notes), ("Problem", problems)):
        for message in dict.fromkeys(messages):
            print(f"{kind}: {message}")
    if not problems:
        print("No problems found.")
    return 1 if problems else 0


def cache_problem() -> str | None:
    folder = os.path.join(default_cache.directory(), "programs")
    if not default_cache.is_enabled() or (default_cache.private_folder(folder) and os.access(folder, os.W_OK)):
        return None
    return f"Nothing is cached on disk: {folder} must be a folder that only you can write. Set CUDA_CORE_CACHE_DIR."


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
