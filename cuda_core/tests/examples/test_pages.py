"""The Python blocks of the README and the manual run as written, those of one page in order in one process."""

import re
import textwrap
from pathlib import Path

import pytest

from support import run_script

ROOT = Path(__file__).parents[3]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
PAGES = [
    path for path in [ROOT / "README.md", *sorted(ROOT.glob("cuda_core/docs/*.md"))] if BLOCK.search(path.read_text())
]

pytestmark = [pytest.mark.extension, pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)]


def program(page):
    """The page with all but its code blanked, so that a traceback gives the page's line numbers."""
    text, source = page.read_text(), ""
    for block in BLOCK.finditer(text):
        source += "\n" * (text.count("\n", 0, block.start(2)) - source.count("\n")) + textwrap.dedent(block[2])
    return source


def test_blocks_are_python(page):
    compile(program(page), page.name, "exec")


@pytest.mark.gpu
def test_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / f"page_{page.stem}.py").write_text(program(page))
    run_script(script, timeout=110)
