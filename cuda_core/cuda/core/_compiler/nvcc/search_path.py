"""The folders in which nvcc's preprocessor looks for headers, beyond those that NVRTC knows."""

import os
import re

from cuda.core._compiler.backends.nvrtc_job import INCLUDE_PATH, Job
from cuda.core._compiler.backends.nvrtc_session import scan_headers
from cuda.core._compiler.headers import std_headers
from cuda.core._compiler.headers.includes import Scan
from cuda.core._compiler.nvcc import installation

SYSTEM_INCLUDE = re.compile(r"(?:--system-include|-isystem)(=|\s*)(.*)", re.DOTALL)


def system_folders(job: Job) -> list[str]:
    return [folder for value in job.values(SYSTEM_INCLUDE) for folder in value.split(",")]


def environment() -> dict[str, str]:
    """The variables that list folders, made absolute, as nvcc runs in a folder of its own."""
    return {name: ":".join(map(absolute, _listed_in(name))) for name in ("CPATH", "CPLUS_INCLUDE_PATH")}


def absolute(path: str) -> str:
    """Unlike `os.path.abspath` it keeps "..", which after a symbolic link does not undo the step before it."""
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def installed_roots() -> tuple[str, ...]:
    """The real paths under which the headers of the system, the toolkit and this package lie. Those rarely change."""
    roots = "/usr/include", "/usr/lib", f"{installation.find()}/../..", std_headers.FOLDER
    return tuple(f"{os.path.realpath(root)}/" for root in roots)


def scan(job: Job) -> Scan:
    """Find the user's headers, and the places where a new file would be found before them."""
    before, after = (os.environ.get(f"NVCC_{where}_FLAGS", "").split() for where in ("PREPEND", "APPEND"))
    added = job._replace(flags=before + after)
    folders = [*added.values(INCLUDE_PATH), *_listed_in("CPATH"), *system_folders(job), *system_folders(added)]
    folders += _listed_in("CPLUS_INCLUDE_PATH")
    roots = installed_roots()
    flags = [f"-I={folder}" for folder in folders if not f"{os.path.realpath(folder)}/".startswith(roots)]
    return scan_headers(job._replace(flags=job.flags + flags), [std_headers.FOLDER])


def _listed_in(variable: str) -> list[str]:
    value = os.environ.get(variable)
    return [folder or "." for folder in value.split(":")] if value else []
