import pkgutil
from pathlib import Path

import pytest

from compat.interface import faults, shortfalls
from support import run_script

pytestmark = [pytest.mark.extension, pytest.mark.filterwarnings("ignore:cuda.core.experimental is deprecated")]


@pytest.mark.nvml
def test_every_listed_name_exists_with_its_parameters():
    assert shortfalls("current.txt") == []


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("cuda.core.Device.reboot()", "missing"),
        ("~Nothing class", "missing"),
        ("cuda.core.launch class", "is no class"),
        ("cuda.core.Device class dataclass", "is no dataclass"),
        ("cuda.core.CUDAError class of MemoryError", "is no MemoryError"),
        ("cuda.core.Device.name attribute str settable", "cannot be set"),
        ("cuda.core.Device.allocate(size, stream)", "too many positional"),
        ("cuda.core.Device.allocate(size, *, stream=None)", "stream"),
        ("cuda.core.Device.create_stream(options=None, obj=None)", "in options's place"),
        ("cuda.core.Device.can_access_peer(other)", "peer"),
        ("cuda.core.StreamOptions(nonblocking=False) class dataclass", "defaults to True"),
        ("cuda.core.typing.SourceCodeType enum[str] RUST='rust'", "lacks RUST"),
    ],
)
def test_a_shortfall_is_noticed(line, fault):
    assert fault in " ".join(faults(line))


@pytest.mark.nvml
def test_the_old_namespace_warns_once_at_the_importers_line():
    script = """
        import warnings
        warnings.simplefilter("always")
        import cuda.core.experimental.utils
        import cuda.core.experimental.system
        from cuda.core.experimental import Device
        from cuda.core.experimental.utils import StridedMemoryView
        assert cuda.core.experimental.utils is cuda.core.utils and cuda.core.experimental.system is cuda.core.system
    """
    stderr = run_script(script, driver="none").stderr
    assert stderr.startswith("<string>:4: DeprecationWarning: cuda.core.experimental is deprecated")
    assert stderr.count("Warning") == 1


@pytest.mark.nvml
def test_the_old_namespace_holds_the_listed_names_and_they_are_the_real_objects():
    from cuda.core import experimental

    paths = Path(__file__).with_name("experimental.txt").read_text().split()
    assert set(experimental.__all__) == {path.split(".")[3] for path in paths}
    for path in paths:
        is_graph_class = ".Graph" in path and not path.endswith("GraphMemoryResource")
        real = path.replace(".experimental", ".graph" if is_graph_class else "")
        assert pkgutil.resolve_name(path) is pkgutil.resolve_name(real)
