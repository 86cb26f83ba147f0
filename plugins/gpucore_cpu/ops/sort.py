"""`sort` and `argsort` of large tensors, by NumPy's vectorised quicksort on every core."""

import itertools
from functools import partial
from typing import Any

import numpy as np

from gpucore import Tensor, dtypes, ops
from gpucore.plugin import Array
from gpucore_cpu.native import Pointer, Tile, inline, simd, task, thread_count
from gpucore_cpu.ops.common import ceil_div, in_threads, optional, rows_at_once
from gpucore_cpu.ops.elements import LARGE, PIECE
from gpucore_cpu.ops.ordering import Order, as_words, keys_of

_SHARE = 1 << 17  # elements that are worth starting a thread for
_LOW = 0xFFFFFFFF


def _worth_sharing(call: ops.Call) -> bool:
    """NumPy cannot sort bfloat16, and with AVX-512 it missorts float16. The definition widens both."""
    return call.x.size >= 2 * _SHARE and call.x.dtype not in (dtypes.float16, dtypes.bfloat16)


@ops.sort.implement(backend="cpu", when=_worth_sharing)
def on_all_cores(x: Tensor, axis: int | None, out: Tensor) -> None:
    shape = ops.Axis.of(x, axis)
    x.device.submit(partial(_sort, out.view().reshape(shape), x.view().reshape(shape)))


def _sort(target: Array, source: Array | None = None) -> None:
    """Sort [outer, length, inner] along its length, in place or from a source."""
    threads = min(thread_count(), ceil_div(target.size, _SHARE))
    across = 0 if target.shape[0] >= target.shape[2] else 2
    sources, pieces = (
        np.array_split(each, min(threads, target.shape[across]), across)
        for each in (target if source is None else source, target)
    )

    def copied(index: int) -> Array:
        if source is not None:
            np.copyto(pieces[index], sources[index])
        return pieces[index]

    if len(pieces) == threads:
        in_threads(lambda index: copied(index).sort(1), range(threads))
        return
    halves = in_threads(copied, range(len(pieces)))
    while len(halves) < threads:
        halves = list(itertools.chain(*in_threads(_halved, halves)))
    in_threads(lambda piece: piece.sort(1), halves)


def _halved(piece: Array) -> list[Array]:
    """Its lower and its higher half, which can then be sorted apart."""
    middle = piece.shape[1] // 2
    piece.partition(middle, 1)
    return [piece[:, :middle], piece[:, middle:]]


def _packs(call: ops.Call) -> bool:
    x, axis = call.x, ops.Axis.of(call.x, call.axis)
    by_radix = x.dtype.itemsize <= 2 and not x.dtype.floating and axis.length > PIECE  # as NumPy sorts them, faster
    return bool(x.size >= LARGE and axis.length <= _LOW and not by_radix)


@ops.argsort.implement(backend="cpu", when=_packs)
def with_positions(x: Tensor, axis: int | None, out: Tensor) -> None:
    outer, length, inner = ops.Axis.of(x, axis)
    if inner == 1:
        _argsort_rows(x.reshape(outer, length), out)
        return
    rows, order = (x.device.empty((outer * inner, length), each.dtype, "transposed") for each in (x, out))
    _queue_swap(as_words(x).reshape(outer, length, inner), as_words(rows))
    _argsort_rows(rows, order)
    _queue_swap(order.reshape(outer, inner, length), out)


def _queue_swap(source: Tensor, target: Tensor) -> None:
    """Copy a tensor of three axes, with the last two swapped."""
    swapped = source.view().swapaxes(1, 2)
    source.device.submit(partial(np.copyto, target.view().reshape(swapped.shape), swapped))


def _argsort_rows(x: Tensor, out: Tensor) -> None:
    """32 bits of a key above a position make words that never tie, so any sort of them is stable.

    Keys of 64 bits are sorted by their low half, and then by their high half.
    """
    device, shape, words, order = x.device, ops.Axis.of(x, 1), as_words(x), Order(x.dtype)
    items, grain = shape.rows * ceil_div(shape.length, PIECE), rows_at_once(shape.length)
    earlier = None
    for packed in [device.empty(x.size, dtypes.int64, "half sorted"), out] if x.dtype.itemsize == 8 else [out]:
        before = optional(earlier, np.int64)
        device.submit(_pack.bind(items, words, before, packed, shape.length, order, packed is out, grain=grain))
        device.submit(partial(_sort, packed.view().reshape(shape)))
        earlier = packed
    device.submit(_unpack.bind(items, before, out, shape.length, grain=grain))


@task
def _pack(
    start: int, stop: int, words: Pointer, earlier: Pointer, packed: Pointer, length: int, order: Order, last: int
) -> None:
    pieces = (length + PIECE - 1) // PIECE
    for item in range(start, stop):
        row, first = item // pieces * length, item % pieces * PIECE
        for i in range(first, simd.minimum(first + PIECE, length)):
            at = earlier[row + i] & _LOW if simd.present(earlier) else i
            packed[row + i] = _high_bits(keys_of(words[row + at], order), last) | i


@inline
def _high_bits(key: Tile, last: Any) -> Tile:
    """The 32 bits of it that this round sorts by, at the top of a word."""
    if key.dtype.itemsize < 8:
        return key.astype(np.int64) << 32
    return simd.where(last != 0, key & ~_LOW, key << 32 ^ -(1 << 63))


@task
def _unpack(start: int, stop: int, earlier: Pointer, packed: Pointer, length: int) -> None:
    pieces = (length + PIECE - 1) // PIECE
    for item in range(start, stop):
        row, first = item // pieces * length, item % pieces * PIECE
        for i in range(row + first, row + simd.minimum(first + PIECE, length)):
            at = packed[i] & _LOW
            packed[i] = earlier[row + at] & _LOW if simd.present(earlier) else at
