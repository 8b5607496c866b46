"""torch, CuPy and JAX, for the tests that need the real ones."""

import importlib.util
import os

import pytest

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

ARE_REQUIRED = False  # Set by --require-gpu.


def import_library(name):
    """The imported module. Without it the test is skipped, or under --require-gpu fails."""
    if not importlib.util.find_spec(name):
        _give_up(f"needs {name}")
    return importlib.import_module(name)


def gpu_library(name):
    """The same, for a module that must also be able to use the GPU."""
    module = import_library(name)
    if not (module.default_backend() == "gpu" if name == "jax" else module.cuda.is_available()):
        _give_up(f"needs {name} with GPU support")
    return module


def torch_capture(graph):
    """`torch.cuda.graph`, in a mode that JAX's polling thread cannot spoil if an earlier test has started it."""
    return import_library("torch").cuda.graph(graph, capture_error_mode="thread_local")


def _give_up(reason):
    (pytest.fail if ARE_REQUIRED else pytest.skip)(reason)
