"""How many threads this process can keep busy."""

import functools
import os
from pathlib import Path


def usable_cpus() -> int:
    """The cores that the calling thread may run on, or fewer if the process's control group has a quota."""
    return max(1, int(min(len(os.sched_getaffinity(0)), quota())))


@functools.cache
def quota(root: str = "/") -> float:
    """The lowest CPU quota, in cores, of this process's control group and those above it. Both versions are read."""
    lowest = float("inf")
    for line in _words(Path(root, "proc/self/cgroup")):
        _, _, rest = line.partition(":")
        controllers, _, group = rest.partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for folder in (Path(group), *Path(group).parents):
            place = Path(root, "sys/fs/cgroup", controllers, *folder.parts[1:])
            limit = [word for name in files for word in _words(place / name)]
            if len(limit) == 2 and all(map(str.isdigit, limit)):  # No quota is "max" or -1.
                lowest = min(lowest, int(limit[0]) / int(limit[1]))
    return lowest


def _words(path: Path) -> list[str]:
    try:
        return os.fsdecode(path.read_bytes()).split()
    except OSError:
        return []
