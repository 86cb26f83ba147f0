"""Finds backends as plugins, probes them, and picks a device."""

from typing import TYPE_CHECKING, Any

from gpucore.core.locking import postponing_forks
from gpucore.registry.contract import API_VERSION, Backend, Unavailable
from gpucore.registry.picking import (
    backend,
    current,
    devices,
    explain,
    is_available,
    pick,
    refresh,
    register,
    resolve,
    unregister,
)
from gpucore.registry.plugins import register_ops
from gpucore.registry.verdict import Explanation, FallbackWarning, Verdict

if TYPE_CHECKING:
    from gpucore.registry.hooks import hookimpl

__all__ = [
    "API_VERSION",
    "Backend",
    "Explanation",
    "FallbackWarning",
    "Unavailable",
    "Verdict",
    "backend",
    "current",
    "devices",
    "explain",
    "hookimpl",
    "is_available",
    "pick",
    "refresh",
    "register",
    "register_ops",
    "resolve",
    "unregister",
]


def __getattr__(name: str) -> Any:
    if name != "hookimpl":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with postponing_forks():
        from gpucore.registry.hooks import hookimpl  # only plugins need it, and pluggy is slow to import

    return hookimpl
