"""The API reference is made from docstrings, so every public name has one."""

import functools
import importlib
import inspect
import re
from pathlib import Path

import pytest

from gpucore import FeatureNotSupported, ops

REFERENCE = "".join(page.read_text("utf-8") for page in (Path(__file__).parents[1] / "docs/reference").glob("*.*"))
MODULES = sorted(set(re.findall(r"automodule:: (gpucore[.\w]*)", REFERENCE)))
METHODS = (property, classmethod, staticmethod, functools.cached_property)


def undocumented_members(cls):
    for base in (base for base in cls.__mro__ if base.__module__.startswith("gpucore")):
        for name, member in vars(base).items():
            is_method = inspect.isfunction(member) or isinstance(member, METHODS)
            if is_method and not name.startswith("_") and not inspect.getdoc(getattr(base, name)):
                yield f"{base.__name__}.{name}"


def public_names(module):
    """A module with no `__all__` offers the classes and functions that it defines."""
    own = (name for name, value in vars(module).items() if inspect.isclass(value) or inspect.isfunction(value))
    defined = [name for name in own if getattr(module, name).__module__ == module.__name__ and name[0] != "_"]
    return getattr(module, "__all__", defined)


def undocumented(module):
    for name in public_names(module):
        value = getattr(module, name)
        if inspect.isclass(value) and value.__module__.startswith("gpucore"):
            yield from undocumented_members(value)
        elif not (inspect.isfunction(value) or inspect.ismodule(value) or isinstance(value, ops.Op)):
            # A constant or a type alias cannot have a docstring, so its module's describes it.
            if f"`{name}`" not in module.__doc__:
                yield name
            continue
        if not value.__doc__:
            yield name


@pytest.mark.parametrize("name", MODULES)
def test_every_public_name_method_and_property_has_a_docstring(name):
    try:
        module = importlib.import_module(name)
    except FeatureNotSupported as error:
        pytest.skip(error.message)
    assert sorted(set(undocumented(module))) == []
