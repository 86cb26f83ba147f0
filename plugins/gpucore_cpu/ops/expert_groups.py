"""Tokens sorted by expert, and laid out in tiles for `mix_experts`.

A *pair* is a token and one of its experts. Sorted by expert, each pair has a *slot*, which is its row in every
product. A *group* is a run of one expert's slots. It is multiplied in the tallest tiles that fit, so nothing is padded.
"""

from typing import Any, NamedTuple

import numpy as np

from gpucore import Tensor, ops
from gpucore_cpu.native import Pointer, Step, jit, simd, task
from gpucore_cpu.ops.common import rows_at_once
from gpucore_cpu.ops.inputs import arrange, arrange_row
from gpucore_cpu.ops.layouts import Layout, Record
from gpucore_cpu.ops.linear import BATCH_BYTES
from gpucore_cpu.ops.norm import Scaling

_TALLEST = 12  # a multiple of every tile's height
MIDDLE = 4  # the height of the tiles for what the tallest leave over; the rest goes one by one


class Groups(NamedTuple):
    """All int32. Only `_sort` knows how many slots and groups there are."""

    slots: Any  # [pairs]: each one's, or -1 if it has no expert
    tokens: Any  # [slots]: each one's
    experts: Any  # [groups]: each one's
    starts: Any  # [groups + 1]: each one's first slot
    total: Any  # [1]: of groups
    most: int  # groups that there may be
    lone: bool  # whether there is only one token


def grouped(ids: Tensor, experts: int, depth: int) -> tuple[Groups, Step]:
    """Room for the groups, and the step that fills it."""
    pairs, size = ids.size, _TALLEST * max(BATCH_BYTES // (_TALLEST * 2 * depth + 1), 4)
    most = min(experts, pairs) + pairs // size
    *arrays, counts = (ids.device.empty(count, np.int32) for count in (pairs, pairs, most, most + 1, 1, experts))
    slots, tokens, owners, starts, total = arrays
    groups = Groups(slots, tokens, owners, starts, total, most, len(ids) == 1 and pairs > 0)
    return groups, _sort.bind(1, ids, pairs, ids.shape[1], experts, size, counts, groups)


@task
def _sort(
    start: int, stop: int, ids: Pointer, pairs: int, top_k: int, experts: int, size: int, cursors: Pointer,
    groups: Groups,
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
def real_item(item: int, groups: Groups) -> int:
    """Items are counted for the most groups that there may be. This spreads the real ones evenly over them."""
    return item * groups.total[0] // groups.most  # type: ignore[no-any-return]


@jit
def tile_height(slots: int, tallest: int) -> int:
    """Of the next tile, with so many slots of a group left."""
    return tallest if slots >= tallest else MIDDLE if slots >= MIDDLE else 1


@jit
def _tile_of(slot: int, first: int, end: int, tallest: int) -> tuple[int, int]:
    """The first slot and the height of the tile that has this one, in the group from `first` to `end`."""
    top = slot - (slot - first) % tallest
    if end - top < tallest:
        top = slot - (slot - top) % MIDDLE
    height = tile_height(end - top, tallest)
    return slot if height == 1 else top, height


def _light_grain(groups: Groups, width: int) -> int:
    return rows_at_once(width * len(groups.slots) // (groups.most + 1))


def tiles_of_tokens(x: Tensor, norm: ops.Norm | None, layout: Layout, groups: Groups, out: Tensor) -> list[Step]:
    """A token's records are made once, and copied for each of its experts."""
    rows = arrange(x, norm, layout.record, 1)
    arguments = layout.record, rows.records, rows.words, layout.heights[-1], groups, out
    return [rows.step, _gather.bind(groups.most, *arguments, grain=_light_grain(groups, rows.words // 4))]


@task
def _gather(
    start: int, stop: int, record: Record, rows: Pointer, words: int, tallest: int, groups: Groups, out: Pointer
) -> None:
    for group in range(real_item(start, groups), real_item(stop, groups)):
        first, end = groups.starts[group], groups.starts[group + 1]
        for slot in range(first, end):
            top, height = _tile_of(slot, first, end, tallest)
            row, target = rows + groups.tokens[slot] * words, out + top * words + (slot - top) * record.words
            for at in range(0, words, record.words):
                simd.store(target + at * height, simd.load(row + at, record.words))


def tiles_of_slots(x: Tensor, layout: Layout, groups: Groups, out: Tensor) -> Step:
    depth, record = x.shape[1], layout.record
    arguments = record, x, depth, Scaling.of(None), record.words_for(depth), layout.heights[-1], groups, out
    return _arrange.bind(groups.most, *arguments, grain=_light_grain(groups, depth))


@task
def _arrange(
    start: int, stop: int, record: Record, x: Pointer, depth: int, norm: Scaling, words: int, tallest: int,
    groups: Groups, out: Pointer,
) -> None:  # fmt: skip
    for group in range(real_item(start, groups), real_item(stop, groups)):
        first, end = groups.starts[group], groups.starts[group + 1]
        for slot in range(first, end):
            top, height = _tile_of(slot, first, end, tallest)
            arrange_row(record, x + slot * depth, depth, norm, out + top * words + (slot - top) * record.words, height)
