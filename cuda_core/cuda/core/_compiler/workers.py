"""Compile several programs side by side. NVRTC lets threads overlap very little, so this uses processes.

A worker is a fresh interpreter that imports nothing of the user's, so no `__main__` guard is needed. It lives for one
call. The caller takes requests from the same queue, so quick compiles are over before any worker has started.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from cuda.core._code.object_code import ObjectCode
from cuda.core._compiler import frontend, toolkit
from cuda.core._compiler.flags import DeviceArch
from cuda.core._compiler.frontend import Request
from cuda.core._support.cpus import usable_cpus

MOST_WORKERS = 32  # Each can take a gigabyte.

_START = f"import sys; sys.path[:] = sys.argv[4:]; from {__name__} import serve; serve(*sys.argv[1:4])"


def compile_side_by_side(requests: Sequence[Request]) -> list[ObjectCode | Exception]:
    """Return the code or the error for each request. What a worker fails to deliver is compiled in this process."""
    results: dict[int, ObjectCode | Exception] = {}
    waiting = deque(index for index, request in enumerate(requests) if not frontend.is_cached(request))
    count = min(len(waiting), usable_cpus(), MOST_WORKERS) - 1
    with contextlib.ExitStack() as stack:
        workers = []
        with contextlib.suppress(OSError):
            for _ in range(count if sys.executable and not hasattr(sys, "frozen") else 0):
                workers.append(stack.enter_context(contextlib.closing(_Worker(requests, waiting, results))))
        while (index := _take(waiting)) is not None:
            results[index] = frontend.code_or_error(requests[index])
        for worker in workers:
            worker.finish()
    return [results.get(index) or frontend.code_or_error(request) for index, request in enumerate(requests)]


def _take(waiting: deque[int]) -> int | None:
    with contextlib.suppress(IndexError):
        return waiting.popleft()
    return None


class _Worker:
    """A process, and the thread that feeds it."""

    def __init__(
        self, requests: Sequence[Request], waiting: deque[int], results: dict[int, ObjectCode | Exception]
    ) -> None:
        self._requests, self._waiting, self._results = requests, waiting, results
        self._has_started = False
        self._channel, theirs = Pipe()
        with theirs:
            # It must use this process's compiler, which another library may have chosen by loading it first.
            arguments = [str(theirs.fileno()), str(os.getpid()), toolkit.identify("nvrtc").path, *map(str, sys.path)]
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the caller, who then ends the workers.
            )
        self._thread = threading.Thread(target=self._feed, daemon=True)
        self._thread.start()

    def _feed(self) -> None:
        with contextlib.suppress(Exception):
            self._channel.recv()
            self._has_started = True
            while (index := _take(self._waiting)) is not None:
                backend, names = self._requests[index]
                self._channel.send((frontend.portable(backend), backend.options.arch, names))
                self._results[index] = self._channel.recv()

    def finish(self) -> None:
        """Wait for the compile that it has taken, if any."""
        if self._has_started:
            self._thread.join()

    def close(self) -> None:
        self._process.terminate()  # If it is waiting for nvcc, it then ends that too.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0.5)
        self._process.kill()
        self._process.wait()
        self._thread.join()
        self._channel.close()


def serve(descriptor: str, parent: str, compiler: str) -> None:
    """The life of a worker."""

    def end_with_parent() -> None:
        while os.getppid() == int(parent):
            time.sleep(0.05)
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    # Some wheels of NVRTC cannot find their second library, unless it is loaded already.
    for library in (compiler, *map(str, Path(compiler).parent.glob("libnvrtc-builtins.so.*"))):
        ctypes.CDLL(library)
    toolkit.load("nvrtc")
    channel = Connection(int(descriptor))
    channel.send(None)
    while True:
        portable, arch, names = channel.recv()
        backend = frontend.from_portable(*portable)
        backend.options.arch = backend.options.arch or DeviceArch(arch)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
        result = frontend.code_or_error((backend, names))
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        channel.send(result)
