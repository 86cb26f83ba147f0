"""`merge_topk`: the best of two lists of results."""

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array
from gpucore.core.errors import ShapeMismatch
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.checking import Example
from gpucore.ops.dispatch.launching import portable_kernel
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import Spec, expect
from gpucore.ops.search.scoring import expect_count

Ranked: TypeAlias = tuple[Tensor, Tensor]  # values and their int64 labels, both [lists, length], highest first

merge_kernel = portable_kernel("search/merge_topk.cu")


def ranked_specs(shape: tuple[int, ...], dtype: dtypes.DType = dtypes.float32) -> tuple[Spec, Spec]:
    return Spec(shape, dtype), Spec(shape, dtypes.int64)


def _definition(
    a: tuple[Array, Array], b: tuple[Array, Array], k: int, first: int = 0, ids: Array | None = None
) -> tuple[Array, Array]:
    """The k highest of two results of `topk`, with the lowest index first among equals.

    An index i of b becomes ids[i], where `ids` ascends and its last stands for any beyond, or else first + i.
    A negative index pads a list, goes last and becomes -1. Lists that are not in `topk`'s order have no defined merge.
    """
    renamed = first + b[1] if ids is None else ids.take(b[1], mode="clip") if b[1].size else b[1]
    values, labels = np.hstack([a[0], b[0]]), np.hstack([a[1], np.where(b[1] < 0, -1, renamed)]).clip(-1)
    order = np.lexsort((labels, np.where(labels < 0, 0, -values), labels < 0))[:, :k]
    return np.take_along_axis(values, order, 1), np.take_along_axis(labels, order, 1)


def _result(a: Ranked, b: Ranked, k: int, first: int, ids: Tensor | None) -> tuple[Spec, Spec]:
    lists = len(expect("a", a[0], (None, None)))
    for name, (values, labels) in {"a": a, "b": b}.items():
        expect(f"{name}'s indices", labels, expect(name, values, (lists, None), dtypes.float32).shape, dtypes.int64)
    if ids is not None and not expect("ids", ids, (None,), dtypes.int64).size and b[1].size:
        raise ShapeMismatch("ids is empty, so b's indices have nothing to become")
    return ranked_specs((lists, min(expect_count("k", k), a[0].shape[1] + b[0].shape[1])))


def _examples(rng: "np.random.Generator") -> Iterator[Example]:
    def ranked(length: int) -> tuple[Array, Array]:
        values, indices = rng.integers(0, 9, (2, 3, length))
        return -np.sort(values).astype(np.float32), np.sort(indices)

    yield Example(ranked(7), ranked(30), 11, 1 << 40)
    yield Example(ranked(0), ranked(5), 9, ids=np.arange(9) ** 2)
    wild = np.array([[9, 7, 7, np.nan, 1, 8]], np.float32), np.array([[2**63 - 1, 1, 10**12, 0, -(2**63), -5]])
    yield Example(wild, wild, 12, ids=np.arange(3) * 5)


merge_topk = Op("merge_topk", _definition, _result, examples=_examples)


@merge_topk.portable()
def by_ranks(a: Ranked, b: Ranked, k: int, first: int, ids: Tensor | None, out: Ranked) -> None:
    lists, k = out[0].shape
    kernel, threads = merge_kernel.specialize(T=dtypes.float32), a[0].size + b[0].size
    renaming = first, ids, 0 if ids is None else len(ids)
    kernel(*a, a[0].shape[1], *b, b[0].shape[1], lists, 1, *renaming, k, *out, threads=threads)
