"""Sphinx configuration of the manual. `make docs` builds it into build/docs."""

import occ4d

project = "occ4d"
release = occ4d.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinxarg.ext"]
html_theme = "furo"
html_show_copyright = False
default_role = "literal"  # docstrings quote code as Markdown does
myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_typehints = "none"
