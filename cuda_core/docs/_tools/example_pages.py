"""Writes a page for each example into `examples/`, and adapts links that leave the manual's folder."""

import json
import re
import shutil
from pathlib import Path

from sphinx.application import Sphinx


def notebook_page(path: Path) -> str:
    cells = [(cell["cell_type"], "".join(cell["source"])) for cell in json.loads(path.read_text())["cells"]]
    fences = {True: "```cuda\n{}\n```", False: "```python\n{}\n```"}
    return "\n\n".join(
        re.sub(r"^#", "##", text, flags=re.MULTILINE)
        if kind == "markdown"
        else fences[text.startswith("%%cuda")].format(text)
        for kind, text in cells
    )


def write(app: Sphinx) -> None:
    folder, examples = Path(app.srcdir, "examples"), Path(app.srcdir).parent / "examples"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    row = re.compile(r"^\| \[`(.+?)`\]\(\1\)", re.MULTILINE)
    index = (examples / "README.md").read_text()
    names = row.findall(index)
    for name in names:
        path = examples / name
        body = notebook_page(path) if path.suffix == ".ipynb" else f"````python\n{path.read_text()}````"
        (folder / f"{path.stem}.md").write_text(f"# {name}\n\n{body}\n")
    index = row.sub(lambda match: f"| [`{match[1]}`]({Path(match[1]).stem}.md)", index)
    contents = "\n".join(Path(name).stem for name in names)
    (folder / "index.md").write_text(f"{index}\n```{{toctree}}\n:hidden:\n\n{contents}\n```\n")


def adapt_links(app: Sphinx, page: str, source: list[str]) -> None:
    def adapted(match: re.Match[str]) -> str:
        path = Path(app.srcdir, match[2]).resolve().relative_to(Path(app.srcdir).parents[1])
        if path.parent.name == "examples":
            return f"[{match[1]}](examples/{path.stem.replace('README', 'index')}.md)"
        return match[1] if path.name in match[1] else f"{match[1]} (`{path}` in the repository)"

    if "/" not in page:
        source[0] = re.sub(r"\[([^\]]+)\]\((\.\./[^)#]+)[^)]*\)", adapted, source[0])


def setup(app: Sphinx) -> None:
    app.connect("builder-inited", write)
    app.connect("source-read", adapt_links)
