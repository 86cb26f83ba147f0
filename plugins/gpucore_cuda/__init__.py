"""The CUDA backend, on CuPy."""

from typing import Any

from gpucore.plugin import Backend, hookimpl
from gpucore_cuda.backend import CudaBackend


@hookimpl
def gpucore_backend() -> Backend:
    return CudaBackend()


@hookimpl
def gpucore_register_ops(ops: Any) -> None:
    """Add this backend's tuned implementations. Runs on every machine, so it imports nothing heavy."""
    ops.provide("gpucore_cuda.cublas", "cuda", "matmul")
    ops.provide("gpucore_cuda.cumsum", "cuda", "cumsum")
    ops.provide("gpucore_cuda.search", "cuda", "scan_sketch")
    ops.provide("gpucore_cuda.encoder.linear", "cuda", "prepare", "linear", "norm")
    ops.provide("gpucore_cuda.encoder.attention", "cuda", "encoder_attention")
    ops.provide("gpucore_cuda.llm.layout", "cuda", "prepare", "lookup")
    ops.provide("gpucore_cuda.llm.linear", "cuda", "linear")
    ops.provide("gpucore_cuda.llm.linear_pair", "cuda", "linear_pair")
    ops.provide("gpucore_cuda.llm.route", "cuda", "route")
    ops.provide("gpucore_cuda.llm.mix_experts", "cuda", "mix_experts")
    ops.provide("gpucore_cuda.llm.moe", "cuda", "moe")
    ops.provide("gpucore_cuda.llm.attention", "cuda", "attention")
    ops.provide("gpucore_cuda.llm.delta_net", "cuda", "delta_net")
    ops.provide("gpucore_cuda.llm.short_conv", "cuda", "short_conv")
    ops.provide("gpucore_cuda.llm.sampling", "cuda", "sample", "sample_steered")
