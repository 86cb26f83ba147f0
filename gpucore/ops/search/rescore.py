"""`rescore`: the exact best rows, from the few that a scan's bounds leave in doubt."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array
from gpucore.core.errors import InvalidArgument
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.checking import Example
from gpucore.ops.dispatch.launching import block_size, fitted, portable_kernel, row_group
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import Spec, expect
from gpucore.ops.search.merge_topk import ranked_specs
from gpucore.ops.search.scan_sketch import Bounds, bounds_specs, scan_sketch
from gpucore.ops.search.scoring import LINEAR_METRICS, as_bits, expect_count, expect_metric, expect_operands, from_bits
from gpucore.ops.search.similarity import similarity
from gpucore.ops.search.sketch_rows import Sketch
from gpucore.ops.search.topk import select, topk

_kernels = [portable_kernel("search/rescore.cu", name) for name in ("score_seeds", "list_rows", "score_listed")]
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

    An unsettled query would have had more than `limit` rows to score. Its indices are -1, as are those for which no
    allowed row is left, and their scores mean nothing. A depth that names no row singles out none.
    Bounds that do not hold may lose rows, and not the same ones in every implementation.
    """
    scores, indices = np.zeros((len(queries), k), np.float32), np.full((len(queries), k), -1)
    unsettled = np.zeros(len(queries), np.uint8)
    buckets, usable = bounds[0].shape[1], from_bits(allowed, len(vectors))
    depth, bucket = np.divmod(np.arange(len(vectors)), buckets)
    for i, (query, best, rest, depths) in enumerate(zip(queries[:, None], *bounds, strict=True)):
        tops, chosen = topk.definition(best, k)
        floor, seeds = np.finfo(np.float32).min, depths[chosen] * np.int64(buckets) + chosen
        if tops[-1] > floor and seeds.max() < len(vectors) and usable[seeds].all():
            # k rows score this much, so no row bounded below it is wanted.
            floor = np.fmax(floor, similarity.definition(query, vectors[seeds], metric).min())
        rows = np.flatnonzero((rest[bucket] >= floor) | ((depth == depths[bucket]) & (best[bucket] >= floor)))
        unsettled[i] = len(rows) > limit
        if not unsettled[i]:
            rows = rows[usable[rows]]
            found, order = topk.definition(similarity.definition(query, vectors[rows], metric)[0], k)
            scores[i, : len(found)], indices[i, : len(found)] = found, rows[order]
    return scores, indices, unsettled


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


def _examples(rng: "np.random.Generator") -> Iterator[Example]:
    for metric, share, k in [("dot", 1, 5), ("l2", 0.6, 12), ("dot", 0.04, 20)]:
        # Whole numbers, so that scores tie exactly. The zero query ties on every row.
        queries, vectors = (rng.integers(-3, 4, (rows, 37)).astype(np.float32) for rows in (3, 700))
        queries[1], allowed = 0, as_bits(rng.permutation(700) < 700 * share)
        best, rest, depths = scan_sketch.definition(
            queries, Sketch(vectors, metric), 96 if share > 0.5 else 32, allowed
        )
        yield Example(queries, vectors, metric, (best + 2, rest + 2, depths), k, 600, allowed)
    for rows, share in [(100, 1), (100, 0.02), (9, 1)]:  # the last has buckets with no row
        queries, vectors = (rng.integers(-3, 4, (count, 37)).astype(np.float32) for count in (5, rows))
        queries[4, 0], allowed = np.nan, as_bits(rng.permutation(rows) < rows * share)
        bounds = np.array([[1e9], [np.inf], [np.nan], [-np.inf], [1e9]], np.float32).repeat(16, 1)
        depths = rng.choice(np.array([0, 6, 7, 255], np.uint8), bounds.shape)
        yield Example(queries, vectors, "dot", (bounds, bounds, depths), 4, 100, allowed)


def _compare(got: Any, wanted: Any, example: Example) -> str | None:
    found = wanted[1] >= 0
    same = np.array_equal(got[0][found], wanted[0][found], equal_nan=True)
    same = same and all(map(np.array_equal, got[1:], wanted[1:]))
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
    group, units = row_group(device, width), device.info.units
    variants = (kernel.specialize(METRIC=metric.upper(), GROUP=group) for kernel in _kernels)
    (seed, gather, score), group = fitted(device, *variants, most=group, constant="GROUP")
    block = block_size(device, seed, gather, score)
    (tops, chosen), seeds, counts = topk(bounds[0], k), device.empty((count, k)), device.empty(count, dtypes.int32)
    grid = -(-k * group // block), count
    operands = queries, vectors, width, allowed
    seed(*operands, rows, bounds[2], buckets, chosen, k, tops, seeds, counts, grid=grid, block=block)

    scores, listed = topk.allocate(device, ranked_specs((count, limit)))
    blocks = max(8 * units // max(count, 1), units // 8, 1)  # for each query
    grid = min(blocks, -(-buckets // block)), count
    gather(*bounds, buckets, rows, seeds, k, limit, listed, counts, grid=grid, block=block)
    score(*operands, listed, counts, limit, scores, out[2], grid=(blocks, count), block=block)
    select(scores, listed, counts, out[:2])
