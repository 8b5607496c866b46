"""The toolkit's programs, such as nvcc: finding them, and running them so that they cannot outlive the call."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence

SYSTEM_TOOLKIT = "/usr/local/cuda"


def find(name: str) -> str | None:
    """Look in the wheels, in conda's environment, under CUDA_HOME, on the PATH, and in the system's toolkit."""
    wheels = [f"{folder}/nvidia/{part}/bin" for folder in sys.path if folder for part in ("cu13", f"cuda_{name}")]
    roots = filter(None, map(os.environ.get, ("CONDA_PREFIX", "CUDA_PATH", "CUDA_HOME")))
    folders = [*wheels, *(f"{root}/bin" for root in roots), *os.get_exec_path(), f"{SYSTEM_TOOLKIT}/bin"]
    found = (shutil.which(name, path=folder) for folder in folders if os.path.isabs(folder))
    return next(filter(None, found), None)


def run(command: Sequence[str], folder: str, variables: Mapping[str, str] | None = None) -> tuple[int, str]:
    """Run a program in a folder, which also takes its temporary files. Returns its status and all that it printed."""
    with subprocess.Popen(
        command,
        cwd=folder,
        env={**os.environ, **(variables or {}), "TMPDIR": ".", "LC_ALL": "C"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,  # So that the programs which it starts can be ended with it.
    ) as process:
        try:
            with _if_killed('kill -s KILL -- "-$1"', str(process.pid)):
                output = process.communicate()[0]
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            raise
    return process.returncode, output.decode(errors="replace")


@contextlib.contextmanager
def scratch_folder(prefix: str) -> Iterator[str]:
    """A temporary folder, which is removed even if this process is killed."""
    # The pause lets the programs that write there end first.
    with tempfile.TemporaryDirectory(prefix=prefix) as folder, _if_killed('sleep 0.2; rm -rf -- "$1"', folder):
        yield folder


@contextlib.contextmanager
def _if_killed(script: str, argument: str) -> Iterator[None]:
    """Have a shell run `script` if this process dies inside the block.

    The shell waits for the end of a pipe that only this process holds. That needs no signal handler, so it works in
    any thread, and for SIGKILL too.
    """
    with subprocess.Popen(
        ["/bin/sh", "-c", f"read -r line; {script}", "sh", argument],
        env={"PATH": os.environ.get("PATH", "") + os.pathsep + os.defpath},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # So that it survives a signal to this process's group.
    ) as watcher:
        try:
            yield
        finally:
            watcher.kill()
