"""The best k, kept in a heap that borrows the result's own indices. Its keys order as results do, the worst on top."""

from typing import Any

import numpy as np

from gpucore import Tensor, ops
from gpucore_cpu.native import Pointer, inline, jit, simd, task
from gpucore_cpu.ops.common import optional, rows_at_once
from gpucore_cpu.ops.search_scores import Pairing, scored

_EMPTY = -(1 << 63)
_AHEAD = 4  # rows between one that is scored and one that is fetched
_LOWEST = np.finfo(np.float32).min


@ops.topk.implement(backend="cpu", when=lambda call: call.x.dtype == "float32" and call.k and call.x.size)
def by_heap(x: Tensor, k: int, out: tuple[Tensor, Tensor]) -> None:
    width = x.shape[-1]
    x.device.submit(_topk.bind(x.size // width, x, *out, width, min(k, width), grain=rows_at_once(width)))


@task
def _topk(start: int, stop: int, x: Pointer, values: Pointer, indices: Pointer, width: int, k: int) -> None:
    for row in range(start, stop):
        _select(x + row * width, width, indices + row * k, k)
        _unload(indices + row * k, k, values + row * k)


@ops.rescore.implement(backend="cpu")
def by_query(
    queries: Tensor, vectors: Tensor, metric: str, bounds: tuple[Tensor, ...], k: int, limit: int,
    allowed: Tensor | None, out: tuple[Tensor, ...],
) -> None:  # fmt: skip
    arrays = optional(allowed, np.uint8), queries, vectors, *bounds, *out
    sizes = *vectors.shape, bounds[0].shape[1], k, limit
    queries.device.submit(_rescore.bind(len(queries), *arrays, *sizes, Pairing(1, 1, metric == "l2")))


@task
def _rescore(
    start: int, stop: int, allowed: Pointer, queries: Pointer, vectors: Pointer,
    all_best: Pointer, all_rest: Pointer, all_depths: Pointer, scores: Pointer, indices: Pointer, unsettled: Pointer,
    rows: int, width: int, buckets: int, k: int, limit: int, pairing: Pairing,
) -> None:  # fmt: skip
    for query in range(start, stop):
        best, rest, depths = all_best + query * buckets, all_rest + query * buckets, all_depths + query * buckets
        q, heap = queries + query * width, indices + query * k
        _select(best, buckets, heap, k)
        floor = _LOWEST
        if _value(heap[0]) > floor:  # k rows score this much, so no row bounded below it is wanted
            floor = np.float32(np.inf)
            for seed in range(k):
                later = _label(heap[simd.minimum(seed + _AHEAD, k - 1)])
                _fetch(vectors + (depths[later] * buckets + later) * width, width)
                row = depths[_label(heap[seed])] * buckets + _label(heap[seed])
                score = _LOWEST
                if row < rows and _is_allowed(allowed, row):
                    score = simd.maximum(scored(q, 1, vectors + row * width, 1, width, pairing), _LOWEST)
                floor = simd.minimum(floor, score)

        doubtful, deepest, deep_buckets = 0, rows // buckets, rows % buckets
        for bucket in range(buckets):
            members, whole = deepest + (bucket < deep_buckets), rest[bucket] >= floor
            doubtful += members if whole else (best[bucket] >= floor) & (depths[bucket] < members)
        unsettled[query] = doubtful > limit
        for i in range(k):
            heap[i] = _EMPTY
        waiting, found = simd.scratch(np.int64, _AHEAD), 0  # rows on their way from memory
        for bucket in range(0 if doubtful > limit else buckets):
            if not (best[bucket] >= floor or rest[bucket] >= floor):
                continue
            row = bucket if rest[bucket] >= floor else depths[bucket] * buckets + bucket
            end = rows if rest[bucket] >= floor else simd.minimum(row + 1, rows)
            while row < end:
                if _is_allowed(allowed, row):
                    _fetch(vectors + row * width, width)
                    if found >= _AHEAD:
                        _offer_row(heap, k, q, vectors, waiting[found % _AHEAD], width, pairing)
                    waiting[found % _AHEAD] = row
                    found += 1
                row += buckets
            floor = simd.maximum(_value(heap[0]), floor)
        for i in range(simd.minimum(found, _AHEAD)):
            _offer_row(heap, k, q, vectors, waiting[i], width, pairing)
        _unload(heap, k, scores + query * k)


@jit
def _is_allowed(allowed: Pointer, row: int) -> Any:
    return not simd.present(allowed) or allowed[row // 8] >> row % 8 & 1 != 0


@jit
def _fetch(row: Pointer, width: int) -> None:
    for i in range(0, simd.minimum(width, 512), 16):
        simd.prefetch(row + i, level=2)


@jit
def _offer_row(heap: Pointer, k: int, query: Pointer, vectors: Pointer, row: int, width: int, pairing: Pairing) -> None:
    _offer(heap, k, _key(scored(query, 1, vectors + row * width, 1, width, pairing), row))


@inline
def _flipped(bits: Any) -> Any:
    """Between a float's bits and an int32 that orders as the float does, in either direction."""
    return bits ^ bits >> 31 & 0x7FFFFFFF


@inline
def _key(value: Any, label: Any) -> Any:
    rank = simd.where(value == value, _flipped((value + 0).view(np.int32)), 1 - 2**31)
    return rank.astype(np.int64) << 32 | 0xFFFFFFFF - label.astype(np.int64)


@inline
def _value(key: Any) -> Any:
    """NaN for an empty place."""
    return _flipped((key >> 32).astype(np.int32)).view(np.float32)


@inline
def _label(key: Any) -> Any:
    return simd.where(key == _EMPTY, -1, 0xFFFFFFFF - (key & 0xFFFFFFFF))


@jit
def _offer(heap: Pointer, size: int, key: int) -> None:
    """Put `key` in place of the worst, if it is better."""
    if key <= heap[0]:
        return
    at, child = 0, 1
    while child < size:
        child += child + 1 < size and heap[child + 1] < heap[child]
        if heap[child] >= key:
            break
        heap[at] = heap[child]
        at, child = child, 2 * child + 1
    heap[at] = key


@jit
def _select(x: Pointer, width: int, heap: Pointer, k: int) -> None:
    for i in range(k):
        heap[i] = _EMPTY
    for first in range(0, width, 32):
        if first + 32 > width or simd.bitmask(simd.load(x + first, 32) <= _value(heap[0])) != 0xFFFFFFFF:
            for i in range(first, simd.minimum(first + 32, width)):
                _offer(heap, k, _key(x[i], i))


@jit
def _unload(heap: Pointer, k: int, values: Pointer) -> None:
    """Turn a heap into indices and values, best first."""
    for size in range(k - 1, -1, -1):
        worst = heap[0]
        _offer(heap, size, heap[size])
        values[size], heap[size] = _value(worst), _label(worst)
