"""A search's sketch and its scan. Memory limits the scan, so narrow rows get six bits a value instead of eight.

Rows come in blocks of 16, one to a lane. For each 16 columns a block has four words a lane, whose bytes are the codes
made unsigned. At six bits it has three, and the top two bits of their bytes make up the fourth. A block's terms are 16
biases, then 16 words with a radius and a step as their high and low bfloat16. docs/internals/search.md gives the bound.
"""

from typing import Any

import attrs
import numpy as np

from gpucore import Tensor, ops
from gpucore_cpu.native import Pointer, Tile, bytewise, current_form, inline, simd, task
from gpucore_cpu.ops.common import ceil_div, optional, rows_at_once

_LAYOUT = "blocks"
_NARROW = 768  # wider rows have scores so close together that six bits leave too many in doubt
_TINY = np.float32(2.0**-55)
_RUN = 192
_AHEAD = 1024  # words between a load and its prefetch, within a run
_LEADERS = 48 * _RUN  # floats, which also hold one column for the tallest tile


@attrs.frozen
class _Coding:
    planes: int  # words for 16 values
    queries: int = 1  # at a time

    @property
    def zero(self) -> int:
        """The code for 0, and the ratio of a coded row's length to its radius."""
        return 1 << 2 * self.planes - 1

    @property
    def signed(self) -> bool:
        """Whether the scan takes the zero off each code, as NEON wants for whole bytes, and not off their sum."""
        return self.planes == 4 and current_form().arm

    @property
    def run(self) -> int:
        """Columns at a time. One query reads memory best in long runs; many need their rows to stay in the cache."""
        return _RUN if self.queries == 1 else 1


def _planes(vectors: Tensor) -> int:
    return 3 if vectors.shape[1] <= _NARROW else 4


@ops.sketch_rows.implement(
    backend="cpu", when=lambda call: ops.Sketch.pays(call.vectors, bits=2 * _planes(call.vectors))
)
def as_blocks(vectors: Tensor, metric: str) -> ops.Sketch:
    device, (rows, width), coding = vectors.device, vectors.shape, _Coding(_planes(vectors))
    centre = device.empty((2, width), name="index centre")
    codes = device.empty((ceil_div(rows, 16), ceil_div(width, 16), coding.planes, 16), np.uint32, "index codes")
    terms = device.empty((len(codes), 2, 16), np.uint32, "index terms")
    samples, mean = vectors.view()[:: ceil_div(rows, ops.Sketch.SAMPLES)], centre.view()[0]
    device.submit(lambda: np.mean(samples, 0, out=mean))
    ops.admit_rows(centre[:1], True, out=(centre[1:], device.empty(1, np.uint8)))
    arguments = vectors, centre, codes, terms, rows, width, metric == "l2", coding
    device.submit(_sketch.bind(16 * len(codes), *arguments, grain=rows_at_once(width)))
    return ops.Sketch(vectors, metric, _LAYOUT, (centre, codes, terms))


