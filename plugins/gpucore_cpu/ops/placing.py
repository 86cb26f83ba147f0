"""What `attention` does with a row of qkv: before attending it places the heads, and afterwards applies the gates."""

import functools
from typing import Any, NamedTuple

import numpy as np

from gpucore import Tensor, ops
from gpucore_cpu.native import Pointer, Step, inline, simd, task
from gpucore_cpu.ops.common import rows_at_once
from gpucore_cpu.ops.norm import Scaling, moments
from gpucore_cpu.ops.paging import Paged, sequence_of, slot_of
from gpucore_cpu.ops.rope import Pairs, Turns, set_angles, turn_head

_ONE, _TINY = np.float32(1), np.finfo(np.float32).tiny


class Rows(NamedTuple):
    """The rows of qkv, and what becomes of their heads."""

    qkv: Any
    width: int
    spacing: int  # of the query heads, in heads
    kv_parts: int  # 2 for keys and values, 1 for keys that are the values too, or 0
    scale: float  # of the queries
    growth: float  # as in `Temperature`
    period: int
    q_norm: Scaling
    k_norm: Scaling
    v_norm: Scaling
    has_v_norm: int

    @classmethod
    def of(
        cls, qkv: Tensor, scale: float, q_norm: ops.Norm | None, k_norm: ops.Norm | None, extras: ops.AttentionExtras
    ) -> "Rows":
        layout = qkv.shape[1], 1 + extras.gated, len(extras.parts) - 1
        temperature = extras.temperature or ops.Temperature(0, 1)
        scaling = float(scale), float(temperature.growth), int(temperature.period)
        norms = map(Scaling.of, (q_norm, k_norm, ops.Norm(None, epsilon=extras.v_norm_epsilon or 0)))
        return cls._make((qkv, *layout, *scaling, *norms, extras.v_norm_epsilon is not None))


def place_step(pairs: Pairs, rows: Rows, paged: Paged, turns: Turns, out: Tensor) -> Step:
    """Fills the cache, and leaves the scaled queries in `out`, with zeros for padding."""
    return _place.bind(len(out), pairs, rows, paged, turns, out, grain=rows_at_once(rows.width))


def gate_step(size: int, rows: Rows, paged: Paged, out: Tensor) -> Step:
    return _gate.bind(len(out), size, rows, paged, out, grain=rows_at_once(out.shape[1]))


@task
def _place(start: int, stop: int, pairs: Pairs, rows: Rows, paged: Paged, turns: Turns, out: Pointer) -> None:
    size, heads = pairs.size, paged.kv_heads * paged.group
    angles, key = simd.scratch(np.float32, size), simd.scratch(np.float32, size)
    for token in range(start, stop):
        row, queries = rows.qkv + token * rows.width, out + token * heads * size
        sequence, position = sequence_of(paged, token), paged.positions[token]
        if sequence < 0:
            for at in range(heads * size):
                queries[at] = 0
            continue
        set_angles(pairs, turns, position, angles)
        periods: Any = np.float32(position // rows.period + 1)
        scale = rows.scale * (_ONE + rows.growth * simd.log(periods))
        for head in range(heads):
            turn_head(pairs, row + head * rows.spacing * size, rows.q_norm, angles, scale, queries + head * size)
            if simd.present(paged.scales):
                _hadamard(pairs, queries + head * size)
        for kv_head in range(paged.kv_heads if rows.kv_parts else 0):
            source = row + (heads * rows.spacing + kv_head) * size
            turn_head(pairs, source, rows.k_norm, angles, _ONE, key)
            value = source + (rows.kv_parts - 1) * paged.kv_heads * size
            rms = moments(value, size, rows.v_norm)[1] if rows.has_v_norm else _ONE
            slot = slot_of(paged, sequence, position, kv_head)
            if simd.present(paged.scales):
                _hadamard(pairs, key)
            _store(pairs, key, _ONE, paged.keys + slot * size, paged.scales + 2 * slot)
            _store(pairs, value, rms, paged.values + slot * size, paged.scales + 2 * slot + 1)


@inline
def _hadamard(pairs: Pairs, head: Pointer) -> None:
    """As in `KVCache`, in place: first the butterflies within each 16 elements, and then those between them."""
    run = pairs.size & -pairs.size
    parts = [simd.load(head + at, 16) * run**-0.5 for at in range(0, pairs.size, 16)]
    for apart in (1, 2, 4, 8):
        signs = simd.constant([-1 if lane & apart else 1 for lane in range(16)], np.float32)
        parts = [simd.fma(part, signs, simd.pick(part, [lane ^ apart for lane in range(16)])) for part in parts]
    for apart in (1 << bit for bit in range((run // 16).bit_length() - 1)):
        parts = [parts[i ^ apart] - part if i & apart else parts[i ^ apart] + part for i, part in enumerate(parts)]
    simd.store(head, simd.stack(parts), 16)


@inline
def _store(pairs: Pairs, head: Pointer, factor: Any, cached: Pointer, scale: Pointer) -> None:
    """A key or a value, times `factor`. Only an int8 cache has a `scale` to set."""
    count = pairs.size // 16
    parts = simd.load(head, 16, count, 16) * factor
    if cached.dtype == np.int8:
        step = simd.largest(functools.reduce(simd.maximum, (simd.absolute(parts[row]) for row in range(count)))) / 127
        simd.store(scale, step)
        simd.store(cached, simd.nearest(parts * (1 / simd.maximum(step, _TINY))), 16)
    else:
        simd.store(cached, simd.to_half(parts), 16)


@task
def _gate(start: int, stop: int, size: int, rows: Rows, paged: Paged, out: Pointer) -> None:
    heads = paged.kv_heads * paged.group
    for token in range(start, stop):
        for head in range(0 if sequence_of(paged, token) < 0 else heads):
            result, gates = out + (token * heads + head) * size, rows.qkv + token * rows.width + (2 * head + 1) * size
            for at in range(0, size, 16):
                simd.store(result + at, simd.load(result + at, 16) / (1 + simd.exp(-simd.load(gates + at, 16))))
