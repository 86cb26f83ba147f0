"""`add`, `multiply`, `cast`, `softmax` and `sum` of large float tensors. Small ones are not worth a wait to compile."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gpucore import DType, Tensor, dtypes, ops
from gpucore_cpu.native import Pointer, Tile, inline, simd, task
from gpucore_cpu.ops.common import ceil_div, optional, rows_at_once
from gpucore_cpu.ops.layouts import widen

_FLOATS = (dtypes.float32, dtypes.float16, dtypes.bfloat16)
_LARGE = 1 << 16
_PIECE = 2048  # elements of a row that a thread takes at a time
_PART = 1 << 16  # and about how many it sums
_AHEAD = 1024  # elements between a load and its prefetch


def _is_large(x: Tensor) -> bool:
    return x.size >= _LARGE and x.dtype in _FLOATS


@inline
def _load(source: Pointer, dtype: DType, count: int) -> Tile:
    simd.prefetch(source + _AHEAD)
    stored = simd.load(source, 16, count=count)
    return stored if dtype is dtypes.float64 else widen(stored, dtype)


@inline
def _store(target: Pointer, values: Tile, dtype: DType, count: int) -> None:
    narrow = {dtypes.float16: simd.to_half, dtypes.bfloat16: simd.to_bfloat}.get(dtype)
    simd.store(target, narrow(values.astype(np.float32)) if narrow else values, count=count)


def _has_long_rows(call: Any) -> bool:
    return _is_large(call.a) and not (isinstance(call.b, Tensor) and call.b.size < 16)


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
    pieces = a.size // width * ceil_div(width, _PIECE)
    a.device.submit(_combine.bind(pieces, *arguments, grain=4 * rows_at_once(min(width, _PIECE))))


@task
def _combine(
    start: int, stop: int, a: Pointer, b: Pointer, number: float, out: Pointer, width: int, dtype: DType, combine: Any
) -> None:
    pieces = (width + _PIECE - 1) // _PIECE
    for piece in range(start, stop):
        row, first = piece // pieces * width, piece % pieces * _PIECE
        for i in range(first, simd.minimum(first + _PIECE, width), 16):
            other = _load(b + i, dtype, width - i) if simd.present(b) else simd.full(number, np.float32, 16)
            _store(out + row + i, _apply(combine, _load(a + row + i, dtype, width - i), other), dtype, width - i)


@inline
def _apply(combine: Callable[[Tile, Tile], Tile], a: Tile, b: Tile) -> Tile:
    return combine(a, b)


@ops.cast.implement(backend="cpu", when=lambda call: _is_large(call.x) and dtypes.dtype_of(call.dtype) in _FLOATS)
def between_floats(x: Tensor, dtype: Any, out: Tensor) -> None:
    x.device.submit(_cast.bind(ceil_div(x.size, 16), x, out, x.size, x.dtype, out.dtype, grain=_PIECE // 4))


@task
def _cast(start: int, stop: int, x: Pointer, out: Pointer, size: int, source: DType, target: DType) -> None:
    for i in range(16 * start, 16 * stop, 16):
        _store(out + i, _load(x + i, source, size - i), target, size - i)


@ops.softmax.implement(backend="cpu", when=lambda call: _is_large(call.x))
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
            _store(out + row * width + i, simd.exp(_load(source + i, dtype, width - i) - top) * scale, dtype, width - i)


@inline
def _logits(source: Pointer, dtype: DType, count: int) -> Tile:
    return simd.where(simd.within(16, count), _load(source, dtype, count), -np.inf)


@ops.sum.implement(backend="cpu", when=lambda call: _is_large(call.x))
def in_parts(x: Tensor, axis: int | None, out: Tensor) -> None:
    """The parts depend on the shape alone, so that the sum is the same on any number of threads."""
    _, length, inner = ops.Axis.of(x, axis)
    each = max(64, _PART // min(inner, _PIECE))
    if length > each:
        partial_sums = x.device.empty(out.size * ceil_div(length, each), dtypes.float64, "partial sums")
        _queue_sums(x, partial_sums, length, each, inner)
        x, length = partial_sums, ceil_div(length, each)
    _queue_sums(x, out, length, length, inner)


def _queue_sums(x: Tensor, sums: Tensor, length: int, each: int, inner: int) -> None:
    """From x [outer, length, inner] to sums [outer, parts, inner], where a part has `each` of the length."""
    items, grain = sums.size // inner * ceil_div(inner, _PIECE), 4 * rows_at_once(each * min(inner, _PIECE))
    x.device.submit(_sum.bind(items, x, sums, length, each, inner, x.dtype, sums.dtype, grain=grain))


@task
def _sum(
    start: int, stop: int, x: Pointer, sums: Pointer, length: int, each: int, inner: int, source: DType, target: DType
) -> None:
    pieces, parts = (inner + _PIECE - 1) // _PIECE, (length + each - 1) // each
    totals = simd.scratch(np.float64, _PIECE)
    for item in range(start, stop):
        part, left = item // pieces, item % pieces * _PIECE
        first, columns = part % parts * each, simd.minimum(inner - left, _PIECE)
        corner, rows = x + (part // parts * length + first) * inner + left, simd.minimum(each, length - first)
        if inner == 1:
            lanes = simd.full(0, np.float64, 16)
            for i in range(0, rows, 16):
                lanes += simd.convert(_load(corner + i, source, rows - i), np.float64)
            totals[0] = simd.total(lanes)
        else:
            for i in range(0, columns, 16):
                simd.store(totals + i, simd.full(0, np.float64, 16))
            for row in range(rows):
                for i in range(0, columns, 16):
                    values = simd.convert(_load(corner + row * inner + i, source, columns - i), np.float64)
                    simd.store(totals + i, simd.load(totals + i, 16) + values)
        for i in range(0, columns, 16):
            _store(sums + part * inner + left + i, simd.load(totals + i, 16, count=columns - i), target, columns - i)
