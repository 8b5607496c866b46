"""Runs Python in a child process, for whatever could kill the process or needs another driver."""

import os
import resource
import subprocess
import sys
import textwrap
from pathlib import Path

from support.build import fake_driver_folder, no_driver_folder
from support.fake import attribute_number, error_code


def prepend(variable: str, folder: object) -> str:
    return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))


def cap_memory(more_bytes: int) -> None:
    """In a script: make any allocation fail that takes the process this far beyond its present size."""
    limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + more_bytes
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def _environment(driver: str | None, env: dict[str, str] | None, settings: dict) -> dict[str, str]:
    import cuda.core

    roots = [Path(cuda.core.__file__).parents[2], Path(__file__).parents[1]]
    result = os.environ | {"PYTHONPATH": prepend("PYTHONPATH", os.pathsep.join(map(str, roots)))}
    if driver or settings:
        folder = {"fake": fake_driver_folder, "none": no_driver_folder}[driver or "fake"]()
        result["LD_LIBRARY_PATH"] = prepend("LD_LIBRARY_PATH", folder)
    encoders = {
        "driver_version": int,
        "device_count": int,
        "capacity": int,
        "peer_access": int,
        "init_result": error_code,
        "attributes": lambda values: ",".join(f"{attribute_number(key)}={value:d}" for key, value in values.items()),
    }
    result |= {f"FAKE_CUDA_{name.upper()}": str(encoders[name](value)) for name, value in settings.items()}
    return result | (env or {})


def start_script(source: str | Path, *arguments: str, driver=None, env=None, **settings) -> subprocess.Popen[str]:
    """Start source text or a file, with pipes for all three streams. It can import `support`.

    `driver` is "fake", "none", or by default the one in use. Any of these `settings` selects the fake:
    driver_version=12040, device_count=0, capacity=bytes, peer_access=False, init_result="NO_DEVICE",
    attributes={"CLUSTER_LAUNCH": 0}.
    """
    script = [str(source)] if isinstance(source, Path) else ["-c", textwrap.dedent(source)]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    environment = _environment(driver, env, settings)
    return subprocess.Popen([sys.executable, *script, *arguments], env=environment, text=True, **pipes)


def run_script(
    source: str | Path, *arguments: str, check: bool = True, timeout: float = 90, **options
) -> subprocess.CompletedProcess[str]:
    """Run `start_script` to its end. With `check`, any status but 0 fails the test and shows the output."""
    with start_script(source, *arguments, **options) as child:
        try:
            stdout, stderr = child.communicate(timeout=timeout)
        finally:
            child.kill()
    assert not check or child.returncode == 0, f"The script ended with status {child.returncode}:\n{stdout}{stderr}"
    return subprocess.CompletedProcess(child.args, child.returncode, stdout, stderr)
