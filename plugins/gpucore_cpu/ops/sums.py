"""`sum` and `cumsum` of large tensors, added in 64 bits."""

from typing import Any

from gpucore import DType, Tensor, dtypes, ops
from gpucore_cpu.native import Pointer, Tile, inline, simd, task
from gpucore_cpu.ops.common import ceil_div, optional, rows_at_once
from gpucore_cpu.ops.elements import LARGE, PIECE, is_large_float, load, store

_PART = 1 << 16  # about how many elements a thread sums at a time
_ENOUGH_ITEMS = 64  # with so many to share, running sums need not cut their axis, which takes a second reading


def _part_length(inner: int) -> int:
    return max(64, _PART // min(inner, PIECE))


def _wide(dtype: DType) -> DType:
    return dtypes.float64 if dtype.floating else dtypes.int64


@inline
def _load_wide(source: Pointer, dtype: DType, count: int) -> Tile:
    return load(source, dtype, count).astype(_wide(dtype).storage)


@inline
def _nothing(dtype: DType, zero: float = 0) -> Tile:
    return simd.full(zero, _wide(dtype).storage, 16)


@inline
def _new_totals(dtype: DType) -> Pointer:
    return simd.scratch(_wide(dtype).storage, PIECE)


@ops.sum.implement(backend="cpu", when=lambda call: is_large_float(call.x))
def in_parts(x: Tensor, axis: int | None, out: Tensor) -> None:
    """The parts depend on the shape alone, so that the sum is the same on any number of threads."""
    _, length, inner = ops.Axis.of(x, axis)
    each = _part_length(inner)
    if length > each:
        partial_sums = x.device.empty(out.size * ceil_div(length, each), dtypes.float64, "partial sums")
        _queue_sums(x, partial_sums, length, each, inner)
        x, length = partial_sums, ceil_div(length, each)
    _queue_sums(x, out, length, length, inner)


def _queue_sums(x: Tensor, sums: Tensor, length: int, each: int, inner: int) -> None:
    """From x [outer, length, inner] to sums [outer, parts, inner], where a part has `each` of the length."""
    items, grain = sums.size // inner * ceil_div(inner, PIECE), 4 * rows_at_once(each * min(inner, PIECE))
    x.device.submit(_sum.bind(items, x, sums, length, each, inner, x.dtype, sums.dtype, grain=grain))


@task
def _sum(
    start: int, stop: int, x: Pointer, sums: Pointer, length: int, each: int, inner: int, source: DType, target: DType
) -> None:
    pieces, parts = (inner + PIECE - 1) // PIECE, (length + each - 1) // each
    totals = _new_totals(source)
    for item in range(start, stop):
        part, left = item // pieces, item % pieces * PIECE
        first, columns = part % parts * each, simd.minimum(inner - left, PIECE)
        corner, rows = x + (part // parts * length + first) * inner + left, simd.minimum(each, length - first)
        if inner == 1:
            lanes = _nothing(source)
            for i in range(0, rows, 16):
                lanes += _load_wide(corner + i, source, rows - i)
            totals[0] = simd.total(lanes)
        else:
            for i in range(0, columns, 16):
                simd.store(totals + i, _nothing(source))
            for row in range(rows):
                for i in range(0, columns, 16):
                    values = _load_wide(corner + row * inner + i, source, columns - i)
                    simd.store(totals + i, simd.load(totals + i, 16) + values)
        for i in range(0, columns, 16):
            store(sums + part * inner + left + i, simd.load(totals + i, 16, count=columns - i), target, columns - i)


@ops.cumsum.implement(backend="cpu", when=lambda call: call.x.size >= LARGE)
def running_in_parts(x: Tensor, axis: int | None, out: Tensor) -> None:
    outer, length, inner = ops.Axis.of(x, axis)
    x, wide = x.reinterpret(dtypes.uint8) if x.dtype is dtypes.bool_ else x, _wide(x.dtype)
    each = length if outer * ceil_div(inner, PIECE) >= _ENOUGH_ITEMS else min(length, _part_length(inner))
    parts, carries = ceil_div(length, each), None
    if parts > 1:
        carries = x.device.empty((outer, parts, inner), wide, "partial sums")
        _queue_sums(x, carries, length, each, inner)
        ops.cumsum(carries, 1, out=carries)
    arguments = x, optional(carries, wide.storage.type), out, length, each, inner, x.dtype, out.dtype
    grain = 4 * rows_at_once(each * min(inner, PIECE))
    x.device.submit(_cumsum.bind(outer * parts * ceil_div(inner, PIECE), *arguments, grain=grain))


@task
def _cumsum(
    start: int, stop: int, x: Pointer, carries: Pointer, out: Pointer, length: int, each: int, inner: int,
    source: DType, target: DType,
) -> None:  # fmt: skip
    """Items are as in `_sum`. Sums start from -0, which unlike 0 leaves every number as it is."""
    pieces, parts = (inner + PIECE - 1) // PIECE, (length + each - 1) // each
    totals = _new_totals(source)
    for item in range(start, stop):
        part, left = (item, 0) if pieces == 1 else (item // pieces, item % pieces * PIECE)
        line, first = (part, 0) if parts == 1 else (part // parts, part % parts * each)
        corner, rows = (line * length + first) * inner + left, simd.minimum(each, length - first)
        before, columns = carries + (part - 1) * inner + left, simd.minimum(inner - left, PIECE)
        if inner == 1:
            carry = _nothing(source, -0.0) + before[0] if first else _nothing(source, -0.0)
            for i in range(0, rows, 16):
                sums = _running(_load_wide(x + corner + i, source, rows - i))
                store(out + corner + i, carry + sums, target, rows - i)
                carry += simd.lane(sums, 15)
            continue
        for i in range(0, columns, 16):
            simd.store(totals + i, simd.load(before + i, 16, count=columns - i) if first else _nothing(source, -0.0))
        for row in range(rows):
            for i in range(0, columns, 16):
                at = corner + row * inner + i
                sums = simd.load(totals + i, 16) + _load_wide(x + at, source, columns - i)
                simd.store(totals + i, sums)
                store(out + at, sums, target, columns - i)


@inline
def _running(values: Tile) -> Any:
    """Each lane plus all before it."""
    nothing = simd.full(-0.0, values.dtype, 16)
    for step in (1, 2, 4, 8):
        values += simd.pick(simd.join([nothing, values]), range(16 - step, 32 - step))
    return values
