"""The hooks that a plugin may implement."""

from typing import Any

import pluggy

from gpucore.registry.contract import Backend

PROJECT = "gpucore"
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec(firstresult=True)
def gpucore_backend() -> Backend | None:
    """The plugin's backend. Cheap: it imports no driver."""


@hookspec
def gpucore_register_ops(ops: Any) -> None:
    """Add ops or tuned implementations, for any backend, to the op table."""