@task
def _sketch(
    start: int, stop: int, vectors: Pointer, centre: Pointer, codes: Pointer, terms: Pointer,
    rows: int, width: int, l2: int, coding: _Coding,
) -> None:  # fmt: skip
    slack = np.float32((width + 32) * 2.0**-22)
    for row in range(start, stop):
        x = vectors + simd.minimum(row, rows - 1) * width
        peaks = simd.full(_TINY, np.float32, 16)
        for i in range(0, width, 16):
            peaks = simd.maximum(peaks, simd.absolute(_centred(x, centre, i, width)))
        step = _round_up(simd.largest(peaks) / np.float32(coding.zero - 1))

        sums = simd.full(0, np.float32, 16, 4)
        for i in range(0, width, 16):
            y = _centred(x, centre, i, width)
            code = simd.nearest(y / step)
            _pack(codes + (row // 16 * ((width + 15) & -16) + i) * coding.planes + row % 16, code, coding)
            direction = simd.load(centre + width + i, 16, count=width - i)
            sums += _products(y, simd.convert(code, np.float32) * step, direction)
        along, squares, coded, residual = _totals(sums)
        radius = simd.maximum(simd.sqrt(residual) + _TINY, (simd.sqrt(coded) + _TINY) / np.float32(coding.zero))
        at = terms + row // 16 * 32 + row % 16
        at[0] = simd.bitcast(squares * (slack - np.float32(1)) if l2 else along, np.uint32)
        at[16] = _bfloat_pair(_round_up(radius * (np.float32(1) + slack)), step)


@inline
def _centred(x: Pointer, centre: Pointer, i: int, width: int) -> Tile:
    return simd.load(x + i, 16, count=width - i) - simd.load(centre + i, 16, count=width - i)


@inline
def _round_up(value: Any) -> Any:
    """The next bfloat16 at or above a positive value."""
    return (value.view(np.uint32) + 0xFFFF & 0xFFFF0000).view(np.float32)


@inline
def _bfloat_pair(high: Any, low: Any) -> Any:
    return high.view(np.uint32) | low.view(np.uint32) >> 16


@inline
def _products(y: Tile, near: Tile, direction: Tile) -> Tile:
    return simd.stack([y * direction, y * y, near * near, (y - near) * (y - near)])


@inline
def _totals(sums: Tile) -> tuple[Any, ...]:
    return tuple(simd.total(sums[row]) for row in range(len(sums.rows)))


@inline
def _pack(words: Pointer, codes: Tile, coding: _Coding) -> None:
    quads = simd.split((codes + coding.zero).astype(np.uint8).view(np.uint32), 1)
    for plane, quad in enumerate(quads[: coding.planes]):
        words[16 * plane] = quad if coding.planes == 4 else quad | quads[3] << 6 - 2 * plane & 0xC0C0C0C0


@ops.scan_sketch.implement(backend="cpu", when=lambda call: call.sketch.layout == _LAYOUT)
def by_blocks(
    queries: Tensor, sketch: ops.Sketch, buckets: int, allowed: Tensor | None, out: tuple[Tensor, ...]
) -> None:
    device, count, (centre, codes, terms) = queries.device, len(queries), sketch.parts
    tall = 1 if count == 1 else 12 if current_form().lanes == 16 and count > 8 else 4
    coding, tiles = _Coding(codes.shape[2], tall), ceil_div(count, tall)
    encoded = ops.encode_queries(queries, centre, sketch.metric, coding.zero)
    tiled = device.empty((tiles, 4 * codes.shape[1], tall), np.int32), device.empty((tiles, 5, tall), np.float32)
    query_codes, query_terms, tiled_codes, tiled_terms = map(Tensor.view, (*encoded, *tiled))
    order = np.minimum(np.arange(tiles * tall), count - 1).reshape(tiles, tall)

    def arrange() -> None:
        tiled_codes[:] = query_codes.view(np.int32)[order].transpose(0, 2, 1)
        tiled_terms[:, :4] = query_terms[order].transpose(0, 2, 1)
        tiled_terms[:, 4].view(np.int32)[:] = 0 if coding.signed else -coding.zero * query_codes.sum(1)[order]

    device.submit(arrange)
    arrays = codes.view(), terms.view(), optional(allowed, np.uint8), *tiled, *out
    sizes = len(sketch.vectors), codes.shape[1], count, buckets
    device.submit(_scan.bind(buckets // 16, *arrays, *sizes, coding, grain=coding.run // 24))


@task
def _scan(
    start: int, stop: int, codes: Pointer, terms: Pointer, allowed: Pointer, query_codes: Pointer, query_terms: Pointer,
    best: Pointer, rest: Pointer, depths: Pointer, rows: int, steps: int, count: int, buckets: int, coding: _Coding,
) -> None:  # fmt: skip
    """An item is a column of 16 buckets. A run of them goes down together, once for each tile of queries."""
    stride, leaders = 16 * coding.planes, simd.scratch(np.float32, _LEADERS)
    ahead = _AHEAD if coding.run > 1 else buckets // 16 * steps * stride
    for left in range(start, stop, coding.run):
        columns = simd.minimum(coding.run, stop - left)
        for first in range(0, count, coding.queries):
            own_terms, own_codes = query_terms + 5 * first, query_codes + 4 * steps * first
            for i in range(columns):
                _reset(leaders + 48 * i * coding.queries, coding.queries)
            for depth in range((rows + buckets - 1) // buckets):
                corner = depth * (buckets // 16) + left
                for block in range(corner, simd.minimum(corner + columns, (rows + 15) // 16)):
                    dots = _column(simd.cast(own_terms, np.int32), 4, coding.queries) + simd.full(0, np.int32, 16)
                    for step in range(steps):
                        words = codes + (block * steps + step) * stride
                        simd.prefetch(words + ahead, coding.planes)
                        dots = _add_dots(dots, words, own_codes + 4 * step * coding.queries, coding)
                    bits = 0xFFFF
                    if simd.present(allowed):
                        bits = allowed[2 * block] + 256 * allowed[simd.minimum(2 * block + 1, (rows - 1) // 8)]
                    bounds = _bounds(dots, terms + 32 * block, own_terms, bits, rows - 16 * block)
                    _keep_two(leaders + 48 * (block - corner) * coding.queries, bounds, depth)

            for i in range(columns):
                at, common = first * buckets + 16 * (left + i), _column(own_terms, 3, coding.queries)
                top, second, top_depth = _leaders(leaders + 48 * i * coding.queries, coding.queries)
                simd.store(best + at, top + common, buckets, height=count - first)
                simd.store(rest + at, second + common, buckets, height=count - first)
                simd.store(depths + at, simd.convert(top_depth, np.int32), buckets, height=count - first)


@inline
def _reset(leaders: Pointer, tall: int) -> None:
    simd.store(leaders, simd.stack([simd.full(value, np.float32, 16) for value in (-np.inf, -np.inf, 0)] * tall), 16)


@inline
def _leaders(leaders: Pointer, tall: int) -> tuple[Tile, ...]:
    """For each query and bucket, the highest bound so far, the next, and the depth of the highest."""
    return tuple(simd.load(leaders + 16 * part, 16, tall, 48) for part in range(3))


@inline
def _keep_two(leaders: Pointer, bounds: Tile, depth: int) -> None:
    top, second, top_depth = _leaders(leaders, len(bounds.rows))
    simd.store(leaders, simd.maximum(top, bounds), 48)
    simd.store(leaders + 16, simd.maximum(second, simd.minimum(top, bounds)), 48)
    simd.store(leaders + 32, simd.where(bounds > top, depth, top_depth), 48)


@inline
def _column(tiled: Pointer, number: int, tall: int) -> Tile:
    """One value for each query of a tile."""
    return simd.load(tiled + number * tall, 1, tall, 1)


@inline
def _add_dots(dots: Tile, words: Pointer, query_codes: Pointer, coding: _Coding) -> Tile:
    quads, tall = [simd.load(words + 16 * plane, 16) for plane in range(coding.planes)], coding.queries
    if coding.planes == 3:
        last = quads[0] >> 6 & 0x03030303 | quads[1] >> 4 & 0x0C0C0C0C | quads[2] >> 2 & 0x30303030
        quads = [*(quad & 0x3F3F3F3F for quad in quads), last]
    codes = [(quad ^ 0x80808080).view(np.int8) if coding.signed else quad.view(np.uint8) for quad in quads]
    pairs = [(each, _column(query_codes, i, tall)) for i, each in enumerate(codes)]
    if tall == 1:  # it would wait on its one chain of sums
        return dots + bytewise.dots(dots * 0, pairs, 2 * coding.planes)
    return bytewise.dots(dots, pairs, 2 * coding.planes)


@inline
def _bounds(dots: Tile, terms: Pointer, query_terms: Pointer, bits: Any, rows: Any) -> Tile:
    bias, pair = simd.load(terms, 16).view(np.float32), simd.load(terms + 16, 16)
    step, share, reach = (_column(query_terms, i, len(dots.rows)) for i in range(3))
    product = dots.astype(np.float32) * (pair << 16).view(np.float32)
    bound = simd.fma(product, step, simd.fma(bias, share, pair.view(np.float32) * reach))
    return simd.where((bits.astype(np.int32) >> simd.iota(16) & 1 != 0) & simd.within(16, rows), bound, -np.inf)
