"""Matrix products through cuBLAS, in a form that graphs can record."""

import math
import threading
from functools import cache
from typing import Any

import numpy as np
from nvmath import CudaDataType
from nvmath.bindings import cublas

from gpucore import Device, Tensor, ops

_TYPES = {
    "float16": CudaDataType.CUDA_R_16F,
    "bfloat16": CudaDataType.CUDA_R_16BF,
    "float32": CudaDataType.CUDA_R_32F,
    "float64": CudaDataType.CUDA_R_64F,
}
_MIN_WORKSPACE, _MAX_WORKSPACE = 1 << 20, 32 << 20
_FULL_PRECISION_SUMS = 16  # CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION


@cache
def _handle(device: Device) -> tuple[Any, threading.Lock]:
    handle = device.call(cublas.create)
    cublas.set_math_mode(handle, _FULL_PRECISION_SUMS)
    return handle, threading.Lock()


def gemm(a: Tensor, b: Tensor, out: Tensor, *, transpose_b: bool = False, alpha: float = 1, beta: float = 0) -> None:
    """out = alpha * a @ b + beta * out, summed in float32 (float64 for float64). `out` may be float32 for any input."""
    device, (rows, inner), columns = a.device, a.shape, out.shape[1]
    handle, lock = _handle(device)
    wide = a.dtype == "float64"
    scalars = np.array([alpha, beta], np.float64 if wide else np.float32)
    # Ours, so that it counts against the budget, belongs to a graph, and is never shared between streams.
    size = min(_MAX_WORKSPACE, max(_MIN_WORKSPACE, 32 * out.size))
    workspace = device.allocate(size, "cuBLAS workspace")
    # cuBLAS is column-major, so it is asked for the transposed product.
    problem = (
        *(int(transpose_b), 0, columns, rows, inner, scalars.ctypes.data),
        *(b.address, _TYPES[b.dtype.name], b.shape[1], a.address, _TYPES[a.dtype.name], inner),
        *(scalars[1:].ctypes.data, out.address, _TYPES[out.dtype.name], columns),
        *(cublas.ComputeType.COMPUTE_64F if wide else cublas.ComputeType.COMPUTE_32F, cublas.GemmAlgo.DEFAULT),
    )

    def step(scratch: int = workspace.handle, _alive: object = scalars) -> None:
        with lock:
            cublas.set_stream(handle, device.queue.ptr)
            cublas.set_workspace(handle, scratch, size)
            cublas.gemm_ex(handle, *problem)

    device.submit(step, a, b, out, workspace)


def _serves(call: ops.Call) -> bool:
    sizes = math.prod(call.a.shape[:-1]), *call.b.shape  # cuBLAS takes each as an int
    return all(0 < size < 2**31 for size in sizes) and (call.a.dtype != "bfloat16" or call.device.supports("bf16"))


@ops.matmul.implement(backend="cuda", when=_serves)
def matmul(a: Tensor, b: Tensor, out: Tensor) -> None:
    gemm(a.reshape(-1, a.shape[-1]), b, out.reshape(-1, b.shape[1]))
