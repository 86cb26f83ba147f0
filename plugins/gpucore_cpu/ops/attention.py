"""`attention` over the paged cache: one kernel for prompts, and one for a token of each sequence."""

import math
from typing import Any

import attrs
import numpy as np

from gpucore import Tensor, ops
from gpucore_cpu.native import Pointer, Program, Step, current_form, jit, simd, task, thread_count
from gpucore_cpu.ops.common import ceil_div, rows_at_once
from gpucore_cpu.ops.flash import FLOOR, LARGEST_HEAD, Flash, absorb, begin, finish, new_state, score
from gpucore_cpu.ops.rope import PAGE, rope_step, sequence_of


def _serves(call: ops.Call) -> bool:
    size: int = call.cache.keys.shape[3]
    return size % 16 == 0 and size <= LARGEST_HEAD


# A key that rounds the other way into float16 moves a result by more than float32's own error.
@ops.attention.implement(backend="cpu", when=_serves, tolerance=5e-4)
def paged(
    qkv: Tensor,
    cache: ops.KVCache,
    batch: ops.Batch,
    rope: ops.Rope,
    *,
    scale: float,
    window: int,
    q_norm: ops.Norm | None,
    k_norm: ops.Norm | None,
    out: Tensor,
) -> None:
    _, kv_heads, _, size = cache.keys.shape
    group = out.shape[1] // size // kv_heads
    shared = (
        *(out.view(), cache.keys.view(), cache.values.view(), kv_heads, group),
        *(batch.positions.view(), batch.tables.view(), batch.tables.shape[1], window or 1 << 30),
    )
    steps = [rope_step(qkv, cache, batch, rope, scale, (q_norm, k_norm), out)]
    if batch.starts is None:
        steps += _next_token_steps(out, _Head(size), kv_heads, group, shared)
    else:
        flash, sequences = Flash(size), len(batch.tables)
        runs = ceil_div(len(qkv) * group, flash.width)
        steps.append(_prompt.bind(runs * kv_heads, flash, _Head(size), *shared, batch.starts.view(), sequences, runs))
    qkv.device.submit(Program(steps))


