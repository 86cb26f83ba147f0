"""RMS and layer normalisation of rows."""

from typing import Any, NamedTuple

import numpy as np

from gpucore import Tensor, ops
from gpucore_cpu.native import Pointer, Step, Tile, inline, jit, simd, task
from gpucore_cpu.ops.common import optional, rows_at_once


@ops.norm.implement(backend="cpu", when=lambda call: call.x.dtype == "float32")
def by_rows(x: Tensor, norm: ops.Norm, out: Tensor) -> None:
    x.device.submit(norm_step(x, norm, None, out))


class Scaling(NamedTuple):
    """A Norm, or the lack of one, as tasks take it."""

    weight: Any
    bias: Any
    centered: int
    epsilon: float

    @classmethod
    def of(cls, norm: ops.Norm | None) -> "Scaling":
        norm = norm or ops.Norm(None)
        return cls(optional(norm.weight), optional(norm.bias), norm.centered, float(norm.epsilon))


def norm_step(x: Tensor, norm: ops.Norm, residual: Tensor | None, out: Tensor) -> Step:
    tokens, width = x.shape
    arguments = x, width, Scaling.of(norm), optional(residual), out
    return _normalize.bind(tokens, *arguments, grain=rows_at_once(width))


@task
def _normalize(start: int, stop: int, x: Pointer, width: int, norm: Scaling, residual: Pointer, out: Pointer) -> None:
    for token in range(start, stop):
        row = token * width
        by = moments(x + row, width, norm)
        for at in range(0, width, 16):
            count = width - at
            values = normalized(simd.load(x + row + at, 16, count=count), by, norm, at, count)
            if simd.present(residual):
                values += simd.load(residual + row + at, 16, count=count)
            simd.store(out + row + at, values, count=count)


@jit
def moments(x: Pointer, width: int, norm: Scaling) -> tuple[Any, Any]:
    """What to subtract from a row, and what to multiply it by then."""
    mean = np.float32(0)
    if norm.centered:
        sums = simd.full(0, np.float32, 32)
        for i in range(0, width, 32):
            sums += simd.load(x + i, 32, count=width - i)
        mean = simd.total(sums) / np.float32(width)
    squares = simd.full(0, np.float32, 32)
    for i in range(0, width, 32):
        values = simd.where(simd.within(32, width - i), simd.load(x + i, 32, count=width - i) - mean, 0)
        squares = simd.fma(values, values, squares)
    return mean, np.float32(1) / simd.sqrt(simd.total(squares) / np.float32(width) + norm.epsilon)


@jit
def normalized(values: Tile, by: Any, norm: Scaling, at: int, count: int) -> Any:
    """The columns from `at` of a row with the `moments` given. Lanes from `count` on are zero."""
    values = (values - by[0]) * by[1] * _load_like(values, norm.weight + at, count)
    return values + _load_like(values, norm.bias + at, count) if simd.present(norm.bias) else values


@inline
def _load_like(tile: Tile, source: Pointer, count: int) -> Tile:
    return simd.load(source, tile.lanes, count=count)
