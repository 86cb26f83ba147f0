"""`rescore`: the exact best rows, from the few that a scan's bounds leave in doubt."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array
from gpucore.core.errors import InvalidArgument
from gpucore.core.tensor import Tensor
from gpucore.ops.checking import Example
from gpucore.ops.launching import by_rows, portable_kernel
from gpucore.ops.merge_topk import ranked_specs
from gpucore.ops.op import Op
from gpucore.ops.operands import Spec, expect
from gpucore.ops.scan_sketch import Bounds, bounds_specs, scan_sketch
from gpucore.ops.scoring import LINEAR_METRICS, as_bits, expect_count, expect_metric, expect_operands, from_bits
from gpucore.ops.similarity import similarity
from gpucore.ops.sketch_rows import Sketch
from gpucore.ops.topk import select, topk

_kernels = [portable_kernel("rescore.cu", name) for name in ("score_seeds", "list_rows", "score_listed")]
_BLOCK = 256
_MAX_QUERIES = 65535  # a grid's height


def _definition(
    queries: Array,
    vectors: Array,
    metric: str,
    bounds: tuple[Array, Array, Array],
    k: int,
    limit: int,
    allowed: Array | None = None,
) -> tuple[Array, Array, Array]:
    """`topk(similarity(...), k)` given the `bounds` from `scan_sketch`, and whether each query is left unsettled.

    At least k rows must be allowed. An unsettled query would have had more than `limit` rows to score. Its indices are
    -1, and its scores mean nothing.
    """
    scores, indices = np.zeros((len(queries), k), np.float32), np.full((len(queries), k), -1)
    buckets, usable = bounds[0].shape[1], from_bits(allowed, len(vectors))
    depth, bucket = np.divmod(np.arange(len(vectors)), buckets)
    for i, (query, best, rest, depths) in enumerate(zip(queries[:, None], *bounds, strict=True)):
        tops, chosen = topk.definition(best, k)
        floor = np.finfo(np.float32).min
        if tops[-1] > floor:  # k rows score this much, so no row bounded below it is wanted
            floor = similarity.definition(query, vectors[depths[chosen] * np.int64(buckets) + chosen], metric).min()
        rows = np.flatnonzero(np.where(depth == depths[bucket], best[bucket], rest[bucket]) >= floor)
        if len(rows) <= limit:
            rows = rows[usable[rows]]
            scores[i], order = topk.definition(similarity.definition(query, vectors[rows], metric)[0], k)
            indices[i] = rows[order]
    return scores, indices, (indices[:, 0] < 0).astype(np.uint8)


def _result(
    queries: Tensor, vectors: Tensor, metric: str, bounds: Bounds, k: int, limit: int, allowed: Tensor | None
) -> tuple[Spec, Spec, Spec]:
    expect_metric(metric, LINEAR_METRICS)
    expect_operands(queries, vectors, allowed)
    count, buckets = expect("bounds", bounds[0], (len(queries), None)).shape
    for tensor, spec in zip(bounds, bounds_specs(count, buckets, len(vectors)), strict=True):
        expect("bounds", tensor, spec.shape, spec.dtype)
    if expect_count("k", k, 1) > min(buckets, expect_count("limit", limit)) or count > _MAX_QUERIES:
        raise InvalidArgument(f"k must not pass the buckets or the limit, nor the queries {_MAX_QUERIES}")
    return *ranked_specs((count, k)), Spec((count,), dtypes.uint8)


def _examples(rng: np.random.Generator) -> Iterator[Example]:
    for metric, share, k in [("dot", 1, 5), ("l2", 0.6, 12), ("dot", 0.04, 20)]:
        # Whole numbers, so that scores tie exactly. The zero query ties on every row.
        queries, vectors = (rng.integers(-3, 4, (rows, 37)).astype(np.float32) for rows in (3, 700))
        queries[1], allowed = 0, as_bits(rng.permutation(700) < 700 * share)
        best, rest, depths = scan_sketch.definition(
            queries, Sketch(vectors, metric), 96 if share > 0.5 else 32, allowed
        )
        yield Example(queries, vectors, metric, (best + 2, rest + 2, depths), k, 600, allowed)


def _compare(got: Any, wanted: Any, example: Example) -> str | None:
    settled = wanted[2] == 0
    same = np.array_equal(got[0][settled], wanted[0][settled]) and all(map(np.array_equal, got[1:], wanted[1:]))
    return None if same else f"it gave {got}, not {wanted}"


rescore = Op("rescore", _definition, _result, examples=_examples, compare=_compare)


@rescore.portable()
def by_list(
    queries: Tensor,
    vectors: Tensor,
    metric: str,
    bounds: Bounds,
    k: int,
    limit: int,
    allowed: Tensor | None,
    out: tuple[Tensor, Tensor, Tensor],
) -> None:
    device, (rows, width), (count, buckets) = queries.device, vectors.shape, bounds[0].shape
    group, units = by_rows(device, k, width)[0], device.info.units
    seed, gather, score = (kernel.specialize(METRIC=metric.upper(), GROUP=group) for kernel in _kernels)
    (tops, chosen), seeds, counts = topk(bounds[0], k), device.empty((count, k)), device.empty(count, dtypes.int32)
    grid = -(-k * group // _BLOCK), count
    seed(queries, vectors, width, bounds[2], buckets, chosen, k, tops, seeds, counts, grid=grid, block=_BLOCK)

    scores, listed = topk.allocate(device, ranked_specs((count, limit)))
    blocks = max(8 * units // max(count, 1), units // 8, 1)  # for each query
    grid = min(blocks, -(-buckets // _BLOCK)), count
    gather(*bounds, buckets, rows, seeds, k, limit, listed, counts, grid=grid, block=_BLOCK)
    score(queries, vectors, width, allowed, listed, counts, limit, scores, out[2], grid=(blocks, count), block=_BLOCK)
    select(scores, listed, counts, out[:2])
