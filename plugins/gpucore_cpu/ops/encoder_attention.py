"""`encoder_attention`: flash attention over tiles of one text's queries, after any norms and rope."""

import math
from typing import Any, NamedTuple

import numpy as np

from gpucore import Tensor, dtypes, ops
from gpucore_cpu.native import Pointer, Program, Step, jit, simd, task
from gpucore_cpu.ops.common import ceil_div, optional, rows_at_once
from gpucore_cpu.ops.flash import KEY_BLOCK, LARGEST_HEAD, Flash, absorb, begin, finish, new_state, score
from gpucore_cpu.ops.norm import Scaling
from gpucore_cpu.ops.rope import Pairs, Turns, set_angles, turn_head

_ONE = np.float32(1)


class _Heads(NamedTuple):
    """Each token's query heads, then its key heads, then its value heads."""

    values: Any
    token_step: int
    head_step: int
    queries: int  # how many heads
    keys: int


class _Scoring(NamedTuple):
    scale: float
    before: int  # a token sees those that are less than this behind it
    after: int  # and ahead
    bias: Any
    reach: int


def _serves(call: ops.Call) -> bool:
    size = call.qkv.shape[1] // (call.heads + 2 * (call.kv_heads or call.heads))
    turns = not (call.rope or call.q_norm or call.k_norm) or Pairs.of(size, call.rope).served
    return bool(call.qkv.dtype == dtypes.float32 and size <= LARGEST_HEAD and turns)


@ops.encoder_attention.implement(backend="cpu", when=_serves, supports=ops.encoder_attention.extensions)
def by_tiles(
    qkv: Tensor,
    spans: Tensor,
    heads: int,
    bias: Tensor | None,
    *,
    kv_heads: int | None,
    scale: float | None,
    causal: bool,
    window: int,
    rope: ops.Rope | None,
    q_norm: ops.Norm | None,
    k_norm: ops.Norm | None,
    out: Tensor,
) -> None:
    tokens, size = len(out), out.shape[1] // heads
    source, flash = _Heads(qkv, qkv.shape[1], size, heads, kv_heads or heads), Flash(size)
    steps: list[Step] = []
    if rope or q_norm or k_norm:  # the copy has each head's tokens together, which suits a long text
        room = qkv.device.empty(qkv.shape, name="turned heads")
        copy = source._replace(values=room, token_step=size, head_step=tokens * size)
        arguments = Pairs.of(size, rope), source, spans, Turns.of(rope), Scaling.of(q_norm), Scaling.of(k_norm), copy
        steps.append(_turn.bind(tokens, *arguments, grain=rows_at_once(qkv.shape[1])))
        source = copy
    before, reach = int(window or tokens), 0 if bias is None else bias.shape[1] // 2
    scale = size**-0.5 if scale is None else float(scale)
    scoring = _Scoring(scale, before, 1 if causal else before, optional(bias), reach)
    steps.append(_attend.bind(ceil_div(tokens, flash.width) * heads, flash, source, spans, tokens, scoring, out))
    out.device.submit(Program(steps))


@task
def _turn(
    start: int, stop: int, pairs: Pairs, source: _Heads, spans: Pointer, turns: Turns, q_norm: Scaling, k_norm: Scaling,
    target: _Heads,
) -> None:  # fmt: skip
    angles = simd.scratch(np.float32, pairs.size)
    for token in range(start, stop):
        set_angles(pairs, turns, np.float32(token - simd.clamp(spans[2 * token], 0, token)), angles)
        for head in range(source.queries + 2 * source.keys):
            given = source.values + token * source.token_step + head * source.head_step
            placed = target.values + token * target.token_step + head * target.head_step
            if head < source.queries + source.keys:
                turn_head(pairs, given, q_norm if head < source.queries else k_norm, angles, _ONE, placed)
            else:
                for at in range(0, pairs.size, 16):
                    simd.store(placed + at, simd.load(given + at, 16))


@task
def _attend(
    start: int, stop: int, flash: Flash, qkv: _Heads, spans: Pointer, tokens: int, scoring: _Scoring, out: Pointer
) -> None:
    """Each text's queries are cut into tiles. An item is a head, and the tiles that begin in a run of tokens."""
    width, heads, step, reach = flash.width, qkv.queries, qkv.token_step, scoring.reach
    state, sources, targets = new_state(flash), simd.scratch(np.int64, width), simd.scratch(np.int64, width)
    runs, lanes = (tokens + width - 1) // width, simd.scratch(np.int32, width)
    for lane in range(width):
        lanes[lane] = lane
    for item in range(start, stop):
        # Items go in the order of memory.
        head, near = (
            (item // runs, item % runs * width) if step < qkv.head_step else (item % heads, item // heads * width)
        )
        keys = qkv.values + (heads + head * qkv.keys // heads) * qkv.head_step
        values, following = keys + qkv.keys * qkv.head_step, near
        for token in range(near, simd.minimum(near + width, tokens)):
            if token < following or not _begins_tile(flash, spans, token, tokens):
                continue
            first, end = _span_of(spans, token, tokens)
            count = _tile_size(flash, spans, token, first, end, tokens)
            following = token + count
            for lane in range(width):
                query = token + simd.minimum(lane, count - 1)
                sources[lane], targets[lane] = query * step, query * heads * flash.size
            begin(flash, state, qkv.values + head * qkv.head_step, sources, scoring.scale)
            first, end = (
                simd.maximum(first, token - scoring.before + 1),
                simd.minimum(end, following - 1 + scoring.after),
            )
            for key in range(first, end, KEY_BLOCK):
                run = simd.minimum(end - key, KEY_BLOCK)
                score(flash, state, keys + key * step, step, run)
                for row in range(run if simd.present(scoring.bias) else 0):
                    for lane in range(count):
                        distance = simd.clamp(key + row - token - lane, -reach, reach)
                        state.scores[row * width + lane] += scoring.bias[head * (2 * reach + 1) + reach + distance]
                if following - key > scoring.before or key + run - token > scoring.after:
                    for row in range(run):
                        age, at = simd.load(lanes, width) + (token - key - row), state.scores + row * width
                        seen = (age < scoring.before) & (age > -scoring.after)
                        simd.store(at, simd.where(seen, simd.load(at, width), -math.inf))
                absorb(flash, state, values + key * step, step, run)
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
