"""Finds backends as plugins, probes them, and picks a device."""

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
    "is_available",
    "pick",
    "refresh",
    "register",
    "register_ops",
    "resolve",
    "unregister",
]
