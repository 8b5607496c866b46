"""Links each mention of a public name to the API reference, so that pages and docstrings need no markup for it."""

from functools import cache

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.util.nodes import make_refnode


@cache
def targets(app: Sphinx, prefer_system: bool) -> dict[str, tuple[str, str]]:
    """The page and anchor for each way of writing a name: `Timing`, `utils.Timing` and `cuda.core.utils.Timing`."""
    found = {}
    objects = app.env.get_domain("py").objects
    for name in sorted(objects, key=lambda name: (".system." in name) == prefer_system):
        parts = name.split(".")
        is_member = objects[name].objtype in ("method", "attribute")
        for start in range(len(parts) - is_member):
            found[".".join(parts[start:])] = objects[name].docname, objects[name].node_id
    # These mean Python's own, although NVML has errors of the same names.
    return {name: target for name, target in found.items() if name not in ("MemoryError", "TimeoutError")}


def link(app: Sphinx, page: str, name: str, content: nodes.Node) -> nodes.reference | None:
    target = targets(app, page.endswith("system")).get(name.removesuffix("()").replace("SystemDevice", "system.Device"))
    if target is None:
        return None
    reference = make_refnode(app.builder, page, *target, content)
    reference["classes"].append("mention")
    return reference


def forbid_guessing(app: Sphinx, tree: nodes.document) -> None:
    """Sphinx would match a type by its suffix, and could not choose between the two `Device` classes."""
    for reference in tree.findall(addnodes.pending_xref):
        reference.attributes.pop("refspecific", None)


def link_annotation(app: Sphinx, _: object, node: addnodes.pending_xref, content: nodes.Node) -> nodes.reference | None:
    return link(app, node["refdoc"], node["reftarget"], content) if node.get("refdomain") == "py" else None


def link_mentions(app: Sphinx, tree: nodes.document, page: str) -> None:
    for code in list(tree.findall(nodes.literal)):
        is_plain = not isinstance(code.parent, nodes.reference | nodes.title)
        if is_plain and (reference := link(app, page, code.astext(), code.deepcopy())):
            code.parent.replace(code, reference)


def setup(app: Sphinx) -> None:
    app.connect("doctree-read", forbid_guessing)
    app.connect("missing-reference", link_annotation)
    app.connect("doctree-resolved", link_mentions)
