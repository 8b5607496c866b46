"""Builds the fake driver on demand. `python build.py` prints the folder to put on LD_LIBRARY_PATH."""

import fcntl
import functools
import hashlib
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).resolve().parent.parent / "fake_driver"
LIBRARY = "libcuda.so.1"
COMPILER = shlex.split(os.environ.get("CXX", "g++"))
FLAGS = ["-std=c++17", "-O0", "-fPIC", "-fvisibility=hidden", "-pthread", "-Wall"]


def cache_folder() -> Path:
    folder = Path(tempfile.gettempdir()) / f"cuda-core-fake-driver-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise RuntimeError(f"{folder} belongs to another user, so code from it is not loaded. Set TMPDIR.")
    return folder


@functools.cache
def header_folders() -> list[Path]:
    """FAKE_CUDA_INCLUDE, then the wheels' headers, then a toolkit's. A machine may have CCCL in only one of them."""
    folders = [Path(folder) for folder in [os.environ.get("FAKE_CUDA_INCLUDE")] if folder]
    folders += [Path(folder, "nvidia/cu13/include") for folder in sys.path]
    toolkits = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    folders += [Path(folder, "include") for folder in toolkits if folder]
    folders += [Path(folder, "nvidia/cuda_cccl/include") for folder in sys.path]
    return [each for folder in folders for each in (folder, folder / "cccl") if each.is_dir()]


@functools.cache
def include_folder() -> Path:
    """Where cuda.h is."""
    for folder in header_folders():
        if (folder / "cudaTypedefs.h").is_file():
            return folder
    raise RuntimeError("The fake driver needs CUDA 13's cuda.h: pip install nvidia-cuda-runtime, or set CUDA_HOME.")


@functools.cache
def constants(prefix: str) -> dict[str, int]:
    """The enumerators of cuda.h that start with `prefix`, keyed by the rest of their name."""
    found = re.findall(rf"^[\s,]+{prefix}(\w+)\s*=\s*(\d+)\b", (include_folder() / "cuda.h").read_text(), re.MULTILINE)
    return {name: int(value) for name, value in found}


def _tables() -> dict[str, str]:
    typedefs = "".join((include_folder() / name).read_text() for name in ("cudaTypedefs.h", "cudaGLTypedefs.h"))
    versions = re.findall(r"\*\s*PFN_(\w+)_v(\d+)\)", typedefs)
    errors = {"CUDA_SUCCESS": 0} | {f"CUDA_ERROR_{name}": code for name, code in constants("CUDA_ERROR_").items()}
    return {
        "error_names.inc": "".join(f'{{{code}, "{name}"}},\n' for name, code in errors.items()),
        "declared_versions.inc": "".join(f'DECLARED("{name}", {version})\n' for name, version in versions),
    }


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def _make(target: Path, arguments: list[object]) -> None:
    """Run the compiler unless `target` exists. Parallel runs wait for each other, and never see half a file."""
    with open(f"{target}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if target.exists():
            return
        command = [*COMPILER, *FLAGS, *map(str, arguments), "-o", f"{target}.part"]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            raise RuntimeError(f"The fake driver does not build:\n{result.stderr}")
        os.replace(f"{target}.part", target)


def _headers_of(path: Path) -> list[str]:
    """The text of every header in this folder that `path` includes, directly or not."""
    names = re.findall(r'#include "(\w+\.h)"', path.read_text())
    return [text for name in names for text in [(SOURCES / name).read_text(), *_headers_of(SOURCES / name)]]


@functools.cache
def fake_driver_folder() -> Path:
    """A folder that holds the fake libcuda.so.1, built from the sources as they are now."""
    cache, tables = cache_folder(), _tables()
    common = _digest(COMPILER, FLAGS, tables, (include_folder() / "cuda.h").read_bytes())
    objects = {
        source: cache / f"{source.stem}-{_digest(common, source.read_text(), _headers_of(source))}.o"
        for source in sorted(SOURCES.glob("*.cpp"))
    }
    folder = cache / _digest(*objects.values())
    if not (folder / LIBRARY).exists():
        with tempfile.TemporaryDirectory() as generated, ThreadPoolExecutor(os.cpu_count()) as pool:
            for name, text in tables.items():
                Path(generated, name).write_text(text)
            includes = ["-isystem", include_folder(), "-I", generated]
            list(pool.map(lambda source: _make(objects[source], [*includes, "-c", source]), objects))
        folder.mkdir(exist_ok=True)
        _make(folder / LIBRARY, ["-shared", f"-Wl,-soname,{LIBRARY},-z,defs,-Bsymbolic", *objects.values()])
    return folder


def no_driver_folder() -> Path:
    """A folder whose libcuda.so.1 cannot be loaded, which hides any driver later on the search path."""
    folder = cache_folder() / "none"
    folder.mkdir(exist_ok=True)
    (folder / LIBRARY).touch()
    return folder


if __name__ == "__main__":
    print(fake_driver_folder())
