"""`attention` over the paged cache: one kernel for prefill, and one for decode."""

import math
from typing import Any, NamedTuple

import attrs
import numpy as np

from gpucore import Tensor, ops
from gpucore_cpu.native import Pointer, Program, Step, Tile, current_form, inline, jit, simd, task, thread_count
from gpucore_cpu.ops.common import ceil_div, optional, rows_at_once
from gpucore_cpu.ops.flash import FLOOR, LARGEST_HEAD, Flash, absorb, begin, finish, new_state, score
from gpucore_cpu.ops.paging import PAGE, Paged, position_of, sequence_of, slot_of
from gpucore_cpu.ops.placing import Rows, gate_step, place_step
from gpucore_cpu.ops.rope import Pairs, Turns

_ENDLESS = 1 << 30  # a window
_SCALE_LINES = PAGE * 8 // 64  # of the processor's cache, for a page's scales


def _serves(call: ops.Call) -> bool:
    size = call.cache.keys.shape[3]
    return bool(Pairs.of(size, call.rope).served and size <= LARGEST_HEAD)


def _tolerance(call: ops.Call) -> float:
    """A key may round the other way into float16. So may a value with a norm, whose last bit is worth up to 2e-3."""
    return 4e-3 if call.extras and call.extras.v_norm_epsilon is not None else 5e-4


