"""`similarity` and `cosine_similarity`: the score of every pair of rows."""

from collections.abc import Iterator

import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array
from gpucore.core.errors import ShapeMismatch
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.checking import Example
from gpucore.ops.dispatch.launching import by_rows, fitted, portable_kernel, sample
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import Spec, expect
from gpucore.ops.search.scoring import METRICS, as_bits, expect_metric, expect_operands, from_bits

_by_pair, _by_tile = (portable_kernel("search/similarity.cu", name) for name in ("by_pair", "by_tile"))
_mend = portable_kernel("search/mend_cosines.cu")
_FEW_QUERIES = 2  # up to which a tile of queries would be nearly all padding
_TILE_ROWS = 128  # as in similarity.cu
_AT_ONCE = 1 << 20  # elements that the definition widens


def _definition(queries: Array, vectors: Array, metric: str = "dot", allowed: Array | None = None) -> Array:
    """The scores [count, rows] of queries [count, width] against vectors [rows, width]. Higher is nearer.

    "l2" gives minus the squared distance, and a zero vector has cosine 0. `allowed` has a bit for each row, as from
    `np.packbits(mask, bitorder="little")`; a row whose bit is clear scores minus infinity.
    """
    scores = np.empty((len(queries), len(vectors)), np.float32)
    q, step = queries.astype(np.float64), _AT_ONCE // max(vectors.shape[1], len(queries), 1) + 1
    for start in range(0, len(vectors), step):
        x = vectors[start : start + step].astype(np.float64)
        if metric == "l2":
            scores[:, start : start + step] = np.reshape([-np.square(x - each).sum(1) for each in q], (len(q), len(x)))
        elif metric == "dot":
            scores[:, start : start + step] = q @ x.T
        else:
            lengths = np.outer(np.linalg.norm(q, axis=1), np.linalg.norm(x, axis=1))
            scores[:, start : start + step] = q @ x.T / np.where(lengths == 0, 1, lengths)
    scores[:, ~from_bits(allowed, len(vectors))] = -np.inf
    return scores


def _result(queries: Tensor, vectors: Tensor, metric: str, allowed: Tensor | None) -> Spec:
    expect_metric(metric)
    expect_operands(queries, vectors, allowed)
    return Spec((len(queries), len(vectors)), dtypes.float32)


def _examples(rng: "np.random.Generator") -> Iterator[Example]:
    for metric in METRICS:
        vectors = rng.standard_normal((133, 21), np.float32)
        vectors[7] = 0
        yield Example(sample(rng, (2, 21)), vectors, metric, as_bits(rng.random(133) < 0.8))
        yield Example(sample(rng, (13, 21)), vectors[:30], metric, as_bits(rng.random(30) < 0.8))
    yield Example(sample(rng, (17, 8)), sample(rng, (130, 8)))


similarity = Op("similarity", _definition, _result, examples=_examples)


@similarity.portable()
def by_kernel(queries: Tensor, vectors: Tensor, metric: str, allowed: Tensor | None, out: Tensor) -> None:
    (count, rows), width = out.shape, vectors.shape[1]
    arguments = queries, vectors, allowed, count, rows, width, out
    if count <= _FEW_QUERIES:
        by_rows(_by_pair, out.device, count * rows, width, METRIC=metric.upper())(*arguments)
    else:
        tall = min(8, 1 << ((count - 1) // 16).bit_length())
        (kernel,), block = fitted(out.device, _by_tile.specialize(METRIC=metric.upper(), TALL=tall))
        tiles = -(-count // (block // 16 * tall)) * -(-rows // _TILE_ROWS)
        kernel(*arguments, grid=tiles, block=block)
    if metric == "cosine":
        _mend(queries, vectors, count, rows, width, out, threads=out.size)


def _cosine_definition(a: Array, b: Array) -> Array:
    """The cosine [..., rows] of each vector in a [..., width] with each row of b [rows, width]; 0 for a zero vector."""
    return _definition(a.reshape(-1, a.shape[-1]), b, "cosine").reshape(*a.shape[:-1], len(b))


def _cosine_result(a: Tensor, b: Tensor) -> Spec:
    if not expect("a", a, None, dtypes.float32).shape or not a.shape[-1]:
        raise ShapeMismatch(f"a has shape {list(a.shape)}, but needs a last axis with something on it")
    expect("b", b, (None, a.shape[-1]), dtypes.float32)
    return Spec((*a.shape[:-1], len(b)), dtypes.float32)


def _cosine_examples(rng: "np.random.Generator") -> Iterator[Example]:
    yield Example(sample(rng, (33,)), sample(rng, (70, 33)))
    yield Example(sample(rng, (2, 3, 8)), sample(rng, (5, 8)))
    extreme = (rng.standard_normal((6, 8)) * [[1e30], [1e20], [1], [1e-22], [1e-30], [0]]).astype(np.float32)
    yield Example(extreme[0], extreme)
    yield Example(extreme, extreme)


cosine_similarity = Op("cosine_similarity", _cosine_definition, _cosine_result, examples=_cosine_examples)


@cosine_similarity.implement(priority=1)
def by_similarity(a: Tensor, b: Tensor, out: Tensor) -> None:
    queries = a.reshape(-1, a.shape[-1])
    similarity(queries, b, "cosine", out=out.reshape(len(queries), len(b)))
