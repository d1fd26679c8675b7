"""The site: the Markdown pages as they are, and a reference made from the docstrings."""

import re
from typing import Any

from docutils import nodes
from docutils.utils.math.latex2mathml import tex2mathml
from sphinx.application import Sphinx

import cylos

project, release = "cylos", cylos.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["*.md", "docs/*.md", "docs/reference/*.rst", "tests/data/README.md"]
exclude_patterns = [".*", "build"]
myst_heading_anchors = 3

default_role = "code"
autodoc_typehints = "none"
autodoc_member_order = "bysource"
napoleon_use_param = napoleon_use_rtype = False
napoleon_custom_sections = [("Methods", "params_style")]

html_theme = "furo"
html_title = "cylos"
html_copy_source = html_show_copyright = False
html_math_renderer = "mathml"

CONTENTS = {
    "Start": ["install", "tutorial"],
    "Guides": [
        *("training_loops", "language_models", "fuse_head", "torch", "jax", "boosting"),
        *("dask", "gpu", "custom", "porting"),
    ],
    "Reference": [
        *("catalogue", "reference/losses", "reference/operators", "reference/integrations"),
        *("api", "losses", "numerics", "performance", "gpu_performance", "../CHANGELOG"),
    ],
    "Development": ["../CONTRIBUTING", "architecture", "reliability", "../tests/data/README"],
}
GREEK = {"alpha", "beta", "gamma", "delta"}


def fill_in(app: Sphinx, name: str, source: list[str]) -> None:
    """Add what would clutter plain Markdown, and list the functions that the package has today."""
    if name == root_doc:
        for caption, pages in CONTENTS.items():
            entries = "\n".join(f"docs/{page}" for page in pages)
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}\n```\n"
    elif name.startswith("docs/reference/"):
        losses = [name for name in cylos.__all__ if hasattr(getattr(cylos, name), "denominator")]
        names = {"losses": losses, "operators": [n for n in cylos.__all__ if n not in losses]}
        source[0] = app.builder.templates.render_string(source[0], names)


def tex_of(formula: str) -> str:
    """Docstrings write formulas in plain text, which `help` can show. A space multiplies."""

    def word(match: re.Match[str]) -> str:
        name = match[1].replace("_", r"\_")
        if name in GREEK or name == "sum":
            return f"{{\\{name}}}"
        return f"{{\\mathrm{{{name}}}}}"

    formula = re.sub(r"(?<=[\w)\]]) (?=[\w(])", "~", " ".join(formula.split()))
    formula = re.sub(r"\b([A-Za-z]\w+)", word, formula).replace("~", r"\,")
    return re.sub(r"\[(\w)\]", r"_{\1}", formula)


def mark_formulas(
    app: Sphinx, kind: str, name: str, it: Any, options: Any, lines: list[str]
) -> None:
    """What double backquotes hold is a formula, unless it has signs that only Python uses."""

    def role(match: re.Match[str]) -> str:
        is_python = re.search(r'[@"&~]|[a-z]\.[a-z]|^\|$', match[1])
        return match[0] if is_python else f":math:`{tex_of(match[1])}`"

    lines[:] = re.sub(r"``([^`]+)``", role, "\n".join(lines)).split("\n")


def write_mathml(writer: Any, node: nodes.math) -> None:
    """Browsers draw MathML themselves, so the site needs no script and no network."""
    writer.body.append(tex2mathml(node.astext()))
    raise nodes.SkipNode


def setup(app: Sphinx) -> None:
    app.connect("source-read", fill_in)
    app.connect("autodoc-process-docstring", mark_formulas)
    app.add_html_math_renderer("mathml", inline_renderers=(write_mathml, None))
