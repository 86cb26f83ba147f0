"""`encoder_attention`: every token attends within its own text, among texts packed end to end. Nothing is cached."""

import math
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array
from gpucore.core.errors import ShapeMismatch
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.checking import Example
from gpucore.ops.dispatch.implementation import Call
from gpucore.ops.dispatch.launching import WILD, block_size, in_groups, portable_kernel, row_group, sample
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import Spec, expect
from gpucore.ops.transformer.attention import expect_heads
from gpucore.ops.transformer.norm import Norm, rms_arguments
from gpucore.ops.transformer.rope import Rope

_QUERIES_AT_ONCE = 256  # bounds the definition's scores

_attend = portable_kernel("transformer/encoder_attention.cu")
_turn = portable_kernel("transformer/turn_heads.cu")


def spans_of(counts: Sequence[int] | Array) -> Array:
    """For texts of `counts` tokens laid end to end: each one's first token and the one after its last, [texts, 2]."""
    spans = np.empty((len(counts), 2), np.int32)
    np.subtract(np.add.accumulate(counts, out=spans[:, 1]), counts, out=spans[:, 0])
    return spans


def _definition(
    qkv: Array,
    spans: Array,
    heads: int,
    bias: Array | None = None,
    *,
    kv_heads: int | None = None,
    scale: float | None = None,
    causal: bool = False,
    window: int = 0,
    rope: Rope | None = None,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
) -> Array:
    """Scaled dot-product attention within each text, [tokens, heads * head size].

    A row of qkv holds a token's query heads, then its key heads, then its value heads. The same row of spans
    [tokens, 2] gives the first token of its text and the one after the last. A span is cut to the tokens that there
    are, and widened to hold its own. A token's position counts from the start of its span.

    Queries and keys get an RMS norm, if given, and then rope. With fewer `kv_heads`, neighbouring query heads share one
    (GQA). Scores are multiplied by `scale`, which is by default 1 / sqrt(head size). bias [heads, 2 * reach + 1] then
    adds to each the entry `reach + key - query`, or beyond its ends the nearest. A token sees only those that are less
    than a `window` away, if there is one, and with `causal` none after itself.
    """
    tokens, kv_heads, own = len(qkv), kv_heads or heads, np.arange(len(qkv))
    size = qkv.shape[1] // (heads + 2 * kv_heads)
    firsts, ends = spans[:, 0].clip(0, own), spans[:, 1].clip(own + 1, tokens)
    q, k, v = np.split(qkv.astype(np.float32).reshape(tokens, -1 if tokens else 0, size), [heads, heads + kv_heads], 1)
    q, k = q_norm.apply(q) if q_norm else q, k_norm.apply(k) if k_norm else k
    if rope:
        q, k = rope.apply(q, own - firsts), rope.apply(k, own - firsts)
    q = q * np.float32(size**-0.5 if scale is None else scale)

    out, before = np.empty((tokens, heads, size), np.float32), window or tokens
    after = 1 if causal else before
    for first, end in np.unique(np.stack([firsts, ends], 1), axis=0):
        members = first + np.flatnonzero((firsts[first:end] == first) & (ends[first:end] == end))
        for run in np.split(members, range(_QUERIES_AT_ONCE, len(members), _QUERIES_AT_ONCE)):
            seen = slice(max(first, run[0] - before + 1), min(end, run[-1] + after))
            keys, values = (part[seen].swapaxes(0, 1).repeat(heads // kv_heads, 0) for part in (k, v))
            scores, offsets = q[run].swapaxes(0, 1) @ keys.mT, own[seen] - run[:, None]
            if bias is not None:
                scores += bias.take(bias.shape[1] // 2 + offsets, 1, mode="clip")
            scores = np.where((offsets > -before) & (offsets < after), scores, -np.inf)
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            out[run] = (weights @ values / weights.sum(-1, keepdims=True)).swapaxes(0, 1)
    return out.reshape(tokens, heads * size)


def _result(
    qkv: Tensor,
    spans: Tensor,
    heads: int,
    bias: Tensor | None,
    *,
    kv_heads: int | None,
    scale: float | None,
    causal: bool,
    window: int,
    rope: Rope | None,
    q_norm: Norm | None,
    k_norm: Norm | None,
) -> Spec:
    tokens, columns = expect("qkv", qkv, (None, None), dtypes.float32, dtypes.float16).shape
    expect("spans", spans, (tokens, 2), dtypes.int32)
    kv_heads = heads if kv_heads is None else kv_heads
    counted = all(isinstance(count, int) and 0 < count <= columns for count in (heads, kv_heads))
    if not counted or heads % kv_heads or columns % (heads + 2 * kv_heads):
        raise ShapeMismatch(
            f"qkv is {columns} wide, which does not suit {heads!r} equal heads over {kv_heads!r} KV heads"
        )
    size = columns // (heads + 2 * kv_heads)
    expect_heads(size, rope, window, q_norm, k_norm)
    if size % 2 and (rope or q_norm or k_norm):
        raise ShapeMismatch(f"rope and norms take heads of an even size, not {size}")
    if bias is not None and expect("bias", bias, (heads, None), dtypes.float32).shape[1] % 2 == 0:
        raise ShapeMismatch(f"bias has shape {list(bias.shape)}, but its rows must be of odd length")
    return Spec((tokens, heads * size), qkv.dtype)


def example(
    rng: "np.random.Generator", counts: list[int], shape: tuple[int, int, int], dtype: Any, **options: Any
) -> Example:
    """Texts of `counts` tokens. `shape` is the heads, the KV heads and their size."""
    heads, kv_heads, size = shape
    qkv = sample(rng, (sum(counts), (heads + 2 * kv_heads) * size), dtype)
    return Example(qkv, spans_of(counts).repeat(counts, 0), heads, kv_heads=kv_heads, **options)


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
        yield example(rng, [150, 1, 33, 70], (2, 2, 64), dtype, rope=Rope.sample(64), window=17)  # ModernBERT's
        yield Example(sample(rng, (41, 192), dtype), spans, 1, rope=Rope.sample(64), window=9)

    def normed(size: int) -> dict[str, Any]:
        return {"rope": Rope.sample(size), "q_norm": Norm.sample(rng, size), "k_norm": Norm.sample(rng, size)}

    yield example(rng, [3, 140, 20], (4, 2, 128), dtypes.float32, causal=True, **normed(128))  # Qwen3's
    yield example(rng, [90, 5], (3, 1, 256), dtypes.float32, window=40, scale=0.05, **normed(256))  # Gemma's
    partial = Rope.sample(16, interleaved=True, magnitude=1.1)
    yield example(rng, [7, 80], (2, 1, 32), dtypes.float32, causal=True, window=35, rope=partial)
    yield example(rng, [7, 40], (2, 1, 32), dtypes.float32, causal=True, bias=sample(rng, (2, 5)))


def _has_own_scale(call: Call) -> bool:
    size = call.qkv.shape[1] // (call.heads + 2 * (call.kv_heads or call.heads))
    return call.scale is not None and not math.isclose(call.scale, size**-0.5)


_EXTENSIONS: dict[str, Callable[[Call], object]] = {
    "kv_heads": lambda call: call.kv_heads not in (None, call.heads),
    "scale": _has_own_scale,
    **{name: attrgetter(name) for name in ("causal", "window", "rope", "q_norm", "k_norm")},
}
encoder_attention = Op("encoder_attention", _definition, _result, examples=_examples, extensions=_EXTENSIONS)


@encoder_attention.portable(supports=_EXTENSIONS)
def by_query(
    qkv: Tensor,
    spans: Tensor,
    heads: int,
    bias: Tensor | None,
    *,
    kv_heads: int | None,
    scale: float | None,
    causal: bool,
    window: int,
    rope: Rope | None,
    q_norm: Norm | None,
    k_norm: Norm | None,
    out: Tensor,
) -> None:
    tokens, kv_heads, size = len(out), kv_heads or heads, out.shape[1] // heads
    turned = qkv
    if rope or q_norm or k_norm:
        turned = qkv.device.empty((tokens, (heads + kv_heads) * size), name="queries and keys")
        rotation = (
            (rope.frequencies, len(rope.frequencies), rope.interleaved, rope.magnitude) if rope else (None, 0, 0, 1)
        )
        norms = rms_arguments(q_norm) + rms_arguments(k_norm)
        group = row_group(qkv.device, size)
        turn = in_groups(_turn.specialize(T=qkv.dtype), qkv.device, tokens * (heads + kv_heads), group)
        turn(qkv, spans, tokens, heads, kv_heads, size, *rotation, *norms, turned, group)
    before = min(window or tokens, tokens)
    mask, reach = (before, 1 if causal else before), 0 if bias is None else bias.shape[1] // 2
    scoring = size**-0.5 if scale is None else scale, bias, reach
    attend = _attend.specialize(T=qkv.dtype, TURNED=turned.dtype, HEAD=size)
    attend(
        turned,
        turned.shape[1],
        qkv,
        kv_heads,
        spans,
        *mask,
        *scoring,
        out,
        tokens,
        threads=(tokens, heads),
        block=(block_size(qkv.device, attend, most=64), 1),
    )
