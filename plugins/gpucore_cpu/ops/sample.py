"""`sample`, with no sort: each filter is a floor on the scores, found by bisection."""

import math
from typing import Any

import numpy as np

from gpucore import Tensor, ops
from gpucore_cpu.native import Pointer, Tile, inline, jit, simd, task, thread_count
from gpucore_cpu.ops.common import ceil_div, workspace

_MOST_ALTERNATIVES = 128  # each takes a pass over the logits
_LANES = 16
_INFINITY = 0x7F800000  # its bits
_HOPELESS = 20.0  # the noise spans less than this, so a token this far behind never wins


@ops.sample.implement(backend="cpu", when=lambda call: call.alternatives <= _MOST_ALTERNATIVES)
def by_bisection(logits: Tensor, sampler: ops.Sampler, alternatives: int, out: tuple[Tensor, Tensor]) -> None:
    sequences, vocabulary = logits.shape
    workers = min(sequences, thread_count())
    work = workspace(logits.device, "sampling", workers * 2 * ceil_div(vocabulary, _LANES) * _LANES)
    tensors = logits, sampler.options, sampler.seeds, sampler.seen, sampler.positions, sampler.tokens, *out, work
    logits.device.submit(_sample.bind(workers, *tensors, sequences, workers, vocabulary, 1 + alternatives))


