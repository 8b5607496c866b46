import re
from pathlib import Path

import pytest

from support import run_script

PACKAGE = Path(__file__).parent.parent / "cuda/core"
LAYERS = [
    "_support",
    "_driver",
    "_lifetime",
    "_execution",
    "_arrays",
    "_memory",
    "_compiler",
    "_launch",
    "_views graph texture",
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names.split()}

pytestmark = pytest.mark.extension


def sources(*suffixes):
    found = [path for path in PACKAGE.rglob("*") if path.suffix in suffixes]
    assert found
    return found


def test_imports_go_down_the_layers():
    upward = []
    for path in sources(".py", ".pyx", ".pxd"):
        height = HEIGHT.get(path.relative_to(PACKAGE).parts[0], len(LAYERS))
        text = re.sub(r"^if TYPE_CHECKING:\n(?:(?:    .*)?\n)*", "", path.read_text(), flags=re.M)
        for target in re.findall(r"(?:^\s*(?:from|c?import) |LazyModule\(\")cuda\.core\b\.?(\w*)", text, flags=re.M):
            if HEIGHT.get(target, len(LAYERS)) > height:
                upward.append(f"{path.relative_to(PACKAGE)} imports cuda.core.{target}")
    assert upward == []


def test_every_entry_point_is_called():
    listed = set(re.findall(r"^ENTRY\((\w+),", (PACKAGE / "_driver/entry_points.def").read_text(), flags=re.M))
    text = "".join(path.read_text() for path in sources(".pyx", ".pxd", ".hpp", ".cpp"))
    assert listed - set(re.findall(r"driver\.(cu\w+)", text)) == set()


def test_the_main_import_loads_nothing_slow():
    script = """
        import sys
        before = set(sys.modules)
        from cuda.core import Device, LaunchConfig, Program, launch
        slow = {"numpy", "dataclasses", "typing", "re", "enum", "pathlib", "cuda.bindings", "cuda.pathfinder"}
        print(sorted(slow & set(sys.modules) - before))
    """
    assert run_script(script, driver="none").stdout == "[]\n"
