"""Rows checked and scored in float32."""

import functools
from typing import Any

import attrs
import numpy as np

from gpucore import Tensor, ops
from gpucore.plugin import Array
from gpucore_cpu.native import Pointer, Tile, current_form, inline, jit, simd, task
from gpucore_cpu.ops.common import ceil_div, optional, rows_at_once

_CACHED = 1 << 15  # values of rows that stay in the cache while all queries pass


@attrs.frozen
class Pairing:
    """How many queries meet how many rows at a time."""

    queries: int
    rows: int
    l2: bool


@ops.admit_rows.implement(backend="cpu")
def by_row(x: Tensor, unit: bool, limit: float, out: tuple[Tensor, Tensor]) -> None:
    rows, width = x.shape
    x.device.submit(_admit.bind(rows, x, *out, width, bool(unit), float(limit), grain=rows_at_once(width)))


@task
def _admit(
    start: int, stop: int, x: Pointer, out: Pointer, faults: Pointer, width: int, unit: int, limit: float
) -> None:
    for row in range(start, stop):
        values, sizes = x + row * width, simd.full(0, np.int32, 16)
        for i in range(0, width, 16):  # as integers, NaN is the largest
            sizes = simd.maximum(sizes, simd.load(simd.cast(values + i, np.int32), 16, count=width - i) & 0x7FFFFFFF)
        peak = simd.bitcast(simd.largest(sizes), np.float32)
        faults[row] = fault = 1 if not peak < np.inf else 2 if peak > limit and not unit else 0
        blank = fault > 0 or peak == 0
        divisor: Any = np.float32(1)
        factor: Any = divisor
        if unit and not blank:
            squares = simd.full(0, np.float32, 16)
            for i in range(0, width, 16):
                scaled = simd.load(values + i, 16, count=width - i) / peak
                squares += scaled * scaled
            divisor, factor = peak, factor / simd.sqrt(simd.total(squares))
        for i in range(0, width, 16):
            scaled = simd.load(values + i, 16, count=0 if blank else width - i) / divisor * factor
            simd.store(out + row * width + i, scaled, count=width - i)


@ops.similarity.implement(backend="cpu")
def by_tiles(queries: Tensor, vectors: Tensor, metric: str, allowed: Tensor | None, out: Tensor) -> None:
    (count, rows), width = out.shape, vectors.shape[1]
    pairing = Pairing(1 if count == 1 else 4 if current_form().lanes == 16 else 2, 4, metric == "l2")
    span = max(1, _CACHED // max(width, 1) // 8) * 8
    arrays = queries, vectors, optional(allowed, np.uint8), out
    out.device.submit(_similarity.bind(ceil_div(rows, span), *arrays, count, rows, width, span, pairing))

    bits = None if allowed is None else allowed.view()

    def to_cosines(q: Array, x: Array, scores: Array) -> None:
        with np.errstate(all="ignore"):
            lengths = [np.sqrt(np.vecdot(each, each)) for each in (q, x)]
            odd_queries, odd_rows = (~((each > 2.0**-40) & (each < 2.0**63)) for each in lengths)
            scores /= lengths[0][:, None]
            scores /= lengths[1]
            # Sums that may have overflowed or underflowed are done again in float64.
            if odd_queries.any():
                scores[odd_queries] = ops.similarity.definition(q[odd_queries], x, metric)
            if odd_rows.any():
                scores[:, odd_rows] = ops.similarity.definition(q, x[odd_rows], metric)
        if bits is not None:
            scores[:, np.unpackbits(bits, count=rows, bitorder="little") == 0] = -np.inf

    if metric == "cosine":
        out.device.submit(functools.partial(to_cosines, queries.view(), vectors.view(), out.view()))


@task
def _similarity(
    start: int, stop: int, queries: Pointer, vectors: Pointer, allowed: Pointer, out: Pointer,
    count: int, rows: int, width: int, span: int, pairing: Pairing,
) -> None:  # fmt: skip
    for item in range(start, stop):
        for first in range(0, count, pairing.queries):
            for row in range(item * span, simd.minimum((item + 1) * span, rows), pairing.rows):
                scores = scored(
                    queries + first * width, count - first, vectors + row * width, rows - row, width, pairing
                )
                if simd.present(allowed):
                    bits = simd.convert(allowed[row // 8] >> row % 8, np.int32)
                    scores = simd.where(simd.full(bits, np.int32, 4) >> simd.iota(4) & 1 != 0, scores, -np.inf)
                simd.store(out + first * rows + row, scores, rows, rows - row, count - first)


@jit
def scored(queries: Pointer, count: int, vectors: Pointer, rows: int, width: int, pairing: Pairing) -> Any:
    """A row of scores for each query. Every pair is summed in the same order, so equal rows score exactly alike."""
    sums, whole = _no_sums(pairing), width - width % simd.lanes()
    for i in range(0, whole, simd.lanes()):
        sums = _add_terms(sums, queries + i, count, vectors + i, rows, width, pairing)
    if whole < width:
        sums = _add_terms(sums, queries + whole, count, vectors + whole, rows, width, pairing, width - whole)
    return _gathered(sums, pairing)


@inline
def _no_sums(pairing: Pairing) -> Tile:
    return simd.full(0, np.float32, simd.lanes(), pairing.queries * pairing.rows)


@inline
def _add_terms(
    sums: Tile, queries: Pointer, count: int, vectors: Pointer, rows: int, width: int, pairing: Pairing,
    lanes: int | None = None,
) -> Tile:  # fmt: skip
    some = simd.load(queries, simd.lanes(), pairing.queries, width, lanes, count)
    q = simd.stack([some[i] for i in range(pairing.queries) for _ in range(pairing.rows)])
    x = simd.stack([simd.load(vectors, simd.lanes(), pairing.rows, width, lanes, rows)] * pairing.queries)
    if pairing.queries == 1:
        for row in range(pairing.rows):
            simd.prefetch(vectors + (pairing.rows + row) * width if pairing.rows > 1 else vectors + 128)
    return simd.fma(-(q - x), q - x, sums) if pairing.l2 else simd.fma(q, x, sums)


@inline
def _gathered(sums: Tile, pairing: Pairing) -> Tile:
    """The total of each row of `sums`, as [queries, rows]. Rows are joined as they shrink, to fill the registers."""

    def halved(tile: Tile) -> Tile:
        return functools.reduce(Tile.__add__, (simd.pick(tile, range(odd, tile.lanes, 2)) for odd in (0, 1)))

    parts = [sums[row] for row in range(len(sums.rows))]
    for _ in range(sums.lanes.bit_length() - 1):
        pairs = [parts[i : i + 2] for i in range(0, len(parts), 2)]
        parts = [halved(simd.join(pair)) for pair in pairs]
    return simd.stack(simd.split(simd.join(parts), pairing.rows))
