"""The Python blocks of the README and the manual run as written, those of one page in order in one process."""

import re
import textwrap
from pathlib import Path

import pytest

from support import gpu_library, run_script

ROOT = Path(__file__).parents[3]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
LIBRARY = re.compile(r"^(?:import|from) (torch|cupy|jax)\b", re.MULTILINE)
MARKDOWN = sorted([*ROOT.glob("*.md"), *ROOT.glob("cuda_core/*/*.md")])
PAGES = [path for path in MARKDOWN if BLOCK.search(path.read_text())]
NEEDS_HARDWARE = ["checkpoints.md", "system.md"]


def each(paths):
    pages = [pytest.param(path, id=str(path.relative_to(ROOT)), marks=pytest.mark.extension) for path in paths]
    return pytest.mark.parametrize("page", pages)


def program(page):
    """The page with all but its code blanked, so that a traceback gives the page's line numbers."""
    text, source = page.read_text(), ""
    for block in BLOCK.finditer(text):
        source += "\n" * (text.count("\n", 0, block.start(2)) - source.count("\n")) + textwrap.dedent(block[2])
    return source


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(source):
        for library in LIBRARY.findall(source):
            gpu_library(library)
        (script := tmp_path / "page.py").write_text(source)
        print(run_script(script, timeout=110).stdout)

    return run


@each(PAGES)
def test_blocks_are_python(page):
    compile(program(page), page.name, "exec")


@pytest.mark.gpu
@pytest.mark.unsanitized
@each(PAGES)
def test_blocks_run(page, run):
    run(program(page))


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_block_said_to_run_on_both_packages_does(run):
    page = (ROOT / "cuda_core/docs/from-nvidia.md").read_text()
    run(BLOCK.search(page, page.index("This runs on both packages"))[2])


@pytest.mark.fake
@each([page for page in PAGES if page.name not in NEEDS_HARDWARE and LIBRARY.split(program(page))[0].strip()])
@pytest.mark.driver(13000)
def test_blocks_make_valid_calls(page, run):
    """No kernel runs here, so values go unchecked, and a page stops where it imports another GPU library."""
    source = LIBRARY.split(program(page))[0]
    source = re.sub(r"^( *)assert ", r"\1_ = ", source, flags=re.MULTILINE)
    run(re.sub(r"np\.testing\.assert_\w+", "(lambda *args, **kwargs: None)", source))


@each(MARKDOWN)
def test_links_lead_to_files(page):
    prose = re.sub(r"(`+).*?\1", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.extension
def test_settings_page_lists_every_variable_of_ours():
    sources = [path for path in (ROOT / "cuda_core/cuda").rglob("*") if path.suffix in (".py", ".pyx", ".cpp")]
    read = {name for path in sources for name in re.findall(r'"(CUDA_(?:CORE|PYTHON)_\w+)"', path.read_text())}
    assert read == set(re.findall(r"CUDA_(?:CORE|PYTHON)_\w+", (ROOT / "cuda_core/docs/limits.md").read_text()))
