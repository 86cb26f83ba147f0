"""`mix_experts`: tokens grouped by expert, so that each expert's panels are read once for all its tokens."""

import attrs
import numpy as np

from gpucore import Tensor, ops
from gpucore_cpu.native import Pointer, Program, Step, by_seat, jit, simd, task
from gpucore_cpu.ops.activations import gated
from gpucore_cpu.ops.common import optional, rows_at_once
from gpucore_cpu.ops.expert_groups import (
    MIDDLE,
    Groups,
    grouped,
    real_item,
    tile_height,
    tiles_of_slots,
    tiles_of_tokens,
)
from gpucore_cpu.ops.expert_stacks import Stack, first_panel, in_panels, prefetching
from gpucore_cpu.ops.layouts import FLOAT_RECORD, Layout, layout_of
from gpucore_cpu.ops.linear import INT8_ERROR, Tiling, tile_sums

_NO_GATE = -1  # in place of an activation: the product is stored as it is
_CLAIM_BYTES = 64 << 10  # of weights, the least worth a new run of reads


def _tolerance(call: ops.Call) -> float:
    """As in `linear_pair`, the down projection carries the error of the gated product on, and adds its own."""
    return 2 * INT8_ERROR if any(weight.dtype.quantized for weight in call.experts.weights) else 0


@ops.mix_experts.implement(backend="cpu", when=in_panels, tolerance=_tolerance)
def by_groups(
    x: Tensor, experts: ops.Experts, ids: Tensor, scores: Tensor, residual: Tensor | None, out: Tensor
) -> None:
    device, (tokens, width), inner, top_k = x.device, x.shape, experts.inner, ids.shape[1]
    groups, sorting = grouped(ids, experts.count, max(width, inner))
    gate, up, down = map(layout_of, experts.weights)
    # The tiles of x are spent by the time that the results come, so they share their room.
    wide = device.empty(ids.size * FLOAT_RECORD.words_for(width), name="experts' results")
    within = device.empty((ids.size, inner), name="experts' inner values")
    narrow = device.empty(ids.size * down.record.words_for(inner), name="experts' inner tiles")

    gate_step = _product(experts.gate, experts.count, groups, wide, experts.gate_bias, _NO_GATE, within)
    up_step = _product(experts.up, experts.count, groups, wide, experts.up_bias, experts.activation_number, within)
    down_step = _product(experts.down, experts.count, groups, narrow, experts.down_bias, _NO_GATE, wide)

    steps: list[Step | Program] = [sorting, *tiles_of_tokens(x, experts.norm, gate, groups, wide)]
    if groups.lone:  # for threads that end the gate and up products early
        steps.append(prefetching([Stack.of(experts.down, experts.count)], groups.experts))
    if (gate.record, gate.width) == (up.record, up.width):
        steps.append(_shared_out([gate_step, up_step], groups))
    else:
        steps += [_shared_out([gate_step], groups), *tiles_of_tokens(x, experts.norm, up, groups, wide)]
        steps.append(_shared_out([up_step], groups))
    steps += [tiles_of_slots(within, down, groups, narrow), _shared_out([down_step], groups)]
    arguments = wide, groups.slots, scores, top_k, width, optional(residual), out
    steps.append(_combine.bind(tokens, *arguments, grain=rows_at_once(width * top_k)))
    device.submit(Program(steps))


def _shared_out(products: list[Step], groups: Groups) -> Program:
    """For one token, each thread takes a slice of every expert. So all gain alike if only some were prefetched."""
    return by_seat(products, groups.most) if groups.lone else Program(products)


@attrs.frozen(cache_hash=True)
class _Tilings:
    single: Tiling

    @property
    def layout(self) -> Layout:
        return self.single.layout

    @property
    def tall(self) -> Tiling:
        return Tiling(self.layout, self.layout.heights[-1])

    @property
    def middle(self) -> Tiling:
        return Tiling(self.layout, MIDDLE)

    @property
    def room(self) -> int:
        """For a tile's results, whose last row may be read from any lane on."""
        return self.tall.size + self.layout.width


