"""Chooses the driver, checks which cuda.core is under test, and audits the fake driver after each test."""

import ctypes
import importlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import hypothesis
import numpy as np
import pytest

sys.path.insert(0, str(Path(__file__).parent))

from support import FakeDriver, call, driver, foreign_stream, libraries, nvrtc_version
from support.build import LIBRARY, fake_driver_folder
from support.scripts import prepend

MARKERS = [
    "gpu: needs a real GPU",
    "fake: needs the fake driver",
    "multi_gpu: needs two devices, fake or real",
    "driver(version): holds only from that driver version on, and cannot end in a plain CUDAVersionError before it",
    "bindings13: the test itself makes a call that cuda-bindings 12 lacks",
    "toolkit(major, minor): needs that release of NVRTC and its kin",
    "numpy21: needs NumPy 2.1, whose DLPack is version 1",
    "nvml: needs cuda.core.system, and so a newer cuda-bindings than the rest does",
    "extension: NVIDIA's package does not share this behaviour",
    "unsanitized: cannot run under compute-sanitizer: it faults on purpose, needs overlap, is slow, or trips it",
    "keeps(*kinds): may leave handles of these kinds in the fake driver's ledger, as a process-wide cache does",
]

# Run in a child, because a process that has loaded the real driver can no longer load the fake.
COUNT_GPUS = f"""
import ctypes
cuda, count = ctypes.CDLL("{LIBRARY}"), ctypes.c_int()
if not hasattr(cuda, "fake_ledger") and cuda.cuInit(0) == 0:
    cuda.cuDeviceGetCount(ctypes.byref(count))
print(count.value)
"""

GPUS = pytest.StashKey[int]()
FAKE = pytest.StashKey[FakeDriver | None]()
FAILED = pytest.StashKey[bool]()

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow, hypothesis.HealthCheck.function_scoped_fixture],
)
hypothesis.settings.load_profile("seeded")
hypothesis.settings.register_profile("thorough", max_examples=1000)


def pytest_addoption(parser):
    parser.addoption("--driver", choices=["auto", "real", "fake"], default="auto", help="auto: real if a GPU works")
    parser.addoption("--driver-version", type=int, help="use a fake driver of this version, such as 12040")
    parser.addoption("--require-gpu", action="store_true", help="a missing GPU or array library is an error")
    parser.addoption("--older-torch", action="store_true", help="hide torch's C exchange API, as before torch 2.10")
    parser.addoption("--implementation", choices=["ours", "nvidia"], default="ours", help="the cuda.core to expect")


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)

    cache = os.environ["CUDA_CORE_CACHE_DIR"] = tempfile.mkdtemp(prefix="cuda-core-test-cache-")
    config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))

    if config.option.driver_version:
        config.option.driver, os.environ["FAKE_CUDA_DRIVER_VERSION"] = "fake", str(config.option.driver_version)
    config.stash[GPUS] = 0 if config.option.driver == "fake" else count_gpus()
    config.stash[FAKE] = None
    if not config.stash[GPUS]:
        if config.option.driver == "real":
            raise pytest.UsageError("--driver=real, but no GPU works here.")
        config.stash[FAKE] = load_fake()

    libraries.ARE_REQUIRED = config.option.require_gpu
    if config.option.older_torch:
        importlib.import_module("torch").Tensor.__dlpack_c_exchange_api__ = None

    core = importlib.import_module("cuda.core")
    found = "ours" if hasattr(core, "implementation") else "nvidia"
    if found != config.option.implementation:
        raise pytest.UsageError(f"--implementation={config.option.implementation}, but {core.__file__} is {found}.")


def count_gpus():
    result = subprocess.run([sys.executable, "-IS", "-c", COUNT_GPUS], capture_output=True, text=True, check=False)
    return int(result.stdout.split()[-1]) if result.returncode == 0 else 0


