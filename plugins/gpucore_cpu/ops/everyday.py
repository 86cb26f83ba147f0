"""`add`, `multiply`, `cast` and `softmax` of large float tensors."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gpucore import DType, Tensor, dtypes, ops
from gpucore_cpu.native import Pointer, Tile, inline, simd, task
from gpucore_cpu.ops.common import ceil_div, optional, rows_at_once
from gpucore_cpu.ops.elements import FLOATS, PIECE, is_large_float, load, store


def _has_long_rows(call: Any) -> bool:
    return is_large_float(call.a) and not (isinstance(call.b, Tensor) and call.b.size < 16)


@ops.add.implement(backend="cpu", when=_has_long_rows)
def add_pieces(a: Tensor, b: Any, out: Tensor) -> None:
    _queue_pieces(operator.add, a, b, out)


@ops.multiply.implement(backend="cpu", when=_has_long_rows)
def multiply_pieces(a: Tensor, b: Any, out: Tensor) -> None:
    _queue_pieces(operator.mul, a, b, out)


def _queue_pieces(combine: Callable[[Tile, Tile], Tile], a: Tensor, b: Any, out: Tensor) -> None:
    other, number, width = (b, 0.0, b.size) if isinstance(b, Tensor) else (None, b, a.size)
    with np.errstate(over="ignore"):
        arguments = a, optional(other, a.dtype.storage.type), np.float32(number), out, width, a.dtype, combine
    pieces = a.size // width * ceil_div(width, PIECE)
    a.device.submit(_combine.bind(pieces, *arguments, grain=4 * rows_at_once(min(width, PIECE))))


@task
def _combine(
    start: int, stop: int, a: Pointer, b: Pointer, number: float, out: Pointer, width: int, dtype: DType, combine: Any
) -> None:
    pieces = (width + PIECE - 1) // PIECE
    for piece in range(start, stop):
        row, first = piece // pieces * width, piece % pieces * PIECE
        for i in range(first, simd.minimum(first + PIECE, width), 16):
            other = load(b + i, dtype, width - i) if simd.present(b) else simd.full(number, np.float32, 16)
            store(out + row + i, _apply(combine, load(a + row + i, dtype, width - i), other), dtype, width - i)


@inline
def _apply(combine: Callable[[Tile, Tile], Tile], a: Tile, b: Tile) -> Tile:
    return combine(a, b)


@ops.cast.implement(backend="cpu", when=lambda call: is_large_float(call.x) and dtypes.dtype_of(call.dtype) in FLOATS)
def between_floats(x: Tensor, dtype: Any, out: Tensor) -> None:
    x.device.submit(_cast.bind(ceil_div(x.size, 16), x, out, x.size, x.dtype, out.dtype, grain=PIECE // 4))


@task
def _cast(start: int, stop: int, x: Pointer, out: Pointer, size: int, source: DType, target: DType) -> None:
    for i in range(16 * start, 16 * stop, 16):
        store(out + i, load(x + i, source, size - i), target, size - i)


@ops.softmax.implement(backend="cpu", when=lambda call: is_large_float(call.x))
def by_rows(x: Tensor, out: Tensor) -> None:
    width = x.shape[-1]
    x.device.submit(_softmax.bind(x.size // width, x, out, width, x.dtype, grain=rows_at_once(width)))


@task
def _softmax(start: int, stop: int, x: Pointer, out: Pointer, width: int, dtype: DType) -> None:
    for row in range(start, stop):
        source, tops, sums = x + row * width, simd.full(-np.inf, np.float32, 16), simd.full(0, np.float64, 16)
        for i in range(0, width, 16):
            tops = simd.maximum(_logits(source + i, dtype, width - i), tops)
        top = simd.largest(tops)
        for i in range(0, width, 16):
            sums += simd.convert(simd.exp(_logits(source + i, dtype, width - i) - top), np.float64)
        scale = np.float32(1 / simd.total(sums))
        for i in range(0, width, 16):
            store(out + row * width + i, simd.exp(load(source + i, dtype, width - i) - top) * scale, dtype, width - i)


@inline
def _logits(source: Pointer, dtype: DType, count: int) -> Tile:
    return simd.where(simd.within(16, count), load(source, dtype, count), -np.inf)
