"""`attention`: a decoder's causal attention over a paged cache, with QK norms, rope and the cache write."""

import itertools
from collections.abc import Iterator
from typing import Any, Literal

import attrs
import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array
from gpucore.core.errors import InvalidArgument, ShapeMismatch
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.checking import Example
from gpucore.ops.dispatch.launching import WILD, sample
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import Spec, expect
from gpucore.ops.transformer import kv_cache
from gpucore.ops.transformer.kv_cache import PAGE, KVCache, expect_cache
from gpucore.ops.transformer.norm import Norm, expect_norm
from gpucore.ops.transformer.rope import Rope, expect_rope

_QUERIES_AT_ONCE = 256  # bounds the definition's scores
_TIE = 5e-4  # of a code's step; float32's rounding moves a key by a fifth of this


@attrs.frozen
class Batch:
    """Which sequence each token belongs to, and where that sequence's pages are. All are int32.

    Without `starts`, token i is the next one of sequence i (decode). With it (prefill), sequence s has the tokens
    from `starts[s]` up to `starts[s + 1]`, which may be none. A start below an earlier one counts as that one.

    A token is padding if it is in no sequence, or if its table has no entry for its position, such as -1. Padding
    leaves the cache alone, and its result is zero. An entry that names no page of the cache means the nearest.
    No two tokens may write one slot, nor may one write what another sequence reads: either could come first.
    """

    positions: Any  # [tokens]
    tables: Any  # [sequences, most pages]; position p is in page `tables[s, p // PAGE]`, and spare entries are 0
    starts: Any = None  # [sequences + 1]


