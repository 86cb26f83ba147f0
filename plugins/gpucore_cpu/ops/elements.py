"""Reading and writing the elements of large tensors, 16 at a time."""

import numpy as np

from gpucore import DType, Tensor, dtypes
from gpucore_cpu.native import Pointer, Tile, inline, simd
from gpucore_cpu.ops.layouts import widen

FLOATS = (dtypes.float32, dtypes.float16, dtypes.bfloat16)  # those that pass as float32
LARGE = 1 << 16  # elements; fewer are not worth a wait to compile
PIECE = 2048  # elements of a row that a thread takes at a time
_AHEAD = 1024  # elements between a load and its prefetch


def is_large_float(x: Tensor) -> bool:
    return x.size >= LARGE and x.dtype in FLOATS


@inline
def load(source: Pointer, dtype: DType, count: int) -> Tile:
    simd.prefetch(source + _AHEAD)
    stored = simd.load(source, 16, count=count)
    return widen(stored, dtype) if dtype in FLOATS else stored


@inline
def store(target: Pointer, values: Tile, dtype: DType, count: int) -> None:
    narrow = {dtypes.float16: simd.to_half, dtypes.bfloat16: simd.to_bfloat}.get(dtype)
    simd.store(target, narrow(values.astype(np.float32)) if narrow else values, count=count)