@task
def _sample(
    start: int, stop: int, logits: Pointer, options: Pointer, seeds: Pointer, seen: Pointer, positions: Pointer,
    tokens: Pointer, ids: Pointer, logprobs: Pointer, work: Pointer, sequences: int, workers: int, count: int,
    columns: int,
) -> None:  # fmt: skip
    """An item is a worker's share of the sequences. A run of items needs only the first one's part of `work`."""
    padded = (count + _LANES - 1) // _LANES * _LANES
    for sequence in range(start * sequences // workers, stop * sequences // workers):
        row, chosen, marks = logits + sequence * count, ids + sequence * columns, seen + sequence * ((count + 31) // 32)
        scores, position = work + start * 2 * padded, positions[sequence]
        finite, peak = _survey(row, count, scores)
        if position < 0 or not finite or not _hold(options + sequence * 5):
            _decline(chosen, logprobs + sequence * columns, columns, position)
            continue
        masses = simd.full(0, np.float32, _LANES)
        for at in range(0, padded, _LANES):
            masses += simd.exp(simd.load(scores + at, _LANES) - peak)
        for column in range(1, columns):
            chosen[column] = _best(scores, padded)
            scores[chosen[column]] = -math.inf
        for column in range(1, columns):
            scores[chosen[column]] = row[chosen[column]]
        token = _choose(scores, padded, options + sequence * 5, marks, _key(seeds[sequence], position))
        if token < 0:
            _decline(chosen, logprobs + sequence * columns, columns, position)
            continue
        chosen[0], tokens[sequence], positions[sequence] = token, token, position + 1
        marks[token // 32] |= 1 << token % 32
        for column in range(columns):
            logprobs[sequence * columns + column] = row[chosen[column]] - peak - simd.log(simd.total(masses))


@jit
def _hold(options: Pointer) -> Any:
    """Whether a token can be chosen under them."""
    finite = simd.bitmask(simd.absolute(simd.load(options, 8, count=5)) < math.inf) == 0xFF
    return finite and options[0] >= 0 and options[3] <= 1 and options[4] > 0


@jit
def _decline(ids: Pointer, logprobs: Pointer, columns: int, position: int) -> None:
    for column in range(columns):
        ids[column], logprobs[column] = 0 if position < 0 else -1, 0


@jit
def _survey(logits: Pointer, count: int, scores: Pointer) -> tuple[Any, Any]:
    """Copy the logits, padded with minus infinity. Gives whether all are finite, and the largest."""
    peaks, sizes = simd.full(-math.inf, np.float32, _LANES), simd.full(0, np.int32, _LANES)
    for at in range(0, count, _LANES):
        values = simd.load(logits + at, _LANES, count=count - at)
        sizes = simd.maximum(simd.bitcast(simd.absolute(values), np.int32), sizes)
        values = simd.where(simd.within(_LANES, count - at), values, -math.inf)
        peaks = simd.maximum(values, peaks)
        simd.store(scores + at, values)
    return simd.largest(sizes) < _INFINITY, simd.largest(peaks)


@jit
def _best(scores: Pointer, count: int) -> Any:
    """The first of the largest."""
    peaks, places = simd.full(-math.inf, np.float32, _LANES), simd.full(0, np.int32, _LANES)
    for at in range(0, count, _LANES):
        values = simd.load(scores + at, _LANES)
        places = simd.where(values > peaks, simd.iota(_LANES) + at, places)
        peaks = simd.maximum(values, peaks)
    return -simd.largest(-simd.where(peaks == simd.largest(peaks), places, count))


@jit
def _choose(scores: Pointer, count: int, options: Pointer, seen: Pointer, key: Any) -> Any:
    """Spoils `scores`, and as many floats after them. -1 if the penalty makes the best overflow."""
    temperature, top_k, top_p, min_p, penalty = options[0], options[1], options[2], options[3], options[4]
    if penalty != 1:
        for at in range(0, count, _LANES):
            values, marks = simd.load(scores + at, _LANES), simd.iota(_LANES) + at % 32
            marked = simd.full(seen[at // 32], np.int32, _LANES) >> marks & 1 != 0
            simd.store(
                scores + at, simd.where(marked, simd.where(values > 0, values / penalty, values * penalty), values)
            )
    best = _best(scores, count)
    if not -math.inf < scores[best] < math.inf:
        return -1
    if temperature == 0:
        return best

    peak, weights = scores[best], scores + count
    for at in range(0, count, _LANES):
        simd.store(scores + at, (peak - simd.load(scores + at, _LANES)) / temperature)  # how far each is behind
        simd.store(weights + at, simd.full(1, np.float32, _LANES))
    limit = np.float32(math.inf)
    if 1 <= top_k < count:
        limit = _limit_for(scores, weights, count, np.float32(int(top_k)))
    if top_p < 1:
        for at in range(0, count, _LANES):
            simd.store(weights + at, simd.exp(-simd.load(scores + at, _LANES)))
        limit = _limit_for(scores, weights, count, top_p * _mass(scores, weights, count, limit))
    limit = simd.minimum(limit, _HOPELESS)
    if min_p > 0:
        limit = simd.minimum(limit, -simd.log(min_p))

    for at in range(0, count, _LANES):
        behind = simd.load(scores + at, _LANES)
        values = simd.full(-math.inf, np.float32, _LANES)
        if simd.bitmask(behind <= limit):
            values = simd.where(behind <= limit, _gumbel(key, simd.iota(_LANES) + at) - behind, values)
        simd.store(scores + at, values)
    return _best(scores, count)


@jit
def _mass(behind: Pointer, weights: Pointer, count: int, limit: Any) -> Any:
    sums = simd.full(0, np.float32, _LANES)
    for at in range(0, count, _LANES):
        sums += simd.where(simd.load(behind + at, _LANES) <= limit, simd.load(weights + at, _LANES), 0)
    return simd.total(sums)


@jit
def _limit_for(behind: Pointer, weights: Pointer, count: int, mass: Any) -> Any:
    """The least limit that keeps so much mass. Positive floats are in the order of their bits."""
    low, high = 0, _INFINITY
    while low < high:
        middle = (low + high) // 2
        if _mass(behind, weights, count, _from_bits(middle)) >= mass:
            high = middle
        else:
            low = middle + 1
    return _from_bits(low)


@inline
def _from_bits(bits: Any) -> Any:
    return simd.convert(bits, np.int32).view(np.float32)


@inline
def _key(seed: Tile, position: Tile) -> Tile:
    return _mix(_mix(seed) + position.astype(np.uint32))


@inline
def _gumbel(key: Tile, ids: Tile) -> Tile:
    uniform = ((_mix(ids.view(np.uint32) * 0x9E3779B9 + key) >> 9).view(np.int32).astype(np.float32) + 0.5) / (1 << 23)
    return -simd.log(-simd.log(uniform))


def _mix(bits: Tile) -> Tile:
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
        bits = (bits ^ bits >> shift) * factor
    return bits
