"""`matmul`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array
from gpucore.core.errors import ShapeMismatch
from gpucore.core.tensor import Tensor
from gpucore.ops.checking import Example
from gpucore.ops.launching import FLOATS, arithmetic_type, portable_kernel, sample, types_fit
from gpucore.ops.op import Op
from gpucore.ops.operands import Spec, expect

_kernel = portable_kernel("matmul.cu")
_TILE = 64


def _definition(a: Array, b: Array, out: Array | None = None) -> Any:
    """a @ b for a [..., k] and b [k, n] of one float type, summed in at least float32."""
    return np.matmul(a, b, out=out, dtype=np.promote_types(a.dtype, np.float32))


def _result(a: Tensor, b: Tensor) -> Spec:
    if not expect("a", a, None, *FLOATS, dtypes.float64).shape:
        raise ShapeMismatch("a needs at least one axis")
    expect("b", b, (a.shape[-1], None), a.dtype)
    return Spec((*a.shape[:-1], b.shape[1]), a.dtype)


def _examples(rng: np.random.Generator) -> Iterator[Example]:
    yield Example(sample(rng, (67, 35)), sample(rng, (35, 129)))
    yield Example(sample(rng, (2, 3, 17), dtypes.float16), sample(rng, (17, 5), dtypes.float16))
    yield Example(sample(rng, (3, 0)), sample(rng, (0, 2)))
    yield Example(sample(rng, (3, 2)), sample(rng, (2, 0)))


matmul = Op("matmul", _definition, _result, examples=_examples)


@matmul.portable(when=types_fit)
def tiled(a: Tensor, b: Tensor, out: Tensor) -> None:
    inner, columns = b.shape
    rows = columns and out.size // columns
    tiles = -(-rows // _TILE) * -(-columns // _TILE)
    _kernel.specialize(T=a.dtype, WIDE=arithmetic_type(a.dtype))(a, b, out, rows, inner, columns, grid=tiles, block=256)