def load_fake():
    """Later requests for the library's name get this copy, here and in child processes."""
    folder = fake_driver_folder()
    ctypes.CDLL(str(folder / LIBRARY))
    os.environ["LD_LIBRARY_PATH"] = prepend("LD_LIBRARY_PATH", folder)
    if not FakeDriver.is_loaded():
        raise pytest.UsageError(f"The real {LIBRARY} was loaded before the fake could be.")
    return FakeDriver()


def pytest_report_header(config):
    core = sys.modules["cuda.core"]
    gpus = config.stash[GPUS]
    return [
        f"cuda.core: {config.option.implementation} {core.__version__} from {Path(core.__file__).parent}",
        f"driver: {f'real, {gpus} GPU(s)' if gpus else 'fake'}, version {call(driver.cuDriverGetVersion)}",
    ]


def pytest_ignore_collect(collection_path, config):
    return (config.option.implementation == "nvidia" and collection_path.name == "ops") or None


def pytest_collection_modifyitems(config, items):
    if config.option.implementation == "nvidia":
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("extension")])
        items[:] = [item for item in items if not item.get_closest_marker("extension")]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    gpus = item.config.stash[GPUS]
    if item.get_closest_marker("gpu") and not gpus:
        if item.config.option.require_gpu:
            pytest.fail("--require-gpu, but this run has no GPU", pytrace=False)
        pytest.skip("needs a real GPU")
    if item.get_closest_marker("fake") and gpus:
        pytest.skip("needs the fake driver: run with --driver=fake")
    if item.get_closest_marker("multi_gpu") and gpus == 1:
        pytest.skip("needs two devices: run with --driver=fake")
    if item.get_closest_marker("bindings13") and driver.CUDA_VERSION < 13000:
        pytest.skip("needs cuda-bindings 13")
    if item.get_closest_marker("numpy21") and np.lib.NumpyVersion(np.__version__) < "2.1.0":
        pytest.skip("needs NumPy 2.1")
    if item.get_closest_marker("nvml"):
        pytest.importorskip("cuda.core.system", exc_type=ImportError)
    for marker in item.iter_markers("toolkit"):
        if nvrtc_version() < marker.args:
            pytest.skip("needs NVRTC {}.{}".format(*marker.args))
    for marker in item.iter_markers("driver"):
        if call(driver.cuDriverGetVersion) < marker.args[0]:
            pytest.skip(f"needs driver {marker.args[0]}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    if call.excinfo:
        item.stash[FAILED] = True
    report = yield
    if item.config.option.driver_version and call.excinfo and call.excinfo.typename == "CUDAVersionError":
        report.outcome, report.wasxfail = "skipped", str(call.excinfo.value)
    return report


@pytest.fixture(autouse=True)
def _audit(request):
    """On the fake, a test of our package fails if it leaks a handle or misuses the driver."""
    fake = request.config.stash[FAKE]
    if not fake:
        yield
        return
    fake.begin_test()
    yield
    fake.end_test()
    # A failed test's traceback still holds its objects.
    if request.config.option.implementation != "ours" or FAILED in request.node.stash:
        fake.take_violations()
        return
    request.node.funcargs.clear()
    kept = {kind for marker in request.node.iter_markers("keeps") for kind in marker.args}
    if fake.ledger().keys() - kept:
        fake.settle()
    problems = fake.take_violations()
    problems += [f"{count} {kind} handle(s) leaked" for kind, count in fake.ledger().items() if kind not in kept]
    if problems:
        pytest.fail("The fake driver reports:\n" + "\n".join(problems), pytrace=False)


@pytest.fixture
def fake(request):
    """The fake driver's controls. On a real GPU the test is skipped."""
    return request.config.stash[FAKE] or pytest.skip("needs the fake driver: run with --driver=fake")


@pytest.fixture
def device():
    """Device 0, made current."""
    from cuda.core import Device

    device = Device(0)
    device.set_current()
    yield device
    device.set_current()


@pytest.fixture
def foreign(device):
    """A stream that another library owns."""
    with foreign_stream() as stream:
        yield stream


@pytest.fixture
def stream(device):
    """A new non-blocking stream on `device`."""
    stream = device.create_stream()
    yield stream
    stream.close()
