"""The CPU backend: NumPy and Numba."""

from typing import Any

from gpucore.plugin import Backend, hookimpl
from gpucore_cpu.backend import CpuBackend


@hookimpl
def gpucore_backend() -> Backend:
    return CpuBackend()


@hookimpl
def gpucore_register_ops(ops: Any) -> None:
    """Add this backend's tuned implementations. Runs on every machine, so it imports nothing heavy."""
    ops.provide("gpucore_cpu.ops.linear", "cpu", "prepare", "linear", "norm")
    ops.provide("gpucore_cpu.ops.encoder", "cpu", "embedding_sum", "encoder_attention", "pool")
    for name in ("attention", "lookup", "sample"):
        ops.provide(f"gpucore_cpu.ops.{name}", "cpu", name)
