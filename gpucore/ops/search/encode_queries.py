"""`encode_queries`: the queries' side of the bound that `scan_sketch` computes."""

from collections.abc import Iterator

import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array, bfloat16
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.checking import Example
from gpucore.ops.dispatch.launching import portable_kernel
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import Spec, expect
from gpucore.ops.search.scoring import LINEAR_METRICS, by_wide_groups, expect_metric

_kernel = portable_kernel("search/encode_queries.cu")
_TINY = 2.0**-55  # a floor for lengths and steps, whose square is still a normal float32


def _definition(queries: Array, centre: Array, metric: str, ratio: int = 128) -> tuple[Array, Array]:
    """int8 codes, padded to 16 a row, and terms [count, 4], about a sketch's centre [2, width]: a mean, its direction.

    No row scores above terms @ (step * (its codes @ these codes), bias, radius, 1), where step, bias and radius are the
    row's, and step * its codes is no longer than `ratio` radii. docs/internals/search.md has the proof.
    It holds for queries that have passed `admit_rows`.
    """

    def length(x: Array) -> Array:
        return np.asarray(np.sqrt(np.vecdot(x, x)) + _TINY)

    # The CPU runs this. A matrix product would wake BLAS's threads, which then compete with the scan.
    q, (mean, direction) = queries.astype(np.float64), centre.astype(np.float64)
    width, slack = q.shape[1], (q.shape[1] + 32) * 2.0**-22
    share = np.vecdot(q, direction) if metric == "dot" else np.ones(len(q))
    p = q - np.outer(share, direction if metric == "dot" else mean)
    exact_step = (np.abs(p).max(1, initial=_TINY) / 127).astype(np.float32)
    step = bfloat16.decode((exact_step.view(np.uint32) + 0xFFFF >> 16).astype(np.uint16))
    codes = np.zeros((len(q), -(-width // 16) * 16), np.int8)
    codes[:, :width] = np.rint(p / step[:, None])
    reach = (length(p) + ratio * length(p - step[:, None] * codes[:, :width])) * (1 + slack)
    if metric == "dot":
        doubt = slack * length(q)
        terms = [step, share, reach + doubt * (ratio + 1), np.vecdot(q, mean) + doubt * length(mean) + 2.0**-100]
    else:
        terms = [2 * step, share, 2 * reach, np.vecdot(p, p) * (slack - 1) + 2.0**-100]
    return codes, np.stack(terms, 1, dtype=np.float32)


def _result(queries: Tensor, centre: Tensor, metric: str, ratio: int) -> tuple[Spec, Spec]:
    count, width = expect("queries", queries, (None, None), dtypes.float32).shape
    expect("centre", centre, (2, width), dtypes.float32)
    expect_metric(metric, LINEAR_METRICS)
    return Spec((count, -(-width // 16) * 16), dtypes.int8), Spec((count, 4), dtypes.float32)


def _examples(rng: "np.random.Generator") -> Iterator[Example]:
    for metric, width in zip(LINEAR_METRICS, (100, 300), strict=True):
        # Eighths, so that every sum is exact and no code depends on how one was rounded.
        queries, centre = (rng.integers(-9, 10, (rows, width)).astype(np.float32) / 8 for rows in (5, 2))
        yield Example(queries, centre, metric, 32)


encode_queries = Op("encode_queries", _definition, _result, examples=_examples)


@encode_queries.portable()
def by_row(queries: Tensor, centre: Tensor, metric: str, ratio: int, out: tuple[Tensor, Tensor]) -> None:
    by_wide_groups(_kernel, queries, METRIC=metric.upper())(queries, centre, *queries.shape, ratio, *out)
