"""The first half of `attention`: norms and rope on queries and keys, and the write to the cache."""

from typing import Any

import attrs
import numpy as np

from gpucore import Tensor, ops
from gpucore_cpu.native import Pointer, Step, Tile, inline, jit, simd, task
from gpucore_cpu.ops.common import optional, rows_at_once
from gpucore_cpu.ops.norm import moments

PAGE = ops.PAGE


@attrs.frozen(cache_hash=True)
class _Pairs:
    """Where the two numbers that turn together lie in a head."""

    size: int
    interleaved: bool


def rope_step(
    qkv: Tensor, cache: ops.KVCache, batch: ops.Batch, rope: ops.Rope, scale: float, norms: tuple[Any, Any], out: Tensor
) -> Step:
    """Fills the cache, and leaves the scaled queries in `out`, with zeros for padding."""
    _, kv_heads, _, size = cache.keys.shape
    q_norm, k_norm = (norm or ops.Norm(None) for norm in norms)
    return _rope.bind(
        len(qkv),
        *(_Pairs(size, rope.interleaved), qkv.view(), out.view(), out.shape[1] // size, kv_heads),
        *(cache.keys.view(), cache.values.view()),
        *(batch.positions.view(), batch.tables.view(), *batch.tables.shape, optional(batch.starts, np.int32)),
        *(rope.frequencies.view(), float(rope.magnitude), float(scale)),
        *(optional(q_norm.weight), float(q_norm.epsilon), optional(k_norm.weight), float(k_norm.epsilon)),
        grain=rows_at_once(qkv.shape[1]),
    )


@task
def _rope(
    start: int, stop: int, pairs: _Pairs, qkv: Pointer, out: Pointer, heads: int, kv_heads: int,
    keys: Pointer, values: Pointer,
    positions: Pointer, tables: Pointer, sequences: int, pages: int, starts: Pointer,
    frequencies: Pointer, magnitude: float, scale: float,
    q_weight: Pointer, q_epsilon: float, k_weight: Pointer, k_epsilon: float,
) -> None:  # fmt: skip
    size = pairs.size
    turns, turned = simd.scratch(np.float32, pairs.size), simd.scratch(np.float32, pairs.size)
    for token in range(start, stop):
        row, queries, position = (
            qkv + token * (heads + 2 * kv_heads) * size,
            out + token * heads * size,
            positions[token],
        )
        if position < 0 or (simd.present(starts) and token >= starts[sequences]):
            for at in range(heads * size):
                queries[at] = 0
            continue
        sequence = sequence_of(token, starts, sequences) if simd.present(starts) else token
        slot = (tables[sequence * pages + position // PAGE] * kv_heads * PAGE + position % PAGE) * size
        for at in range(0, size // 2, 8):
            cos, sin = simd.cos_sin(simd.load(frequencies + at, 8) * position)
            simd.store(turns + 2 * at, cos * magnitude)
            simd.store(turns + 2 * at + 8, sin * magnitude)
        for head in range(heads + kv_heads):
            x, query = row + head * size, head < heads
            weight, epsilon, factor = (q_weight, q_epsilon, scale) if query else (k_weight, k_epsilon, np.float32(1))
            if simd.present(weight):
                factor *= moments(x, size, 0, epsilon)[1]
                for at in range(0, size, 16):
                    simd.store(turned + at, simd.load(x + at, 16) * simd.load(weight + at, 16))
                x = turned
            for at in range(0, size // 2, 8):
                _turn(
                    pairs,
                    x,
                    queries + head * size if query else turned,
                    at,
                    simd.load(turns + 2 * at, 8, 2, 8) * factor,
                )
            if not query:
                stored = slot + (head - heads) * PAGE * size
                for at in range(0, size, 16):
                    simd.store(keys + stored + at, simd.to_half(simd.load(turned + at, 16)))
                    simd.store(values + stored + at, simd.to_half(simd.load(row + (head + kv_heads) * size + at, 16)))


@jit
def sequence_of(token: int, starts: Pointer, sequences: int) -> int:
    """The last sequence to start at or before a token."""
    low, high = 0, sequences
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if starts[middle] <= token else (low, middle)
    return low


@inline
def _turn(pairs: _Pairs, source: Pointer, target: Pointer, at: Any, turn: Tile) -> None:
    """Eight pairs, from the one numbered `at`."""
    if pairs.interleaved:
        a, b = simd.deinterleave(simd.load(source + 2 * at, 16))
    else:
        a, b = simd.load(source + at, 8), simd.load(source + at + pairs.size // 2, 8)
    a, b = a * turn[0] - b * turn[1], a * turn[1] + b * turn[0]
    if pairs.interleaved:
        simd.store(target + 2 * at, simd.interleave(a, b))
    else:
        simd.store(target + at, simd.stack([a, b]), pairs.size // 2)
