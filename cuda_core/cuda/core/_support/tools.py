"""The toolkit's programs, such as nvcc: finding them, and running them so that they cannot outlive the call."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence

SYSTEM_TOOLKIT = "/usr/local/cuda"


def find(name: str) -> str | None:
    """Look in the wheels, in conda's environment, under CUDA_HOME, on the PATH, and in the system's toolkit."""
    wheels = [f"{folder}/nvidia/{part}/bin" for folder in sys.path if folder for part in ("cu13", f"cuda_{name}")]
    roots = filter(None, map(os.environ.get, ("CONDA_PREFIX", "CUDA_PATH", "CUDA_HOME")))
    folders = [*wheels, *(f"{root}/bin" for root in roots), *os.get_exec_path(), f"{SYSTEM_TOOLKIT}/bin"]
    found = (shutil.which(name, path=folder) for folder in folders if os.path.isabs(folder))
    return next(filter(None, found), None)


def run(command: Sequence[str], folder: str) -> tuple[int, str]:
    """Run a program in a folder, which also takes its temporary files. Returns its status and all that it printed."""
    with subprocess.Popen(
        command,
        cwd=folder,
        env=os.environ | {"TMPDIR": ".", "LC_ALL": "C"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,  # So that the programs which it starts can be ended with it.
    ) as process:
        try:
            output = process.communicate()[0]
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            raise
    return process.returncode, output.decode(errors="replace")
