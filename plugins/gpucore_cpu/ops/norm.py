"""RMS and layer normalisation of rows."""

from typing import Any

import numpy as np

from gpucore import Tensor, ops
from gpucore_cpu.native import Pointer, Step, Tile, inline, jit, simd, task
from gpucore_cpu.ops.common import optional, rows_at_once


@ops.norm.implement(backend="cpu", when=lambda call: call.x.dtype == "float32")
def by_rows(x: Tensor, norm: ops.Norm, out: Tensor) -> None:
    x.device.submit(norm_step(x, norm, None, out))


def norm_step(x: Tensor, norm: ops.Norm, residual: Tensor | None, out: Tensor) -> Step:
    tokens, width = x.shape
    arrays = x.view(), optional(residual), out.view()
    return _normalize.bind(tokens, *arrays, width, *norm_arguments(norm), grain=rows_at_once(width))


def norm_arguments(norm: ops.Norm | None) -> tuple[Any, ...]:
    """A task's `weight, bias, centered, epsilon`."""
    norm = norm or ops.Norm(None)
    return optional(norm.weight), optional(norm.bias), norm.centered, float(norm.epsilon)


@task
def _normalize(
    start: int, stop: int, x: Pointer, residual: Pointer, out: Pointer, width: int,
    weight: Pointer, bias: Pointer, centered: int, epsilon: float,
) -> None:  # fmt: skip
    for token in range(start, stop):
        row = token * width
        by = moments(x + row, width, centered, epsilon)
        for at in range(0, width, 16):
            count = width - at
            values = normalized(simd.load(x + row + at, 16, count=count), by, weight + at, count)
            if simd.present(bias):
                values += simd.load(bias + at, 16, count=count)
            if simd.present(residual):
                values += simd.load(residual + row + at, 16, count=count)
            simd.store(out + row + at, values, count=count)


@jit
def moments(x: Pointer, width: int, centered: int, epsilon: float) -> tuple[Any, Any]:
    """What to subtract from a row, and what to multiply it by then."""
    mean = np.float32(0)
    if centered:
        sums = simd.full(0, np.float32, 32)
        for i in range(0, width, 32):
            sums += simd.load(x + i, 32, count=width - i)
        mean = simd.total(sums) / np.float32(width)
    squares = simd.full(0, np.float32, 32)
    for i in range(0, width, 32):
        values = simd.where(simd.within(32, width - i), simd.load(x + i, 32, count=width - i) - mean, 0)
        squares = simd.fma(values, values, squares)
    return mean, np.float32(1) / simd.sqrt(simd.total(squares) / np.float32(width) + epsilon)


@inline
def normalized(values: Tile, by: Any, weight: Pointer, count: int) -> Any:
    """Some columns of a row with the `moments` given. Lanes from `count` on are zero."""
    return (values - by[0]) * by[1] * simd.load(weight, values.lanes, count=count)
