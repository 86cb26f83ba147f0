"""`mix_experts`: tokens grouped by expert, so that each expert's panels are read once for all its tokens.

A *pair* is a token and one of its experts. Sorted by expert, each pair has a *slot*, which is its row in every
product. A *group* is a run of one expert's slots. It is multiplied in the tallest tiles that fit, so nothing is padded.
"""

from typing import Any, NamedTuple

import attrs
import numpy as np

from gpucore import Tensor, ops
from gpucore_cpu.native import Pointer, Program, Step, jit, simd, task
from gpucore_cpu.ops.activations import gated
from gpucore_cpu.ops.common import ceil_div, optional, rows_at_once
from gpucore_cpu.ops.inputs import arrange, arrange_row
from gpucore_cpu.ops.layouts import FLOAT_RECORD, PANELS, Layout, Record, layout_of
from gpucore_cpu.ops.linear import BATCH_BYTES, INT8_ERROR, NEAR, Tiling, reading_grain, tile_sums
from gpucore_cpu.ops.norm import Scaling

_TALLEST = 12  # a multiple of every tile's height
_MIDDLE = 4  # the height of the tiles for what the tallest leave over; the rest goes one by one
_NO_GATE = -1  # in place of an activation: the product is stored as it is
_CLAIM_BYTES = 64 << 10  # of weights, the least worth a new run of reads


def _tolerance(call: ops.Call) -> float:
    """As in `linear_pair`, the down projection carries the error of the gated product on, and adds its own."""
    return 2 * INT8_ERROR if any(weight.dtype.quantized for weight in call.experts.weights) else 0


class _Groups(NamedTuple):
    """All int32. Only `_sort` knows how many slots and groups there are."""

    slots: Any  # [pairs]: each one's, or -1 if it has no expert
    tokens: Any  # [slots]: each one's
    experts: Any  # [groups]: each one's
    starts: Any  # [groups + 1]: each one's first slot
    total: Any  # [1]: of groups
    most: int  # groups that there may be
    lone: bool  # whether there is one token, so that the groups are as many as that, and alike


@ops.mix_experts.implement(
    backend="cpu", when=lambda call: all(each.layout == PANELS for each in call.experts.weights), tolerance=_tolerance
)
def by_groups(
    x: Tensor, experts: ops.Experts, ids: Tensor, scores: Tensor, residual: Tensor | None, out: Tensor
) -> None:
    device, (tokens, width), inner, top_k = x.device, x.shape, experts.inner, ids.shape[1]
    groups, sorting = _grouped(ids, experts.count, max(width, inner))
    gate, up, down = map(layout_of, experts.weights)
    # The tiles of x are spent by the time that the results come, so they share their room.
    wide = device.empty(ids.size * FLOAT_RECORD.words_for(width), name="experts' results")
    within = device.empty((ids.size, inner), name="experts' inner values")
    narrow = device.empty(ids.size * down.record.words_for(inner), name="experts' inner tiles")

    steps = [sorting, *_tiles_of_tokens(x, experts.norm, gate, groups, wide)]
    steps.append(_product(experts.gate, experts.count, groups, wide, experts.gate_bias, _NO_GATE, within))
    if up.record != gate.record:
        steps += _tiles_of_tokens(x, experts.norm, up, groups, wide)
    steps.append(_product(experts.up, experts.count, groups, wide, experts.up_bias, experts.activation_number, within))
    steps.append(_tiles_of_slots(within, down, groups, narrow))
    steps.append(_product(experts.down, experts.count, groups, narrow, experts.down_bias, _NO_GATE, wide))
    arguments = wide, groups.slots, scores, top_k, width, optional(residual), out
    steps.append(_combine.bind(tokens, *arguments, grain=rows_at_once(width * top_k)))
    device.submit(Program(steps))


