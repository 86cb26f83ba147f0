"""`attention`: a decoder's causal attention over a paged cache, with QK norms, rope and the cache write."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import attrs
import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array
from gpucore.core.errors import InvalidArgument, ShapeMismatch
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.checking import Example
from gpucore.ops.dispatch.launching import WILD, by_rows, is_gpu, portable_kernel, ragged, sample
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import Spec, expect
from gpucore.ops.transformer.norm import Norm, expect_norm, rms_arguments

PAGE = 64  # tokens in a page of the cache
_QUERIES_AT_ONCE = 256  # bounds the definition's scores
_LARGEST_HEAD = 512  # for the portable kernels
_UNSPLIT_PAGES = 8  # a cache this short is not split between blocks, which would take a second launch to merge

_place, _alone, _join = (
    portable_kernel("transformer/attention.cu", name) for name in ("place_heads", "attend_alone", "join_splits")
)
_together = portable_kernel("transformer/attention_blocks.cu")


@attrs.frozen
class KVCache:
    """One layer's keys and values, each float16 [pages, KV heads, PAGE, head size].

    Slots past the end of a sequence may hold anything, NaN included.
    """

    keys: Any
    values: Any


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
class Rope:
    """Turns pair i of a head by `position * frequencies[i]`, and multiplies it by `magnitude`."""

    frequencies: Any  # float32 [head size / 2]
    interleaved: bool = False  # pair i is elements 2i and 2i + 1, instead of element i of each half
    magnitude: float = 1.0

    def apply(self, x: Array, positions: Array) -> Array:
        """The definition, for x [tokens, heads, head size]."""
        angles = positions.astype(np.float32)[:, None, None] * self.frequencies
        cos, sin = np.cos(angles) * self.magnitude, np.sin(angles) * self.magnitude
        half = len(self.frequencies)
        a, b = (np.s_[..., ::2], np.s_[..., 1::2]) if self.interleaved else (np.s_[..., :half], np.s_[..., half:])
        turned = np.empty_like(x)
        turned[a], turned[b] = x[a] * cos - x[b] * sin, x[a] * sin + x[b] * cos
        return turned


def _definition(
    qkv: Array,
    cache: KVCache,
    batch: Batch,
    rope: Rope,
    *,
    scale: float,
    window: int = 0,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
) -> Array:
    """Each token's attention, float32 [tokens, heads * head size], over its sequence up to and including itself.

    A row of qkv, float32, holds the token's query heads, then its key heads, then its value heads. Queries and keys
    get an RMS norm, if given, and then rope. Keys and values go into the cache. Neighbouring query heads share a KV
    head (GQA). Scores are multiplied by `scale`. With a `window`, a token sees only that many, itself included.
    """
    pages, kv_heads, _, size = cache.keys.shape
    q, k, v = np.split(qkv.reshape(len(qkv), -1, size), [-2 * kv_heads, -kv_heads], axis=1)
    q = rope.apply(q_norm.apply(q) if q_norm else q, batch.positions) * np.float32(scale)
    k = rope.apply(k_norm.apply(k) if k_norm else k, batch.positions)
    out = np.zeros_like(q)
    starts = range(len(qkv) + 1) if batch.starts is None else np.maximum.accumulate(batch.starts).clip(0, len(qkv))
    placed = (batch.positions >= 0) & (batch.positions // PAGE < batch.tables.shape[1])
    for table, (first, end) in zip(batch.tables.clip(0, pages - 1), itertools.pairwise(starts), strict=True):
        tokens = first + np.flatnonzero(placed[first:end])
        slots = table[batch.positions[tokens] // PAGE], slice(None), batch.positions[tokens] % PAGE
        cache.keys[slots], cache.values[slots] = k[tokens], v[tokens]
        for start in range(0, len(tokens), _QUERIES_AT_ONCE):
            run = tokens[start : start + _QUERIES_AT_ONCE]
            out[run] = _attend(q[run], batch.positions[run], cache, table, window)
    return out.reshape(len(qkv), -1)


def _attend(q: Array, positions: Array, cache: KVCache, table: Array, window: int) -> Array:
    seen = np.arange(max(positions.min() - window + 1, 0) if window else 0, positions.max() + 1)
    keys, values = (
        part[table[seen // PAGE], :, seen % PAGE].astype(np.float32).swapaxes(0, 1)[:, None]
        for part in (cache.keys, cache.values)
    )
    queries = q.swapaxes(0, 1).reshape(len(keys), -1, len(q), q.shape[2])  # [KV heads, group, tokens, size]
    age = positions[:, None] - seen
    scores = np.where((age >= 0) & (age < (window or np.inf)), queries @ keys.swapaxes(2, 3), -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    mixed: Array = weights @ values / weights.sum(-1, keepdims=True)
    return mixed.reshape(-1, len(q), q.shape[2]).swapaxes(0, 1)


def _result(
    qkv: Tensor,
    cache: KVCache,
    batch: Batch,
    rope: Rope,
    *,
    scale: float,
    window: int,
    q_norm: Norm | None,
    k_norm: Norm | None,
) -> Spec:
    tokens, width = expect("qkv", qkv, (None, None), dtypes.float32).shape
    pages, kv_heads, _, size = expect("cache.keys", cache.keys, (None, None, PAGE, None), dtypes.float16).shape
    expect("cache.values", cache.values, cache.keys.shape, dtypes.float16)
    if not pages:
        raise ShapeMismatch("the cache has no pages")
    if not kv_heads * size or size % 2 or width % (kv_heads * size) or width < 3 * kv_heads * size:
        raise ShapeMismatch(f"qkv is {width} wide, which does not suit {kv_heads} KV heads of an even size, {size}")
    expect("batch.positions", batch.positions, (tokens,), dtypes.int32)
    expect("batch.tables", batch.tables, (tokens if batch.starts is None else None, None), dtypes.int32)
    if batch.starts is not None:
        expect("batch.starts", batch.starts, (len(batch.tables) + 1,), dtypes.int32)
    expect("rope.frequencies", rope.frequencies, (size // 2,), dtypes.float32)
    if not isinstance(window, int | np.integer) or not 0 <= window < 2**31:
        raise InvalidArgument(f"window is a number of tokens below 2**31, or 0 for all, not {window!r}")
    for name, norm in [("q_norm", q_norm), ("k_norm", k_norm)]:
        if norm is not None:
            expect_norm(name, norm, size)
            if not norm.is_rms:
                raise InvalidArgument(f"{name} must be an RMS norm, with no bias")
    return Spec((tokens, width - 2 * kv_heads * size), dtypes.float32)


def _example(
    rng: "np.random.Generator",
    shape: tuple[int, int, int],
    cached: list[int],
    new: list[int] | None = None,
    *,
    normed: bool = False,
    window: int = 0,
    **rope: Any,
) -> Example:
    """Sequences with `cached` tokens each, or -1 for padding, that get one more or a prefill of `new`."""
    heads, kv_heads, size = shape
    counts = new or [1] * len(cached)
    needed = [-(-(old + count) // PAGE) for old, count in zip(cached, counts, strict=True)]
    free = iter(rng.permutation(sum(needed)) + 1)
    tables = np.zeros((len(cached), max(needed) + 1), np.int32)
    stored = np.full((2, sum(needed) + 1, kv_heads, PAGE, size), np.nan, np.float16)
    for table, pages, old in zip(tables, needed, cached, strict=True):
        table[:pages] = list(itertools.islice(free, pages))
        past = np.arange(old)
        stored[:, table[past // PAGE], :, past % PAGE] = rng.standard_normal((len(past), 2, kv_heads, size))
    positions = [old + index for old, count in zip(cached, counts, strict=True) for index in range(count)]
    starts = np.cumsum([0, *new], dtype=np.int32) if new else None
    batch = Batch(np.array(positions + [-1] * (3 if new else 0), np.int32), tables, starts)
    qkv = sample(rng, (len(batch.positions), (heads + 2 * kv_heads) * size))
    turns = Rope((1e4 ** -np.linspace(0, 1, size // 2)).astype(np.float32), **rope)
    norms = {"q_norm": Norm.sample(rng, size), "k_norm": Norm.sample(rng, size)} if normed else {}
    return Example(qkv, KVCache(*stored), batch, turns, scale=size**-0.5, window=window, **norms)


def _wild_example(rng: "np.random.Generator", positions: list[int], starts: list[int] | None = None) -> Example:
    """Four sequences, of which the first and the last have entries that name no page."""
    tables = np.array([[WILD[2], 1], [2, 3], [4, 5], [6, WILD[1]]], np.int32)
    batch = Batch(np.array(positions, np.int32), tables, None if starts is None else np.array(starts, np.int32))
    cache = KVCache(*rng.standard_normal((2, 8, 1, PAGE, 64)).astype(np.float16))
    turns = Rope((1e4 ** -np.linspace(0, 1, 32)).astype(np.float32))
    return Example(sample(rng, (len(positions), 4 * 64)), cache, batch, turns, scale=0.125)


def _examples(rng: "np.random.Generator") -> Iterator[Example]:
    for cached, new in [([0], None), ([700], None), ([63, 64, -1, 130], None), ([0, 70, 0, 128], [75, 9, 0, 1])]:
        yield _example(rng, (8, 2, 128), cached, new, interleaved=True)
        yield _example(rng, (3, 1, 64), cached, new, magnitude=1.1)
        yield _example(rng, (2, 1, 256), cached, new, normed=True, window=40)
    yield _example(rng, (7, 1, 128), [200], normed=True)
    yield _example(rng, (2, 2, 80), [5, 66], interleaved=True)
    yield _example(rng, (2, 2, 80), [3], [7], interleaved=True)
    yield _example(rng, (2, 1, 32), [600, -1], normed=True, window=300)
    yield _example(rng, (2, 1, 20), [62, 0], [3, 2])
    yield _wild_example(rng, [5, 128, -2, 127])
    yield _wild_example(rng, [*WILD])
    scattered = [3, 70, -1, 9, *WILD, 126, 127, 128, 2, 65]
    for starts in [WILD[2], 4, 1, 8, WILD[1]], [2, -7, 99, 3, 5], [1, 1, 0, 3, 12]:
        yield _wild_example(rng, scattered, starts)


attention = Op("attention", _definition, _result, examples=_examples)


class _Paged(NamedTuple):
    """The cache and its page tables, as the portable kernels take them."""

    keys: Tensor
    values: Tensor
    cache_pages: int
    positions: Tensor
    tables: Tensor
    sequences: int
    table_width: int
    starts: Tensor | None


@attention.portable(when=lambda call: call.cache.keys.shape[3] <= _LARGEST_HEAD, tolerance=1e-3)  # a key's last bit
def place_then_attend(
    qkv: Tensor,
    cache: KVCache,
    batch: Batch,
    rope: Rope,
    *,
    scale: float,
    window: int,
    q_norm: Norm | None,
    k_norm: Norm | None,
    out: Tensor,
) -> None:
    device, tokens, pages = qkv.device, len(qkv), batch.tables.shape[1]
    cache_pages, kv_heads, _, size = cache.keys.shape
    heads = out.shape[1] // size
    paged = _Paged(
        cache.keys, cache.values, cache_pages, batch.positions, batch.tables, len(batch.tables), pages, batch.starts
    )
    rotation = rope.frequencies, rope.interleaved, rope.magnitude
    norms = rms_arguments(q_norm) + rms_arguments(k_norm)
    queries = device.empty(out.shape, name="queries")
    group, geometry = by_rows(device, tokens * (heads + 2 * kv_heads), size)
    _place(qkv, *paged, tokens, heads, kv_heads, size, *rotation, scale, *norms, queries, group, **geometry)

    uneven = ragged(size, cache.keys, cache.values)
    if not is_gpu(device):
        _alone(queries, *paged, tokens, heads, kv_heads, size, window, uneven, out, threads=tokens * heads, block=8)
        return
    # Heads share their reading of keys where there are blocks enough, or splits will make more.
    wanted = 4 * device.info.units
    few = pages <= _UNSPLIT_PAGES and tokens * heads < wanted
    together = 1 if few else max(count for count in range(1, 5) if heads // kv_heads % count == 0)
    to_fill = wanted * together // max(tokens * heads, 1)
    splits = 1 if pages <= _UNSPLIT_PAGES else max(min(pages // 2, to_fill), 1)
    parts = device.empty((tokens * heads, splits, size + 2), name="attention splits") if splits > 1 else out
    kernel = _together.specialize(SIZE=size, HEADS=together, RAGGED=uneven)
    kernel(queries, *paged, kv_heads, window, parts, grid=(tokens, heads // together, splits), block=128)
    if splits > 1:
        _join(parts, splits, size, out.size, out, threads=out.size, block=64)
