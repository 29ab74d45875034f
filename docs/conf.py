"""Sphinx settings. The build needs no network."""

import tensornormal

project = "tensornormal"
release = tensornormal.__version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3

default_role = "literal"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar = True
strip_signature_backslash = True  # keeps the underscore that ends `classes_`

html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = False
