"""`delta_net` in two steps: the convolution of each head's channels, and then each head's recurrence."""

from typing import Any, NamedTuple

import attrs
import numpy as np

from gpucore import Tensor, ops
from gpucore_cpu.native import Pointer, Program, Tile, current_form, inline, jit, simd, task
from gpucore_cpu.ops.common import optional, workspace

PAGE = ops.PAGE
_SIZES = (64, 128, 256)  # of keys and values alike
_MOST_TAPS = 4


def _serves(call: ops.Call) -> bool:
    _, _, key_size, value_size = call.memory.shape
    fits = key_size == value_size and key_size in _SIZES and len(call.net.taps) <= _MOST_TAPS
    return fits and len(call.batch.tables) > 0


@ops.delta_net.implement(backend="cpu", when=_serves)
def by_heads(
    x: Tensor, net: ops.DeltaNet, history: Tensor, memory: Tensor, batch: ops.Batch, slots: ops.Slots, out: Tensor
) -> None:
    sizes, head = ops.DeltaHeads.of(net, memory), _Head(memory.shape[2], len(net.taps) - 1)
    sequences = ops.Sequences.of(batch, slots, len(memory))._replace(starts=optional(batch.starts, np.int32))
    mixed = workspace(x.device, "delta net", len(x) * sizes.channels)
    layer = _Layer(x, sizes.inputs, mixed, sizes.channels, sizes.key_heads, sizes.heads, net.tiled)
    weights = _Weights(net.rate, net.alpha_bias, net.norm.weight, float(net.norm.epsilon))
    steps = [
        _convolve.bind(sequences.sequences * sizes.channels // head.size, head, layer, sequences, net.taps, history),
        _recur.bind(sequences.sequences * sizes.heads, head, layer, sequences, weights, memory, out),
    ]
    x.device.submit(Program(steps))


@attrs.frozen(cache_hash=True)
class _Head:
    size: int
    past: int  # the inputs in a history
    strip: int = attrs.Factory(lambda: 4 * current_form().lanes)  # columns of the memory that stay in the L1 cache

    @property
    def history(self) -> int:
        return self.past * self.size

    @property
    def strip_floats(self) -> int:
        return self.size * self.strip

    @property
    def strip_lines(self) -> int:
        """Of the cache, in two rows."""
        return self.strip // 8


class _Layer(NamedTuple):
    x: Any
    inputs: int
    mixed: Any  # [channels / size, tokens, size]: the queries, keys and values after their convolution
    channels: int
    key_heads: int
    heads: int
    tiled: int


class _Weights(NamedTuple):
    rate: Any
    alpha_bias: Any
    norm: Any
    epsilon: float


@jit
def _tokens_of(of: ops.Sequences, sequence: int) -> tuple[Any, Any]:
    if not simd.present(of.starts):
        return sequence, sequence + 1
    first = 0
    for earlier in range(sequence + 1):
        first = simd.clamp(of.starts[earlier], first, of.tokens)
    return first, simd.clamp(of.starts[sequence + 1], first, of.tokens)


@jit
def _is_real(of: ops.Sequences, token: int) -> Any:
    return 0 <= of.positions[token] < of.pages * PAGE


@jit
def _slot(of: ops.Sequences, slot: int) -> int:
    return slot if 0 <= slot < of.slots else -1


@inline
def _logistic(x: Tile) -> Any:
    return 1 / (1 + simd.exp(-x))


@task
def _convolve(
    start: int, stop: int, head: _Head, layer: _Layer, of: ops.Sequences, taps: Pointer, history: Pointer
) -> None:
    """An item is one query, key or value head of a sequence, and so has its part of the history to itself."""
    size, channels, window = head.size, layer.channels, simd.scratch(np.float32, head.history)
    for item in range(start, stop):
        sequence, part = item // (channels // size), item % (channels // size)
        (first, end), source, own = _tokens_of(of, sequence), _slot(of, of.sources[sequence]), part * size
        slot_floats, count = head.past * channels, 0 if source < 0 else size
        simd.store(window, simd.load(history + source * slot_floats + own, size, head.past, channels, count), size)
        for token in range(first, end):
            x, mixed = layer.x + token * layer.inputs + own, layer.mixed + (part * of.tokens + token) * size
            real, squares = _is_real(of, token), simd.full(0, np.float32, 16)
            simd.prefetch(x + 4 * layer.inputs, 8)
            for at in range(0, size, 16):
                latest = simd.where(simd.within(16, 16 * real), simd.load(x + at, 16), 0)
                values = _slide(head, window + at, latest, taps + own + at, channels)
                values *= _logistic(values)
                squares = simd.fma(values, values, squares)
                simd.store(mixed + at, values)
            if part < 2 * layer.key_heads:
                simd.store(mixed, simd.load(mixed, size) * (1 / simd.sqrt(simd.total(squares) + np.float32(1e-6))))
            target = _slot(of, of.targets[token])
            if real and target >= 0:
                simd.store(history + target * slot_floats + own, simd.load(window, size, head.past, size), channels)


@inline
def _slide(head: _Head, window: Pointer, latest: Tile, taps: Pointer, channels: int) -> Any:
    """The convolution's next result for some channels, whose `latest` input joins their window."""
    inputs = [*(simd.load(window + age * head.size, latest.lanes) for age in range(head.past)), latest]
    simd.store(window, simd.stack(inputs[1:]), head.size)
    products = [each * simd.load(taps + tap * channels, latest.lanes) for tap, each in enumerate(inputs)]
    return sum(products[1:], products[0])


@task
def _recur(
    start: int,
    stop: int,
    head: _Head,
    layer: _Layer,
    of: ops.Sequences,
    weights: _Weights,
    memory: Pointer,
    out: Pointer,
) -> None:
    """An item is a head of a sequence. Each token reads the state where the last left it: in a slot, or in scratch."""
    size, heads, scratch = head.size, layer.heads, simd.scratch(np.float32, head.strip_floats)
    for item in range(start, stop):
        sequence, index = item // heads, item % heads
        (first, end), source = _tokens_of(of, sequence), _slot(of, of.sources[sequence])
        key_head = index % layer.key_heads if layer.tiled else index // (heads // layer.key_heads)
        queries = layer.mixed + key_head * of.tokens * size
        keys = queries + layer.key_heads * of.tokens * size
        values, results = layer.mixed + (2 * layer.key_heads + index) * of.tokens * size, out + index * size
        for column in range(0, size if first < end else 0, head.strip):
            state, stride = memory + (source * heads + index) * size * size + column, size
            ahead = memory + (source * heads + index + 1) * size * size + column * size  # the next item's
            if source < 0:
                state, stride, ahead = scratch, head.strip, scratch
                for row in range(size):
                    simd.store(scratch + row * head.strip, simd.full(0, np.float32, head.strip))
            for token in range(first, end):
                if not _is_real(of, token):
                    continue
                target, at = _slot(of, of.targets[token]), token * size
                saved, pitch = scratch, head.strip
                if target >= 0:
                    saved, pitch = memory + (target * heads + index) * size * size + column, size
                decay, strength = _factors(layer, weights, token, index)
                known = _recall(head, state, stride, keys + at, ahead)
                change = (simd.load(values + at + column, head.strip) - known * decay) * strength
                sums = simd.full(0, np.float32, head.strip, 2)
                for row in range(0, size, 2):
                    kept = simd.load(state + row * stride, head.strip, 2, stride) * decay
                    learnt = simd.fma(simd.load(keys + at + row, 1, 2, 1), change, kept)
                    simd.store(saved + row * pitch, learnt, pitch)
                    sums = simd.fma(simd.load(queries + at + row, 1, 2, 1), learnt, sums)
                simd.store(results + at * heads + column, _sum_of_rows(sums))
                state, stride, ahead = saved, pitch, scratch

        # The first and last sequences also clear the tokens that are in none.
        for token in range(first if sequence else 0, end if sequence + 1 < of.sequences else of.tokens):
            result = results + token * heads * size
            if first <= token < end and _is_real(of, token):
                _norm_and_gate(head, result, weights, layer.x + token * layer.inputs + layer.channels + index * size)
            else:
                simd.store(result, simd.full(0, np.float32, size))


@jit
def _factors(layer: _Layer, weights: _Weights, token: int, index: int) -> tuple[Any, Any]:
    """The decay, and the strength of the change."""
    betas = layer.x + ((token + 1) * layer.inputs - 2 * layer.heads)
    alpha = betas[layer.heads + index] + weights.alpha_bias[index]
    softplus = simd.maximum(alpha, 0) + _log1p(simd.exp(-simd.absolute(alpha)))
    return simd.exp(weights.rate[index] * softplus), _logistic(betas[index])


@inline
def _log1p(x: Tile) -> Any:
    """With what rounding took from `1 + x` put back, since a slow decay is a large rate times a tiny softplus."""
    rounded = 1 + x
    return simd.log(rounded) + (x - (rounded - 1)) / rounded


@jit
def _recall(head: _Head, state: Pointer, stride: int, key: Pointer, ahead: Pointer) -> Any:
    sums = simd.full(0, np.float32, head.strip, 2)
    for row in range(0, head.size, 2):
        simd.prefetch(ahead + row * head.strip, head.strip_lines, 2)
        sums = simd.fma(simd.load(key + row, 1, 2, 1), simd.load(state + row * stride, head.strip, 2, stride), sums)
    return _sum_of_rows(sums)


@inline
def _sum_of_rows(two: Tile) -> Any:
    return two[0] + two[1]


@jit
def _norm_and_gate(head: _Head, result: Pointer, weights: _Weights, gates: Pointer) -> None:
    """The query's scale, the root of 1 / size, is folded into the norm."""
    size, recalled = np.float32(head.size), simd.load(result, head.size)
    scale = 1 / simd.sqrt(simd.total(recalled * recalled) / size + weights.epsilon * size)
    for at in range(0, head.size, 16):
        gate = simd.load(gates + at, 16)
        normed = simd.load(result + at, 16) * simd.load(weights.norm + at, 16) * scale
        simd.store(result + at, normed * gate * _logistic(gate))
