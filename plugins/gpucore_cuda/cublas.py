"""Matrix products through cuBLAS, in a form that graphs can record."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from nvmath import CudaDataType
from nvmath.bindings import cublas

from gpucore import Device, Tensor, ops
from gpucore.plugin import awaited_by_forks

_TYPES = {
    "float16": CudaDataType.CUDA_R_16F,
    "bfloat16": CudaDataType.CUDA_R_16BF,
    "float32": CudaDataType.CUDA_R_32F,
    "float64": CudaDataType.CUDA_R_64F,
}
_ONE_AND_ZERO = np.array([[1], [0]], np.float32), np.array([[1], [0]], np.float64)
_MIN_WORKSPACE, _MAX_WORKSPACE = 1 << 20, 32 << 20
_FULL_PRECISION_SUMS = 16  # CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION
_setting_up = awaited_by_forks()  # a handle holds the stream and workspace of one call at a time


@cache
def _handle(device: Device) -> Any:
    handle = device.call(cublas.create)
    cublas.set_math_mode(handle, _FULL_PRECISION_SUMS)
    return handle


def plan_gemm(a: Tensor, b: Tensor, transpose_b: bool = False) -> Callable[[Tensor, Tensor, Tensor], None]:
    """What queues out = a @ b for tensors like these, summed in float32 (float64 for float64)."""
    device, inner, columns = a.device, a.shape[-1], b.shape[not transpose_b]
    rows, pitch, kind, wide = math.prod(a.shape[:-1]), b.shape[1], _TYPES[a.dtype.name], a.dtype == "float64"
    handle = _handle(device)
    one, zero = (scalar.ctypes.data for scalar in _ONE_AND_ZERO[wide])
    method = cublas.ComputeType.COMPUTE_64F if wide else cublas.ComputeType.COMPUTE_32F, cublas.GemmAlgo.DEFAULT
    size = min(_MAX_WORKSPACE, max(_MIN_WORKSPACE, 32 * rows * columns))

    def cublas_gemm(a: int, b: int, out: int, workspace: int) -> None:
        # cuBLAS is column-major, so it is asked for the transposed product.
        factors = b, kind, pitch, a, kind, inner
        with _setting_up:
            cublas.set_stream(handle, device.queue.ptr)
            cublas.set_workspace(handle, workspace, size)
            cublas.gemm_ex(
                handle, int(transpose_b), 0, columns, rows, inner, one, *factors, zero, out, kind, columns, *method
            )

    def run(a: Tensor, b: Tensor, out: Tensor) -> None:
        # Ours, so that it counts against the budget, belongs to a graph, and is never shared between streams.
        workspace = device.allocate(size, "cuBLAS workspace")
        device.submit(partial(cublas_gemm, a.address, b.address, out.address, workspace.handle), a, b, out, workspace)

    return run


def _serves(call: ops.Call) -> bool:
    sizes = math.prod(call.a.shape[:-1]), *call.b.shape  # cuBLAS takes each as an int
    return all(0 < size < 2**31 for size in sizes) and (call.a.dtype != "bfloat16" or call.device.supports("bf16"))


@ops.matmul.implement(backend="cuda", when=_serves, planned=True)
def matmul(call: ops.Call) -> Callable[..., None]:
    return plan_gemm(call.a, call.b)
