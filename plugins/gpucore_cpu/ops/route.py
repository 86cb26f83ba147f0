"""`route`: the logits in small tiles, and then each token's best."""

import math
from typing import Any, NamedTuple

import numpy as np

from gpucore import Tensor, ops
from gpucore_cpu.native import Pointer, Program, jit, simd, task
from gpucore_cpu.ops.common import ceil_div, optional, rows_at_once
from gpucore_cpu.ops.norm import norm_step

_TILE = 4  # tokens, and experts, whose logits are worked out together


class _Scoring(NamedTuple):
    top_k: int
    of_all: bool
    sigmoid: bool
    scales: Any


@ops.route.implement(backend="cpu")
def by_tiles(x: Tensor, router: ops.Router, out: tuple[Tensor, Tensor]) -> None:
    device, (tokens, width), experts = x.device, x.shape, len(router.weight)
    normed, logits = device.empty(x.shape) if router.norm else x, device.empty((tokens, experts), name="router logits")
    steps = [norm_step(x, router.norm, None, normed)] if router.norm else []
    tiles = ceil_div(tokens, _TILE) * ceil_div(experts, _TILE)
    arguments = normed, router.weight, optional(router.bias), tokens, experts, width, logits
    steps.append(_logits.bind(tiles, *arguments, grain=rows_at_once(width // _TILE)))
    kind = router.scoring
    scoring = _Scoring(router.top_k, kind == "softmax_of_all", kind == "sigmoid", optional(router.scales))
    steps.append(_choose.bind(tokens, logits, experts, scoring, *out, grain=rows_at_once(experts * router.top_k)))
    device.submit(Program(steps))


@task
def _logits(
    start: int, stop: int, x: Pointer, weight: Pointer, bias: Pointer, tokens: int, experts: int, width: int,
    out: Pointer,
) -> None:  # fmt: skip
    across = (experts + _TILE - 1) // _TILE
    for tile in range(start, stop):
        token, first = tile // across * _TILE, tile % across * _TILE
        for expert in range(first, simd.minimum(first + _TILE, experts)):
            sums = simd.full(0, np.float32, 32, _TILE)
            for at in range(0, width, 32):
                simd.prefetch(weight + (expert + 1) * width + at, 2)
                inputs = simd.load(x + token * width + at, 32, _TILE, width, count=width - at, height=tokens - token)
                sums = simd.fma(inputs, simd.load(weight + expert * width + at, 32, count=width - at), sums)
            logits = simd.total(sums) + (bias[expert] if simd.present(bias) else np.float32(0))
            simd.store(out + token * experts + expert, logits, experts, height=tokens - token)


@task
def _choose(
    start: int, stop: int, all_logits: Pointer, experts: int, scoring: _Scoring, all_ids: Pointer, all_scores: Pointer
) -> None:
    top_k = scoring.top_k
    for token in range(start, stop):
        logits, ids, scores = all_logits + token * experts, all_ids + token * top_k, all_scores + token * top_k
        _insert_best(logits, experts, ids, top_k)
        best, total = logits[ids[0]], simd.full(0, np.float32, 1)
        for rival in range(experts if scoring.of_all else top_k):
            total += simd.exp(logits[rival if scoring.of_all else ids[rival]] - best)
        for place in range(top_k):
            logit = logits[ids[place]]
            score = (
                np.float32(1) / (np.float32(1) + simd.exp(-logit))
                if scoring.sigmoid
                else simd.exp(logit - best) / total
            )
            scores[place] = score * scoring.scales[ids[place]] if simd.present(scoring.scales) else score


@jit
def _insert_best(logits: Pointer, experts: int, ids: Pointer, top_k: int) -> None:
    """An insertion sort that keeps only the first `top_k`."""
    for expert in range(experts):
        place, key = simd.minimum(expert, top_k), _rank(logits[expert])
        while place > 0 and key > _rank(logits[ids[place - 1]]):
            if place < top_k:
                ids[place] = ids[place - 1]
            place -= 1
        if place < top_k:
            ids[place] = expert


@jit
def _rank(logit: Any) -> Any:
    return logit if logit == logit else np.float32(-math.inf)
