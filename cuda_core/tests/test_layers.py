"""The shape of the source: real layers, no cycles, and folders small enough to take in."""

import graphlib
import re
from collections import Counter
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
    "_code",
    "_cache",
    "_compiler",
    "_launch",
    "_views",
    "graph texture system checkpoint",
    "_display",
    "utils",
    "ops",
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names.split()}
MOST_MODULES_IN_A_FOLDER = 20
MOST_UPWARD_MODULES = 20

pytestmark = pytest.mark.extension


def sources(*suffixes):
    found = [path for path in PACKAGE.rglob("*") if path.suffix in suffixes]
    assert found
    return found


def module_of(path):
    """The dotted name below cuda.core. A .pxd belongs to its .pyx."""
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix("__init__").rstrip(".")


def imports():
    """Each module and those that it imports, whether at once, in a function or lazily. Annotations do not count."""
    paths = sources(".py", ".pyx", ".pxd")
    graph = {module_of(path): set() for path in paths}
    for path in paths:
        text = re.sub(r"^if TYPE_CHECKING:\n(?:(?:    .*)?\n)*", "", path.read_text(), flags=re.M)
        found = set(re.findall(r'(?:^\s*c?import |\(")cuda\.core\.([\w.]+)', text, flags=re.M))
        for package, names in re.findall(r"^\s*from cuda\.core\.?([\w.]*) c?import (\([^)]*\)|.*)", text, flags=re.M):
            for name in re.findall(r"(?:^|[(,])\s*(\w+)", names):
                inner = f"{package}.{name}".lstrip(".")
                found.add(inner if inner in graph else package)
        assert found <= graph.keys(), f"{path} imports {found - graph.keys()}, which this test cannot follow"
        graph[module_of(path)] |= found - {module_of(path)}
    return graph


def height(name):
    return HEIGHT.get(re.split("[./]", name)[0], len(LAYERS))


def test_imports_go_down_the_layers():
    assert [
        (name, other) for name, others in imports().items() for other in others if height(other) > height(name)
    ] == []


def test_includes_go_down_the_layers():
    for path in sources(".hpp", ".cpp", ".pxd", ".pyx"):
        for header in re.findall(r'(?:#include|cdef extern from) "(\w+/[\w/.]+)"', path.read_text()):
            assert height(header) <= height(module_of(path)), f"{path} includes {header}"


def test_no_modules_form_a_cycle():
    graphlib.TopologicalSorter(imports()).prepare()


def test_no_import_is_computed():
    """The tests above could not see one."""
    computing = [module_of(path) for path in sources(".py", ".pyx") if re.search(r'f"cuda\.core\.', path.read_text())]
    assert sorted(computing) == ["_support.lazy", "_support.upward"]


def test_the_upward_conveniences_are_few_typed_and_used():
    from cuda.core._support import upward

    text = Path(upward.__file__).with_name("upward.py").read_text()
    typed = {name: package for package, name in re.findall(r"^    from cuda\.core\.([\w.]+) import (\w+)", text, re.M)}
    assert typed == upward._PACKAGES
    assert len(typed) <= MOST_UPWARD_MODULES
    others = "".join(path.read_text() for path in sources(".py", ".pyx") if path.name != "upward.py")
    assert set(re.findall(r"\bupward\.(\w+)\.", others)) == typed.keys()


def test_no_folder_is_crowded():
    modules = {
        path.with_suffix("") for path in sources(".py", ".pyx", ".pxd", ".hpp", ".cpp") if path.stem != "__init__"
    }
    counts = Counter(path.parent.name for path in modules)
    assert {name: count for name, count in counts.items() if count > MOST_MODULES_IN_A_FOLDER} == {}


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
