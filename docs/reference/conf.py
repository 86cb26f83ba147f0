"""Sphinx's settings for the API reference, which `make docs` builds from the docstrings."""

import inspect

import gpucore
from gpucore import ops

project, version = "gpucore", gpucore.__version__
extensions = ["sphinx.ext.autodoc", "sphinx.ext.viewcode"]
default_role = "code"  # docstrings put code in single backticks
add_module_names = False  # the headings give the public ones
html_show_copyright = False
toc_object_entries_show_parents = "hide"
autodoc_member_order = "groupwise"
autodoc_default_options = {
    "members": True,
    "undoc-members": True,  # the fields of records
    "inherited-members": "BaseException, tuple, str, Mapping",  # from our own bases, but not from these
}

# An op is an object, which autodoc would show without its parameters, so each is named to it as a function.
OPS = {name: op for name in ops.__all__ if isinstance(op := getattr(ops, name), ops.Op)}


def call_of(name):
    """Without the definition's types, which are arrays where the op takes tensors."""
    parameters = inspect.signature(OPS[name]).parameters.values()
    return f"{name}{inspect.Signature([each.replace(annotation=each.empty) for each in parameters])}"


def add_ops(app, page, source):
    if page == "ops":
        source[0] += f".. automodule:: gpucore.ops\n   :exclude-members: {', '.join(OPS)}\n\n"
        source[0] += "".join(f".. autofunction:: {call_of(name)}\n" for name in OPS)


def setup(app):
    app.connect("source-read", add_ops)
