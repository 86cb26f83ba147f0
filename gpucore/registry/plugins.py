"""Loads plugins, each on its own and under a guard, so that a broken one costs only itself."""

import re
import warnings
from collections.abc import Callable
from typing import Any

import attrs

from gpucore.core.errors import Error, PluginError
from gpucore.core.locking import awaited_by_forks
from gpucore.registry.contract import API_VERSION, Backend

NAME = re.compile(r"(?!auto$)[a-z]([a-z0-9_-]*[a-z0-9])?")
FAILURES = (Exception, SystemExit)  # a plugin that calls sys.exit must not end the program


@attrs.define(eq=False)
class Plugin:
    name: str  # its backend's, or its entry point's where it has none
    source: object = None
    hooks: Any = None
    backend: Backend | None = None
    problem: str = ""  # why it could not be loaded
    fix: str = ""
    ops_registered: bool = False


_lock = awaited_by_forks()
_plugins: list[Plugin] = []
_discovered = False


def plugins() -> list[Plugin]:
    """Every plugin, broken ones too."""
    global _discovered
    with _lock:
        if not _discovered:
            _discovered = True  # a plugin may call back while it is imported
            try:
                _discover()
            except BaseException:
                _discovered = False
                _plugins.clear()
                raise
        return list(_plugins)


def add(source: object) -> None:
    with _lock:
        if all(plugin.source is not source for plugin in plugins()):
            plugin = _load(getattr(source, "__name__", type(source).__name__), lambda: source)
            if plugin.problem:
                raise PluginError(plugin.problem)
            _plugins.append(plugin)


def remove(source: object) -> list[Plugin]:
    with _lock:
        removed = [plugin for plugin in plugins() if plugin.source is source]
        _plugins[:] = [plugin for plugin in _plugins if plugin.source is not source]
        return removed


def register_ops(table: object) -> None:
    """Offer the op table to each plugin that has not had it yet."""
    with _lock:
        for plugin in plugins():
            if plugin.problem or plugin.ops_registered:
                continue
            plugin.ops_registered = True
            try:
                plugin.hooks.gpucore_register_ops(ops=table)
            except FAILURES as error:
                problem = PluginError(f"plugin {plugin.name!r} failed in gpucore_register_ops: {describe(error)}")
                warnings.warn(str(problem), RuntimeWarning, stacklevel=2)
            except BaseException:
                plugin.ops_registered = False
                raise


def describe(error: BaseException) -> str:
    return error.message if isinstance(error, Error) else f"{type(error).__name__}: {error}"


def _discover() -> None:
    from gpucore.registry.installed import offers  # importlib.metadata is slow to import

    for package, name, points, stale in offers():
        failures = []
        for point in dict.fromkeys(points):
            plugin = _load(name.lower(), point.load)
            if not plugin.problem:
                _plugins.append(plugin)
                break
            failures.append(plugin)
        else:
            failures[0].fix = f"upgrade {package}, or remove it: pip uninstall {package}"
            if not stale:
                _plugins.append(failures[0])


def _load(name: str, load: Callable[[], object]) -> Plugin:
    import pluggy

    from gpucore.registry import hooks

    step = "on import"
    try:
        source = load()
        step = "validation"
        manager = pluggy.PluginManager(hooks.PROJECT)
        manager.add_hookspecs(hooks)
        manager.register(source, name)
        manager.check_pending()
        if not manager.get_hookcallers(source):
            raise PluginError("it implements no hook; mark gpucore_backend with @hookimpl")
        step = "in gpucore_backend"
        backend = manager.hook.gpucore_backend()
        step = "validation"
        if manager.hook.gpucore_backend.get_hookimpls():
            _validate(backend)
    except FAILURES as error:
        return Plugin(name, problem=f"plugin {name!r} failed {step}: {describe(error)}")
    return Plugin(backend.name if backend else name, source, manager.hook, backend)


def _validate(backend: object) -> None:
    if not isinstance(backend, Backend):
        raise PluginError(f"gpucore_backend returned {backend!r}, not an instance of Backend")
    if (version := getattr(backend, "api_version", None)) != API_VERSION:
        raise PluginError(f"it targets interface version {version}, and this gpucore has version {API_VERSION}")
    if not NAME.fullmatch(backend.name):
        raise PluginError(f"{backend.name!r} is no backend name; use lower-case letters, digits, '_' and '-'")
    if not isinstance(backend.priority, int):
        raise PluginError(f"its priority is {backend.priority!r}, not a whole number")
    if any(plugin.backend and plugin.name == backend.name for plugin in _plugins):
        raise PluginError(f"another plugin already has the backend name {backend.name!r}")
