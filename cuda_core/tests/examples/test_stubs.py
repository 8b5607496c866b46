"""The stubs, from which editors and the API reference take their text."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import cuda.core

GENERATOR = Path(__file__).parents[3] / "ci/generate_stubs.py"


@pytest.mark.extension
def test_a_stub_has_the_docstring_without_its_text_signature(tmp_path):
    pytest.importorskip("Cython")
    subprocess.run([sys.executable, GENERATOR, tmp_path], check=True)
    nodes = [node for path in tmp_path.rglob("*.pyi") for node in ast.walk(ast.parse(path.read_text()))]
    docs = [(node.name, ast.get_docstring(node)) for node in nodes if isinstance(node, ast.ClassDef | ast.FunctionDef)]
    assert [name for name, doc in docs if doc and "\n--\n" in doc] == []
    for name in ("DeviceMemoryResource", "LaunchConfig"):
        assert dict(docs)[name].split() == inspect.getdoc(getattr(cuda.core, name)).split()
