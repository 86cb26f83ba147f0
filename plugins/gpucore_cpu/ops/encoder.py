"""An encoder's first step and its last: `embedding_sum` and `pool`."""

import math

import numpy as np

from gpucore import DType, Tensor, dtypes, ops
from gpucore_cpu.native import Pointer, Program, inline, simd, task
from gpucore_cpu.ops.common import rows_at_once
from gpucore_cpu.ops.layouts import widen
from gpucore_cpu.ops.norm import norm_step

_widen = inline(widen)


@ops.embedding_sum.implement(backend="cpu", when=lambda call: call.dtype == dtypes.float32)
def by_token(
    ids: Tensor, positions: Tensor, words: Tensor, places: Tensor, norm: ops.Norm, dtype: DType, out: Tensor
) -> None:
    tokens, width = out.shape
    tables = ids, words, len(words), positions, places, len(places)
    sums = _sum_rows.bind(tokens, words.dtype, *tables, out, width, grain=rows_at_once(width))
    out.device.submit(Program([sums, norm_step(out, norm, None, out)]))


@task
def _sum_rows(
    start: int, stop: int, stored: DType, ids: Pointer, words: Pointer, word_count: int,
    positions: Pointer, places: Pointer, place_count: int, out: Pointer, width: int,
) -> None:  # fmt: skip
    for token in range(start, stop):
        word = words + simd.clamp(ids[token], 0, word_count - 1) * width
        place = places + simd.clamp(positions[token], 0, place_count - 1) * width
        for at in range(0, width, 16):
            count = width - at
            values = _widen(simd.load(word + at, 16, count=count), stored) + simd.load(place + at, 16, count=count)
            simd.store(out + token * width + at, values, count=count)


@ops.pool.implement(backend="cpu", when=lambda call: call.x.dtype == dtypes.float32)
def by_text(x: Tensor, spans: Tensor, mode: str, out: Tensor) -> None:
    flags = (mode == each for each in ("first", "last", "max"))
    out.device.submit(_pool.bind(len(spans), x, *x.shape, spans, *flags, out, grain=4))


@task
def _pool(
    start: int, stop: int, x: Pointer, tokens: int, width: int, spans: Pointer,
    only_first: int, only_last: int, largest: int, out: Pointer,
) -> None:  # fmt: skip
    for text in range(start, stop):
        first, end = simd.maximum(0, spans[2 * text]), simd.minimum(tokens, spans[2 * text + 1])
        if first < end:
            first, end = end - 1 if only_last else first, first + 1 if only_first else end
        for at in range(0, width, 32):
            pooled = simd.full(-math.inf if largest and first < end else 0, np.float32, 32)
            for token in range(first, end):
                values = simd.load(x + token * width + at, 32, count=width - at)
                pooled = (
                    simd.where((values > pooled) | (values != values), values, pooled) if largest else pooled + values
                )
            simd.store(
                out + text * width + at, pooled / (1 if largest else simd.maximum(end - first, 1)), count=width - at
            )
