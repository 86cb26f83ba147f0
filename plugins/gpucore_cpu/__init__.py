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
    ops.provide("gpucore_cpu.ops.everyday", "cpu", "add", "multiply", "cast", "softmax")
    ops.provide("gpucore_cpu.ops.sums", "cpu", "sum", "cumsum")
    ops.provide("gpucore_cpu.ops.extremes", "cpu", "min", "max", "argmin", "argmax")
    ops.provide("gpucore_cpu.ops.sort", "cpu", "sort", "argsort")
    ops.provide("gpucore_cpu.ops.encoder", "cpu", "embedding_sum", "pool")
    ops.provide("gpucore_cpu.ops.encoder_attention", "cpu", "encoder_attention")
    ops.provide("gpucore_cpu.ops.search_scores", "cpu", "admit_rows", "similarity")
    ops.provide("gpucore_cpu.ops.search_filter", "cpu", "match_rows")
    ops.provide("gpucore_cpu.ops.search_sketch", "cpu", "sketch_rows", "scan_sketch")
    ops.provide("gpucore_cpu.ops.search_ranking", "cpu", "topk", "rescore")
    ops.provide("gpucore_cpu.ops.packing", "cpu", "unpacking")
    ops.provide("gpucore_cpu.ops.expert_stacks", "cpu", "prefetch_experts")
    for name in ("attention", "delta_net", "linear", "lookup", "mix_experts", "norm", "prepare", "route", "sample"):
        ops.provide(f"gpucore_cpu.ops.{name}", "cpu", name)
