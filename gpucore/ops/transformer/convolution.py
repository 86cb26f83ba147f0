"""The causal convolution over `Slots` with which `delta_net` and `short_conv` both begin."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array
from gpucore.core.errors import InvalidArgument, ShapeMismatch
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.launching import WILD, across, portable_kernel
from gpucore.ops.dispatch.operands import expect
from gpucore.ops.transformer.attention import Batch
from gpucore.ops.transformer.kv_cache import PAGE
from gpucore.ops.transformer.slots import Slots

MOST_TAPS = 64  # a thread holds an input for each; models have 3 or 4

_fetch, _convolve = (portable_kernel("transformer/convolution.cu", name) for name in ("fetch_history", "convolve"))


class Run(NamedTuple):
    """For definitions: the tokens that one sequence has in a pass."""

    tokens: slice
    real: Array  # [tokens, 1]: false for padding
    source: int  # -1 for zeros
    targets: dict[int, int]  # the slot that gets the state after each token, counted from the run's first

    def state(self, stored: Array) -> Array:
        """A copy of what it starts from."""
        return np.zeros(stored.shape[1:], np.float32) if self.source < 0 else np.array(stored[self.source])

    def convolve(self, inputs: Array, taps: Array, history: Array) -> Array:
        """Each channel of inputs [tokens, channels] by its own taps, of which the last is for the token itself."""
        joined = np.concatenate([self.state(history), inputs])
        for token, slot in self.targets.items():
            history[slot] = joined[token + 1 : token + len(taps)]
        mixed: Array = np.sum([tap * joined[age:][: len(inputs)] for age, tap in enumerate(taps)], axis=0)
        return mixed


def runs(batch: Batch, slots: Slots, count: int) -> Iterator[Run]:
    """Each sequence's part of a pass, where there are `count` slots."""
    tokens = len(batch.positions)
    starts = range(tokens + 1) if batch.starts is None else np.maximum.accumulate(batch.starts).clip(0, tokens)
    real = (batch.positions >= 0) & (batch.positions // PAGE < batch.tables.shape[1])
    kept = real & (slots.targets >= 0) & (slots.targets < count)
    for source, (first, end) in zip(slots.sources, itertools.pairwise(starts), strict=True):
        targets = {int(token): int(slots.targets[first + token]) for token in np.flatnonzero(kept[first:end])}
        yield Run(slice(first, end), real[first:end, None], int(source) if 0 <= source < count else -1, targets)


def expect_convolution(tokens: int, taps: Tensor, history: Tensor, batch: Batch, slots: Slots) -> int:
    """For an op's `result`. It gives the number of channels."""
    length, channels = expect("taps", taps, (None, None), dtypes.float32).shape
    if not 2 <= length <= MOST_TAPS or not channels:
        raise ShapeMismatch(f"taps has shape {list(taps.shape)}, but must be 2 to {MOST_TAPS} rows, none empty")
    expect("history", history, (None, length - 1, channels), dtypes.float32)
    expect_slots(tokens, batch, slots)
    return channels


def expect_slots(tokens: int, batch: Batch, slots: Slots) -> None:
    if not isinstance(batch, Batch) or not isinstance(slots, Slots):
        raise InvalidArgument("batch must be a Batch(positions, tables), and slots a Slots(sources, targets)")
    expect("batch.positions", batch.positions, (tokens,), dtypes.int32)
    expect("batch.tables", batch.tables, (tokens if batch.starts is None else None, None), dtypes.int32)
    if batch.starts is not None:
        expect("batch.starts", batch.starts, (len(batch.tables) + 1,), dtypes.int32)
    expect("slots.sources", slots.sources, (len(batch.tables),), dtypes.int32)
    expect("slots.targets", slots.targets, (tokens,), dtypes.int32)


EXAMPLE_SLOTS = 8


def example_pass(
    sources: list[int], targets: list[int], starts: list[int] | None = None, padding: dict[int, int] | None = None
) -> tuple[Batch, Slots]:
    """`padding` has the positions of those tokens that are."""
    positions = np.array([(padding or {}).get(token, token % PAGE) for token in range(len(targets))], np.int32)
    tables = np.zeros((len(sources), 1), np.int32)
    batch = Batch(positions, tables, None if starts is None else np.array(starts, np.int32))
    return batch, Slots(np.array(sources, np.int32), np.array(targets, np.int32))


def example_passes() -> Iterator[tuple[Batch, Slots]]:
    """Decode steps, drafts, prompts, and entries that name nothing."""
    yield example_pass([2], [2])
    yield example_pass([3, -1, 0, 0, 5], [3, 1, 4, -1, 5], padding={4: -1})
    yield example_pass([1, 6], [2, 3, 4, 1, 6, 7], [0, 4, 6], padding={5: -1})
    snapshots = {0: 7, 5: 5, 10: 2, 11: 0, 13: 3}
    yield example_pass([2, 0, 4, -1], [snapshots.get(token, -1) for token in range(36)], [0, 11, 12, 12, 14])
    yield example_pass([*WILD, 0], [EXAMPLE_SLOTS, 1, WILD[2], 2, 3], padding={3: PAGE, 4: WILD[1]})
    for starts in [WILD[2], 4, 1, 8, WILD[1]], [2, -7, 9, 3, 5]:
        yield example_pass([0, 1, WILD[1], 2], [-1, 3, 0, 4, WILD[0], 5, -1, 6, 7, -1], starts, {1: -2, 6: WILD[0]})


class Sequences(NamedTuple):
    """A `Batch` and its `Slots`, as the kernels that include sequences.cuh take them."""

    positions: Any
    pages: int  # in a table
    tokens: int
    starts: Any
    sequences: int
    sources: Any
    targets: Any
    slots: int

    @classmethod
    def of(cls, batch: Batch, slots: Slots, count: int) -> Self:
        """From an op's arguments. `count` is the number of slots that hold state."""
        sequences, pages = batch.tables.shape
        tokens = len(batch.positions)
        return cls(batch.positions, pages, tokens, batch.starts, sequences, slots.sources, slots.targets, count)


def convolve(
    x: Tensor, taps: Tensor, bias: Tensor | None, history: Tensor, sequences: Sequences, out: Tensor, *, gated: bool
) -> None:
    """Queue the whole of `short_conv` if `gated`, or else the delta net's convolution and SiLU."""
    length, channels = taps.shape
    constants = {"TAPS": length, "GATED": gated}
    before = None
    if sequences.starts is not None:  # a later token may overwrite the slot that the first ones read
        before = x.device.empty((sequences.sequences, length - 1, channels), name="history")
        size = (length - 1) * channels
        fetch = across(_fetch.specialize(**constants), x.device, len(before), size)
        fetch(history, sequences.sources, sequences.slots, size, before)
    launch = across(_convolve.specialize(**constants), x.device, len(x), channels)
    launch(x, x.shape[1], taps, bias, channels, history, before, *sequences, out)