@attrs.frozen
class Temperature:
    """Sharpens attention far into a sequence: a token's scores are multiplied by `factors` of its position."""

    growth: float
    period: int  # in tokens

    def factors(self, positions: Array) -> Array:
        """What the queries at these positions are multiplied by."""
        factors: Array = 1 + self.growth * np.log1p(positions.clip(0) // self.period)
        return factors.astype(np.float32)


@attrs.frozen(kw_only=True)
class AttentionExtras:
    """What some families add to plain attention."""

    # Which heads a row of qkv holds. With "qk", the values are the keys as they are before their norm and rope.
    # With "q" nothing is written: an earlier call put these tokens in the cache.
    parts: Literal["qkv", "qk", "q"] = "qkv"
    gated: bool = False  # each query head is followed by as many gates, whose sigmoids multiply the head's result
    v_norm_epsilon: float | None = None  # gives the values an RMS norm, with no weight
    sinks: Any = None  # float32 [heads]: for each head one more score in the softmax, which has no value
    temperature: Temperature | None = None

    def row_heads(self, heads: int, kv_heads: int) -> int:
        """The width of a row of qkv, in heads."""
        return heads * (1 + self.gated) + kv_heads * (len(self.parts) - 1)


def _definition(
    qkv: Array,
    cache: KVCache,
    batch: Batch,
    rope: Rope | None,
    *,
    scale: float,
    window: int = 0,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
    extras: AttentionExtras | None = None,
) -> Array:
    """Each token's attention, float32 [tokens, heads * head size], over its sequence up to and including itself.

    A row of qkv, float32, holds the token's query heads, then its key heads, then its value heads. Queries and keys
    get an RMS norm and then rope, if given. Keys and values go into the cache. Neighbouring query heads share a KV
    head (GQA). Scores are multiplied by `scale`. With a `window`, a token sees only that many, itself included.
    """
    extras = extras or AttentionExtras()
    pages, kv_heads, _, size = cache.keys.shape
    row = qkv.reshape(len(qkv), qkv.shape[1] // size, size)
    q, kv = np.split(row, [row.shape[1] - extras.row_heads(0, kv_heads)], axis=1)
    q, gates = (q[:, ::2], q[:, 1::2]) if extras.gated else (q, None)
    k, v = _keys_and_values(kv, kv_heads, batch.positions, rope, k_norm, extras)

    q = q_norm.apply(q) if q_norm else q
    q = rope.apply(q, batch.positions) if rope else q
    q = q * np.float32(scale)
    if extras.temperature:
        q *= extras.temperature.factors(batch.positions)[:, None, None]

    out: Array = np.zeros_like(q)
    starts = range(len(qkv) + 1) if batch.starts is None else np.maximum.accumulate(batch.starts).clip(0, len(qkv))
    placed = (batch.positions >= 0) & (batch.positions // PAGE < batch.tables.shape[1])
    for table, (first, end) in zip(batch.tables.clip(0, pages - 1), itertools.pairwise(starts), strict=True):
        tokens = first + np.flatnonzero(placed[first:end])
        if extras.parts != "q":
            positions = batch.positions[tokens]
            kv_cache.write(cache, table[positions // PAGE], positions, k[tokens], v[tokens])
        for start in range(0, len(tokens), _QUERIES_AT_ONCE):
            run = tokens[start : start + _QUERIES_AT_ONCE]
            out[run] = _attend(q[run], batch.positions[run], cache, table, window, extras.sinks)
            if gates is not None:
                out[run] /= 1 + np.exp(-gates[run])
    return np.reshape(out, (len(qkv), q.shape[1] * size))


def _keys_and_values(
    kv: Array, kv_heads: int, positions: Array, rope: Rope | None, k_norm: Norm | None, extras: AttentionExtras
) -> tuple[Array, Array]:
    """What the heads after a row's queries become."""
    k, v = kv[:, :kv_heads], kv[:, -kv_heads:]
    k = k_norm.apply(k) if k_norm else k
    if extras.v_norm_epsilon is not None:
        v = Norm(np.float32(1), epsilon=extras.v_norm_epsilon).apply(v)
    return rope.apply(k, positions) if rope else k, v


def _attend(q: Array, positions: Array, cache: KVCache, table: Array, window: int, sinks: Array | None) -> Array:
    seen = np.arange(max(positions.min() - window + 1, 0) if window else 0, positions.max() + 1)
    keys, values = (part.swapaxes(0, 1)[:, None] for part in kv_cache.read(cache, table[seen // PAGE], seen))
    queries = q.swapaxes(0, 1).reshape(len(keys), -1, len(q), q.shape[2])  # [KV heads, group, tokens, size]
    age = positions[:, None] - seen
    scores = np.where((age >= 0) & (age < (window or np.inf)), queries @ keys.swapaxes(2, 3), -np.inf)
    sink = np.float32(-np.inf) if sinks is None else sinks.reshape(len(keys), -1, 1, 1)
    top = np.maximum(scores.max(-1, keepdims=True), sink)
    weights = np.exp(scores - top)
    mixed: Array = weights @ values / (weights.sum(-1, keepdims=True) + np.exp(sink - top))
    return mixed.reshape(-1, len(q), q.shape[2]).swapaxes(0, 1)


def _result(
    qkv: Tensor,
    cache: KVCache,
    batch: Batch,
    rope: Rope | None,
    *,
    scale: float,
    window: int,
    q_norm: Norm | None,
    k_norm: Norm | None,
    extras: AttentionExtras | None,
) -> Spec:
    tokens, width = expect("qkv", qkv, (None, None), dtypes.float32).shape
    _, kv_heads, _, size = expect_cache(cache)
    extras = _expect_extras(AttentionExtras() if extras is None else extras)
    heads = (width // max(size, 1) - extras.row_heads(0, kv_heads)) // extras.row_heads(1, 0)
    suits = kv_heads * size and size % 2 == 0 and heads > 0 and heads % kv_heads == 0
    if not suits or width != extras.row_heads(heads, kv_heads) * size:
        raise ShapeMismatch(f"qkv is {width} wide, which does not suit {kv_heads} KV heads of an even size, {size}")
    expect("batch.positions", batch.positions, (tokens,), dtypes.int32)
    expect("batch.tables", batch.tables, (tokens if batch.starts is None else None, None), dtypes.int32)
    if batch.starts is not None:
        expect("batch.starts", batch.starts, (len(batch.tables) + 1,), dtypes.int32)
    expect_heads(size, rope, window, q_norm, k_norm)
    if extras.sinks is not None:
        expect("extras.sinks", extras.sinks, (heads,), dtypes.float32)
    if extras.parts == "q" and (k_norm or extras.v_norm_epsilon is not None):
        raise InvalidArgument("qkv holds only queries, so there are no keys or values to normalise")
    return Spec((tokens, heads * size), dtypes.float32)


def expect_heads(size: int, rope: Rope | None, window: int, q_norm: Norm | None, k_norm: Norm | None) -> None:
    """Check the arguments that both attention ops have."""
    if rope is not None:
        expect_rope(rope, size)
    if not isinstance(window, int | np.integer) or not 0 <= window < 2**31:
        raise InvalidArgument(f"window is a number of tokens below 2**31, or 0 for all, not {window!r}")
    for name, norm in [("q_norm", q_norm), ("k_norm", k_norm)]:
        if norm is not None:
            expect_norm(name, norm, size)
            if not norm.is_rms:
                raise InvalidArgument(f"{name} must be an RMS norm, with no bias")


def _expect_extras(extras: AttentionExtras) -> AttentionExtras:
    if not isinstance(extras, AttentionExtras):
        raise InvalidArgument(f"extras must be an AttentionExtras(...), not {type(extras).__name__}")
    if extras.parts not in ("qkv", "qk", "q"):
        raise InvalidArgument(f"extras.parts is 'qkv', 'qk' or 'q', not {extras.parts!r}")
    if (temperature := extras.temperature) is not None:
        period = temperature.period if isinstance(temperature, Temperature) else None
        if not isinstance(period, int | np.integer) or not 0 < period < 2**31:
            raise InvalidArgument(f"extras.temperature needs a period of 1 to 2**31 - 1 tokens, not {temperature!r}")
    return extras


def _example(
    rng: "np.random.Generator",
    shape: tuple[int, int, int],
    cached: list[int],
    new: list[int] | None = None,
    *,
    normed: bool = False,
    window: int = 0,
    padding: int = 3,
    turned: int | None = None,
    extras: AttentionExtras | None = None,
    **rope: Any,
) -> Example:
    """Sequences with `cached` tokens each, or -1 for padding, that get one more or a prefill of `new`.

    A prefill ends with `padding`. Rope turns the first `turned` elements of a head, by default all.
    """
    heads, kv_heads, size = shape
    layout = extras or AttentionExtras()
    counts = new or [1] * len(cached)
    needed = [-(-(old + count) // PAGE) for old, count in zip(cached, counts, strict=True)]
    free = iter(rng.permutation(sum(needed)) + 1)
    tables = np.zeros((len(cached), max(needed) + 1), np.int32)
    stored = np.full((2, sum(needed) + 1, kv_heads, PAGE, size), np.nan, np.float16)
    for table, pages, old, count in zip(tables, needed, cached, counts, strict=True):
        table[:pages] = list(itertools.islice(free, pages))
        past = np.arange(old + count if layout.parts == "q" else old)
        stored[:, table[past // PAGE], :, past % PAGE] = rng.standard_normal((len(past), 2, kv_heads, size))
    positions = [old + index for old, count in zip(cached, counts, strict=True) for index in range(count)]
    starts = np.cumsum([0, *new], dtype=np.int32) if new else None
    batch = Batch(np.array(positions + [-1] * (padding if new else 0), np.int32), tables, starts)
    qkv = sample(rng, (len(batch.positions), layout.row_heads(heads, kv_heads) * size))
    turns = None if turned == 0 else Rope.sample(turned or size, **rope)
    options: dict[str, Any] = {"extras": extras} if extras else {}
    if normed:
        options["q_norm"] = Norm.sample(rng, size)
        options["k_norm"] = None if layout.parts == "q" else Norm.sample(rng, size)
    return Example(qkv, KVCache(*stored), batch, turns, scale=size**-0.5, window=window, **options)


def _in_int8(rng: "np.random.Generator", example: Example) -> Example:
    """The same call with an int8 cache, whose heads differ in size.

    A code that rounded the other way would hide real faults, so new heads that come close to a tie are drawn again.
    """
    qkv, cache, batch, rope = example.args
    _, kv_heads, _, size = cache.keys.shape
    extras = example.kwargs.get("extras") or AttentionExtras()
    stored = np.stack([cache.keys, cache.values], axis=3).astype(np.float32)
    scales = np.abs(stored).max(-1) / 127
    codes = np.rint(np.nan_to_num(stored / scales[..., None], nan=-128)).astype(np.int8)
    scales *= rng.uniform(0.5, 1, scales.shape)

    rows = qkv.dtype.decode(qkv.stored).copy()
    kv = rows.reshape(len(rows), -1, size)[:, -extras.row_heads(0, kv_heads) :]
    tokens = np.arange(0 if extras.parts == "q" else len(rows))
    while len(tokens):
        heads = _keys_and_values(
            kv[tokens], kv_heads, batch.positions[tokens], rope, example.kwargs.get("k_norm"), extras
        )
        close = (abs(kv_cache.in_steps(*heads)[0] % 1 - 0.5) < _TIE).any((2, 3))
        index, head = np.nonzero(np.tile(close, len(extras.parts) - 1))
        kv[tokens[index], head] = rng.standard_normal((len(index), size))
        tokens = tokens[close.any(1)]
    return Example(rows, KVCache(codes[:, :, :, 0], codes[:, :, :, 1], scales), batch, rope, **example.kwargs)


def _int8_examples(rng: "np.random.Generator") -> Iterator[Example]:
    """With the float16 cache that `_in_int8` replaces."""
    yield _example(rng, (8, 2, 128), [700, -1, 63], interleaved=True)
    yield _example(rng, (8, 2, 128), [0, 70], [75, 9], interleaved=True)
    yield _example(rng, (2, 1, 256), [130], normed=True, turned=64, extras=AttentionExtras(gated=True))
    yield _example(rng, (2, 1, 512), [60], [9], normed=True, extras=AttentionExtras(parts="qk", v_norm_epsilon=0.1))
    yield _example(rng, (2, 2, 80), [5, 66], window=40, extras=AttentionExtras(parts="q"))
    yield _example(rng, (2, 1, 20), [62, 0], [3, 2])
    yield _wild_example(rng, [5, 128, -2, 127])


def _extended_examples(rng: "np.random.Generator", cached: list[int], new: list[int] | None) -> Iterator[Example]:
    """As Qwen3.5, gpt-oss, Gemma 4's global and its last layers, and Ministral 3 have them."""
    yield _example(rng, (2, 1, 256), cached, new, normed=True, turned=64, extras=AttentionExtras(gated=True))
    yield _example(rng, (3, 1, 64), cached, new, window=40, extras=AttentionExtras(sinks=np.array([4, -1, 2], "f4")))
    yield _example(rng, (2, 1, 512), cached, new, normed=True, extras=AttentionExtras(parts="qk", v_norm_epsilon=0.1))
    yield _example(rng, (2, 1, 256), cached, new, normed=True, turned=0, extras=AttentionExtras(parts="q"))
    sharpened = AttentionExtras(temperature=Temperature(0.3, 32))
    yield _example(rng, (8, 2, 128), cached, new, turned=96, interleaved=True, magnitude=1.1, extras=sharpened)


def _wild_example(rng: "np.random.Generator", positions: list[int], starts: list[int] | None = None) -> Example:
    """Four sequences, of which the first and the last have entries that name no page."""
    tables = np.array([[WILD[2], 1], [2, 3], [4, 5], [6, WILD[1]]], np.int32)
    batch = Batch(np.array(positions, np.int32), tables, None if starts is None else np.array(starts, np.int32))
    cache = KVCache(*rng.standard_normal((2, 8, 1, PAGE, 64)).astype(np.float16))
    return Example(sample(rng, (len(positions), 4 * 64)), cache, batch, Rope.sample(64), scale=0.125)


def _examples(rng: "np.random.Generator") -> Iterator[Example]:
    for cached, new in [([0], None), ([700], None), ([63, 64, -1, 130], None), ([0, 70, 0, 128], [75, 9, 0, 1])]:
        yield _example(rng, (8, 2, 128), cached, new, interleaved=True)
        yield _example(rng, (3, 1, 64), cached, new, magnitude=1.1)
        yield _example(rng, (2, 1, 256), cached, new, normed=True, window=40)
    yield from _extended_examples(rng, [0, 600, -1], None)
    yield from _extended_examples(rng, [0, 60], [35, 9])
    yield _example(rng, (7, 1, 128), [200], normed=True)
    yield _example(rng, (2, 2, 80), [5, 66], interleaved=True)
    yield _example(rng, (2, 2, 80), [3], [7], interleaved=True)
    yield _example(rng, (2, 1, 32), [600, -1], normed=True, window=300)
    yield _example(rng, (2, 1, 20), [62, 0], [3, 2])
    everything = AttentionExtras(parts="qk", gated=True, v_norm_epsilon=0.1, sinks=np.array([3, -np.inf], "f4"))
    yield _example(rng, (2, 1, 32), [3, -1], turned=6, extras=everything)
    yield _wild_example(rng, [5, 128, -2, 127])
    yield _wild_example(rng, [*WILD])
    scattered = [3, 70, -1, 9, *WILD, 126, 127, 128, 2, 65]
    for starts in [WILD[2], 4, 1, 8, WILD[1]], [2, -7, 99, 3, 5], [1, 1, 0, 3, 12]:
        yield _wild_example(rng, scattered, starts)
    yield from (_in_int8(rng, example) for example in _int8_examples(rng))


_EXTENSIONS = {
    "partial_rope": lambda call: call.rope is None or 2 * len(call.rope.frequencies) < call.cache.keys.shape[3],
    "extras": lambda call: call.extras not in (None, AttentionExtras()),
    "int8_cache": lambda call: call.cache.scales is not None,
}
attention = Op("attention", _definition, _result, examples=_examples, extensions=_EXTENSIONS)
