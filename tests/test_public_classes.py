"""An assignment works or raises, on every class that the package exports or that those hand out."""

import functools
import importlib
import inspect
import pkgutil
import re

import attrs

import gpucore
from gpucore import plugin
from gpucore.core.driver import Driver
from gpucore.core.sealed import Fixed, Sealed

# Backends subclass or fill in these as they please. A device has its own rule, and its own tests.
FOR_BACKENDS = plugin.Backend, plugin.Toolchain, plugin.Launcher, plugin.Lease, Driver, plugin.Emitter


def is_ours(value):
    return inspect.isclass(value) and value.__module__.startswith("gpucore.")


def modules():
    """All but the command line, the conformance suite and those whose extra is not installed."""
    yield gpucore
    for found in pkgutil.walk_packages(gpucore.__path__, "gpucore."):
        if not found.name.startswith(("gpucore.__main__", "gpucore.cli", "gpucore.testing")):
            try:
                yield importlib.import_module(found.name)
            except (ModuleNotFoundError, gpucore.FeatureNotSupported):
                continue


def handed_out(cls):
    """The names in the types of its public methods' results and of its fields."""
    for name, member in inspect.getmembers(cls):
        function = getattr(member, "fget", None) or getattr(member, "func", member)
        if not name.startswith("_") and inspect.isroutine(function):
            yield from re.findall(r"\w+", str(getattr(function, "__annotations__", {}).get("return")))
    for field in attrs.fields(cls) if attrs.has(cls) else ():
        if not field.name.startswith("_"):
            yield from re.findall(r"\w+", str(field.type))


def public_classes():
    loaded = list(modules())
    defined = {value for module in loaded for value in vars(module).values() if is_ours(value)}
    public = [module for module in loaded if module.__name__.count(".") < 2]
    exported = (getattr(module, name) for module in public for name in getattr(module, "__all__", ()))
    waiting, found = [*filter(is_ours, exported)], set()
    while waiting:
        if (cls := waiting.pop()) not in found:
            found.add(cls)
            # Several packages have a class of the same name, so those nearest to this one count.
            for name in set(handed_out(cls)):
                namesakes = [each for each in defined if each.__name__ == name]
                near = [each for each in namesakes if each.__module__.split(".")[1] == cls.__module__.split(".")[1]]
                waiting += near or namesakes
    return found


def refuses_idle_assignments(cls):
    if issubclass(cls, Sealed | Fixed):
        return True
    if attrs.has(cls):
        try:
            object.__new__(cls).anything = 1
        except AttributeError as error:
            return isinstance(error, attrs.exceptions.FrozenInstanceError)
        return False
    slots = (name for base in cls.__mro__ for name in getattr(base, "__slots__", ()))
    return not cls.__dictoffset__ and all(name.startswith("_") for name in slots)


def test_no_public_class_takes_an_assignment_and_ignores_it():
    classes = public_classes()
    assert {"Tensor", "Timer", "Memory", "Record", "Op", "Index"} <= {cls.__name__ for cls in classes}
    judged = [cls for cls in classes if not issubclass(cls, (BaseException, functools.cached_property, *FOR_BACKENDS))]
    assert sorted(f"{cls.__module__}.{cls.__name__}" for cls in judged if not refuses_idle_assignments(cls)) == []
