"""Which nvcc there is, and the host compiler that it needs."""

import functools
import os
import re
import shutil
from importlib import metadata

from cuda.core._support import tools

ADVICE = "install this package's nvcc extra, or a CUDA toolkit with CUDA_HOME pointing to it"
# The variables that change what nvcc or its preprocessor does.
_VARIABLES = ("NVCC_CCBIN", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "CPATH", "CPLUS_INCLUDE_PATH")


def find() -> str:
    """Return nvcc's path, or raise `RuntimeError` with what to install."""
    if (path := tools.find("nvcc")) is None:
        raise RuntimeError(f"nvcc was not found: {ADVICE}.")
    return path


def host_compiler() -> str:
    name = os.environ.get("NVCC_CCBIN") or "g++"
    if (path := shutil.which(f"{name}/g++" if os.path.isdir(name) else name)) is None:
        raise RuntimeError(f"nvcc needs the host compiler {name}, which was not found: install it.")
    return path


def identity() -> str:
    """All about the two compilers that a result depends on. It is quick, as every hit in the cache needs it."""
    paths = [os.path.realpath(path) for path in (find(), host_compiler())]
    stamps = [(status.st_size, status.st_mtime_ns) for status in map(os.stat, paths)]
    return repr([paths, stamps, [os.environ.get(name) for name in _VARIABLES]])


@functools.cache
def version(path: str) -> str:
    """The version that nvcc or a host compiler reports."""
    found = re.search(r"\d+\.\d+\.\d+", tools.run([path, "--version"], "/")[1])
    return found[0] if found else "unknown"


def problem(log: str) -> str | None:
    """Return a sentence on what to install, if a failed run's log shows that the fault is not the source's."""
    if found := re.search(r"unsupported (?:GNU|clang) version! ([^!]*)", log):
        return f"nvcc rejects {host_compiler()} ({found[1]}): install one that it takes, and name that in NVCC_CCBIN."
    if re.search(r"cannot execute .cc1plus|Failed to preprocess host compiler", log):
        return f"nvcc cannot run {host_compiler()}: install a whole C++ compiler, as with apt install g++."
    if "Unsupported .version" in log and f"{os.sep}nvidia{os.sep}" in find():
        wanted = metadata.version("nvidia-cuda-nvcc")
        return f"nvcc {wanted} works only beside its own NVVM: pip install nvidia-nvvm=={wanted}."
    return None
