"""The first half of `attention`: norms and rope on queries and keys, and the write to the cache."""

from typing import Any, NamedTuple

import attrs
import numpy as np

from gpucore import Tensor, ops
from gpucore_cpu.native import Pointer, Step, Tile, inline, simd, task
from gpucore_cpu.ops.common import rows_at_once
from gpucore_cpu.ops.norm import Scaling, moments
from gpucore_cpu.ops.paging import Paged, sequence_of, slot_of

_ONE = np.float32(1)


@attrs.frozen(cache_hash=True)
class _Pairs:
    """Where the two numbers that turn together lie in a head."""

    size: int
    interleaved: bool


class _Turn(NamedTuple):
    frequencies: Any
    magnitude: float
    scale: float  # of queries
    q_norm: Scaling
    k_norm: Scaling


def rope_step(qkv: Tensor, paged: Paged, rope: ops.Rope, scale: float, norms: tuple[Any, Any], out: Tensor) -> Step:
    """Fills the cache, and leaves the scaled queries in `out`, with zeros for padding."""
    pairs = _Pairs(2 * len(rope.frequencies), rope.interleaved)
    turn = _Turn(rope.frequencies, float(rope.magnitude), float(scale), *map(Scaling.of, norms))
    return _rope.bind(len(qkv), pairs, qkv, paged, turn, out, grain=rows_at_once(qkv.shape[1]))


@task
def _rope(start: int, stop: int, pairs: _Pairs, qkv: Pointer, paged: Paged, turn: _Turn, out: Pointer) -> None:
    size, heads = pairs.size, paged.kv_heads * paged.group
    angles, spare = simd.scratch(np.float32, size), simd.scratch(np.float32, size)
    for token in range(start, stop):
        row, queries = qkv + token * (heads + 2 * paged.kv_heads) * size, out + token * heads * size
        sequence, position = sequence_of(paged, token), paged.positions[token]
        if sequence < 0:
            for at in range(heads * size):
                queries[at] = 0
            continue
        for at in range(0, size // 2, 8):
            cos, sin = simd.cos_sin(simd.load(turn.frequencies + at, 8) * position)
            simd.store(angles + 2 * at, cos * turn.magnitude)
            simd.store(angles + 2 * at + 8, sin * turn.magnitude)
        for head in range(heads + paged.kv_heads):
            x, query = row + head * size, head < heads
            norm, factor, target = (
                (turn.q_norm, turn.scale, queries + head * size) if query else (turn.k_norm, _ONE, spare)
            )
            if simd.present(norm.weight):
                factor *= moments(x, size, norm)[1]
                for at in range(0, size, 16):
                    simd.store(spare + at, simd.load(x + at, 16) * simd.load(norm.weight + at, 16))
                x = spare
            for at in range(0, size // 2, 8):
                _rotate(pairs, x, target, at, simd.load(angles + 2 * at, 8, 2, 8) * factor)
            if not query:
                slot, value = slot_of(paged, sequence, position, head - heads), row + (head + paged.kv_heads) * size
                for at in range(0, size, 16):
                    simd.store(paged.keys + slot * size + at, simd.to_half(simd.load(spare + at, 16)))
                    simd.store(paged.values + slot * size + at, simd.to_half(simd.load(value + at, 16)))


@inline
def _rotate(pairs: _Pairs, source: Pointer, target: Pointer, at: Any, cos_sin: Tile) -> None:
    """Eight pairs, from the one numbered `at`."""
    if pairs.interleaved:
        a, b = simd.deinterleave(simd.load(source + 2 * at, 16))
    else:
        a, b = simd.load(source + at, 8), simd.load(source + at + pairs.size // 2, 8)
    a, b = a * cos_sin[0] - b * cos_sin[1], a * cos_sin[1] + b * cos_sin[0]
    if pairs.interleaved:
        simd.store(target + 2 * at, simd.interleave(a, b))
    else:
        simd.store(target + at, simd.stack([a, b]), pairs.size // 2)
