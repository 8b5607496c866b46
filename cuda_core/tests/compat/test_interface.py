import sys
from pathlib import Path

import pytest

from compat.interface import faults, shortfalls
from support import run_script

pytestmark = [pytest.mark.extension, pytest.mark.filterwarnings("ignore:cuda.core.experimental is deprecated")]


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


def test_the_old_namespace_warns_once_at_the_importers_line_and_changes_nothing_until_used():
    script = """
        import warnings
        warnings.simplefilter("always")
        import cuda.core.experimental.utils
        import cuda.core.experimental
        print(hasattr(cuda.core.Event, "get_ipc_descriptor"))
        from cuda.core.experimental import Device
        print(hasattr(cuda.core.Event, "get_ipc_descriptor"))
    """
    result = run_script(script, driver="none")
    assert result.stdout.split() == ["False", "True"]
    assert result.stderr.startswith("<string>:4: DeprecationWarning: cuda.core.experimental is deprecated")
    assert result.stderr.count("Warning") == 1


@pytest.mark.driver(12080)
def test_the_old_spellings():
    # They stay on the classes for good, so their tests have a process of their own.
    arguments = ["-q", "--tb=short", "-p", "no:cacheprovider", str(Path(__file__).with_name("old_spellings.py"))]
    assert " passed" in run_script("import pytest, sys; sys.exit(pytest.main())", *arguments).stdout
    assert "cuda.core.experimental._spellings" not in sys.modules