@ops.attention.implement(
    backend="cpu", when=_serves, supports=["partial_rope", "extras", "int8_cache"], tolerance=_tolerance
)
def by_pages(
    qkv: Tensor,
    cache: ops.KVCache,
    batch: ops.Batch,
    rope: ops.Rope | None,
    *,
    scale: float,
    window: int,
    q_norm: ops.Norm | None,
    k_norm: ops.Norm | None,
    extras: ops.AttentionExtras | None,
    out: Tensor,
) -> None:
    extras, head = extras or ops.AttentionExtras(), _Head(cache.keys.shape[3], cache.scales is not None)
    paged, rows = Paged.of(cache, batch, out.shape[1] // head.size), Rows.of(qkv, scale, q_norm, k_norm, extras)
    view = _View(min(window or _ENDLESS, _ENDLESS), optional(extras.sinks))
    steps = [place_step(Pairs.of(head.size, rope), rows, paged, Turns.of(rope), out)]
    if batch.starts is None:
        steps += _next_token_steps(head, paged, view, out)
    else:
        flash = Flash(head.size, narrow=len(qkv) * paged.group <= head.lanes * paged.sequences)
        runs = ceil_div(len(qkv) * paged.group, flash.width)
        steps.append(_prefill.bind(runs * paged.kv_heads, flash, head, paged, view, runs, out))
    if extras.gated:
        steps.append(gate_step(head.size, rows, paged, out))
    qkv.device.submit(Program(steps))


class _View(NamedTuple):
    """What a query's softmax takes in."""

    window: int
    sinks: Any


@attrs.frozen(cache_hash=True)
class _Head:
    size: int
    int8: bool  # whether the cache is
    lanes: int = attrs.Factory(lambda: current_form().lanes)

    @property
    def rows(self) -> int:
        """The registers that it fills."""
        return self.size // self.lanes

    @property
    def chunk(self) -> int:
        """Columns read at a time. On NEON a whole register of float16, which widens to two."""
        return 8 if current_form().arm else self.lanes

    @property
    def strip(self) -> int:
        """Columns of the values that are mixed at a time. A whole head would overflow NEON's narrow registers."""
        return max(size for size in range(16, 81, 16) if self.size % size == 0) if current_form().arm else self.size

    @property
    def strip_rows(self) -> int:
        return self.strip // self.chunk

    @property
    def strip_lines(self) -> int:
        """That a strip takes of the processor's cache."""
        return int(ceil_div(self.strip, 64 if self.int8 else 32))

    @property
    def page(self) -> int:
        return self.size * PAGE

    @property
    def partial(self) -> int:
        """Floats for the weighted values, the largest score and the sum of the weights, in whole cache lines."""
        return self.size + 16


@task
def _prefill(
    start: int, stop: int, flash: Flash, head: _Head, paged: Paged, view: _View, runs: int, out: Pointer
) -> None:
    """A sequence's queries, by token and then by head, are cut into tiles.

    An item is a KV head, and the tiles that begin in a run of queries.
    """
    width, size, group, window = flash.width, flash.size, paged.group, view.window
    state, widened = new_state(flash), simd.scratch(np.float32, head.page)
    offsets, places = simd.scratch(np.int64, width), simd.scratch(np.int32, width)
    for item in range(start, stop):
        kv_head, near = item // runs, (runs - 1 - item % runs) * width  # the longest first
        after = simd.clamp(paged.starts[0], 0, paged.tokens)
        for sequence in range(paged.sequences):
            begins, after = after, simd.clamp(paged.starts[sequence + 1], after, paged.tokens)
            first = near + begins * group % width
            if not begins * group <= first < after * group:
                continue
            count, earliest, end = simd.minimum(after * group - first, width), paged.longest * PAGE, 0
            for lane in range(width):
                query = first + simd.minimum(lane, count - 1)
                offsets[lane] = ((query // group * paged.kv_heads + kv_head) * group + query % group) * size
                places[lane] = place = position_of(paged, query // group)
                earliest, end = earliest if place < 0 else simd.minimum(earliest, place), simd.maximum(end, place + 1)
            begin(flash, state, out, offsets, np.float32(1))
            for lane in range(count if simd.present(view.sinks) else 0):
                sink = view.sinks[kv_head * group + (first + lane) % group]
                state.running[lane], state.running[width + lane] = simd.maximum(sink, FLOOR), 1
            key = simd.maximum(earliest - window + 1, 0)
            while key < end:
                run = simd.minimum(PAGE - key % PAGE, end - key)
                slot = slot_of(paged, sequence, key, kv_head)
                _widen(head, paged.keys + slot * size, paged.scales + 2 * slot, widened, run)
                score(flash, state, widened, size, run)
                if key + run - 1 > earliest or end - key > window:
                    for row in range(run):
                        age, at = simd.load(places, width) - (key + row), state.scores + row * width
                        simd.store(at, simd.where((age >= 0) & (age < window), simd.load(at, width), -math.inf))
                _widen(head, paged.values + slot * size, paged.scales + 2 * slot + 1, widened, run)
                absorb(flash, state, widened, size, run)
                key += run
            finish(flash, state, out, offsets, count)
            for lane in range(count):
                for column in range(size if places[lane] < 0 else 0):
                    out[offsets[lane] + column] = 0


@jit
def _widen(head: _Head, stored: Pointer, scales: Pointer, floats: Pointer, count: int) -> None:
    """So many keys, or values."""
    for row in range(count):
        scale = scales[2 * row] if head.int8 else np.float32(1)
        for at in range(row * head.size, (row + 1) * head.size, 16):
            simd.store(floats + at, _unscaled(simd.load(stored + at, 16)) * scale)


@inline
def _unscaled(stored: Tile) -> Tile:
    """float32, from either kind of cache."""
    return stored.astype(np.float32) if stored.dtype == np.int8 else simd.from_half(stored)


def _next_token_steps(head: _Head, paged: Paged, view: _View, out: Tensor) -> list[Step]:
    """Each KV head's keys are cut into parts, so that every thread has as many, and the parts are then merged."""
    jobs, group, threads = len(out) * paged.kv_heads, paged.group, thread_count()
    parts = threads // math.gcd(threads, jobs) if jobs < 4 * threads else 1
    partials = out.device.empty((jobs, parts, group, head.partial), name="attention parts")
    grain = rows_at_once(head.size * parts // 4)
    return [
        _next_token.bind(jobs * parts, head, out, paged, view, parts, partials),
        _merge.bind(jobs * group, head, partials, parts, group, out, grain=grain),
    ]


@task
def _next_token(
    start: int, stop: int, head: _Head, queries: Pointer, paged: Paged, view: _View, parts: int, partials: Pointer
) -> None:
    size, chunk, group, weights = head.size, head.chunk, paged.group, simd.scratch(np.float32, PAGE)
    for item in range(start, stop):
        job, partial = item // parts, partials + item * group * head.partial
        sequence, kv_head = job // paged.kv_heads, job % paged.kv_heads
        for member in range(group):
            own = partial + member * head.partial
            simd.store(own, simd.full(0, np.float32, head.lanes, head.rows), head.lanes)
            own[size], own[size + 1] = FLOOR, 0
            if simd.present(view.sinks) and item % parts == 0:
                own[size], own[size + 1] = simd.maximum(view.sinks[kv_head * group + member], FLOOR), 1
        length = 0 if sequence_of(paged, sequence) < 0 else paged.positions[sequence] + 1
        first = simd.maximum(length - view.window, 0)
        share = (length - first + 16 * parts - 1) // (16 * parts) * 16
        key = first + item % parts * share
        end = simd.minimum(key + share, length)
        while key < end:
            run = simd.minimum(PAGE - key % PAGE, end - key)
            slot = slot_of(paged, sequence, key, kv_head)
            following = slot_of(paged, sequence, key + run if key + run < end else key, kv_head)
            stored = slot * size
            if head.int8:
                simd.prefetch(paged.scales + 2 * following, _SCALE_LINES, 2)
            for member in range(group):
                query, own = queries + (job * group + member) * size, partial + member * head.partial
                _weigh(head, query, paged.keys + stored, paged.scales + 2 * slot, run, weights, own)
                for at in range(0, size, head.strip):
                    ahead = following * size + head.page * member // group + at
                    mixed = simd.load(own + at, chunk, head.strip_rows, chunk)
                    for row in range(run):
                        simd.prefetch(paged.keys + ahead, head.strip_lines, 2)
                        simd.prefetch(paged.values + ahead, head.strip_lines, 2)
                        ahead += size // group
                        value = simd.load(paged.values + stored + row * size + at, chunk, head.strip_rows, chunk)
                        mixed = simd.fma(_unscaled(value), weights[row], mixed)
                    simd.store(own + at, mixed, chunk)
            key += run


@inline
def _scales(head: _Head, scales: Pointer, count: int) -> tuple[Tile, Tile]:
    """Those of a run of keys, and of their values."""
    both = simd.load(scales, 2 * PAGE, count=2 * count) if head.int8 else simd.full(1, np.float32, 2 * PAGE)
    return simd.deinterleave(both)


@jit
def _weigh(
    head: _Head, query: Pointer, keys: Pointer, scales: Pointer, count: int, weights: Pointer, partial: Pointer
) -> None:
    """Set the weights of a run of keys, and rescale what came before to match. They include the values' scales."""
    size, lanes = head.size, head.lanes
    for key in range(0, count, lanes):
        sums = simd.full(0, np.float32, head.chunk, lanes)
        for at in range(0, size, head.chunk):
            columns = simd.load(keys + key * size + at, head.chunk, lanes, size, height=count - key)
            sums = simd.fma(_unscaled(columns), simd.load(query + at, head.chunk), sums)
        simd.store(weights + key, simd.totals(sums))
    key_scales, value_scales = _scales(head, scales, count)
    scores = simd.where(simd.within(PAGE, count), simd.load(weights, PAGE) * key_scales, -math.inf)
    peak = simd.maximum(simd.largest(scores), partial[size])
    decay, shares = simd.exp(partial[size] - peak), simd.exp(scores - peak)
    simd.store(weights, shares * value_scales)
    simd.store(partial, simd.load(partial, lanes, head.rows, lanes) * decay, lanes)
    partial[size], partial[size + 1] = peak, partial[size + 1] * decay + simd.total(shares)


@task
def _merge(start: int, stop: int, head: _Head, partials: Pointer, parts: int, group: int, out: Pointer) -> None:
    size, lanes, stride = head.size, head.lanes, group * head.partial
    for item in range(start, stop):
        first = partials + item // group * parts * stride + item % group * head.partial
        peak = np.float32(FLOOR)
        for part in range(parts):
            peak = simd.maximum(first[part * stride + size], peak)
        mixed, total = simd.full(0, np.float32, lanes, head.rows), np.float32(0)
        for part in range(parts):
            partial = first + part * stride
            decay = simd.exp(partial[size] - peak)
            mixed = simd.fma(simd.load(partial, lanes, head.rows, lanes), decay, mixed)
            total += partial[size + 1] * decay
        simd.store(out + item * size, mixed * (0 if total == 0 else 1 / total), lanes)
