"""`min`, `max`, `argmin` and `argmax` along the last axis of large tensors. NumPy is slow to start on each row."""

from functools import partial, update_wrapper
from typing import Any

import numpy as np

from gpucore import Tensor, dtypes, ops
from gpucore_cpu.native import Pointer, Tile, inline, jit, simd, task
from gpucore_cpu.ops.common import ceil_div, optional, rows_at_once
from gpucore_cpu.ops.elements import LARGE
from gpucore_cpu.ops.ordering import Order, as_words, keys_of

_PART = 1 << 16  # elements of a row that a thread takes at a time
_CHUNK = 512  # the best of these is read again, for the position
_CACHED = 4 << 20  # bytes up to which NumPy's one thread is as fast on long rows


def _serves(call: ops.Call) -> bool:
    x, axis = call.x, ops.Axis.of(call.x, call.axis)
    return bool(x.size >= LARGE and axis.inner == 1 and (axis.length <= _CHUNK or x.nbytes > _CACHED))


def in_parts(x: Tensor, axis: int | None, out: Tensor, *, lowest: bool, position: bool) -> None:
    device, (rows, length, _), order = x.device, ops.Axis.of(x, axis), Order(x.dtype, lowest)
    words, earlier = as_words(x), None
    while True:
        parts = ceil_div(length, _PART)
        values: Tensor | None = None if position else as_words(out)
        positions = out if position else None
        if parts > 1:
            values, positions = (device.empty(rows * parts, each, "extremes") for each in (words.dtype, dtypes.int64))
        results = optional(values, words.dtype.storage.type), optional(positions, np.int64)
        arguments = words, optional(earlier, np.int64), *results, length, order
        device.submit(_first_extreme.bind(rows * parts, *arguments, grain=4 * rows_at_once(length)))
        if parts == 1 or values is None:
            return
        words, earlier, length = values, positions, parts


for _name in ("min", "max", "argmin", "argmax"):
    _run = partial(in_parts, lowest=_name.endswith("min"), position=_name.startswith("arg"))
    ops.table[_name].implement(backend="cpu", when=_serves)(update_wrapper(_run, in_parts))


@task
def _first_extreme(
    start: int, stop: int, x: Pointer, earlier: Pointer, values: Pointer, positions: Pointer, length: int, order: Order
) -> None:
    """An item is a part of a row. `earlier` has the positions that the last pass gave with x."""
    parts = (length + _PART - 1) // _PART
    for item in range(start, stop):
        row, first = (item, 0) if parts == 1 else (item // parts, item % parts * _PART)
        words, end = x + row * length, simd.minimum(first + _PART, length)
        best, at = _highest(words + first, simd.minimum(end - first, _CHUNK), order), first
        for chunk in range(first + _CHUNK, end, _CHUNK):
            highest = _highest(words + chunk, simd.minimum(end - chunk, _CHUNK), order)
            if highest > best:
                best, at = highest, chunk
        found = simd.bitmask(_keys(words + at, end - at, order) == best)
        while not found and at + order.lanes < end:
            at += order.lanes
            found = simd.bitmask(_keys(words + at, end - at, order) == best)
        at = simd.minimum(at + _lowest_bit(found), end - 1)
        if simd.present(values):
            values[item] = words[at]
        if simd.present(positions):
            positions[item] = earlier[row * length + at] if simd.present(earlier) else at


@jit
def _highest(words: Pointer, count: int, order: Order) -> Any:
    whole = (count - 1) // order.lanes * order.lanes
    keys = _keys(words + whole, count - whole, order)
    for i in range(0, whole, order.lanes):
        simd.prefetch(words + i + 32 * order.lanes)
        keys = simd.maximum(keys_of(simd.load(words + i, order.lanes), order), keys)
    return simd.largest(keys)


@inline
def _keys(words: Pointer, count: int, order: Order) -> Tile:
    """With the lowest key there is in the lanes from `count` on."""
    keys = keys_of(simd.load(words, order.lanes, count=count), order)
    return simd.where(simd.within(order.lanes, count), keys, ~order.highest)


@inline
def _lowest_bit(bits: Tile) -> Any:
    """Its number, from the exponent that it has as a float."""
    return simd.maximum(((bits & -bits).astype(np.float64).view(np.int64) >> 52 & 0x7FF) - 1023, 0)
