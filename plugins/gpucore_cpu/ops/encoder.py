"""The ops of an encoder, beside `linear` and `norm`."""

import math
from typing import Any

import numpy as np

from gpucore import DType, Tensor, dtypes, ops
from gpucore_cpu.native import Pointer, Program, inline, jit, simd, task
from gpucore_cpu.ops.common import ceil_div, optional, rows_at_once
from gpucore_cpu.ops.flash import KEY_BLOCK, LARGEST_HEAD, Flash, absorb, begin, finish, new_state, score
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


def _attends(call: ops.Call) -> bool:
    return bool(call.qkv.dtype == dtypes.float32 and call.qkv.shape[1] <= 3 * call.heads * LARGEST_HEAD)


@ops.encoder_attention.implement(backend="cpu", when=_attends)
def by_tiles(qkv: Tensor, spans: Tensor, heads: int, bias: Tensor | None, out: Tensor) -> None:
    tokens, width = out.shape
    flash, reach = Flash(width // heads), 0 if bias is None else bias.shape[1] // 2
    arguments = flash, qkv, spans, tokens, heads, flash.size**-0.5, optional(bias), reach, out
    out.device.submit(_attend.bind(ceil_div(tokens, flash.width) * heads, *arguments))


@task
def _attend(
    start: int, stop: int, flash: Flash, qkv: Pointer, spans: Pointer, tokens: int, heads: int, scale: float,
    bias: Pointer, reach: int, out: Pointer,
) -> None:  # fmt: skip
    """Each text's queries are cut into tiles. An item is a head, and the tiles that begin in a run of tokens."""
    width, stride = flash.width, heads * flash.size
    state, sources, targets = new_state(flash), simd.scratch(np.int64, width), simd.scratch(np.int64, width)
    for item in range(start, stop):
        head, near = item % heads, item // heads * width
        queries = qkv + head * flash.size
        following = near
        for token in range(near, simd.minimum(near + width, tokens)):
            if token < following or not _begins_tile(flash, spans, token, tokens):
                continue
            first, end = _span_of(spans, token, tokens)
            count = _tile_size(flash, spans, token, first, end, tokens)
            following = token + count
            for lane in range(width):
                targets[lane] = (token + simd.minimum(lane, count - 1)) * stride
                sources[lane] = 3 * targets[lane]
            begin(flash, state, queries, sources, scale)
            for key in range(first, end, KEY_BLOCK):
                run, keys = simd.minimum(end - key, KEY_BLOCK), queries + (3 * key + 1) * stride
                score(flash, state, keys, 3 * stride, run)
                for row in range(run if simd.present(bias) else 0):
                    for lane in range(count):
                        distance = simd.clamp(key + row - token - lane, -reach, reach)
                        state.scores[row * width + lane] += bias[head * (2 * reach + 1) + reach + distance]
                absorb(flash, state, keys + stride, 3 * stride, run)
            finish(flash, state, out + head * flash.size, targets, count)


@jit
def _span_of(spans: Pointer, token: int, tokens: int) -> tuple[Any, Any]:
    return simd.clamp(spans[2 * token], 0, token), simd.clamp(spans[2 * token + 1], token + 1, tokens)


@jit
def _begins_tile(flash: Flash, spans: Pointer, token: int, tokens: int) -> Any:
    """A tile is up to `width` neighbours with one span."""
    first, end = _span_of(spans, token, tokens)
    if (token - first) % flash.width == 0:
        return True
    first_before, end_before = _span_of(spans, token - 1, tokens)
    return first != first_before or end != end_before


@jit
def _tile_size(flash: Flash, spans: Pointer, token: int, first: int, end: int, tokens: int) -> Any:
    most = simd.minimum(end - token, flash.width - (token - first) % flash.width)
    for count in range(1, most):
        if spans[2 * (token + count)] != first or spans[2 * (token + count) + 1] != end:  # seldom
            own_first, own_end = _span_of(spans, token + count, tokens)
            if own_first != first or own_end != end:
                return count
    return most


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
