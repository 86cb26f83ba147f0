"""`encoder_attention`: every token attends to the whole of its own text, among texts packed end to end."""

from collections.abc import Iterator, Sequence

import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array
from gpucore.core.errors import ShapeMismatch
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.checking import Example
from gpucore.ops.dispatch.launching import WILD, portable_kernel, sample
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import Spec, expect

_kernel = portable_kernel("transformer/encoder_attention.cu")


def spans_of(counts: Sequence[int] | Array) -> Array:
    """For texts of `counts` tokens laid end to end: each one's first token and the one after its last, [texts, 2]."""
    spans = np.empty((len(counts), 2), np.int32)
    np.subtract(np.add.accumulate(counts, out=spans[:, 1]), counts, out=spans[:, 0])
    return spans


def _definition(qkv: Array, spans: Array, heads: int, bias: Array | None = None) -> Array:
    """Scaled dot-product attention within each text.

    A row of qkv [tokens, 3 * width] is a token's query, key and value, each of `heads` equal parts. The same row of
    spans [tokens, 2] gives the first token of its text and the one after the last. bias [heads, 2 * reach + 1] adds
    to each score the entry `reach + key - query`, or beyond its ends the nearest.
    A span is cut to the tokens that there are, and widened to hold its own.
    """
    out = np.empty((len(qkv), qkv.shape[1] // 3), np.float32)
    own = np.arange(len(qkv))
    spans = np.stack([spans[:, 0].clip(0, own), spans[:, 1].clip(own + 1, len(qkv))], 1)
    for first, end in np.unique(spans, axis=0):
        count, members = end - first, (spans[first:end] == (first, end)).all(1)
        queries, keys, values = qkv[first:end].astype(np.float32).reshape(count, 3, heads, -1).transpose(1, 2, 0, 3)
        scores = queries @ keys.mT * keys.shape[-1] ** -0.5
        if bias is not None:
            scores += bias.take(bias.shape[1] // 2 + np.arange(count) - np.arange(count)[:, None], 1, mode="clip")
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = (weights @ values / weights.sum(-1, keepdims=True)).transpose(1, 0, 2).reshape(count, -1)
        out[first:end][members] = mixed[members]
    return out


def _result(qkv: Tensor, spans: Tensor, heads: int, bias: Tensor | None) -> Spec:
    tokens, columns = expect("qkv", qkv, (None, None), dtypes.float32, dtypes.float16).shape
    expect("spans", spans, (tokens, 2), dtypes.int32)
    if not isinstance(heads, int) or not 0 < heads <= columns or columns % (3 * heads):
        raise ShapeMismatch(f"qkv is {columns} wide, which is not three times {heads!r} equal heads")
    if bias is not None and expect("bias", bias, (heads, None), dtypes.float32).shape[1] % 2 == 0:
        raise ShapeMismatch(f"bias has shape {list(bias.shape)}, but its rows must be of odd length")
    return Spec((tokens, columns // 3), qkv.dtype)


def _examples(rng: "np.random.Generator") -> Iterator[Example]:
    for dtype in (dtypes.float32, dtypes.float16):
        for counts, heads, size, reach in [
            ([11], 12, 32, None),
            ([1, 70, 2, 1, 1, 16, 150, 33], 2, 32, None),
            ([40, 3, 129], 3, 64, 20),
            ([5, 18], 2, 26, 128),
        ]:
            qkv, spans = sample(rng, (sum(counts), 3 * heads * size), dtype), spans_of(counts).repeat(counts, 0)
            yield Example(qkv, spans, heads, reach and sample(rng, (heads, 2 * reach + 1)))
        spans = rng.choice([*WILD, -1, 0, 0, 9, 20, 41, 42], (41, 2)).astype(np.int32)
        yield Example(sample(rng, (41, 96), dtype), spans, 1, sample(rng, (1, 5)))


encoder_attention = Op("encoder_attention", _definition, _result, examples=_examples)


@encoder_attention.portable()
def by_query(qkv: Tensor, spans: Tensor, heads: int, bias: Tensor | None, out: Tensor) -> None:
    tokens, width = out.shape
    kernel = _kernel.specialize(T=qkv.dtype, HEAD=width // heads)
    reach = 0 if bias is None else bias.shape[1] // 2
    kernel(qkv, spans, bias, reach, out, tokens, threads=(tokens, heads), block=(64, 1))