def _product(
    weight: ops.Weight, experts: int, groups: Groups, x: Tensor, bias: Tensor | None, activation: int, out: Tensor
) -> Step:
    """With an `activation`, `out` holds the gate."""
    layout, stack = layout_of(weight), Stack.of(weight, experts)
    grain = _CLAIM_BYTES // (stack.panel_bytes + 1)
    arguments = stack, optional(bias), groups, x, layout.record.words_for(stack.depth), activation, out
    return _multiply.bind(groups.most * stack.span, _Tilings(Tiling(layout, 1)), *arguments, grain=grain)


@jit
def _lone_lead(tiling: Tiling, stack: Stack, groups: Groups, item: int, start: int, stop: int) -> int:
    """The bytes to fetch ahead. After its slice from `start` to `stop`, a thread goes on to that of the next expert."""
    panels, group = (tiling.lead + stack.panel_bytes - 1) // stack.panel_bytes, item // stack.span
    if item + panels < stop:
        return panels * stack.panel_bytes
    if group + 1 >= groups.total[0]:
        return 0
    onward = first_panel(stack, groups.experts[group + 1]) - first_panel(stack, groups.experts[group])
    return (onward + panels - (stop - start)) * stack.panel_bytes


@task
def _multiply(
    start: int, stop: int, tilings: _Tilings, stack: Stack, bias: Pointer, groups: Groups, x: Pointer, words: int,
    activation: int, out: Pointer,
) -> None:  # fmt: skip
    """An item is one panel times one group, in a pass for each tile. The passes fetch the next panel."""
    width, tallest = tilings.layout.width, tilings.tall.height
    results, done = simd.scratch(np.float32, tilings.room), 0
    start, stop = real_item(start, groups), real_item(stop, groups)
    for item in range(start, stop):
        group = item // stack.span
        top = groups.experts[group] * stack.rows
        index = top // width + item % stack.span
        row = simd.maximum(index * width, top)
        count = simd.minimum(index * width + width, top + stack.rows) - row
        if count <= 0:
            continue
        slot, end = groups.starts[group], groups.starts[group + 1]
        left = (end - slot) % tallest
        passes = (end - slot) // tallest + left // MIDDLE + left % MIDDLE
        panel = stack.panels + index * stack.panel_bytes
        lead = tilings.single.lead if passes == 1 else stack.panel_bytes
        if groups.lone:
            lead = _lone_lead(tilings.single, stack, groups, item, start, stop)
        ahead, pace = panel + lead, tilings.layout.step_bytes // passes
        while slot < end:
            height, records = tile_height(end - slot, tallest), x + slot * words
            if height == 1:
                simd.store(results, tile_sums(tilings.single, panel, stack.depth, records, ahead, pace, done), width)
            elif height == tallest:
                simd.store(results, tile_sums(tilings.tall, panel, stack.depth, records, ahead, pace, done), width)
            else:
                simd.store(results, tile_sums(tilings.middle, panel, stack.depth, records, ahead, pace, done), width)
            for place in range(height):
                values = simd.load(results + place * width + row % width, width)
                target = out + (slot + place) * stack.rows + (row - top)
                if simd.present(bias):
                    values += simd.load(bias + row, width, count=count)
                if activation != _NO_GATE:
                    values = gated(simd.load(target, width, count=count), values, activation)
                simd.store(target, values, count=count)
            slot, ahead, done = slot + height, ahead + pace * (stack.depth // tilings.layout.step), done + 1


@task
def _combine(
    start: int, stop: int, results: Pointer, slots: Pointer, scores: Pointer, top_k: int, width: int, residual: Pointer,
    out: Pointer,
) -> None:  # fmt: skip
    for token in range(start, stop):
        for at in range(0, width, 64):
            count, sums = width - at, simd.full(0, np.float32, 64)
            for pair in range(token * top_k, (token + 1) * top_k):
                if slots[pair] >= 0:
                    sums = simd.fma(simd.load(results + slots[pair] * width + at, 64, count=count), scores[pair], sums)
            if simd.present(residual):
                sums += simd.load(residual + token * width + at, 64, count=count)
            simd.store(out + token * width + at, sums, count=count)
