"""`pool`: one vector for each text, from those of its tokens."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array
from gpucore.core.errors import InvalidArgument, suggest
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.checking import Example
from gpucore.ops.dispatch.launching import FLOATS, WILD, portable_kernel, sample, slow_in_numpy
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import Spec, expect

_kernel = portable_kernel("transformer/pool.cu", overlap=True)

MODES: dict[str, Callable[[Array], Array]] = {  # in the kernel's order
    "mean": lambda rows: rows.mean(0, np.float32),
    "max": lambda rows: rows.max(0),
    "first": lambda rows: rows[0],
    "last": lambda rows: rows[-1],
}


def _definition(x: Array, spans: Array, mode: str = "mean") -> Array:
    """For (first, end) in spans [texts, 2]: the mean, max, first or last of x[first:end]; zeros if it is empty.

    A span is first cut to the rows that x has.
    """
    out = np.zeros((len(spans), x.shape[1]), np.float32)
    for row, (first, end) in zip(out, spans.clip(0, len(x)), strict=True):
        if first < end:
            row[:] = MODES[mode](x[first:end])
    return out


def _result(x: Tensor, spans: Tensor, mode: str) -> Spec:
    if mode not in MODES:
        raise InvalidArgument(suggest("mode", str(mode), MODES))
    texts = len(expect("spans", spans, (None, 2), dtypes.int32))
    return Spec((texts, expect("x", x, (None, None), *FLOATS).shape[1]), dtypes.float32)


def _examples(rng: "np.random.Generator") -> Iterator[Example]:
    spans = np.array(
        [[0, 1], [1, 40], [43, 70], [0, 0], [9, 2], [-3, 5], [68, 99], *itertools.permutations(WILD, 2)], np.int32
    )
    for mode in MODES:
        yield Example(sample(rng, (72, 45)), spans, mode)
        yield Example(sample(rng, (70, 384), dtypes.float16), spans, mode)


pool = Op("pool", _definition, _result, examples=_examples)


@pool.portable(beats_numpy=slow_in_numpy)
def by_column(x: Tensor, spans: Tensor, mode: str, out: Tensor) -> None:
    _kernel.specialize(T=x.dtype)(x, *x.shape, spans, list(MODES).index(mode), out, out.size, threads=out.size)
