import pickle
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import pytest

pytest.importorskip("cuda.core.system", exc_type=ImportError)  # It needs a newer cuda-bindings than the rest.
nvml = pytest.importorskip("cuda.bindings.nvml")

Outcome = namedtuple("Outcome", "value error message calls warnings")


class StandIn:
    """Runs source in the process of nvml_stand_in.py, where `answers` overrides what NVML's functions return."""

    def __init__(self, process):
        self.process = process

    def run(self, source):
        pickle.dump(source, self.process.stdin)
        self.process.stdin.flush()
        return Outcome(*pickle.load(self.process.stdout))

    def value(self, source):
        outcome = self.run(source)
        assert outcome.error is None, outcome.message
        return outcome.value


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    command = [sys.executable, Path(__file__).with_name("nvml_stand_in.py"), tmp_path_factory.mktemp("nvml")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield StandIn(process)


@pytest.fixture(autouse=True)
def read_only_nvml(monkeypatch):
    """This process may hold the real NVML, so take away the functions that change a GPU."""
    for name in dir(nvml):
        if name.startswith(("device_set_", "device_clear_", "device_reset_")):
            monkeypatch.delattr(nvml, name)
