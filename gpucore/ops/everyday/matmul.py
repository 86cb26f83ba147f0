"""`matmul`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array
from gpucore.core.errors import ShapeMismatch
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.checking import Example
from gpucore.ops.dispatch.launching import (
    FLOATS,
    FORMATS,
    arithmetic_type,
    by_rows,
    fitted,
    is_gpu,
    portable_kernel,
    sample,
    types_fit,
)
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import Spec, expect

_tiles, _strips, _narrow = (portable_kernel(f"everyday/matmul{kind}.cu") for kind in ("", "_strips", "_narrow"))
_TILE, _STRIP = 64, (8, 16)  # as in the kernels


def _definition(a: Array, b: Array, out: Array | None = None) -> Any:
    """a @ b for a [..., k] and b [k, n] of one float type, summed in at least float32."""
    return np.matmul(a, b, out=out, dtype=np.promote_types(a.dtype, np.float32))


def _result(a: Tensor, b: Tensor) -> Spec:
    if not expect("a", a, None, *FLOATS, dtypes.float64).shape:
        raise ShapeMismatch("a needs at least one axis")
    expect("b", b, (a.shape[-1], None), a.dtype)
    return Spec((*a.shape[:-1], b.shape[1]), a.dtype)


def _examples(rng: "np.random.Generator") -> Iterator[Example]:
    yield Example(sample(rng, (67, 35)), sample(rng, (35, 129)))
    yield Example(sample(rng, (2, 3, 17), dtypes.float16), sample(rng, (17, 5), dtypes.float16))
    yield Example(sample(rng, (5, 131)), sample(rng, (131, 3)))
    yield Example(sample(rng, (3, 0)), sample(rng, (0, 2)))
    yield Example(sample(rng, (3, 2)), sample(rng, (2, 0)))


matmul = Op("matmul", _definition, _result, examples=_examples)


@matmul.portable(when=types_fit)
def tiled(a: Tensor, b: Tensor, out: Tensor) -> None:
    inner, columns = b.shape
    rows = columns and out.size // columns
    (kernel,), block = fitted(a.device, _tiles.specialize(T=a.dtype, WIDE=arithmetic_type(a.dtype)))
    tiles = -(-rows // (block // 4)) * -(-columns // _TILE)
    kernel(a, b, out, rows, inner, columns, grid=tiles, block=block)


@matmul.portable(when=lambda call: call.a.dtype in FLOATS and not is_gpu(call.device))
def in_strips(a: Tensor, b: Tensor, out: Tensor) -> None:
    inner, columns = b.shape
    rows = columns and out.size // columns
    threads = -(-rows // _STRIP[0]) * -(-columns // _STRIP[1])
    _strips.specialize(T=a.dtype, FORMAT=FORMATS[a.dtype])(a, b, out, rows, inner, columns, threads=threads, block=16)


@matmul.portable(when=lambda call: call.a.dtype in FLOATS and 0 < call.b.shape[1] <= 4)
def narrow(a: Tensor, b: Tensor, out: Tensor) -> None:
    by_rows(_narrow, a.device, out.size, len(b), T=a.dtype)(a, b, out, out.size, *b.shape)
