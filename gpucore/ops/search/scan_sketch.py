"""`scan_sketch`: upper bounds on scores, from a sketch alone."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array
from gpucore.core.errors import InvalidArgument
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.checking import Example
from gpucore.ops.dispatch.launching import block_size, is_gpu, portable_kernel
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import Spec
from gpucore.ops.search.encode_queries import encode_queries
from gpucore.ops.search.scoring import as_bits, expect_count, expect_operands
from gpucore.ops.search.similarity import similarity
from gpucore.ops.search.sketch_rows import Sketch

Bounds: TypeAlias = tuple[Tensor, Tensor, Tensor]  # best, rest and depths, each [queries, buckets]
MAX_DEPTH = 256  # rows in a bucket
MAX_ROWS = 1 << 30  # kernels number rows in int32
BUCKET_STEP = 16  # the buckets of a block

_kernel = portable_kernel("search/scan_sketch.cu")


def _by_depth(queries: Array, sketch: Sketch, buckets: int, allowed: Array | None) -> Array:
    """Scores as [queries, depth, buckets], with a spare depth of minus infinity."""
    scores = similarity.definition(queries, sketch.vectors, sketch.metric, allowed)
    spare = buckets + -scores.shape[1] % buckets
    return np.pad(scores, ((0, 0), (0, spare)), constant_values=-np.inf).reshape(len(queries), -1, buckets)


def _definition(
    queries: Array, sketch: Sketch, buckets: int, allowed: Array | None = None
) -> tuple[Array, Array, Array]:
    """`best`, `rest` and `depths`, each [queries, buckets]. Row r lies in bucket r % buckets at depth r // buckets.

    No allowed row of a bucket scores above `best`, and none but the one at `depths` above `rest`. Both are minus
    infinity if there is no such row. These are the tightest bounds; an implementation gives what its sketch can prove.
    They hold for queries and rows that have passed `admit_rows`.
    """
    scores = _by_depth(queries, sketch, buckets, allowed)
    ordered = np.sort(scores, 1)
    return ordered[:, -1], ordered[:, -2], scores.argmax(1).astype(np.uint8)


def bounds_specs(count: int, buckets: int, rows: int) -> tuple[Spec, Spec, Spec]:
    if expect_count("buckets", buckets, 1) % BUCKET_STEP or not 0 < rows <= min(buckets * MAX_DEPTH, MAX_ROWS):
        raise InvalidArgument(
            f"buckets come in multiples of {BUCKET_STEP} and hold up to {MAX_DEPTH} rows each, from 1 to {MAX_ROWS:,} "
            f"in all; {buckets} do not suit {rows} rows"
        )
    shape = count, buckets
    return Spec(shape, dtypes.float32), Spec(shape, dtypes.float32), Spec(shape, dtypes.uint8)


def _result(queries: Tensor, sketch: Sketch, buckets: int, allowed: Tensor | None) -> tuple[Spec, Spec, Spec]:
    if not isinstance(sketch, Sketch):
        raise InvalidArgument(f"sketch must come from ops.sketch_rows, unlike this {type(sketch).__name__}")
    expect_operands(queries, sketch.vectors, allowed)
    return bounds_specs(len(queries), buckets, len(sketch.vectors))


def _examples(rng: "np.random.Generator") -> Iterator[Example]:
    for count, rows, width, metric in [(1, 300, 100, "dot"), (3, 13, 64, "l2"), (9, 70, 48, "dot")]:
        queries, vectors = (1 + rng.standard_normal((size, width), np.float32) for size in (count, rows))
        yield Example(queries, Sketch(vectors, metric), 16, as_bits(rng.random(rows) < 0.7) if count < 9 else None)


def _compare(got: tuple[Array, Array, Array], wanted: Any, example: Example) -> str | None:
    (best, rest, depths), scores = got, _by_depth(*example.args)
    others = np.where(np.arange(scores.shape[1])[:, None] == depths[:, None], -np.inf, scores).max(1)
    leeway = 1.5 * np.nanstd(np.where(np.isfinite(scores), scores, np.nan), (1, 2))[:, None]
    if not ((best >= wanted[0]) & (rest >= others)).all():
        return "a row scores above its bound"
    return None if ((best <= wanted[0] + leeway) & (rest <= others + leeway)).all() else "a bound is too loose to use"


scan_sketch = Op("scan_sketch", _definition, _result, examples=_examples, compare=_compare)


@scan_sketch.portable(when=lambda call: call.sketch.layout == "int8")
def by_lanes(queries: Tensor, sketch: Sketch, buckets: int, allowed: Tensor | None, out: Bounds) -> None:
    centre, codes, terms = sketch.parts
    query_codes, query_terms = encode_queries(queries, centre, sketch.metric)
    count, (rows, stride) = len(queries), codes.shape
    lanes = 8 if is_gpu(queries.device) else 1
    at_once = 1 if count == 1 else 4 if count <= 4 else 8
    kernel = _kernel.specialize(QUERIES=at_once, LANES=lanes)
    block = block_size(queries.device, kernel, most=lanes * BUCKET_STEP)
    kernel(
        *(codes.reinterpret(dtypes.int32), terms, allowed, rows, stride // 16),
        *(query_codes.reinterpret(dtypes.int32), query_terms, count, buckets, *out),
        grid=buckets * lanes // block * -(-count // at_once),
        block=block,
    )
