"""Gets activations ready for `layouts`: normalised, in blocks, and as int8 for quantised weights.

Records lie as [tile, block, token of the tile], so a kernel reads them in order. The last tile repeats the last token.
"""

import attrs
import numpy as np

from gpucore import Tensor, ops
from gpucore.plugin import Array
from gpucore_cpu.native import Pointer, Step, Tile, inline, jit, simd, task
from gpucore_cpu.ops.common import ceil_div, rows_at_once, workspace
from gpucore_cpu.ops.layouts import QUANTIZED_RECORD, SCALED_SUMS, SCALED_TOTAL, SCALES, SUMS, Record
from gpucore_cpu.ops.norm import Scaling, moments, normalized


@attrs.frozen
class Arranged:
    records: Array
    words: int  # for each token
    height: int  # tokens in a tile
    step: Step  # fills the records


def arrange(x: Tensor, norm: ops.Norm | None, record: Record, height: int) -> Arranged:
    tokens, depth = x.shape
    padded, words = ceil_div(tokens, height) * height, record.words_for(depth)
    records = workspace(x.device, record, padded * words)
    arguments = record, x, records, tokens, depth, height, Scaling.of(norm)
    return Arranged(records, words, height, _arrange.bind(padded, *arguments, grain=rows_at_once(depth)))


@task
def _arrange(
    start: int, stop: int, record: Record, x: Pointer, out: Pointer, tokens: int, depth: int, height: int, norm: Scaling
) -> None:
    blocks = (depth + record.columns - 1) // record.columns
    for token in range(start, stop):
        target = out + (token // height * blocks * height + token % height) * record.words
        arrange_row(record, x + simd.minimum(token, tokens - 1) * depth, depth, norm, target, height)


@jit
def arrange_row(record: Record, row: Pointer, depth: int, norm: Scaling, target: Pointer, height: int) -> None:
    """`target` is the token's first record, in a tile of that height."""
    by = moments(row, depth, norm) if simd.present(norm.weight) else (np.float32(0), np.float32(1))
    for at in range(0, depth, record.columns):
        values = simd.load(row + at, record.columns, count=depth - at)
        if simd.present(norm.weight):
            values = normalized(values, by, norm, at, depth - at)
        _write(record, target, values)
        target += height * record.words


@inline
def _write(record: Record, target: Pointer, values: Tile) -> None:
    if record != QUANTIZED_RECORD:
        simd.store(target, values)
        return
    halves = simd.stack(simd.split(values, 16))
    # Sizes compare as integers, among which NaN is the largest. So it reaches the scale, and the result.
    largest = simd.largest(simd.absolute(halves).view(np.int32)).view(np.float32)
    codes, scales = simd.nearest(halves * (127 / simd.maximum(largest, 1e-30))), largest * (1 / 127)
    sums = -simd.total(codes)
    simd.store(simd.cast(target, np.int8), codes, 16)
    simd.store(target + SCALES, scales, 1)
    simd.store(simd.cast(target + SUMS, np.int32), sums, 1)
    simd.store(target + SCALED_SUMS, scaled := scales * sums, 1)
    target[SCALED_TOTAL] = scaled[0] + scaled[1]
