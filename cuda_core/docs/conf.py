"""Sphinx's settings. `ci/docs` builds the manual."""

import sys
from pathlib import Path

import cuda.core

sys.path.insert(0, str(Path(__file__).parent / "_tools"))

project = "cuda.core"
release = cuda.core.implementation
extensions = ["myst_parser", "sphinx.ext.napoleon", "reference", "links", "example_pages"]
myst_heading_anchors = 3
smartquotes_action = "D"  # Dashes only: the quotes in docstrings are mostly code.
highlight_language = "none"

add_module_names = False
maximum_signature_line_length = 90

html_theme = "furo"
html_title = "cuda.core"
html_theme_options = {"announcement": "Independent of NVIDIA, and not endorsed by it."}
html_static_path = ["_static"]
html_css_files = ["manual.css"]
html_copy_source = html_show_copyright = html_show_sphinx = False