@attrs.frozen(cache_hash=True)
class _Head:
    size: int
    lanes: int = attrs.Factory(lambda: current_form().lanes)

    @property
    def rows(self) -> int:
        """The registers that it fills."""
        return self.size // self.lanes

    @property
    def lines(self) -> int:
        """Of the cache, in float16."""
        return -(-self.size // 32)

    @property
    def page(self) -> int:
        return self.size * PAGE

    @property
    def partial(self) -> int:
        """Floats for the weighted values, the largest score and the sum of the weights, in whole cache lines."""
        return self.size + 16


@task
def _prompt(
    start: int, stop: int, flash: Flash, head: _Head, out: Pointer, keys: Pointer, values: Pointer, kv_heads: int,
    group: int, positions: Pointer, tables: Pointer, pages: int, window: int, starts: Pointer, sequences: int, runs: int
) -> None:  # fmt: skip
    """A sequence's queries, by token and then by head, are cut into tiles.

    An item is a KV head, and the tiles that begin in a run of queries.
    """
    width, size = flash.width, flash.size
    state, widened = new_state(flash), simd.scratch(np.float32, head.page)
    offsets, places = simd.scratch(np.int64, width), simd.scratch(np.int32, width)
    for item in range(start, stop):
        kv_head, near = item // runs, (runs - 1 - item % runs) * width  # the longest first
        for first in range(near, simd.minimum(near + width, starts[sequences] * group)):
            sequence = sequence_of(first // group, starts, sequences)
            if (first - starts[sequence] * group) % width or positions[first // group] < 0:
                continue
            count = simd.minimum(starts[sequence + 1] * group - first, width)
            for lane in range(width):
                query = first + simd.minimum(lane, count - 1)
                offsets[lane] = ((query // group * kv_heads + kv_head) * group + query % group) * size
                places[lane] = positions[query // group]
            begin(flash, state, out, offsets, np.float32(1))
            key, end = simd.maximum(places[0] - window + 1, 0), places[width - 1] + 1
            while key < end:
                run = simd.minimum(PAGE - key % PAGE, end - key)
                stored = ((tables[sequence * pages + key // PAGE] * kv_heads + kv_head) * PAGE + key % PAGE) * size
                _widen(keys + stored, widened, run * size)
                score(flash, state, widened, size, run)
                if key + run - 1 > places[0] or end - key > window:
                    for row in range(run):
                        age, at = simd.load(places, width) - (key + row), state[1] + row * width
                        simd.store(at, simd.where((age >= 0) & (age < window), simd.load(at, width), -math.inf))
                _widen(values + stored, widened, run * size)
                absorb(flash, state, widened, size, run)
                key += run
            finish(flash, state, out, offsets, count)


@jit
def _widen(halves: Pointer, floats: Pointer, count: int) -> None:
    for at in range(0, count, 16):
        simd.store(floats + at, simd.from_half(simd.load(halves + at, 16)))


def _next_token_steps(out: Tensor, head: _Head, kv_heads: int, group: int, shared: tuple[Any, ...]) -> list[Step]:
    """Each KV head's keys are cut into parts, so that every thread has as many, and the parts are then merged."""
    jobs, threads = len(out) * kv_heads, thread_count()
    parts = threads // math.gcd(threads, jobs) if jobs < 4 * threads else 1
    partials = out.device.empty((jobs, parts, group, head.partial), name="attention parts").view()
    grain = rows_at_once(head.size * parts // 4)
    return [
        _next_token.bind(jobs * parts, head, *shared, parts, partials),
        _merge.bind(jobs * group, head, partials, parts, group, out.view(), grain=grain),
    ]


@task
def _next_token(
    start: int, stop: int, head: _Head, out: Pointer, keys: Pointer, values: Pointer, kv_heads: int, group: int,
    positions: Pointer, tables: Pointer, pages: int, window: int, parts: int, partials: Pointer,
) -> None:  # fmt: skip
    size, weights = head.size, simd.scratch(np.float32, PAGE)
    for item in range(start, stop):
        job, partial = item // parts, partials + item * group * head.partial
        sequence, kv_head = job // kv_heads, job % kv_heads
        for member in range(group):
            own = partial + member * head.partial
            simd.store(own, simd.full(0, np.float32, head.lanes, head.rows), head.lanes)
            own[size], own[size + 1] = FLOOR, 0
        length = positions[sequence] + 1
        first = simd.maximum(length - window, 0)
        share = (length - first + 16 * parts - 1) // (16 * parts) * 16
        key = first + item % parts * share
        end = simd.minimum(key + share, length)
        while key < end:
            run = simd.minimum(PAGE - key % PAGE, end - key)
            table = tables + sequence * pages
            stored = ((table[key // PAGE] * kv_heads + kv_head) * PAGE + key % PAGE) * size
            following = (table[simd.minimum(key + run, end - 1) // PAGE] * kv_heads + kv_head) * PAGE * size
            for member in range(group):
                query, own = out + (job * group + member) * size, partial + member * head.partial
                ahead = following + head.page * member // group
                _weigh(head, query, keys + stored, run, weights, own)
                mixed = simd.load(own, head.lanes, head.rows, head.lanes)
                for row in range(run):
                    simd.prefetch(keys + ahead, head.lines, 2)
                    simd.prefetch(values + ahead, head.lines, 2)
                    ahead += size // group
                    value = simd.load(values + stored + row * size, head.lanes, head.rows, head.lanes)
                    mixed = simd.fma(simd.from_half(value), weights[row], mixed)
                simd.store(own, mixed, head.lanes)
            key += run


@jit
def _weigh(head: _Head, query: Pointer, keys: Pointer, count: int, weights: Pointer, partial: Pointer) -> None:
    """Set the weights of a run of keys, and rescale what came before to match."""
    size, lanes = head.size, head.lanes
    for key in range(0, count, lanes):
        sums = simd.full(0, np.float32, lanes, lanes)
        for at in range(0, size, lanes):
            columns = simd.load(keys + key * size + at, lanes, lanes, size, height=count - key)
            sums = simd.fma(simd.from_half(columns), simd.load(query + at, lanes), sums)
        simd.store(weights + key, simd.totals(sums))
    scores = simd.where(simd.within(PAGE, count), simd.load(weights, PAGE), -math.inf)
    peak = simd.maximum(simd.largest(scores), partial[size])
    decay, shares = simd.exp(partial[size] - peak), simd.exp(scores - peak)
    simd.store(weights, shares)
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