def _grouped(ids: Tensor, experts: int, depth: int) -> tuple[_Groups, Step]:
    """Room for the groups, and the step that fills it."""
    pairs, size = ids.size, _TALLEST * max(BATCH_BYTES // (_TALLEST * 2 * depth + 1), 4)
    most = min(experts, pairs) + pairs // size
    *arrays, counts = (ids.device.empty(count, np.int32) for count in (pairs, pairs, most, most + 1, 1, experts))
    slots, tokens, owners, starts, total = arrays
    groups = _Groups(slots, tokens, owners, starts, total, most, len(ids) == 1)
    return groups, _sort.bind(1, ids, pairs, ids.shape[1], experts, size, counts, groups)


@task
def _sort(
    start: int, stop: int, ids: Pointer, pairs: int, top_k: int, experts: int, size: int, cursors: Pointer,
    groups: _Groups,
) -> None:  # fmt: skip
    """A counting sort. An expert with more than `size` pairs gets several groups."""
    for expert in range(experts):
        cursors[expert] = 0
    for pair in range(pairs):
        if 0 <= ids[pair] < experts:
            cursors[ids[pair]] += 1
    slot, total = 0, 0
    for expert in range(experts):
        end = slot + cursors[expert]
        cursors[expert] = slot
        while slot < end:
            groups.experts[total], groups.starts[total] = expert, slot
            slot, total = simd.minimum(slot + size, end), total + 1
    groups.starts[total], groups.total[0] = slot, total
    for pair in range(pairs):
        groups.slots[pair] = -1
        if 0 <= ids[pair] < experts:
            slot = cursors[ids[pair]]
            cursors[ids[pair]] += 1
            groups.slots[pair], groups.tokens[slot] = slot, pair // top_k


@jit
def _real(item: int, groups: _Groups) -> int:
    """Items are counted for the most groups that there may be. This spreads the real ones evenly over them."""
    return item * groups.total[0] // groups.most  # type: ignore[no-any-return]


@attrs.frozen(cache_hash=True)
class _Tilings:
    layout: Layout

    @property
    def tall(self) -> Tiling:
        return Tiling(self.layout, self.layout.heights[-1])

    @property
    def middle(self) -> Tiling:
        return Tiling(self.layout, _MIDDLE)

    @property
    def single(self) -> Tiling:
        return Tiling(self.layout, 1)

    @property
    def room(self) -> int:
        """For a tile's results, whose last row may be read from any lane on."""
        return self.tall.size + self.layout.width


@jit
def _height(slots: int, tallest: int) -> int:
    """Of the next tile, with so many slots of a group left."""
    return tallest if slots >= tallest else _MIDDLE if slots >= _MIDDLE else 1


@jit
def _tile_of(slot: int, first: int, end: int, tallest: int) -> tuple[int, int]:
    """The first slot and the height of the tile that has this one, in the group from `first` to `end`."""
    top = slot - (slot - first) % tallest
    if end - top < tallest:
        top = slot - (slot - top) % _MIDDLE
    height = _height(end - top, tallest)
    return slot if height == 1 else top, height


def _light_grain(groups: _Groups, width: int) -> int:
    return rows_at_once(width * len(groups.slots) // (groups.most + 1))


def _tiles_of_tokens(x: Tensor, norm: ops.Norm | None, layout: Layout, groups: _Groups, out: Tensor) -> list[Step]:
    """A token's records are made once, and copied for each of its experts."""
    rows = arrange(x, norm, layout.record, 1)
    arguments = layout.record, rows.records, rows.words, layout.heights[-1], groups, out
    return [rows.step, _gather.bind(groups.most, *arguments, grain=_light_grain(groups, rows.words // 4))]


@task
def _gather(
    start: int, stop: int, record: Record, rows: Pointer, words: int, tallest: int, groups: _Groups, out: Pointer
) -> None:
    for group in range(_real(start, groups), _real(stop, groups)):
        first, end = groups.starts[group], groups.starts[group + 1]
        for slot in range(first, end):
            top, height = _tile_of(slot, first, end, tallest)
            row, target = rows + groups.tokens[slot] * words, out + top * words + (slot - top) * record.words
            for at in range(0, words, record.words):
                simd.store(target + at * height, simd.load(row + at, record.words))


def _tiles_of_slots(x: Tensor, layout: Layout, groups: _Groups, out: Tensor) -> Step:
    depth, record = x.shape[1], layout.record
    arguments = record, x, depth, Scaling.of(None), record.words_for(depth), layout.heights[-1], groups, out
    return _arrange.bind(groups.most, *arguments, grain=_light_grain(groups, depth))


@task
def _arrange(
    start: int, stop: int, record: Record, x: Pointer, depth: int, norm: Scaling, words: int, tallest: int,
    groups: _Groups, out: Pointer,
) -> None:  # fmt: skip
    for group in range(_real(start, groups), _real(stop, groups)):
        first, end = groups.starts[group], groups.starts[group + 1]
        for slot in range(first, end):
            top, height = _tile_of(slot, first, end, tallest)
            arrange_row(record, x + slot * depth, depth, norm, out + top * words + (slot - top) * record.words, height)


class _Stack(NamedTuple):
    """The experts' matrices, one below the other. A panel may have rows of two."""

    panels: Any
    panel_bytes: int
    rows: int  # of each expert
    depth: int
    span: int  # the most panels that an expert has rows in
    words: int  # of a slot's inputs
    bias: Any


def _product(
    weight: ops.Weight, experts: int, groups: _Groups, x: Tensor, bias: Tensor | None, activation: int, out: Tensor
) -> Step:
    """With an `activation`, `out` holds the gate."""
    layout, panels, rows, depth = layout_of(weight), weight.parts[0], weight.shape[0] // experts, weight.shape[1]
    span = ceil_div(rows, layout.width) + bool(rows % layout.width)
    stack = _Stack(panels, panels.shape[1], rows, depth, span, layout.record.words_for(depth), optional(bias))
    items = groups.most * span
    grain = _CLAIM_BYTES // (stack.panel_bytes + 1)
    if groups.lone:
        grain = max(grain, reading_grain(items, items * stack.panel_bytes))
    return _multiply.bind(items, _Tilings(layout), stack, groups, x, activation, out, grain=grain)


@task
def _multiply(
    start: int, stop: int, tilings: _Tilings, stack: _Stack, groups: _Groups, x: Pointer, activation: int, out: Pointer
) -> None:
    """An item is one panel times one group, in a pass for each tile. The passes fetch the next panel."""
    width, tallest = tilings.layout.width, tilings.tall.height
    results = simd.scratch(np.float32, tilings.room)
    for item in range(_real(start, groups), _real(stop, groups)):
        group = item // stack.span
        top = groups.experts[group] * stack.rows
        index = top // width + item % stack.span
        row = simd.maximum(index * width, top)
        count = simd.minimum(index * width + width, top + stack.rows) - row
        if count <= 0:
            continue
        slot, end = groups.starts[group], groups.starts[group + 1]
        left = (end - slot) % tallest
        passes = (end - slot) // tallest + left // _MIDDLE + left % _MIDDLE
        panel = stack.panels + index * stack.panel_bytes
        ahead, pace = panel + (NEAR if passes == 1 else stack.panel_bytes), tilings.layout.step_bytes // passes
        while slot < end:
            height, records = _height(end - slot, tallest), x + slot * stack.words
            if height == 1:
                simd.store(results, tile_sums(tilings.single, panel, stack.depth, records, ahead, pace), width)
            elif height == tallest:
                simd.store(results, tile_sums(tilings.tall, panel, stack.depth, records, ahead, pace), width)
            else:
                simd.store(results, tile_sums(tilings.middle, panel, stack.depth, records, ahead, pace), width)
            for place in range(height):
                values = simd.load(results + place * width + row % width, width)
                target = out + (slot + place) * stack.rows + (row - top)
                if simd.present(stack.bias):
                    values += simd.load(stack.bias + row, width, count=count)
                if activation != _NO_GATE:
                    values = gated(simd.load(target, width, count=count), values, activation)
                simd.store(target, values, count=count)
            slot, ahead = slot + height, ahead + pace * (stack.depth // tilings.layout.step)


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
